#include "ending.h"

#include <stdlib.h>

#include "ranges/clock.h"
#include "regions.h"
#include "stats.h"

#define EACH_IN_CALL(region, first) \
    for (rg_region *region = first; region; region = region->next_in_call)

memtype_region rg_describe(const rg_region *region)
{
    return (memtype_region){region->id,           rg_start(region),
                            region->nbytes,       region->grants & ~RG_MOST,
                            region->handle_value, region->keys};
}

void rg_deregister_natively(rg_region *region, rg_call *call)
{
    const memtype_registrar *registrar = &region->registry->registrar;
    memtype_region description = rg_describe(region);
    int code = registrar->deregister_region(registrar->context, &description);
    if (code)
        rg_fail(call, code < 0 ? -code : code, RG_DROP_FAILED, region->nbytes, rg_start(region));
}

static bool is_in_registrar_for(rg_registry *registry, rg_phase phase)
{
    RG_EACH_LINK(link, &registry->lists[phase])
        if (rg_region_at(link)->thread == mt_thread_identity() && rg_region_at(link)->in_registrar)
            return true;
    return false;
}

/* Lock held. Whether this thread is inside a call to the registrar. A finalizer or a signal handler
 * can release a lease in the middle of such a call, and the registrar need not be reentrant. */
static bool is_inside_registrar(rg_registry *registry)
{
    return is_in_registrar_for(registry, RG_PENDING) || is_in_registrar_for(registry, RG_ENDING);
}

/* Lock held. Takes from the chain the regions that go to the registrar in one call, and returns
 * their number. If there is an on_drop callback, the regions go one at a time: the callback may use
 * the registry, and must not find other regions half ended. */
static uint64_t begin_next(rg_registry *registry, rg_chain *chain)
{
    bool in_bulk = registry->settings.deregisters_many && !registry->on_drop.function;
    rg_region *last = chain->first;
    uint64_t count = 1;
    rg_begin_ending(last);
    for (; in_bulk && last->registered && last->next_in_call && last->next_in_call->registered;
         count++)
        rg_begin_ending(last = last->next_in_call);
    chain->first = last->next_in_call;
    last->next_in_call = NULL;
    return count;
}

/* Reports a failure to deregister. The call fails if it asked for the deregistration. Otherwise the
 * failure is logged. */
static void report(rg_call *step, bool is_asked, rg_call *call)
{
    if (step->failure.failed && is_asked && !call->failure.failed)
        call->failure = step->failure;
    else if (step->failure.failed)
        rg_py_services->log(&step->failure, step);
    step->failure.failed = false;
    step->failure.object = NULL;
    call->interrupt = step->interrupt;
}

/* Calls the callbacks and, even if one fails, the registrar. False if the registrar has failed. */
static bool deregister(rg_region *first, void (*on_drop)(void *, const memtype_region *),
                       void *context, bool is_asked, uint64_t *nanoseconds, rg_call *call)
{
    const rg_python *python = first->registry->python;
    rg_call step;
    rg_begin_call(&step, call->from_python);
    step.interrupt = call->interrupt;
    if (python)
        python->withdraw(first, &step);
    report(&step, is_asked, call);
    if (on_drop) {
        memtype_region description = rg_describe(first);
        on_drop(context, &description);
    }
    uint64_t began = mt_now();
    first->in_registrar = true;
    bool done = true;
    if (python)
        done = python->deregister_regions(first, &step);
    else
        rg_deregister_natively(first, &step);
    first->in_registrar = false;
    *nanoseconds = mt_now() - began;
    done = done && !step.failure.failed;
    report(&step, is_asked, call);
    return done;
}

/* Drops a deregistered region's guard and Python objects. A region can be deregistered while it is
 * still in use, as when the registry closes. It then keeps its handle and its guard, which its
 * users still need. */
static void drop_belongings(rg_region *region)
{
    bool unused = !rg_is_in_use(region);
    if (unused) {
        rg_cache->release(region->guard);
        region->guard = NULL;
    }
    if (region->registry->python)
        region->registry->python->forget(region, unused);
}

