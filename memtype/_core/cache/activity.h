/* A count of a GPU driver's calls into the kernel. The driver cannot free most allocations without
 * such a call. So if the count did not move while an answer was checked, that answer stays valid
 * until the count moves. A source passes this struct to a cache in a capsule. The struct must last
 * as long as the process. */
#ifndef MT_ACTIVITY_H
#define MT_ACTIVITY_H

#include "ranges/slab.h"

#define MT_ACTIVITY_CAPSULE "memtype.activity"

/* A call adds MT_CALL_BEGINS to `calls` before it enters the kernel, and takes 1 away afterwards.
 * So the high bits count calls, and the low bits count those that are still in the kernel. */
#define MT_CALLS_IN_KERNEL 0xffffull
#define MT_CALL_BEGINS (MT_CALLS_IN_KERNEL + 2)

typedef struct {
    _Alignas(64) _Atomic uint64_t calls;
    /* The driver's import slot for the counted function. Calls are counted only while the slot
     * holds `hook`. */
    void *_Atomic *slot;
    void *hook;
    /* Returns whether the counting is known to work: a trial call to the driver has raised `calls`.
     * This is called before each check that might be remembered for an epoch. It may run on any
     * thread, with or without the GIL, and no lock is held. */
    bool (*proven)(void);
    /* Whether a VMM chunk is accessible now. A check of an inaccessible chunk must not be
     * remembered, because such a chunk can be unmapped with no kernel call. The stamp does not show
     * whether access was removed, so this function is asked as well. Like `proven`, it may run on
     * any thread, with or without the GIL, and no lock is held. */
    bool (*has_access)(uint64_t address, int device);
    /* Returns the milliseconds since any other thread last returned from the kernel. With
     * `counting_queries` any call counts, and without it only calls that can change memory. The
     * function takes no lock and does not call the driver. */
    uint64_t (*ms_since_last_call)(bool counting_queries);
    /* Returns true if the driver has not started yet, and so owns no memory. Once the driver has
     * started, this function pointer is NULL. */
    bool (*_Atomic is_off)(void);
} mt_activity;

#endif
