/* The state of a registry. Nothing here depends on Python.
 *
 * A "region" is one registration. A lease holds one "reference" to its region. A "keep" is the
 * caller's promise that some pages stay mapped. A "publication" is a region that stays open to
 * peers until the caller ends it. To "end" a region is to deregister it.
 *
 * Hits and releases take no lock (hit.h). Everything else runs under `lock`. A thread that holds
 * `lock` must not call a registrar, a driver, Python or malloc. It must not call the cache either,
 * because the cache takes `lock` to report a free while holding the cache's own mutex.
 *
 *     FREE -> PENDING -> SERVING -> RETIRED --+--------------+-> CLAIMED -> ENDING -> FREE
 *                                             +--> DEAD -----+                +-> ENDED
 *
 * To "claim" a region is to take on the job of deregistering it. The call that makes a region
 * unnecessary claims the region, and deregisters it before returning. A free or a finalizer must
 * not call the registrar, so it leaves the region DEAD, for the next call or the registry's thread
 * to claim.
 *
 * The files are layers, and each uses only those above it:
 *
 *     call, stats, index, losses    parts that know nothing of phases
 *     regions                       the phases, and the limits on idle regions
 *     ending, keeps, sweep          deregistering; keeps; finding frees that make no event
 *     hit, plan, miss, miss_many    finding a region, or making one
 *     leases, batch, control        the calls that both bindings make */
#ifndef RG_REGISTRY_H
#define RG_REGISTRY_H

#include <inttypes.h>

#include "cache/services.h"
#include "counts.h"
#include "list.h"
#include "memtype_registry.h"
#include "ranges/counters.h"
#include "ranges/intervals.h"
#include "ranges/table.h"

/* A region's `state`: its count of references, four flags, and how often its slot was reused. */
#define RG_REFERENCES 0xffffffffull
#define RG_NO_HITS (1ull << 32) /* set in every phase but SERVING */
#define RG_LOST (1ull << 33)    /* some or all of its pages are gone: see losses.h */
#define RG_REQUEUE (1ull << 34) /* the last release must queue the region as idle */
#define RG_FINAL (1ull << 35)   /* the last release must end the region, and nothing else may */
#define RG_GENERATION (1ull << 36)

/* Access that a request needs or a region grants: the public access bits, and RG_MOST. */
#define RG_LOCAL_BITS (MEMTYPE_READ | MEMTYPE_WRITE)
#define RG_REMOTE_BITS (MEMTYPE_REMOTE_READ | MEMTYPE_REMOTE_WRITE)
#define RG_MOST 16 /* all the local access that the memory allows */

#define RG_SHORTCUT_BITS 15
#define RG_OWNER_BITS 8
#define RG_INDEXES 4 /* one for each combination of the remote bits */

typedef enum {
    RG_FREE,
    RG_PENDING, /* a miss is registering it */
    RG_SERVING,
    RG_RETIRED, /* it has leases, and takes no new ones */
    RG_DEAD,    /* it waits for a call to claim it */
    RG_CLAIMED, /* claimed by a call, which has not yet begun to deregister it */
    RG_ENDING,
    RG_ENDED, /* deregistered, but something still refers to its slot */
    /* deregistration failed and the key may still be open, so the region keeps its slot and
     * buffers */
    RG_STUCK,
    RG_PHASES
} rg_phase;

/* A "set" holds regions so that they can be searched by address. Each serving region is in one of
 * the first three sets. Pending and retired regions are in RG_NOT_SERVING. */
enum { RG_LOCAL, RG_REMOTE, RG_PUBLISHED, RG_NOT_SERVING, RG_SETS };

/* An idle region waits for eviction in one of these queues: RG_KEPT if a keep covers it,
 * RG_LEFT_OPEN if it is remote and the `keep_remote` setting left it open, or else RG_PLAIN. */
enum { RG_PLAIN, RG_LEFT_OPEN, RG_KEPT, RG_QUEUES };

