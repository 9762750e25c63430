#include "table.h"

#include <sys/mman.h>

/* These fields are stored after a chunk's records, so that an entry which has no id and is not
 * evictable never touches their memory. */
typedef struct {
    _Atomic uint64_t id;
    uint32_t older, newer;
} extra;

#define ITEM_SIZE (sizeof(mt_record) + sizeof(extra))
#define FRONT_MIN_BITS 12
#define FRONT_BYTES(bits) (MT_FRONTS * sizeof(uint32_t) << (bits))
#define SLOTS_AN_ENTRY 5
#define SAMPLES 64

static extra *extra_at(mt_table *table, uint32_t index)
{
    mt_record *chunk = mt_slab_chunk(&table->records, index);
    return (extra *)(chunk + MT_CHUNK_ITEMS) + index % MT_CHUNK_ITEMS;
}

void mt_table_init(mt_table *table)
{
    static mt_record no_record; /* stands in for record 0 until the slab has its first chunk */
    table->records.chunks[0] = &no_record;
    for (int i = 0; i < MT_FRONTS; i++)
        table->fronts[i] = (mt_front){.shift = 63, .slots = table->first_slots};
    pthread_mutex_init(&table->lock, NULL);
}

void mt_table_destroy(mt_table *table)
{
    pthread_mutex_destroy(&table->lock);
    mt_slab_destroy(&table->records, ITEM_SIZE);
    mt_tree_destroy(&table->tree);
    for (unsigned bits = 0; bits <= MT_FRONT_MAX_BITS; bits++)
        if (table->front_pages[bits])
            munmap((void *)table->front_pages[bits], FRONT_BYTES(bits));
}

void mt_table_lock(mt_table *table)
{
    pthread_mutex_lock(&table->lock);
    mt_store(table->writes, mt_load(table->writes) + 1);
}

void mt_table_unlock(mt_table *table)
{
    mt_store(table->writes, mt_load(table->writes) + 1);
    pthread_mutex_unlock(&table->lock);
}

/* Reading */

static bool entry_at(mt_table *table, uint32_t index, mt_entry *out)
{
    return index && mt_table_read(table, index, mt_load(mt_table_record(table, index)->first), out);
}

/* The other slot of an aligned pair. An entry goes in that slot if the entry's home slot is
 * taken. */
mt_inline _Atomic uint32_t *neighbour(_Atomic uint32_t *slot)
{
    return (_Atomic uint32_t *)((uintptr_t)slot ^ sizeof *slot);
}

mt_inline bool try_slot(mt_table *table, _Atomic uint32_t *slot, uint64_t address, mt_entry *out)
{
    uint32_t index = mt_load(*slot);
    return index && mt_table_read(table, index, address, out);
}

static void remember(mt_table *table, _Atomic uint32_t *home, uint32_t index)
{
    uint32_t tenant = mt_load(*home);
    bool taken = mt_load(mt_table_record(table, tenant)->version);
    if (taken && mt_load(mt_table_record(table, mt_load(*neighbour(home)))->version)) {
        /* Both slots are taken. Move the home slot's record to the neighbour, whose record drops
         * out of this front table. */
        mt_store(*neighbour(home), tenant);
        taken = false;
    }
    mt_store(*(taken ? neighbour(home) : home), index);
}

mt_inline bool search_tree(mt_table *table, uint64_t address, mt_entry *out)
{
    uint32_t index = mt_tree_floor(&table->tree, address);
    return index && mt_slab_chunk(&table->records, index) &&
           mt_table_read(table, index, address, out);
}

