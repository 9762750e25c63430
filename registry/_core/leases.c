#include "leases.h"

#include "idle.h"
#include "losses.h"
#include "miss.h"

rg_region *rg_acquire(rg_registry *registry, rg_request *request, bool hit_only, rg_call *call)
{
    if (!hit_only && !rg_before_acquiring(registry, call))
        return NULL;
    bool may_take_gil = !hit_only || call->from_python;
    rg_region *region = request->publish ? NULL : rg_hit(registry, request, may_take_gil);
    if (region)
        return region;
    if (hit_only)
        return rg_require_open(registry, call), NULL;
    region = rg_miss(registry, request, call);
    if (region && call->interrupt) {
        rg_release((rg_hold){region, !request->publish, false}, call);
        rg_finish(registry, call);
        return NULL;
    }
    return region;
}

bool rg_test_lease(rg_region *region, uint64_t address, uint64_t nbytes, mt_purpose purpose)
{
    rg_registry *registry = region->registry;
    rg_span span = {address, address + (nbytes - 1)};
    if (!rg_sync(registry))
        return false;
    if (!(region->traits & MT_NEEDS_TEST) && !(mt_load(region->state) & RG_LOST))
        return true;
    /* The test can run Python, which lets another thread release the lease. Observing the region
     * keeps its struct and its guard alive meanwhile. */
    rg_observe(region);
    bool valid = rg_test(region, span.first, span.last, purpose) == MT_HOLDS;
    rg_lock(registry);
    /* A publication that loses any page is deregistered whole, even while it has leases. So also
     * test that the region is still serving or retired. */
    valid = valid && region->phase <= RG_RETIRED && !rg_has_loss(region, span);
    rg_unlock(registry);
    rg_stop_observing(region);
    return valid;
}

/* Whether a release leaves a deregistration to the background thread. */
static bool may_defer(rg_registry *registry)
{
    return registry->settings.background && !mt_load(registry->closed);
}

void rg_after_last_reference(rg_hold hold, uint64_t state, rg_call *call)
{
    rg_region *region = hold.region;
    rg_registry *registry = region->registry;
    rg_lock(registry);
    bool is_pressing = state & RG_FINAL && rg_needs_buffer(region);
    /* Deregistering a remote region can be put off if the region keeps the buffer alive meanwhile.
     * With `holds_owner` it cannot be put off, because the registration affects other code: for
     * example, mlock makes madvise fail. */
    bool can_wait = !is_pressing || (hold.has_buffer && !registry->settings.holds_owner);
    rg_chain *own = !call || (can_wait && may_defer(registry)) ? NULL : &call->asked;
    rg_chain *evicted = !call || may_defer(registry) ? NULL : &call->incidental;
    if (hold.references)
        rg_settle(region, state, own, evicted);
    else
        rg_unpublish(region, own);
    if (is_pressing && own)
        rg_await_if_taken(region, call);
    if (is_pressing && !call)
        rg_want_thread(registry);
    rg_unlock(registry);
    rg_start_thread_if_wanted(registry);
}

/* Lock held. A local region that still has leases needs no buffers, because those leases keep its
 * memory alive. */
static bool wants_buffers(const rg_region *region, uint64_t id)
{
    uint64_t state = mt_load(region->state);
    return region->id == id && (region->registered || region->phase == RG_STUCK) &&
           !region->published && state & (RG_NO_HITS | RG_FINAL) &&
           (rg_is_remote(region) || !(state & RG_REFERENCES) || region->phase > RG_RETIRED);
}

bool rg_wants_buffers(rg_region *region, uint64_t id)
{
    rg_lock(region->registry);
    bool wants = wants_buffers(region, id);
    rg_unlock(region->registry);
    return wants;
}

struct _object *rg_buffers_of(rg_region *region, uint64_t id, struct _object *fresh)
{
    rg_lock(region->registry);
    struct _object *buffers = NULL;
    if (wants_buffers(region, id))
        buffers = region->buffers = region->buffers ?: fresh;
    rg_unlock(region->registry);
    return buffers;
}
