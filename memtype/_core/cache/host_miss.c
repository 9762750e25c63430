#include "host_miss.h"

#include <errno.h>
#include <unistd.h>

#include "driver_miss.h"
#include "linux/hook_patchers.h"
#include "linux/hooks.h"
#include "linux/libraries.h"
#include "ranges/clock.h"

#define IN_WINDOW ((1ull << 36) - 1) /* 64 GiB */

/* Whether [first, last] lies in the newest mapping that the hooks saw being made. The result is
 * false if a library that bypasses the hooks is loaded, because that library could have replaced
 * the mapping. */
static bool is_just_mapped(uint64_t first, uint64_t last, mt_mapping *out)
{
    mt_range pages;
    if (!mt_hooks_newest_mapping(&pages, &out->writable) || first < pages.start ||
        last >= pages.end || mt_unheard_libraries())
        return false;
    out->first = pages.start, out->last = pages.end - 1;
    out->readable = out->anonymous = true, out->shared = false;
    return true;
}

/* Narrows the fill to the mapping at fill->address, and sets the fill's flags from that mapping. */
static int look(mt_cache *cache, mt_fill *fill, uint64_t last, bool hooked)
{
    mt_mapping mapping;
    int error = hooked && is_just_mapped(fill->address, last, &mapping)
                    ? 0
                    : mt_mapping_at(fill->address, &mapping);
    unsigned flags = error ? 0 : mt_host_flags(&mapping);
    if (!flags)
        return error ? error : ENOENT;
    fill->first = mapping.first > fill->first ? mapping.first : fill->first;
    fill->last = mapping.last < fill->last ? mapping.last : fill->last;
    fill->value = mt_with_trust(mt_load(cache->host.value), MT_HOST_UNWATCHED) | flags;
    return 0;
}

/* Narrows the fill to [address, last], rounded out to blocks whose size is `in_block` + 1. */
static void clip(mt_fill *fill, uint64_t last, uint64_t in_block)
{
    uint64_t first = fill->address & ~in_block;
    fill->first = first > fill->first ? first : fill->first;
    fill->last = (last | in_block) < fill->last ? last | in_block : fill->last;
}

int mt_describe_host(mt_cache *cache, mt_fill *fill, uint64_t last)
{
    bool hooked = mt_load(cache->host.source) == MT_SOURCE_LIBC;
    uint64_t calls = hooked ? mt_hooks_calls() : 0;
    fill->first = 0;
    fill->last = UINT64_MAX;
    mt_count(&cache->counters, MT_QUERIES);
    int error = look(cache, fill, last, hooked);
    if (error || !hooked || !fill->keep)
        return error;

    /* Marks take time to set. So in a mapping of over 64 GiB, the answer covers only the range that
     * was asked about, rounded out to multiples of 64 GiB. */
    if (fill->last - fill->first > IN_WINDOW)
        clip(fill, last, IN_WINDOW);
    /* Leave out the parts of the mapping that other entries cover, since those are marked
     * already. */
    mt_cache_narrow(cache, fill);
    mt_hooks_state state = mt_hooks_watch(MT_MARK_ANSWER, fill->first, fill->last, false);
    /* The call in flight may be freeing some other part of the mapping. So try again with only the
     * pages that were asked about. */
    if (state == MT_HOOKS_BUSY) {
        clip(fill, last, (uint64_t)sysconf(_SC_PAGESIZE) - 1);
        state = mt_hooks_watch(MT_MARK_ANSWER, fill->first, fill->last, false);
    }
    fill->keep = state != MT_HOOKS_BUSY;
    if (state != MT_HOOKS_WATCHING)
        return 0;
    /* A hooked call between the query and the marking was not reported. If there may have been one,
     * query again. */
    if ((!calls || calls != mt_hooks_calls()) && (error = look(cache, fill, last, hooked)))
        return error;
    fill->value |= MT_HOOKED;
    /* Trust the hooks only if no loaded library bypasses them. A library that does could unmap the
     * range unseen. */
    if (!mt_unheard_libraries())
        fill->value = mt_with_trust(fill->value, MT_HOST);
    return 0;
}

/* Whether Python must start the hooks, or test them again after another library has patched
 * libc. */
static bool hooks_need_python(mt_cache *cache)
{
    return mt_load(cache->host.untried) & MT_LIBC ||
           (mt_load(cache->host.source) == MT_SOURCE_LIBC && mt_hooks_deaf());
}

/* Completes the fill for an address that no driver claims. `before` is how many calls the GPU's
 * driver had made into the kernel before we asked the drivers. If that count has not moved, they
 * need not be asked about this address again in this epoch. */
static bool describe_unclaimed(mt_cache *cache, mt_fill *fill, uint64_t last, mt_address_from from,
                               uint64_t before)
{
    if (mt_describe_host(cache, fill, last) ||
        (from == MT_BARE_ADDRESS && hooks_need_python(cache)))
        return false;
    if (before != MT_NOT_STILL && fill->value & MT_COUNTED) {
        mt_cache_lock(cache);
        uint32_t epoch = mt_epoch_of_check(cache, before);
        mt_note_unclaimed(cache, fill->address, epoch);
        mt_cache_unlock(cache);
        fill->value |= (uint64_t)epoch << 32;
    }
    return true;
}

