/* CUDA's calls for memtype's gpu_work.c. They go straight to the driver that the program has
 * loaded, so waiting needs no cuda-python. */
#include <Python.h>

#include <dlfcn.h>

#include "python/gpu_calls.h"

enum { CUDA_12 = 12000, MAX_DEVICES = 256 };

static int (*device_count)(int *count);
static int (*current_device)(int *device);
static int (*current_context)(void **context);
static int (*stream_context)(void *stream, void **context);
static int (*push_context)(void *context);
static int (*pop_context)(void **context);
static int (*primary_state)(int device, unsigned *flags, int *active);
static int (*retain_primary)(void **context, int device);

/* As elsewhere in memtype, a primary context is retained once and never released. An inactive
 * primary context is not retained, because retaining would create the context. */
static int enter_primary(int device)
{
    static void *retained[MAX_DEVICES]; /* under the GIL */
    unsigned flags;
    if (device >= MAX_DEVICES)
        return MT_GPU_NO_SUCH_DEVICE;
    int active, status = primary_state(device, &flags, &active);
    if (status || !active)
        return status ?: MT_GPU_UNUSED;
    if (!retained[device] && (status = retain_primary(&retained[device], device)))
        return status;
    return push_context(retained[device]);
}

/* Makes the stream's context current. The current device is read only if the thread has a context.
 * Without one that call would fail, and a failed call takes a microsecond. */
static int enter(void *stream, int device, int *pushed)
{
    void *own, *current;
    int current_ordinal, status = current_context(&current);
    *pushed = false;
    if (status)
        return status;
    if (!mt_is_default_stream(stream)) {
        if ((status = stream_context(stream, &own)) || own == current)
            return status;
        *pushed = true;
        return push_context(own);
    }
    if (current &&
        (device < 0 || (status = current_device(&current_ordinal)) || current_ordinal == device))
        return status;
    *pushed = true;
    /* If the device is not known, use 0, which is where the frameworks put a new thread. */
    return enter_primary(Py_MAX(device, 0));
}

static void leave(int pushed)
{
    void *context;
    if (pushed)
        pop_context(&context);
}

static mt_gpu_calls calls = {.vendor = "cuda", .enter = enter, .leave = leave};

static const struct {
    const char *name;
    void *slot;
} functions[] = {
    {"cuCtxGetDevice", &current_device},
    {"cuCtxGetCurrent", &current_context},
    {"cuStreamGetCtx", &stream_context},
    {"cuCtxPushCurrent", &push_context},
    {"cuCtxPopCurrent", &pop_context},
    {"cuDevicePrimaryCtxGetState", &primary_state},
    {"cuDevicePrimaryCtxRetain", &retain_primary},
    {"cuThreadExchangeStreamCaptureMode", &calls.exchange_capture_mode},
    {"cuStreamIsCapturing", &calls.is_capturing},
    {"cuStreamGetFlags", &calls.stream_flags},
    {"cuStreamQuery", &calls.query_stream},
    {"cuEventCreate", &calls.create_event},
    {"cuEventRecord", &calls.record_event},
    {"cuEventQuery", &calls.query_event},
    {"cuEventDestroy", &calls.destroy_event},
    /* Keep this last: once it is set, all the functions are taken to be bound. */
    {"cuDeviceGetCount", &device_count},
};

/* Looks up each of `functions`. Returns NULL, or the name of one that the driver lacks. */
static const char *bind_functions(void *library)
{
    int (*find)(const char *name, void *slot, int version, uint64_t flags, int *found) =
        dlsym(library, "cuGetProcAddress_v2");
    for (size_t i = 0; i < Py_ARRAY_LENGTH(functions); i++) {
        int missing = 0;
        if (!find || find(functions[i].name, functions[i].slot, CUDA_12, 0, &missing) || missing)
            return functions[i].name;
    }
    return NULL;
}

static PyObject *running_calls(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    void *library = device_count ? NULL : dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    const char *missing = library ? bind_functions(library) : NULL;
    if (missing)
        return PyUnicode_FromString(missing);
    int count;
    if (!device_count || device_count(&count))
        return Py_NewRef(Py_None);
    return PyCapsule_New(&calls, MT_GPU_CALLS_CAPSULE, NULL);
}

static PyMethodDef methods[] = {{"calls", running_calls, METH_NOARGS, NULL}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_waiting", .m_methods = methods};

PyMODINIT_FUNC PyInit__waiting(void) { return PyModuleDef_Init(&module); }
