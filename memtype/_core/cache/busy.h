/* A GPU's driver holds its own lock across long calls into the kernel, as when it pins several GiB.
 * A query waits for that lock, and a query that held the GIL would stop every Python thread as
 * well.
 *
 * So a caller that has the GIL releases it while the driver is in the kernel. At other times the
 * caller keeps the GIL, because getting it back from a busy Python thread would add milliseconds to
 * each hit.
 */
#ifndef MT_BUSY_H
#define MT_BUSY_H

#include "activity.h"

typedef struct {
    _Atomic(mt_activity *) activity; /* the one most recently given to any cache, or NULL */
    /* Set by the Python binding. release_gil returns NULL if this thread does not have the GIL. */
    void *(*release_gil)(void);
    void (*restore_gil)(void *thread_state);
} mt_busy_state;

extern mt_busy_state mt_busy __attribute__((visibility("hidden")));

/* Call it with no lock held. Pass the result to mt_after_driver_call. */
mt_inline void *mt_before_driver_call(void)
{
    mt_activity *activity = mt_load(mt_busy.activity);
    bool in_kernel = activity && mt_load(activity->calls) & MT_CALLS_IN_KERNEL;
    return mt_unlikely(in_kernel) && mt_busy.release_gil ? mt_busy.release_gil() : NULL;
}

mt_inline void mt_after_driver_call(void *thread_state)
{
    if (mt_unlikely(thread_state))
        mt_busy.restore_gil(thread_state);
}

#endif
