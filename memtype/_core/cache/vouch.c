/* Makes guards: decides what can vouch for each part of a range.
 *
 * For a piece on host pages the order is always: put it into the cache's set, watch its pages,
 * query its mapping. A change after the watch therefore ends the guard, and a change before the
 * watch shows in the query. */
#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "guard.h"
#include "linux/hook_patchers.h"
#include "linux/hooks.h"
#include "linux/libraries.h"
#include "linux/userfaultfd.h"
#include "ranges/clock.h"

#define TRIES 3

enum { AGAIN = 2 }; /* a status: the range changed meanwhile, so start over */

static const char CHANGING[] = "the range kept changing";
static const char UNMAPPING[] = "another thread was changing the mapping";
static const char NEEDS_KEEP[] =
    "shared memory and file mappings can lose pages unseen: use Registry.keep";

/* The state while one guard is being made. */
typedef struct {
    mt_cache *cache;
    mt_guard *guard;
    const mt_guard_terms *terms;
    const char *reason;
    struct _object **error;
} making;

static int refuse(making *work, const char *reason)
{
    work->reason = reason;
    return MEMTYPE_NONE;
}

static uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }

static mt_guard *new_guard(mt_cache *cache, const mt_guard_terms *terms)
{
    mt_guard *guard = malloc(sizeof *guard);
    if (guard)
        *guard = (mt_guard){.cache = cache, .observes = terms->observes, .pieces = &guard->only};
    return guard;
}

/* Appends a piece to the guard. The piece is not yet linked into the cache's set of pieces. */
static mt_piece *new_piece(mt_guard *guard, uint64_t first, uint64_t last, unsigned proof)
{
    size_t count = guard->count;
    if (count && !(count & (count - 1))) { /* the array is full at each power of two */
        mt_piece **pieces = realloc(count > 1 ? guard->pieces : NULL, 2 * count * sizeof *pieces);
        if (!pieces)
            return NULL;
        pieces[0] = &guard->first_piece;
        guard->pieces = pieces;
    }
    mt_piece *piece = count ? malloc(sizeof *piece) : &guard->first_piece;
    if (piece) {
        *piece = (mt_piece){.span = {first, last}, .guard = guard, .proof = (uint8_t)proof};
        guard->pieces[guard->count++] = piece;
    }
    return piece;
}

static mt_piece *new_linked_piece(mt_guard *guard, uint64_t first, uint64_t last, unsigned proof)
{
    mt_piece *piece = new_piece(guard, first, last, proof);
    if (piece) {
        mt_cache_lock(guard->cache);
        mt_piece_link(&guard->cache->guarded, piece);
        mt_cache_unlock(guard->cache);
    }
    return piece;
}

/* Shortens a piece to end no later than `last`, and changes its proof. The piece may be linked. */
static void amend(mt_cache *cache, mt_piece *piece, uint64_t last, unsigned proof)
{
    if (last >= piece->span.last && proof == piece->proof)
        return;
    mt_cache_lock(cache);
    if (piece->linked)
        mt_intervals_remove(&cache->guarded, &piece->span);
    piece->span.last = lower(last, piece->span.last);
    piece->proof = (uint8_t)proof;
    if (piece->linked)
        mt_piece_link(&cache->guarded, piece);
    mt_cache_unlock(cache);
}

static bool stands_without_checks(uint64_t value) { return MT_TRUST(value) <= MT_WATCHED; }

static int prove_by_entry(making *work, uint64_t first, uint64_t last)
{
    mt_cache *cache = work->cache;
    mt_piece *piece = new_piece(work->guard, first, last, MT_BY_ENTRY);
    if (!piece)
        return MEMTYPE_NO_MEMORY;
    mt_entry entry;
    mt_cache_lock(cache);
    bool there = mt_table_next(&cache->table, first, &entry) && entry.first <= first &&
                 last <= entry.last && stands_without_checks(entry.value) &&
                 !(entry.value & MT_HOST_PAGES);
    if (there)
        mt_piece_link(&cache->guarded, piece);
    mt_cache_unlock(cache);
    return there ? MEMTYPE_OK : AGAIN;
}

