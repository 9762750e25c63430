#include "miss.h"

#include <errno.h>

#include "ending.h"
#include "hit.h"
#include "ranges/clock.h"
#include "stats.h"
#include "sweep.h"

#define MOST_RETRIES 32
#define MOST_PASSED_OVER 32
#define SWEPT_AT_A_MISS 4
#define FEWEST_PREFAULTED (32u << 20)

static const char *const TYPE_NAMES[] = {"UNKNOWN", "HOST", "PINNED", "DEVICE", "MANAGED"};

/* The request */

#define CANNOT "cannot register %" PRIu64 " bytes at %#" PRIx64 ": "

static bool refuse_type(rg_registry *registry, const rg_request *request, int type, rg_call *call)
{
    static const int by_name[] = {MEMTYPE_DEVICE, MEMTYPE_HOST, MEMTYPE_MANAGED, MEMTYPE_PINNED};
    const char *words[8] = {"", "", "", "", "", "", "", ""};
    for (unsigned i = 0, count = 0; i < 4; i++)
        if (registry->registrar.types >> by_name[i] & 1) {
            words[2 * count] = count ? " or " : "";
            words[2 * count++ + 1] = TYPE_NAMES[by_name[i]];
        }
    return rg_fail(call, 0, CANNOT "it is %s memory, and %s takes only %s%s%s%s%s%s%s",
                   request->last - request->first + 1, request->first, TYPE_NAMES[type],
                   registry->settings.name, words[1], words[2], words[3], words[4], words[5],
                   words[6], words[7]);
}

bool rg_refuse_unknown(const rg_request *request, struct _object *info, rg_call *call)
{
    rg_fail(call, 0, CANNOT "the memory is UNKNOWN", request->last - request->first + 1,
            request->first);
    call->failure.object = info;
    return false;
}

bool rg_prepare(rg_registry *registry, rg_request *request, rg_call *call)
{
    if (mt_unlikely(rg_orphans) && !rg_thread_is_busy())
        rg_py_services->close_orphans(call);
    return rg_went_well(call) && rg_require_open(registry, call) &&
           (!call->describe || call->describe(call, request));
}

static unsigned grants_for(rg_registry *registry, const rg_request *request)
{
    bool everything = rg_forbids_overlap(registry);
    if (request->needs != RG_MOST && !everything)
        return request->needs == RG_LOCAL_BITS ? RG_LOCAL_BITS | RG_MOST : request->needs;
    bool readonly = rg_cache->kind(request->answer.kind)->type == MEMTYPE_HOST &&
                    rg_cache->readonly(registry->cache, request->first, request->last);
    unsigned allowed =
        readonly ? MEMTYPE_READ | MEMTYPE_REMOTE_READ : RG_LOCAL_BITS | RG_REMOTE_BITS;
    return RG_MOST | request->needs | (everything ? allowed : allowed & RG_LOCAL_BITS);
}

static bool is_acceptable(rg_registry *registry, const rg_request *request, rg_call *call)
{
    const memtype_registrar *registrar = &registry->registrar;
    int type = rg_cache->kind(request->answer.kind)->type;
    if (registrar->types && !(registrar->types >> type & 1))
        return refuse_type(registry, request, type, call);
    rg_span aligned = rg_aligned(registry, (rg_span){request->first, request->last});
    uint64_t most = registrar->max_size ? registrar->max_size : UINT64_MAX;
    return aligned.last - aligned.first < most ||
           rg_fail(call, 0, CANNOT "%s takes at most %" PRIu64 " bytes at once: split it",
                   request->last - request->first + 1, request->first, registry->settings.name,
                   most);
}

/* Finds the keep, array or run of rows that the plan will cover with one region, for a registrar
 * that is exact or forbids overlaps. False if the plan will cover only the request. */
static bool find_whole(rg_registry *registry, const rg_request *request, rg_span *whole)
{
    rg_lock(registry);
    mt_interval *kept =
        mt_intervals_next(&registry->keeps.live, NULL, request->first, request->last);
    *whole = kept ? (rg_span){kept->first, kept->last} : request->owner;
    rg_unlock(registry);
    if (kept || (request->owner.last && rg_forbids_overlap(registry)))
        return true;
    *whole = (rg_span){request->first,
                       request->run_last < whole->last ? request->run_last : whole->last};
    return registry->settings.holds_owner && whole->last > request->last;
}

