/* Creating and freeing a cache, its log of changes, and every change to its table. */
#include "cache.h"

#include <sys/mman.h>

#include "busy.h"
#include "linux/hook_marks.h"
#include "pieces.h"

/* Every cache's lock is taken before a fork, and released in both processes after it. So the child
 * never gets a cache that is half changed. */

static pthread_mutex_t caches_lock = PTHREAD_MUTEX_INITIALIZER;
static mt_cache *caches;

static void before_fork(void)
{
    pthread_mutex_lock(&caches_lock);
    for (mt_cache *cache = caches; cache; cache = cache->next)
        mt_table_lock(&cache->table);
}

static void after_fork(void)
{
    for (mt_cache *cache = caches; cache; cache = cache->next)
        mt_cache_unlock(cache);
    pthread_mutex_unlock(&caches_lock);
}

/* Makes every cache apply its events. This runs before a page is marked for a guard. A free clears
 * the marks of its pages, and after the event ring overflows, a cache finds the lost frees by
 * looking for cleared marks (pieces.c). If a freed page were marked again before the cache had
 * looked, the cache would miss that free. */
static void sync_all_caches(void)
{
    static uint64_t synced_count;
    uint64_t count = atomic_load(&mt_events.guard_event_count);
    if (count == synced_count)
        return;
    pthread_mutex_lock(&caches_lock);
    for (mt_cache *cache = caches; cache; cache = cache->next)
        mt_cache_catch_up(cache);
    pthread_mutex_unlock(&caches_lock);
    synced_count = count;
}

__attribute__((constructor)) static void set_up(void)
{
    pthread_atfork(before_fork, after_fork, after_fork);
    mt_marks_before_setting(sync_all_caches);
}

mt_busy_state mt_busy;

static bool never(void) { return false; }

void mt_cache_count(mt_cache *cache, unsigned driver, mt_activity *activity)
{
    /* A placeholder for when no driver's calls are counted, so that a hit need not test for NULL.
     * Its `slot` never holds its `hook`, so no epoch ever begins. */
    static void *_Atomic slot = &slot;
    static mt_activity not_counting = {.slot = &slot, .hook = NULL, .proven = never};
    if (activity)
        mt_store(mt_busy.activity, activity);
    mt_table_lock(&cache->table);
    mt_store(cache->epoch_calls, MT_NOT_STILL); /* this ends the current epoch */
    mt_store(cache->counted_driver, driver);
    mt_store(cache->activity, activity ? activity : &not_counting);
    mt_cache_unlock(cache);
}

mt_cache *mt_cache_new(void)
{
    mt_cache *cache = mt_pages(sizeof *cache);
    if (!cache)
        return NULL;
    mt_table_init(&cache->table);
    cache->max_ranges = UINT64_MAX;
    cache->log_size = MT_SHORT_LOG;
    mt_cache_count(cache, 0, NULL);
    pthread_mutex_lock(&caches_lock);
    if ((cache->next = caches))
        caches->previous = cache;
    caches = cache;
    pthread_mutex_unlock(&caches_lock);
    return cache;
}

void mt_cache_free(mt_cache *cache)
{
    pthread_mutex_lock(&caches_lock);
    *(cache->previous ? &cache->previous->next : &caches) = cache->next;
    if (cache->next)
        cache->next->previous = cache->previous;
    pthread_mutex_unlock(&caches_lock);
    mt_table_destroy(&cache->table);
    munmap(cache, sizeof *cache);
}

/* The log of changes. Lock held. */

static void log_change(mt_cache *cache, uint64_t first, uint64_t last, unsigned kind)
{
    uint64_t number = mt_load(cache->changes);
    cache->log[number & (cache->log_size - 1)] = (mt_change){first, last, kind};
    mt_store(cache->changes, number + 1);
    if (cache->log_size == MT_LOG) /* a reader follows the log */
        atomic_fetch_add(&mt_events.event_count, 1);
    if (kind == MT_FREED && mt_load(cache->subscribed))
        mt_wake();
}

bool mt_cache_next_change(mt_cache *cache, uint64_t *cursor, mt_change *out)
{
    uint64_t end = mt_load(cache->changes);
    if (*cursor == end)
        return false;
    if (*cursor < cache->log_start || end - *cursor > cache->log_size) {
        *out = (mt_change){0, UINT64_MAX, MT_FREED};
        *cursor = end;
    } else {
        *out = cache->log[(*cursor)++ & (cache->log_size - 1)];
    }
    return true;
}

