#include "binding.h"

/* The interpreter has a fast path for calling a C method, but only if the object's type is exactly
 * the type that defines the method. So give Registry its own descriptors for acquire and
 * try_acquire. */
static bool give_own_methods(PyObject *subclass)
{
    for (PyMethodDef *method = rg_base_methods; method->ml_name[0] != '_'; method++) {
        PyObject *descriptor = PyDescr_NewMethod((PyTypeObject *)subclass, method);
        int failed = !descriptor || PyObject_SetAttrString(subclass, method->ml_name, descriptor);
        Py_XDECREF(descriptor);
        if (failed)
            return false;
    }
    return true;
}

static PyObject *install(PyObject *Py_UNUSED(module), PyObject *args, PyObject *keywords)
{
    static char *names[] = {"",
                            "accesses",
                            "region",
                            "error",
                            "checked_range",
                            "refuse_layout",
                            "bounds",
                            "explain",
                            "log",
                            "name_row",
                            "from_signal_handler",
                            "make_way",
                            "close_orphans",
                            "start_threads",
                            "do_nothing",
                            NULL};
    PyObject *subclass, *accesses;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O!OOOOOOOOOOOOOO", names, &PyType_Type, &subclass, &accesses,
            &rg_py.region, &rg_py.error, &rg_py.checked_range, &rg_py.refuse_layout, &rg_py.bounds,
            &rg_py.explain, &rg_py.log, &rg_py.name_row, &rg_py.from_signal_handler,
            &rg_py.make_way, &rg_py.close_orphans, &rg_py.start_threads, &rg_py.do_nothing))
        return NULL;
    /* This copy is never freed, so the borrowed references stay valid. */
    if (!PyDict_Copy(keywords))
        return NULL;
    for (Py_ssize_t value = 0; value < 16; value++)
        if (!(rg_py.accesses[value] = PySequence_GetItem(accesses, value)))
            return NULL;
    return give_own_methods(subclass) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *thread_is_busy(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(rg_thread_is_busy());
}

static PyObject *native_traits(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    if (!PyCapsule_CheckExact(capsule))
        return Py_NewRef(Py_None);
    if (!PyCapsule_IsValid(capsule, MEMTYPE_REGISTRAR_CAPSULE))
        return PyErr_Format(PyExc_TypeError, "a native registrar is a capsule named \"%s\", not %R",
                            MEMTYPE_REGISTRAR_CAPSULE, capsule);
    const memtype_registrar *table = PyCapsule_GetPointer(capsule, MEMTYPE_REGISTRAR_CAPSULE);
    if (table->version < 2 || table->version > MEMTYPE_REGISTRY_API_VERSION)
        return PyErr_Format(PyExc_ValueError,
                            "the native registrar's version is %u. Set it to "
                            "MEMTYPE_REGISTRY_API_VERSION, or upgrade memtype if it is above %d.",
                            table->version, MEMTYPE_REGISTRY_API_VERSION);
    if (!table->register_region || !table->deregister_region)
        return PyErr_Format(PyExc_TypeError,
                            "a native registrar needs register_region and deregister_region");
    return Py_BuildValue("skkII", table->name ? table->name : "the native registrar",
                         table->alignment, table->max_size, table->types, table->flags);
}

static PyMethodDef functions[] = {
    {"install", RG_METHOD(install), METH_VARARGS | METH_KEYWORDS, NULL},
    {"thread_is_busy", thread_is_busy, METH_NOARGS, NULL},
    {"native_traits", native_traits, METH_O, NULL},
    {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "registry._core", .m_size = -1,
                                 .m_methods = functions};

#define ADD_TYPE(name)                                                          \
    ((rg_##name##_type = (PyTypeObject *)PyType_FromSpec(&rg_##name##_spec)) && \
     !PyModule_AddType(module, rg_##name##_type))
#define ADD_FLAG(name) !PyModule_AddIntConstant(module, #name, MEMTYPE_##name)

PyMODINIT_FUNC PyInit__core(void)
{
    rg_py_services = &rg_interpreter_services;
    if (!(rg_memtype = memtype_import()) ||
        !(rg_cache = PyCapsule_Import(MT_SERVICES_CAPSULE, 0)) ||
        !(rg_py.register_name = PyUnicode_InternFromString("register")) ||
        !(rg_py.deregister_name = PyUnicode_InternFromString("deregister")))
        return NULL;
    PyObject *module = PyModule_Create(&definition);
    PyObject *api = module ? PyCapsule_New((void *)&rg_api, "registry._core.API", NULL) : NULL;
    if (!(api && !PyModule_AddObjectRef(module, "API", api) &&
          !PyModule_AddFunctions(module, rg_publication_functions) && ADD_TYPE(core) &&
          ADD_TYPE(base) && ADD_TYPE(lease) && ADD_TYPE(batch) && ADD_TYPE(keep) &&
          !PyModule_AddIntConstant(module, "LITTLE_MEMORY", RG_LITTLE_MEMORY) && ADD_FLAG(EXACT) &&
          ADD_FLAG(NO_OVERLAP) && ADD_FLAG(SINGLE_THREAD) && ADD_FLAG(LOCKS_PAGES) &&
          ADD_FLAG(HIDES_PAGES_FROM_FORK) && rg_bind_cheaply("__enter__", rg_lease_enter) &&
          rg_bind_cheaply("__exit__", rg_lease_exit)))
        Py_CLEAR(module);
    Py_XDECREF(api);
    return module;
}
