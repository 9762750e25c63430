#include "control.h"

#include <sys/mman.h>

#include "leases.h"
#include "ranges/clock.h"
#include "stats.h"
#include "sweep.h"

rg_registry *rg_new(memtype_cache *cache)
{
    rg_registry *registry = mt_pages(sizeof *registry);
    if (!registry)
        return NULL;
    if (!mt_slab_reserve(&registry->regions, sizeof(rg_region), 1)) {
        munmap(registry, sizeof *registry);
        return NULL;
    }
    registry->event_count = rg_cache->guard_event_count;
    registry->forks = rg_forks;
    registry->cache = cache;
    registry->openings = 1;
    pthread_mutex_init(&registry->lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&registry->wakes.condition, &attributes);
    rg_list_init(&registry->keeps.all);
    rg_list_init(&registry->swept.regions);
    rg_list_init(&registry->swept.keeps);
    for (int phase = 0; phase < RG_PHASES; phase++)
        rg_list_init(&registry->lists[phase]);
    for (int queue = 0; queue < RG_QUEUES; queue++)
        rg_list_init(&registry->queues[queue].arrivals);
    for (int index = 0; index < RG_INDEXES; index++)
        mt_table_init(&registry->indexes[index].table);
    atomic_fetch_add(&rg_open_registries, 1);
    return registry;
}

/* Ending many regions
 *
 * Retiring a region moves it into the set RG_NOT_SERVING. So the loops over all the sets visit that
 * set first, or they would meet such a region twice. */

static void finish_in(rg_registry *registry, rg_span span, rg_chain *chain, rg_call *call)
{
    rg_end_dead(registry, chain, call);
    rg_await_endings(registry, span, call);
}

void rg_invalidate(rg_registry *registry, rg_span span, rg_chain *chain, rg_call *call)
{
    rg_lock(registry);
    for (int set = RG_SETS; set--;)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], span.first, span.last)
            rg_outdate(MT_CONTAINER(node, rg_region, place), &RG_EVERYWHERE, chain);
    rg_unlock(registry);
    if (chain)
        finish_in(registry, span, chain, call);
}

void rg_flush(rg_registry *registry, rg_chain *chain, rg_call *call)
{
    rg_sync(registry);
    rg_lock(registry);
    for (int set = 0; set < RG_PUBLISHED; set++)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], 0, UINT64_MAX)
            if (rg_claim_if_idle(MT_CONTAINER(node, rg_region, place), chain))
                rg_count_loss(MT_CONTAINER(node, rg_region, place), false);
    rg_unlock(registry);
    finish_in(registry, RG_EVERYWHERE, chain, call);
}

static void close_to(rg_registry *registry, rg_chain *chain)
{
    rg_lock(registry);
    if (!atomic_exchange(&registry->closed, true)) {
        atomic_fetch_sub(&rg_open_registries, 1);
        rg_count_abandoned(registry);
    }
    for (int set = RG_SETS; set--;)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], 0, UINT64_MAX) {
            rg_region *region = MT_CONTAINER(node, rg_region, place);
            /* A pending region's miss will find the registry closed. */
            if (region->phase != RG_PENDING)
                rg_claim_regardless(region, chain);
        }
    RG_EACH_LINK(link, &registry->keeps.all)
        rg_end_keep(MT_CONTAINER(link, rg_keep, link), NULL, chain);
    rg_wake(registry);
    rg_unlock(registry);
}

void rg_close(rg_registry *registry, rg_call *call)
{
    close_to(registry, &call->asked);
    finish_in(registry, RG_EVERYWHERE, &call->asked, call);
    /* During that wait, a thread that could not call the registrar may have left regions dead. */
    rg_end_dead(registry, &call->asked, call);
}

/* In a forked child the lists may be half changed, so an inherited registry is left as it is. */
void rg_free(rg_registry *registry)
{
    if (rg_is_inherited(registry))
        return;
    close_to(registry, NULL);
    while (!rg_is_alone(&registry->keeps.all)) /* keeps that a C caller never ended */
        rg_drop_keep(MT_CONTAINER(registry->keeps.all.next, rg_keep, link));
    for (uint32_t slot = registry->regions.used; slot; slot--)
        rg_cache->release(rg_slot(registry, slot)->guard);
    for (int index = 0; index < RG_INDEXES; index++)
        mt_table_destroy(&registry->indexes[index].table);
    mt_slab_destroy(&registry->regions, sizeof(rg_region));
    mt_slab_destroy(&registry->losses.slab, sizeof(mt_interval));
    pthread_cond_destroy(&registry->wakes.condition);
    pthread_mutex_destroy(&registry->lock);
    munmap(registry, sizeof *registry);
}

static bool takes(rg_region *region, const rg_keep *keep, struct _object *buffers)
{
    bool is_open = region->registered || region->phase == RG_PENDING || region->phase == RG_STUCK;
    bool wants =
        is_open && region->keep_id == keep->id && rg_needs_buffer(region) && !region->buffers;
    if (wants)
        region->buffers = buffers;
    return wants;
}

uint64_t rg_offer_kept_buffers(rg_keep *keep, struct _object *buffers)
{
    rg_registry *registry = keep->registry;
    uint64_t takers = 0;
    rg_lock(keep->registry);
    RG_EACH_KEPT(node, keep)
        takers += takes(MT_CONTAINER(node, rg_region, place), keep, buffers);
    /* RG_EACH_KEPT does not visit the regions in these phases. */
    for (int phase = RG_DEAD; phase <= RG_STUCK; phase++)
        RG_EACH_LINK(link, &registry->lists[phase])
            takers += takes(rg_region_at(link), keep, buffers);
    rg_unlock(keep->registry);
    return takers;
}

void rg_release_keep(rg_keep *keep, rg_call *call)
{
    rg_registry *registry = keep->registry;
    rg_span span = {keep->place.first, keep->place.last};
    rg_lock(registry);
    rg_end_keep(keep, NULL, call ? &call->asked : NULL);
    rg_unlock(registry);
    rg_drop_keep(keep);
    if (call)
        finish_in(registry, span, &call->asked, call);
}

bool rg_give_way(rg_registry *registry, uint64_t count, rg_call *call)
{
    rg_sync(registry);
    uint64_t ended = rg_deregistrations(registry);
    rg_lock(registry);
    /* Evict only from RG_PLAIN, since peers may hold keys to the regions in the other queues. */
    if (!rg_any_in(registry, RG_DEAD))
        rg_evict(registry, count, RG_PLAIN, &call->incidental);
    rg_unlock(registry);
    finish_in(registry, RG_EVERYWHERE, &call->incidental, call);
    return rg_deregistrations(registry) != ended;
}

/* Dead regions */

void rg_find_dead(rg_registry *registry, mt_purpose purpose)
{
    if (mt_load(registry->swept.has_had_files))
        rg_cache->sweep_files();
    rg_sync(registry);
    rg_sweep(registry, RG_ALL, purpose);
}

void rg_await_dead(rg_registry *registry, uint64_t nanoseconds)
{
    for (uint64_t now = mt_now(), end = now + nanoseconds; now < end; now = mt_now()) {
        rg_lock(registry);
        uint64_t wakes = registry->wakes.count;
        bool done = rg_any_in(registry, RG_DEAD) || mt_load(registry->closed);
        rg_unlock(registry);
        if (done)
            return;
        rg_sleep(registry, wakes, end - now);
    }
}
