/* The base of Registry: its methods in C, and its references to the user's objects. */
#include "binding.h"

#include <structmember.h>

static PyObject *outcome(rg_call *call) { return rg_succeeded(call) ? Py_NewRef(Py_None) : NULL; }

static PyObject *base_attach(Base *self, PyObject *args)
{
    PyObject *core, *registrar, *on_register, *on_drop, *write_holds;
    int registers_many, deregisters_many;
    if (!PyArg_ParseTuple(args, "O!OppOOO", rg_core_type, &core, &registrar, &registers_many,
                          &deregisters_many, &on_register, &on_drop, &write_holds))
        return NULL;
    if (self->core)
        return PyErr_Format(PyExc_TypeError, "a Registry is initialised once");
    rg_registry *registry = ((Core *)core)->registry;
    bool native = PyCapsule_IsValid(registrar, MEMTYPE_REGISTRAR_CAPSULE);
    bool has_callbacks = on_register != Py_None || on_drop != Py_None;
    if (native) {
        const memtype_registrar *table = PyCapsule_GetPointer(registrar, MEMTYPE_REGISTRAR_CAPSULE);
        registry->registrar.context = table->context;
        registry->registrar.register_region = table->register_region;
        registry->registrar.deregister_region = table->deregister_region;
    }
    if (!native || has_callbacks)
        registry->python = &rg_python_parts;
    /* Callbacks rule out bulk calls: a callback may use the registry, and must not find other
     * regions half made or half ended. */
    registry->settings.registers_many = registers_many && !has_callbacks;
    registry->settings.deregisters_many = deregisters_many && !has_callbacks;
    registry->settings.offers_keys = native || PyObject_HasAttrString(registrar, "keys");
    registry->settings.shares_blocks = PyObject_HasAttrString(registrar, "_shares_blocks");
    registry->object = (PyObject *)self;
    self->core = (Core *)Py_NewRef(core);
    self->registrar = Py_NewRef(registrar);
    self->on_register = Py_NewRef(on_register);
    self->on_drop = Py_NewRef(on_drop);
    self->write_holds = PyDict_Check(write_holds) ? Py_NewRef(write_holds) : NULL;
    self->registry = registry;
    return Py_NewRef(Py_None);
}

/* Where a method takes `asked`, False means that the user did not request the operation. Then a
 * closed registry is not an error, and a failure to deregister is logged. */

static PyObject *base_invalidate(Base *self, PyObject *args)
{
    uint64_t address, nbytes;
    int asked, may_deregister;
    if (!PyArg_ParseTuple(args, "kkpp", &address, &nbytes, &asked, &may_deregister))
        return NULL;
    rg_call call;
    rg_begin_call(&call, true);
    if ((!asked || rg_require_open(self->registry, &call)) && rg_sync(self->registry) && nbytes)
        rg_invalidate(self->registry, (rg_span){address, address + (nbytes - 1)},
                      !may_deregister ? NULL
                      : asked         ? &call.asked
                                      : &call.incidental,
                      &call);
    return outcome(&call);
}

static PyObject *base_flush(Base *self, PyObject *asked)
{
    rg_call call;
    rg_begin_call(&call, true);
    if (asked != Py_True || rg_require_open(self->registry, &call))
        rg_flush(self->registry, asked == Py_True ? &call.asked : &call.incidental, &call);
    return outcome(&call);
}

static PyObject *base_give_way(Base *self, PyObject *argument)
{
    uint64_t count = PyLong_AsUnsignedLong(argument);
    if (PyErr_Occurred())
        return NULL;
    rg_call call;
    rg_begin_call(&call, true);
    bool any = rg_give_way(self->registry, count, &call);
    return rg_succeeded(&call) ? PyBool_FromLong(any) : NULL;
}

static void find_dead(rg_registry *registry, mt_purpose purpose)
{
    Py_BEGIN_ALLOW_THREADS
    rg_find_dead(registry, purpose);
    Py_END_ALLOW_THREADS
}

static PyObject *base_end_dead(Base *self, PyObject *search)
{
    rg_registry *registry = self->registry;
    rg_call call;
    rg_begin_call(&call, true);
    if (rg_require_open(registry, &call)) {
        if (search == Py_True)
            /* Asking a driver about memory that another thread is freeing can crash the driver.
             * MT_FOR_SWEEP skips the tests that would risk that. */
            find_dead(registry, MT_FOR_SWEEP);
        rg_end_dead(registry, &call.incidental, &call);
        rg_await_endings(registry, RG_EVERYWHERE, &call);
    }
    return outcome(&call);
}

/* Runs one pass of the registry's thread. The GIL is already held, but the pass calls enter_python
 * anyway. That makes the interpreter's exit wait for the current pass, and keeps any further pass
 * from starting. */
static PyObject *base_take_turn(Base *self, PyObject *search)
{
    mt_gil gil;
    if (!rg_cache->enter_python(&gil))
        return Py_NewRef(Py_False);
    if (search == Py_True)
        find_dead(self->registry, MT_FOR_SWEEP);
    rg_call call;
    rg_begin_call(&call, true);
    rg_end_dead(self->registry, &call.incidental, &call);
    if (!rg_succeeded(&call))
        PyErr_WriteUnraisable((PyObject *)self);
    rg_cache->leave_python(gil);
    return Py_NewRef(Py_True);
}

static PyObject *base_close(Base *self, PyObject *Py_UNUSED(unused))
{
    if (rg_is_inherited(self->registry))
        return Py_NewRef(Py_None);
    rg_orphans -= self->core->is_orphan;
    self->core->is_orphan = false;
    rg_call call;
    rg_begin_call(&call, true);
    rg_close(self->registry, &call);
    return outcome(&call);
}

