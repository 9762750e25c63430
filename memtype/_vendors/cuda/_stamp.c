/* CUDA's stamp and pointer attributes. Each is one call into the driver, which needs neither a
 * context nor cuInit. */
#include <Python.h>

#include "_stamp.h"
#include "cache/allocation.h"

static int stamp(void *context, uint64_t address, uint64_t *id)
{
    /* Use cuPointerGetAttributes: cuPointerGetAttribute takes five times as long to refuse a host
     * address. */
    static const int wanted[] = {CUDA_BUFFER_ID, CUDA_HOST_POINTER};
    uint64_t buffer = 0, host = 0;
    int status = ((cuda_attributes_fn)context)(2, wanted, (void *[]){&buffer, &host}, address);
    *id = status ? 0 : cuda_stamp(buffer, host);
    return status && !cuda_is_off(status) ? status : 0;
}

/* The fields after `buffer` match those of pointers.Pointer. */
typedef struct {
    uint64_t buffer;
    int memory_type, managed, device;
    uint64_t context, pool, host, start, size, mapping_base, mapping_size;
    int legacy_ipc, rdma;
    uint64_t handle_types, block;
} attributes;

static int get_attributes(void *function, uint64_t address, attributes *out)
{
    static const int wanted[] = {CUDA_BUFFER_ID,    CUDA_MEMORY_TYPE,  CUDA_IS_MANAGED,
                                 CUDA_DEVICE,       CUDA_CONTEXT,      CUDA_POOL,
                                 CUDA_HOST_POINTER, CUDA_RANGE_START,  CUDA_RANGE_SIZE,
                                 CUDA_MAPPING_BASE, CUDA_MAPPING_SIZE, CUDA_LEGACY_IPC,
                                 CUDA_RDMA,         CUDA_HANDLE_TYPES, CUDA_BLOCK_ID};
    void *places[] = {&out->buffer,  &out->memory_type,  &out->managed,      &out->device,
                      &out->context, &out->pool,         &out->host,         &out->start,
                      &out->size,    &out->mapping_base, &out->mapping_size, &out->legacy_ipc,
                      &out->rdma,    &out->handle_types, &out->block};
    *out = (attributes){0};
    return ((cuda_attributes_fn)function)(sizeof wanted / sizeof *wanted, wanted, places, address);
}

/* Gives an allocation's stamp, bounds and signature. Allocations with the same signature can share
 * one answer from the driver (see driver_miss.h). The signature holds the device, the memory type,
 * the handle types, a yes-or-no bit for each other attribute, and the size rounded down to a power
 * of two. */
static bool describe(void *function, uint64_t address, mt_allocation *out)
{
    attributes it;
    if (get_attributes(function, address, &it) || !it.buffer || (unsigned)it.device > 255 ||
        (unsigned)it.memory_type > 7 || it.handle_types > 255)
        return false;
    if (it.handle_types && !it.context && !it.pool && !it.managed) { /* a VMM chunk */
        it.start = it.mapping_base;
        it.size = it.mapping_size;
    }
    if (!it.size)
        return false;
    unsigned set = (it.managed ? 1 : 0) | (it.context ? 2 : 0) | (it.pool ? 4 : 0) |
                   (it.host ? 8 : 0) | (it.legacy_ipc ? 16 : 0) | (it.rdma ? 32 : 0);
    *out = (mt_allocation){cuda_stamp(it.buffer, it.host), it.start, it.size,
                           1u << 31 | (unsigned)it.device << 23 | (unsigned)it.handle_types << 15 |
                               (unsigned)it.memory_type << 12 |
                               (unsigned)__builtin_clzll(it.size) << 6 | set};
    return true;
}

static PyObject *capsule_for(void *call, const char *name, void *function)
{
    PyObject *capsule = PyCapsule_New(call, name, NULL);
    if (capsule && PyCapsule_SetContext(capsule, function))
        Py_CLEAR(capsule);
    return capsule;
}

static PyObject *bind(PyObject *module, PyObject *entry_point)
{
    (void)module;
    void *function = PyLong_AsVoidPtr(entry_point);
    if (!function) {
        if (!PyErr_Occurred())
            PyErr_SetString(PyExc_ValueError, "the entry point is null");
        return NULL;
    }
    return Py_BuildValue("NN", capsule_for((void *)stamp, "memtype.stamp", function),
                         capsule_for((void *)describe, MT_DESCRIBE_CAPSULE, function));
}

static PyObject *read_attributes(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long function, address;
    if (!PyArg_ParseTuple(args, "KK", &function, &address))
        return NULL;
    attributes it;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = get_attributes((void *)function, address, &it);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("i(iiikkkkkkkiikk)", status, it.memory_type, it.managed, it.device,
                         it.context, it.pool, it.host, it.start, it.size, it.mapping_base,
                         it.mapping_size, it.legacy_ipc, it.rdma, it.handle_types, it.block);
}

static PyObject *read_stamp(PyObject *module, PyObject *args)
{
    (void)module;
    PyObject *capsule;
    unsigned long long address;
    if (!PyArg_ParseTuple(args, "OK", &capsule, &address))
        return NULL;
    if (!PyCapsule_GetPointer(capsule, "memtype.stamp"))
        return NULL;
    void *function = PyCapsule_GetContext(capsule);
    uint64_t id;
    int status;
    Py_BEGIN_ALLOW_THREADS
    status = stamp(function, address, &id);
    Py_END_ALLOW_THREADS
    return Py_BuildValue("iK", status, (unsigned long long)id);
}

static PyMethodDef methods[] = {
    {"bind", bind, METH_O, "Two capsules, given the address of cuPointerGetAttributes."},
    {"attributes", read_attributes, METH_VARARGS, "(CUresult, the attributes of an address)"},
    {"read", read_stamp, METH_VARARGS, "Calls a bound stamp: (CUresult, stamp)."},
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_stamp", .m_methods = methods};

PyMODINIT_FUNC PyInit__stamp(void) { return PyModuleDef_Init(&module); }
