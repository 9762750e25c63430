/* A registry with a native registrar over a real cache, under every kind of call at once.
 *
 * Each cell's allocations are numbered, and a registration notes the number that it pinned. Once a
 * free has returned, no lease may be on the old one. A leased registration must not end, none may
 * end twice, and none may be left. A release or an invalidate that ends one returns only after it
 * has ended. */
#include <errno.h>

#include "cache/guard.h"
#include "control.h"
#include "leases.h"
#include "stress.h"

#define CELLS 12u
#define CELL (1ull << 30)
#define PAGE 4096u
#define PAGES 24u
#define ROOM 40 /* registrations that the registrar takes at once */
#define HELD 3

typedef struct {
    uint64_t serial;
    _Atomic int leases;
    _Atomic(_Atomic bool *) has_ended; /* or NULL */
} registration;

static mt_cache *cache;
static rg_registry *registry;
static uint32_t kind;
static _Atomic uint64_t current[CELLS], settled[CELLS]; /* as in cache.c */
static _Atomic uint64_t leases, made, ended;
static _Atomic int live;

static uint64_t base_of(uint64_t cell) { return (cell + 1) * CELL; }
static bool is_stamped(uint64_t cell) { return cell % 3 == 0; }

/* The driver and the registrar */

static int stamp(void *context, uint64_t address, uint64_t *id)
{
    (void)context;
    *id = atomic_load(&current[address / CELL - 1]);
    return 0;
}

static int fill(mt_cache *asked, uint64_t address, uint64_t last, mt_entry *out, uint64_t *id,
                struct _object **error)
{
    (void)last, (void)error;
    uint64_t cell = address / CELL - 1;
    mt_fill answer = {.address = address, .first = base_of(cell), .keep = true};
    answer.last = answer.first + PAGES * PAGE - 1;
    answer.since = mt_cache_changes(asked);
    answer.value = mt_value(kind, 1, is_stamped(cell) ? MT_CHECKED : MT_WATCHED);
    *id = answer.id = is_stamped(cell) ? atomic_load(&current[cell]) : 0;
    mt_cache_fill(asked, &answer);
    *out = (mt_entry){answer.first, answer.last, answer.value, 0, 0};
    return MEMTYPE_OK;
}

static int register_region(void *context, memtype_region *region, const memtype_info *info)
{
    (void)context, (void)info;
    if (atomic_fetch_add(&live, 1) >= ROOM)
        return atomic_fetch_sub(&live, 1), ENOMEM;
    registration *pinned = calloc(1, sizeof *pinned);
    CHECK(pinned);
    pinned->serial = atomic_load(&current[region->address / CELL - 1]);
    region->handle_value = (uintptr_t)pinned;
    if (TALLY(made) % 64 == 0)
        sched_yield();
    return 0;
}

static int deregister_region(void *context, const memtype_region *region)
{
    (void)context;
    registration *pinned = (registration *)(uintptr_t)region->handle_value;
    CHECK(!PEEK(pinned->leases));
    if (atomic_load(&pinned->has_ended))
        atomic_store(atomic_load(&pinned->has_ended), true);
    free(pinned);
    atomic_fetch_sub(&live, 1);
    TALLY(ended);
    return 0;
}

/* Stand-ins for the services that the Python binding provides */

static uint64_t sync_cache(mt_cache *asked)
{
    uint64_t count = mt_load(mt_events.guard_event_count);
    mt_cache_catch_up(asked);
    return count;
}

/* Every other cell is answered with no bounds, as a hint is, so that regions there merge by
 * overlap. */
static int identify(mt_cache *asked, uint64_t first, uint64_t last, mt_answer *out,
                    struct _object **error)
{
    (void)asked, (void)last;
    uint64_t cell = first / CELL - 1;
    *out = (mt_answer){base_of(cell), cell % 2 ? PAGES * PAGE : 0, kind};
    *error = NULL;
    return MEMTYPE_OK;
}

static const memtype_info *kind_of(uint32_t number) { return &mt_kinds[number].info; }
static unsigned traits(const mt_guard *guard) { return guard->traits; }

static const mt_services services = {&mt_events.guard_event_count,
                                     sync_cache,
                                     identify,
                                     kind_of,
                                     mt_cache_readonly,
                                     mt_vouch,
                                     mt_guard_for_keep,
                                     traits,
                                     mt_guard_test,
                                     .release = mt_guard_release};

static bool sleep_briefly(rg_registry *asked, uint64_t wakes, rg_call *call)
{
    (void)call;
    rg_sleep(asked, wakes, 1000000);
    return true;
}

static const rg_interpreter no_python = {.sleep = sleep_briefly};

/* The threads */

static void *writer(void *number)
{
    uint64_t seed = (uintptr_t)number;
    rg_call call;
    rg_begin_call(&call, false);
    for (uint64_t round = 0; round < rounds || PEEK(leases) < 4 * rounds; round++) {
        uint64_t cell = draw(&seed, CELLS / 2) * 2 + (uintptr_t)number, first = base_of(cell);
        rg_span span = {first, first + PAGES * PAGE - 1};
        rg_keep *keep =
            !is_stamped(cell) && !draw(&seed, 8) ? rg_new_keep(registry, span, &call) : NULL;
        if (keep || round % 4 == 0)
            sched_yield();
        uint64_t serial = atomic_fetch_add(&current[cell], 1) + 1;
        if (!is_stamped(cell))
            mt_publish(MT_CUPTI, MT_FREED, first, CELL);
        atomic_store(&settled[cell], serial);
        if (keep)
            rg_release_keep(keep, &call);
        if (!draw(&seed, 16))
            rg_invalidate(registry, span, &call.asked, &call);
        if (!draw(&seed, 256))
            rg_flush(registry, &call.asked, &call);
        if (!draw(&seed, 64))
            rg_find_dead(registry, MT_FOR_VALID);
        rg_end_dead(registry, &call.asked, &call);
        CHECK(!call.failure.failed);
    }
    return NULL;
}

