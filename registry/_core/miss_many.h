/* Registers many rows of a batch with one call to the registrar, if the registrar supports such
 * calls.
 *
 * Each row still gets a region and a guard of its own, by the steps of an ordinary miss. Only the
 * plain case is handled here: rows of one kind of memory and one access, whose regions do not
 * overlap. Every other row is left without a region, as are all rows if the registrar refuses. The
 * caller then acquires the remaining rows one by one, with the usual evictions and errors. */
#ifndef RG_MISS_MANY_H
#define RG_MISS_MANY_H

#include "call.h"

#define RG_MOST_IN_A_CALL 65536

/* The requests must be sorted by address. Sets regions[i] for each request that gets registered,
 * and returns the number of those regions. The caller must release the regions even if the call has
 * failed. */
size_t rg_miss_many(rg_registry *registry, rg_request *requests, size_t count, rg_region **regions,
                    rg_call *call);

#endif
