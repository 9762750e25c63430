/* The Batch type: its rows as columns or as Lease objects, and their release. */
#include "batch_type.h"

Batch *rg_new_batch(Base *base, size_t count)
{
    Batch *self = (Batch *)PyType_GenericAlloc(rg_batch_type, 0);
    if (self)
        self->base = (Base *)Py_NewRef((PyObject *)base);
    if (self && (self->rows = PyMem_Malloc((count + 1) * sizeof *self->rows))) {
        self->count = count;
        return self;
    }
    Py_XDECREF((PyObject *)self);
    return (Batch *)PyErr_NoMemory();
}

static Lease *lease_of(const Batch *self, size_t row)
{
    return self->leases ? (Lease *)self->leases[row] : NULL;
}

static size_t start_of(const Batch *self, const Group *group)
{
    return group == self->groups ? 0 : group[-1].end;
}

#define EACH_GROUP(group, self) \
    for (Group *group = (self)->groups; group < (self)->groups + (self)->group_count; group++)

/* Using it */

static Py_ssize_t batch_length(Batch *self) { return (Py_ssize_t)self->count; }

static Group *group_of(Batch *self, size_t row)
{
    size_t low = 0, high = self->group_count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (self->groups[middle].end > row)
            high = middle;
        else
            low = middle + 1;
    }
    return &self->groups[low];
}

static PyObject *batch_item(Batch *self, Py_ssize_t i)
{
    if (i < 0 || (size_t)i >= self->count)
        return PyErr_Format(PyExc_IndexError, "there are only %zu leases", self->count);
    if (!self->leases && !(self->leases = PyMem_Calloc(self->count, sizeof *self->leases)))
        return PyErr_NoMemory();
    if (self->leases[i])
        return Py_NewRef(self->leases[i]);
    /* Make the Lease first, and move the row's hold to the Lease afterwards. Allocating the Lease
     * can run Python code, which may use this batch. */
    const memtype_range *row = &self->rows[i];
    Lease *lease = rg_lease_new(self->base, NULL, self->role, row->address, row->nbytes, NULL);
    if (!lease || self->leases[i]) {
        Py_XDECREF((PyObject *)lease);
        return lease ? Py_NewRef(self->leases[i]) : NULL;
    }
    const mt_buffer *buffer = &rg_wanted_for(self, (size_t)i)->buffer;
    Group *group = group_of(self, (size_t)i);
    if (row->nbytes) {
        lease->record = group->record;
        Py_XINCREF(lease->record.handle);
    }
    if ((lease->held = !self->released)) {
        lease->region = group->region;
        group->held -= group->region != NULL;
        lease->owner = Py_XNewRef(buffer->view.owner);
        lease->can_move = buffer->flags & MT_CAN_MOVE;
        lease->refused = rg_wanted_for(self, (size_t)i)->refused;
        lease->pieces_hash = self->pieces_hash;
        lease->is_segment = !self->wanted || row->nbytes != buffer->view.nbytes;
    }
    self->leases[i] = Py_NewRef((PyObject *)lease);
    /* A publication's pools hold the buffers anyway, and `valid` must see each buffer whole. */
    if (self->wanted && lease->held && self->role != RG_OBSERVES)
        Py_CLEAR(self->wanted[i].buffer.view.owner);
    return (PyObject *)lease;
}

enum { ADDRESSES, NBYTES, OFFSETS, REGION_IDS };

static PyObject *batch_column(Batch *self, PyObject *number)
{
    long which = PyLong_AsLong(number);
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, (Py_ssize_t)(8 * self->count));
    uint64_t *out = bytes ? (uint64_t *)PyBytes_AsString(bytes) : NULL;
    const memtype_range *rows = self->rows;
    size_t count = out ? self->count : 0;
    if (which == ADDRESSES || which == NBYTES) {
        for (size_t i = 0; i < count; i++)
            out[i] = which == ADDRESSES ? rows[i].address : rows[i].nbytes;
        return bytes;
    }
    const Group *group = self->groups;
    for (size_t i = 0; i < count; i++) {
        group += i == group->end;
        const rg_record *record = &group->record;
        out[i] = which == OFFSETS && record->id ? rows[i].address - record->start : record->id;
    }
    return bytes;
}

static PyObject *batch_packed(Batch *self, PyObject *Py_UNUSED(unused))
{
    return rg_pack_rows(self->rows, self->count);
}

static PyObject *batch_regions(Batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *regions = PyDict_New();
    for (size_t i = 0; regions && i < self->group_count; i++) {
        if (!self->groups[i].record.id)
            continue;
        PyObject *id = PyLong_FromUnsignedLong(self->groups[i].record.id);
        int known = id ? PyDict_Contains(regions, id) : -1;
        PyObject *region = known ? NULL : rg_region_object(&self->groups[i].record);
        if (known < 0 || (!known && (!region || PyDict_SetItem(regions, id, region))))
            Py_CLEAR(regions);
        Py_XDECREF(region);
        Py_XDECREF(id);
    }
    return regions;
}

