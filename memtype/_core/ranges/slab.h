/* Type-stable storage. Items are identified by index, never move, and stay readable until the slab
 * is destroyed. */
#ifndef MT_SLAB_H
#define MT_SLAB_H

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define mt_likely(x) __builtin_expect(!!(x), 1)
#define mt_unlikely(x) __builtin_expect(!!(x), 0)
#define mt_inline static inline __attribute__((always_inline))

/* Any field that is read without a lock must be stored with mt_store and loaded with mt_load. A
 * writer clears a record's version before it reuses the record. With release and acquire, a reader
 * that sees the new data therefore also sees that the version has changed, and needs no fence. */
#define mt_load(field) atomic_load_explicit(&(field), memory_order_acquire)
#define mt_store(field, value) atomic_store_explicit(&(field), (value), memory_order_release)

#define MT_CHUNK_BITS 12
#define MT_CHUNK_ITEMS (1u << MT_CHUNK_BITS)
#define MT_MAX_CHUNKS (1u << 14)

/* Zeroed memory is an empty slab. Index 0 is never handed out, and reads as zeros. */
typedef struct {
    uint32_t used, capacity;
    _Atomic(void *) chunks[MT_MAX_CHUNKS];
} mt_slab;

/* Zeroed pages straight from the kernel, or NULL. They cost nothing until they are touched. */
void *mt_pages(size_t nbytes);

bool mt_slab_grow(mt_slab *slab, size_t item_size);
void mt_slab_destroy(mt_slab *slab, size_t item_size);

/* Makes sure that the next `count` calls of mt_slab_take succeed. `count` must be far less than
 * MT_CHUNK_ITEMS. */
mt_inline bool mt_slab_reserve(mt_slab *slab, size_t item_size, uint32_t count)
{
    return slab->used + count < slab->capacity || mt_slab_grow(slab, item_size);
}

mt_inline uint32_t mt_slab_take(mt_slab *slab) { return ++slab->used; }

mt_inline void *mt_slab_chunk(mt_slab *slab, uint32_t index)
{
    return mt_load(slab->chunks[index >> MT_CHUNK_BITS]);
}

#endif
