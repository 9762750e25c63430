/* A guard says whether the pages under a range are still the ones that it was made for. A guard
 * consists of pieces, one for each mapping or allocation. Each piece has a "proof": the means by
 * which a change to that piece is noticed.
 *
 * A cache keeps all pieces in one set of intervals, and applying a change ends the overlapping
 * guards at once. So most guards need no test beyond applying the events that have come.
 *
 * The cache's lock is held in every call here. */
#ifndef MT_PIECES_H
#define MT_PIECES_H

#include "linux/files.h"
#include "ranges/intervals.h"
#include "services.h"

/* Proofs, as bits. */
enum {
    MT_BY_ENTRY = 1,       /* an MT_RECORDED or MT_WATCHED entry (cache.h) covers the piece */
    MT_BY_EVENTS = 2,      /* a host source reports a change before it happens */
    MT_BY_USERFAULTFD = 4, /* reports can be late, so a test first waits for unmaps in flight */
    MT_BY_FILE = 8,        /* the libc source, and a mark on the mapped file */
    MT_BY_STAMP = 16,      /* the driver still gives the same id */
    MT_BY_HOST_KEEP = 32,  /* the caller's promise, until a free is seen */
    MT_BY_DEVICE_KEEP = 64,
};
#define MT_BY_HOST_SOURCE (MT_BY_EVENTS | MT_BY_USERFAULTFD | MT_BY_FILE)
#define MT_BY_KEEP (MT_BY_HOST_KEEP | MT_BY_DEVICE_KEEP)
#define MT_BY_ANYTHING 127

typedef struct {
    mt_interval span;
    struct memtype_guard *guard;
    uint8_t proof;
    bool linked;           /* whether it is in the cache's set; guarded by the cache's lock */
    _Atomic uint8_t marks; /* a bit for each mark (linux/hook_marks.h) set on the piece's pages */
    union {
        struct {
            uint64_t id;
            uint16_t kind;
            uint8_t driver;
            bool counted;                /* as MT_COUNTED */
            _Atomic uint32_t checked_in; /* an epoch */
            _Atomic uint64_t swept_at;   /* see mt_sweep_is_due */
        } stamp;
        mt_file_mark *file;
        struct mt_watch *watch;
    };
} mt_piece;

typedef struct memtype_guard {
    memtype_cache *cache;
    _Atomic bool ended;
    bool changed;           /* a change was reported, which ends any guard that is not partial */
    bool doubted;           /* it has been told MT_PAGES_DOUBTED */
    bool partial, observes; /* as in mt_guard_terms */
    /* The guard relies on the hooks although a loaded library may bypass them. Only
     * mt_guard_terms.promised allows that. */
    bool promised;
    unsigned traits;
    size_t count;
    mt_piece **pieces; /* in order, each touching the next */
    void (*notify)(void *context, mt_news news, uint64_t first, uint64_t last);
    void *context;
    struct _object *object; /* the memtype.Guard, if there is one */
    /* From the lowest to the highest byte that is known to have been freed; under the lock. */
    struct {
        bool any;
        uint64_t first, last;
    } freed;
    /* To save allocations, a guard's first piece is stored in `first_piece`. While there is no
     * second piece, `only` serves as the `pieces` array. */
    mt_piece *only, first_piece;
} mt_guard;

void mt_piece_link(mt_intervals *set, mt_piece *piece);
void mt_piece_unlink(mt_intervals *set, mt_piece *piece);

/* Reports a change to [first, last] to the piece's guard. Any news but MT_PAGES_DOUBTED ends the
 * guard, unless the guard is partial. */
void mt_piece_tell(mt_intervals *set, mt_piece *piece, uint64_t first, uint64_t last, mt_news news);

/* Gives the news to each guard that has a piece in [first, last] with one of these proofs. */
void mt_pieces_tell(mt_intervals *set, uint64_t first, uint64_t last, unsigned proofs,
                    mt_news news);

/* Finds a piece at `address` that only the hooks watch, and whose guard has seen no change. Stores
 * the address of the piece's last byte. */
bool mt_pieces_find_hooked(const mt_intervals *set, uint64_t address, uint64_t *last);

/* Ends the guards that rest on this stamp. */
void mt_pieces_end_stamp(mt_intervals *set, uint64_t first, uint64_t last, unsigned driver,
                         uint64_t id);

/* Call this when the host events from `cursor` on have been overwritten. It uses the marks to work
 * out which pages those events concerned, and tells only the guards on those pages. */
void mt_pieces_recover(mt_intervals *set, uint64_t cursor);

#endif
