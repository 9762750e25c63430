#include "binding.h"

#include <structmember.h>

/* Leases are short-lived, so the last freed lease's memory is reused for the next. */
static Lease *spare;

bool rg_let_go(rg_region *region, rg_role role, size_t count, bool has_buffer, rg_call *call)
{
    if (mt_likely(role != RG_OBSERVES))
        return rg_release((rg_hold){region, role == RG_REFERS ? count : 0, has_buffer}, call);
    while (count--)
        rg_stop_observing(region);
    return false;
}

Lease *rg_lease_new(Base *base, rg_region *region, rg_role role, uint64_t address, uint64_t nbytes,
                    PyObject *owner)
{
    Lease *self = spare;
    spare = NULL;
    if (mt_likely(self)) {
        PyObject_Init((PyObject *)self, rg_lease_type);
    } else if (!(self = PyObject_GC_New(Lease, rg_lease_type))) {
        if (region)
            rg_let_go(region, role, 1, false, NULL);
        Py_XDECREF(owner);
        return NULL;
    }
    self->base = (Base *)Py_NewRef((PyObject *)base);
    self->region = region;
    self->owner = owner;
    self->address = address;
    self->nbytes = nbytes;
    self->pieces_hash = 0;
    self->role = (uint8_t)role;
    self->held = true;
    self->released_by_batch = self->can_move = self->moved = self->finalized = self->collected =
        self->is_segment = false;
    self->record = region ? rg_record_of(region) : (rg_record){.start = address};
    PyObject_GC_Track(self);
    return self;
}

/* Releasing */

static bool region_needs_owner(const Lease *self)
{
    return self->region && self->owner && self->role != RG_OBSERVES &&
           rg_needs_buffer(self->region);
}

/* Releases the lease. If the region may need the buffer to stay alive, `self->region` stays set, so
 * that rg_lease_drop_owner can hand the buffer over to the region. */
bool rg_lease_let_go(Lease *self, rg_call *call)
{
    rg_region *region = self->region;
    bool offers = region_needs_owner(self);
    self->held = false;
    self->region = offers ? region : NULL;
    return region && rg_let_go(region, self->role, 1, offers, call);
}

void rg_lease_drop_owner(Lease *self)
{
    rg_region *region = self->region;
    self->region = NULL;
    if (mt_unlikely(region))
        rg_hand_over(self->base, region, &self->record, self->role,
                     (memtype_range){self->address, self->nbytes}, self->owner);
    Py_CLEAR(self->owner);
}

static PyObject *lease_release(Lease *self, PyObject *Py_UNUSED(unused))
{
    rg_registry *registry = self->base->registry;
    if (mt_unlikely(rg_is_inherited(registry)) && !rg_is_open(registry))
        return NULL;
    if (mt_unlikely(!self->held) && !self->collected)
        return PyErr_Format(rg_py.error, "this lease has been released already: acquire a new one");
    self->collected = false;
    rg_call call;
    rg_begin_call(&call, true);
    if (rg_lease_let_go(self, &call))
        rg_finish(registry, &call);
    rg_lease_drop_owner(self);
    return rg_succeeded(&call) ? Py_NewRef(Py_None) : NULL;
}

PyObject *rg_lease_enter(PyObject *self, PyObject *Py_UNUSED(unused))
{
    return ((Lease *)self)->held ? Py_NewRef(self) : lease_release((Lease *)self, NULL);
}

PyObject *rg_lease_exit(PyObject *lease, PyObject *Py_UNUSED(unused))
{
    Lease *self = (Lease *)lease;
    bool ours = (self->held || self->collected) && !rg_is_inherited(self->base->registry);
    return ours ? lease_release(self, NULL) : Py_NewRef(Py_None);
}

/* Properties */

int rg_lease_is_valid(Lease *self)
{
    if (!self->held || self->moved || rg_is_inherited(self->base->registry))
        return 0;
    if (self->region && self->role == RG_OBSERVES && !RG_GET(self->region->published))
        return 0;
    PyObject *owner = Py_XNewRef(self->can_move ? self->owner : NULL);
    mt_leased leased = {
        {self->address, self->nbytes}, self->is_segment, self->refused, self->pieces_hash};
    int in_place = owner ? rg_cache->buffers->in_place(owner, &leased) : 1;
    Py_XDECREF(owner);
    self->moved |= !in_place; /* never reset: new memory could have the same address */
    /* Test `held` again: the call above can run Python code, which lets another thread release the
     * lease. */
    return in_place < 0
               ? -1
               : in_place && self->held &&
                     (!self->region || rg_valid(self->region, self->address, self->nbytes));
}

static PyObject *lease_valid(Lease *self, void *Py_UNUSED(closure))
{
    int valid = rg_lease_is_valid(self);
    return valid < 0 ? NULL : PyBool_FromLong(valid);
}

static PyObject *handle_of(const rg_record *record)
{
    if (record->handle)
        return Py_NewRef(record->handle);
    return record->id ? PyLong_FromUnsignedLong(record->handle_value) : Py_NewRef(Py_None);
}

