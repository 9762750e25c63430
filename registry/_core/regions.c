#include "regions.h"

#include "idle.h"
#include "index.h"
#include "losses.h"
#include "stats.h"

#define MISS_TICKS (1ull << 24)

/* Phases */

static bool is_in_a_set(const rg_region *region)
{
    return region->phase == RG_PENDING || region->phase == RG_SERVING ||
           region->phase == RG_RETIRED;
}

static mt_intervals *set_of(rg_region *region)
{
    rg_registry *registry = region->registry;
    return &registry->sets[region->phase != RG_SERVING             ? RG_NOT_SERVING
                           : region->published                     ? RG_PUBLISHED
                           : rg_key_bits(registry, region->grants) ? RG_REMOTE
                                                                   : RG_LOCAL];
}

static void stop_serving(rg_region *region)
{
    rg_registry *registry = region->registry;
    rg_index_remove(region);
    rg_dequeue(region);
    if (region->published)
        registry->published_memory -= rg_memory_of(region);
    if (!rg_is_alone(&region->sweep)) {
        rg_list_remove(&region->sweep);
        registry->swept.region_count--;
    }
}

static void change_phase(rg_region *region, rg_phase phase)
{
    rg_registry *registry = region->registry;
    if (is_in_a_set(region))
        mt_intervals_remove(set_of(region), &region->place);
    if (region->phase == RG_SERVING)
        stop_serving(region);
    else if (region->phase == RG_PENDING || region->phase == RG_ENDING)
        rg_wake(registry);
    region->phase = (uint8_t)phase;
    if (is_in_a_set(region))
        mt_intervals_add(set_of(region), &region->place);
    rg_link *list = &registry->lists[phase];
    rg_list_remove(&region->link);
    /* A slot that has just been freed is reused first, since it is in the processor's cache. */
    if (phase != RG_SERVING)
        rg_list_move(phase == RG_FREE ? list->next : list, &region->link);
}

static rg_region *free_slot(rg_registry *registry)
{
    if (rg_any_in(registry, RG_FREE))
        return rg_region_at(registry->lists[RG_FREE].next);
    if (!mt_slab_reserve(&registry->regions, sizeof(rg_region), 1))
        return NULL;
    rg_region *region = rg_slot(registry, mt_slab_take(&registry->regions));
    region->registry = registry;
    rg_list_init(&region->link);
    rg_list_init(&region->sweep);
    return region;
}

rg_region *rg_new_region(rg_registry *registry, rg_span span)
{
    static _Atomic uint64_t last_id;
    rg_region *region = free_slot(registry);
    if (!region)
        return NULL;
    uint64_t generation = (mt_load(region->state) + RG_GENERATION) & -RG_GENERATION;
    mt_store(region->state, generation | RG_NO_HITS | 1);
    mt_store(region->growth.asked, 0);
    mt_store(region->has_keys, false);
    RG_SET(region->first, region->place.first = span.first);
    RG_SET(region->last, region->place.last = span.last);
    RG_SET(region->traits, 0);
    region->id = atomic_fetch_add(&last_id, 1) + 1;
    region->handle_value = region->growth.counted = 0;
    region->origin = (rg_origin){.cause = RG_FAILED};
    region->thread = mt_thread_identity();
    region->next_in_call = NULL;
    change_phase(region, RG_PENDING);
    return region;
}

void rg_serve(rg_region *region, bool once)
{
    rg_registry *registry = region->registry;
    uint64_t now = rg_next_tick(registry, mt_own_lane(&registry->hits));
    now += MISS_TICKS - now % MISS_TICKS;
    mt_store(registry->clock, now);
    mt_store(region->used, now);
    change_phase(region, RG_SERVING);
    registry->openings++;
    rg_index_expect(region);
    if (region->traits & MT_ON_A_FILE)
        mt_store(registry->swept.has_had_files, true);
    if (region->traits & MT_ENDS_SILENTLY) {
        rg_list_move(&registry->swept.regions, &region->sweep);
        registry->swept.region_count++;
    }
    if (region->published) {
        registry->published_memory += rg_memory_of(region);
        rg_want_thread_if_large(registry);
    }
    /* A plain store is enough: no other thread can change the state until this store allows
     * hits. */
    uint64_t generation = mt_load(region->state) & -RG_GENERATION;
    mt_store(region->state,
             generation | (region->published ? 0 : 1 | (once ? RG_FINAL : RG_REQUEUE)));
}

