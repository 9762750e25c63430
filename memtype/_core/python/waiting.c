/* Chooses the work to wait for on a buffer. Usually Python code (memtype._buffers.waiting) finds
 * the stream or event. The current streams of torch and CuPy are found here in C instead, for
 * speed: every acquire of their GPU arrays, even a hit, must test that the stream is idle. */
#include "waiting.h"

#include <pthread.h>

#include "cache/kinds.h"
#include "gpu_work.h"
#include "readers.h"

/* The frameworks' current streams */

enum { TORCH, CUPY, FRAMEWORKS };

static struct framework {
    mt_name name, handle; /* the module's name, and the attribute that holds a stream's handle */
    /* The references below are never released, because another thread may be using them. */
    PyObject *module;
    PyObject *is_started;        /* a function, or NULL */
    const mt_gpu_calls *gpu;     /* NULL until the framework has started on a GPU */
    const dl_exchange *exchange; /* torch's C API for getting the current stream, or NULL */
    PyObject *current_stream;    /* takes a device, and returns its current stream */
} frameworks[FRAMEWORKS] = {{.name.text = "torch", .handle.text = "cuda_stream"},
                            {.name.text = "cupy", .handle.text = "ptr"}};

static bool learn_framework(struct framework *it, PyObject *module, bool has_array)
{
    PyObject *function = mt_provided("current_streams"), *calls, *table, *current_stream;
    PyObject *found =
        function ? PyObject_CallFunction(function, "si", it->name.text, has_array) : NULL;
    Py_XDECREF(function);
    if (!found)
        return false;
    if (it->module != module)
        *it = (struct framework){it->name, it->handle, .module = Py_NewRef(module)};
    if (PyTuple_Check(found)) {
        if (PyArg_ParseTuple(found, "OOO", &calls, &table, &current_stream)) {
            it->exchange = mt_exchange_in(table);
            it->current_stream = Py_NewRef(current_stream);
            it->gpu = PyCapsule_GetPointer(calls, MT_GPU_CALLS_CAPSULE);
        }
    } else if (found != Py_None && !it->is_started) {
        it->is_started = Py_NewRef(found);
    }
    Py_DECREF(found);
    return !PyErr_Occurred();
}

/* 1 if the framework is loaded and has started on a GPU, 0 if not, -1 on an error. */
static int has_started(struct framework *it, bool has_array)
{
    PyObject *name = mt_interned(&it->name);
    PyObject *module = name ? PyDict_GetItemWithError(PyImport_GetModuleDict(), name) : NULL;
    if (!module)
        return PyErr_Occurred() ? -1 : 0;
    if (mt_likely(module == it->module && it->gpu))
        return 1;
    if (module == it->module && it->is_started && !has_array &&
        !mt_take_is(PyObject_CallNoArgs(it->is_started), Py_True))
        return PyErr_Occurred() ? -1 : 0;
    Py_INCREF(module);
    bool learned = learn_framework(it, module, has_array);
    Py_DECREF(module);
    return learned ? it->gpu != NULL : -1;
}

static bool current_stream(struct framework *it, int device, mt_work *out)
{
    *out = (mt_work){it->gpu, NULL, device};
    if (it->exchange && it->exchange->current_stream)
        return !it->exchange->current_stream(DL_CUDA, device, &out->handle);
    PyObject *number = PyLong_FromLong(device);
    PyObject *stream =
        number ? PyObject_CallFunctionObjArgs(it->current_stream, number, NULL) : NULL;
    uint64_t handle;
    bool read = mt_take_number(mt_get_plainly(stream, &it->handle), &handle);
    out->handle = read ? (void *)handle : NULL;
    Py_XDECREF(stream);
    Py_XDECREF(number);
    return read;
}

static uint64_t device_bit(int device) { return device < 63 ? 1ull << (device + 1) : 0; }

