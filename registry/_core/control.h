/* Creating and freeing a registry, and the calls that end many regions. Each such call returns only
 * when the affected regions that have no leases are deregistered, by this thread or by another. */
#ifndef RG_CONTROL_H
#define RG_CONTROL_H

#include "keeps.h"

/* The caller then sets `registrar` and `settings`. NULL means out of memory. */
rg_registry *rg_new(memtype_cache *cache);
void rg_free(rg_registry *registry); /* it deregisters nothing */

/* `chain` is call->asked or call->incidental. The choice decides whether a failure to deregister
 * fails the call or is logged. If `chain` is NULL, rg_invalidate only marks the regions dead. */
void rg_invalidate(rg_registry *registry, rg_span span, rg_chain *chain, rg_call *call);
void rg_flush(rg_registry *registry, rg_chain *chain, rg_call *call);
void rg_close(rg_registry *registry, rg_call *call); /* it ends held regions too */

/* Ends a keep and gives up its handle. `call` is NULL in a finalizer. */
void rg_release_keep(rg_keep *keep, rg_call *call);
/* Call this before ending a keep that was made from a buffer object. Any region that is still
 * registered after the keep ends can then keep that object alive (see rg_buffers_of). Returns how
 * many references to `buffers` the regions have taken. */
uint64_t rg_offer_kept_buffers(rg_keep *keep, struct _object *buffers);

/* Ends up to `count` idle regions, because another registry has run out of resources. Returns true
 * if any region ended. */
bool rg_give_way(rg_registry *registry, uint64_t count, rg_call *call);

/* Finds the regions whose memory has been freed, and marks them dead. */
void rg_find_dead(rg_registry *registry, mt_purpose purpose);
/* Waits until a region is dead, the registry closes, or the time is up. */
void rg_await_dead(rg_registry *registry, uint64_t nanoseconds);

#endif
