#include "sweep.h"

#include "keeps.h"
#include "regions.h"

#define MOST_IN_A_SPAN 16

/* Picks the next region to test. The caller must pass it to rg_stop_observing afterwards. */
static rg_region *next_region(rg_registry *registry)
{
    rg_region *region = NULL;
    rg_lock(registry);
    if (!rg_is_alone(&registry->swept.regions)) {
        region = MT_CONTAINER(registry->swept.regions.next, rg_region, sweep);
        rg_list_move(&registry->swept.regions, &region->sweep);
        rg_observe(region);
    }
    rg_unlock(registry);
    return region;
}

void rg_sweep_at_hit(rg_registry *registry, uint64_t turn, bool may_take_gil)
{
    rg_region *region = next_region(registry);
    if (!region)
        return;
    uint64_t at = region->first + turn * 0x9e3779b97f4a7c15ull % (region->last - region->first + 1);
    if (may_take_gil || !(region->traits & MT_TEST_NEEDS_GIL))
        rg_test(region, at, at, MT_FOR_SWEEP | (may_take_gil ? 0 : MT_KEEP_GIL));
    rg_stop_observing(region);
}

static void sweep_keep(rg_registry *registry, mt_purpose purpose)
{
    rg_keep *keep = NULL;
    rg_lock(registry);
    if (!rg_is_alone(&registry->swept.keeps)) {
        keep = MT_CONTAINER(registry->swept.keeps.next, rg_keep, sweep);
        rg_list_move(&registry->swept.keeps, &keep->sweep);
        keep->users++;
    }
    rg_unlock(registry);
    if (!keep)
        return;
    if (rg_cache->test(keep->watch, 0, UINT64_MAX, purpose) == MT_ENDED) {
        rg_lock(registry);
        rg_end_keep(keep, &RG_EVERYWHERE, NULL);
        rg_unlock(registry);
    }
    rg_drop_keep(keep);
}

void rg_sweep(rg_registry *registry, uint64_t most, mt_purpose purpose)
{
    uint64_t regions = mt_load(registry->swept.region_count);
    uint64_t keeps = mt_load(registry->swept.keep_count);
    rg_region *region;
    for (uint64_t i = 0; i < most && i < regions && (region = next_region(registry)); i++) {
        rg_test(region, 0, UINT64_MAX, purpose);
        rg_stop_observing(region);
    }
    for (uint64_t i = 0; i < most && i < keeps; i++)
        sweep_keep(registry, purpose);
}

void rg_sweep_span(rg_registry *registry, rg_span span)
{
    if (!mt_load(registry->swept.region_count) && !mt_load(registry->swept.has_had_files))
        return;
    rg_region *found[MOST_IN_A_SPAN];
    unsigned count = 0, seen = 0;
    rg_lock(registry);
    for (int set = 0; set < RG_NOT_SERVING; set++)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], span.first, span.last) {
            rg_region *region = MT_CONTAINER(node, rg_region, place);
            if (seen++ >= MOST_IN_A_SPAN)
                break;
            if (region->traits & (MT_ENDS_SILENTLY | MT_ON_A_FILE))
                rg_observe(found[count++] = region);
        }
    rg_unlock(registry);
    while (count--) {
        rg_test(found[count], span.first, span.last, MT_FOR_HIT);
        rg_stop_observing(found[count]);
    }
}
