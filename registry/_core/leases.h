/* Acquiring, testing and releasing a lease. The bindings for Python and C only convert arguments
 * and results. */
#ifndef RG_LEASES_H
#define RG_LEASES_H

#include "ending.h"
#include "hit.h"

/* Returns a region with a reference for the caller, or a publication if the request asks for one.
 * Returns NULL after a failure. With `hit_only`, no registrar is called, and NULL with no failure
 * means a miss. */
rg_region *rg_acquire(rg_registry *registry, rg_request *request, bool hit_only, rg_call *call);

/* Ends the dead regions, as every acquire does first. */
mt_inline bool rg_before_acquiring(rg_registry *registry, rg_call *call)
{
    if (rg_sync(registry) && mt_unlikely(mt_load(registry->has_dead)))
        rg_end_dead(registry, &call->incidental, call);
    return rg_went_well(call);
}

/* Whether the given bytes of a lease or publication are still backed by the registered pages. */
bool rg_test_lease(rg_region *region, uint64_t address, uint64_t nbytes, mt_purpose purpose);

mt_inline bool rg_valid(rg_region *region, uint64_t address, uint64_t nbytes)
{
    return rg_test_lease(region, address, nbytes, MT_FOR_VALID);
}

/* What one caller holds on one region. */
typedef struct {
    rg_region *region;
    uint64_t references; /* 0 for the publisher */
    /* The caller has the object that owns the memory, and can pass it to the region to keep alive.
     * See rg_wants_buffers. */
    bool has_buffer;
} rg_hold;

/* The rest of rg_release, for a `state` that rg_drop_references returned. */
void rg_after_last_reference(rg_hold hold, uint64_t state, rg_call *call);

/* Releases a hold, and claims the region if this release ends the region. If this returns true, the
 * caller must call rg_finish. A finalizer must not call the registrar, so it passes NULL for
 * `call`. */
mt_inline bool rg_release(rg_hold hold, rg_call *call)
{
    uint64_t state = hold.references ? rg_drop_references(hold.region, hold.references) : RG_FINAL;
    if (state)
        rg_after_last_reference(hold, state, call);
    return state;
}

/* Whether the memory must stay allocated while this region is registered. Otherwise the
 * registration would apply to the next allocation at that address. A remote region would give peers
 * access to that allocation. With `holds_owner`, calls on it could fail, as madvise does after
 * mlock. */
mt_inline bool rg_needs_buffer(const rg_region *region)
{
    return rg_is_remote(region) || region->registry->settings.holds_owner;
}

/* Call these two after a release and its rg_finish. A region "wants" the released buffers if it is
 * due to end but is still registered. The region holds the buffers in one Python object, and drops
 * that object after the deregistration. */
bool rg_wants_buffers(rg_region *region, uint64_t id);
/* Returns the Python object that holds the region's buffers, or NULL if the region wants no
 * buffers. A region that has no such object yet takes ownership of `fresh`. */
struct _object *rg_buffers_of(rg_region *region, uint64_t id, struct _object *fresh);

#endif
