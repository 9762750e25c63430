/* Deregisters the regions that a call has "claimed", that is, taken on the job of deregistering.
 * The lock is not held, unless a function's comment says so. */
#ifndef RG_ENDING_H
#define RG_ENDING_H

#include "call.h"

#define RG_DROP_FAILED                                                                         \
    "dropping the registration of %" PRIu64 " bytes at %#" PRIx64 " failed, and the registry " \
    "will not try again"

memtype_region rg_describe(const rg_region *region);
void rg_deregister_natively(rg_region *region, rg_call *call);

/* Deregisters the regions that the call has claimed. Every call that may have claimed a region must
 * end with this. If this thread may not call the registrar at the moment, the regions are left
 * dead, for a later call to deregister. */
void rg_finish(rg_registry *registry, rg_call *call);

/* Claims the dead regions for `chain`, and calls rg_finish. */
void rg_end_dead(rg_registry *registry, rg_chain *chain, rg_call *call);

/* Waits until the regions in the span that other threads have already claimed are deregistered. */
void rg_await_endings(rg_registry *registry, rg_span span, rg_call *call);

/* Lock held. If another thread has claimed the region, makes this call's rg_finish wait until that
 * thread has deregistered it. */
void rg_await_if_taken(const rg_region *region, rg_call *call);
/* Whether a region in the span has stopped serving, but is still registered. */
bool rg_has_yet_to_end(rg_registry *registry, rg_span span);

void rg_start_thread_if_wanted(rg_registry *registry);

mt_inline uint64_t rg_deregistrations(rg_registry *registry)
{
    return RG_GET(registry->stats.counts.deregistrations);
}

#endif
