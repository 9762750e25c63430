/* acquire, try_acquire and publish. */
#include "binding.h"
#include "python/numbers.h"

enum { NBYTES, ACCESS, HINT, SPAN, WAIT, KEYWORDS };
static const char *const keywords[KEYWORDS] = {"nbytes", "access", "hint", "span", "wait"};

typedef enum { TRY, ACQUIRE, PUBLISH } how;

static bool take_keywords(PyObject *const *values, PyObject *names, Py_ssize_t count,
                          PyObject **options)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(names); i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        int which = count == 2 ? ACCESS : NBYTES;
        while (which < KEYWORDS && PyUnicode_CompareWithASCIIString(name, keywords[which]))
            which++;
        if (which == KEYWORDS)
            return PyErr_Format(PyExc_TypeError, "unexpected keyword argument %R", name);
        options[which] = values[i];
    }
    return true;
}

void rg_count_wait(rg_registry *registry, const mt_waiter *waiter)
{
    if (!waiter->nanoseconds || rg_is_inherited(registry))
        return;
    rg_counts *counts = &registry->stats.counts;
    rg_lock(registry);
    counts->waits++;
    counts->wait_nanoseconds += waiter->nanoseconds;
    counts->default_wait_nanoseconds += waiter->how == Py_True ? waiter->nanoseconds : 0;
    rg_unlock(registry);
}

void rg_take_back(PyObject *leases, PyCFunction exit)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *result = exit(leases, NULL);
    Py_DECREF(leases);
    if (result) {
        Py_DECREF(result);
        PyErr_Restore(type, value, traceback);
    } else {
        /* The release was interrupted, or failed to deregister. Raise its exception instead. */
        Py_XDECREF(type);
        Py_XDECREF(value);
        Py_XDECREF(traceback);
    }
}

/* Returns the lease once the GPU work queued on its memory is done. The wait comes last, so that
 * the registration overlaps with the GPU work. `buffer` is NULL for a bare address. */
static PyObject *after_work(Lease *lease, const mt_buffer *buffer, PyObject *wait, how way)
{
    mt_waiter waiter;
    mt_begin_waiting(&waiter, wait, way != TRY);
    int ready = rg_cache->buffers->wait(&waiter, buffer, lease->record.answer.kind);
    rg_count_wait(lease->base->registry, &waiter);
    if (mt_likely(ready > 0))
        return (PyObject *)lease;
    if (ready < 0)
        return rg_take_back((PyObject *)lease, rg_lease_exit), NULL;
    rg_lease_let_go(lease, NULL); /* try_acquire calls no registrar */
    rg_lease_drop_owner(lease);
    Py_DECREF((PyObject *)lease);
    return Py_NewRef(Py_None);
}

static PyObject *lease_for(Base *base, rg_wanted *wanted, const rg_options *options, how way)
{
    memtype_view *view = &wanted->buffer.view;
    if (!view->nbytes)
        return PyErr_Format(PyExc_ValueError, RG_NOTHING_THERE);
    if (!rg_apply(base, wanted, options) || (way == PUBLISH && !rg_require_remote(wanted->needs)))
        return NULL;
    rg_request request = {view->address, view->address + (view->nbytes - 1), wanted->needs,
                          .publish = way == PUBLISH, .array = view->owner};
    rg_acquiring acquiring;
    rg_begin_acquiring(&acquiring, base, wanted, false, options->hint);
    rg_region *region = rg_acquire(base->registry, &request, way == TRY, &acquiring.call);
    if (!region)
        return rg_succeeded(&acquiring.call) ? Py_NewRef(Py_None) : NULL;
    Lease *lease = rg_lease_new(base, region, way == PUBLISH ? RG_PUBLISHES : RG_REFERS,
                                view->address, view->nbytes, Py_XNewRef(view->owner));
    if (!lease)
        return NULL;
    lease->can_move = wanted->buffer.flags & MT_CAN_MOVE;
    lease->refused = wanted->refused;
    return after_work(lease, wanted->object ? &wanted->buffer : NULL, options->wait, way);
}

static PyObject *locate_and_lease(Base *base, PyObject *target, PyObject *nbytes,
                                  const rg_options *options, how way)
{
    if (mt_unlikely(!base->registry))
        return PyErr_Format(PyExc_TypeError, "Registry.__init__ was not called");
    rg_wanted wanted;
    if (!rg_locate(target, nbytes, &wanted))
        return NULL;
    PyObject *lease = lease_for(base, &wanted, options, way);
    Py_XDECREF(wanted.buffer.view.owner);
    return lease;
}

static __attribute__((noinline)) PyObject *
acquire_in_full(Base *self, PyObject *const *args, Py_ssize_t count, PyObject *names, how way)
{
    if (mt_unlikely(count < 1 || count > 2))
        return PyErr_Format(PyExc_TypeError, "pass a buffer, or an address and nbytes");
    PyObject *given[KEYWORDS] = {count == 2 ? args[1] : Py_None, Py_None, Py_None, Py_False,
                                 Py_True};
    if (names && !take_keywords(args + count, names, count, given))
        return NULL;
    rg_options options = {given[ACCESS], given[HINT], given[SPAN], given[WAIT], false};
    return locate_and_lease(self, args[0], given[NBYTES], &options, way);
}

mt_inline PyObject *acquire(Base *self, PyObject *const *args, Py_ssize_t count, PyObject *names,
                            how way)
{
    uint64_t address, nbytes;
    rg_region *region;
    if (mt_unlikely(count != 2 || names || !self->registry || !mt_peek_number(args[0], &address) ||
                    !mt_peek_number(args[1], &nbytes) ||
                    !(region = rg_plain_hit(self->registry, address, address + nbytes - 1))))
        return acquire_in_full(self, args, count, names, way);
    Lease *lease = rg_lease_new(self, region, RG_REFERS, address, nbytes, NULL);
    return lease && region->traits & RG_HAS_STREAMS ? after_work(lease, NULL, Py_True, way)
                                                    : (PyObject *)lease;
}

PyObject *rg_acquire_from_python(Base *self, PyObject *const *args, Py_ssize_t count,
                                 PyObject *names)
{
    return acquire(self, args, count, names, ACQUIRE);
}

PyObject *rg_try_from_python(Base *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    return acquire(self, args, count, names, TRY);
}

PyObject *rg_publish_from_python(Base *self, PyObject *args)
{
    PyObject *target, *nbytes;
    rg_options options = {.any_order = true};
    if (!PyArg_ParseTuple(args, "OOOOOO", &target, &nbytes, &options.access, &options.hint,
                          &options.span, &options.wait))
        return NULL;
    return locate_and_lease(self, target, nbytes, &options, PUBLISH);
}