void mt_cache_follow(mt_cache *cache)
{
    if (cache->log_size != MT_LOG) {
        cache->log_size = MT_LOG;
        cache->log_start = mt_load(cache->changes);
    }
}

/* Events. Lock held. */

/* If there is no memory to split the entry, this erases the whole entry. That is safe, because the
 * driver can be asked again. */
static void cut_or_erase(mt_table *table, const mt_entry *entry, uint64_t first, uint64_t last)
{
    if (mt_table_reserve(table))
        mt_table_cut(table, entry, first, last);
    else
        mt_table_erase(table, entry);
}

/* Erases a driver's answer. Guards depend on MT_WATCHED entries, so those guards end too. */
static void erase_answer(mt_cache *cache, const mt_entry *entry, mt_news news)
{
    mt_table_erase(&cache->table, entry);
    if (MT_TRUST(entry->value) == MT_WATCHED) {
        mt_pieces_tell(&cache->guarded, entry->first, entry->last, MT_BY_ENTRY, news);
        log_change(cache, entry->first, entry->last, MT_CHANGED);
    }
}

/* A host mapping can be freed in part. Any other allocation is dropped whole. */
static bool drop_answers(mt_cache *cache, uint64_t first, uint64_t last, mt_news news)
{
    bool any = false;
    mt_entry entry;
    MT_EACH(entry, &cache->table, first, last) {
        if (!(entry.value & MT_EVICTABLE))
            continue;
        any = true;
        if (MT_IS_HOST(entry.value)) {
            cut_or_erase(&cache->table, &entry, first, last);
            continue;
        }
        erase_answer(cache, &entry, news);
        if (MT_TRUST(entry.value) != MT_WATCHED && (entry.first < first || last < entry.last))
            log_change(cache, entry.first, entry.last, MT_CHANGED);
    }
    return any;
}

/* Lock held. Drops the answers of some drivers, given as bits. */
static void drop_all_of(mt_cache *cache, unsigned drivers)
{
    mt_entry entry;
    if (cache->table.oldest)
        MT_EACH(entry, &cache->table, 0, UINT64_MAX)
            if (entry.value & MT_EVICTABLE && drivers >> MT_DRIVER(entry.value) & 1)
                erase_answer(cache, &entry, MT_PAGES_UNKNOWN);
}

/* Drops the answers for all host pages, including those that a driver has pinned. Call this when
 * host pages may have changed and it is not known which. */
static void drop_host_answers(mt_cache *cache)
{
    mt_entry entry;
    if (cache->table.oldest)
        MT_EACH(entry, &cache->table, 0, UINT64_MAX)
            if (entry.value & MT_EVICTABLE &&
                (MT_IS_HOST(entry.value) || entry.value & MT_HOST_PAGES))
                erase_answer(cache, &entry, MT_PAGES_UNKNOWN);
}

/* Call this when a host source has missed events. The guards that depend on a host source end.
 * Guards that rest on a keep stay valid, because no free was seen, but they are told
 * MT_PAGES_DOUBTED so that they get no new users. */
static void lose_host_pages(mt_cache *cache)
{
    mt_pieces_tell(&cache->guarded, 0, UINT64_MAX, MT_BY_HOST_SOURCE, MT_PAGES_UNKNOWN);
    mt_pieces_tell(&cache->guarded, 0, UINT64_MAX, MT_BY_HOST_KEEP, MT_PAGES_DOUBTED);
}

/* Which guards this event affects, as MT_BY_* bits. Each bit is a "proof": one way in which a guard
 * notices changes (pieces.h). */
static unsigned proofs_hit_by(const mt_event *event)
{
    unsigned keeps = event->kind == MT_CHANGED ? 0 : MT_BY_KEEP;
    /* A userfaultfd event can arrive late, after the address has been mapped again and has a new
     * guard, which the event must not end. A new MT_BY_USERFAULTFD guard is safe, because it is
     * made only after waiting for late events. The guards of other host sources are made without
     * that wait, so userfaultfd events skip them. */
    if (event->channel == MT_USERFAULTFD)
        return MT_BY_USERFAULTFD | keeps;
    return (event->channel & MT_HOST_CHANNELS ? MT_BY_HOST_SOURCE : 0) | keeps;
}

