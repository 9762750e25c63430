/* The two ways in which a hit finds a region without the lock: the shortcuts, and, if those fail,
 * an index for each combination of remote access bits. Both hold only hints, which may be out of
 * date. A region enters its index only when a hit has had to search for it, so a region that is
 * used once costs the index nothing. */
#ifndef RG_INDEX_H
#define RG_INDEX_H

#include "registry.h"

mt_inline struct rg_index *rg_index_for(rg_registry *registry, unsigned access)
{
    return &registry->indexes[rg_key_bits(registry, access) / MEMTYPE_REMOTE_READ];
}

/* Returns the shortcut for an address: a slot that holds NULL, or the last region that served
 * default access near that address. A shortcut saves reading the index's record, which would cost
 * one more CPU cache miss. */
mt_inline _Atomic(rg_region *) *rg_shortcut(rg_registry *registry, uint64_t address)
{
    uint64_t hash =
        (address & mt_load(registry->shortcut_mask)) * mt_load(registry->shortcut_multiplier);
    return &registry->shortcuts[hash >> (64 - RG_SHORTCUT_BITS)];
}

/* Call this when a region has served a request. */
mt_inline void rg_note_shortcut(rg_region *region, uint64_t address, unsigned needs)
{
    _Atomic(rg_region *) *slot = rg_shortcut(region->registry, address);
    if (needs == RG_MOST && !(region->traits & MT_NEEDS_TEST) && mt_load(*slot) != region)
        mt_store(*slot, region);
}

/* An entry's value is a pointer to its rg_region, shifted left because the table uses the low bits.
 * The shift loses nothing, since the kernel maps nothing above 2**48 unless it is asked to. */
#define RG_INDEX_SHIFT 16

/* The region that the index has for this address, or NULL. */
mt_inline rg_region *rg_look_up(rg_registry *registry, uint64_t address, unsigned needs)
{
    mt_entry entry;
    bool found = mt_table_find(&rg_index_for(registry, needs)->table, address, &entry);
    return found ? (rg_region *)(entry.value >> RG_INDEX_SHIFT) : NULL;
}

/* The functions below need the lock held. */

/* Call this when a region starts serving hits. It maps the index's memory in advance, so that no
 * hit makes a system call. */
void rg_index_expect(rg_region *region);
void rg_index_add(rg_region *region, uint64_t address); /* after a hit at this address */
void rg_index_remove(rg_region *region);                /* when it stops serving */

#endif
