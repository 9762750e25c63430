/* The path of a hit: decides whether an entry is still valid, checking with drivers if need be. */
#ifndef MT_CHECKS_H
#define MT_CHECKS_H

#include "busy.h"
#include "cache.h"

/* Where the address of a query comes from. */
typedef enum {
    MT_BARE_ADDRESS, /* from a caller, and nothing shows that the address is still mapped */
    MT_HELD_ADDRESS, /* from a caller who holds the memory, as an array does */
    MT_OWN_ADDRESS,  /* from memtype, for a guard; another thread may be freeing it */
} mt_address_from;

/* Returns the flags for a host entry on this mapping, or 0 if the mapping is not host memory. */
unsigned mt_host_flags(const mt_mapping *mapping);

mt_inline int mt_ask_for_stamp(mt_cache *cache, unsigned driver, uint64_t address, uint64_t *id,
                               bool keep_gil)
{
    *id = 0;
    void *thread_state = keep_gil ? NULL : mt_before_driver_call();
    int failed = cache->drivers[driver].call(cache->drivers[driver].context, address, id);
    mt_after_driver_call(thread_state);
    return failed;
}

/* Asks for a stamp during a hit, and counts that as a check. */
mt_inline int mt_cache_stamp(mt_cache *cache, unsigned driver, uint64_t address, uint64_t *id,
                             bool keep_gil)
{
    mt_count(&cache->counters, MT_CHECKS);
    return mt_ask_for_stamp(cache, driver, address, id, keep_gil);
}

#define MT_NO_EPOCH UINT32_MAX /* no entry has this number, and no epoch has the number 0 */

mt_inline bool mt_epoch_lasts(mt_cache *cache)
{
    mt_activity *activity = mt_load(cache->activity);
    return mt_likely(mt_load(activity->calls) == mt_load(cache->epoch_calls)) &&
           mt_likely(mt_load(*activity->slot) == activity->hook);
}

/* The number of the current epoch, or MT_NO_EPOCH. */
mt_inline uint32_t mt_epoch(mt_cache *cache)
{
    return mt_likely(mt_epoch_lasts(cache)) ? mt_load(cache->epoch) : MT_NO_EPOCH;
}

mt_inline bool mt_is_current_epoch(mt_cache *cache, uint32_t epoch)
{
    return mt_epoch_lasts(cache) && mt_likely(epoch == mt_load(cache->epoch));
}

/* A check is valid for a whole epoch only if the driver made no kernel call during the check. So
 * call mt_before_check, do the check, and then pass mt_before_check's result to mt_epoch_of_check
 * with the lock held. mt_epoch_of_check returns the epoch's number, or 0 if the count moved. */
uint64_t mt_before_check(mt_cache *cache);
/* Like mt_before_check, for asking the driver about an address that is cached as host memory. The
 * result is MT_NOT_STILL if another thread has called the kernel through the driver just now, since
 * that thread may still be pinning the memory. */
uint64_t mt_before_host_check(mt_cache *cache);
uint32_t mt_epoch_of_check(mt_cache *cache, uint64_t before);
/* Whether freeing this MT_COUNTED allocation would need a kernel call. If it would not, a check of
 * the allocation must not be remembered for the epoch. */
bool mt_free_would_count(mt_cache *cache, uint64_t address, uint32_t kind);

/* Whether a sweep should ask this driver about an allocation now. (In a "sweep", a registry tests
 * guards that no caller is asking about, to find freed memory.) For an MT_COUNTED allocation,
 * `swept_at` stores the count of kernel calls at the allocation's last sweep. For any other
 * allocation, pass NULL. */
bool mt_sweep_is_due(mt_cache *cache, unsigned driver, _Atomic uint64_t *swept_at);

mt_inline unsigned mt_unclaimed_slot(uint64_t address)
{
    return (unsigned)(address * 0x9e3779b97f4a7c15ull >> (64 - MT_HOST_ADDRESS_BITS));
}