typedef struct {
    uint64_t first, last; /* inclusive */
} rg_span;

#define RG_EVERYWHERE ((rg_span){0, UINT64_MAX})

typedef struct rg_region {
    /* What a hit needs, in one cache line. All fields down to `has_keys` are written before the
     * region serves. Use RG_SET to write any field that a hit reads before taking its reference. */
    _Alignas(64) _Atomic uint64_t state;
    _Atomic uint64_t used; /* the tick of its last hit: see rg_next_tick */
    uint64_t first, last;  /* the bytes that it serves, which its guard covers */
    uint32_t lead;         /* alignment makes the registration start this far before `first` */
    uint8_t grants, tally;
    uint8_t traits; /* the guard's traits, plus RG_WHOLE_ONLY and RG_HAS_STREAMS */
    bool published; /* true until the publisher, which holds no reference, releases the region */
    uint64_t id, handle_value;
    struct _object *handle;

    uint64_t nbytes; /* of the registration */
    mt_answer answer;
    memtype_guard *guard;
    struct _object *announced; /* the registry.Region that the callbacks receive */
    memtype_keys keys;
    struct memtype_registry *registry;
    _Atomic bool has_keys; /* `keys` is filled in; a Python registrar is asked on first use */

    /* Under the lock. */
    uint8_t phase;
    bool registered, queued, indexed;
    /* True once a lease has asked for remote access. `grants` cannot tell us that, because a region
     * may be given more access than was asked for. */
    bool for_peers;
    _Atomic uint32_t observers; /* users that hold no reference: see rg_observe */
    uint64_t keep_id;           /* the keep that covers it, or 0 */
    struct _object *buffers;    /* released leases' buffers, kept alive until it is deregistered */
    mt_intervals losses;
    rg_link link; /* in the list for the region's phase, or in its queue's `arrivals` */
    /* The region's node in its set. A search reads many of these nodes, so a node must not straddle
     * two cache lines. */
    _Alignas(64) mt_interval place;
    union {
        mt_interval age; /* while in a queue: the value of `used` when it joined the queue */
        uint64_t ticket; /* once claimed: its place in the order of all claims */
    };
    rg_link sweep;

    /* The thread that has claimed the region or is registering it. Only that thread uses the next
     * two fields. */
    uintptr_t thread;
    bool in_registrar;
    struct rg_region *next_in_call;

    struct {
        _Atomic uint64_t asked; /* total bytes of its hits, not counting bare addresses */
        uint64_t credit, counted;
    } growth; /* see plan.c */
    rg_origin origin;
} rg_region;

#define RG_WHOLE_ONLY 64   /* serves only requests for all its bytes: see rg_affects_copies */
#define RG_HAS_STREAMS 128 /* the memory is a GPU's, so work on it may be queued */

/* For plain fields that a hit reads while another thread may be reusing the slot. */
#define RG_GET(field) __atomic_load_n(&(field), __ATOMIC_ACQUIRE)
#define RG_SET(field, value) __atomic_store_n(&(field), value, __ATOMIC_RELEASE)

typedef struct {
    uint64_t regions, bytes;
    /* The bytes that the regions keep from being freed; on a GPU, whole allocations. */
    uint64_t memory;
} rg_amount;

/* Idle regions, ordered by `age`. Most regions are the youngest in the queue when they arrive, so
 * they are appended to `arrivals`. The rest go into `sorted`. */
typedef struct {
    rg_link arrivals;
    mt_intervals sorted;
    rg_amount total;
} rg_queue;

/* Running totals for the requests on parts of one array. On a miss, plan.c uses them to decide how
 * much of that array to register. */
typedef struct {
    rg_span span;
    /* The bytes requested, the bytes of the array that regions cover, and the sum of the sizes of
     * those regions, in which overlapping bytes count more than once. */
    uint64_t asked, covered, spent;
} rg_owner;

struct rg_call;

