/* The libc source: hooks at the system-call sites of libc and ld.so that can change pages.
 *
 * A cache "marks" the pages whose changes it wants to hear of. Before entering the kernel, a hooked
 * call tests its pages for marks. If it finds any, it publishes an event (events.h) and then clears
 * those marks. The call is "in flight" during all of that, and until the kernel has returned. So if
 * a cache marks pages and then finds no overlapping call in flight, the cache is told in advance of
 * every later change to those pages. The one exception is a shmat that rounds its length up to huge
 * pages (hook_changes.c): the extra pages are reported just before that call returns.
 *
 * docs/hooks.md lists the changes that bypass the hooks. Everything here is safe on any thread and
 * needs no GIL. */
#ifndef MT_HOOKS_H
#define MT_HOOKS_H

#include "hook_marks.h"

typedef enum {
    MT_HOOKS_WATCHING,
    MT_HOOKS_BUSY, /* an overlapping call is in flight, or there is no room for the marks */
    MT_HOOKS_DEAF, /* not installed, or libc's code has been changed and must be tested again */
} mt_hooks_state;

/* Marks the pages under [first, last], and then looks for overlapping calls in flight. With `wait`,
 * it gives those calls a few milliseconds to end. It may call calloc. Another thread's free can
 * clear the new marks even before this function returns, and that free's event is then the only
 * sign. So the caller must apply every event published after this function begins.
 *
 * With MT_MARK_ANSWER, events go to the channel MT_LIBC_ANSWERS. With MT_MARK_GUARD, which also
 * sets MT_MARK_ACCESS, events go to MT_LIBC. An event on a page that has both marks goes only to
 * MT_LIBC. */
mt_hooks_state mt_hooks_watch(mt_mark mark, uint64_t first, uint64_t last, bool wait);

/* An observer is a guard that goes on listening after a change. Call this before marking an
 * observer's pages. From then on, an MT_MAYBE_FREED event leaves MT_MARK_GUARD set, so that a later
 * free is still reported. The event clears MT_MARK_ACCESS instead. */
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
