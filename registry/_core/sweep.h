/* A "sweep" tests regions and keeps whose memory can be freed without an event, as GPU memory can.
 * Without sweeps, a region would hold freed memory until someone happened to ask for the same
 * address. A sweep marks the stale regions that it finds as dead. Call these functions without the
 * registry's lock. */
#ifndef RG_SWEEP_H
#define RG_SWEEP_H

#include "registry.h"

#define RG_ALL UINT64_MAX

/* Tests the next `most` regions, and as many keeps. */
void rg_sweep(rg_registry *registry, uint64_t most, mt_purpose purpose);
/* A sweep that is cheap enough for a hit. It tests only one byte of the next region, because
 * testing a whole region takes longer the more mappings the region spans. */
void rg_sweep_at_hit(rg_registry *registry, uint64_t turn, bool may_take_gil);
/* Tests the regions in a span. Call this before registering the span, because a stale region there
 * could confuse the registrar. */
void rg_sweep_span(rg_registry *registry, rg_span span);

#endif