static int prove_by_stamp(making *work, uint64_t first, uint64_t last, uint64_t value, uint64_t id)
{
    mt_cache *cache = work->cache;
    mt_piece *piece = new_piece(work->guard, first, last, MT_BY_STAMP);
    if (!piece)
        return MEMTYPE_NO_MEMORY;
    piece->stamp.id = id;
    piece->stamp.driver = (uint8_t)MT_DRIVER(value);
    piece->stamp.kind = (uint16_t)MT_KIND(value);
    piece->stamp.counted = value & MT_COUNTED;
    mt_store(piece->stamp.checked_in, MT_CHECKED_IN(value));
    mt_cache_lock(cache);
    mt_piece_link(&cache->guarded, piece);
    mt_cache_unlock(cache);
    work->guard->traits |= MT_NEEDS_TEST | MT_ENDS_SILENTLY;
    if (cache->drivers[MT_DRIVER(value)].in_python)
        work->guard->traits |= MT_TEST_NEEDS_GIL;
    return MEMTYPE_OK;
}

/* The next two functions mark the pages of a linked piece, each for one source. */

static mt_hooks_state mark_for_hooks(mt_piece *piece)
{
    if (piece->guard->observes)
        mt_hooks_expect_observers();
    mt_hooks_state state = mt_hooks_watch(MT_MARK_GUARD, piece->span.first, piece->span.last, true);
    if (state == MT_HOOKS_WATCHING)
        mt_store(piece->marks, mt_load(piece->marks) | 1u << MT_MARK_GUARD | 1u << MT_MARK_ACCESS);
    return state;
}

/* userfaultfd reports frees with or without marks. These marks only show which pages changed if the
 * event ring overflows (mt_pieces_recover). So failing to set them is not an error. */
static void mark_for_userfaultfd(mt_piece *piece)
{
    if (piece->span.last < MT_USUAL_TOP &&
        mt_marks_set(MT_MARK_USERFAULTFD, (mt_range){piece->span.first, piece->span.last + 1}))
        mt_store(piece->marks, mt_load(piece->marks) | 1u << MT_MARK_USERFAULTFD);
}

/* Marks the piece's pages as shared, so that MADV_DONTNEED does not end its guard. If marking
 * fails, the guard merely ends sooner. */
static void hint_shared(const mt_piece *piece)
{
    if (piece->span.last < MT_USUAL_TOP)
        mt_marks_set(MT_MARK_SHARED, (mt_range){piece->span.first, piece->span.last + 1});
}

static int prove_by_hooks(making *work, uint64_t first, uint64_t last)
{
    mt_cache *cache = work->cache;
    mt_piece *piece = new_linked_piece(work->guard, first, last, MT_BY_EVENTS);
    if (!piece)
        return MEMTYPE_NO_MEMORY;
    mt_hooks_state state = mark_for_hooks(piece);
    if (state == MT_HOOKS_BUSY)
        return refuse(work, UNMAPPING);
    if (state == MT_HOOKS_DEAF)
        return cache->slow_path->start_host_source(cache, work->error) ?: AGAIN;

    /* If the hooks keep a cached entry up to date here, no system call is needed. */
    const unsigned plain = MT_HOOKED | MT_ANONYMOUS;
    mt_entry entry;
    mt_cache_sync(cache);
    if (mt_table_find(&cache->table, first, &entry) && last <= entry.last &&
        MT_IS_HOST(entry.value) && (entry.value & plain) == plain)
        return MEMTYPE_OK;

    mt_mapping mapping;
    if (mt_mapping_at(first, &mapping))
        return refuse(work, NEEDS_KEEP);
    if (!mapping.anonymous) {
        const char *refusal =
            work->terms->skip_files
                ? NEEDS_KEEP
                : mt_file_mark_take(&mapping, first, lower(last, mapping.last), work->terms->writes,
                                    mt_piece_lost_file_pages, piece, &piece->file);
        if (refusal)
            return refuse(work, refusal);
        work->guard->traits |= MT_NEEDS_TEST | MT_ON_A_FILE;
    }
    amend(cache, piece, mapping.last, mapping.anonymous ? MT_BY_EVENTS : MT_BY_FILE);
    if (mapping.shared)
        hint_shared(piece);
    return MEMTYPE_OK;
}