static void apply(mt_cache *cache, const mt_event *event)
{
    uint64_t first = event->first, last = event->last;
    bool freed = event->kind == MT_FREED || event->kind == MT_MAYBE_FREED;
    mt_news news = event->kind == MT_FREED ? MT_PAGES_GONE : MT_PAGES_UNKNOWN;
    if (drop_answers(cache, first, last, news) && freed)
        cache->frees++;
    mt_pieces_tell(&cache->guarded, first, last, proofs_hit_by(event),
                   event->kind == MT_PROTECTED ? MT_PAGES_DOUBTED : news);
    log_change(cache, first, last, freed ? MT_FREED : MT_CHANGED);
}

static void make_up_for_overwritten(mt_cache *cache, unsigned ring, uint64_t cursor)
{
    if (ring == MT_DEVICE_RING) {
        drop_answers(cache, 0, UINT64_MAX, MT_PAGES_UNKNOWN);
        mt_pieces_tell(&cache->guarded, 0, UINT64_MAX, MT_BY_KEEP, MT_PAGES_DOUBTED);
    } else {
        drop_host_answers(cache);
    }
    if (ring == MT_HOST_RING)
        mt_pieces_recover(&cache->guarded, cursor);
    log_change(cache, 0, UINT64_MAX, MT_FREED);
}

static const unsigned channels_of[MT_RINGS] = {[MT_HOST_RING] = MT_LIBC | MT_USERFAULTFD,
                                               [MT_ANSWERS_RING] = MT_LIBC_ANSWERS,
                                               [MT_DEVICE_RING] = MT_CUPTI};

mt_inline uint64_t head_of(unsigned ring)
{
    return ring == MT_HOST_RING ? mt_events_head() : mt_load(mt_events.heads[ring]);
}

static void apply_ring(mt_cache *cache, unsigned ring, unsigned channels)
{
    uint64_t cursor = mt_load(cache->cursors[ring]);
    for (uint64_t head = head_of(ring); cursor < head;) {
        mt_event event;
        uint64_t next = mt_events_read(ring, cursor, &event);
        if (event.kind == MT_OVERWRITTEN)
            make_up_for_overwritten(cache, ring, cursor);
        else if (event.channel & channels)
            apply(cache, &event);
        cursor = next;
    }
    /* Store the cursor last, so that a reader who sees it also sees the entries gone and the guards
     * ended. */
    mt_store(cache->cursors[ring], cursor);
}

static void apply_losses(mt_cache *cache)
{
    uint64_t losses = mt_load(mt_events.losses);
    drop_host_answers(cache);
    lose_host_pages(cache);
    log_change(cache, 0, UINT64_MAX, MT_FREED);
    mt_store(cache->seen_losses, losses);
}

mt_inline bool lags_in(mt_cache *cache, unsigned ring, unsigned channels)
{
    return channels & channels_of[ring] && head_of(ring) != mt_load(cache->cursors[ring]);
}

/* Whether a host source has called mt_events_lose since the cache last looked. Call this after
 * reading the host ring, because mt_events_head itself calls mt_events_lose if its wait times
 * out. */
mt_inline bool has_losses(mt_cache *cache, unsigned channels)
{
    return channels & MT_HOST_CHANNELS && mt_load(mt_events.losses) != mt_load(cache->seen_losses);
}

void mt_cache_lock(mt_cache *cache)
{
    mt_table_lock(&cache->table);
    unsigned channels = mt_load(cache->channels);
#pragma GCC unroll 3
    for (unsigned ring = 0; ring < MT_RINGS; ring++)
        if (lags_in(cache, ring, channels))
            apply_ring(cache, ring, channels);
    if (has_losses(cache, channels))
        apply_losses(cache);
}

void mt_cache_catch_up(mt_cache *cache)
{
    /* Read the count before applying events. If an event arrives meanwhile, event_count will differ
     * from the stored seen_count, so the next hit will catch up again. */
    uint64_t count = mt_load(mt_events.event_count);
    unsigned channels = mt_load(cache->channels);
    if (lags_in(cache, MT_HOST_RING, channels) || lags_in(cache, MT_ANSWERS_RING, channels) ||
        lags_in(cache, MT_DEVICE_RING, channels) || has_losses(cache, channels)) {
        mt_cache_lock(cache);
        mt_cache_unlock(cache);
    }
    mt_store(cache->seen_count, count);
}

void mt_cache_report(mt_cache *cache, const mt_event *event)
{
    mt_cache_lock(cache);
    apply(cache, event);
    mt_cache_unlock(cache);
}

