/* A "sweep" tests regions and keeps whose memory can be freed without an event, as GPU memory can.
 * Without sweeps, a region would hold freed memory until someone happened to ask for the same
 * address. A sweep marks the stale regions that it finds as dead. The lock is not held. */
#ifndef RG_SWEEP_H
#define RG_SWEEP_H

#include "registry.h"

#define RG_ALL UINT64_MAX

/* Tests the next `most` regions, and as many keeps. */
void rg_sweep(rg_registry *registry, uint64_t most, mt_purpose purpose);
/* Tests one byte of one region, so that a region of many mappings costs no more than any other. */
void rg_sweep_at_hit(rg_registry *registry, uint64_t turn, bool may_take_gil);
/* Tests the regions in a span. Call this before registering the span, because a stale region there
 * could confuse the registrar. */
void rg_sweep_span(rg_registry *registry, rg_span span);

#endif