PyObject *rg_region_object(const rg_record *record)
{
    /* The slots are filled directly: a frozen dataclass's __init__ takes five times as long. */
    static const char *const texts[] = {"region_id", "address", "nbytes",
                                        "handle",    "info",    "access"};
    static PyObject *names[6];
    PyObject *info = rg_cache->info_of(&record->answer);
    PyObject *values = info ? Py_BuildValue("kkkNNO", record->id, record->start, record->nbytes,
                                            handle_of(record), info, rg_py.accesses[record->access])
                            : NULL;
    PyObject *region = values ? PyType_GenericAlloc((PyTypeObject *)rg_py.region, 0) : NULL;
    for (int i = 0; region && i < 6; i++)
        if (!(names[i] || (names[i] = PyUnicode_InternFromString(texts[i]))) ||
            PyObject_GenericSetAttr(region, names[i], PyTuple_GetItem(values, i)))
            Py_CLEAR(region);
    Py_XDECREF(values);
    return region;
}

static PyObject *lease_handle(Lease *self, void *Py_UNUSED(closure))
{
    return handle_of(&self->record);
}

static PyObject *lease_info(Lease *self, void *Py_UNUSED(closure))
{
    return self->record.id ? rg_cache->info_of(&self->record.answer) : Py_NewRef(Py_None);
}

static PyObject *lease_offset(Lease *self, void *Py_UNUSED(closure))
{
    return PyLong_FromUnsignedLong(self->address - self->record.start);
}

static PyObject *lease_repr(Lease *self)
{
    return PyUnicode_FromFormat("<registry.Lease of %lu bytes at %p%s>", self->nbytes,
                                (void *)self->address, self->held ? "" : ", released");
}

void rg_warn_unreleased(uint64_t address, uint64_t nbytes)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyErr_ResourceWarning(NULL, 1, "a lease of %lu bytes at %p was never released", nbytes,
                              (void *)address))
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, value, traceback);
}

/* Releases a lease for the garbage collector. The collector can run anywhere, even inside the
 * registrar, so the deregistration is left to a later call. */
static void collect(Lease *self)
{
    rg_before_collecting(self->base->registry);
    self->collected = self->role != RG_OBSERVES;
    rg_lease_let_go(self, NULL);
    rg_lease_drop_owner(self);
}

static bool is_unreleased(const Lease *self)
{
    return mt_unlikely(self->held) && self->region && !rg_is_inherited(self->base->registry);
}

/* The collector could clear `owner`, the buffer's object, before the lease, and so free memory that
 * a region needs. To prevent that, lease_traverse hides `owner` from the collector once `finalized`
 * is set. But if `owner` refers back to the lease, hiding it would leak both objects, so such a
 * lease is released at once instead. */
static void lease_finalize(Lease *self)
{
    self->finalized = true;
    if (is_unreleased(self) && region_needs_owner(self) &&
        rg_reaches(self->owner, (PyObject *)self) != RG_CANNOT_REACH)
        collect(self);
}

static int lease_clear(Lease *self)
{
    if (is_unreleased(self))
        collect(self);
    if (mt_unlikely(self->collected))
        rg_warn_unreleased(self->address, self->nbytes);
    self->collected = false;
    Py_CLEAR(self->owner);
    Py_CLEAR(self->record.handle);
    return 0;
}

static int lease_traverse(Lease *self, visitproc visit, void *arg)
{
    Py_VISIT(self->base);
    if (!self->finalized || !self->held || !region_needs_owner(self))
        Py_VISIT(self->owner);
    Py_VISIT(self->record.handle);
    Py_VISIT(rg_lease_type);
    return 0;
}

static void lease_dealloc(Lease *self)
{
    PyObject_GC_UnTrack(self);
    lease_clear(self);
    Py_DECREF((PyObject *)self->base);
    /* A finalized object cannot be reused: the collector would not finalize it again. */
    if (spare || self->finalized)
        PyObject_GC_Del(self);
    else
        spare = self;
    Py_DECREF((PyObject *)rg_lease_type);
}

static PyMemberDef members[] = {
    {"address", T_ULONG, offsetof(Lease, address), READONLY, "The address that was asked for."},
    {"nbytes", T_ULONG, offsetof(Lease, nbytes), READONLY, "The length that was asked for."},
    {"region_id", T_ULONG, offsetof(Lease, record.id), READONLY,
     "The region's number, which is never reused."},
    {0}};
static PyGetSetDef properties[] = {
    {"valid", (getter)lease_valid, NULL, "Whether the registration still has the buffer's pages.",
     NULL},
    {"offset", (getter)lease_offset, NULL, "The address minus the region's start.", NULL},
    {"handle", (getter)lease_handle, NULL, "What the registrar returned.", NULL},
    {"info", (getter)lease_info, NULL, "What memory it is.", NULL},
    {0}};
static PyMethodDef methods[] = {{"release", RG_METHOD(lease_release), METH_NOARGS,
                                 "Ends the lease. Call it once, from any thread."},
                                {"__enter__", rg_lease_enter, METH_NOARGS, NULL},
                                {"__exit__", rg_lease_exit, METH_VARARGS, NULL},
                                {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
                                {0}};
static PyType_Slot slots[] = {{Py_tp_doc, "The use of a registration. Made by Registry.acquire."},
                              {Py_tp_dealloc, lease_dealloc},
                              {Py_tp_finalize, lease_finalize},
                              {Py_tp_traverse, lease_traverse},
                              {Py_tp_clear, lease_clear},
                              {Py_tp_repr, lease_repr},
                              {Py_tp_members, members},
                              {Py_tp_getset, properties},
                              {Py_tp_methods, methods},
                              {0}};
PyType_Spec rg_lease_spec = {
    "registry.Lease", sizeof(Lease), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
