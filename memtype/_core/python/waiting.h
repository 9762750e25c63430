/* Waits for the work that a GPU, or JAX, still has queued on a buffer. The GIL is held. */
#ifndef MT_WAITING_H
#define MT_WAITING_H

#include "buffers.h"
#include "gpu_calls.h"

#define MT_STREAMS_REMEMBERED 8

/* A stream or an event of a GPU's driver. Without `gpu`, the handle is a Python function that tells
 * whether the work is done. */
typedef struct {
    const mt_gpu_calls *gpu;
    void *handle;
    int device; /* for a default stream; -1 means the thread's current device */
} mt_work;

/* The state of waiting during one call by the user. One call may cover many buffers. */
typedef struct {
    PyObject *how;        /* borrowed: the value of `wait=` */
    bool blocks;          /* if not, unfinished work is reported and not waited for */
    uint64_t deadline;    /* on the clock of mt_now; 0 for none */
    uint64_t nanoseconds; /* spent blocked so far */

    bool finished; /* the event or stream in `how` has been waited for */
    /* The last kind of memory that wait_for_unnamed has finished with, or 0. Later rows of that
     * kind can skip the wait. */
    uint32_t unnamed_kind;
    /* For torch and CuPy, a bit for each device whose current stream has been waited for. */
    uint64_t devices[2];
    unsigned stream_count;
    mt_work streams[MT_STREAMS_REMEMBERED]; /* the last ones that have been waited for */
} mt_waiter;

/* Clears only the fields before `streams`. Zeroing `streams` too would slow every hit. */
static inline void mt_begin_waiting(mt_waiter *waiter, PyObject *how, bool blocks)
{
    __builtin_memset(waiter, 0, offsetof(mt_waiter, streams));
    waiter->how = how, waiter->blocks = blocks;
}

/* `buffer` is NULL for a bare address. `kind` is the memory's kind (cache/kinds.h), or 0. Returns 1
 * once the work is done, 0 if the work is unfinished and the waiter does not block, and -1 with an
 * exception. The call may run Python code, and releases the GIL while it blocks, so the caller must
 * hold no lock. */
int mt_wait(mt_waiter *waiter, const mt_buffer *buffer, uint32_t kind);

#endif
