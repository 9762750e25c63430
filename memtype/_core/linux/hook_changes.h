/* Works out from a system call's arguments which pages the call may change. In case of doubt, the
 * result includes too many pages. */
#ifndef MT_HOOK_CHANGES_H
#define MT_HOOK_CHANGES_H

#include <sys/uio.h>

#include "hook_code.h"

typedef struct {
    unsigned kind;  /* MT_FREED, MT_PROTECTED, or MT_MAYBE_FREED if the pages may stay */
    int advice;     /* for madvise and process_madvise; otherwise 0 */
    mt_range hull;  /* the smallest range that covers all of `ranges` */
    unsigned count; /* the number of ranges; only a range from `vector` can be empty */
    mt_range ranges[2];
    const struct iovec *vector; /* process_madvise's own list, in place of `ranges` */
    uint64_t old_break;         /* for brk: the end of the heap's last page before the call */
    bool may_grow;              /* for shmat: pages past `hull` may be replaced too */
} mt_effect;

void mt_effect_of(long number, const long args[6], mt_effect *out);

/* One of the ranges, in whole pages. */
mt_range mt_effect_range(const mt_effect *effect, unsigned index);

/* Whether an madvise on guarded pages may free them. If the free is possible but not certain, *kind
 * becomes MT_MAYBE_FREED. The answer depends on how the range is mapped now, so call this between
 * mt_flight_begin and the system call itself. */
bool mt_advice_may_free(int advice, mt_range range, unsigned *kind);

/* Returns the pages that can be reported only after a call, or an empty range:
 * - pages that the call has mapped where nothing was mapped before;
 * - with `may_grow`, the pages that shmat has replaced, or has unmapped before it failed.
 * If the range is a guess, *kind becomes MT_MAYBE_FREED. Call this function after every hooked
 * call, because it also keeps track of System V segments. */
mt_range mt_found_gone(long number, const long args[6], const mt_effect *effect, long result,
                       unsigned *kind);

#endif