/* A region cannot extend beyond the range that the cache's answer describes, and the cache may hold
 * one host buffer as several entries. So if the plan must cover a whole buffer, ask the cache about
 * all of it. */
static bool identify_whole(rg_registry *registry, rg_request *request, rg_call *call)
{
    rg_span whole;
    if (!(registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP)) ||
        rg_cache->kind(request->answer.kind)->type != MEMTYPE_HOST ||
        !find_whole(registry, request, &whole))
        return true;
    mt_answer answer;
    if (!rg_ask_cache(registry, whole, &answer, call))
        return false;
    if (answer.kind == request->answer.kind)
        request->answer = answer;
    return true;
}

bool rg_identify(rg_work *work)
{
    rg_registry *registry = work->registry;
    rg_request *request = work->request;
    if (!request->identified) {
        struct _object *error;
        int status = rg_cache->identify(registry->cache, request->first, request->last,
                                        &request->answer, &error);
        if (status == MEMTYPE_NONE)
            return rg_refuse_unknown(request, error, work->call);
        if (status)
            return rg_fail_with_status(work->call, status, error);
    }
    if (!is_acceptable(registry, request, work->call) ||
        !identify_whole(registry, request, work->call))
        return false;
    rg_sync(registry);
    rg_sweep_span(registry, (rg_span){request->first, request->last});
    rg_sweep(registry, SWEPT_AT_A_MISS, MT_FOR_SWEEP);
    work->grants = grants_for(registry, request);
    return true;
}

/* The pending region */

bool rg_clear_span(rg_registry *registry, rg_span span, rg_call *call)
{
    if (!(registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP)))
        return true;
    span = rg_aligned(registry, span);
    /* Counts the overlapping regions that cannot be ended. There can be any number of them, so the
     * search stops at MOST_PASSED_OVER. */
    unsigned left = 0;
    for (int set = 0; set < RG_SETS && left < MOST_PASSED_OVER; set++)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], span.first, span.last) {
            bool ended = rg_claim_if_idle(MT_CONTAINER(node, rg_region, place), &call->incidental);
            registry->stats.counts.evictions += ended;
            if (!ended && ++left == MOST_PASSED_OVER)
                break;
        }
    return !left || !rg_forbids_overlap(registry);
}

bool rg_enter_plan(rg_work *work)
{
    rg_registry *registry = work->registry;
    const rg_request *request = work->request;
    const rg_plan *plan = &work->plan;
    rg_region *region = work->region = rg_new_region(registry, plan->span);
    if (!region)
        return rg_fail_with_status(work->call, MEMTYPE_NO_MEMORY, NULL);
    rg_span aligned = rg_aligned(registry, plan->span);
    RG_SET(region->lead, (uint32_t)(plan->span.first - aligned.first));
    RG_SET(region->nbytes, aligned.last - aligned.first + 1);
    RG_SET(region->grants, (uint8_t)plan->grants);
    RG_SET(region->published, request->publish);
    region->keys = (memtype_keys){.address = aligned.first};
    region->answer = request->answer;
    if (rg_affects_copies(registry)) { /* see `holds_owner` in Registrar's docstring */
        rg_span array = request->is_allocated ? request->owner : plan->span;
        region->answer.base = array.first, region->answer.size = array.last - array.first + 1;
    }
    region->for_peers = request->needs & RG_REMOTE_BITS;
    region->tally = (uint8_t)rg_tally(registry, &request->answer);
    region->keep_id = plan->keep ? plan->keep->id : 0;
    region->growth.credit = plan->credit;
    for (unsigned i = 0; i < plan->merged_count; i++)
        rg_observe(plan->merged[i]);
    return true;
}

static bool refuse_overlap(rg_work *work)
{
    const rg_request *request = work->request;
    return rg_fail(work->call, 0,
                   CANNOT "they overlap a region that is in use, and %s allows no overlaps. "
                          "Release its leases first, or put the whole buffer under Registry.keep.",
                   request->last - request->first + 1, request->first,
                   work->registry->settings.name);
}

