#include "miss_many.h"

#include <stdlib.h>

#include "ending.h"
#include "hit.h"
#include "miss.h"
#include "ranges/clock.h"
#include "stats.h"

static bool is_alike(const rg_work *work, const rg_work *first)
{
    const memtype_info *a = rg_cache->kind(work->request->answer.kind);
    const memtype_info *b = rg_cache->kind(first->request->answer.kind);
    return work->grants == first->grants && a->type == b->type && a->device == b->device &&
           a->backend == b->backend;
}

static bool comes_after(const rg_registry *registry, rg_span span, const rg_work *previous)
{
    return !previous ||
           rg_aligned(registry, span).first > rg_aligned(registry, previous->plan.span).last;
}

/* Makes the work's pending region, unless the region would overlap the previous row's region or a
 * region that is in the way, or another thread has registered these bytes by now. */
static void begin(rg_work *work, const rg_work *previous)
{
    rg_registry *registry = work->registry;
    rg_request *request = work->request;
    rg_lock(registry);
    if (rg_require_open(registry, work->call) &&
        (request->publish || !rg_search(registry, request, true))) {
        rg_make_plan(registry, request, work->grants, RG_WIDER, &work->plan);
        if (comes_after(registry, work->plan.span, previous) &&
            rg_clear_span(registry, work->plan.span, work->call))
            rg_enter_plan(work);
    }
    rg_unlock(registry);
}

/* Runs each request's steps that come before the call to the registrar. Returns how many items of
 * `works` now have a pending region. */
static size_t begin_all(rg_registry *registry, rg_request *requests, size_t count, rg_work *works,
                        rg_call *call)
{
    size_t begun = 0;
    for (rg_request *request = requests; request < requests + count && rg_went_well(call);
         request++) {
        rg_work *work = &works[begun], *previous = begun ? work - 1 : NULL;
        work->registry = registry, work->request = request, work->call = call, work->region = NULL;
        call->row = request->row;
        if (!comes_after(registry, (rg_span){request->first, request->last}, previous) ||
            !rg_prepare(registry, request, call) || !rg_identify(work) || !is_alike(work, works))
            continue;
        begin(work, previous);
        if (!work->region)
            continue;
        rg_prefault(work);
        if (rg_take_guard(work) && !rg_is_too_wide(work))
            begun++;
        else
            rg_give_up(work);
    }
    return begun;
}

static bool register_all(rg_registry *registry, rg_work *works, size_t count, rg_call *call)
{
    rg_span all = {works->plan.span.first, works[count - 1].plan.span.last};
    if (!rg_went_well(call) || !rg_end_predecessors(registry, all, call))
        return false;
    for (size_t i = 1; i < count; i++)
        works[i - 1].region->next_in_call = works[i].region;
    bool done = rg_call_registrar(works->region, call);
    if (!done)
        rg_clear_failure(call);
    return done;
}

/* Each region counts as a miss, with an equal share of the time. */
static void count_misses(rg_registry *registry, rg_region **regions, size_t count, size_t made,
                         uint64_t began, rg_call *call)
{
    uint64_t now = mt_now(), share = made ? (now - began) / made : 0;
    rg_lock(registry);
    for (size_t i = 0; i < count; i++)
        if (regions[i])
            rg_count_miss(registry, regions[i], regions[i]->tally, call->caller, now - share, now);
    if (call->failure.failed)
        rg_count_miss(registry, NULL, rg_tally(registry, NULL), call->caller, now, now);
    rg_unlock(registry);
}

size_t rg_miss_many(rg_registry *registry, rg_request *requests, size_t count, rg_region **regions,
                    rg_call *call)
{
    rg_work *works = malloc(count * sizeof *works);
    if (!works || !rg_enter(registry, call))
        return free(works), 0;
    uint64_t began = mt_now();
    rg_this_thread.misses++;
    size_t begun = begin_all(registry, requests, count, works, call), made = 0;
    bool registered = begun && register_all(registry, works, begun, call);
    for (rg_work *work = works; work < works + begun; work++) {
        if (registered && rg_went_well(call))
            call->row = work->request->row;
        if (registered && rg_went_well(call) && rg_commit(work)) {
            regions[work->request - requests] = work->region;
            made++;
        } else {
            rg_give_up(work);
        }
    }
    rg_end_dead(registry, &call->incidental, call);
    rg_this_thread.misses--;
    count_misses(registry, regions, count, made, began, call);
    rg_leave(registry, call);
    free(works);
    return made;
}