/* The handle of each group. Cheaper than `regions`. */
static PyObject *batch_handles(Batch *self, PyObject *Py_UNUSED(unused))
{
    PyObject *handles = PyList_New(0);
    for (size_t i = 0; handles && i < self->group_count; i++)
        if (self->groups[i].record.id &&
            PyList_Append(handles, self->groups[i].record.handle ?: Py_None))
            Py_CLEAR(handles);
    return handles;
}

static PyObject *batch_run_starts(Batch *self, PyObject *Py_UNUSED(unused))
{
    Py_ssize_t count = 0;
    EACH_GROUP(group, self)
        count += group->record.id != 0;
    PyObject *bytes = PyBytes_FromStringAndSize(NULL, 8 * count);
    uint64_t *out = bytes ? (uint64_t *)PyBytes_AsString(bytes) : NULL;
    EACH_GROUP(group, self)
        if (out && group->record.id)
            *out++ = start_of(self, group);
    return bytes;
}

/* Validity. Each step can run Python, so another thread may release the batch between any two
 * steps. */

#define REMEMBERED 64

/* `whole` remembers regions already found valid from end to end, to avoid testing them again. The
 * rows of a model's weights alternate between a few regions, and each test asks the driver about
 * every chunk of a region. */
static bool is_group_valid(Batch *self, Group *group, rg_region *whole[REMEMBERED])
{
    rg_region *region = group->region;
    if (!group->held || whole[region->id % REMEMBERED] == region)
        return true;
    if (self->role == RG_OBSERVES && !RG_GET(region->published))
        return false;
    if (rg_valid(region, region->first, region->last - region->first + 1)) {
        whole[region->id % REMEMBERED] = region;
        return true;
    }
    for (size_t i = start_of(self, group); group->held && i < group->end; i++)
        if (!lease_of(self, i) && !rg_valid(region, self->rows[i].address, self->rows[i].nbytes))
            return false;
    return true;
}

int rg_is_in_place(Batch *self, size_t row)
{
    const rg_wanted *wanted = rg_wanted_for(self, row);
    const mt_buffer *buffer = &wanted->buffer;
    if (!(buffer->flags & MT_CAN_MOVE) || !buffer->view.owner)
        return 1;
    PyObject *owner = Py_NewRef(buffer->view.owner);
    mt_leased leased = {
        {buffer->view.address, buffer->view.nbytes}, false, wanted->refused, self->pieces_hash};
    int in_place = rg_cache->buffers->in_place(owner, &leased);
    Py_DECREF(owner);
    return in_place;
}

static PyObject *batch_valid(Batch *self, PyObject *Py_UNUSED(unused))
{
    int valid = !self->released && !self->moved && !rg_is_inherited(self->base->registry);
    for (size_t i = 0; valid > 0 && i < (self->wanted ? self->count : 1); i++)
        self->moved |= !(valid = rg_is_in_place(self, i));
    rg_region *whole[REMEMBERED] = {0};
    EACH_GROUP(group, self)
        valid = valid > 0 ? is_group_valid(self, group, whole) : valid;
    for (size_t i = 0; valid > 0 && self->leases && i < self->count; i++)
        valid = lease_of(self, i) ? rg_lease_is_valid(lease_of(self, i)) : 1;
    return valid < 0 ? NULL : PyBool_FromLong(valid && !self->released);
}

/* Releasing */

static bool needs_owners(const Batch *self, const Group *group)
{
    return group->held && self->role != RG_OBSERVES && rg_needs_buffer(group->region);
}

/* Whether every row that the group still holds has a buffer to hand over. */
static bool has_owners(Batch *self, const Group *group)
{
    for (size_t i = start_of(self, group); self->wanted && i < group->end; i++)
        if (!self->wanted[i].buffer.view.owner && !lease_of(self, i))
            return false;
    return self->wanted || self->source.buffer.view.owner;
}

static void hand_over(Batch *self, const Group *group)
{
    size_t start = start_of(self, group), end = self->wanted ? group->end : start + 1;
    for (size_t i = start; i < end; i++) {
        PyObject *owner = rg_wanted_for(self, i)->buffer.view.owner;
        if (owner && !rg_hand_over(self->base, group->region, &group->record, self->role,
                                   self->rows[i], owner))
            return;
    }
}

static void drop_owners(Batch *self)
{
    for (size_t i = 0; self->wanted && i < self->count; i++)
        Py_CLEAR(self->wanted[i].buffer.view.owner);
    Py_CLEAR(self->source.buffer.view.owner);
    Py_CLEAR(self->items);
}

/* Releases the rows that have not become Lease objects. If `call` is not NULL, releases the Lease
 * objects too. */
static void release_rows(Batch *self, rg_call *call)
{
    self->released = true;
    EACH_GROUP(group, self) {
        group->hands_over = needs_owners(self, group);
        if (group->held)
            rg_let_go(group->region, self->role, group->held,
                      group->hands_over && has_owners(self, group), call);
        group->held = 0;
    }
    size_t made = call && self->leases ? self->count : 0;
    for (size_t i = 0; i < made; i++) {
        Lease *lease = lease_of(self, i);
        if (lease && (lease->released_by_batch = lease->held))
            rg_lease_let_go(lease, call);
        if (lease)
            lease->collected = false;
    }
    if (call)
        rg_finish(self->base->registry, call);
    EACH_GROUP(group, self)
        if (group->hands_over)
            hand_over(self, group);
    for (size_t i = 0; i < made; i++)
        if (lease_of(self, i) && lease_of(self, i)->released_by_batch)
            rg_lease_drop_owner(lease_of(self, i));
    drop_owners(self);
}

