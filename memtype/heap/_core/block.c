/* Blocks, and the two things that hold them: the user's Handle, and a Ref for each view. */
#include "heap.h"

#include <structmember.h>

static void drop_hold(Block *block)
{
    if (--block->holds)
        return;
    block->ended = 1;
    if (block->epoch != heap_epoch)
        return;
    /* If no queue can still be using an imported block, let the exporter reuse the memory now, not
     * at the next call into the heap. */
    if (block->holders == Py_None)
        Py_CLEAR(block->ticket);
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    if (PyList_Append(block->dead, (PyObject *)block) < 0)
        PyErr_WriteUnraisable(NULL);
    PyErr_Restore(type, value, traceback);
}

static int give_up(Block *block)
{
    if (!block->owned)
        return 0;
    block->owned = 0;
    drop_hold(block);
    return 1;
}

static int usable(const Block *block) { return block->owned && block->epoch == heap_epoch; }

static PyObject *new_holder(PyTypeObject *type, Block *block)
{
    /* Count the hold first, because allocating can run a finalizer that frees the handle. */
    block->holds++;
    Holder *self = (Holder *)PyType_GenericAlloc(type, 0);
    if (self)
        self->block = (Block *)Py_NewRef((PyObject *)block);
    else
        drop_hold(block);
    return (PyObject *)self;
}

static PyObject *block_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *reclaimer, *dead, *info;
    unsigned long long address, nbytes, size;
    if (!PyArg_ParseTuple(args, "OO!OKKK", &reclaimer, &PyList_Type, &dead, &info, &address,
                          &nbytes, &size))
        return NULL;
    Block *self = (Block *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->address = address;
    self->nbytes = nbytes;
    self->size = size;
    self->epoch = heap_epoch;
    self->reclaimer = Py_NewRef(reclaimer);
    self->dead = Py_NewRef(dead);
    self->info = Py_NewRef(info);
    self->holders = Py_NewRef(Py_None);
    return (PyObject *)self;
}

static void block_dealloc(PyObject *object)
{
    Block *self = (Block *)object;
    Py_XDECREF(self->reclaimer);
    Py_XDECREF(self->dead);
    Py_XDECREF(self->info);
    Py_XDECREF(self->device);
    Py_XDECREF(self->holders);
    Py_XDECREF(self->undo);
    Py_XDECREF(self->ticket);
    heap_free_object(object);
}

static PyObject *block_ref(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Block *self = (Block *)object;
    if (self->ended || self->epoch != heap_epoch)
        return Py_NewRef(Py_None);
    return new_holder(ref_type, self);
}

static PyObject *block_give_up(PyObject *object, PyObject *Py_UNUSED(unused))
{
    Block *self = (Block *)object;
    return PyBool_FromLong(usable(self) && give_up(self));
}

static PyObject *block_usable(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(usable((Block *)self));
}

static PyObject *block_inherited(PyObject *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(((Block *)self)->epoch != heap_epoch);
}

static PyMethodDef block_methods[] = {
    {"ref", block_ref, METH_NOARGS, NULL},
    {"give_up", block_give_up, METH_NOARGS, NULL},
    {0},
};

static PyGetSetDef block_getters[] = {
    {"usable", block_usable, NULL, NULL, NULL},
    {"inherited", block_inherited, NULL, NULL, NULL},
    {0},
};

static PyMemberDef block_members[] = {
    {"address", T_ULONGLONG, offsetof(Block, address), 0, NULL},
    {"nbytes", T_ULONGLONG, offsetof(Block, nbytes), 0, NULL},
    {"size", T_ULONGLONG, offsetof(Block, size), 0, NULL},
    {"ended", T_BOOL, offsetof(Block, ended), READONLY, NULL},
    {"reclaimer", T_OBJECT, offsetof(Block, reclaimer), READONLY, NULL},
    {"info", T_OBJECT, offsetof(Block, info), 0, NULL},
    {"device", T_OBJECT, offsetof(Block, device), 0, NULL},
    {"holders", T_OBJECT, offsetof(Block, holders), 0, NULL},
    {"undo", T_OBJECT, offsetof(Block, undo), 0, NULL},
    {"ticket", T_OBJECT, offsetof(Block, ticket), 0, NULL},
    {0},
};