void rg_end_at_last_release(rg_region *region)
{
    rg_dequeue(region);
    atomic_fetch_or(&region->state, RG_FINAL);
}

/* Towards the end */

static void claim(rg_region *region, rg_chain *chain)
{
    rg_registry *registry = region->registry;
    change_phase(region, chain ? RG_CLAIMED : RG_DEAD);
    if (!chain) {
        mt_store(registry->has_dead, !registry->settings.background);
        rg_wake(registry);
        return;
    }
    region->thread = mt_thread_identity();
    region->ticket = registry->claims++;
    region->next_in_call = NULL;
    *(chain->first ? &chain->last->next_in_call : &chain->first) = region;
    chain->last = region;
    rg_this_thread.claims++;
}

/* Sets the flags `if_idle` if the region is idle, or `if_held` if it has references. The test and
 * the update are one atomic step, because hits and releases run concurrently. Returns true if the
 * region is idle and no release is ending it. */
static bool mark(rg_region *region, uint64_t if_held, uint64_t if_idle)
{
    uint64_t state = mt_load(region->state);
    while (!atomic_compare_exchange_weak(&region->state, &state,
                                         state | (state & RG_REFERENCES ? if_held : if_idle)))
        ;
    return !(state & (RG_REFERENCES | RG_FINAL));
}

bool rg_claim_if_idle(rg_region *region, rg_chain *chain)
{
    bool idle = region->phase == RG_SERVING && !region->published && mark(region, 0, RG_NO_HITS);
    if (idle)
        claim(region, chain);
    return idle;
}

void rg_retire(rg_region *region, rg_chain *chain)
{
    if (!is_in_a_set(region))
        return;
    /* Peers may use a publication's key until the publisher releases it, unless the pages have
     * gone. */
    bool stays = region->published && !(mt_load(region->state) & RG_LOST);
    if (mark(region, RG_NO_HITS | RG_FINAL, RG_NO_HITS) && !stays)
        claim(region, chain);
    else if (region->phase != RG_RETIRED)
        change_phase(region, RG_RETIRED);
}

void rg_claim_regardless(rg_region *region, rg_chain *chain)
{
    rg_add_loss(region, RG_EVERYWHERE);
    mark(region, RG_NO_HITS | RG_FINAL, RG_NO_HITS);
    claim(region, chain);
}

void rg_outdate(rg_region *region, const rg_span *lost, rg_chain *chain)
{
    uint64_t state = mt_load(region->state);
    if (lost && (lost->last < region->first || region->last < lost->first))
        lost = NULL;
    if (region->phase == RG_SERVING && !(state & RG_FINAL))
        rg_count_loss(region, lost || !(region->keep_id || region->published));
    if (lost && !(state & RG_LOST) && (region->phase == RG_SERVING || region->phase == RG_RETIRED))
        region->registry->stats.counts.invalidations++;
    if (lost)
        rg_add_loss(region, *lost);
    if (region->phase == RG_PENDING)
        rg_end_at_last_release(region);
    else
        rg_retire(region, chain);
}

/* Moves a region that serves no more hits towards its end. Call this when the region loses a user:
 * a lease, its publisher, or an observer (see rg_observe). */
static void after_use(rg_region *region, rg_chain *chain)
{
    if (is_in_a_set(region))
        rg_retire(region, chain);
    else if (region->phase == RG_DEAD && chain)
        claim(region, chain);
    else if (region->phase == RG_ENDED && !rg_is_in_use(region))
        /* Claim the region again to drop its guard and handle, which cannot be done under the
         * lock. */
        claim(region, chain);
}

void rg_unpublish(rg_region *region, rg_chain *chain)
{
    if (region->phase == RG_SERVING)
        rg_outdate(region, NULL, chain);
    RG_SET(region->published, false);
    after_use(region, chain);
}

void rg_claim_dead(rg_registry *registry, rg_chain *chain)
{
    while (rg_any_in(registry, RG_DEAD))
        claim(rg_region_at(registry->lists[RG_DEAD].next), chain);
    mt_store(registry->has_dead, false);
}

void rg_unclaim(rg_chain *chain)
{
    for (; chain->first; chain->first = chain->first->next_in_call) {
        rg_this_thread.claims--;
        claim(chain->first, NULL);
    }
}