static bool is_widened_over_discard(making *work, const mt_piece *piece)
{
    uint64_t in_page = (uint64_t)getpagesize() - 1;
    mt_range pages = {piece->span.first, piece->span.last + 1};
    mt_range asked = {work->terms->asked_first & ~in_page, (work->terms->asked_last | in_page) + 1};
    if (!work->terms->asked_last || (asked.start <= pages.start && pages.end <= asked.end))
        return false;
    /* The sync waits until userfaultfd's thread has passed on every event that it has read, so the
     * test below knows of every madvise reported so far. */
    mt_cache_sync(work->cache);
    return mt_userfaultfd_may_be_discarding(pages, asked);
}

/* Appends a piece that is watched by userfaultfd, or by a source written in Python. Both watch
 * whole mappings, and neither can watch a shared mapping. */
static int prove_by_watch(making *work, uint64_t first, uint64_t last, bool userfaultfd)
{
    mt_cache *cache = work->cache;
    if (userfaultfd && !mt_userfaultfd_running())
        return cache->slow_path->start_host_source(cache, work->error) ?: AGAIN;
    /* Wait for unmaps in flight, or a late event about an earlier mapping could end this guard. */
    if (userfaultfd)
        mt_userfaultfd_settle(NULL, false);
    mt_mapping mapping;
    if (mt_mapping_at(first, &mapping) || !mapping.anonymous)
        return refuse(work, NEEDS_KEEP);
    mt_piece *piece = new_linked_piece(work->guard, first, lower(last, mapping.last),
                                       userfaultfd ? MT_BY_USERFAULTFD : MT_BY_EVENTS);
    if (!piece)
        return MEMTYPE_NO_MEMORY;
    if (mt_load(cache->host.source) == MT_SOURCE_LIBC)
        mark_for_hooks(piece); /* the hooks add what userfaultfd cannot see, such as mprotect */
    const char *refusal = NULL;
    if (userfaultfd) {
        mark_for_userfaultfd(piece);
        refusal = mt_userfaultfd_watch(&mapping, first, &piece->watch);
    } else if (cache->slow_path->watch(cache, first, mapping.first, mapping.last, &refusal,
                                       work->error)) {
        return MEMTYPE_FAILED;
    }
    if (refusal)
        return refuse(work, refusal);
    if (mt_mapping_at(first, &mapping) || !mapping.anonymous)
        return AGAIN;
    amend(cache, piece, mapping.last, piece->proof);
    if (!userfaultfd)
        return MEMTYPE_OK;
    work->guard->traits |= MT_NEEDS_TEST;
    bool settled =
        mt_userfaultfd_settle(piece->watch, false) && !is_widened_over_discard(work, piece);
    return settled ? MEMTYPE_OK : refuse(work, UNMAPPING);
}

/* Whether the pages from `first` on come from an allocator that goes through libc. There are two
 * ways to know that they do: they belong to the caller's array, which uses such an allocator, or an
 * earlier guard on them relies on the hooks. If the result is MEMTYPE_OK, *reach is the last byte
 * known to come from such an allocator. */
static int find_libc_memory(making *work, uint64_t first, uint64_t *reach)
{
    mt_cache *cache = work->cache;
    if (mt_malloc_is_unheard())
        return MEMTYPE_NONE;
    uint64_t start = 0, end = 0, in_page = (uint64_t)getpagesize() - 1;
    if (work->terms->array &&
        cache->slow_path->libc_memory(work->terms->array, &start, &end, work->error))
        return MEMTYPE_FAILED;
    *reach = (end - 1) | in_page;
    if (start < end && (start & ~in_page) <= first && first <= *reach)
        return MEMTYPE_OK;
    mt_cache_lock(cache);
    bool found = mt_pieces_find_hooked(&cache->guarded, first, reach);
    mt_cache_unlock(cache);
    return found ? MEMTYPE_OK : MEMTYPE_NONE;
}

