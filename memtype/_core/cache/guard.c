/* Testing and releasing guards. vouch.c makes them. */
#include "guard.h"

#include <stdlib.h>

#include "linux/userfaultfd.h"

/* Tells a piece of a change that a test has found, and that no event reports. */
static void tell(mt_piece *piece, uint64_t first, uint64_t last, mt_news news)
{
    mt_cache *cache = piece->guard->cache;
    mt_cache_lock(cache);
    if (piece->linked)
        mt_piece_tell(&cache->guarded, piece, first, last, news);
    mt_cache_unlock(cache);
}

/* A guard with `observes` is told which pages were lost. Any other guard loses the whole piece. */
bool mt_piece_lost_file_pages(void *context, uint64_t first, uint64_t last, bool certain)
{
    mt_piece *piece = context;
    bool observes = piece->guard->observes;
    tell(piece, observes ? first : 0, observes ? last : UINT64_MAX,
         certain ? MT_PAGES_GONE : MT_PAGES_UNKNOWN);
    return observes;
}

/* Whether the piece's stamp is unchanged. The driver is asked about `address`, which lies in the
 * piece. For a hit, it is an address that the caller is about to use. */
static bool stamp_holds(mt_cache *cache, mt_piece *piece, uint64_t address, mt_purpose purpose,
                        bool keep_gil)
{
    uint64_t before = MT_NOT_STILL, now;
    bool counted = piece->stamp.counted;
    if (counted && mt_load(piece->stamp.checked_in) == mt_epoch(cache))
        return true;
    if (purpose == MT_FOR_SWEEP &&
        !mt_sweep_is_due(cache, piece->stamp.driver, counted ? &piece->stamp.swept_at : NULL))
        return true;
    if (counted && purpose == MT_FOR_HIT)
        before = mt_before_check(cache);
    if (mt_cache_stamp(cache, piece->stamp.driver, address, &now, keep_gil))
        return false;
    if (now != piece->stamp.id) {
        tell(piece, 0, UINT64_MAX, MT_PAGES_GONE);
        return false;
    }
    if (before != MT_NOT_STILL && mt_free_would_count(cache, address, piece->stamp.kind)) {
        mt_cache_lock(cache);
        mt_store(piece->stamp.checked_in, mt_epoch_of_check(cache, before));
        mt_cache_unlock(cache);
    }
    return true;
}

static mt_verdict test_piece(mt_cache *cache, mt_piece *piece, uint64_t first, uint64_t last,
                             mt_purpose purpose)
{
    bool keep_gil = purpose & MT_KEEP_GIL;
    purpose &= ~MT_KEEP_GIL;
    switch (piece->proof) {
    case MT_BY_STAMP:
        first = first > piece->span.first ? first : piece->span.first;
        return stamp_holds(cache, piece, first, purpose, keep_gil) ? MT_HOLDS : MT_ENDED;
    case MT_BY_FILE:
        /* The test reports any lost pages by calling mt_piece_lost_file_pages. */
        mt_file_mark_test(piece->file, first, last);
        return MT_HOLDS;
    case MT_BY_USERFAULTFD:
        if (purpose == MT_FOR_SWEEP || mt_userfaultfd_settle(piece->watch, purpose == MT_FOR_VALID))
            return MT_HOLDS;
        return purpose == MT_FOR_VALID ? MT_ENDED : MT_UNSURE;
    default:
        return MT_HOLDS;
    }
}

mt_verdict mt_guard_test(mt_guard *guard, uint64_t first, uint64_t last, mt_purpose purpose)
{
    if (mt_load(guard->ended))
        return MT_ENDED;
    size_t at = 0;
    for (size_t high = guard->count - 1; at < high;) {
        size_t middle = at + (high - at) / 2;
        if (guard->pieces[middle]->span.last < first)
            at = middle + 1;
        else
            high = middle;
    }
    mt_verdict verdict = MT_HOLDS;
    for (; verdict == MT_HOLDS && at < guard->count && guard->pieces[at]->span.first <= last; at++)
        verdict = test_piece(guard->cache, guard->pieces[at], first, last, purpose);
    if (verdict == MT_ENDED)
        mt_store(guard->ended, true);
    /* the tests waited for unmaps in flight; apply those unmaps' events */
    mt_cache_sync(guard->cache);
    return mt_load(guard->ended) ? MT_ENDED : verdict;
}

void mt_guard_test_stamps(mt_guard *guard)
{
    for (size_t i = 0; i < guard->count; i++)
        if (guard->pieces[i]->proof == MT_BY_STAMP)
            stamp_holds(guard->cache, guard->pieces[i], guard->pieces[i]->span.first, MT_FOR_VALID,
                        false);
}

void mt_guard_release(mt_guard *guard)
{
    if (!guard)
        return;
    mt_cache *cache = guard->cache;
    mt_table_lock(&cache->table);
    for (size_t i = 0; i < guard->count; i++)
        mt_piece_unlink(&cache->guarded, guard->pieces[i]);
    mt_cache_unlock(cache);
    for (size_t i = 0; i < guard->count; i++) {
        mt_piece *piece = guard->pieces[i];
        if (piece->proof == MT_BY_FILE)
            mt_file_mark_drop(piece->file);
        else if (piece->proof == MT_BY_USERFAULTFD && piece->watch)
            mt_userfaultfd_unwatch(piece->watch);
        if (i)
            free(piece);
    }
    if (guard->pieces != &guard->only)
        free(guard->pieces);
    free(guard);
}
