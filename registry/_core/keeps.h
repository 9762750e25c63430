/* A keep is the caller's promise that some pages stay mapped. Regions inside a keep are cached even
 * if the cache cannot detect a free of their pages. They end when the keep ends. */
#ifndef RG_KEEPS_H
#define RG_KEEPS_H

#include "call.h"

typedef struct memtype_keep {
    mt_interval place;
    rg_registry *registry;
    uint64_t id;
    /* Ends the keep if the cache sees a free of its pages. The cache may not see every free. */
    memtype_guard *guard;
    /* A second guard, of the kind that a region outside a keep has; or NULL. Holding it makes the
     * cache watch the pages for frees. Sweeps test it, to find frees that make no event. */
    memtype_guard *watch;
    bool live, freed;
    /* 1 for the caller's handle, plus 1 for each sweep (see sweep.h) that is testing the keep. */
    unsigned users;
    rg_link link, sweep;
} rg_keep;

rg_keep *rg_new_keep(rg_registry *registry, rg_span span, rg_call *call);
void rg_drop_keep(rg_keep *keep); /* drops one user, and frees the keep after the last */

/* Lock held. Retires the keep's regions. `lost` and `chain` are as in rg_outdate. */
void rg_end_keep(rg_keep *keep, const rg_span *lost, rg_chain *chain);

/* Visits the pending, serving and retired regions under a keep. Retiring a region moves it into the
 * set RG_NOT_SERVING, so that set is visited first, and no region is visited twice. */
#define RG_EACH_KEPT(node, keep)                                                                   \
    for (int set = RG_SETS; set--;)                                                                \
        MT_EACH_OVERLAPPING(node, &keep->registry->sets[set], keep->place.first, keep->place.last) \
            if (MT_CONTAINER(node, rg_region, place)->keep_id == keep->id)

#endif
