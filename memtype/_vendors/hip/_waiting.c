/* HIP's calls for memtype's gpu_work.c. They go straight to the runtime that the program has
 * loaded, so waiting needs no hip-python. */
#include <Python.h>

#include <dlfcn.h>
#include <string.h>

#include "python/gpu_calls.h"

static int (*get_device)(int *device);
static int (*set_device)(int device);
static int (*stream_device)(void *stream, int *device); /* NULL before ROCm 5.6 */

/* *undo is the device to go back to, or -1. */
static int enter(void *stream, int device, int *undo)
{
    int current, status = get_device(&current);
    if (!status && stream_device && !mt_is_default_stream(stream))
        status = stream_device(stream, &device);
    *undo = -1;
    if (status || device < 0 || device == current)
        return status;
    *undo = current;
    return set_device(device);
}

static void leave(int undo)
{
    if (undo >= 0)
        set_device(undo);
}

static mt_gpu_calls calls = {.vendor = "hip", .enter = enter, .leave = leave};

static const struct {
    const char *name;
    void *slot;
} functions[] = {
    {"hipGetDevice", &get_device},
    {"hipSetDevice", &set_device},
    {"hipThreadExchangeStreamCaptureMode", &calls.exchange_capture_mode},
    {"hipStreamIsCapturing", &calls.is_capturing},
    {"hipStreamGetFlags", &calls.stream_flags},
    {"hipStreamQuery", &calls.query_stream},
    {"hipEventCreateWithFlags", &calls.create_event},
    {"hipEventRecord", &calls.record_event},
    {"hipEventQuery", &calls.query_event},
    {"hipEventDestroy", &calls.destroy_event},
    /* Keep this last: once it is set, all the functions are taken to be bound. */
    {"hipGetLastError", &calls.clear_last_error},
};

static PyObject *calls_in(PyObject *Py_UNUSED(module), PyObject *handle)
{
    void *library = PyLong_AsVoidPtr(handle);
    if (!library)
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    if (!calls.clear_last_error) {
        stream_device = dlsym(library, "hipStreamGetDevice");
        for (size_t i = 0; i < Py_ARRAY_LENGTH(functions); i++) {
            void *function = dlsym(library, functions[i].name);
            if (!function)
                return PyUnicode_FromString(functions[i].name);
            memcpy(functions[i].slot, &function, sizeof function);
        }
    }
    return PyCapsule_New(&calls, MT_GPU_CALLS_CAPSULE, NULL);
}

static PyMethodDef methods[] = {{"calls", calls_in, METH_O, NULL}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_waiting", .m_methods = methods};

PyMODINIT_FUNC PyInit__waiting(void) { return PyModuleDef_Init(&module); }
