/* Updates a registry's statistics. No decision depends on the statistics. The registry's lock is
 * held unless a function's comment says otherwise. */
#ifndef RG_STATS_H
#define RG_STATS_H

#include "registry.h"

/* The row in which hits and misses on this memory are counted. `answer` is NULL if unknown. */
unsigned rg_tally(rg_registry *registry, const mt_answer *answer);

void rg_count_registration(rg_region *region);
/* `in_registrar` is the time spent in the registrar. `in_all` also includes the callbacks' time,
 * and is charged to the miss that made the region. */
void rg_count_deregistration(rg_region *region, uint64_t in_registrar, uint64_t in_all);
void rg_count_eviction(rg_region *region);
void rg_count_uncached(rg_registry *registry, const char *reason);

/* Records that a cached region has stopped serving: its memory was freed, or it was dropped. */
void rg_count_loss(rg_region *region, bool freed);
/* The cause of the miss that made this cacheable region. `merged` is true if the region has
 * replaced smaller regions. */
rg_cause rg_cause_of(rg_region *region, bool merged);
/* `region` is NULL if the miss failed. */
void rg_count_miss(rg_registry *registry, rg_region *region, unsigned tally, unsigned caller,
                   uint64_t began, uint64_t now);

/* Counts the held leases into `causes.now`. It reads the regions' references, so hits and releases
 * do no counting of their own. */
void rg_count_holders(rg_registry *registry);
/* Call this before ending leases that nobody released, so that a statistics dump at exit still
 * shows those leases. */
void rg_count_abandoned(rg_registry *registry);
/* Call this, without the lock, before the garbage collector releases a lease. It calls
 * rg_count_abandoned, unless it has done so recently. */
void rg_before_collecting(rg_registry *registry);

#endif
