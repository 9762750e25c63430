/* Works out which limits would have turned misses into hits, by remembering the most recently
 * evicted ranges. When an evicted range is registered again, this module records the limits that
 * would have prevented its eviction. Such limits have room for everything that is registered now,
 * and also for the ranges that were evicted after this one.
 *
 * The caller must hold the registry's lock. A zeroed rg_reuse needs no other initialization. */
#ifndef RG_REUSE_H
#define RG_REUSE_H

#include <stdbool.h>
#include <stdint.h>

#define RG_EVICTED 65536u
#define RG_REUSE_ROWS 2048u

typedef struct {
    uint64_t regions, bytes, count;
} rg_reuse_row;

typedef struct {
    uint64_t evictions, live, live_bytes;
    unsigned row_count;
    rg_reuse_row rows[2 * RG_REUSE_ROWS]; /* a hash table */
    /* A ring of evicted ranges, numbered from 1. nbytes is 0 once a range has been registered
     * again. */
    struct {
        uint64_t address, nbytes;
        uint32_t same_hash;
    } ring[RG_EVICTED + 1];
    uint32_t by_hash[RG_EVICTED];
    /* A Fenwick tree that counts the "live" ranges up to each position in the ring. A range is live
     * until it is registered again. */
    uint32_t sums[RG_EVICTED + 1];
} rg_reuse;

void rg_reuse_evicted(rg_reuse *reuse, uint64_t address, uint64_t nbytes);
/* `regions` and `bytes` are what is registered now, this range included. Returns true if this range
 * had been evicted. */
bool rg_reuse_registered(rg_reuse *reuse, uint64_t address, uint64_t nbytes, uint64_t regions,
                         uint64_t bytes);

#endif
