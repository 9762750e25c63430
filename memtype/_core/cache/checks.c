/* Checks entries with their drivers, and remembers a check for as long as the driver stays out of
 * the kernel. cache.h defines an epoch. */
#include "checks.h"

#include <string.h>

#include "ranges/clock.h"

#define SLOW_QUERY 20000 /* nanoseconds */

/* A driver goes on updating its own records for a moment after its last kernel call, so its answers
 * can be out of date during that moment. These constants give the milliseconds that must have
 * passed since another thread's last such call. In order, they apply to making a sweep (see
 * mt_sweep_is_due), to remembering that a host address is not the driver's, and to remembering a
 * sweep's result. */
#define IDLE_MS_TO_SWEEP 3      /* longer than the gaps in a run of frees */
#define IDLE_MS_TO_NOTE_HOST 20 /* until then, memory that is being pinned can still look plain */
#define IDLE_MS_TO_NOTE_SWEEP 300

unsigned mt_host_flags(const mt_mapping *mapping)
{
    if (!mapping->readable || mt_mapping_is_gpu(mapping))
        return 0;
    /* CUDA keeps small pinned blocks in shared mappings of /dev/zero, and hands the blocks out with
     * no kernel call. So such a mapping can change within an epoch, and is not MT_COUNTED. */
    bool pinned_blocks = mapping->shared && !strncmp(mapping->name, "/dev/zero", 9);
    return MT_EVICTABLE | (pinned_blocks ? 0 : MT_COUNTED) |
           (mapping->anonymous ? MT_ANONYMOUS : 0) | (mapping->writable ? MT_WRITABLE : 0);
}

/* Whether the driver's kernel calls are being counted now. If someone has replaced our hook, calls
 * may have gone uncounted, so proven() adds to the count as a side effect. That ends the current
 * epoch for good, even if the hook is put back. */
static bool is_counting(mt_activity *activity)
{
    return activity->proven() && mt_load(*activity->slot) == activity->hook;
}

uint64_t mt_before_check(mt_cache *cache)
{
    mt_activity *activity = mt_load(cache->activity);
    /* Call is_counting before reading the count, because is_counting can add to the count. */
    if (!is_counting(activity))
        return MT_NOT_STILL;
    uint64_t calls = atomic_load(&activity->calls);
    return calls & MT_CALLS_IN_KERNEL ? MT_NOT_STILL : calls;
}

uint64_t mt_before_host_check(mt_cache *cache)
{
    uint64_t before = mt_before_check(cache);
    uint64_t (*ms_since_last_call)(bool) = mt_load(cache->activity)->ms_since_last_call;
    return before != MT_NOT_STILL && ms_since_last_call &&
                   ms_since_last_call(true) >= IDLE_MS_TO_NOTE_HOST
               ? before
               : MT_NOT_STILL;
}

bool mt_free_would_count(mt_cache *cache, uint64_t address, uint32_t kind)
{
    const memtype_info *info = &mt_kinds[kind].info;
    mt_activity *activity = mt_load(cache->activity);
    return info->origin != MEMTYPE_ORIGIN_VMM || !activity->has_access ||
           activity->has_access(address, info->device);
}

uint32_t mt_epoch_of_check(mt_cache *cache, uint64_t before)
{
    mt_activity *activity = mt_load(cache->activity);
    if (!activity->hook || atomic_load(&activity->calls) != before)
        return 0;
    if (mt_load(cache->epoch_calls) != before) {
        /* The epoch numbers have run out. None may be reused, so no more epochs begin. */
        if (mt_load(cache->epoch) == MT_NO_EPOCH - 1)
            return 0;
        /* Store the epoch's number first, so that no hit pairs the new count with the old epoch. */
        mt_store(cache->epoch, mt_load(cache->epoch) + 1);
        mt_store(cache->epoch_calls, before);
    }
    return mt_load(cache->epoch);
}

