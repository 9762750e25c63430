#include "stats.h"

#include <string.h>

#include "ranges/clock.h"

#define LEAK_COUNT_EVERY (250 * MT_MILLISECOND)

/* Counters */

unsigned rg_tally(rg_registry *registry, const mt_answer *answer)
{
    const memtype_info *info = answer ? rg_cache->kind(answer->kind) : NULL;
    int type = info ? info->type : MEMTYPE_UNKNOWN;
    const char *backend = !info ? "none" : info->backend ? info->backend : "host";
    rg_counts *counts = &registry->stats.counts;
    unsigned row = 0;
    for (; row < counts->tallies; row++)
        if (counts->rows[row].type == type &&
            (counts->rows[row].backend == backend || !strcmp(counts->rows[row].backend, backend)))
            return row;
    if (row == RG_TALLIES)
        return row - 1;
    counts->rows[row].type = type;
    counts->rows[row].backend = backend;
    return counts->tallies++;
}

void rg_count_registration(rg_region *region)
{
    rg_counts *counts = &region->registry->stats.counts;
    counts->registrations++;
    counts->regions++;
    counts->bytes += region->nbytes;
    counts->sizes[mt_size_class(region->nbytes)]++;
    if (counts->bytes > counts->peak_bytes)
        counts->peak_bytes = counts->bytes;
}

void rg_count_deregistration(rg_region *region, uint64_t in_registrar, uint64_t in_all)
{
    rg_stats *stats = &region->registry->stats;
    RG_SET(stats->counts.deregistrations, stats->counts.deregistrations + 1); /* read unlocked */
    stats->counts.regions--;
    stats->counts.bytes -= region->nbytes;
    stats->counts.registrar_nanoseconds += in_registrar;
    stats->causes.costs[region->origin.caller][region->origin.cause].nanoseconds += in_all;
}

void rg_count_eviction(rg_region *region)
{
    rg_stats *stats = &region->registry->stats;
    stats->counts.evictions++;
    rg_reuse_evicted(&stats->reuse, rg_start(region), region->nbytes);
}

void rg_count_uncached(rg_registry *registry, const char *reason)
{
    registry->stats.counts.uncached++;
    mt_count_reason(&registry->stats.reasons, reason);
}

/* The causes of misses */

void rg_count_loss(rg_region *region, bool freed)
{
    rg_causes *causes = &region->registry->stats.causes;
    (freed ? causes->freed : causes->dropped)[mt_size_class(region->nbytes)]++;
}

rg_cause rg_cause_of(rg_region *region, bool merged)
{
    rg_registry *registry = region->registry;
    rg_causes *causes = &registry->stats.causes;
    const rg_amount *plain = &registry->queues[RG_PLAIN].total;
    const rg_amount *open = &registry->queues[RG_LEFT_OPEN].total;
    unsigned size = mt_size_class(region->nbytes);
    if (rg_reuse_registered(&registry->stats.reuse, rg_start(region), region->nbytes,
                            plain->regions + open->regions + 1,
                            plain->bytes + open->bytes + region->nbytes))
        return RG_WAS_EVICTED;
    if (merged)
        return RG_MERGED;
    if (causes->freed[size])
        return causes->freed[size]--, RG_WAS_FREED;
    if (causes->dropped[size])
        return causes->dropped[size]--, RG_WAS_DROPPED;
    return RG_FIRST_USE;
}

static void note_date(rg_registry *registry, uint64_t now)
{
    rg_causes *causes = &registry->stats.causes;
    if (causes->date_count == RG_DATES) {
        causes->date_count /= 2;
        for (unsigned i = 0; i < causes->date_count; i++)
            causes->dates[i] = causes->dates[2 * i];
    }
    causes->dates[causes->date_count].tick = mt_load(registry->clock);
    causes->dates[causes->date_count++].time = now;
    uint64_t step = (now - causes->dates[0].time) / (RG_DATES / 2);
    causes->next_date = now + (step > MT_MILLISECOND ? step : MT_MILLISECOND);
}

