/* The queues of idle regions, least recently used first. The lock is held.
 *
 * A hit takes no lock, so it cannot remove a region from its queue. Code that dequeues the oldest
 * region must therefore check that the region is still idle, and has not been used since it was
 * queued. */
#ifndef RG_IDLE_H
#define RG_IDLE_H

#include "registry.h"

/* If idle regions hold less memory than this, deregistering after a free can wait for the next
 * call. */
#define RG_LITTLE_MEMORY (64ull << 20)

/* The bytes that the region keeps from being freed. A region on part of a GPU allocation holds the
 * whole allocation. */
uint64_t rg_memory_of(const rg_region *region);

void rg_enqueue(rg_region *region);
void rg_dequeue(rg_region *region); /* if it is queued */

/* The oldest region in the queues up to and including `last_queue`, or NULL. */
rg_region *rg_oldest(rg_registry *registry, unsigned last_queue);
/* If a limit is exceeded, returns the oldest region that counts towards it. Otherwise NULL. */
rg_region *rg_oldest_over_limit(rg_registry *registry);

bool rg_is_too_large(rg_region *region); /* whether it exceeds the idle limit by itself */

/* Asks for a thread that ends dead regions. rg_start_thread_if_wanted starts it. */
void rg_want_thread(rg_registry *registry);
void rg_want_thread_if_large(rg_registry *registry);

#endif