/* The framework must have started. */
static int wait_for_current_stream(mt_waiter *waiter, int which, int device)
{
    mt_work stream;
    if (!current_stream(&frameworks[which], device, &stream))
        return -1;
    int ready = mt_wait_for_stream(waiter, &stream);
    waiter->devices[which] |= ready > 0 ? device_bit(device) : 0;
    return ready;
}

static int wait_for_array(mt_waiter *waiter, int which, int device)
{
    if (waiter->devices[which] & device_bit(device))
        return 1;
    int started = has_started(&frameworks[which], true);
    return started > 0 ? wait_for_current_stream(waiter, which, device) : started ?: 1;
}

/* Memory that names no stream */

static const memtype_info *info_of(uint32_t kind)
{
    static const memtype_info unknown = {.device = -1};
    return kind ? &mt_kinds[kind].info : &unknown;
}

/* A hint or a record may name no back end. Any vendor could own such memory. */
static bool could_own(const mt_gpu_calls *gpu, const memtype_info *memory)
{
    return !memory->backend || !strcmp(memory->backend, gpu->vendor);
}

static const mt_gpu_calls *last_running; /* the vendor that calls_for found last */

/* Returns the driver calls of the vendor that owns this kind of memory. Returns NULL if that vendor
 * has not started, or if an exception is set. */
static const mt_gpu_calls *calls_for(uint32_t kind)
{
    static bool has_no_vendor[MT_MAX_KINDS]; /* no vendor that could own it is installed */
    const memtype_info *memory = info_of(kind);
    if (last_running && could_own(last_running, memory))
        return last_running;
    /* Once Python is shutting down, it can no longer load a vendor's module. */
    if (has_no_vendor[kind] || !Py_IsInitialized())
        return NULL;
    PyObject *function = mt_provided("running_calls");
    PyObject *calls = function ? PyObject_CallFunction(function, "z", memory->backend) : NULL;
    const mt_gpu_calls *found = NULL;
    if (calls == Py_False)
        has_no_vendor[kind] = true;
    else if (calls && calls != Py_None)
        last_running = found = PyCapsule_GetPointer(calls, MT_GPU_CALLS_CAPSULE);
    Py_XDECREF(calls);
    Py_XDECREF(function);
    return found;
}

/* Waits for the current stream of each framework that has started. Then waits for the default
 * stream, if no framework has started or if `also_default` is set. */
static int wait_on_device(mt_waiter *waiter, uint32_t kind, int device, bool also_default)
{
    int ready = 1;
    bool has_current = false;
    for (int which = 0; ready > 0 && which < FRAMEWORKS; which++) {
        int started = has_started(&frameworks[which], false);
        if (started < 0)
            return -1;
        if (!started || !could_own(frameworks[which].gpu, info_of(kind)))
            continue;
        has_current = true;
        if (!(waiter->devices[which] & device_bit(device)))
            ready = wait_for_current_stream(waiter, which, device);
    }
    if (ready <= 0 || (has_current && !also_default))
        return ready;
    mt_work stream = {calls_for(kind), NULL, device};
    return stream.gpu ? mt_wait_for_stream(waiter, &stream) : PyErr_Occurred() ? -1 : 1;
}

/* Waits on the memory's own device. Managed and pinned memory can be used from any device, so for
 * those it waits on the thread's current device too. */
static int wait_for_unnamed(mt_waiter *waiter, uint32_t kind, bool also_default)
{
    const memtype_info *memory = info_of(kind);
    int ready = wait_on_device(waiter, kind, memory->device, also_default);
    if (ready > 0 && memory->type != MEMTYPE_DEVICE && memory->device >= 0)
        ready = wait_on_device(waiter, kind, -1, also_default);
    return ready;
}

/* A child must not call a runtime that its parent started. */
static void in_child(void) { last_running = frameworks[TORCH].gpu = frameworks[CUPY].gpu = NULL; }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* Work that Python finds */

/* The values of memtype._buffers.description.Handle. */
enum { STREAM, EVENT, EXTENDED_STREAM };