void mt_cache_drop(mt_cache *cache, unsigned drivers, bool pages)
{
    mt_cache_lock(cache);
    drop_all_of(cache, drivers);
    if (pages)
        lose_host_pages(cache);
    log_change(cache, 0, UINT64_MAX, MT_CHANGED);
    mt_cache_unlock(cache);
}

void mt_cache_listen(mt_cache *cache, unsigned channels)
{
    mt_cache_lock(cache);
    unsigned before = mt_load(cache->channels);
    channels |= channels & MT_LIBC ? MT_LIBC_ANSWERS : 0;
    for (unsigned ring = 0; ring < MT_RINGS; ring++)
        if (channels & channels_of[ring] && !(before & channels_of[ring]))
            mt_store(cache->cursors[ring], head_of(ring));
    if (!(before & MT_HOST_CHANNELS))
        mt_store(cache->seen_losses, mt_load(mt_events.losses));
    mt_store(cache->channels, channels);
    mt_events_announce();
    mt_cache_unlock(cache);
}

void mt_cache_close(mt_cache *cache)
{
    mt_cache_lock(cache);
    mt_store(cache->closed, true);
    mt_store(cache->channels, 0);
    mt_pieces_tell(&cache->guarded, 0, UINT64_MAX, MT_BY_ANYTHING & ~MT_BY_KEEP, MT_PAGES_UNKNOWN);
    mt_table_clear(&cache->table);
    log_change(cache, 0, UINT64_MAX, MT_CHANGED);
    mt_cache_unlock(cache);
}

void mt_cache_erase_stale(mt_cache *cache, const mt_entry *entry)
{
    mt_cache_lock(cache);
    if (mt_table_holds(&cache->table, entry)) {
        mt_pieces_end_stamp(&cache->guarded, entry->first, entry->last, MT_DRIVER(entry->value),
                            mt_table_id(&cache->table, entry));
        mt_pieces_tell(&cache->guarded, entry->first, entry->last, MT_BY_KEEP, MT_PAGES_GONE);
        mt_table_erase(&cache->table, entry);
        cache->stale++;
        log_change(cache, entry->first, entry->last, MT_FREED);
    }
    mt_cache_unlock(cache);
}

/* Changes */

#define MOST_SPARED 16

/* Lock held. Makes room for one more entry by evicting the oldest of the drivers' answers; recorded
 * entries are never evicted. An answer that a guard depends on is spared, and becomes the newest
 * entry. That can leave the table over its limit. */
static void evict(mt_cache *cache)
{
    mt_table *table = &cache->table;
    mt_entry entry;
    for (unsigned spared = 0; spared < MOST_SPARED && table->count >= cache->max_ranges &&
                              mt_table_oldest(table, &entry);) {
        if (MT_TRUST(entry.value) == MT_WATCHED &&
            mt_intervals_next(&cache->guarded, NULL, entry.last, entry.first) &&
            mt_table_reserve(table)) {
            uint64_t id = mt_table_id(table, &entry);
            mt_table_erase(table, &entry);
            mt_table_insert(table, entry.first, entry.last, entry.value, id);
            spared++;
        } else {
            erase_answer(cache, &entry, MT_PAGES_UNKNOWN);
            cache->evictions++;
        }
    }
}

/* Lock held. */
static bool vacate(mt_cache *cache, uint64_t first, uint64_t last, unsigned kind)
{
    if (!mt_table_reserve(&cache->table))
        return false;
    mt_table_remove(&cache->table, first, last);
    unsigned proofs = MT_BY_ENTRY | MT_BY_HOST_SOURCE;
    if (kind == MT_FORGOTTEN)
        mt_pieces_tell(&cache->guarded, first, last, proofs | MT_BY_KEEP, MT_PAGES_GONE);
    else
        mt_pieces_tell(&cache->guarded, first, last, proofs, MT_PAGES_UNKNOWN);
    log_change(cache, first, last, kind);
    return true;
}

bool mt_cache_record(mt_cache *cache, uint64_t first, uint64_t last, uint64_t value, uint64_t id)
{
    mt_cache_lock(cache);
    bool done = vacate(cache, first, last, MT_CHANGED);
    if (done && !mt_load(cache->closed)) {
        evict(cache);
        mt_table_insert(&cache->table, first, last, value, id);
        cache->allocations++;
    }
    mt_cache_unlock(cache);
    return done;
}

