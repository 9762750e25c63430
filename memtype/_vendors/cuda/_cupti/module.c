/* memtype._vendors.cuda._cupti. Functions that call the driver release the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <string.h>

#include "cupti.h"

static PyObject *prepare(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule;
    unsigned long long attributes, heartbeat;
    const char *actions;
    Py_ssize_t count;
    if (!PyArg_ParseTuple(args, "OKKy#", &capsule, &attributes, &heartbeat, &actions, &count))
        return NULL;
    if (count != CALLBACK_LIMIT)
        return PyErr_Format(PyExc_ValueError, "expected %d actions", CALLBACK_LIMIT);
    void *publish = PyCapsule_GetPointer(capsule, MT_PUBLISH_CAPSULE);
    if (!publish)
        return NULL;
    if (!allocations_reset())
        return PyErr_NoMemory();
    hooks.publish = (mt_publish_fn)publish;
    hooks.attributes = (cuda_attributes_fn)(uintptr_t)attributes;
    hooks.heartbeat = (int (*)(int *))(uintptr_t)heartbeat;
    memcpy(hooks.actions, actions, CALLBACK_LIMIT);
    return PyLong_FromVoidPtr((void *)on_callback);
}

static PyObject *is_attached(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    bool attached;
    Py_BEGIN_ALLOW_THREADS
    attached = callbacks_arrive();
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(attached);
}

static PyObject *start_watching(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long address, base;
    int chunk;
    if (!PyArg_ParseTuple(args, "KKp", &address, &base, &chunk))
        return NULL;
    bool watched;
    Py_BEGIN_ALLOW_THREADS
    watched = watch(address, base, chunk);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(watched);
}

static PyObject *flags(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "K", &address))
        return NULL;
    allocation known;
    bool found;
    Py_BEGIN_ALLOW_THREADS
    found = recall(address, &known);
    Py_END_ALLOW_THREADS
    return PyLong_FromUnsignedLong(found ? known.flags : 0);
}

static PyObject *gap(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "K", &address))
        return NULL;
    allocation known;
    uint64_t start, end;
    Py_BEGIN_ALLOW_THREADS
    recall(address, &known); /* forgets an allocation there that was freed with no callback */
    allocations_gap(address, &start, &end);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("KK", (unsigned long long)start, (unsigned long long)end);
}

static int add_constants(PyObject *module)
{
#define ADD(name)                                     \
    if (PyModule_AddIntConstant(module, #name, name)) \
        return -1;
    ADD(CALLBACK_LIMIT)
    ADD(LOCAL)
    ADD(IMPORTED)
    ADD(IPC)
    ADD(EXTERNAL)
    ADD(HOST_ALLOCATED)
#define NAME(name) #name " "
    return PyModule_AddStringConstant(module, "ACTIONS", "IGNORE " ACTIONS(NAME));
}

static PyMethodDef methods[] = {
    {"prepare", prepare, METH_VARARGS, "Forgets all allocations; gives the callback's address."},
    {"is_attached", is_attached, METH_NOARGS, "Whether every callback still reaches us."},
    {"watch", start_watching, METH_VARARGS, "Whether the end of an allocation will be published."},
    {"flags", flags, METH_VARARGS, "How the allocation at an address came to be; 0 if not seen."},
    {"gap", gap, METH_VARARGS, "The widest range round an address with no allocation in it."},
    {0},
};
static PyModuleDef_Slot slots[] = {{Py_mod_exec, (void *)add_constants}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_cupti", .m_methods = methods,
                             .m_slots = slots};

PyMODINIT_FUNC PyInit__cupti(void) { return PyModuleDef_Init(&module); }
