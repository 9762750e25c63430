/* Misses on a driver's memory that need no Python.
 *
 * Only Python knows what a driver's attributes mean. But most allocations get their answer from
 * those attributes alone, so C remembers Python's answer for each signature (allocation.h), and
 * gives that answer for later allocations with the same signature. */
#ifndef MT_DRIVER_MISS_H
#define MT_DRIVER_MISS_H

#include "checks.h"

/* Remembers Python's answer for an allocation's signature. The answer must depend on the signature
 * alone. The call does nothing if the driver now gives another stamp or other bounds at that
 * address. */
void mt_learn_signature(mt_cache *cache, const mt_fill *fill);

/* Completes a fill whose address is set. Returns false if only Python can describe the
 * allocation. */
bool mt_describe_allocation(mt_cache *cache, unsigned driver, mt_fill *fill);

#endif