/* For memory that may belong to a library which makes its own system calls (linux/libraries.h). */
static int prove_unheard(making *work, uint64_t first, uint64_t last, const mt_unheard *library)
{
    mt_cache *cache = work->cache;
    if (mt_load(cache->host.untried) & MT_USERFAULTFD &&
        cache->slow_path->add_userfaultfd(cache, work->error))
        return MEMTYPE_FAILED;
    if (!(mt_load(cache->channels) & MT_USERFAULTFD))
        return refuse(work, library->refusal);
    int status = prove_by_watch(work, first, last, true);
    return status == MEMTYPE_NONE && work->reason == NEEDS_KEEP ? refuse(work, library->refusal)
                                                                : status;
}

/* Existing guards do not end when a library that bypasses the hooks is loaded. Their memory was
 * allocated before the library came, so the library does not own that memory. */
static int prove_under_libc_source(making *work, uint64_t first, uint64_t last)
{
    /* Test the hooks again first if libc has changed. They may have missed the loading of a
     * library, and mt_unheard_libraries would then be out of date. */
    if (mt_hooks_deaf())
        return work->cache->slow_path->start_host_source(work->cache, work->error) ?: AGAIN;
    const mt_unheard *library = work->terms->observes ? NULL : mt_unheard_libraries();
    uint64_t reach = last;
    int status = library ? find_libc_memory(work, first, &reach) : MEMTYPE_OK;
    if (status != MEMTYPE_NONE)
        return status ?: prove_by_hooks(work, first, lower(last, reach));
    size_t pieces = work->guard->count;
    status = prove_unheard(work, first, last, library);
    if (status != MEMTYPE_NONE || !work->terms->promised || work->guard->count != pieces)
        return status;
    mt_cache_lock(work->cache);
    work->guard->promised = true;
    mt_cache_unlock(work->cache);
    return prove_by_hooks(work, first, last);
}

static int prove_host_pages(making *work, uint64_t first, uint64_t last)
{
    mt_cache *cache = work->cache;
    unsigned source = mt_load(cache->host.source);
    if (source == MT_NO_SOURCE && mt_now() >= mt_load(cache->host.next_start))
        /* Starting a source drops the answers that were cached without it. The guard so far was
         * built from those answers, so start over. */
        return cache->slow_path->start_host_source(cache, work->error) ?: AGAIN;
    if (source == MT_NO_SOURCE)
        return refuse(work, mt_load(cache->host.why_no_source));
    int status = source == MT_SOURCE_LIBC
                     ? prove_under_libc_source(work, first, last)
                     : prove_by_watch(work, first, last, source == MT_SOURCE_USERFAULTFD);
    /* Start over if the source has stopped meanwhile. Stopping ends only the pieces that are in the
     * cache's set at that moment, so a piece added just afterwards would be left unwatched. */
    return !status && mt_load(cache->host.source) != source ? AGAIN : status;
}

/* Appends a piece that starts at `first`, and ends at `last` or sooner. */
static int prove(making *work, uint64_t first, uint64_t last)
{
    mt_cache *cache = work->cache;
    mt_entry entry;
    uint64_t id;
    if (mt_table_find(&cache->table, first, &entry) && MT_TRUST(entry.value) <= MT_PENDING)
        return prove_by_entry(work, first, lower(last, entry.last));
    if (!mt_cache_entry_at(cache, first, last, MT_OWN_ADDRESS, &entry, &id) &&
        cache->slow_path->fill(cache, first, last, &entry, &id, work->error))
        return MEMTYPE_FAILED;
    unsigned trust = MT_TRUST(entry.value), driver = MT_DRIVER(entry.value);
    last = lower(last, entry.last);
    if (trust <= MT_PENDING)
        return prove_by_entry(work, first, last);
    if (mt_kinds[MT_KIND(entry.value)].info.type == MEMTYPE_UNKNOWN)
        return refuse(work, "the memory is UNKNOWN");
    if (MT_IS_HOST(entry.value) || entry.value & MT_HOST_PAGES)
        return prove_host_pages(work, first, last);
    if (trust == MT_WATCHED)
        return prove_by_entry(work, first, last);
    if (trust != MT_CHECKED)
        return refuse(work, cache->drivers[driver].unverified);
    if (entry.value & MT_WEAK_STAMP)
        return refuse(work, cache->drivers[driver].weak_stamp);
    return prove_by_stamp(work, first, last, entry.value, id);
}

