/* A table of disjoint intervals, each with a 64-bit value and id. Bounds are inclusive, so that an
 * interval can end at the top of the address space.
 *
 * Writers hold the lock. Readers need none. An interval lives in a record that never moves and is
 * never unmapped. The record's version is unique in the table, and is 0 once the interval is gone.
 * A reader that sees the same non-zero version before and after the fields has a true entry,
 * however it found the record. The tree and the hashed front tables are only ways to find a
 * candidate. */
#ifndef MT_TABLE_H
#define MT_TABLE_H

#include <pthread.h>

#include "tree.h"

/* The bits of a value that the table uses. The table's owner may use the other bits. */
#define MT_EVICTABLE (1ull << 15) /* kept in a queue, oldest first */
#define MT_HAS_ID (1ull << 14)

typedef struct {
    _Atomic uint64_t first, last, value, version;
} mt_record;

/* A consistent copy of a record. */
typedef struct {
    uint64_t first, last, value, version;
    uint32_t index;
} mt_entry;

/* A front table is a hash table that maps an address's "granule" (the aligned block that it lies
 * in) to a record. In the fine table, the granule's size follows the spacing of the intervals, so
 * that few intervals share a granule. Each coarser table holds the intervals that would span many
 * granules of the previous table. */
enum { MT_FINE, MT_FRONTS = 3 };
#define MT_MANY_GRANULES 16
#define MT_FRONT_MAX_BITS 28

/* While a front table is resized, a reader may see any mix of old and new fields. It still stays in
 * bounds: `slots` is only ever replaced by an array at least as large, and the new array is stored
 * before the `shift` that lets a reader index its extra slots. */
typedef struct {
    _Atomic uint64_t granule_mask, multiplier;
    _Atomic unsigned shift; /* 64 - log2(slots) */
    _Atomic(_Atomic uint32_t *) slots;
} mt_front;

typedef struct mt_table {
    mt_front fronts[MT_FRONTS];
    mt_slab records;
    mt_tree tree;

    _Alignas(64) pthread_mutex_t lock;
    _Atomic uint64_t writes; /* odd while the lock is held */
    uint64_t versions, count;
    uint64_t prepared; /* see mt_table_prepare */
    uint32_t free, oldest, newest;
    uint64_t tune_at_count, tune_at_version;
    /* All fronts share these slots until the table has an entry. */
    _Alignas(8) _Atomic uint32_t first_slots[2];
    _Atomic uint32_t *front_pages[MT_FRONT_MAX_BITS + 1];
} mt_table;

/* The table must start out zeroed. It is large and mostly untouched, so put it in static storage or
 * in memory from mt_pages. */
void mt_table_init(mt_table *zeroed);
void mt_table_destroy(mt_table *table);

mt_inline mt_record *mt_table_record(mt_table *table, uint32_t index)
{
    return (mt_record *)mt_slab_chunk(&table->records, index) + index % MT_CHUNK_ITEMS;
}

/* Copies a record, if it is live and holds `address`. */
mt_inline bool mt_table_read(mt_table *table, uint32_t index, uint64_t address, mt_entry *out)
{
    mt_record *record = mt_table_record(table, index);
    out->index = index;
    out->version = mt_load(record->version);
    out->first = mt_load(record->first);
    out->last = mt_load(record->last);
    out->value = mt_load(record->value);
    if (mt_unlikely(out->version != mt_load(record->version) || !out->version))
        return false;
    return mt_likely(address - out->first <= out->last - out->first);
}

mt_inline bool mt_table_holds(mt_table *table, const mt_entry *entry)
{
    return mt_load(mt_table_record(table, entry->index)->version) == entry->version;
}

mt_inline uint64_t mt_front_hash(mt_front *front, uint64_t address)
{
    return (address & mt_load(front->granule_mask)) * mt_load(front->multiplier);
}

/* The slot that an address hashes to, its "home slot". A slot holds 0 or a record's index. That is
 * only a hint: the record may since have been freed or reused. */
mt_inline _Atomic uint32_t *mt_front_slot(mt_front *front, uint64_t address)
{
    uint64_t hash = mt_front_hash(front, address);
    hash >>= mt_load(front->shift);
    return mt_load(front->slots) + hash;
}

/* The front that an entry of this size belongs in. */
mt_inline unsigned mt_table_level(mt_table *table, const mt_entry *entry)
{
    unsigned level = MT_FINE;
    uint64_t part = (entry->last - entry->first) / MT_MANY_GRANULES;
    while (level + 1 < MT_FRONTS && part & mt_load(table->fronts[level].granule_mask))
        level++;
    return level;
}

/* The entry that holds `address`, if it is in the likeliest place. */
mt_inline bool mt_table_probe(mt_table *table, uint64_t address, mt_entry *out)
{
    return mt_table_read(table, mt_load(*mt_front_slot(&table->fronts[MT_FINE], address)), address,
                         out);
}

/* The rest of the search, for when mt_table_probe fails: it tries the other front slots, and then
 * the tree. It takes the lock only if it finds nothing while a writer is at work. */
bool mt_table_search(mt_table *table, uint64_t address, mt_entry *out);

/* Finds the entry that holds `address`. The caller must not hold the lock. */
mt_inline bool mt_table_find(mt_table *table, uint64_t address, mt_entry *out)
{
    return mt_likely(mt_table_probe(table, address, out)) || mt_table_search(table, address, out);
}

/* Returns the id given when the entry was inserted. If no id was given, returns a number unique to
 * that insertion. The pieces left by a cut keep the same number. Without the lock, the result is
 * valid only if mt_table_holds is true afterwards. */
uint64_t mt_table_id(mt_table *table, const mt_entry *entry);

void mt_table_lock(mt_table *table);
void mt_table_unlock(mt_table *table);

/* The caller must hold the lock for all the functions below. */

/* mt_table_next finds the first entry that ends at or after `address`. mt_table_previous finds the
 * last entry that starts at or before `address`. */
bool mt_table_next(mt_table *table, uint64_t address, mt_entry *out);
bool mt_table_previous(mt_table *table, uint64_t address, mt_entry *out);
bool mt_table_oldest(mt_table *table, mt_entry *out);

/* Makes room for one mt_table_remove or mt_table_cut and one mt_table_insert after it. */
bool mt_table_reserve(mt_table *table);

/* Maps all the memory that this many entries need, and sets `prepared` if that succeeds. Changes
 * then make no system call until the table outgrows that memory. */
void mt_table_prepare(mt_table *table, uint64_t entries);

/* The range must not overlap any entry. An `id` of 0 means none. */
void mt_table_insert(mt_table *table, uint64_t first, uint64_t last, uint64_t value, uint64_t id);
void mt_table_erase(mt_table *table, const mt_entry *entry); /* needs no reserve */

/* mt_table_cut takes [first, last] out of one entry, and mt_table_remove takes it out of every
 * entry. What is left of an entry keeps its value and id. */
void mt_table_cut(mt_table *table, const mt_entry *entry, uint64_t first, uint64_t last);
void mt_table_remove(mt_table *table, uint64_t first, uint64_t last);
void mt_table_clear(mt_table *table);

/* Visits the entries that overlap [from, to]. The body may erase or cut the current one. */
#define MT_EACH(entry, table, from, to)                                                     \
    for (bool more_ = mt_table_next(table, from, &(entry)); more_ && (entry).first <= (to); \
         more_ = (entry).last < (to) && mt_table_next(table, (entry).last + 1, &(entry)))

#endif
