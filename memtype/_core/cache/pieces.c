#include "pieces.h"

#include "events.h"
#include "linux/hook_flights.h"
#include "linux/hooks.h"

static mt_piece *piece_of(mt_interval *node) { return MT_CONTAINER(node, mt_piece, span); }

void mt_piece_link(mt_intervals *set, mt_piece *piece)
{
    mt_intervals_add(set, &piece->span);
    piece->linked = true;
}

void mt_piece_unlink(mt_intervals *set, mt_piece *piece)
{
    if (piece->linked)
        mt_intervals_remove(set, &piece->span);
    piece->linked = false;
}

static void note_freed(mt_guard *guard, uint64_t first, uint64_t last)
{
    if (!guard->freed.any || first < guard->freed.first)
        guard->freed.first = first;
    if (!guard->freed.any || last > guard->freed.last)
        guard->freed.last = last;
    guard->freed.any = true;
}

void mt_piece_tell(mt_intervals *set, mt_piece *piece, uint64_t first, uint64_t last, mt_news news)
{
    mt_guard *guard = piece->guard;
    bool whole = first <= piece->span.first && piece->span.last <= last;
    first = first > piece->span.first ? first : piece->span.first;
    last = last < piece->span.last ? last : piece->span.last;
    if (news == MT_PAGES_GONE) {
        note_freed(guard, first, last);
        /* Unlink the piece, so that later changes need not visit it. The piece stays linked only if
         * part of it remains and its guard wants to hear of further changes. */
        if (whole || !(guard->partial || guard->observes))
            mt_piece_unlink(set, piece);
    }
    /* Notify first: a thread that sees `ended` may assume that the owner has been told. */
    if (guard->notify)
        guard->notify(guard->context, news, first, last);
    guard->doubted |= news == MT_PAGES_DOUBTED;
    guard->changed |= news != MT_PAGES_DOUBTED;
    if (guard->changed && !guard->partial)
        mt_store(guard->ended, true);
}

void mt_pieces_tell(mt_intervals *set, uint64_t first, uint64_t last, unsigned proofs, mt_news news)
{
    if (set->root)
        MT_EACH_OVERLAPPING(node, set, first, last)
            if (piece_of(node)->proof & proofs)
                mt_piece_tell(set, piece_of(node), first, last, news);
}

bool mt_pieces_find_hooked(const mt_intervals *set, uint64_t address, uint64_t *last)
{
    MT_EACH_OVERLAPPING(node, set, address, address) {
        mt_piece *piece = piece_of(node);
        if (piece->proof & (MT_BY_EVENTS | MT_BY_FILE) && !piece->guard->changed &&
            !piece->guard->observes && !piece->guard->promised) {
            *last = node->last;
            return true;
        }
    }
    return false;
}

void mt_pieces_end_stamp(mt_intervals *set, uint64_t first, uint64_t last, unsigned driver,
                         uint64_t id)
{
    MT_EACH_OVERLAPPING(node, set, first, last) {
        mt_piece *piece = piece_of(node);
        if (piece->proof == MT_BY_STAMP && piece->stamp.id == id && piece->stamp.driver == driver)
            mt_piece_tell(set, piece, first, last, MT_PAGES_GONE);
    }
}

/* If the piece marked its pages with `mark`, reports each run of pages that no longer has the
 * mark. */
static void tell_of_gaps(mt_intervals *set, mt_piece *piece, mt_mark mark, mt_news news)
{
    if (!(mt_load(piece->marks) & 1u << mark))
        return;
    mt_range rest = {piece->span.first, piece->span.last + 1}, gap;
    for (; piece->linked && rest.start < rest.end && mt_marks_find_gap(mark, rest, &gap);
         rest.start = gap.end)
        mt_piece_tell(set, piece, gap.start, gap.end - 1, news);
}

/* Works out from the marks whether the overwritten events concerned this piece. A source clears a
 * mark on the pages of each event, and mt_marks_set does not set that mark again until all caches
 * have applied the event. So a page that still has its marks was in none of those events. */
static void recover(mt_intervals *set, mt_piece *piece, uint64_t cursor)
{
    mt_news unsure = piece->proof == MT_BY_HOST_KEEP ? MT_PAGES_DOUBTED : MT_PAGES_UNKNOWN;
    /* A hook clears the marks only after it has published its event, so wait for the hooked calls
     * that are under way. */
    if (!mt_load(piece->marks) || piece->span.last >= MT_USUAL_TOP ||
        !mt_flights_ended((mt_range){piece->span.first, piece->span.last + 1}, true)) {
        mt_piece_tell(set, piece, 0, UINT64_MAX, unsure);
        return;
    }
    bool certain = mt_events_are_certain(cursor);
    tell_of_gaps(set, piece, MT_MARK_GUARD, certain ? MT_PAGES_GONE : MT_PAGES_UNKNOWN);
    bool only_mprotect = certain || !mt_hooks_have_observers();
    tell_of_gaps(set, piece, MT_MARK_ACCESS, only_mprotect ? MT_PAGES_DOUBTED : MT_PAGES_UNKNOWN);
    /* MT_MARK_USERFAULTFD is also cleared when userfaultfd stops watching a mapping. So a page that
     * lacks this mark may not have been freed. */
    tell_of_gaps(set, piece, MT_MARK_USERFAULTFD, unsure);
}

void mt_pieces_recover(mt_intervals *set, uint64_t cursor)
{
    MT_EACH_OVERLAPPING(node, set, 0, UINT64_MAX)
        if (piece_of(node)->proof & (MT_BY_HOST_SOURCE | MT_BY_HOST_KEEP))
            recover(set, piece_of(node), cursor);
}
