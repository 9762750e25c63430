/* The cache without Python: what an entry's value means, and every change to the table. The lock of
 * `table` covers the guards, the log and the non-atomic counters too. No code that holds the lock
 * calls a driver, Python or malloc.
 *
 * A "stamp" is a driver's id for an allocation. Comparing the current stamp with an entry's saved
 * stamp is a "check". A "fill" is a driver's answer on its way into the table.
 *
 * Each file of this folder uses only those before it: events, kinds, pieces, cache, checks,
 * driver_miss, host_miss, guard, vouch. */
#ifndef MT_CACHE_H
#define MT_CACHE_H

#include "activity.h"
#include "allocation.h"
#include "events.h"
#include "kinds.h"
#include "linux/mappings.h"
#include "ranges/counters.h"
#include "ranges/intervals.h"
#include "ranges/reasons.h"
#include "ranges/table.h"

/* An entry's "trust" is the reason why the entry can be believed. */
enum {
    MT_RECORDED, /* the caller recorded it, and it is taken on trust */
    MT_PENDING,  /* recorded as UNKNOWN: the drivers are asked at the first detect */
    MT_WATCHED,  /* its free will be reported */
    MT_CHECKED,  /* valid while its driver gives the same stamp */
    /* reported by an untrusted caller or a source, with no stamp to check: detect asks the
     * drivers */
    MT_UNVERIFIED,
    MT_HOST, /* a host mapping that the hooks watch; valid while no driver claims the address */
    /* any other host mapping: each query by bare address asks the kernel if it is still mapped */
    MT_HOST_UNWATCHED,
};

/* The bits of an entry's value: 0-2 hold the type, 3-6 the driver (0 is none), 8-10 the trust, and
 * 16-31 the number of its "kind", which is the answer without its bounds (kinds.h). Bits 32-63 hold
 * the epoch in which the entry was last checked. */
#define MT_MAX_DRIVERS 16
#define MT_TALLY(value) ((unsigned)(value) & 0x7f) /* type and driver: the hit counter to bump */
#define MT_DRIVER(value) ((unsigned)(value) >> 3 & 15)
#define MT_TRUST(value) ((unsigned)(value) >> 8 & 7)
#define MT_IS_HOST(value) (MT_TRUST(value) >= MT_HOST)
#define MT_KIND(value) ((uint32_t)(value) >> 16)
#define MT_CHECKED_IN(value) ((uint32_t)((value) >> 32))

/* Indexes into a cache's counters. Indexes 0-127 count hits, one for each MT_TALLY. MT_CHECKS
 * counts checks, and the rest describe the misses that C answers. */
enum {
    MT_CHECKS = 128,
    MT_QUERIES, /* queries of a mapping or of a driver */
    MT_MISS_NANOSECONDS,
    MT_MISSES_BY_SIZE,
    MT_MISSES = MT_MISSES_BY_SIZE + 65, /* the first of 128, one for each MT_TALLY */
};
_Static_assert(MT_MISSES + 128 <= MT_COUNTERS, "a lane holds every counter");

/* The value's flags. Some bits mean one thing for a driver's entry and another for the host's. */
enum {
    /* the driver must call into the kernel to change this memory, so a check lasts for an epoch */
    MT_COUNTED = 1 << 7,

    MT_HOST_PAGES = 1 << 11, /* for a driver's entry: host pages that the driver has only pinned */
    MT_WEAK_STAMP = 1 << 12, /* for a driver's entry: the stamp may stay the same after a free */

    MT_ANONYMOUS = 1 << 11, /* for a host entry: private, with no file behind it */
    MT_WRITABLE = 1 << 12,
    MT_HOOKED = 1 << 13, /* for a host entry: changes made through libc are reported */
};

mt_inline uint64_t mt_value(uint32_t kind, unsigned driver, unsigned trust)
{
    return (uint64_t)kind << 16 | (trust >= MT_WATCHED ? MT_EVICTABLE : 0) | trust << 8 |
           driver << 3 | (unsigned)mt_kinds[kind].info.type;
}

mt_inline uint64_t mt_with_trust(uint64_t value, unsigned trust)
{
    return (value & ~(7ull << 8)) | trust << 8;
}