/* The parts of a registry that are written in Python. The GIL is held. A parameter named `first` is
 * the head of a list of regions linked through `next_in_call`. */
typedef struct {
    bool (*register_regions)(rg_region *first, struct rg_call *call);
    bool (*announce)(rg_region *region, struct rg_call *call);          /* on_register */
    void (*withdraw)(rg_region *region, struct rg_call *call);          /* on_drop */
    bool (*deregister_regions)(rg_region *first, struct rg_call *call); /* false if it raised */
    void (*forget)(rg_region *region, bool handle_too); /* drops its Python objects */
} rg_python;

/* What is fixed when a registry is made. */
typedef struct {
    char name[80];
    bool holds_owner, keep_remote, background;
    bool thread_safe; /* a thread of ours may call the registrar */
    bool offers_keys;
    /* True if local regions in the same block of GPU memory share one registration. That
     * registration lasts until the last of those regions ends. */
    bool shares_blocks;
    bool registers_many, deregisters_many; /* many regions go to the registrar in one call */
    /* The limits on idle regions. `regions` and `bytes` apply to the RG_PLAIN and RG_LEFT_OPEN
     * queues together. `memory` applies to the RG_PLAIN queue alone. */
    rg_amount most_idle;
    /* A limit on the bytes in RG_PLAIN. The newest region is kept even if it exceeds this limit. */
    uint64_t most_locked;
} rg_settings;

typedef struct memtype_registry {
    /* Read by every hit. */
    const _Atomic uint64_t *event_count; /* the process's count of events that can end a guard */
    /* The value of `event_count` when this registry last caught up with all events. */
    _Atomic uint64_t seen_count;
    _Atomic uint64_t clock; /* advances at each miss: see rg_next_tick */
    _Atomic bool has_dead;  /* the next acquire must end dead regions */
    _Atomic bool closed;
    _Atomic uint64_t shortcut_mask, shortcut_multiplier; /* see rg_shortcut */

    /* The last thread that registered, if the registrar is single-threaded. */
    _Atomic uintptr_t home_thread;
    _Atomic uint8_t thread_state; /* of the thread that ends dead regions */
    uint64_t forks;
    memtype_cache *cache;
    struct _object *object;
    const rg_python *python;     /* NULL if no part is in Python */
    memtype_registrar registrar; /* for a registrar in Python, the function pointers are unset */
    rg_settings settings;

    _Alignas(64) pthread_mutex_t lock;
    struct {
        pthread_cond_t condition;
        uint64_t count; /* grows when a miss or a deregistration ends, or a region dies */
        unsigned sleepers;
    } wakes;
    mt_intervals sets[RG_SETS];
    rg_queue queues[RG_QUEUES];
    rg_link lists[RG_PHASES]; /* the regions in each phase but SERVING */
    /* How many regions have ever started serving hits, and how many have ever been claimed. */
    uint64_t openings, claims;
    uint64_t published_memory;
    struct { /* regions and keeps whose memory can be freed without an event */
        rg_link regions, keeps;
        _Atomic uint64_t region_count, keep_count;
        _Atomic bool has_had_files;
    } swept;
    struct {
        mt_intervals live;
        rg_link all;
    } keeps;
    struct {
        void (*function)(void *context, const memtype_region *region);
        void *context;
    } on_drop;
    rg_owner owners[1 << RG_OWNER_BITS]; /* hashed by their bounds */
    rg_stats stats;

    mt_slab regions;
    struct {
        mt_slab slab;
        mt_interval *free;
    } losses;
    struct rg_index {
        mt_table table;
        uint64_t regions; /* how many serving regions belong in this index */
    } indexes[RG_INDEXES];
    _Atomic(rg_region *) shortcuts[1 << RG_SHORTCUT_BITS];
    mt_counters hits;
} rg_registry;

enum { RG_NO_THREAD, RG_THREAD_WANTED, RG_THREAD_STARTED };

extern const mt_services *rg_cache __attribute__((visibility("hidden")));
extern uint64_t rg_forks __attribute__((visibility("hidden")));