/* Lets go of the buffers that the region kept alive, so the region must already be deregistered.
 * The lock is held on entry and on return. */
static void drop_buffers(rg_region *region)
{
    struct _object *buffers = region->buffers;
    if (!buffers)
        return;
    region->buffers = NULL;
    rg_unlock(region->registry);
    rg_py_services->discard(buffers);
    rg_lock(region->registry);
}

/* Lock held on entry and on return. */
static void end_next(rg_registry *registry, rg_chain *chain, rg_call *call)
{
    rg_region *first = chain->first;
    uint64_t count = begin_next(registry, chain);
    __auto_type on_drop = registry->on_drop;
    bool registered = first->registered;
    rg_unlock(registry);

    uint64_t began = registry->python || on_drop.function ? mt_now() : 0, took = 0;
    bool done = !registered || deregister(first, on_drop.function, on_drop.context,
                                          chain == &call->asked, &took, call);
    EACH_IN_CALL(region, first)
        drop_belongings(region);
    /* Count the time only if it delays a caller. Inside a miss, the time is already counted as part
     * of the miss. The background thread delays nobody. */
    bool delays = !rg_this_thread.misses && !registry->settings.background;
    uint64_t in_all = !delays ? 0 : began ? mt_now() - began : took;

    rg_lock(registry);
    for (rg_region *region = first, *next; region; region = next) {
        next = region->next_in_call;
        if (registered)
            rg_count_deregistration(region, took / count, in_all / count);
        region->registered = false;
        bool is_stuck = !done && rg_is_remote(region);
        if (!is_stuck)
            drop_buffers(region);
        rg_after_ending(region, is_stuck, &call->incidental);
    }
}

void rg_start_thread_if_wanted(rg_registry *registry)
{
    uint8_t state = RG_THREAD_WANTED;
    if (mt_unlikely(mt_load(registry->thread_state) == state) &&
        atomic_compare_exchange_strong(&registry->thread_state, &state, RG_THREAD_STARTED) &&
        !rg_py_services->start_threads())
        mt_store(registry->thread_state, RG_THREAD_WANTED);
}

static int by_size(const void *left, const void *right)
{
    const rg_region *a = *(rg_region *const *)left, *b = *(rg_region *const *)right;
    return (a->nbytes > b->nbytes) - (a->nbytes < b->nbytes);
}

/* Puts inner regions before the regions that contain them. GpuHost's `deregister` waits for the
 * regions inside the one that it ends, so they must not come later in the same chain. This
 * allocates, so the lock must not be held. */
static void put_smallest_first(rg_chain *chain)
{
    size_t count = 0;
    EACH_IN_CALL(region, chain->first)
        count++;
    rg_region **all = count > 1 ? malloc(count * sizeof *all) : NULL;
    if (!all)
        return;
    count = 0;
    EACH_IN_CALL(region, chain->first)
        all[count++] = region;
    qsort(all, count, sizeof *all, by_size);
    for (size_t i = 0; i < count; i++)
        all[i]->next_in_call = i + 1 < count ? all[i + 1] : NULL;
    chain->first = all[0], chain->last = all[count - 1];
    free(all);
}

/* The regions that the call asked to end go first, unless an incidental one may lie inside them and
 * the registrar would wait for it (see put_smallest_first). */
static rg_chain *next_chain(const rg_registry *registry, rg_call *call)
{
    if (!call->asked.first)
        return &call->incidental;
    const rg_region *other = call->incidental.first;
    bool may_be_inside = other && other->nbytes < call->asked.last->nbytes;
    return may_be_inside && rg_affects_copies(registry) ? &call->incidental : &call->asked;
}

