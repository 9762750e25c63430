/* Streams, events and capture. A test holds a stream back by closing a gate on it; a stream or
 * event is done when every gate before it has been opened. Gates are the bits of a word. */
#include "standin.h"

typedef struct item {
    struct item *next;
    u64 gates, id;
    bool is_stream, blocking, captured, invalidated;
    int capture_mode; /* 0: global, 1: thread-local, 2: relaxed */
    void *capturer;
    graph *capture;
    context *context;
} item;

static item *items, *legacies[DEVICES];
static _Thread_local item *per_thread;
static _Thread_local int thread_mode;
static u64 closed, last_id;
static int live_events;

static item *new_item(bool is_stream, bool blocking)
{
    item *made = malloc(sizeof *made);
    *made = (item){.next = items,
                   .id = ++last_id,
                   .is_stream = is_stream,
                   .blocking = blocking,
                   .context = current()};
    return items = made;
}

static item *find(u64 handle, bool is_stream)
{
    item **legacy = &legacies[current() ? current()->device : 0];
    if (is_stream && handle <= 1)
        return *legacy ? *legacy : (*legacy = new_item(true, true));
    if (is_stream && handle == 2)
        return per_thread ? per_thread : (per_thread = new_item(true, true));
    for (item *each = items; each; each = each->next)
        if ((u64)each == handle && each->is_stream == is_stream)
            return each;
    return NULL;
}

static int destroy(item *gone)
{
    item **link = &items;
    while (*link != gone)
        link = &(*link)->next;
    *link = gone->next;
    return free(gone), OK;
}

#define STREAM(name, handle)         \
    item *name = find(handle, true); \
    if (!name)                       \
    return INVALID_HANDLE
#define EVENT(name, handle)           \
    item *name = find(handle, false); \
    if (!name)                        \
    return INVALID_HANDLE

static int device_of(const item *stream) { return stream->context ? stream->context->device : 0; }
static bool is_legacy(const item *stream) { return stream == legacies[device_of(stream)]; }

/* A device's legacy stream and its blocking streams wait for each other. */
static u64 gates_before(const item *stream)
{
    u64 gates = stream->gates;
    for (item *each = items; each && stream->blocking; each = each->next)
        if (each->blocking && device_of(each) == device_of(stream) &&
            (is_legacy(stream) || is_legacy(each)))
            gates |= each->gates;
    return gates;
}

/* The legacy stream cannot be used while a blocking stream of its device is being captured. Returns
 * such a stream, if `stream` is the legacy one. */
static item *implicit_capture(const item *stream)
{
    for (item *each = items; each && is_legacy(stream); each = each->next)
        if (each->capture && each->blocking && device_of(each) == device_of(stream))
            return each;
    return NULL;
}

static int wait_for(u64 gates)
{
    while (gates &= closed) {
        unlock();
        usleep(200);
        lock();
    }
    return finish_frees(), OK;
}

void wait_for_device(void) { wait_for(closed); }
graph *capture_of(u64 handle) { return find(handle, true) ? find(handle, true)->capture : NULL; }

bool breaks_capture(void)
{
    bool broke = false;
    for (item *each = items; each && thread_mode != 2; each = each->next) {
        if (!each->capture || each->capture_mode == 2)
            continue;
        if (each->capturer == &thread_mode || (!each->capture_mode && !thread_mode))
            broke = each->invalidated = true;
    }
    return broke;
}

EXPORT u64 standin_hold(u64 handle)
{
    lock();
    item *stream = find(handle, true);
    u64 gate = stream ? ~closed & (closed + 1) : 0;
    if (stream)
        closed |= gate, stream->gates |= gate;
    unlock();
    return gate;
}

EXPORT void standin_open(u64 gate)
{
    lock();
    closed &= ~gate;
    for (item *each = items; each; each = each->next)
        each->gates &= ~gate;
    unlock();
}

EXPORT int standin_events(void) { return live_events; }

API(cuStreamCreate, CONTEXT, item **out, unsigned flags)
{
    return *out = new_item(true, !(flags & 1)), OK;
}
API(cuStreamDestroy, STARTED, u64 handle)
{
    STREAM(s, handle);
    return handle > 2 ? destroy(s) : INVALID_HANDLE;
}
API(cuStreamGetId, STARTED, u64 handle, u64 *out)
{
    if (handle <= 2 && !current())
        return INVALID_CONTEXT;
    STREAM(s, handle);
    return *out = s->id, OK;
}

