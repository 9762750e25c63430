/* A stand-in libamdhip64: streams, events and capture. Work advances whenever it is polled. */
#include "runtime.h"

#include <stdlib.h>
#include <unistd.h>

enum { GLOBAL, THREAD_LOCAL, RELAXED };
enum { NOT_CAPTURING, CAPTURING, INVALIDATED };

/* One queued item: it waits for another stream, waits until *flag reaches `value`, or fills memory
 * with `value`. */
struct work {
    struct stream *after;
    unsigned long long position;
    volatile uint32_t *flag;
    char *address;
    size_t size;
    uint32_t value;
    struct work *next;
};

/* Streams are never freed, so that a stale handle is told from a live one. */
static struct stream {
    unsigned long long queued, done;
    int device, capture, mode;
    bool destroyed, non_blocking;
    pthread_t capturer;
    struct work *work;
    struct stream *next;
} *streams, *null_streams[DEVICES];

struct event {
    int device;
    bool captured;
    struct stream *stream;
    unsigned long long position;
};

static _Thread_local struct stream *thread_streams[DEVICES];
static _Thread_local int thread_mode;
static int live_events;

static struct stream *new_stream(void)
{
    struct stream *made = malloc(sizeof *made);
    *made = (struct stream){.device = current_device, .next = streams};
    return streams = made;
}

static struct stream *find_stream(uintptr_t handle)
{
    if (handle == 1 && release < ROCM_7)
        violate("hipStreamLegacy is read as a pointer by older releases");
    if (handle <= 2) {
        struct stream **slot = &(handle == 2 ? thread_streams : null_streams)[current_device];
        return *slot ? *slot : (*slot = new_stream());
    }
    struct stream *found = streams;
    while (found && (uintptr_t)found != handle)
        found = found->next;
    return found && !found->destroyed ? found : NULL;
}

#define STREAM(name, handle)                   \
    struct stream *name = find_stream(handle); \
    if (!name)                                 \
    return leave(INVALID_HANDLE)

static void advance(void)
{
    for (struct stream *stream = streams, *next; stream; stream = next) {
        next = stream->next;
        for (struct work *work; (work = stream->work); stream->done++) {
            if (work->flag && *work->flag < work->value)
                break;
            if (work->after && work->after->done < work->position)
                break;
            next = streams; /* start over: this may unblock a stream that was skipped */
            if (fill(work->address, work->value, work->size))
                violate("queued work touched memory that was gone");
            stream->work = work->next;
            free(work);
        }
    }
}

static void append(struct stream *stream, struct work work)
{
    struct work **link = &stream->work;
    while (*link)
        link = &(*link)->next;
    *(*link = malloc(sizeof work)) = work;
    stream->queued++;
}

static bool is_null(const struct stream *stream) { return stream == null_streams[stream->device]; }

/* A device's null stream and its blocking streams wait for each other. */
static bool waits_for(const struct stream *stream, const struct stream *other)
{
    return is_null(stream) != is_null(other) && other->device == stream->device &&
           !stream->non_blocking && !other->non_blocking;
}

static int enqueue(uintptr_t handle, struct work work)
{
    LOCK;
    STREAM(stream, handle);
    if (stream->capture)
        return leave(stream->capture == CAPTURING ? 0 : CAPTURE_INVALIDATED);
    append(stream, work);
    advance();
    return leave(0);
}

/* The table's lock is held. */
static void wait_until(const struct stream *stream, unsigned long long position)
{
    while (advance(), stream->done < position) {
        pthread_mutex_unlock(&table_lock);
        usleep(200);
        pthread_mutex_lock(&table_lock);
    }
}

void wait_for_streams(void)
{
    LOCK;
    for (struct stream *stream = streams; stream; stream = stream->next)
        wait_until(stream, stream->queued);
}

/* The table's lock is held. */
bool is_in_use(const char *base, size_t size)
{
    for (struct stream *stream = streams; stream; stream = stream->next)
        for (struct work *work = stream->work; work; work = work->next)
            if (work->address < base + size && base < work->address + work->size)
                return true;
    return false;
}

bool breaks_capture(void)
{
    LOCK;
    bool broke = false;
    for (struct stream *each = streams; each && thread_mode != RELAXED; each = each->next) {
        if (!each->capture || each->mode == RELAXED)
            continue;
        if (pthread_equal(each->capturer, pthread_self()) ||
            (each->mode == GLOBAL && thread_mode == GLOBAL)) {
            each->capture = INVALIDATED;
            broke = true;
        }
    }
    return broke;
}

int hipStreamCreateWithFlags(struct stream **stream, unsigned flags)
{
    API;
    LOCK;
    REQUIRE(flags <= 1);
    *stream = new_stream();
    (*stream)->non_blocking = flags;
    return leave(0);
}

int hipStreamDestroy(uintptr_t handle)
{
    API;
    LOCK;
    STREAM(stream, handle);
    REQUIRE(handle > 2);
    stream->destroyed = true;
    return leave(0);
}