/* Sets the guard's owner, who is told of every change from here on. Returns false if the pages have
 * already changed. */
static bool hand_over(mt_guard *guard, const mt_guard_terms *terms)
{
    mt_cache_lock(guard->cache);
    bool whole = !mt_load(guard->ended) && !guard->doubted && !mt_load(guard->cache->closed);
    if (whole) {
        guard->notify = terms->notify;
        guard->context = terms->context;
        guard->partial = terms->partial;
    }
    mt_cache_unlock(guard->cache);
    if (guard->count == 1)
        guard->traits |= MT_ONE_PIECE;
    return whole;
}

static int prove_all(making *work, uint64_t first, uint64_t last)
{
    for (;;) {
        int status = prove(work, first, last);
        if (status)
            return status;
        uint64_t reached = work->guard->pieces[work->guard->count - 1]->span.last;
        if (reached == last)
            return hand_over(work->guard, work->terms) ? MEMTYPE_OK : AGAIN;
        first = reached + 1;
    }
}

int mt_vouch(mt_cache *cache, uint64_t first, uint64_t last, const mt_guard_terms *terms,
             mt_guard **out, const char **reason, struct _object **error)
{
    making work = {.cache = cache, .terms = terms, .error = error};
    int status = AGAIN;
    *out = NULL;
    /* Allow one more than TRIES, because the first try may only start the source. */
    for (int tries = 0; status == AGAIN && tries <= TRIES; tries++) {
        if (!(work.guard = new_guard(cache, terms)))
            return MEMTYPE_NO_MEMORY;
        if ((status = prove_all(&work, first, last)))
            mt_guard_release(work.guard);
        else
            *out = work.guard;
    }
    if (status == AGAIN)
        status = refuse(&work, CHANGING);
    if (status == MEMTYPE_NONE && terms->observes) {
        *out = mt_guard_for_keep(cache, first, last, true, terms);
        return *out ? MEMTYPE_OK : MEMTYPE_NO_MEMORY;
    }
    if (status == MEMTYPE_NONE)
        mt_count_reason(&cache->no_guard, *reason = work.reason);
    return status;
}

mt_guard *mt_guard_for_keep(mt_cache *cache, uint64_t first, uint64_t last, bool host,
                            const mt_guard_terms *terms)
{
    mt_guard *guard = new_guard(cache, terms);
    if (!guard)
        return NULL;
    mt_piece *piece = new_piece(guard, first, last, host ? MT_BY_HOST_KEEP : MT_BY_DEVICE_KEEP);
    guard->traits = MT_ONE_PIECE;
    guard->notify = terms->notify;
    guard->context = terms->context;
    guard->partial = terms->partial;
    mt_cache_lock(cache); /* locking applies earlier frees, so they cannot end this guard */
    mt_piece_link(&cache->guarded, piece);
    mt_cache_unlock(cache);
    unsigned source = host ? mt_load(cache->host.source) : MT_NO_SOURCE;
    if (source == MT_SOURCE_LIBC) {
        /* A failure to mark is harmless, since the caller has promised to keep the pages mapped. */
        mark_for_hooks(piece);
        hint_shared(piece);
    } else if (source == MT_SOURCE_USERFAULTFD) {
        mark_for_userfaultfd(piece);
    }
    return guard;
}