/* Lock held. */
static bool begin_region(rg_work *work, rg_width width)
{
    rg_registry *registry = work->registry;
    const rg_request *request = work->request;
    if (!rg_require_open(registry, work->call))
        return false;
    rg_make_plan(registry, request, work->grants, width, &work->plan);
    if (rg_clear_span(registry, work->plan.span, work->call))
        return rg_enter_plan(work);
    if (work->plan.wide)
        return begin_region(work, RG_NARROW);
    return refuse_overlap(work);
}

/* Faults the region's pages in before the registration. Page faults take most of the time of a
 * large first registration, and a driver would take them all on one thread. */
void rg_prefault(rg_work *work)
{
    rg_registry *registry = work->registry;
    const rg_region *region = work->region;
    bool pins = registry->registrar.flags & MEMTYPE_LOCKS_PAGES || registry->settings.holds_owner;
    bool will_be_refused = region->nbytes / 2 > registry->settings.most_locked;
    if (region->nbytes < FEWEST_PREFAULTED || !pins || will_be_refused ||
        rg_cache->kind(region->answer.kind)->type != MEMTYPE_HOST)
        return;
    void *thread_state = registry->python ? rg_py_services->release_gil() : NULL;
    /* Ignore a failure. If the pages cannot be faulted in, the registrar will report that. */
    rg_cache->prefault(region->first, region->last, -1);
    if (thread_state)
        rg_py_services->restore_gil(thread_state);
}

/* The guard */

bool rg_take_guard(rg_work *work)
{
    rg_registry *registry = work->registry;
    const rg_request *request = work->request;
    rg_region *region = work->region;
    /* With `writes` set, the cache refuses to guard a disk file, so that a writable region on the
     * file is not cached. A publication stays registered either way, so leave `writes` unset for
     * it. */
    mt_guard_terms terms = {.notify = rg_hear,
                            .context = region,
                            .writes = !request->publish && region->grants & MEMTYPE_WRITE,
                            .asked_first = request->first,
                            .asked_last = request->last,
                            .partial = true,
                            .promised = request->publish,
                            .array = request->array};
    struct _object *error = NULL;
    const char *why = NULL;
    if (request->unsure) {
        why = "other threads kept unmapping memory, so its guard could not be tested";
    } else if (!region->keep_id) {
        int status = rg_cache->vouch(registry->cache, region->first, region->last, &terms,
                                     &region->guard, &why, &error);
        if (status == MEMTYPE_NONE && terms.writes) {
            /* A writable region on a disk file cannot be cached. Take a read-only guard anyway, so
             * that truncating the file ends this lease. */
            terms.writes = false;
            status = rg_cache->vouch(registry->cache, region->first, region->last, &terms,
                                     &region->guard, &(const char *){NULL}, &error);
        }
        if (status < 0)
            return rg_fail_with_status(work->call, status, error);
    }
    /* If there is no guard yet, the region is under a keep, or cannot be cached. Fall back on a
     * weaker guard, which may miss a free. It still makes the leases invalid if the cache does see
     * one. */
    bool host = rg_is_host(rg_cache->kind(region->answer.kind)->type);
    if (!region->guard && !(region->guard = rg_cache->guard_for_keep(registry->cache, region->first,
                                                                     region->last, host, &terms)))
        return rg_fail_with_status(work->call, MEMTYPE_NO_MEMORY, NULL);
    /* Where overlaps are forbidden, a part could not get a region of its own. */
    bool whole_only = rg_affects_copies(registry) && !rg_forbids_overlap(registry) &&
                      !region->keep_id && !request->is_allocated;
    RG_SET(region->traits, (uint8_t)(rg_cache->traits(region->guard) | (host ? 0 : RG_HAS_STREAMS) |
                                     (whole_only ? RG_WHOLE_ONLY : 0)));
    if ((work->uncached = request->publish ? NULL : why)) {
        rg_lock(registry);
        rg_end_at_last_release(region);
        rg_wake(registry); /* so that other misses stop waiting for this region */
        rg_unlock(registry);
    }
    return true;
}