int hipStreamGetFlags(uintptr_t handle, unsigned *flags)
{
    API;
    LOCK;
    REQUIRE(handle && flags);
    STREAM(stream, handle);
    *flags = stream->non_blocking;
    return leave(0);
}

int hipStreamGetDevice(uintptr_t handle, int *device)
{
    API;
    LOCK;
    STREAM(stream, handle);
    *device = stream->device;
    return leave(0);
}

int hipStreamWaitValue32(uintptr_t handle, uint32_t *flag, uint32_t value, unsigned flags,
                         uint32_t mask)
{
    API;
    REQUIRE(flag && !flags && mask == UINT32_MAX);
    return enqueue(handle, (struct work){.flag = flag, .value = value});
}

int hipMemsetAsync(char *address, int value, size_t size, uintptr_t handle)
{
    API;
    return enqueue(handle, (struct work){.address = address, .size = size, .value = value});
}

int hipStreamSynchronize(uintptr_t handle)
{
    API;
    NOT_IN_CAPTURE;
    LOCK;
    STREAM(stream, handle);
    if (stream->capture)
        return stream->capture = INVALIDATED, leave(CAPTURE_UNSUPPORTED);
    wait_until(stream, stream->queued);
    return leave(0);
}

int hipStreamQuery(uintptr_t handle)
{
    API;
    NOT_IN_CAPTURE;
    LOCK;
    STREAM(stream, handle);
    if (stream->capture)
        return stream->capture = INVALIDATED, leave(CAPTURE_UNSUPPORTED);
    advance();
    for (struct stream *other = streams; other; other = other->next)
        if ((other == stream || (is_null(stream) && waits_for(stream, other))) &&
            other->done < other->queued)
            return leave(NOT_READY);
    return leave(0);
}

/* No capture mode allows this one. */
int hipDeviceSynchronize(void)
{
    API;
    LOCK;
    for (struct stream *stream = streams; stream; stream = stream->next)
        if (stream->capture)
            return stream->capture = INVALIDATED, leave(CAPTURE_UNSUPPORTED);
    for (struct stream *stream = streams; stream; stream = stream->next)
        if (stream->device == current_device)
            wait_until(stream, stream->queued);
    return leave(0);
}

int hipEventCreateWithFlags(struct event **event, unsigned flags)
{
    (void)flags;
    API;
    LOCK;
    *event = calloc(1, sizeof **event);
    (*event)->device = current_device;
    live_events++;
    return leave(0);
}

int hipEventDestroy(struct event *event)
{
    API;
    LOCK;
    free(event);
    live_events--;
    return leave(0);
}

int hipEventRecord(struct event *event, uintptr_t handle)
{
    API;
    LOCK;
    STREAM(stream, handle);
    if (event->device != stream->device)
        return leave(INVALID_HANDLE);
    for (struct stream *other = streams; other; other = other->next)
        if (waits_for(stream, other))
            append(stream, (struct work){other, .position = other->queued});
    *event = (struct event){event->device, stream->capture, stream, stream->queued};
    return leave(0);
}

int hipStreamWaitEvent(uintptr_t handle, struct event *event, unsigned flags)
{
    API;
    REQUIRE(event && !flags);
    return enqueue(handle, (struct work){event->stream, .position = event->position});
}

static int await_event(struct event *event, bool block)
{
    NOT_IN_CAPTURE;
    LOCK;
    if (event->captured)
        return leave(CAPTURED_EVENT);
    advance();
    if (block && event->stream)
        wait_until(event->stream, event->position);
    return leave(event->stream && event->stream->done < event->position ? NOT_READY : 0);
}

int hipEventQuery(struct event *event)
{
    API;
    return await_event(event, false);
}

int hipEventSynchronize(struct event *event)
{
    API;
    return await_event(event, true);
}

int hipThreadExchangeStreamCaptureMode(int *mode)
{
    API;
    REQUIRE((unsigned)*mode <= RELAXED);
    int before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return leave(0);
}

int hipStreamBeginCapture(uintptr_t handle, int mode)
{
    API;
    LOCK;
    STREAM(stream, handle);
    REQUIRE(handle > 1 && !stream->capture);
    stream->capture = CAPTURING;
    stream->mode = mode;
    stream->capturer = pthread_self();
    return leave(0);
}

int hipStreamEndCapture(uintptr_t handle, void **graph)
{
    API;
    LOCK;
    STREAM(stream, handle);
    REQUIRE(stream->capture);
    *graph = stream->capture == CAPTURING ? stream : NULL;
    stream->capture = NOT_CAPTURING;
    return leave(*graph ? 0 : CAPTURE_INVALIDATED);
}

int hipGraphDestroy(void *graph)
{
    API;
    REQUIRE(graph);
    return leave(0);
}

int hipStreamIsCapturing(uintptr_t handle, int *status)
{
    API;
    LOCK;
    STREAM(stream, handle);
    for (struct stream *other = streams; other; other = other->next)
        if (other->capture && waits_for(stream, other))
            return leave(CAPTURE_IMPLICIT);
    *status = stream->capture;
    return leave(0);
}

/* For the tests. */

int standin_live_events(void) { return live_events; }
