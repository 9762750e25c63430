/* The userfaultfd source: the kernel reports unmaps of watched mappings to one reader thread, which
 * writes them to the ring of events (events.h). Unless it says otherwise, a function here is safe
 * on any thread and needs no GIL. */
#ifndef MT_USERFAULTFD_H
#define MT_USERFAULTFD_H

#include "userfaultfd_reader.h"

/* One use of a watched mapping. */
struct mt_watch;

/* Watches a mapping, and confirms that the page containing `address` is watched. Returns NULL, or
 * the reason for a refusal as text that lasts as long as the process.
 *
 * The watch may not cover all of `mapping`: the last page of the brk heap is left out unless it
 * contains `address`. The kernel splits an unwatched part off as a separate mapping. So look the
 * mapping up again after this call, and rely only on the range that it had both before and
 * after. */
const char *mt_userfaultfd_watch(const mt_mapping *mapping, uint64_t address,
                                 struct mt_watch **out);

/* Ends a watch. When a mapping's last watch ends, the mapping is unregistered from the userfaultfd.
 * The call is safe in a forked child, after the memory has gone, and on NULL. It calls free(). */
void mt_userfaultfd_unwatch(struct mt_watch *watch);

/* A barrier against unmaps in progress. The kernel can let another thread map an address again
 * before it queues the event for that address's unmap. So this waits until every unmap of the
 * watch's memory that has already happened is counted in mt_events_head. If `watch` is NULL, it
 * waits for those of all watched memory. It returns false if the wait takes more than about a
 * millisecond, or five seconds with `patient`. It takes no lock. */
bool mt_userfaultfd_settle(const struct mt_watch *watch, bool patient);

/* Like mt_userfaultfd_watch, but for a cached answer of `detect`. Nothing releases such an answer,
 * so these watches all last until mt_userfaultfd_uncover. */
const char *mt_userfaultfd_cover(const mt_mapping *mapping, uint64_t address);
void mt_userfaultfd_uncover(void);

#endif