/* Whether the counted driver has said, in the current epoch, that this address is not its own. */
mt_inline bool mt_known_unclaimed(mt_cache *cache, uint64_t address)
{
    __auto_type slot = &cache->host.unclaimed[mt_unclaimed_slot(address)];
    uint32_t epoch = mt_epoch(cache);
    /* A writer zeroes the epoch before it changes the address. Reading the address before and after
     * the epoch therefore detects a slot that is being rewritten. */
    return mt_load(slot->address) == address && mt_load(slot->epoch) == epoch &&
           mt_load(slot->address) == address;
}

void mt_note_unclaimed(mt_cache *cache, uint64_t address, uint32_t epoch); /* lock held */

/* Returns a number that grows when the counted driver starts, before the driver can pin anything.
 * To start, a driver makes a context, which involves both kernel calls and mmap. The number is the
 * sum of the two counts. Kernel calls alone would not do, because we cannot test that they are
 * really being counted until the driver has started. */
mt_inline uint64_t mt_signs_of_start(mt_cache *cache)
{
    return mt_load(mt_load(cache->activity)->calls) / (MT_CALLS_IN_KERNEL + 1) +
           mt_load(mt_events.mmaps);
}

/* Whether the counted driver is known not to have started. mt_signs_of_start is reliable only while
 * the libc hooks are counting mmap calls. MT_HOOKED in `value`, the value of a host entry, shows
 * that they are. */
mt_inline bool mt_is_still_off(mt_cache *cache, uint64_t value)
{
    return value & MT_HOOKED && mt_signs_of_start(cache) == mt_load(cache->off_at);
}

/* Whether an entry that holds `address` is still correct. The entry is erased if its stamp or its
 * mapping has changed. A check may be remembered for the rest of the epoch only if the address came
 * from a caller, because a caller does not pass memory that is being freed. */
bool mt_cache_confirm(mt_cache *cache, uint64_t address, const mt_entry *entry,
                      mt_address_from from);

/* Whether a host entry's mapping can be taken to exist without querying the kernel. */
mt_inline bool mt_is_still_mapped(uint64_t value, mt_address_from from)
{
    return MT_TRUST(value) == MT_HOST ||
           (from != MT_BARE_ADDRESS && MT_TRUST(value) == MT_HOST_UNWATCHED);
}

/* True if an entry with this value is known to be valid at `address`, without asking a driver or
 * applying an event. False means only that more work is needed. After a true result, the caller
 * must read the entry's version again, because another thread may have applied an event that erased
 * the entry. */
mt_inline bool mt_needs_no_check(mt_cache *cache, uint64_t address, mt_address_from from,
                                 uint64_t value)
{
    unsigned trust = MT_TRUST(value);
    if (trust == MT_CHECKED) {
        if (mt_unlikely(!mt_is_current_epoch(cache, MT_CHECKED_IN(value))))
            return false;
    } else if (mt_is_still_mapped(value, from)) {
        unsigned asked = mt_load(cache->asked_of_host);
        if (asked &&
            mt_unlikely(asked != 1u << mt_load(cache->counted_driver) ||
                        !(mt_is_still_off(cache, value) || mt_known_unclaimed(cache, address))))
            return false;
    } else if (trust != MT_WATCHED) {
        return false;
    }
    return mt_cache_is_up_to_date(cache);
}

mt_inline bool mt_cache_plainly_true(mt_cache *cache, uint64_t address, mt_address_from from,
                                     const mt_entry *entry)
{
    return MT_TRUST(entry->value) == MT_RECORDED ||
           (mt_needs_no_check(cache, address, from, entry->value) &&
            mt_likely(mt_table_holds(&cache->table, entry)));
}

/* Whether one valid entry holds all of [first, last]. It does not count the hit. If there is no
 * entry at `first` at all, it sets out->index to 0, which saves mt_cache_miss a second search. */
mt_inline bool mt_cache_hit(mt_cache *cache, uint64_t first, uint64_t last, mt_address_from from,
                            mt_entry *out)
{
    if (mt_unlikely(!mt_table_find(&cache->table, first, out))) {
        out->index = 0;
        return false;
    }
    return last <= out->last && (mt_cache_plainly_true(cache, first, from, out) ||
                                 mt_cache_confirm(cache, first, out, from));
}

#endif
