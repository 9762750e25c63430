/* The misses that need no Python: host memory, the allocations that driver_miss.h can describe, and
 * queries over several entries of one kind. */
#ifndef MT_HOST_MISS_H
#define MT_HOST_MISS_H

#include "checks.h"

/* Completes `fill`, an answer that is being prepared (cache.h), from the mapping at fill->address.
 * [fill->address, last] is the range that the caller asked about. Returns 0, ENOENT if the mapping
 * is not host memory, or another errno value. */
int mt_describe_host(mt_cache *cache, mt_fill *fill, uint64_t last);

/* Finds a valid entry that holds `address`. If the table has no entry there, this makes one, and
 * sets out->version to 0 to show that it was a miss. Returns false if only Python can answer. */
bool mt_cache_entry_at(mt_cache *cache, uint64_t address, uint64_t last, mt_address_from from,
                       mt_entry *out, uint64_t *id);

/* Answers a detect and counts it in the statistics. Call it after mt_cache_hit has failed, and pass
 * the same `out`, which says whether mt_cache_hit found any entry at `first`. The answer in *out
 * may span several entries, so it is not itself an entry of the table. Returns false, and counts
 * nothing, if only Python can answer. */
bool mt_cache_miss(mt_cache *cache, uint64_t first, uint64_t last, mt_address_from from,
                   mt_entry *out);

/* Whether a part of a range is mapped for reading only. */
bool mt_cache_readonly(mt_cache *cache, uint64_t first, uint64_t last);

#endif
