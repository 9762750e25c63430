#include "binding.h"

_Static_assert(sizeof(unsigned long) == 8, "memtype needs a 64-bit platform");

/* Adds to a dict's value atomically. With str or int keys no Python code runs, so no other thread
 * can run between the read and the write. */
static PyObject *add(PyObject *Py_UNUSED(module), PyObject *const *args, Py_ssize_t count)
{
    if (count != 3 || !PyDict_Check(args[0]))
        return PyErr_Format(PyExc_TypeError, "add() takes a dict, a key and an amount");
    PyObject *old = PyDict_GetItemWithError(args[0], args[1]);
    PyObject *sum = old ? PyNumber_Add(old, args[2]) : PyErr_Occurred() ? NULL : Py_NewRef(args[2]);
    int failed = !sum || PyDict_SetItem(args[0], args[1], sum);
    Py_XDECREF(sum);
    return failed ? NULL : Py_NewRef(Py_None);
}

static PyMethodDef functions[] = {
    {"add", MT_METHOD(add), METH_FASTCALL, NULL}, {"provide", mt_provide, METH_O, NULL}, {0}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "memtype._core", .m_size = -1,
                                 .m_methods = functions};

static bool add_type(PyObject *module, PyType_Spec *spec, PyTypeObject **type)
{
    *type = (PyTypeObject *)PyType_FromSpec(spec);
    return *type && !PyModule_AddType(module, *type);
}

static bool add_capsule(PyObject *module, const char *path, const void *pointer)
{
    PyObject *capsule = PyCapsule_New((void *)pointer, path, NULL);
    bool added = !PyModule_AddObjectRef(module, strrchr(path, '.') + 1, capsule);
    Py_XDECREF(capsule);
    return added;
}

#define ADD_CONSTANT(name) !PyModule_AddIntConstant(module, #name, MT_##name)

PyMODINIT_FUNC PyInit__core(void)
{
    PyObject *module = PyModule_Create(&definition);
    if (module && add_type(module, &mt_info_spec, &mt_info_type) &&
        add_type(module, &mt_table_spec, &mt_table_type) &&
        add_type(module, &mt_detector_spec, &mt_detector_type) &&
        add_type(module, &mt_guard_spec, &mt_guard_type) &&
        !PyModule_AddFunctions(module, mt_detect_functions) &&
        !PyModule_AddFunctions(module, mt_buffer_functions) &&
        !PyModule_AddFunctions(module, mt_waiting_functions) &&
        !PyModule_AddFunctions(module, mt_host_functions) &&
        !PyModule_AddFunctions(module, mt_hook_functions) &&
        !PyModule_AddFunctions(module, mt_pool_functions) &&
        !PyModule_AddFunctions(module, mt_gil_functions) &&
        add_capsule(module, "memtype._core.API", &mt_api) &&
        add_capsule(module, MT_SERVICES_CAPSULE, &mt_services_for_registry) &&
        add_capsule(module, MT_PUBLISH_CAPSULE, (void *)mt_publish) && ADD_CONSTANT(USERFAULTFD) &&
        ADD_CONSTANT(LIBC) && ADD_CONSTANT(CUPTI) && ADD_CONSTANT(RECORDED) &&
        ADD_CONSTANT(PENDING) && ADD_CONSTANT(WATCHED) && ADD_CONSTANT(CHECKED) &&
        ADD_CONSTANT(HOST) && ADD_CONSTANT(HOST_UNWATCHED) && ADD_CONSTANT(UNVERIFIED) &&
        ADD_CONSTANT(COUNTED) && ADD_CONSTANT(HOOKED) && ADD_CONSTANT(HOST_PAGES) &&
        ADD_CONSTANT(WEAK_STAMP) && ADD_CONSTANT(NO_SOURCE) && ADD_CONSTANT(SOURCE_LIBC) &&
        ADD_CONSTANT(SOURCE_USERFAULTFD) && ADD_CONSTANT(SOURCE_IN_PYTHON) &&
        ADD_CONSTANT(MAX_DRIVERS))
        return module;
    Py_XDECREF(module);
    return NULL;
}