API(cuStreamGetCtx, STARTED, u64 handle, context **out)
{
    STREAM(s, handle);
    return (*out = handle > 2 ? s->context : current()) ? OK : INVALID_CONTEXT;
}

API(cuStreamGetFlags, STARTED, u64 handle, unsigned *flags)
{
    STREAM(s, handle);
    return *flags = !s->blocking, OK;
}

API(cuStreamQuery, STARTED | UNSAFE, u64 handle)
{
    if (handle <= 2 && !current())
        return INVALID_CONTEXT;
    STREAM(s, handle);
    if (s->capture)
        return s->invalidated = true, CAPTURE_UNSUPPORTED;
    if (implicit_capture(s))
        return implicit_capture(s)->invalidated = true, CAPTURE_IMPLICIT;
    /* A query of any other stream does not see the legacy stream's work, though an event does. */
    return (is_legacy(s) ? gates_before(s) : s->gates) ? NOT_READY : OK;
}

API(cuStreamSynchronize, STARTED | UNSAFE, u64 handle)
{
    STREAM(s, handle);
    if (s->capture)
        return s->invalidated = true, CAPTURE_UNSUPPORTED;
    return wait_for(gates_before(s));
}

API(cuStreamWaitEvent, STARTED, u64 handle, u64 event)
{
    STREAM(s, handle);
    EVENT(e, event);
    return s->gates |= e->gates, OK;
}

API(cuEventCreate, CONTEXT, item **out) { return live_events++, *out = new_item(false, false), OK; }
API(cuEventDestroy, STARTED, u64 event)
{
    EVENT(e, event);
    return live_events--, destroy(e);
}

API(cuEventRecord, STARTED, u64 event, u64 handle)
{
    if (handle <= 2 && !current())
        return INVALID_CONTEXT;
    EVENT(e, event);
    STREAM(s, handle);
    if (e->context != (handle > 2 ? s->context : current()))
        return INVALID_HANDLE;
    if (implicit_capture(s))
        return implicit_capture(s)->invalidated = true, CAPTURE_IMPLICIT;
    return e->gates = gates_before(s), e->captured = s->capture != NULL, OK;
}

/* Asking about an event that was recorded in a capture breaks that capture, in any mode. */
static int refuse_captured(void)
{
    for (item *each = items; each; each = each->next)
        each->invalidated |= each->capture != NULL;
    return CAPTURED_EVENT;
}

API(cuEventQuery, STARTED | UNSAFE, u64 event)
{
    EVENT(e, event);
    return e->captured ? refuse_captured() : e->gates ? NOT_READY : OK;
}

API(cuEventSynchronize, STARTED | UNSAFE, u64 event)
{
    EVENT(e, event);
    return e->captured ? refuse_captured() : wait_for(e->gates);
}

API(cuThreadExchangeStreamCaptureMode, STARTED, int *mode)
{
    int old = thread_mode;
    return thread_mode = *mode, *mode = old, OK;
}

API(cuStreamBeginCapture, STARTED, u64 handle, int mode)
{
    STREAM(s, handle);
    if (is_legacy(s))
        return CAPTURE_UNSUPPORTED;
    if (s->capture)
        return ILLEGAL_STATE;
    s->capture = new_graph(), s->capture_mode = mode, s->capturer = &thread_mode,
    s->invalidated = false;
    return OK;
}

API(cuStreamEndCapture, STARTED, u64 handle, graph **out)
{
    STREAM(s, handle);
    if (!s->capture)
        return ILLEGAL_STATE;
    *out = s->invalidated ? NULL : s->capture;
    s->capture = NULL;
    return *out ? OK : CAPTURE_INVALIDATED;
}

API(cuStreamIsCapturing, STARTED, u64 handle, int *status)
{
    STREAM(s, handle);
    if (implicit_capture(s))
        return CAPTURE_IMPLICIT;
    return *status = !s->capture ? 0 : s->invalidated ? 2 : 1, OK;
}