void rg_begin_ending(rg_region *region) { change_phase(region, RG_ENDING); }

void rg_after_ending(rg_region *region, bool is_stuck, rg_chain *chain)
{
    rg_this_thread.claims--;
    if (is_stuck) {
        change_phase(region, RG_STUCK);
    } else if (region->guard || rg_is_in_use(region)) {
        change_phase(region, RG_ENDED);
        after_use(region, chain); /* the last user may have left during the deregistration */
    } else {
        rg_free_losses(region);
        change_phase(region, RG_FREE);
    }
}

/* Eviction */

/* Dequeues a queue's oldest region, and ends the region unless it has been used since it was
 * queued. An idle region that has been used is queued again. `corrections` limits how often that
 * happens, because concurrent hits could otherwise keep the caller looping. */
static bool evict(rg_region *region, uint64_t *corrections, rg_chain *chain)
{
    rg_dequeue(region);
    if (region->age.first != mt_load(region->used) && *corrections &&
        !(mt_load(region->state) & RG_REFERENCES)) {
        --*corrections;
        rg_enqueue(region);
        return false;
    }
    if (!mark(region, RG_REQUEUE, RG_NO_HITS))
        return false;
    rg_count_eviction(region);
    claim(region, chain);
    return true;
}

uint64_t rg_evict(rg_registry *registry, uint64_t count, unsigned last_queue, rg_chain *chain)
{
    uint64_t evicted = 0, corrections = registry->regions.used;
    for (rg_region *region; evicted < count && (region = rg_oldest(registry, last_queue));)
        evicted += evict(region, &corrections, chain);
    return evicted;
}

static void enforce_limits(rg_region *newest, rg_chain *chain)
{
    rg_registry *registry = newest->registry;
    uint64_t corrections = registry->regions.used;
    /* Evict an oversized region first, so that no other regions are evicted to make room for it. */
    if (rg_is_too_large(newest))
        evict(newest, &(uint64_t){0}, chain);
    for (rg_region *region; (region = rg_oldest_over_limit(registry));)
        evict(region, &corrections, chain);
    rg_want_thread_if_large(registry);
}

/* The last release */

void rg_settle(rg_region *region, uint64_t state, rg_chain *own, rg_chain *evicted)
{
    if (state & RG_FINAL) {
        /* Set RG_NO_HITS before clearing RG_FINAL. If both were clear for a moment, a hit could
         * take a new reference. */
        atomic_fetch_or(&region->state, RG_NO_HITS);
        atomic_fetch_and(&region->state, ~RG_FINAL);
        after_use(region, own);
        return;
    }
    /* Another thread may have ended the region by now, and reused its slot. That is harmless,
     * because the code below depends only on the slot's current state. */
    state = mt_load(region->state);
    if ((state & (RG_REFERENCES | RG_NO_HITS | RG_FINAL | RG_REQUEUE)) == RG_REQUEUE) {
        atomic_fetch_and(&region->state, ~RG_REQUEUE);
        rg_enqueue(region);
        enforce_limits(region, evicted);
    }
}

/* Guards */

void rg_stop_observing(rg_region *region)
{
    rg_lock(region->registry);
    atomic_fetch_sub(&region->observers, 1);
    if (region->phase == RG_ENDED)
        after_use(region, NULL);
    rg_unlock(region->registry);
}

void rg_hear(void *context, mt_news news, uint64_t first, uint64_t last)
{
    rg_region *region = context;
    rg_registry *registry = region->registry;
    if (rg_is_inherited(registry))
        return;
    rg_lock(registry);
    rg_outdate(region, news == MT_PAGES_DOUBTED ? NULL : &(rg_span){first, last}, NULL);
    rg_unlock(registry);
}

mt_verdict rg_test(rg_region *region, uint64_t first, uint64_t last, mt_purpose purpose)
{
    if (!(region->traits & MT_NEEDS_TEST))
        return MT_HOLDS;
    mt_verdict verdict = rg_cache->test(region->guard, first, last, purpose);
    if (verdict == MT_ENDED)
        rg_hear(region, MT_PAGES_GONE, 0, UINT64_MAX);
    return verdict;
}

bool rg_catch_up(rg_registry *registry)
{
    if (rg_is_inherited(registry))
        return false;
    mt_store(registry->seen_count, rg_cache->sync(registry->cache));
    return true;
}