PyObject *rg_batch_exit(PyObject *batch, PyObject *Py_UNUSED(unused))
{
    Batch *self = (Batch *)batch;
    rg_call call;
    rg_begin_call(&call, true);
    if (!rg_is_inherited(self->base->registry) && (!self->released || self->collected.nbytes)) {
        self->collected.nbytes = 0;
        release_rows(self, &call);
    }
    self->released = true;
    return rg_succeeded(&call) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *batch_released(Batch *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(self->released && !self->collected.nbytes);
}

static PyObject *batch_remote_access(Batch *self, void *Py_UNUSED(closure))
{
    return PyLong_FromLong(self->count ? rg_wanted_for(self, 0)->needs & RG_REMOTE_BITS : 0);
}

/* Life */

static int batch_traverse(Batch *self, visitproc visit, void *arg)
{
    for (size_t i = 0; self->wanted && !self->hides_owners && i < self->count; i++)
        Py_VISIT(self->wanted[i].buffer.view.owner);
    for (size_t i = 0; self->leases && i < self->count; i++)
        Py_VISIT(self->leases[i]);
    for (size_t i = 0; i < self->group_count; i++)
        Py_VISIT(self->groups[i].record.handle);
    if (!self->hides_owners)
        Py_VISIT(self->source.buffer.view.owner);
    Py_VISIT(self->items);
    Py_VISIT(self->base);
    Py_VISIT(rg_batch_type);
    return 0;
}

/* Releases the batch for the garbage collector, as lease.c does for a Lease. Records in `collected`
 * the first row that was still held. */
static void collect(Batch *self)
{
    Group *group = self->groups;
    while (group < self->groups + self->group_count && !group->held)
        group++;
    if (group == self->groups + self->group_count || rg_is_inherited(self->base->registry))
        return;
    size_t row = start_of(self, group);
    while (lease_of(self, row))
        row++;
    if (self->role != RG_OBSERVES)
        self->collected = self->rows[row];
    rg_before_collecting(self->base->registry);
    release_rows(self, NULL);
}

/* As in lease_finalize. */
static void batch_finalize(Batch *self)
{
    EACH_GROUP(group, self)
        self->hides_owners |= needs_owners(self, group);
    for (size_t i = 0; self->hides_owners && i < (self->wanted ? self->count : 1); i++) {
        PyObject *owner = rg_wanted_for(self, i)->buffer.view.owner;
        if (owner && rg_reaches(owner, (PyObject *)self) != RG_CANNOT_REACH) {
            collect(self);
            return;
        }
    }
}

static int batch_clear(Batch *self)
{
    collect(self);
    if (self->collected.nbytes)
        rg_warn_unreleased(self->collected.address, self->collected.nbytes);
    self->collected.nbytes = 0;
    self->released = true;
    drop_owners(self);
    for (size_t i = 0; i < self->group_count; i++)
        Py_CLEAR(self->groups[i].record.handle);
    return 0;
}

static void batch_dealloc(Batch *self)
{
    PyObject_GC_UnTrack(self);
    batch_clear(self);
    for (size_t i = 0; self->leases && i < self->count; i++)
        Py_XDECREF(self->leases[i]);
    Py_XDECREF((PyObject *)self->base);
    void *arrays[] = {self->rows, self->groups, self->wanted, self->leases};
    for (size_t i = 0; i < sizeof arrays / sizeof *arrays; i++)
        PyMem_Free(arrays[i]);
    rg_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"column", RG_METHOD(batch_column), METH_O, NULL},
                                {"packed", RG_METHOD(batch_packed), METH_NOARGS, NULL},
                                {"regions", RG_METHOD(batch_regions), METH_NOARGS, NULL},
                                {"handles", RG_METHOD(batch_handles), METH_NOARGS, NULL},
                                {"run_starts", RG_METHOD(batch_run_starts), METH_NOARGS, NULL},
                                {"valid", RG_METHOD(batch_valid), METH_NOARGS, NULL},
                                {"release", rg_batch_exit, METH_NOARGS, NULL},
                                {0}};
static PyGetSetDef properties[] = {{"released", (getter)batch_released, NULL, NULL, NULL},
                                   {"remote_access", (getter)batch_remote_access, NULL, NULL, NULL},
                                   {0}};
static PyType_Slot slots[] = {
    {Py_tp_finalize, batch_finalize}, {Py_tp_getset, properties}, {Py_tp_dealloc, batch_dealloc},
    {Py_tp_traverse, batch_traverse}, {Py_tp_clear, batch_clear}, {Py_sq_length, batch_length},
    {Py_sq_item, batch_item},         {Py_tp_methods, methods},   {0}};
PyType_Spec rg_batch_spec = {
    "registry._core.Batch", sizeof(Batch), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