mt_inline rg_region *rg_slot(rg_registry *registry, uint32_t slot)
{
    return (rg_region *)mt_slab_chunk(&registry->regions, slot) + slot % MT_CHUNK_ITEMS;
}

/* Lock held. */
mt_inline bool rg_any_in(const rg_registry *registry, rg_phase phase)
{
    return !rg_is_alone(&registry->lists[phase]);
}

mt_inline rg_region *rg_region_at(rg_link *link) { return MT_CONTAINER(link, rg_region, link); }

mt_inline uint64_t rg_start(const rg_region *region) { return region->first - region->lead; }

mt_inline bool rg_is_remote(const rg_region *region) { return region->grants & RG_REMOTE_BITS; }

/* Whether this process is a forked child of the one that made the registry. If so, do not even take
 * the registry's lock: the thread that held the lock at the fork does not exist in the child. */
mt_inline bool rg_is_inherited(const rg_registry *registry) { return registry->forks != rg_forks; }

mt_inline bool rg_may_call_here(rg_registry *registry)
{
    uintptr_t home = mt_load(registry->home_thread);
    return !home || home == mt_thread_identity();
}

/* Whether each byte can have only one registration, which must then serve every kind of access. */
mt_inline bool rg_forbids_overlap(const rg_registry *registry)
{
    return registry->registrar.flags & MEMTYPE_NO_OVERLAP;
}

/* Whether other code's copies go through the registrations too, as they do with GpuHost. A region
 * must then not cover pages that the program may replace, or those copies would move old bytes.
 * A lease on a part of a region keeps the rest in place only under a keep, or in an array that an
 * allocator owns. Any other region is RG_WHOLE_ONLY, so that it ends when its own bytes are
 * released. */
mt_inline bool rg_affects_copies(const rg_registry *registry)
{
    return registry->settings.holds_owner && registry->registrar.flags & MEMTYPE_EXACT;
}

/* The bits of `access` that a region must match exactly, so that its key gives peers no extra
 * rights. There are none if overlap is forbidden, since one region then serves every request. */
mt_inline unsigned rg_key_bits(const rg_registry *registry, unsigned access)
{
    return rg_forbids_overlap(registry) ? 0 : access & RG_REMOTE_BITS;
}

mt_inline unsigned rg_needs(unsigned access)
{
    return !access ? RG_MOST : access & MEMTYPE_REMOTE_WRITE ? access | MEMTYPE_WRITE : access;
}

mt_inline bool rg_is_host(int type) { return type == MEMTYPE_HOST || type == MEMTYPE_PINNED; }

/* Rounds a span out to multiples of `unit`. */
mt_inline rg_span rg_rounded(rg_span span, uint64_t unit)
{
    if (mt_likely(!(unit & (unit - 1))))
        return (rg_span){span.first & -unit, span.last | (unit - 1)};
    uint64_t last = span.last + (unit - 1 - span.last % unit);
    return (rg_span){span.first - span.first % unit, last < span.last ? UINT64_MAX : last};
}

mt_inline rg_span rg_aligned(const rg_registry *registry, rg_span span)
{
    return rg_rounded(span, registry->registrar.alignment);
}

/* A logical clock that orders regions for eviction. A miss advances the shared clock by a large
 * step, and each thread counts its own hits on top of the shared value. So hits on different
 * threads write no common cache line. The price is that, between two misses, the order of hits on
 * different threads is only approximate. */
mt_inline uint64_t rg_next_tick(rg_registry *registry, const mt_lane *lane)
{
    uint64_t clock = mt_load(registry->clock);
    return (lane && lane->ticks > clock ? lane->ticks : clock) + 1;
}

mt_inline void rg_lock(rg_registry *registry) { pthread_mutex_lock(&registry->lock); }
mt_inline void rg_unlock(rg_registry *registry) { pthread_mutex_unlock(&registry->lock); }

#endif
