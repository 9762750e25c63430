/* The userfaultfd source: the kernel reports unmaps of watched mappings to one reader thread, which
 * publishes them (events.h). Unless it says otherwise, a function here is safe on any thread and
 * needs no GIL. */
#ifndef MT_USERFAULTFD_H
#define MT_USERFAULTFD_H

#include "userfaultfd_reader.h"

/* One use of a watched mapping. */
struct mt_watch;

/* Watches a mapping, and confirms that the page containing `address` is watched. Returns NULL, or
 * the reason for a refusal as text that lasts as long as the process. The last page of the brk heap
 * is not watched unless it contains `address`. So query the mapping again afterwards, and rely only
 * on the range that both queries return. */
const char *mt_userfaultfd_watch(const mt_mapping *mapping, uint64_t address,
                                 struct mt_watch **out);

/* Ends a watch. When a mapping's last watch ends, the mapping is unregistered from the userfaultfd.
 * The call is safe in a forked child, after the memory has gone, and on NULL. It calls free(). */
void mt_userfaultfd_unwatch(struct mt_watch *watch);

/* A barrier against unmaps in progress. The kernel can let another thread map an address again
 * before the event for the address's unmap is queued. So this waits until mt_events_head covers
 * every unmap that has taken effect on the watch, or on any watch if `watch` is NULL. It returns
 * false if the wait takes more than about a millisecond, or five seconds with `patient`. It takes
 * no lock. */
bool mt_userfaultfd_settle(const struct mt_watch *watch, bool patient);

/* Like mt_userfaultfd_watch, but for a cached answer of `detect`. Nothing releases such an answer,
 * so these watches all last until mt_userfaultfd_uncover. */
const char *mt_userfaultfd_cover(const mt_mapping *mapping, uint64_t address);
void mt_userfaultfd_uncover(void);

#endif
