#include "hit.h"

#include "sweep.h"

static bool can_serve(const rg_registry *registry, const rg_region *region,
                      const rg_request *request, bool may_take_gil)
{
    return rg_fits(registry, region, request->first, request->last, request->needs) &&
           (may_take_gil || !(RG_GET(region->traits) & MT_TEST_NEEDS_GIL)) &&
           (mt_load(region->state) & (RG_FINAL | RG_REFERENCES)) != RG_FINAL;
}

/* An unpublished region serves a remote request only if it covers exactly the bytes asked for. */
static rg_region *search_remote(rg_registry *registry, const rg_request *request, rg_span aligned,
                                bool may_take_gil)
{
    mt_intervals *set = &registry->sets[RG_REMOTE];
    mt_interval key = {.first = aligned.first - 1, .last = UINT64_MAX};
    mt_interval *node = aligned.first ? &key : NULL;
    while ((node = mt_intervals_next(set, node, request->first, request->last))) {
        if (can_serve(registry, MT_CONTAINER(node, rg_region, place), request, may_take_gil))
            return MT_CONTAINER(node, rg_region, place);
        /* If this region is too long, skip the others with the same start, which are no shorter. */
        if (node->last > aligned.last) {
            key.first = node->first;
            node = &key;
        }
    }
    return NULL;
}

static rg_region *search_local(rg_registry *registry, rg_request *request, rg_span aligned,
                               bool may_take_gil)
{
    /* Most misses overlap no region. `alone_at` records that, so that later searches for this
     * request can be skipped until another region begins to serve. */
    mt_intervals *set = &registry->sets[RG_LOCAL];
    mt_interval *lowest = mt_intervals_next(set, NULL, aligned.last, aligned.first);
    request->alone_at = lowest ? 0 : registry->openings;
    for (mt_interval *node = lowest; node && node->first <= request->first;
         node = mt_intervals_next(set, node, request->first, request->last))
        if (can_serve(registry, MT_CONTAINER(node, rg_region, place), request, may_take_gil))
            return MT_CONTAINER(node, rg_region, place);
    return NULL;
}

rg_region *rg_search(rg_registry *registry, rg_request *request, bool may_take_gil)
{
    if (request->alone_at == registry->openings)
        return NULL;
    if (request->needs & RG_REMOTE_BITS || rg_forbids_overlap(registry))
        MT_EACH_COVERING(node, &registry->sets[RG_PUBLISHED], request->first, request->last)
            if (can_serve(registry, MT_CONTAINER(node, rg_region, place), request, may_take_gil))
                return MT_CONTAINER(node, rg_region, place);
    rg_span aligned = rg_aligned(registry, (rg_span){request->first, request->last});
    return rg_key_bits(registry, request->needs)
               ? search_remote(registry, request, aligned, may_take_gil)
               : search_local(registry, request, aligned, may_take_gil);
}

/* A region that fits the request, with one more reference. Its guard is not tested. */
static rg_region *candidate(rg_registry *registry, rg_request *request, bool may_take_gil)
{
    rg_region *region = rg_look_up(registry, request->first, request->needs);
    uint64_t state = region ? mt_load(region->state) : 0;
    if (mt_likely(region && can_serve(registry, region, request, may_take_gil) &&
                  rg_add_reference(region, state)))
        return region;
    rg_lock(registry);
    do /* retry if the region's last release came between the search and rg_add_reference */
        region = rg_search(registry, request, may_take_gil);
    while (region && !rg_add_reference(region, mt_load(region->state)));
    if (region)
        rg_index_add(region, request->first);
    rg_unlock(registry);
    return region;
}

static void count_hit(rg_registry *registry, rg_region *region, bool may_take_gil)
{
    mt_count(&registry->hits, region->tally);
    mt_lane *lane = mt_own_lane(&registry->hits);
    uint64_t now = rg_next_tick(registry, lane);
    mt_store(region->used, now);
    if (lane)
        lane->ticks = now;
    else /* a racing thread may overwrite the clock, which only blurs the order of eviction */
        mt_store(registry->clock, now);
    if (mt_unlikely(now % RG_SWEEP_EVERY == 0 && mt_load(registry->swept.region_count)))
        rg_sweep_at_hit(registry, now / RG_SWEEP_EVERY, may_take_gil);
}

void rg_share_region(rg_region *region, unsigned needs)
{
    if (!(needs & RG_REMOTE_BITS))
        return;
    rg_lock(region->registry);
    region->for_peers = true;
    if (rg_serves_once(region, needs))
        rg_end_at_last_release(region);
    rg_unlock(region->registry);
}

static void after_hit(rg_registry *registry, rg_region *region, const rg_request *request)
{
    rg_note_shortcut(region, request->first, request->needs);
    /* This needs no atomic add: only Python callers pass arrays, and they hold the GIL. */
    if (request->array)
        mt_store(region->growth.asked,
                 mt_load(region->growth.asked) + (request->last - request->first + 1));
    if (mt_unlikely(rg_forbids_overlap(registry)))
        rg_share_region(region, request->needs);
}

rg_region *rg_hit(rg_registry *registry, rg_request *request, bool may_take_gil)
{
    if (!rg_sync(registry))
        return NULL;
    for (rg_region *region; (region = candidate(registry, request, may_take_gil));) {
        mt_purpose purpose = MT_FOR_HIT | (may_take_gil ? 0 : MT_KEEP_GIL);
        mt_verdict verdict = rg_test(region, request->first, request->last, purpose);
        /* A test also applies new events, and such an event may have ended the region. */
        if (mt_likely(verdict == MT_HOLDS && !(mt_load(region->state) & RG_LOST))) {
            after_hit(registry, region, request);
            count_hit(registry, region, may_take_gil);
            return region;
        }
        uint64_t state = rg_drop_references(region, 1);
        if (state) {
            rg_lock(registry);
            rg_settle(region, state, NULL, NULL);
            rg_unlock(registry);
        }
        /* MT_UNSURE leaves the region serving, so another search would only find it again. In every
         * other case the region has been retired, and the loop tries the next candidate. */
        if ((request->unsure = verdict == MT_UNSURE))
            break;
    }
    return NULL;
}
