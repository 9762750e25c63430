/* Moves regions from phase to phase, and keeps the sets, indexes and queues in step.
 *
 * A "chain" lists the regions that a call has claimed, and will deregister after it unlocks. A
 * function that takes a chain claims the regions that must now end, and adds them to the chain. If
 * the chain is NULL, those regions are marked dead instead.
 *
 * The caller must hold the registry's lock, except for the functions in the last section. */
#ifndef RG_REGIONS_H
#define RG_REGIONS_H

#include "call.h"

rg_region *rg_new_region(rg_registry *registry, rg_span span); /* PENDING, with one reference */
/* Lets a pending region serve hits. With `once`, the region ends at its last release. If the region
 * is a publication, its one reference is dropped, because `published` keeps it open instead. */
void rg_serve(rg_region *region, bool once);
/* Makes a region end at its last release. The region must be pending, or the caller must have a
 * lease on it. A pending region will then never serve hits. */
void rg_end_at_last_release(rg_region *region);

/* Stops new leases on a region. The region ends now if it is idle, or else at its last release. */
void rg_retire(rg_region *region, rg_chain *chain);
bool rg_claim_if_idle(rg_region *region, rg_chain *chain);
void rg_claim_regardless(rg_region *region, rg_chain *chain); /* its leases stop being valid */
/* Like rg_retire, except that a pending region only gets RG_FINAL: the miss that is registering it
 * retires it later. `lost` is the range whose pages are gone, or NULL if no pages are. Leases on
 * the lost bytes stop being valid. */
void rg_outdate(rg_region *region, const rg_span *lost, rg_chain *chain);
void rg_unpublish(rg_region *region, rg_chain *chain);

/* Call this after dropping a region's last reference, if `state` at that moment had RG_FINAL or
 * RG_REQUEUE set. */
void rg_settle(rg_region *region, uint64_t state, rg_chain *own, rg_chain *evicted);

/* Evicts up to `count` regions from the queues up to `last_queue`. Returns how many it found. */
uint64_t rg_evict(rg_registry *registry, uint64_t count, unsigned last_queue, rg_chain *chain);

void rg_claim_dead(rg_registry *registry, rg_chain *chain);
void rg_unclaim(rg_chain *chain); /* leaves its regions dead */
void rg_begin_ending(rg_region *region);
/* Frees the region's slot, unless it is stuck or still has its guard. */
void rg_after_ending(rg_region *region, bool is_stuck, rg_chain *chain);

/* Whether anything refers to the slot of a region that has stopped serving. A false result never
 * turns true again, so no lock is needed. */
mt_inline bool rg_is_in_use(const rg_region *region)
{
    /* Read `observers` last. A lease or the publisher may add an observer and then release the
     * region. If both happened between our reads, the opposite order would see neither user. */
    return mt_load(region->state) & (RG_REFERENCES | RG_FINAL) || RG_GET(region->published) ||
           mt_load(region->observers);
}

/* Adds an "observer": a user of the region that holds no reference, such as a thread that is
 * testing its guard. An observer keeps the region's slot and guard alive, but not its registration.
 * So an observer never delays a deregistration. */
mt_inline void rg_observe(rg_region *region) { atomic_fetch_add(&region->observers, 1); }

/* The functions below are called without the lock. */

void rg_stop_observing(rg_region *region);
/* A guard's `notify` callback. */
void rg_hear(void *region, mt_news news, uint64_t first, uint64_t last);

/* Asks a region's guard whether the pages under some bytes are still the same. Retires the region
 * if the guard has ended. The caller must have a lease on the region, or have called rg_observe. */
mt_verdict rg_test(rg_region *region, uint64_t first, uint64_t last, mt_purpose purpose);

/* True if there has been no event that could end a guard since the last rg_sync. A fork counts as
 * such an event. */
mt_inline bool rg_is_up_to_date(rg_registry *registry)
{
    return mt_likely(mt_load(*registry->event_count) == mt_load(registry->seen_count));
}

bool rg_catch_up(rg_registry *registry);

/* Makes the cache apply the events of all completed frees, which retires the regions on the freed
 * memory. Returns false in a forked child. */
mt_inline bool rg_sync(rg_registry *registry)
{
    return rg_is_up_to_date(registry) || rg_catch_up(registry);
}

#endif