/* Garbage collection */

/* How many region slots to search for Python objects. Returns 0 for a registry that has no Python
 * registrar and no Python callback. Other threads may change that registry's slots without the GIL,
 * so reading them here would be unsafe. */
static uint32_t slots_with_objects(Base *self)
{
    return self->registry && self->registry->python ? self->registry->regions.used : 0;
}

static int base_traverse(Base *self, visitproc visit, void *arg)
{
    /* Closing the registry needs the registrar and its handles. So they are hidden from the garbage
     * collector until the registry is closed, and the collector cannot finalize them first. The
     * exception is a registrar that refers back to its registry, as after `self.registry =
     * Registry(self)`. The two then form a cycle, which could never be collected if the registrar
     * were hidden. */
    if (self->registry && (mt_load(self->registry->closed) ||
                           rg_reaches(self->registrar, (PyObject *)self) == RG_REACHES)) {
        for (uint32_t slot = slots_with_objects(self); slot; slot--) {
            Py_VISIT(rg_slot(self->registry, slot)->handle);
            Py_VISIT(rg_slot(self->registry, slot)->announced);
        }
        Py_VISIT(self->registrar);
    }
    Py_VISIT(self->on_register);
    Py_VISIT(self->on_drop);
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

/* There is no tp_clear. Any cycle runs through a registrar or a callback, and the collector can
 * break the cycle by clearing one of the other objects in it.
 *
 * The buffers of a region whose deregistration failed are leaked on purpose, because peers may
 * still be able to use the region's key. */
static void base_dealloc(Base *self)
{
    PyObject_GC_UnTrack(self);
    for (uint32_t slot = slots_with_objects(self); slot; slot--)
        self->registry->python->forget(rg_slot(self->registry, slot), true);
    if (self->registry)
        self->registry->object = NULL;
    Py_XDECREF(self->registrar);
    Py_XDECREF(self->on_register);
    Py_XDECREF(self->on_drop);
    Py_XDECREF(self->write_holds);
    Py_XDECREF((PyObject *)self->core);
    rg_free_object((PyObject *)self);
}

#define SIGNATURE \
    "($self, target, /, nbytes=None, *, access=None, hint=None, span=False, wait=True)\n--\n\n"

/* Wraps a method so that it refuses an object whose __init__ has not run. */
#define ATTACHED(function)                                                                         \
    static PyObject *function##_if_attached(Base *self, PyObject *argument)                        \
    {                                                                                              \
        return self->registry ? function(self, argument)                                           \
                              : PyErr_Format(PyExc_TypeError, "Registry.__init__ was not called"); \
    }
ATTACHED(rg_acquire_many_from_python)
ATTACHED(rg_keep_from_python)
ATTACHED(base_invalidate)
ATTACHED(base_flush)
ATTACHED(base_end_dead)
ATTACHED(base_close)
ATTACHED(rg_remote_handles)

/* The public methods must come first: see module.c. */
PyMethodDef rg_base_methods[] = {
    {"acquire", RG_METHOD(rg_acquire_from_python), METH_FASTCALL | METH_KEYWORDS,
     "acquire" SIGNATURE "A Lease on a registration of a buffer, or of `nbytes` at an address.\n\n"
     "`access` defaults to local, as much as the memory allows. `hint` is as in detect.\n"
     "A buffer whose bytes are not its values in C order needs `span=True`.\n"
     "For GPU memory it returns once the work queued on the buffer is done. `wait` may\n"
     "name an event or a stream instead, or be False if you have ordered the work yourself."},
    {"try_acquire", RG_METHOD(rg_try_from_python), METH_FASTCALL | METH_KEYWORDS,
     "try_acquire" SIGNATURE "Like acquire, but gives None where that would register or wait.\n\n"
     "It never calls the registrar, and never waits for another thread that does."},
    {"_attach", RG_METHOD(base_attach), METH_VARARGS, NULL},
    {"_publish", RG_METHOD(rg_publish_from_python), METH_VARARGS, NULL},
    {"_acquire_many", RG_METHOD(rg_acquire_many_from_python_if_attached), METH_VARARGS, NULL},
    {"_keep", RG_METHOD(rg_keep_from_python_if_attached), METH_VARARGS, NULL},
    {"_invalidate", RG_METHOD(base_invalidate_if_attached), METH_VARARGS, NULL},
    {"_flush", RG_METHOD(base_flush_if_attached), METH_O, NULL},
    {"_end_dead", RG_METHOD(base_end_dead_if_attached), METH_O, NULL},
    {"_take_turn", RG_METHOD(base_take_turn), METH_O, NULL},
    {"_close", RG_METHOD(base_close_if_attached), METH_NOARGS, NULL},
    {"_remote_handles", RG_METHOD(rg_remote_handles_if_attached), METH_NOARGS, NULL},
    {"_give_way", RG_METHOD(base_give_way), METH_O, NULL},
    {"__class_getitem__", Py_GenericAlias, METH_O | METH_CLASS, NULL},
    {0}};

static PyMemberDef members[] = {{"_registrar", T_OBJECT, offsetof(Base, registrar), READONLY, NULL},
                                {0}};
static PyType_Slot slots[] = {{Py_tp_members, members},
                              {Py_tp_dealloc, base_dealloc},
                              {Py_tp_traverse, base_traverse},
                              {Py_tp_methods, rg_base_methods},
                              {0}};
PyType_Spec rg_base_spec = {"registry._core.Base", sizeof(Base), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC, slots};