bool mt_cache_forget(mt_cache *cache, uint64_t first, uint64_t last)
{
    mt_cache_lock(cache);
    bool done = vacate(cache, first, last, MT_FORGOTTEN);
    cache->frees += done;
    mt_cache_unlock(cache);
    return done;
}

/* Fills. mt_cache_fill and mt_cache_narrow take the lock, and the other functions need it held. */

/* Shrinks the fill to avoid [first, last]. Returns false if fill->address lies in that range. */
static bool exclude(mt_fill *fill, uint64_t first, uint64_t last)
{
    if (last < fill->address)
        fill->first = last >= fill->first ? last + 1 : fill->first;
    else if (first > fill->address)
        fill->last = first <= fill->last ? first - 1 : fill->last;
    else
        return false;
    return true;
}

/* Whether the driver's answer, `fill`, is still valid after the changes logged since the driver was
 * asked. With `divisible`, changed bytes are cut off the answer's range instead, and the answer
 * fails only if a change covers fill->address. */
static bool survives(mt_cache *cache, mt_fill *fill, bool divisible)
{
    mt_change change;
    while (mt_cache_next_change(cache, &fill->since, &change))
        if (change.first <= fill->last && fill->first <= change.last &&
            !(divisible && exclude(fill, change.first, change.last)))
            return false;
    return !mt_load(cache->closed);
}

/* Narrows the fill to the gap between the nearest entries that the fill may not replace. */
static void narrow(mt_table *table, mt_fill *fill, bool displaces)
{
    mt_entry entry;
    for (uint64_t at = fill->address;
         at > fill->first && mt_table_previous(table, at - 1, &entry) && entry.last >= fill->first;
         at = entry.first)
        if (!(displaces && entry.value & MT_EVICTABLE))
            exclude(fill, entry.first, entry.last);
    MT_EACH(entry, table, fill->address, fill->last)
        if (!(displaces && entry.value & MT_EVICTABLE))
            exclude(fill, entry.first, entry.last);
}

/* Replaces a range that was recorded as UNKNOWN with the answer. Guards on the range stay valid. */
static bool resolve(mt_cache *cache, mt_fill *fill, const mt_entry *pending)
{
    fill->first = fill->first > pending->first ? fill->first : pending->first;
    fill->last = fill->last < pending->last ? fill->last : pending->last;
    if (!survives(cache, fill, true) || !mt_table_reserve(&cache->table))
        return false;
    uint64_t id = mt_table_id(&cache->table, pending);
    mt_table_cut(&cache->table, pending, fill->first, fill->last);
    mt_table_insert(&cache->table, fill->first, fill->last,
                    mt_value(MT_KIND(fill->value), MT_DRIVER(fill->value), MT_RECORDED), id);
    return true;
}

static bool fill_table(mt_cache *cache, mt_fill *fill)
{
    mt_table *table = &cache->table;
    bool host = MT_IS_HOST(fill->value);
    mt_entry there;
    bool taken = mt_table_next(table, fill->address, &there) && there.first <= fill->address;
    if (taken && MT_TRUST(there.value) == MT_PENDING)
        return resolve(cache, fill, &there);
    if (taken && MT_TRUST(there.value) == MT_UNVERIFIED) {
        mt_table_erase(table, &there);
        taken = false;
    }
    /* If an entry still holds the address, another thread has just filled it in, so it is as fresh
     * as this answer and can stay. The exception is a host entry, which gives way to a driver's
     * answer. */
    bool beaten = taken && (host || !MT_IS_HOST(there.value));
    /* Test the answer's full range, before it is narrowed. A free of any part of an allocation ends
     * the whole allocation, even if narrowing would cut that part off. */
    bool current = survives(cache, fill, host);
    narrow(table, fill, !host);
    if (beaten || !current || !fill->keep)
        return beaten;
    if (!host && drop_answers(cache, fill->first, fill->last, MT_PAGES_UNKNOWN))
        cache->stale++;
    if (!mt_table_reserve(table))
        return false;
    evict(cache);
    mt_table_insert(table, fill->first, fill->last, fill->value, fill->id);
    return true;
}

bool mt_cache_fill(mt_cache *cache, mt_fill *fill)
{
    mt_cache_lock(cache);
    bool kept = fill_table(cache, fill);
    mt_cache_unlock(cache);
    return kept;
}

void mt_cache_narrow(mt_cache *cache, mt_fill *fill)
{
    mt_cache_lock(cache);
    narrow(&cache->table, fill, false);
    mt_cache_unlock(cache);
}
