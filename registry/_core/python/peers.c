/* Lists the regions that are open to peers, for registrars such as Nixl that send keys to peers
 * themselves. */
#include "binding.h"

/* Lock held. */
static bool is_open_to_peers(const rg_region *region)
{
    return (region->phase == RG_SERVING || region->phase == RG_RETIRED) && region->registered &&
           region->for_peers;
}

PyObject *rg_remote_handles(Base *self, PyObject *Py_UNUSED(unused))
{
    rg_registry *registry = self->registry;
    PyObject *handles = PyList_New(0);
    if (!registry->python || rg_is_inherited(registry))
        return handles;
    for (uint32_t slot = registry->regions.used; handles && slot; slot--) {
        rg_region *region = rg_slot(registry, slot);
        rg_lock(registry);
        PyObject *handle = is_open_to_peers(region) ? Py_XNewRef(region->handle) : NULL;
        if (handle)
            rg_observe(region);
        rg_unlock(registry);
        if (!handle)
            continue;
        bool valid = rg_valid(region, region->first, region->last - region->first + 1);
        rg_stop_observing(region);
        if (valid && PyList_Append(handles, handle))
            Py_CLEAR(handles);
        Py_DECREF(handle);
    }
    return handles;
}