/* A hit records only a tick of the logical clock, not the time. This returns the latest time at
 * which that hit can have happened, going by the (tick, time) pairs that note_date has saved. */
static uint64_t date_of(const rg_causes *causes, uint64_t tick, uint64_t now)
{
    for (unsigned i = causes->date_count; i-- && causes->dates[i].tick > tick;)
        now = causes->dates[i].time;
    return now;
}

void rg_count_miss(rg_registry *registry, rg_region *region, unsigned tally, unsigned caller,
                   uint64_t began, uint64_t now)
{
    registry->stats.counts.rows[tally].misses++;
    rg_causes *causes = &registry->stats.causes;
    rg_cost *cost = &causes->costs[caller][region ? region->origin.cause : RG_FAILED];
    cost->count++;
    cost->nanoseconds += now - began;
    if (now >= causes->next_date)
        note_date(registry, now);
    if (caller > causes->last_caller)
        causes->last_caller = caller;
    if (region) {
        cost->bytes += region->nbytes;
        region->origin.caller = (uint16_t)caller;
        region->origin.used = mt_load(region->used);
        region->origin.seen = now;
    }
}

/* Held leases */

/* The miss that is making a region holds a reference too, but that reference is not yet a lease. */
static uint64_t leases_on(const rg_region *region)
{
    if (region->phase == RG_FREE || !region->origin.seen)
        return 0;
    return (mt_load(region->state) & RG_REFERENCES) + region->published;
}

static void add_region(rg_held *held, const rg_region *region, uint64_t leases, uint64_t age)
{
    held->leases += leases;
    held->bytes += region->registered ? region->nbytes : 0;
    held->oldest = age > held->oldest ? age : held->oldest;
}

void rg_count_holders(rg_registry *registry)
{
    rg_holders *holders = &registry->stats.causes.now;
    uint64_t now = mt_now();
    holders->all = (rg_held){0};
    memset(holders->callers, 0,
           (registry->stats.causes.last_caller + 1) * sizeof *holders->callers);
    for (uint32_t slot = registry->regions.used; slot; slot--) {
        rg_region *region = rg_slot(registry, slot);
        uint64_t leases = leases_on(region);
        if (!leases)
            continue;
        rg_origin *origin = &region->origin;
        uint64_t used = mt_load(region->used);
        if (origin->used != used && !region->published)
            origin->used = used, origin->seen = date_of(&registry->stats.causes, used, now);
        add_region(&holders->all, region, leases, now - origin->seen);
        if (!region->published)
            add_region(&holders->callers[origin->caller], region, leases, now - origin->seen);
    }
    for (uint32_t slot = holders->all.leases ? registry->regions.used : 0; slot; slot--) {
        rg_region *region = rg_slot(registry, slot);
        if (!leases_on(region) || region->published)
            continue;
        rg_held *held = &holders->callers[region->origin.caller];
        uint64_t age = now - region->origin.seen;
        /* The age can exceed `oldest` if a hit has leased this region since the loop above. */
        if (age <= held->oldest)
            held->periods |= (uint8_t)(1u << age * RG_PERIODS / (held->oldest + 1));
    }
}

void rg_count_abandoned(rg_registry *registry)
{
    rg_causes *causes = &registry->stats.causes;
    rg_count_holders(registry);
    if (causes->now.all.bytes > causes->abandoned.all.bytes)
        causes->abandoned = causes->now;
}

void rg_before_collecting(rg_registry *registry)
{
    /* The collector drops leases in bursts. Counting once, at the start of a burst, covers every
     * lease in the burst. */
    uint64_t now = mt_now();
    rg_lock(registry);
    if (now >= registry->stats.causes.next_leak_count) {
        rg_count_abandoned(registry);
        registry->stats.causes.next_leak_count = mt_now() + LEAK_COUNT_EVERY;
    }
    rg_unlock(registry);
}
