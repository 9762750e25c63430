#include "gpu_work.h"

#include <sched.h>

#include "cache/busy.h"
#include "ranges/clock.h"
#include "readers.h"

#define SPIN_FOR (2 * MT_MILLISECOND)
#define LONGEST_SLEEP (MT_MILLISECOND / 2)
#define IDLE_EVENT_TAKES (MT_MILLISECOND / 10) /* at most, on a stream with no work */
#define SIGNALS_EVERY (20 * MT_MILLISECOND)

/* RAISED and MT_GPU_UNUSED are our own statuses. Any other status comes from the GPU's driver. */
enum { RAISED = -2, CAPTURING = MT_GPU_CAPTURE_IMPLICIT };

/* Queries. These functions return 0 if the work is done, and MT_GPU_NOT_READY if it is not. */

static int ask_python(PyObject *done)
{
    PyGILState_STATE gil = PyGILState_Ensure();
    PyObject *result = PyObject_CallNoArgs(done);
    int is_done = result ? PyObject_IsTrue(result) : -1;
    Py_XDECREF(result);
    PyGILState_Release(gil);
    return is_done < 0 ? RAISED : is_done ? 0 : MT_GPU_NOT_READY;
}

/* Queries in relaxed capture mode. In the default mode, a query would break a graph capture that is
 * under way, even one on another thread. */
static int query_relaxed(const mt_gpu_calls *gpu, int (*query)(void *), void *handle)
{
    int mode = MT_GPU_RELAXED_CAPTURE, status = gpu->exchange_capture_mode(&mode);
    if (status)
        return status;
    status = query(handle);
    gpu->exchange_capture_mode(&mode);
    return status;
}

/* Queries an event or a Python function. The caller need not hold the GIL. */
static int ask(const mt_work *it)
{
    return it->gpu ? query_relaxed(it->gpu, it->gpu->query_event, it->handle)
                   : ask_python(it->handle);
}

static void clear_last_error(const mt_gpu_calls *gpu)
{
    if (gpu && gpu->clear_last_error)
        gpu->clear_last_error();
}

/* Gives CAPTURING if the stream must not be queried. */
static int capture_status(const mt_work *stream)
{
    int capture = 0, status = stream->gpu->is_capturing(stream->handle, &capture);
    return capture ? CAPTURING : status;
}

static int query_stream(const mt_work *stream)
{
    return capture_status(stream)
               ?: query_relaxed(stream->gpu, stream->gpu->query_stream, stream->handle);
}

/* Whether work on this stream waits for the default stream's earlier work. A query of the stream
 * does not see that work, but an event on the stream does wait for it. */
static bool follows_default(const mt_work *stream)
{
    if (mt_is_default_stream(stream->handle))
        return (uintptr_t)stream->handle == MT_GPU_PER_THREAD_STREAM;
    unsigned flags;
    return stream->gpu->stream_flags(stream->handle, &flags) || !(flags & MT_GPU_NON_BLOCKING);
}

/* Polls an event for a short time. The event is on an empty blocking stream, and the default stream
 * may be busy. If the default stream has work of its own, the event waits for it. If it only looks
 * busy because another blocking stream is, the event is soon done. */
static int ask_briefly(const mt_work *event)
{
    clear_last_error(event->gpu);
    for (uint64_t until = mt_now() + IDLE_EVENT_TAKES;;) {
        bool is_late = mt_now() > until;
        int status = ask(event);
        if (status != MT_GPU_NOT_READY || is_late)
            return status;
    }
}

/* Queries a stream, and may record `event` at its end. The caller must destroy that event. If
 * `blocks` is set and the stream is busy, the event is always recorded, for the caller to poll.
 * Polling the stream instead would also wait for work that other threads queue later. */
static int ask_stream(const mt_work *stream, bool blocks, mt_work *event)
{
    const mt_gpu_calls *gpu = stream->gpu;
    /* An ordinary stream can be queried without its context. The context is needed to query a
     * default stream, and to create an event. */
    int status = mt_is_default_stream(stream->handle) ? MT_GPU_NOT_READY : query_stream(stream);
    if (status == CAPTURING || (!status && !follows_default(stream)))
        return status;
    int undo, failure = gpu->enter(stream->handle, stream->device, &undo);
    if (failure)
        return failure;
    if (status)
        status = query_stream(stream);
    bool is_unsure = !status && follows_default(stream) && query_stream(&(mt_work){.gpu = gpu});
    if (is_unsure || (blocks && status == MT_GPU_NOT_READY))
        status = gpu->create_event(&event->handle, MT_GPU_EVENT_WITHOUT_TIMING)
                     ?: gpu->record_event(event->handle, stream->handle)
                        ?: is_unsure ? ask_briefly(event) : MT_GPU_NOT_READY;
    gpu->leave(undo);
    return status;
}

