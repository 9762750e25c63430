/* Hits, which take no lock.
 *
 * The region that an index gives may be out of date. Its slot (the rg_region struct) may even be
 * reused for another region while a hit reads it. So a hit reads the region's state, tests its
 * bounds and rights, and then adds a reference only if the state is still the same. The state
 * includes a count of the slot's reuses, so an unchanged state proves that the tested fields belong
 * to the same region. If the test fails, the hit searches the registry's regions under the lock,
 * and corrects the index. */
#ifndef RG_HIT_H
#define RG_HIT_H

#include "index.h"
#include "regions.h"

#define RG_SWEEP_EVERY 128

/* Adds a reference if the region's state is still `state`. The caller must have read `state` before
 * testing the region's fields. */
mt_inline bool rg_add_reference(rg_region *region, uint64_t state)
{
    const uint64_t generation = state & -RG_GENERATION;
    do {
        bool is_ending = (state & (RG_FINAL | RG_REFERENCES)) == RG_FINAL;
        if (mt_unlikely(state & RG_NO_HITS || is_ending))
            return false;
        if (mt_likely(atomic_compare_exchange_strong(&region->state, &state, state + 1)))
            return true;
    } while ((state & -RG_GENERATION) == generation);
    return false;
}

/* Whether a region may serve a request for fewer bytes than it has. `key` is the request's
 * rg_key_bits: a remote key must not give peers access to more bytes than were asked for. */
mt_inline bool rg_serves_any_part(const rg_region *region, unsigned key)
{
    return (!key || RG_GET(region->published)) && !(RG_GET(region->traits) & RG_WHOLE_ONLY);
}

/* Whether a region's bounds and rights suit a request. Its guard is not tested. */
mt_inline bool rg_fits(const rg_registry *registry, const rg_region *region, uint64_t first,
                       uint64_t last, unsigned needs)
{
    unsigned grants = RG_GET(region->grants), key = rg_key_bits(registry, needs);
    if (first < RG_GET(region->first) || last > RG_GET(region->last) || (grants & needs) != needs ||
        rg_key_bits(registry, grants) != key)
        return false;
    if (rg_serves_any_part(region, key))
        return true;
    uint64_t start = RG_GET(region->first) - RG_GET(region->lead);
    uint64_t alignment = registry->registrar.alignment;
    return first - start < alignment && start + (RG_GET(region->nbytes) - 1) - last < alignment;
}

/* The commonest hit, fully inlined: default access, on a region that needs no test. In any other
 * case it returns NULL, and has changed nothing. */
mt_inline rg_region *rg_plain_hit(rg_registry *registry, uint64_t first, uint64_t last)
{
    mt_lane *lane = mt_own_lane(&registry->hits);
    if (mt_unlikely(!lane || !rg_is_up_to_date(registry) || mt_load(registry->has_dead)))
        return NULL;
    uint64_t now = rg_next_tick(registry, lane);
    if (mt_unlikely(now % RG_SWEEP_EVERY == 0 && mt_load(registry->swept.region_count)))
        return NULL;
    rg_region *region = mt_load(*rg_shortcut(registry, first));
    if (mt_unlikely(!region))
        return NULL;
    uint64_t state = mt_load(region->state);
    if (mt_unlikely(first < RG_GET(region->first) || last > RG_GET(region->last) ||
                    (RG_GET(region->grants) & (RG_MOST | RG_REMOTE_BITS)) != RG_MOST ||
                    RG_GET(region->traits) & (MT_NEEDS_TEST | RG_WHOLE_ONLY) ||
                    !rg_add_reference(region, state)))
        return NULL;
    mt_store(region->used, lane->ticks = now);
    mt_bump(&lane->counts[region->tally]);
    return region;
}

/* Drops references. If they were the last, and the region must now be ended or queued as idle,
 * returns the state to pass to rg_settle. Otherwise returns 0. */
mt_inline uint64_t rg_drop_references(rg_region *region, uint64_t count)
{
    uint64_t state = atomic_fetch_sub(&region->state, count);
    return mt_unlikely(state & (RG_FINAL | RG_REQUEUE)) && (state & RG_REFERENCES) == count ? state
                                                                                            : 0;
}

/* Whether the region must end at its last release, once it has served a request for `needs`. */
mt_inline bool rg_serves_once(const rg_region *region, unsigned needs)
{
    const rg_settings *settings = &region->registry->settings;
    return !region->keep_id && !RG_GET(region->published) &&
           (settings->holds_owner || (needs & RG_REMOTE_BITS && !settings->keep_remote));
}

/* Call this for each new lease on a region, to record whether the lease is for peers. Where
 * overlaps are forbidden, a remote lease can hit a region that only local leases have used so
 * far. */
void rg_share_region(rg_region *region, unsigned needs);

/* Handles every kind of hit. Returns a region with one more reference, or NULL. Never calls a
 * registrar. */
rg_region *rg_hit(rg_registry *registry, rg_request *request, bool may_take_gil);

/* Lock held. Returns a serving region that fits the request and is not being ended by a release, or
 * NULL. */
rg_region *rg_search(rg_registry *registry, rg_request *request, bool may_take_gil);

#endif