/* Stores the id of the allocation at `address`, or 0 if the address is not the driver's. Returns 0
 * on success. */
typedef int (*mt_stamp_fn)(void *context, uint64_t address, uint64_t *id);

#define MT_LOG 16384u
/* The length of the log of changes until a reader calls mt_cache_follow. Until then only fills read
 * the log, and a fill needs only the changes made while its driver was being asked. */
#define MT_SHORT_LOG 256u
#define MT_HOST_ADDRESS_BITS 12
#define MT_SIGNATURE_BITS 10

typedef struct {
    uint64_t first, last;
    unsigned kind;
} mt_change;

/* The sources that can tell a cache that host pages have been freed. */
enum { MT_NO_SOURCE, MT_SOURCE_LIBC, MT_SOURCE_USERFAULTFD, MT_SOURCE_IN_PYTHON };

typedef struct memtype_cache {
    _Atomic uint64_t seen_count;    /* mt_events.event_count when all events were last applied */
    _Atomic unsigned asked_of_host; /* the drivers that a host hit must ask, as bits */

    /* An epoch is a period in which the driver `counted_driver` makes no call into the kernel (see
     * activity.h). Epochs are numbered. An entry that was checked in the current epoch needs no
     * further check. */
    _Atomic uint32_t epoch;
    _Atomic uint64_t epoch_calls; /* the driver's count of calls during that epoch */
    _Atomic(mt_activity *) activity;
    _Atomic unsigned counted_driver;
    /* The value of mt_signs_of_start (checks.h) when `counted_driver` last said that it had not
     * started. While that value stays the same, the driver need not be asked again. */
    _Atomic uint64_t off_at;

    _Atomic uint64_t cursors[MT_RINGS];
    _Atomic uint64_t seen_losses; /* of mt_events.losses */
    _Atomic unsigned channels;    /* the event channels that the cache listens to */
    _Atomic bool closed, subscribed;
    struct _object *object;
    const struct mt_slow_path *slow_path;
    struct {
        mt_stamp_fn call;
        void *context;
        bool in_python;
        mt_describe_fn describe; /* or NULL */
        void *describe_context;
        /* The messages for refusing a guard on this driver's memory: when the entry has
         * MT_WEAK_STAMP, and when it has no stamp at all. */
        const char *weak_stamp, *unverified;
    } drivers[MT_MAX_DRIVERS];

    struct {
        /* The value for host entries, without flags; 0 if there is no host driver. */
        _Atomic uint64_t value;
        _Atomic bool miss_in_c; /* no driver or source in Python is involved in a host miss */
        _Atomic unsigned source;
        /* The channels of the host sources that Python has not yet tried to start. Each is started
         * when first needed: the libc hooks for a bare address, and userfaultfd for memory that a
         * library may free without calling libc. */
        _Atomic unsigned untried;
        _Atomic(const char *) why_no_source;
        _Atomic uint64_t next_start; /* when Python may next be asked to start a source */
        /* Limits slow queries: until this time, still_mapped (checks.c) does not ask the kernel
         * about a mapping. */
        _Atomic uint64_t next_query;
        /* Addresses that the counted driver said were not its own, each with the epoch of that
         * answer. */
        struct {
            _Atomic uint64_t address;
            _Atomic uint32_t epoch;
        } unclaimed[1 << MT_HOST_ADDRESS_BITS];
    } host;

    struct {
        /* A bit for each driver whose misses C may answer from a signature. A driver that has a
         * source is left out, because the source's Python code may alter its answers. */
        _Atomic unsigned drivers;
        _Atomic uint64_t slots[1 << MT_SIGNATURE_BITS];
    } signatures; /* see driver_miss.h */

    mt_table table;
    mt_intervals guarded; /* the pieces of guards */
    uint64_t max_ranges;
    uint64_t allocations, frees, stale, evictions;
    struct memtype_cache *previous, *next; /* a list of all caches, for the fork handlers */

    mt_reasons no_guard, not_cached;

    _Alignas(64) _Atomic uint64_t changes;
    uint64_t log_start, log_size;
    mt_change log[MT_LOG];
    mt_counters counters;
} mt_cache;

/* The steps that need Python. Each takes the GIL, and returns MEMTYPE_OK or MEMTYPE_FAILED. After a
 * failure *error owns the exception, or is NULL if Python is exiting. */