/* Handles a miss without calling Python. That is possible for host memory, and for an allocation
 * whose attributes match those of one that Python has already described (driver_miss.h). */
static bool fill_in_c(mt_cache *cache, uint64_t address, uint64_t last, mt_address_from from,
                      mt_entry *out, uint64_t *id)
{
    /* Read `fill.since` first. Any later change, even to the set of drivers or sources, then voids
     * the answer. */
    mt_fill fill = {.address = address, .since = mt_cache_changes(cache), .keep = true};
    if (!mt_load(cache->host.miss_in_c))
        return false;
    unsigned asked = mt_load(cache->asked_of_host), driver = 0;
    uint64_t before = asked && from != MT_OWN_ADDRESS ? mt_before_host_check(cache) : MT_NOT_STILL;
    for (; asked && !fill.id; asked &= asked - 1)
        if (mt_ask_for_stamp(cache, driver = (unsigned)__builtin_ctz(asked), address, &fill.id,
                             false))
            return false;
    if (fill.id ? !mt_describe_allocation(cache, driver, &fill)
                : !describe_unclaimed(cache, &fill, last, from, before))
        return false;
    if (!mt_cache_fill(cache, &fill))
        mt_count_reason(&cache->not_cached, "the range changed while its driver was asked");
    *out = (mt_entry){.first = fill.first, .last = fill.last, .value = fill.value};
    *id = fill.id;
    return true;
}

typedef enum { ABSENT, REFUTED, TRUE_ENTRY } finding;

static finding find_true(mt_cache *cache, uint64_t address, mt_address_from from, mt_entry *out,
                         uint64_t *id)
{
    mt_cache_sync(cache);
    while (mt_table_find(&cache->table, address, out)) {
        *id = mt_table_id(&cache->table, out);
        bool confirmed = mt_cache_confirm(cache, address, out, from);
        if (mt_table_holds(&cache->table, out))
            return confirmed ? TRUE_ENTRY : REFUTED;
    }
    return ABSENT;
}

bool mt_cache_entry_at(mt_cache *cache, uint64_t address, uint64_t last, mt_address_from from,
                       mt_entry *out, uint64_t *id)
{
    finding found = find_true(cache, address, from, out, id);
    return found == TRUE_ENTRY ||
           (found == ABSENT && fill_in_c(cache, address, last, from, out, id));
}

/* Whether checking this entry would call Python. If so, the slow path must do the check, so that an
 * error in the check is raised. */
static bool is_checked_in_python(mt_cache *cache, const mt_entry *entry)
{
    if (MT_IS_HOST(entry->value))
        return !mt_load(cache->host.miss_in_c);
    return MT_TRUST(entry->value) == MT_CHECKED &&
           cache->drivers[MT_DRIVER(entry->value)].in_python;
}

bool mt_cache_miss(mt_cache *cache, uint64_t first, uint64_t last, mt_address_from from,
                   mt_entry *out)
{
    if (mt_load(cache->closed))
        return false;
    uint64_t began = 0, id;
    bool missed = false;
    mt_entry part;
    for (uint64_t address = first;; address = part.last + 1) {
        if ((address == first && !out->index) || !mt_table_find(&cache->table, address, &part)) {
            began = began ? began : mt_now();
            if (!fill_in_c(cache, address, last, from, &part, &id))
                return false;
        } else if (!mt_cache_plainly_true(cache, address, from, &part) &&
                   (is_checked_in_python(cache, &part) ||
                    !mt_cache_entry_at(cache, address, last, from, &part, &id))) {
            return false;
        }
        missed |= !part.version;
        if (address == first)
            *out = (mt_entry){.first = part.first, .value = part.value};
        else if (MT_KIND(part.value) != MT_KIND(out->value))
            return false;
        if ((out->last = part.last) >= last)
            break;
    }
    if (out->last - out->first == UINT64_MAX) /* its size does not fit in 64 bits */
        return false;
    if (!missed) {
        mt_count(&cache->counters, MT_TALLY(part.value));
        return true;
    }
    mt_count(&cache->counters, MT_MISSES + MT_TALLY(part.value));
    mt_count(&cache->counters, MT_MISSES_BY_SIZE + mt_size_class(last - first + 1));
    mt_count_many(&cache->counters, MT_MISS_NANOSECONDS, began ? mt_now() - began : 0);
    return true;
}

bool mt_cache_readonly(mt_cache *cache, uint64_t first, uint64_t last)
{
    mt_cache_sync(cache);
    for (uint64_t reached;; first = reached + 1) {
        mt_entry entry;
        mt_mapping mapping;
        if (mt_table_find(&cache->table, first, &entry) && MT_TRUST(entry.value) == MT_HOST) {
            if (!(entry.value & MT_WRITABLE))
                return true;
            reached = entry.last;
        } else if (mt_mapping_at(first, &mapping)) {
            return false;
        } else if (mapping.readable && !mapping.writable) {
            return true;
        } else {
            reached = mapping.last;
        }
        if (reached >= last)
            return false;
    }
}
