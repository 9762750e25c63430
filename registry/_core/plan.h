/* Decides which bytes to register for a request. The lock is held. */
#ifndef RG_PLAN_H
#define RG_PLAN_H

#include "keeps.h"

#define RG_MOST_MERGED 32

/* How much more than the request a plan may cover. Only the widest merges other regions. */
typedef enum { RG_NARROW, RG_WIDER, RG_WIDEST } rg_width;

typedef struct {
    rg_span span; /* the bytes to serve; the registration rounds them out to the alignment */
    unsigned grants;
    uint64_t credit;
    rg_keep *keep;    /* or NULL; good only while the lock is held */
    bool wide;        /* more than the request needs, so there is a narrower plan to fall back on */
    bool speculative; /* covers bytes that neither the request nor its batch asks for */
    unsigned merged_count;
    rg_region *merged[RG_MOST_MERGED]; /* the neighbours that the new region replaces */
} rg_plan;

void rg_make_plan(rg_registry *registry, const rg_request *request, unsigned grants, rg_width width,
                  rg_plan *out);
/* Call this when a wide plan has failed. It resets the array's budget for growth, and stops the
 * request from covering the rest of its batch. */
void rg_plan_failed(rg_registry *registry, rg_request *request);
/* Retires the regions that the new `region` makes redundant. Returns true if there were any. */
bool rg_absorb(rg_region *region, rg_chain *chain);

#endif
