/* A miss: prepare the request, add a pending region, take a guard, call the registrar, commit.
 *
 * The pending region is in the registry from the start, so that a free, an invalidate or the end of
 * a keep can find the region and keep it from serving hits. Python code runs only where a step
 * explicitly calls Python, so no signal handler or finalizer can leave a step half done. */
#ifndef RG_MISS_H
#define RG_MISS_H

#include "plan.h"

#define RG_REFUSED "%s refused %" PRIu64 " bytes at %#" PRIx64 /* name, nbytes, address */

/* Returns a region with a reference for the caller. For a request to publish, returns the
 * publication, on which the caller has no reference. Returns NULL after a failure. If
 * call->interrupt is set, a region may still be returned, and the caller must release it. */
rg_region *rg_miss(rg_registry *registry, rg_request *request, rg_call *call);

bool rg_register_natively(rg_region *region, rg_call *call);
/* Fails the call because the memory is UNKNOWN, and returns false. Takes ownership of `info`, which
 * is NULL or a MemInfo that gives the reason. */
bool rg_refuse_unknown(const rg_request *request, struct _object *info, rg_call *call);

/* The steps of a miss, which miss_many.c uses too. False means a failure, unless a step's comment
 * says otherwise. */

typedef struct {
    rg_registry *registry;
    rg_request *request;
    rg_call *call;
    unsigned grants;
    rg_plan plan;
    rg_region *region;
    const char *uncached; /* if set, why the region can serve only this lease */
} rg_work;

/* Call rg_prepare before rg_enter, and the other steps after rg_enter. */
bool rg_prepare(rg_registry *registry, rg_request *request, rg_call *call);
/* Finds out what the memory is and what access it allows. Refuses what the registrar cannot take.
 */
bool rg_identify(rg_work *work);

/* Lock held. Where regions must not overlap, ends the idle regions in a span. Returns false,
 * without failing the call, if a region remains in the way. */
bool rg_clear_span(rg_registry *registry, rg_span span, rg_call *call);
bool rg_enter_plan(rg_work *work); /* lock held; sets work->region */
void rg_prefault(rg_work *work);
bool rg_take_guard(rg_work *work); /* sets `uncached` if a free of the pages could go unnoticed */
/* Widening is wasted on a region that serves only one lease. The exception is a registrar that
 * forbids overlaps. There, the other rows of a batch may have to share this region, because their
 * own regions would overlap it. */
mt_inline bool rg_is_too_wide(const rg_work *work)
{
    return work->plan.wide && work->uncached && !rg_forbids_overlap(work->registry);
}
/* Finishes the deregistrations that must come before a registration in this span. Returns false,
 * without failing the call, if this thread cannot finish them. */
bool rg_end_predecessors(rg_registry *registry, rg_span span, rg_call *call);
bool rg_call_registrar(rg_region *first, rg_call *call); /* takes a chain of regions */
/* If this returns false without failing the call, the caller should retry with a narrow plan. */
bool rg_commit(rg_work *work);
void rg_give_up(rg_work *work); /* ends the pending region after any step has returned false */

#endif