typedef struct mt_slow_path {
    /* Asks the drivers about `address`. The returned entry has version 0, and might not be in the
     * table. */
    int (*fill)(mt_cache *cache, uint64_t address, uint64_t last, mt_entry *out, uint64_t *id,
                struct _object **error);
    /* Starts a host source, or repairs or replaces one that has stopped reporting. */
    int (*start_host_source)(mt_cache *cache, struct _object **error);
    /* Tries to start userfaultfd beside the hooks. */
    int (*add_userfaultfd)(mt_cache *cache, struct _object **error);
    /* Finds the allocation under an array, if the array's allocator goes through libc. Otherwise it
     * gives an empty range. */
    int (*libc_memory)(struct _object *array, uint64_t *start, uint64_t *end,
                       struct _object **error);
    /* Asks a source written in Python to watch a mapping. *refusal is NULL if it agrees. */
    int (*watch)(mt_cache *cache, uint64_t address, uint64_t first, uint64_t last,
                 const char **refusal, struct _object **error);
} mt_slow_path;

mt_cache *mt_cache_new(void);
void mt_cache_free(mt_cache *cache);

/* Takes the lock, and applies the events that have come. */
void mt_cache_lock(mt_cache *cache);
mt_inline void mt_cache_unlock(mt_cache *cache) { mt_table_unlock(&cache->table); }

mt_inline bool mt_cache_is_up_to_date(mt_cache *cache)
{
    return mt_likely(mt_load(mt_events.event_count) == mt_load(cache->seen_count));
}

void mt_cache_catch_up(mt_cache *cache);

/* Applies the events of all frees that have returned. It takes the lock only if there are new
 * events. */
mt_inline void mt_cache_sync(mt_cache *cache)
{
    if (!mt_cache_is_up_to_date(cache))
        mt_cache_catch_up(cache);
}

/* Sets the driver whose calls into the kernel are counted. A NULL `activity` turns counting off. */
void mt_cache_count(mt_cache *cache, unsigned driver, mt_activity *activity);
/* Used in place of a count of calls that is changing or unknown. */
#define MT_NOT_STILL UINT64_MAX

/* These return false when memory runs out, with nothing changed. */
bool mt_cache_record(mt_cache *cache, uint64_t first, uint64_t last, uint64_t value, uint64_t id);
bool mt_cache_forget(mt_cache *cache, uint64_t first, uint64_t last);

/* Applies an event from a source written in Python. The event concerns host pages if its channel is
 * one of MT_HOST_CHANNELS. */
void mt_cache_report(mt_cache *cache, const mt_event *event);
/* Drops the cached answers of each driver whose bit is set in `drivers`. If `pages` is true, the
 * guards that depend on a host source end too. */
void mt_cache_drop(mt_cache *cache, unsigned drivers, bool pages);
/* Erases an entry whose stamp has changed. */
void mt_cache_erase_stale(mt_cache *cache, const mt_entry *entry);
void mt_cache_listen(mt_cache *cache, unsigned channels);
void mt_cache_close(mt_cache *cache);

/* A driver's answer about `address`, on its way into the table. */
typedef struct {
    uint64_t address, first, last, value, id;
    uint64_t since; /* mt_cache_changes from before the driver was asked */
    bool keep;
} mt_fill;

mt_inline uint64_t mt_cache_changes(mt_cache *cache)
{
    mt_cache_sync(cache);
    return mt_load(cache->changes);
}

/* Narrows the answer so that it overlaps no entry that takes precedence. Then, if `keep` is set and
 * no change logged after `fill->since` overlaps the answer, inserts the answer into the table.
 * Returns true if it was inserted, or if another thread has just cached an answer there. */
bool mt_cache_fill(mt_cache *cache, mt_fill *fill);
void mt_cache_narrow(mt_cache *cache, mt_fill *fill); /* narrows the fill to a gap in the table */

/* Lock held. Reads the change at *cursor, and advances the cursor. If that change has been
 * overwritten, it gives a free of all memory instead. */
bool mt_cache_next_change(mt_cache *cache, uint64_t *cursor, mt_change *out);
void mt_cache_follow(mt_cache *cache); /* Lock held. Lengthens the log. */

#endif
