#include "index.h"

/* Entries begin and end only at the bounds of regions, and each region has two bounds. So an index
 * needs no more entries than this, unless some are outdated. */
#define ENTRIES_FOR(regions) (2 * (regions) + 256)
/* A wide region may span any number of other regions' entries, so rg_index_remove visits only this
 * many entries. Any entries left behind for the removed region are harmless, and are replaced in
 * time. */
#define MOST_VISITED 16

/* Sets the size of the aligned block of addresses that share one shortcut. The local index's table
 * has its own block size, which follows the spacing of its entries. Once most regions are in that
 * index, the shortcuts use the same size. Until then, each page has its own shortcut. */
static void tune_shortcuts(rg_registry *registry)
{
    struct rg_index *local = &registry->indexes[0];
    mt_front *front = &local->table.fronts[MT_FINE];
    bool knows = 2 * local->table.count > local->regions && mt_load(front->granule_mask);
    uint64_t mask = knows ? mt_load(front->granule_mask) : -4096ull;
    if (mask != mt_load(registry->shortcut_mask)) {
        mt_store(registry->shortcut_mask, mask);
        mt_store(registry->shortcut_multiplier, 0x9e3779b97f4a7c15ull >> __builtin_ctzll(mask));
    }
}

void rg_index_expect(rg_region *region)
{
    struct rg_index *index = rg_index_for(region->registry, region->grants);
    index->regions++;
    tune_shortcuts(region->registry);
    if (index->table.prepared >= ENTRIES_FOR(index->regions))
        return;
    mt_table_lock(&index->table);
    mt_table_prepare(&index->table, 2 * ENTRIES_FOR(index->regions));
    mt_table_unlock(&index->table);
}

/* The range to index for a hit at `address`: the entry that holds the address, or the gap between
 * entries that does, clipped to the region's bounds. Entries thus begin and end only at the bounds
 * of regions. If they followed the bounds of requests, hits could split the index into ever smaller
 * pieces. */
static rg_span piece_at(mt_table *table, const rg_region *region, uint64_t address)
{
    mt_entry above, below;
    bool has_above = mt_table_next(table, address, &above);
    rg_span piece = {0, has_above ? above.first - 1 : UINT64_MAX};
    if (has_above && above.first <= address)
        piece = (rg_span){above.first, above.last};
    else if (mt_table_previous(table, address, &below))
        piece.first = below.last + 1;
    return (rg_span){piece.first > region->first ? piece.first : region->first,
                     piece.last < region->last ? piece.last : region->last};
}

void rg_index_add(rg_region *region, uint64_t address)
{
    rg_registry *registry = region->registry;
    mt_table *table = &rg_index_for(registry, region->grants)->table;
    mt_table_lock(table);
    if (table->count + 2 > table->prepared) /* the table is full of outdated entries */
        mt_table_clear(table);
    if (mt_table_reserve(table)) { /* on failure, hits still find the region under the lock */
        rg_span piece = piece_at(table, region, address);
        mt_table_remove(table, piece.first, piece.last);
        mt_table_insert(table, piece.first, piece.last, (uintptr_t)region << RG_INDEX_SHIFT, 0);
        region->indexed = true;
    }
    tune_shortcuts(registry);
    mt_table_unlock(table);
}

void rg_index_remove(rg_region *region)
{
    struct rg_index *index = rg_index_for(region->registry, region->grants);
    index->regions--;
    if (!region->indexed)
        return;
    region->indexed = false;
    mt_entry entry;
    unsigned visited = 0;
    mt_table_lock(&index->table);
    MT_EACH(entry, &index->table, region->first, region->last) {
        if (entry.value >> RG_INDEX_SHIFT == (uintptr_t)region)
            mt_table_erase(&index->table, &entry);
        if (++visited == MOST_VISITED)
            break;
    }
    mt_table_unlock(&index->table);
}
