/* An rg_keep as a Python object, inside a registry.Keep. The object holds the buffer, and ends the
 * keep when it is freed. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    Core *core;
    rg_keep *keep; /* NULL once ended */
    PyObject *owner;
} Keep;

PyObject *rg_keep_from_python(Base *base, PyObject *args)
{
    PyObject *target, *nbytes;
    rg_wanted wanted;
    if (!PyArg_ParseTuple(args, "OO", &target, &nbytes) || !rg_is_open(base->registry) ||
        !rg_locate(target, nbytes, &wanted))
        return NULL;
    const memtype_view *view = &wanted.buffer.view;
    Keep *self = view->nbytes ? (Keep *)PyType_GenericAlloc(rg_keep_type, 0)
                              : (Keep *)PyErr_Format(PyExc_ValueError, RG_NOTHING_THERE);
    if (!self) {
        Py_XDECREF(view->owner);
        return NULL;
    }
    self->core = (Core *)Py_NewRef((PyObject *)base->core);
    self->owner = view->owner;
    rg_call call;
    rg_begin_call(&call, true);
    self->keep = rg_new_keep(base->registry,
                             (rg_span){view->address, view->address + (view->nbytes - 1)}, &call);
    if (!rg_succeeded(&call))
        Py_CLEAR(self);
    return (PyObject *)self;
}

/* Ends the keep. Regions that outlast the keep go on holding its buffer. `call` is NULL in a
 * finalizer. */
static void end(Keep *self, rg_call *call)
{
    rg_keep *keep = self->keep;
    if (keep && !rg_is_inherited(self->core->registry)) {
        self->keep = NULL;
        PyObject *buffers = self->owner ? Py_BuildValue("{OO}", Py_None, self->owner) : NULL;
        if (self->owner && !buffers) { /* out of memory: leaking the buffer is the safe choice */
            PyErr_Clear();
            self->owner = NULL;
        }
        for (uint64_t takers = buffers ? rg_offer_kept_buffers(keep, buffers) : 0; takers--;)
            Py_INCREF(buffers);
        Py_XDECREF(buffers);
        rg_release_keep(keep, call);
    }
    Py_CLEAR(self->owner);
}

/* The caller must keep the Registry object alive during this call, as registry.Keep does. */
static PyObject *keep_release(Keep *self, PyObject *Py_UNUSED(unused))
{
    rg_registry *registry = self->core->registry;
    if (rg_is_inherited(registry) && !rg_is_open(registry))
        return NULL;
    if (!self->keep)
        return PyErr_Format(rg_py.error, "this keep has been released already");
    rg_call call;
    rg_begin_call(&call, true);
    end(self, &call);
    return rg_succeeded(&call) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *keep_held(Keep *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(self->keep && !rg_is_inherited(self->core->registry));
}

static PyObject *keep_live(Keep *self, void *Py_UNUSED(closure))
{
    rg_registry *registry = self->core->registry;
    if (!self->keep || rg_is_inherited(registry))
        return Py_NewRef(Py_False);
    rg_lock(registry);
    bool live = self->keep->live;
    rg_unlock(registry);
    return PyBool_FromLong(live);
}

static int keep_traverse(Keep *self, visitproc visit, void *arg)
{
    Py_VISIT(self->owner);
    Py_VISIT(rg_keep_type);
    return 0;
}

static void keep_dealloc(Keep *self)
{
    PyObject_GC_UnTrack(self);
    end(self, NULL);
    Py_XDECREF((PyObject *)self->core);
    rg_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"release", RG_METHOD(keep_release), METH_NOARGS, NULL}, {0}};
static PyGetSetDef properties[] = {{"held", (getter)keep_held, NULL, NULL, NULL},
                                   {"live", (getter)keep_live, NULL, NULL, NULL},
                                   {0}};
static PyType_Slot slots[] = {{Py_tp_dealloc, keep_dealloc},
                              {Py_tp_traverse, keep_traverse},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {0}};
PyType_Spec rg_keep_spec = {
    "registry._core.Keep", sizeof(Keep), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