/* Asking about an address while another thread unmaps it can crash the driver. So no sweep is due
 * while another thread is changing memory. Also, the driver still gives its old answer just after
 * an unmap. So a sweep that comes soon after a kernel call is not stored in `swept_at`, and the
 * allocation will be swept again. */
bool mt_sweep_is_due(mt_cache *cache, unsigned driver, _Atomic uint64_t *swept_at)
{
    mt_activity *activity = mt_load(cache->activity);
    if (driver != mt_load(cache->counted_driver) || !is_counting(activity))
        return true;
    uint64_t calls = atomic_load(&activity->calls);
    if ((swept_at && mt_load(*swept_at) == calls) ||
        activity->ms_since_last_call(false) < IDLE_MS_TO_SWEEP)
        return false;
    if (swept_at && !(calls & MT_CALLS_IN_KERNEL) &&
        activity->ms_since_last_call(true) >= IDLE_MS_TO_NOTE_SWEEP)
        mt_store(*swept_at, calls);
    return true;
}

/* Lock held. */
static void note_entry(mt_cache *cache, const mt_entry *entry, uint32_t epoch)
{
    if (epoch && mt_table_holds(&cache->table, entry))
        mt_store(mt_table_record(&cache->table, entry->index)->value,
                 (uint64_t)epoch << 32 | (uint32_t)entry->value);
}

void mt_note_unclaimed(mt_cache *cache, uint64_t address, uint32_t epoch)
{
    __auto_type slot = &cache->host.unclaimed[mt_unclaimed_slot(address)];
    mt_store(slot->epoch, 0);
    mt_store(slot->address, address);
    mt_store(slot->epoch, epoch);
}

static bool confirm_stamp(mt_cache *cache, uint64_t address, const mt_entry *entry, uint64_t id,
                          mt_address_from from)
{
    if (MT_CHECKED_IN(entry->value) == mt_epoch(cache))
        return true;
    uint64_t before =
        from != MT_OWN_ADDRESS && entry->value & MT_COUNTED ? mt_before_check(cache) : MT_NOT_STILL;
    uint64_t now;
    if (mt_cache_stamp(cache, MT_DRIVER(entry->value), address, &now, false))
        return false;
    if (now != id) {
        mt_cache_erase_stale(cache, entry);
    } else if (before != MT_NOT_STILL &&
               mt_free_would_count(cache, address, MT_KIND(entry->value))) {
        mt_cache_lock(cache);
        note_entry(cache, entry, mt_epoch_of_check(cache, before));
        mt_cache_unlock(cache);
    }
    return now == id;
}

/* Returns the flags that the host entry would get now, or 0 if one mapping no longer covers the
 * whole entry. */
static unsigned flags_now(uint64_t address, const mt_entry *entry)
{
    mt_mapping mapping;
    bool whole = !mt_mapping_at(address, &mapping) && mapping.first <= entry->first &&
                 entry->last <= mapping.last;
    return whole ? mt_host_flags(&mapping) : 0;
}

static void drop_entry(mt_cache *cache, const mt_entry *entry)
{
    mt_cache_report(cache, &(mt_event){entry->first, entry->last, 0, MT_CHANGED});
}

/* Checks an unwatched host entry for a bare address. If the hooks could now watch the mapping, the
 * entry is dropped, so that a miss replaces it with a watched entry. */
static bool confirm_unwatched(mt_cache *cache, uint64_t address, const mt_entry *entry)
{
    bool can_be_hooked =
        !(entry->value & MT_HOOKED) &&
        (mt_load(cache->host.untried) & MT_LIBC || mt_load(cache->host.source) == MT_SOURCE_LIBC);
    if (!can_be_hooked && flags_now(address, entry))
        return true;
    drop_entry(cache, entry);
    return false;
}

