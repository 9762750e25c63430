#include "driver_miss.h"

#include "checks.h"

#define MOST_PROBES 16

static bool describe(mt_cache *cache, unsigned driver, uint64_t address, mt_allocation *out)
{
    mt_describe_fn call = cache->drivers[driver].describe;
    if (!call)
        return false;
    void *thread_state = mt_before_driver_call();
    bool found = call(cache->drivers[driver].describe_context, address, out);
    mt_after_driver_call(thread_state);
    return found && address - out->base < out->size;
}

/* Returns the slot that holds a driver's signature, or else an empty slot for that signature, or
 * NULL. A slot has the signature in its high half and an entry's value in its low half. A slot is
 * never emptied. */
static _Atomic uint64_t *slot_for(mt_cache *cache, unsigned driver, uint32_t signature,
                                  uint64_t *held)
{
    unsigned home = signature * 0x9e3779b9u >> (32 - MT_SIGNATURE_BITS);
    for (unsigned i = 0; i < MOST_PROBES; i++) {
        _Atomic uint64_t *slot = &cache->signatures.slots[(home + i) % (1 << MT_SIGNATURE_BITS)];
        *held = mt_load(*slot);
        if (!*held || (*held >> 32 == signature && MT_DRIVER(*held) == driver))
            return slot;
    }
    return NULL;
}

/* Whether this allocation can share an answer with others that have its signature. An inaccessible
 * VMM chunk cannot: unlike an accessible one, it can be freed with no kernel call, and the
 * signature does not tell the two apart. So such chunks are left to Python. */
static bool is_typical(mt_cache *cache, uint64_t address, uint64_t value)
{
    void *thread_state = mt_before_driver_call();
    bool counts = mt_free_would_count(cache, address, MT_KIND(value));
    mt_after_driver_call(thread_state);
    return counts;
}

void mt_learn_signature(mt_cache *cache, const mt_fill *fill)
{
    unsigned driver = MT_DRIVER(fill->value);
    mt_allocation found;
    if (!describe(cache, driver, fill->address, &found) || found.id != fill->id ||
        found.base != fill->first || found.size - 1 != fill->last - fill->first ||
        !is_typical(cache, fill->address, fill->value))
        return;
    uint64_t held;
    _Atomic uint64_t *slot = slot_for(cache, driver, found.signature, &held);
    if (slot) /* if another thread takes the slot first, a later miss tries again */
        atomic_compare_exchange_strong(slot, &held,
                                       (uint64_t)found.signature << 32 | (uint32_t)fill->value);
}

bool mt_describe_allocation(mt_cache *cache, unsigned driver, mt_fill *fill)
{
    mt_allocation found;
    uint64_t held;
    if (!(mt_load(cache->signatures.drivers) >> driver & 1) ||
        !describe(cache, driver, fill->address, &found) ||
        !slot_for(cache, driver, found.signature, &held) || !held ||
        !is_typical(cache, fill->address, held))
        return false;
    mt_count(&cache->counters, MT_QUERIES);
    fill->first = found.base;
    fill->last = found.base + (found.size - 1);
    fill->value = (uint32_t)held;
    fill->id = found.id;
    return true;
}