/* Asks the named Python function for a memtype._buffers.description.Work, and waits for that
 * work. */
static int wait_for_named(mt_waiter *waiter, const char *function_name, PyObject *subject,
                          uint32_t kind)
{
    const memtype_info *memory = info_of(kind);
    PyObject *function = mt_provided(function_name), *calls;
    PyObject *found =
        function ? PyObject_CallFunction(function, "Ozi", subject, memory->backend, memory->device)
                 : NULL;
    int ready = -1, what;
    mt_work it = {.handle = found};
    if (found == Py_None)
        ready = 1;
    else if (found == Py_True)
        ready = wait_for_unnamed(waiter, kind, true);
    else if (found && !PyTuple_Check(found))
        ready = mt_wait_for_event(waiter, &it);
    else if (found &&
             PyArg_ParseTuple(found, "OO&ii", &calls, mt_as_u64, &it.handle, &it.device, &what) &&
             (it.gpu = PyCapsule_GetPointer(calls, MT_GPU_CALLS_CAPSULE))) {
        if (what == EXTENDED_STREAM)
            waiter->stream_count = 0;
        ready = what == EVENT ? mt_wait_for_event(waiter, &it) : mt_wait_for_stream(waiter, &it);
    }
    Py_XDECREF(found);
    Py_XDECREF(function);
    return ready;
}

int mt_wait(mt_waiter *waiter, const mt_buffer *buffer, uint32_t kind)
{
    if (mt_unlikely(waiter->how != Py_True)) {
        if (waiter->how == Py_False || waiter->finished)
            return 1;
        int ready = wait_for_named(waiter, "chosen_work", waiter->how, kind);
        waiter->finished = ready > 0;
        return ready;
    }
    unsigned flags = buffer ? buffer->flags : 0;
    if (flags & (MT_ON_TORCH_STREAM | MT_ON_CUPY_STREAM))
        return wait_for_array(waiter, flags & MT_ON_TORCH_STREAM ? TORCH : CUPY, buffer->device);
    if (flags & MT_NAMES_ITS_WORK)
        return wait_for_named(waiter, "own_work", buffer->view.owner, kind);
    int32_t type = info_of(kind)->type;
    if ((type != MEMTYPE_DEVICE && type != MEMTYPE_MANAGED) || kind == waiter->unnamed_kind)
        return 1;
    int ready = wait_for_unnamed(waiter, kind, false);
    waiter->unnamed_kind = ready > 0 ? kind : 0;
    return ready;
}

/* For memtype._buffers.waiting */

static PyObject *wait_from_python(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *object, *info;
    mt_waiter waiter;
    mt_begin_waiting(&waiter, NULL, true);
    if (!PyArg_ParseTuple(args, "OO!OO&", &object, mt_info_type, &info, &waiter.how, mt_as_u64,
                          &waiter.deadline))
        return NULL;
    mt_buffer buffer;
    uint32_t kind = mt_info_kind(info);
    if (!kind || mt_buffer_read(object, &buffer))
        return NULL;
    int ready = mt_wait(&waiter, &buffer, kind);
    Py_DECREF(buffer.view.owner);
    return ready < 0 ? NULL : PyFloat_FromDouble((double)waiter.nanoseconds / 1e9);
}

static PyObject *capturing(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    for (struct framework *it = frameworks; it < frameworks + FRAMEWORKS; it++) {
        mt_work stream;
        int started = has_started(it, false);
        if (started < 0 || (started && !current_stream(it, -1, &stream)))
            return NULL;
        /* Skip handles 0 and 1. They mean the legacy default stream, which cannot be captured. */
        if (started && (uintptr_t)stream.handle > 1 && mt_is_captured(&stream))
            return Py_NewRef(Py_True);
    }
    return Py_NewRef(Py_False);
}

PyMethodDef mt_waiting_functions[] = {{"wait", wait_from_python, METH_VARARGS, NULL},
                                      {"capturing", capturing, METH_NOARGS, NULL},
                                      {0}};