/* Whether a host entry's mapping still exists. Call this before remembering, for an epoch, that an
 * address is not the driver's. An unwatched entry can outlive its mapping, and the driver may since
 * have mapped a block of its own there. The driver hands out parts of a block with no kernel call,
 * so the address could become the driver's in the middle of the epoch. One query of the mapping in
 * each epoch rules that out. */
static bool still_mapped(mt_cache *cache, uint64_t address, const mt_entry *entry)
{
    if (MT_TRUST(entry->value) == MT_HOST || MT_CHECKED_IN(entry->value) == mt_epoch(cache))
        return true;
    uint64_t began = mt_now();
    if (began < mt_load(cache->host.next_query))
        return false;
    bool same = flags_now(address, entry) & MT_COUNTED;
    uint64_t took = mt_now() - began;
    /* Spend at most a sixteenth of the time on slow queries. */
    if (took > SLOW_QUERY && !mt_mappings_can_query())
        mt_store(cache->host.next_query, began + 16 * took);
    if (!same)
        drop_entry(cache, entry);
    return same;
}

static bool confirm_host(mt_cache *cache, uint64_t address, const mt_entry *entry,
                         mt_address_from from)
{
    unsigned asked = mt_load(cache->asked_of_host), counted = 1u << mt_load(cache->counted_driver);
    if (asked & counted && mt_known_unclaimed(cache, address))
        asked -= counted;
    bool worth_noting = asked & counted && from != MT_OWN_ADDRESS && entry->value & MT_COUNTED;
    uint64_t before = worth_noting ? mt_before_host_check(cache) : MT_NOT_STILL, id;
    for (; asked; asked &= asked - 1)
        if (mt_cache_stamp(cache, (unsigned)__builtin_ctz(asked), address, &id, false) || id)
            return false;
    if (before != MT_NOT_STILL && still_mapped(cache, address, entry)) {
        mt_cache_lock(cache);
        uint32_t epoch =
            mt_table_holds(&cache->table, entry) ? mt_epoch_of_check(cache, before) : 0;
        note_entry(cache, entry, epoch);
        mt_note_unclaimed(cache, address, epoch);
        mt_cache_unlock(cache);
    }
    return mt_table_holds(&cache->table, entry);
}

/* Like mt_needs_no_check, for host memory while the counted driver has not started. No check can be
 * remembered at that stage, since epochs begin only once the driver starts. But a driver that has
 * not started owns no memory, and asking whether it has started is quicker than a check. */
static bool is_host_before_start(mt_cache *cache, mt_address_from from, uint64_t value)
{
    bool (*is_off)(void) = mt_load(mt_load(cache->activity)->is_off);
    if (!is_off || !mt_is_still_mapped(value, from) ||
        mt_load(cache->asked_of_host) != 1u << mt_load(cache->counted_driver))
        return false;
    uint64_t signs = mt_signs_of_start(cache);
    if (!is_off())
        return false;
    if (value & MT_HOOKED)
        mt_store(cache->off_at, signs);
    return mt_cache_is_up_to_date(cache);
}

bool mt_cache_confirm(mt_cache *cache, uint64_t address, const mt_entry *entry,
                      mt_address_from from)
{
    if (is_host_before_start(cache, from, entry->value))
        return mt_table_holds(&cache->table, entry);
    unsigned trust = MT_TRUST(entry->value);
    uint64_t id = trust == MT_CHECKED ? mt_table_id(&cache->table, entry) : 0;
    mt_cache_sync(cache);
    /* Test the entry even if this thread found no event. Another thread may have applied an event
     * after the entry was read. */
    if (!mt_table_holds(&cache->table, entry))
        return false;
    if (trust == MT_CHECKED)
        return confirm_stamp(cache, address, entry, id, from);
    if (trust == MT_HOST_UNWATCHED && from == MT_BARE_ADDRESS &&
        !confirm_unwatched(cache, address, entry))
        return false;
    if (MT_IS_HOST(entry->value))
        return confirm_host(cache, address, entry, from);
    return trust == MT_RECORDED || trust == MT_WATCHED;
}
