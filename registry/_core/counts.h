/* The data behind a registry's statistics, all initially zero. The functions in stats.h update
 * it. */
#ifndef RG_COUNTS_H
#define RG_COUNTS_H

#include "ranges/reasons.h"
#include "reuse.h"

/* A "caller" is a Python call stack. _stats.py numbers callers from 1, and caller 0 collects all
 * stacks that have no number. */
#define RG_CALLERS 512
#define RG_PERIODS 8
#define RG_DATES 128
#define RG_TALLIES 128

/* Every miss has one cause. _stats.py has their names, in this order. */
typedef enum {
    RG_FIRST_USE,
    RG_WAS_FREED,
    RG_WAS_DROPPED, /* by a flush, or with the end of a keep or a publication */
    RG_WAS_EVICTED,
    RG_MERGED,
    RG_UNCACHED,
    RG_REMOTE_ONCE,
    RG_OTHER_RIGHTS, /* a publication covers the range, but with different access */
    RG_FAILED,
    RG_CAUSES
} rg_cause;

typedef struct {
    uint64_t count, nanoseconds, bytes;
} rg_cost;

typedef struct {
    uint64_t leases, bytes, oldest; /* an age in nanoseconds */
    uint8_t periods; /* one bit for each eighth of `oldest`, set if a lease dates from then */
} rg_held;

/* The leases that are held at one moment. */
typedef struct {
    rg_held all; /* publications included */
    /* By the caller that registered the region; without publications. */
    rg_held callers[RG_CALLERS];
} rg_holders;

/* What a region remembers of the miss that made it. */
typedef struct {
    uint64_t used, seen; /* at the real time `seen`, the region's logical time was `used` */
    uint16_t caller;
    uint8_t cause;
} rg_origin;

typedef struct {
    uint64_t registrations, deregistrations, merges, invalidations, evictions, uncached;
    uint64_t regions, bytes; /* that are registered now */
    uint64_t peak_bytes, registrar_nanoseconds;
    uint64_t waits, wait_nanoseconds, default_wait_nanoseconds; /* for GPU streams */
    uint64_t sizes[65];                                         /* by mt_size_class */
    unsigned tallies; /* hits and misses are counted by type and back end, in this many rows */
    struct {
        int type;
        const char *backend;
        uint64_t misses;
    } rows[RG_TALLIES];
} rg_counts;

typedef struct {
    /* Counts of the regions that ended and have not been replaced, by size class. A new buffer need
     * not have the address of the freed buffer that it replaces, so only sizes are compared. */
    uint64_t freed[65], dropped[65];
    unsigned last_caller, date_count;
    /* Pairs of the registry's logical clock and the real time, sampled at misses over the
     * registry's whole life. A hit records only the logical clock. The first sample taken after a
     * hit gives a lower bound on that hit's age. */
    struct {
        uint64_t tick, time;
    } dates[RG_DATES];
    uint64_t next_date, next_leak_count;
    rg_cost costs[RG_CALLERS][RG_CAUSES];
    rg_holders now;
    /* The peak of held leases, sampled at close and when a lease is garbage-collected. */
    rg_holders abandoned;
} rg_causes;

typedef struct {
    rg_counts counts;
    mt_reasons reasons; /* for not caching */
    rg_reuse reuse;
    rg_causes causes;
} rg_stats;

#endif
