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
    /* The time since the oldest lease was acquired is split into eight equal periods. Each has a
     * bit, which is set if one of these leases was acquired in that period. */
    uint8_t periods;
} rg_held;

/* The leases that are held at one moment. */
typedef struct {
    rg_held all; /* publications included */
    /* By the caller that registered the region; without publications. */
    rg_held callers[RG_CALLERS];
} rg_holders;

/* The caller and cause of the miss that made a region, and when the region was last used. */
typedef struct {
    /* The last known use, by the registry's logical clock (see rg_next_tick) and in real time. */
    uint64_t used, seen;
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
    /* By size class, how many regions were lost to a free, or were dropped. A later miss of the
     * same size class is blamed on one such loss, and takes 1 off the count. Addresses are not
     * compared, because a new buffer need not have the address of the freed buffer that it
     * replaces. */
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
    /* Held leases are counted at close, and when a lease is garbage-collected. This is the count
     * that had the most bytes. */
    rg_holders abandoned;
} rg_causes;

typedef struct {
    rg_counts counts;
    mt_reasons reasons; /* for not caching */
    rg_reuse reuse;
    rg_causes causes;
} rg_stats;

#endif