bool mt_table_search(mt_table *table, uint64_t address, mt_entry *out)
{
    _Atomic uint32_t *homes[MT_FRONTS];
    for (int level = 0; level < MT_FRONTS; level++) {
        homes[level] = mt_front_slot(&table->fronts[level], address);
        if ((level != MT_FINE && try_slot(table, homes[level], address, out)) ||
            try_slot(table, neighbour(homes[level]), address, out)) {
            /* Most queries are for the start of a buffer, so a large entry's first granule also
             * gets a slot in the fine table. */
            if (level != MT_FINE &&
                !((address ^ out->first) & mt_load(table->fronts[MT_FINE].granule_mask)))
                remember(table, homes[MT_FINE], out->index);
            return true;
        }
    }
    uint64_t writes = mt_load(table->writes);
    bool found = search_tree(table, address, out);
    if (!found && mt_unlikely(writes % 2 || writes != mt_load(table->writes))) {
        pthread_mutex_lock(&table->lock);
        found = search_tree(table, address, out);
        pthread_mutex_unlock(&table->lock);
    }
    if (found)
        remember(table, homes[mt_table_level(table, out)], out->index);
    return found;
}

uint64_t mt_table_id(mt_table *table, const mt_entry *entry)
{
    return entry->value & MT_HAS_ID ? mt_load(extra_at(table, entry->index)->id) : entry->version;
}

bool mt_table_next(mt_table *table, uint64_t address, mt_entry *out)
{
    return entry_at(table, mt_tree_seek(&table->tree, address), out) &&
           (out->last >= address || entry_at(table, mt_tree_above(&table->tree, address), out));
}

bool mt_table_previous(mt_table *table, uint64_t address, mt_entry *out)
{
    return entry_at(table, mt_tree_seek(&table->tree, address), out) && out->first <= address;
}

bool mt_table_oldest(mt_table *table, mt_entry *out) { return entry_at(table, table->oldest, out); }

/* Tuning the front tables. Callers must hold the lock. */

/* Samples the distance from one entry's start to the next. Returns the largest n such that at least
 * 15 in 16 of those distances are 2**n or more. */
static unsigned typical_spacing(mt_table *table)
{
    unsigned counts[64] = {0}, samples = 0, bits = 0;
    for (uint32_t index = 1; index <= table->records.used;
         index += table->records.used / SAMPLES + 1) {
        mt_entry entry, next;
        if (entry_at(table, index, &entry) &&
            entry_at(table, mt_tree_above(&table->tree, entry.first), &next)) {
            counts[63 - __builtin_clzll(next.first - entry.first)]++;
            samples++;
        }
    }
    for (unsigned closer = counts[0]; bits < 30 && closer <= samples / 16;)
        closer += counts[++bits];
    return bits;
}

static void set_front(mt_front *front, _Atomic uint32_t *slots, unsigned bits, unsigned granule)
{
    mt_store(front->slots, slots);
    mt_store(front->shift, 64 - bits);
    mt_store(front->granule_mask, UINT64_MAX << granule);
    /* The golden ratio, which spreads consecutive granules evenly. */
    mt_store(front->multiplier, 0x9e3779b97f4a7c15ull >> granule);
}

static unsigned front_bits(unsigned at_least, uint64_t entries)
{
    unsigned bits = at_least > FRONT_MIN_BITS ? at_least : FRONT_MIN_BITS;
    while (bits < MT_FRONT_MAX_BITS && 1ull << bits < SLOTS_AN_ENTRY * entries)
        bits++;
    return bits;
}

static bool map_fronts(mt_table *table, unsigned bits)
{
    _Atomic uint32_t **pages = &table->front_pages[bits];
    /* Ask for huge pages for a large front table. Its slots are read at random, and a TLB miss
     * would cost as much as the hit itself. */
    if (!*pages && (*pages = mt_pages(FRONT_BYTES(bits))) && bits > 20)
        madvise((void *)*pages, sizeof **pages << bits, MADV_HUGEPAGE);
    return *pages;
}