/* Whether the neighbouring regions that the plan merges still have their memory. Call this after
 * taking the new guard.
 *
 * Some sources report a free before the pages are unmapped, and a guard taken between the report
 * and the unmapping misses that free. That cannot happen to the requested bytes, which the caller
 * keeps allocated. It can happen to a neighbour's bytes, and then only the neighbour's older guard
 * shows the free. */
static bool neighbours_stand(rg_work *work)
{
    bool stand = true;
    for (unsigned i = 0; i < work->plan.merged_count; i++) {
        rg_region *other = work->plan.merged[i];
        stand = stand && rg_test(other, 0, UINT64_MAX, MT_FOR_VALID) == MT_HOLDS &&
                !(mt_load(other->state) & RG_NO_HITS);
        rg_stop_observing(other);
    }
    return stand;
}

/* The registrar */

bool rg_end_predecessors(rg_registry *registry, rg_span span, rg_call *call)
{
    rg_end_dead(registry, &call->incidental, call);
    /* Some registrars cannot have an old registration and a new one on the same bytes. */
    if (registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP) ||
        mt_load(registry->thread_state) == RG_THREAD_STARTED)
        rg_await_endings(registry, span, call);
    return !call->interrupt && !(rg_forbids_overlap(registry) && rg_has_yet_to_end(registry, span));
}

bool rg_register_natively(rg_region *region, rg_call *call)
{
    const memtype_registrar *registrar = &region->registry->registrar;
    memtype_region description = rg_describe(region);
    memtype_info info = *rg_cache->kind(region->answer.kind);
    info.base = region->answer.base;
    info.size = region->answer.size;
    int code = registrar->register_region(registrar->context, &description, &info);
    if (code)
        return rg_fail(call, code < 0 ? -code : code, RG_REFUSED, region->registry->settings.name,
                       region->nbytes, rg_start(region));
    region->handle_value = description.handle_value;
    region->keys = description.keys;
    mt_store(region->has_keys, true);
    return true;
}

bool rg_call_registrar(rg_region *first, rg_call *call)
{
    rg_registry *registry = first->registry;
    uint64_t began = mt_now();
    first->in_registrar = true;
    bool done = registry->python ? registry->python->register_regions(first, call)
                                 : rg_register_natively(first, call);
    first->in_registrar = false;
    uint64_t took = mt_now() - began;
    if (done && registry->registrar.flags & MEMTYPE_SINGLE_THREAD)
        mt_store(registry->home_thread, mt_thread_identity());
    rg_lock(registry);
    registry->stats.counts.registrar_nanoseconds += took;
    for (rg_region *region = first; done && region; region = region->next_in_call) {
        region->registered = true;
        rg_count_registration(region);
    }
    rg_unlock(registry);
    return done;
}

/* Call this when the registrar has run out of resources. It ends idle regions, and says whether a
 * retry is worthwhile. `ended` is the count of deregistrations from before the failed attempt. */
static bool free_some_room(rg_registry *registry, uint64_t count, uint64_t ended, rg_call *call)
{
    rg_sync(registry);
    rg_lock(registry);
    uint64_t evicted =
        rg_any_in(registry, RG_DEAD) ? 0 : rg_evict(registry, count, RG_KEPT, &call->incidental);
    rg_unlock(registry);
    rg_end_dead(registry, &call->incidental, call);
    if (!evicted) /* another thread may be about to free some room */
        rg_await_endings(registry, RG_EVERYWHERE, call);
    return evicted || rg_deregistrations(registry) != ended ||
           (rg_open_registries > 1 &&
            rg_py_services->make_way(registry, call->failure.code, count, call));
}

static bool register_region(rg_work *work)
{
    rg_registry *registry = work->registry;
    rg_call *call = work->call;
    for (unsigned retries = 0;; retries++) {
        uint64_t ended = rg_deregistrations(registry);
        if (rg_call_registrar(work->region, call))
            return true;
        int code = call->failure.failed ? call->failure.code : 0;
        bool ran_out = code == ENOMEM || code == ENOSPC || code == EAGAIN;
        /* Do not evict other regions to make room for pages that nobody has asked for. The
         * exception is a full table (ENOSPC), since even a narrower region would need a slot. */
        bool worth_evicting = !work->plan.speculative || code == ENOSPC;
        /* Each retry evicts twice as many regions as the last. Evicting one at a time could take
         * minutes for a large request. */
        if (!ran_out || !worth_evicting || retries == MOST_RETRIES ||
            !free_some_room(registry, 1ull << retries, ended, call) || call->interrupt)
            return false;
        rg_clear_failure(call);
    }
}

