/* The steps of publish_many. _publication.py combines them, and is their only caller. */
#include "batch_type.h"

static Batch *read_rows(PyObject *args, rg_options *options, PyObject **names)
{
    PyObject *base, *given;
    *options = (rg_options){0};
    if (!PyArg_ParseTuple(args, "O!O!OOOO", rg_base_type, &base, &PyList_Type, &given, names,
                          &options->access, &options->hint, &options->span) ||
        !rg_is_open(((Base *)base)->registry))
        return NULL;
    /* Named buffers need not be in C order, because a manifest can tell the peer their layouts. */
    options->any_order = *names != Py_None;
    Batch *self = rg_read_batch((Base *)base, given, *names, options);
    if (self && self->count && !rg_require_remote(self->wanted->needs))
        Py_CLEAR(self);
    return self;
}

static PyObject *read_only(PyObject *Py_UNUSED(module), PyObject *args)
{
    rg_options options;
    PyObject *names;
    return (PyObject *)read_rows(args, &options, &names);
}

static PyObject *publish_rows(PyObject *Py_UNUSED(module), PyObject *args)
{
    rg_options options;
    PyObject *names;
    Batch *self = read_rows(args, &options, &names);
    if (self)
        self->role = RG_PUBLISHES;
    if (self && !rg_acquire_rows(self, names, options.hint))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static PyObject *owners(PyObject *Py_UNUSED(module), PyObject *batch)
{
    Batch *self = (Batch *)batch;
    PyObject *list = PyList_New((Py_ssize_t)self->count);
    for (size_t i = 0; list && i < self->count; i++)
        PyList_SetItem(list, (Py_ssize_t)i,
                       Py_NewRef(self->wanted[i].buffer.view.owner ?: Py_None));
    return list;
}

/* Takes a batch, the batch that it was cut from, and each row's index in that one. A row that is a
 * bare address then follows the buffer that it is a piece of. */
static PyObject *follow(PyObject *Py_UNUSED(module), PyObject *args)
{
    Batch *self, *uncut;
    PyObject *origins;
    if (!PyArg_ParseTuple(args, "O!O!O!", rg_batch_type, &self, rg_batch_type, &uncut, &PyList_Type,
                          &origins) ||
        PyList_Append(self->items, uncut->items)) /* to hold each `wanted.object` */
        return NULL;
    for (size_t i = 0; i < self->count; i++) {
        if (self->wanted[i].buffer.view.owner)
            continue;
        self->wanted[i] = uncut->wanted[PyLong_AsSize_t(PyList_GetItem(origins, (Py_ssize_t)i))];
        Py_XINCREF(self->wanted[i].buffer.view.owner);
    }
    return Py_NewRef(Py_None);
}

static PyObject *hold(PyObject *Py_UNUSED(module), PyObject *args)
{
    Lease *lease;
    PyObject *owner;
    if (!PyArg_ParseTuple(args, "O!O", rg_lease_type, &lease, &owner))
        return NULL;
    PyObject *old = lease->owner;
    lease->owner = Py_NewRef(owner);
    Py_XDECREF(old);
    return Py_NewRef(Py_None);
}

static PyObject *observe(PyObject *Py_UNUSED(module), PyObject *args)
{
    Batch *self;
    PyObject *pools;
    if (!PyArg_ParseTuple(args, "O!O!", rg_batch_type, &self, &PyList_Type, &pools))
        return NULL;
    if (!(self->groups = PyMem_Malloc((self->count + 1) * sizeof *self->groups)))
        return PyErr_NoMemory();
    self->role = RG_OBSERVES;
    for (size_t i = 0; i < self->count; i++) {
        PyObject *pool = PyList_GetItem(pools, (Py_ssize_t)i);
        rg_region *region =
            pool != Py_None && ((Lease *)pool)->held ? ((Lease *)pool)->region : NULL;
        if (!i || region != self->groups[self->group_count - 1].region)
            self->groups[self->group_count++] =
                (Group){.region = region, .record = region ? rg_record_of(region) : (rg_record){0}};
        Group *group = &self->groups[self->group_count - 1];
        group->end = i + 1;
        group->held += region != NULL;
        if (region)
            rg_observe(region);
    }
    return Py_NewRef(Py_None);
}

static PyObject *wait_for(PyObject *Py_UNUSED(module), PyObject *args)
{
    Batch *self;
    PyObject *how;
    int reads_again;
    if (!PyArg_ParseTuple(args, "O!Op", rg_batch_type, &self, &how, &reads_again) ||
        !rg_wait_for_rows(self, how, reads_again))
        return NULL;
    return Py_NewRef(Py_None);
}

static Lease *lease_at(PyObject *leases, Py_ssize_t i)
{
    return (Lease *)PyTuple_GetItem(leases, i);
}

static PyObject *release_all(PyObject *Py_UNUSED(module), PyObject *leases)
{
    Py_ssize_t count = PyTuple_Size(leases);
    rg_registry *registry = count > 0 ? lease_at(leases, 0)->base->registry : NULL;
    if (!registry || rg_is_inherited(registry))
        return count < 0 ? NULL : Py_NewRef(Py_None);
    rg_call call;
    rg_begin_call(&call, true);
    for (Py_ssize_t i = 0; i < count; i++) {
        lease_at(leases, i)->collected = false;
        rg_lease_let_go(lease_at(leases, i), &call);
    }
    rg_finish(registry, &call);
    for (Py_ssize_t i = 0; i < count; i++)
        rg_lease_drop_owner(lease_at(leases, i));
    return rg_succeeded(&call) ? Py_NewRef(Py_None) : NULL;
}

PyMethodDef rg_publication_functions[] = {{"read_rows", read_only, METH_VARARGS, NULL},
                                          {"publish_rows", publish_rows, METH_VARARGS, NULL},
                                          {"owners", owners, METH_O, NULL},
                                          {"follow", follow, METH_VARARGS, NULL},
                                          {"hold", hold, METH_VARARGS, NULL},
                                          {"observe", observe, METH_VARARGS, NULL},
                                          {"wait_for", wait_for, METH_VARARGS, NULL},
                                          {"release_all", release_all, METH_O, NULL},
                                          {0}};
