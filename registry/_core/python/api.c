/* The functions behind memtype_registry.h. They run with or without the GIL. */
#include "binding.h"
#include "python/failure.h"

static int status_of(rg_call *call)
{
    rg_failure *failure = &call->failure;
    mt_gil gil;
    if (rg_went_well(call))
        return MEMTYPE_OK;
    if (failure->failed && failure->out_of_memory && !call->interrupt)
        return MEMTYPE_NO_MEMORY;
    if (!failure->object && !call->interrupt) {
        snprintf(mt_failure, sizeof mt_failure, "RegistrationError: %s%s%s", failure->text,
                 failure->code ? ": " : "", failure->code ? strerror(failure->code) : "");
        return MEMTYPE_FAILED;
    }
    if (!rg_cache->enter_python(&gil))
        return mt_fail_with(MT_EXITING);
    rg_raise(call);
    mt_fail();
    rg_cache->leave_python(gil);
    return MEMTYPE_FAILED;
}

static bool is_range(uint64_t address, uint64_t nbytes)
{
    return nbytes && address + (nbytes - 1) >= address;
}

static memtype_registry *api_registry(PyObject *object)
{
    if (object && PyObject_TypeCheck(object, rg_base_type) && ((Base *)object)->registry)
        return ((Base *)object)->registry;
    PyErr_SetString(PyExc_TypeError, "expected a registry.Registry");
    return NULL;
}

/* Leases. The lease that publishes a region has the lowest bit of `region` set. */

mt_inline bool publishes(const memtype_lease *lease) { return (uintptr_t)lease->region & 1; }

static rg_region *region_of(const memtype_lease *lease)
{
    return (rg_region *)((uintptr_t)lease->region & ~(uintptr_t)1);
}

mt_inline int hand_over(rg_region *region, uint64_t address, uint64_t nbytes, memtype_lease *out)
{
    *out = (memtype_lease){address,    nbytes,         address - rg_start(region),
                           region->id, region->handle, region->handle_value,
                           region};
    return MEMTYPE_OK;
}

typedef enum { TRY, ACQUIRE, PUBLISH } how;

static __attribute__((noinline)) int acquire(rg_registry *registry, uint64_t address,
                                             uint64_t nbytes, unsigned access, memtype_lease *out,
                                             how way)
{
    out->region = NULL;
    if (!is_range(address, nbytes) || access >= RG_MOST ||
        (way == PUBLISH && !(access & RG_REMOTE_BITS)))
        return MEMTYPE_INVALID;
    rg_request request = {address, address + (nbytes - 1), rg_needs(access),
                          .publish = way == PUBLISH};
    rg_call call;
    rg_begin_call(&call, false);
    rg_region *region = rg_acquire(registry, &request, way == TRY, &call);
    if (!region)
        return status_of(&call) ?: MEMTYPE_NONE;
    hand_over(region, address, nbytes, out);
    out->region = (void *)((uintptr_t)region | (way == PUBLISH));
    return MEMTYPE_OK;
}

mt_inline int acquire_plainly(rg_registry *registry, uint64_t address, uint64_t nbytes,
                              unsigned access, memtype_lease *out, how way)
{
    uint64_t end = address + nbytes;
    rg_region *region;
    if (mt_likely(!access && end > address && (region = rg_plain_hit(registry, address, end - 1))))
        return hand_over(region, address, nbytes, out);
    return acquire(registry, address, nbytes, access, out, way);
}

static int api_acquire(rg_registry *registry, uint64_t address, uint64_t nbytes, unsigned access,
                       memtype_lease *out)
{
    return acquire_plainly(registry, address, nbytes, access, out, ACQUIRE);
}

static int api_try_acquire(rg_registry *registry, uint64_t address, uint64_t nbytes,
                           unsigned access, memtype_lease *out)
{
    return acquire_plainly(registry, address, nbytes, access, out, TRY);
}

static int api_publish(rg_registry *registry, uint64_t address, uint64_t nbytes, unsigned access,
                       memtype_lease *out)
{
    return acquire(registry, address, nbytes, access, out, PUBLISH);
}

static int api_valid(rg_registry *Py_UNUSED(registry), const memtype_lease *lease)
{
    return lease->region && rg_test_lease(region_of(lease), lease->address, lease->nbytes,
                                          MT_FOR_VALID | MT_KEEP_GIL);
}

static int api_release_many(rg_registry *registry, memtype_lease *leases, size_t count)
{
    if (rg_is_inherited(registry))
        return MEMTYPE_INVALID;
    rg_call call;
    rg_begin_call(&call, false);
    for (memtype_lease *lease = leases; lease < leases + count; lease++) {
        if (lease->region)
            rg_release((rg_hold){region_of(lease), !publishes(lease), false}, &call);
        lease->region = NULL;
    }
    rg_finish(registry, &call);
    return status_of(&call);
}

/* Not inlined, so that the common release needs no stack frame. */
static __attribute__((noinline)) int finish_release(rg_registry *registry, rg_region *region,
                                                    uint64_t state)
{
    rg_call call;
    rg_begin_call(&call, false);
    rg_after_last_reference((rg_hold){region, 1, false}, state, &call);
    rg_finish(registry, &call);
    return status_of(&call);
}