/* The commit */

/* Lock held. Whether a pending region will serve hits once it is registered. */
static bool will_serve(const rg_region *region) { return !(mt_load(region->state) & RG_FINAL); }

/* Lock held. Takes away the reference that a pending region has. */
static void retire_pending(rg_work *work)
{
    rg_chain *chain = &work->call->incidental;
    rg_retire(work->region, chain);
    rg_settle(work->region, rg_drop_references(work->region, 1), chain, chain);
}

/* Lock held. Counts a region that will end at its last release, and returns the cause of the
 * miss. */
static rg_cause count_single_use(rg_region *region)
{
    rg_registry *registry = region->registry;
    if (registry->settings.holds_owner) {
        rg_count_uncached(registry, "the registrar's regions last only while they are held: use "
                                    "Registry.keep");
        return RG_UNCACHED;
    }
    rg_count_uncached(registry, "a remote region ends at its last release: publish or keep it");
    bool is_published =
        mt_intervals_next(&registry->sets[RG_PUBLISHED], NULL, region->first, region->last);
    return is_published ? RG_OTHER_RIGHTS : RG_REMOTE_ONCE;
}

/* Lock held. Lets the pending region serve hits, and returns the cause of the miss. */
static rg_cause serve(rg_work *work)
{
    rg_registry *registry = work->registry;
    rg_region *region = work->region;
    bool once = rg_serves_once(region, work->request->needs);
    rg_serve(region, once);
    rg_note_shortcut(region, work->request->first, work->request->needs);
    bool is_alone = work->request->alone_at && !work->plan.wide;
    bool merged = !is_alone && !rg_is_remote(region) &&
                  !(registry->registrar.flags & MEMTYPE_EXACT) &&
                  rg_absorb(region, &work->call->incidental);
    return once ? count_single_use(region) : rg_cause_of(region, merged);
}

/* Lock held. Commits a region that cannot be cached, and so serves only the current lease. */
static rg_cause serve_no_more(rg_work *work)
{
    rg_region *region = work->region;
    if (mt_load(region->state) & RG_LOST)
        work->registry->stats.counts.invalidations++;
    rg_count_uncached(work->registry,
                      work->uncached
                          ?: "its keep or its memory changed while it was being registered");
    if (region->published)
        retire_pending(work);
    else
        rg_retire(region, NULL);
    return RG_UNCACHED;
}

bool rg_commit(rg_work *work)
{
    rg_registry *registry = work->registry;
    rg_region *region = work->region;
    if (registry->python && !registry->python->announce(region, work->call))
        return false;
    rg_sync(registry);
    rg_test(region, work->request->first, work->request->last, MT_FOR_HIT);
    rg_lock(registry);
    /* A wide region may have lost pages that the request does not need. A narrow plan can then
     * still succeed. */
    bool fine = rg_require_open(registry, work->call) &&
                !(work->plan.wide && mt_load(region->state) & RG_LOST);
    if (fine)
        region->origin.cause = (uint8_t)(will_serve(region) ? serve(work) : serve_no_more(work));
    rg_unlock(registry);
    rg_start_thread_if_wanted(registry);
    return fine;
}

void rg_give_up(rg_work *work)
{
    rg_lock(work->registry);
    if (work->plan.wide)
        rg_plan_failed(work->registry, work->request);
    RG_SET(work->region->published, false);
    retire_pending(work);
    rg_unlock(work->registry);
    work->region = NULL;
}

/* One miss */

/* Whether to leave the dead regions registered until this region has been registered. With
 * `shares_blocks`, regions in one block of GPU memory share a registration. Ending a dead region
 * first could drop the very registration that the new region needs. rg_miss ends the dead regions
 * afterwards. */
static bool may_inherit(const rg_work *work)
{
    const rg_registry *registry = work->registry;
    return registry->settings.shares_blocks && !rg_is_remote(work->region) &&
           !(registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP)) &&
           rg_cache->kind(work->region->answer.kind)->type == MEMTYPE_DEVICE;
}