static PyType_Slot block_slots[] = {
    {Py_tp_new, block_new},         {Py_tp_dealloc, block_dealloc}, {Py_tp_methods, block_methods},
    {Py_tp_members, block_members}, {Py_tp_getset, block_getters},  {0},
};

PyType_Spec block_spec = {"memtype.heap._core.Block", sizeof(Block), 0, Py_TPFLAGS_DEFAULT,
                          block_slots};

static PyMemberDef ref_members[] = {
    {"block", T_OBJECT, offsetof(Holder, block), READONLY, NULL},
    {0},
};

static PyMemberDef handle_members[] = {
    {"_block", T_OBJECT, offsetof(Holder, block), READONLY, NULL},
    {0},
};

static void ref_dealloc(PyObject *self)
{
    Block *block = ((Holder *)self)->block;
    drop_hold(block);
    Py_DECREF(block);
    heap_free_object(self);
}

/* Only reached through a Handle's export, which has checked that the CPU can read the block. */
static int ref_getbuffer(PyObject *self, Py_buffer *view, int flags)
{
    Block *block = ((Holder *)self)->block;
    return PyBuffer_FillInfo(view, self, (void *)(uintptr_t)block->address,
                             (Py_ssize_t)block->nbytes, 0, flags);
}

static PyType_Slot ref_slots[] = {
    {Py_tp_dealloc, ref_dealloc},
    {Py_tp_members, ref_members},
    {Py_bf_getbuffer, ref_getbuffer},
    {0},
};

PyType_Spec ref_spec = {"memtype.heap._core.Ref", sizeof(Holder), 0,
                        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, ref_slots};

static PyObject *handle_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    Block *block = PyTuple_Size(args) == 1 ? (Block *)PyTuple_GetItem(args, 0) : NULL;
    if (!block || Py_TYPE((PyObject *)block) != block_type || block->owned || block->ended) {
        PyErr_SetString(PyExc_TypeError, "Buffers come from Heap.alloc, alloc and receive");
        return NULL;
    }
    PyObject *self = new_holder(type, block);
    block->owned = self != NULL;
    return self;
}

static void handle_dealloc(PyObject *self)
{
    Block *block = ((Holder *)self)->block;
    give_up(block);
    Py_DECREF(block);
    heap_free_object(self);
}

/* The Py_buffer holds a new Ref instead of the Handle, so it stays valid after Buffer.free(). */
static int handle_getbuffer(PyObject *self, Py_buffer *view, int flags)
{
    view->obj = NULL;
    /* numpy.ndarray(buffer=...) releases the export at once, and holds only the Handle. We can
     * recognise that consumer, because no other one asks for PyBUF_ANY_CONTIGUOUS. */
    int lasting = (flags & PyBUF_ANY_CONTIGUOUS) == PyBUF_ANY_CONTIGUOUS;
    PyObject *ref = PyObject_CallMethod(self, "_ref_for_cpu", "i", lasting);
    if (!ref)
        return -1;
    int status = PyObject_GetBuffer(ref, view, flags);
    Py_DECREF(ref);
    return status;
}

/* Without this slot, numpy.frombuffer would release the Py_buffer at once and hold only the Handle,
 * which does not keep the memory valid after Buffer.free(). */
static void handle_releasebuffer(PyObject *Py_UNUSED(self), Py_buffer *Py_UNUSED(view)) {}

static PyType_Slot handle_slots[] = {
    {Py_tp_new, handle_new},
    {Py_tp_dealloc, handle_dealloc},
    {Py_tp_members, handle_members},
    {Py_bf_getbuffer, handle_getbuffer},
    {Py_bf_releasebuffer, handle_releasebuffer},
    {0},
};

PyType_Spec handle_spec = {"memtype.heap._core.Handle", sizeof(Holder), 0,
                           Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, handle_slots};