static int api_release(rg_registry *registry, memtype_lease *lease)
{
    /* A fork makes a registry out of date, so one that is up to date needs no test for a fork.
     * Trying rg_is_up_to_date first is cheaper, because it reads only memory that the hit has just
     * read. */
    if (mt_unlikely(!lease->region || (!rg_is_up_to_date(registry) && rg_is_inherited(registry))))
        return MEMTYPE_INVALID;
    if (mt_unlikely(publishes(lease)))
        return api_release_many(registry, lease, 1);
    rg_region *region = lease->region;
    lease->region = NULL;
    uint64_t state = rg_drop_references(region, 1);
    return state ? finish_release(registry, region, state) : MEMTYPE_OK;
}

static int api_keys(rg_registry *registry, const memtype_lease *lease, memtype_keys *out)
{
    rg_region *region = region_of(lease);
    if (!region || rg_is_inherited(registry) || mt_load(registry->closed))
        return MEMTYPE_INVALID;
    if (!registry->settings.offers_keys)
        return MEMTYPE_NONE;
    if (!mt_load(region->has_keys)) { /* a registrar in Python is asked once for each region */
        mt_gil gil;
        /* A publication that is no longer valid may already have been deregistered. */
        if (publishes(lease) && !api_valid(registry, lease))
            return MEMTYPE_INVALID;
        if (!rg_cache->enter_python(&gil))
            return mt_fail_with(MT_EXITING);
        int status = rg_read_keys(region) ? MEMTYPE_OK : mt_fail();
        rg_cache->leave_python(gil);
        if (status)
            return status;
    }
    *out = region->keys;
    out->address += lease->offset;
    return MEMTYPE_OK;
}

static int api_acquire_many(rg_registry *registry, const memtype_range *ranges, size_t count,
                            unsigned access, memtype_lease *out)
{
    bool well_formed = access < RG_MOST;
    for (size_t i = 0; i < count; i++) {
        out[i] = (memtype_lease){.address = ranges[i].address, .nbytes = ranges[i].nbytes};
        well_formed &= !ranges[i].nbytes || is_range(ranges[i].address, ranges[i].nbytes);
    }
    if (!well_formed)
        return MEMTYPE_INVALID;
    rg_call call;
    rg_begin_call(&call, false);
    rg_batch batch = {ranges, count, .needs = rg_needs(access)};
    size_t group_count = 0;
    rg_group *groups = rg_acquire_many(registry, &batch, &group_count, &call);
    for (size_t group = 0, i = 0; group < group_count; group++)
        for (; i < groups[group].end; i++)
            if (groups[group].region)
                hand_over(groups[group].region, ranges[i].address, ranges[i].nbytes, &out[i]);
    free(groups);
    return status_of(&call);
}

/* The rest */

static int api_keep(rg_registry *registry, uint64_t address, uint64_t nbytes, rg_keep **out)
{
    *out = NULL;
    if (!is_range(address, nbytes))
        return MEMTYPE_INVALID;
    rg_call call;
    rg_begin_call(&call, false);
    *out = rg_new_keep(registry, (rg_span){address, address + (nbytes - 1)}, &call);
    return status_of(&call);
}

static int api_end_keep(rg_registry *registry, rg_keep *keep)
{
    if (!keep || keep->registry != registry || rg_is_inherited(registry))
        return MEMTYPE_INVALID;
    rg_call call;
    rg_begin_call(&call, false);
    rg_release_keep(keep, &call);
    return status_of(&call);
}

static int api_invalidate(rg_registry *registry, uint64_t address, uint64_t nbytes)
{
    if (nbytes && !is_range(address, nbytes))
        return MEMTYPE_INVALID;
    rg_call call;
    rg_begin_call(&call, false);
    if (rg_require_open(registry, &call) && nbytes)
        rg_invalidate(registry, (rg_span){address, address + (nbytes - 1)}, &call.asked, &call);
    return status_of(&call);
}

static int api_flush(rg_registry *registry)
{
    rg_call call;
    rg_begin_call(&call, false);
    if (rg_require_open(registry, &call))
        rg_flush(registry, &call.asked, &call);
    return status_of(&call);
}

static int api_on_drop(rg_registry *registry, void (*callback)(void *, const memtype_region *),
                       void *context)
{
    if (rg_is_inherited(registry))
        return MEMTYPE_INVALID;
    rg_lock(registry);
    registry->on_drop.function = callback;
    registry->on_drop.context = context;
    rg_unlock(registry);
    return MEMTYPE_OK;
}

const memtype_registry_api rg_api = {
    .version = MEMTYPE_REGISTRY_API_VERSION,
    .registry = api_registry,
    .acquire = api_acquire,
    .try_acquire = api_try_acquire,
    .valid = api_valid,
    .release = api_release,
    .error = mt_last_failure,
    .keep = api_keep,
    .end_keep = api_end_keep,
    .invalidate = api_invalidate,
    .flush = api_flush,
    .publish = api_publish,
    .acquire_many = api_acquire_many,
    .release_many = api_release_many,
    .on_drop = api_on_drop,
    .keys = api_keys,
};