static bool carry_out(rg_work *work)
{
    rg_prefault(work);
    bool guarded = rg_take_guard(work), wide = work->plan.wide;
    if ((!neighbours_stand(work) && wide) || !guarded || rg_is_too_wide(work))
        return false;
    if (!may_inherit(work) && !rg_end_predecessors(work->registry, work->plan.span, work->call))
        return !wide && !work->call->interrupt && refuse_overlap(work);
    return register_region(work) && rg_commit(work);
}

/* Carries out the plan of the pending region. If a wide plan fails, tries a narrow one. */
static void make_region(rg_work *work)
{
    rg_call *call = work->call;
    while (work->region && !carry_out(work)) {
        rg_give_up(work);
        bool refused = call->failure.failed && call->failure.code;
        if (!work->plan.wide || call->interrupt || (call->failure.failed && !refused))
            return;
        rg_clear_failure(call);
        rg_lock(work->registry);
        begin_region(work, RG_NARROW);
        rg_unlock(work->registry);
    }
}

/* Lock held. Whether another thread is registering what this request needs. Where overlaps are
 * forbidden, also whether another thread is about to make or end a region that is in the way. */
static bool should_wait(rg_registry *registry, const rg_request *request)
{
    rg_span span = rg_aligned(registry, (rg_span){request->first, request->last});
    for (int set = 0; rg_forbids_overlap(registry) && set < RG_SETS; set++)
        MT_EACH_OVERLAPPING(node, &registry->sets[set], span.first, span.last) {
            rg_region *other = MT_CONTAINER(node, rg_region, place);
            if (other->phase == RG_PENDING ||
                (mt_load(other->state) & (RG_FINAL | RG_REFERENCES)) == RG_FINAL)
                return true;
        }
    RG_EACH_LINK(link, &registry->lists[RG_PENDING]) {
        rg_region *other = rg_region_at(link);
        if (will_serve(other) && !request->publish && !request->unsure &&
            rg_fits(registry, other, request->first, request->last, request->needs))
            return true;
    }
    return false;
}

/* Returns a hit if another thread has registered these bytes meanwhile. Otherwise returns NULL,
 * with work->region set to a new pending region unless the call has failed. */
static rg_region *begin_or_hit(rg_work *work)
{
    rg_registry *registry = work->registry;
    rg_request *request = work->request;
    /* A thread that is already registering or deregistering must not wait for another thread, or
     * the two could deadlock. */
    for (bool may_wait = !rg_thread_is_busy(); !work->call->interrupt;) {
        rg_lock(registry);
        uint64_t wakes = registry->wakes.count;
        bool there = !request->publish && !request->unsure && rg_search(registry, request, true);
        bool coming = !there && may_wait && should_wait(registry, request);
        if (!there && !coming)
            begin_region(work, request->unsure ? RG_NARROW : RG_WIDEST);
        rg_unlock(registry);
        rg_region *region = there ? rg_hit(registry, request, true) : NULL;
        if (region || (!there && !coming))
            return region;
        /* If `sleep` returns false, stop waiting for the other thread and register here too. */
        if (coming)
            may_wait = rg_py_services->sleep(registry, wakes, work->call);
    }
    return NULL;
}

rg_region *rg_miss(rg_registry *registry, rg_request *request, rg_call *call)
{
    if (!rg_prepare(registry, request, call))
        return NULL;
    if (!rg_enter(registry, call))
        return rg_fail(call, 0, MT_EXITING), NULL;
    rg_work work;
    work.registry = registry, work.request = request, work.call = call, work.region = NULL;
    bool known = rg_identify(&work);
    /* Start timing only after rg_identify, because the cache times its own misses. */
    uint64_t began = mt_now() - request->spent;
    rg_region *hit = known ? begin_or_hit(&work) : NULL;
    if (!hit) {
        rg_this_thread.misses++;
        make_region(&work);
        rg_end_dead(registry, &call->incidental, call);
        rg_this_thread.misses--;
        rg_lock(registry);
        rg_count_miss(registry, work.region, rg_tally(registry, known ? &request->answer : NULL),
                      call->caller, began, mt_now());
        rg_unlock(registry);
    }
    rg_leave(registry, call);
    return hit ?: work.region;
}
