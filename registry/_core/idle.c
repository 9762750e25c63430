#include "idle.h"

/* Regions under a keep do not count towards the user's limits. They still need a limit, because
 * each remote request gets its own region, so a kept pool could accumulate regions without
 * bound. */
#define FEWEST_KEPT_ALLOWED 65536

uint64_t rg_memory_of(const rg_region *region)
{
    bool whole = region->traits & RG_HAS_STREAMS && region->answer.size > region->nbytes;
    return whole ? region->answer.size : region->nbytes;
}

static rg_queue *queue_of(rg_region *region)
{
    rg_registry *registry = region->registry;
    bool left_open = registry->settings.keep_remote && rg_is_remote(region);
    return &registry->queues[region->keep_id ? RG_KEPT : left_open ? RG_LEFT_OPEN : RG_PLAIN];
}

static rg_region *arrival_at(const rg_queue *queue, rg_link *link)
{
    return link == &queue->arrivals ? NULL : rg_region_at(link);
}

void rg_enqueue(rg_region *region)
{
    rg_queue *queue = queue_of(region);
    rg_region *youngest = arrival_at(queue, queue->arrivals.previous);
    region->age.first = region->age.last = mt_load(region->used);
    if (!youngest || youngest->age.first <= region->age.first)
        rg_list_move(&queue->arrivals, &region->link);
    else
        mt_intervals_add(&queue->sorted, &region->age);
    region->queued = true;
    queue->total.regions++;
    queue->total.bytes += region->nbytes;
    queue->total.memory += rg_memory_of(region);
}

void rg_dequeue(rg_region *region)
{
    if (!region->queued)
        return;
    rg_queue *queue = queue_of(region);
    if (rg_is_alone(&region->link))
        mt_intervals_remove(&queue->sorted, &region->age);
    rg_list_remove(&region->link);
    region->queued = false;
    queue->total.regions--;
    queue->total.bytes -= region->nbytes;
    queue->total.memory -= rg_memory_of(region);
}

/* Either may be NULL. */
static rg_region *older(rg_region *a, rg_region *b)
{
    return !a || (b && b->age.first < a->age.first) ? b : a;
}

static rg_region *oldest_in(rg_queue *queue)
{
    mt_interval *node = mt_intervals_from(&queue->sorted, 0);
    return older(node ? MT_CONTAINER(node, rg_region, age) : NULL,
                 arrival_at(queue, queue->arrivals.next));
}

rg_region *rg_oldest(rg_registry *registry, unsigned last_queue)
{
    rg_region *oldest = NULL;
    for (unsigned queue = 0; queue <= last_queue; queue++)
        oldest = older(oldest, oldest_in(&registry->queues[queue]));
    return oldest;
}

rg_region *rg_oldest_over_limit(rg_registry *registry)
{
    const rg_amount *most = &registry->settings.most_idle;
    const rg_amount *plain = &registry->queues[RG_PLAIN].total;
    const rg_amount *open = &registry->queues[RG_LEFT_OPEN].total;
    uint64_t kept = registry->queues[RG_KEPT].total.regions;
    if (plain->memory > most->memory ||
        (plain->bytes > registry->settings.most_locked && plain->regions > 1))
        return rg_oldest(registry, RG_PLAIN);
    if (plain->regions + open->regions > most->regions || plain->bytes + open->bytes > most->bytes)
        return rg_oldest(registry, RG_LEFT_OPEN);
    if (kept > most->regions && kept > FEWEST_KEPT_ALLOWED)
        return oldest_in(&registry->queues[RG_KEPT]);
    return NULL;
}

bool rg_is_too_large(rg_region *region)
{
    const rg_amount *most = &region->registry->settings.most_idle;
    bool is_plain = queue_of(region) == &region->registry->queues[RG_PLAIN];
    return (!region->keep_id && region->nbytes > most->bytes) ||
           (is_plain && rg_memory_of(region) > most->memory);
}

void rg_want_thread(rg_registry *registry)
{
    if (registry->settings.thread_safe && mt_load(registry->thread_state) == RG_NO_THREAD)
        mt_store(registry->thread_state, RG_THREAD_WANTED);
}

void rg_want_thread_if_large(rg_registry *registry)
{
    uint64_t memory = registry->published_memory;
    for (unsigned queue = 0; queue < RG_QUEUES; queue++)
        memory += registry->queues[queue].total.memory;
    if (memory >= RG_LITTLE_MEMORY)
        rg_want_thread(registry);
}