static void tune_fronts(mt_table *table)
{
    unsigned old = 64 - mt_load(table->fronts[MT_FINE].shift), granule = typical_spacing(table);
    unsigned bits = front_bits(old, table->count);
    uint64_t full = (1ull << bits) / SLOTS_AN_ENTRY + 1;
    table->tune_at_count =
        2 * table->count < full || table->count >= full ? 2 * table->count : full;
    table->tune_at_version = table->versions + table->count + 4096;
    if (bits == old && mt_load(table->fronts[MT_FINE].granule_mask) == UINT64_MAX << granule)
        return;
    _Atomic uint32_t **pages = table->front_pages;
    if (!map_fronts(table, bits))
        return;
    unsigned granules[MT_FRONTS] = {granule, granule + 5, granule + 9 > 19 ? granule + 9 : 19};
    for (int level = 0; level < MT_FRONTS; level++)
        set_front(&table->fronts[level], pages[bits] + ((size_t)level << bits), bits,
                  granules[level]);
    /* A reader may still be using the old slots, so they stay mapped. They are only hints, so it is
     * safe to zero them. */
    if (pages[old] && !table->prepared)
        madvise((void *)pages[old], FRONT_BYTES(old), MADV_DONTNEED);
}

/* Writing */

bool mt_table_reserve(mt_table *table)
{
    /* Three records: a removal reinserts up to two ends of cut entries, and an insertion
     * follows. */
    return mt_slab_reserve(&table->records, ITEM_SIZE, 3) && mt_tree_reserve(&table->tree, 3);
}

void mt_table_prepare(mt_table *table, uint64_t entries)
{
    for (unsigned bits = FRONT_MIN_BITS; bits <= front_bits(0, entries); bits++)
        if (!map_fronts(table, bits))
            return;
    while (table->records.capacity <= entries + 3)
        if (!mt_slab_grow(&table->records, ITEM_SIZE))
            return;
    while (table->tree.nodes.capacity <= entries / 4) /* underfull nodes are merged */
        if (!mt_slab_grow(&table->tree.nodes, sizeof(mt_node)))
            return;
    table->prepared = entries;
}

void mt_table_insert(mt_table *table, uint64_t first, uint64_t last, uint64_t value, uint64_t id)
{
    uint32_t index = table->free ? table->free : mt_slab_take(&table->records);
    mt_record *record = mt_table_record(table, index);
    table->free = (uint32_t)mt_load(record->value); /* a free record links to the next */
    value = id ? value | MT_HAS_ID : value & ~MT_HAS_ID;
    if (id)
        mt_store(extra_at(table, index)->id, id);
    if (value & MT_EVICTABLE) {
        extra_at(table, index)->older = table->newest;
        extra_at(table, index)->newer = 0;
        *(table->newest ? &extra_at(table, table->newest)->newer : &table->oldest) = index;
        table->newest = index;
    }
    mt_store(record->first, first);
    mt_store(record->last, last);
    mt_store(record->value, value);
    mt_store(record->version, ++table->versions);
    mt_tree_insert(&table->tree, first, index);
    table->count++;
    if (mt_unlikely(table->count >= table->tune_at_count ||
                    table->versions >= table->tune_at_version))
        tune_fronts(table);
}

void mt_table_erase(mt_table *table, const mt_entry *entry)
{
    mt_record *record = mt_table_record(table, entry->index);
    mt_store(record->version, 0);
    mt_store(record->value, table->free);
    table->free = entry->index;
    if (entry->value & MT_EVICTABLE) {
        extra *links = extra_at(table, entry->index);
        *(links->older ? &extra_at(table, links->older)->newer : &table->oldest) = links->newer;
        *(links->newer ? &extra_at(table, links->newer)->older : &table->newest) = links->older;
    }
    mt_tree_erase(&table->tree, entry->first);
    table->count--;
}

void mt_table_cut(mt_table *table, const mt_entry *entry, uint64_t first, uint64_t last)
{
    uint64_t id = mt_table_id(table, entry);
    mt_table_erase(table, entry);
    if (entry->first < first)
        mt_table_insert(table, entry->first, first - 1, entry->value, id);
    if (last < entry->last)
        mt_table_insert(table, last + 1, entry->last, entry->value, id);
}

void mt_table_remove(mt_table *table, uint64_t first, uint64_t last)
{
    mt_entry entry;
    MT_EACH(entry, table, first, last)
        mt_table_cut(table, &entry, first, last);
}

void mt_table_clear(mt_table *table) { mt_table_remove(table, 0, UINT64_MAX); }