static void end_claimed(rg_registry *registry, rg_call *call)
{
    bool may = rg_may_call_here(registry) || mt_load(registry->closed);
    bool entered = may && rg_enter(registry, call);
    if (may && !entered && call->asked.first)
        rg_fail(call, 0, MT_EXITING);
    if (entered && rg_affects_copies(registry)) {
        if (mt_load(registry->has_dead)) { /* a dead region may lie inside a claimed one */
            rg_lock(registry);
            rg_claim_dead(registry, &call->incidental);
            rg_unlock(registry);
        }
        put_smallest_first(&call->asked);
        put_smallest_first(&call->incidental);
    }
    rg_lock(registry);
    if (!entered || is_inside_registrar(registry)) {
        rg_unclaim(&call->asked);
        rg_unclaim(&call->incidental);
    }
    while (call->asked.first || call->incidental.first) {
        end_next(registry, next_chain(registry, call), call);
        /* A finalizer may have run during the call to the registrar, and released a lease. It
         * cannot deregister the region itself, so it leaves the region dead. */
        if (mt_load(registry->has_dead))
            rg_claim_dead(registry, &call->incidental);
    }
    rg_unlock(registry);
    if (entered)
        rg_leave(registry, call);
}

void rg_finish(rg_registry *registry, rg_call *call)
{
    if (call->asked.first || call->incidental.first)
        end_claimed(registry, call);
    if (mt_unlikely(call->awaited.last))
        rg_await_endings(registry, call->awaited, call);
    call->awaited.last = 0;
}

void rg_end_dead(rg_registry *registry, rg_chain *chain, rg_call *call)
{
    if ((mt_load(registry->has_dead) || registry->settings.background) &&
        (rg_may_call_here(registry) || mt_load(registry->closed))) {
        rg_lock(registry);
        rg_claim_dead(registry, chain);
        rg_unlock(registry);
    }
    rg_finish(registry, call);
}

/* Waiting for other threads */

void rg_await_if_taken(const rg_region *region, rg_call *call)
{
    bool is_claimed = region->phase == RG_CLAIMED || region->phase == RG_ENDING;
    if (!is_claimed || region->thread == mt_thread_identity())
        return;
    rg_span *span = &call->awaited;
    span->first = span->last && span->first < region->first ? span->first : region->first;
    span->last = span->last > region->last ? span->last : region->last;
}

static bool overlaps(const rg_region *region, rg_span span)
{
    return rg_start(region) <= span.last && span.first <= rg_start(region) + (region->nbytes - 1);
}

/* Lock held. Whether the span overlaps a registered region whose phase is between `phase` and
 * ENDING. Claims are numbered in order (`ticket`), and a claimed region counts only if its number
 * is lower than `before`. */
static bool has_ending(rg_registry *registry, int phase, rg_span span, uint64_t before)
{
    for (; phase <= RG_ENDING; phase++)
        RG_EACH_LINK(link, &registry->lists[phase]) {
            rg_region *region = rg_region_at(link);
            if (region->registered && overlaps(region, span) &&
                (phase == RG_DEAD || region->ticket < before))
                return true;
        }
    return false;
}

bool rg_has_yet_to_end(rg_registry *registry, rg_span span)
{
    rg_lock(registry);
    bool any = has_ending(registry, RG_DEAD, span, UINT64_MAX);
    rg_unlock(registry);
    return any;
}

/* Lock held. Usually the caller waits only for regions that were claimed before its wait began, so
 * that the wait cannot go on for ever. A closed registry gets no new work, so there the caller can
 * wait for all work under way, including misses. */
static bool must_wait(rg_registry *registry, rg_span span, uint64_t before)
{
    if (mt_load(registry->closed) && !rg_this_thread.misses)
        return rg_any_in(registry, RG_PENDING) || rg_any_in(registry, RG_CLAIMED) ||
               rg_any_in(registry, RG_ENDING);
    return has_ending(registry, RG_CLAIMED, span, before);
}

void rg_await_endings(rg_registry *registry, rg_span span, rg_call *call)
{
    /* A thread that has regions of its own to deregister must not wait, or two such threads could
     * wait for each other. Each pass tests whether this is a forked child, because a signal handler
     * may fork during the wait. */
    for (uint64_t before = 0; !rg_this_thread.claims && !rg_is_inherited(registry);) {
        rg_lock(registry);
        before = before ?: registry->claims;
        uint64_t wakes = registry->wakes.count;
        bool waiting = must_wait(registry, span, before) && !is_inside_registrar(registry);
        rg_unlock(registry);
        if (!waiting || !rg_py_services->sleep(registry, wakes, call))
            return;
    }
}