/* Blocking */

/* Spins at first, as the driver's own waits do. Later it sleeps for a small fraction of the time
 * already waited. */
static void pause_after(uint64_t waited)
{
    if (waited < SPIN_FOR)
        sched_yield();
    else
        nanosleep(&(struct timespec){.tv_nsec = (long)Py_MIN(waited / 64, LONGEST_SLEEP)}, NULL);
}

/* Polls an event or a function. It polls because the drivers' own waits cannot be interrupted. */
static int block(mt_waiter *waiter, const mt_work *it)
{
    uint64_t began = mt_now(), now = began;
    int status = MT_GPU_NOT_READY;
    while (status == MT_GPU_NOT_READY) {
        uint64_t until = Py_MIN(now + SIGNALS_EVERY, waiter->deadline ?: UINT64_MAX);
        Py_BEGIN_ALLOW_THREADS
        while ((status = ask(it)) == MT_GPU_NOT_READY && (now = mt_now()) < until)
            pause_after(now - began);
        Py_END_ALLOW_THREADS
        if (status == MT_GPU_NOT_READY && PyErr_CheckSignals()) {
            status = RAISED;
        } else if (status == MT_GPU_NOT_READY && waiter->deadline && now >= waiter->deadline) {
            PyErr_SetString(PyExc_TimeoutError,
                            "the work queued on the buffer did not end in time");
            status = RAISED;
        }
    }
    waiter->nanoseconds += mt_now() - began;
    return status;
}

/* Converts a status to the result of mt_wait. */
static int outcome(const mt_gpu_calls *gpu, int status)
{
    if (mt_likely(!status))
        return 1;
    clear_last_error(gpu);
    /* `record` or a hint can name a device that does not exist. No work is queued on it. */
    if (status == CAPTURING || status == MT_GPU_UNUSED || status == MT_GPU_NO_SUCH_DEVICE)
        return 1;
    if (status == MT_GPU_NOT_READY)
        return 0;
    if (status != RAISED) {
        PyObject *raise = mt_provided("raise_wait_error");
        Py_XDECREF(raise ? PyObject_CallFunction(raise, "si", gpu->vendor, status) : NULL);
        Py_XDECREF(raise);
    }
    return -1;
}

int mt_wait_for_event(mt_waiter *waiter, const mt_work *event)
{
    void *thread_state = event->gpu ? mt_before_driver_call() : NULL;
    int status = ask(event);
    mt_after_driver_call(thread_state);
    if (status == MT_GPU_NOT_READY && waiter->blocks)
        status = block(waiter, event);
    return outcome(event->gpu, status);
}

int mt_wait_for_stream(mt_waiter *waiter, const mt_work *stream)
{
    for (unsigned i = 0; i < Py_MIN(waiter->stream_count, MT_STREAMS_REMEMBERED); i++)
        if (waiter->streams[i].gpu == stream->gpu && waiter->streams[i].handle == stream->handle &&
            waiter->streams[i].device == stream->device)
            return 1;
    mt_work event = {.gpu = stream->gpu};
    void *thread_state = mt_before_driver_call();
    int status = ask_stream(stream, waiter->blocks, &event);
    mt_after_driver_call(thread_state);
    if (mt_unlikely(event.handle)) {
        if (status == MT_GPU_NOT_READY && waiter->blocks)
            status = block(waiter, &event);
        thread_state = mt_before_driver_call();
        event.gpu->destroy_event(event.handle);
        mt_after_driver_call(thread_state);
    }
    int ready = outcome(stream->gpu, status);
    if (ready > 0)
        waiter->streams[waiter->stream_count++ % MT_STREAMS_REMEMBERED] = *stream;
    return ready;
}

bool mt_is_captured(const mt_work *stream)
{
    int status = capture_status(stream);
    if (status)
        clear_last_error(stream->gpu);
    return status == CAPTURING;
}
