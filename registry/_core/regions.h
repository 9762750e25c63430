/* Moves regions from phase to phase, and keeps the sets, indexes and queues in step.
 *
 * Where a function takes a chain, it claims for that chain the regions that it makes needless. With
 * NULL it leaves them dead. The lock is held, up to the last section. */
#ifndef RG_REGIONS_H
#define RG_REGIONS_H

#include "call.h"

rg_region *rg_new_region(rg_registry *registry, rg_span span); /* PENDING, with one reference */
/* Lets a pending region serve hits. With `once` it ends at its last release. A publication gives up
 * the miss's reference. */
void rg_serve(rg_region *region, bool once);
/* For a region that the caller has a lease on, or a pending one, which will then never serve. */
void rg_end_at_last_release(rg_region *region);

/* Stops new leases on a region. It ends now if it is idle, or else at its last release. */
void rg_retire(rg_region *region, rg_chain *chain);
bool rg_claim_if_idle(rg_region *region, rg_chain *chain);
void rg_claim_regardless(rg_region *region, rg_chain *chain); /* its leases stop being valid */
/* Like rg_retire, but a pending region is only marked, and the miss that is making it retires it.
 * `lost` is NULL if the pages have stayed. Otherwise the leases on those bytes stop being valid. */
void rg_outdate(rg_region *region, const rg_span *lost, rg_chain *chain);
void rg_unpublish(rg_region *region, rg_chain *chain);

/* Call this after taking the last reference away from a region whose `state` then had RG_FINAL or
 * RG_REQUEUE. */
void rg_settle(rg_region *region, uint64_t state, rg_chain *own, rg_chain *evicted);

/* Evicts up to `count` regions from the queues up to `last_queue`. Returns how many it found. */
uint64_t rg_evict(rg_registry *registry, uint64_t count, unsigned last_queue, rg_chain *chain);

void rg_claim_dead(rg_registry *registry, rg_chain *chain);
void rg_unclaim(rg_chain *chain); /* leaves its regions dead */
void rg_begin_ending(rg_region *region);
/* Frees the region's slot, unless it is stuck or still has its guard. */
void rg_after_ending(rg_region *region, bool is_stuck, rg_chain *chain);

/* Whether anything refers to the slot of a region that has stopped serving. Once false it stays
 * false, so this needs no lock. */
mt_inline bool rg_is_in_use(const rg_region *region)
{
    /* Read `observers` last. A lease or the publisher may add one just before it lets go. */
    return mt_load(region->state) & (RG_REFERENCES | RG_FINAL) || RG_GET(region->published) ||
           mt_load(region->observers);
}

/* An observer keeps the region's slot and guard alive, but not its registration. So it never delays
 * a deregistration. */
mt_inline void rg_observe(rg_region *region) { atomic_fetch_add(&region->observers, 1); }

/* The lock is not held for the rest. */

void rg_stop_observing(rg_region *region);
void rg_hear(void *region, mt_news news, uint64_t first, uint64_t last); /* a guard's notify */

/* Tests some bytes of a region that the caller observes or has a lease on. Retires the region if
 * its guard has ended. */
mt_verdict rg_test(rg_region *region, uint64_t first, uint64_t last, mt_purpose purpose);

/* True if there has been no event that could end a guard since the last rg_sync. A fork counts as
 * one. */
mt_inline bool rg_is_up_to_date(rg_registry *registry)
{
    return mt_likely(mt_load(*registry->event_count) == mt_load(registry->seen_count));
}

bool rg_catch_up(rg_registry *registry);

/* Makes the cache apply every free that has returned, which retires the regions on that memory.
 * False in a forked child. */
mt_inline bool rg_sync(rg_registry *registry)
{
    return rg_is_up_to_date(registry) || rg_catch_up(registry);
}

#endif