static registration *registration_of(rg_region *region)
{
    return (registration *)(uintptr_t)region->handle_value;
}

static void release(rg_region *region, bool published, rg_call *call)
{
    if (!published)
        atomic_fetch_sub_explicit(&registration_of(region)->leases, 1, memory_order_relaxed);
    if (rg_release((rg_hold){region, !published, false}, call))
        rg_finish(registry, call);
}

/* NULL only if other threads kept taking the room that was freed for it. */
static rg_region *acquire(rg_request *request, rg_call *call)
{
    rg_region *region = NULL;
    if (request->needs == RG_MOST)
        region = rg_plain_hit(registry, request->first, request->last);
    if (!region && !(region = rg_acquire(registry, request, false, call))) {
        CHECK(call->failure.code == ENOMEM);
        rg_clear_failure(call);
    }
    return region;
}

/* Each reader has a page that no other thread asks for with this access. So its lease there is the
 * only one, though other threads sweep, flush and invalidate the region. */
static void end_own_region(uint64_t cell, uint64_t page, bool remote, rg_call *call)
{
    uint64_t first = base_of(cell) + page * PAGE;
    rg_region *region = acquire(
        &(rg_request){first, first + PAGE - 1, .needs = MEMTYPE_REMOTE_WRITE | MEMTYPE_WRITE},
        call);
    if (!region)
        return;
    _Atomic bool has_ended = false;
    atomic_store(&registration_of(region)->has_ended, &has_ended);
    bool is_kept = region->keep_id;
    if (rg_release((rg_hold){region, 1, false}, call))
        rg_finish(registry, call);
    if (is_kept || !remote)
        rg_invalidate(registry, (rg_span){first, first}, &call->asked, call);
    CHECK(atomic_load(&has_ended));
}

static void *reader(void *number)
{
    uint64_t seed = 100 + (uintptr_t)number;
    rg_region *held[HELD] = {0};
    bool published[HELD] = {0};
    rg_call call;
    rg_begin_call(&call, false);
    while (!PEEK(writers_done)) {
        uint64_t cell = draw(&seed, CELLS), least = atomic_load(&settled[cell]);
        uint64_t page = draw(&seed, PAGES - 8), which = draw(&seed, HELD);
        bool remote = !draw(&seed, 4);
        if (!draw(&seed, 8))
            end_own_region(cell, (uintptr_t)number, remote, &call);
        rg_request request = {base_of(cell) + page * PAGE, 0,
                              remote ? MEMTYPE_REMOTE_READ : RG_MOST,
                              .publish = remote && !draw(&seed, 8)};
        request.last = request.first + (1 + draw(&seed, 8)) * PAGE - 1;
        rg_region *region = acquire(&request, &call);
        if (!region)
            continue;
        CHECK(region->first <= request.first && request.last <= region->last);
        if (!request.publish) { /* a publication is deregistered as soon as its pages go */
            registration *pinned = registration_of(region);
            TALLY(pinned->leases);
            CHECK(pinned->serial >= least);
            bool gone = atomic_load(&settled[cell]) > pinned->serial;
            CHECK(!gone || (region->traits & ~RG_HAS_STREAMS) == MT_ONE_PIECE ||
                  !rg_valid(region, request.first, 1));
        }
        TALLY(leases);
        if (held[which])
            release(held[which], published[which], &call);
        held[which] = region;
        published[which] = request.publish;
        CHECK(!call.failure.failed);
    }
    for (unsigned i = 0; i < HELD; i++)
        if (held[i])
            release(held[i], published[i], &call);
    return NULL;
}

int main(int argc, char **argv)
{
    rg_cache = &services;
    rg_py_services = &no_python;
    CHECK(argc == 2 && (cache = mt_cache_new()) && (registry = rg_new(cache)));
    kind = mt_kind_intern(&(memtype_info){.type = MEMTYPE_MANAGED});
    cache->drivers[1].call = stamp;
    cache->slow_path = &(mt_slow_path){.fill = fill};
    mt_cache_listen(cache, MT_CUPTI);
    registry->registrar = (memtype_registrar){.register_region = register_region,
                                              .deregister_region = deregister_region,
                                              .alignment = PAGE};
    registry->settings.most_idle = (rg_amount){ROOM - 8, UINT64_MAX, UINT64_MAX};
    registry->settings.most_locked = 160 * PAGE;
    for (unsigned cell = 0; cell < CELLS; cell++)
        current[cell] = settled[cell] = 1;
    race(argv, writer, 2, reader);

    rg_call call;
    rg_begin_call(&call, false);
    rg_flush(registry, &call.asked, &call);
    uint64_t hits[MT_COUNTERS] = {0};
    mt_counters_add_to(&registry->hits, hits);
    CHECK(hits[0] && registry->stats.counts.merges && registry->stats.counts.invalidations);
    CHECK(made == ended && !live && registry->stats.counts.deregistrations == made);
    CHECK(!registry->stats.counts.bytes && !registry->published_memory &&
          !registry->queues[RG_PLAIN].total.bytes);
    CHECK(!cache->guarded.root && !registry->swept.region_count && !registry->indexes[0].regions);
    rg_free(registry);
    mt_cache_free(cache);
}
