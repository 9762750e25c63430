/* Sets of marked pages, which a source tests and clears without a lock. hooks.h says how the hooks
 * use them. Every access is sequentially consistent: hooks.c relies on that. */
#ifndef MT_HOOK_MARKS_H
#define MT_HOOK_MARKS_H

#include "hook_code.h"

/* The kinds of mark. Each of the first four requests an event when the page next changes in a
 * certain way. */
typedef enum {
    MT_MARK_ANSWER,      /* a cache has an entry for the page; cleared by any hooked change */
    MT_MARK_GUARD,       /* a guard depends on the page; cleared by a hooked free */
    MT_MARK_ACCESS,      /* a guard depends on the page; cleared by mprotect */
    MT_MARK_USERFAULTFD, /* a guard depends on the page; cleared by a userfaultfd event */
    MT_MARK_SEARCHED,    /* scanned for system calls; cleared when new code is mapped there */
    MT_MARK_SHARED,      /* the page may be in a shared mapping, which MADV_DONTNEED cannot free */
    MT_MARKS,
} mt_mark;

/* Marks the pages of a range, and may call calloc. Returns false if there is no memory for the
 * marks, or the range is larger than 4 TiB.
 *
 * MT_MARK_ANSWER uses a single bit for each whole block of 16 MiB in the range. Only a change that
 * covers the whole block clears that bit. So pages may stay marked after they have changed, but the
 * only cost is needless events. */
bool mt_marks_set(mt_mark mark, mt_range range);

/* Sets a callback, which mt_marks_set runs just before setting a guard's mark on a page that lacks
 * the mark. The callback never runs on two threads at once. */
void mt_marks_before_setting(void (*function)(void));

/* `sets` has the bit `1 << mark` for each kind of mark. mt_marks_test returns the bits of `sets`
 * whose mark is on at least one page of the range. Pages above MT_USUAL_TOP count as having every
 * mark. */
unsigned mt_marks_test(unsigned sets, mt_range range);
void mt_marks_clear(unsigned sets, mt_range range);

/* Finds the lowest run of pages that lack a mark. The mark must not be MT_MARK_ANSWER, and the
 * range must lie below MT_USUAL_TOP. */
bool mt_marks_find_gap(mt_mark mark, mt_range range, mt_range *gap);

#endif
