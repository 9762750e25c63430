/* Acquires many leases at once: first all the hits, then the misses in the order of addresses. */
#ifndef RG_BATCH_H
#define RG_BATCH_H

#include "call.h"

typedef struct {
    const memtype_range *rows; /* a row may be empty, but must not wrap */
    size_t count;
    unsigned needs;
    const uint8_t *needs_by_row; /* or NULL, if all rows have `needs` */
    bool publish;                /* each row becomes a publication */
} rg_batch;

/* Consecutive rows that are on one region, or are all empty. */
typedef struct {
    size_t end;        /* the number of the first row after them */
    rg_region *region; /* holds one reference for each row; NULL for empty rows */
} rg_group;

/* Gives every row a lease or, after a failure, none. Returns the groups, which the caller frees,
 * and their number. After a failure it returns NULL, and sets call->row. */
rg_group *rg_acquire_many(rg_registry *registry, const rg_batch *batch, size_t *group_count,
                          rg_call *call);

/* For loops over many rows: the processor works on both words with one instruction. */
typedef uint64_t rg_two_words __attribute__((vector_size(16)));

#endif
