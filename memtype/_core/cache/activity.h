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
    /* Returns whether a probe has shown that the driver's calls move the count. It is called before
     * each check that might be remembered for an epoch: on any thread, with no lock held, and
     * perhaps without the GIL. */
    bool (*proven)(void);
    /* Whether a VMM chunk is accessible now. An inaccessible chunk can be unmapped with no kernel
     * call, and removing access does not change its stamp. So each check of a VMM chunk calls this,
     * under the same conditions as `proven`. */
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
