/* The libc source: hooks at the system-call sites of libc and ld.so that can change pages.
 *
 * A page is "marked" when a cache wants to hear of changes to it. A hooked call is "in flight" from
 * before it tests the marks until the kernel has returned. A call that touches marked pages
 * publishes an event (events.h) before entering the kernel. So if a cache marks pages and then
 * finds no overlapping call in flight, the cache is told in advance of every later change to those
 * pages. After publishing, the call clears the marks that caused the event. docs/hooks.md lists the
 * changes that bypass the hooks. Everything here is safe on any thread and needs no GIL. */
#ifndef MT_HOOKS_H
#define MT_HOOKS_H

#include "hook_marks.h"

typedef enum {
    MT_HOOKS_WATCHING,
    MT_HOOKS_BUSY, /* an overlapping call is in flight, or there is no room for the marks */
    MT_HOOKS_DEAF, /* not installed, or libc's code has been changed and must be tested again */
} mt_hooks_state;

/* Marks the pages under [first, last], and then looks for overlapping calls in flight. With `wait`,
 * it gives those calls a few milliseconds to end. It may call calloc. The caller must apply every
 * event that is published after this function begins, because a concurrent free clears the new
 * marks.
 *
 * With MT_MARK_ANSWER, events go to the channel MT_LIBC_ANSWERS. With MT_MARK_GUARD, which also
 * sets MT_MARK_ACCESS, events go to MT_LIBC. An event on a page that has both marks goes only to
 * MT_LIBC. */
mt_hooks_state mt_hooks_watch(mt_mark mark, uint64_t first, uint64_t last, bool wait);

/* An observer is a guard that goes on listening after a change. After this call, an MT_MAYBE_FREED
 * event clears MT_MARK_ACCESS and leaves MT_MARK_GUARD. */
void mt_hooks_expect_observers(void);
bool mt_hooks_have_observers(void);

/* A count of hooked calls. If two results are equal and not 0, no hooked call ran between them. The
 * result is 0 while a call is in flight, or while mt_hooks_deaf is true. */
uint64_t mt_hooks_calls(void);

/* Returns the pages of the latest hooked call, if that call was an mmap of readable, private,
 * anonymous memory and no other hooked call ran at the same time. A buffer is often used straight
 * after it is allocated, and this saves asking the kernel about the buffer's mapping. */
bool mt_hooks_newest_mapping(mt_range *pages, bool *writable);

#endif
