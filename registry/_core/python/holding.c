/* Keeps buffers alive for as long as their regions need them, even if the garbage collector would
 * otherwise free them. */
#include "binding.h"

static bool hold_for_late_writes(Base *base, const rg_record *record, memtype_range range,
                                 PyObject *owner)
{
    PyObject *buffers = base->write_holds && record->access & MEMTYPE_REMOTE_WRITE
                            ? PyDict_GetItem(base->write_holds, record->handle)
                            : NULL;
    PyObject *key = buffers ? Py_BuildValue("kk", range.address, range.nbytes) : NULL;
    if (key)
        PyDict_SetItem(buffers, key, owner);
    Py_XDECREF(key);
    return buffers;
}

static bool is_publication(rg_region *region, uint64_t id)
{
    rg_lock(region->registry);
    bool is = region->id == id && region->published;
    rg_unlock(region->registry);
    return is;
}

/* Makes the region keep `owner` alive. Several arrays can lie in one region, for example on the
 * same page, so the region has a dict from each range to the object that owns that range. */
static bool add_buffer(rg_region *region, uint64_t id, memtype_range range, PyObject *owner)
{
    PyObject *key = Py_BuildValue("kk", range.address, range.nbytes), *fresh = PyDict_New();
    PyObject *buffers = key && fresh ? rg_buffers_of(region, id, fresh) : NULL;
    if (!buffers || buffers != fresh)
        Py_XDECREF(fresh);
    if (!key || !fresh ||
        (buffers && !PyDict_GetItem(buffers, key) && PyDict_SetItem(buffers, key, owner)))
        /* Out of memory: leaking the buffer is safer than leaving a key open on freed memory. */
        Py_INCREF(owner);
    Py_XDECREF(key);
    return buffers;
}

bool rg_hand_over(Base *base, rg_region *region, const rg_record *record, rg_role role,
                  memtype_range range, PyObject *owner)
{
    if (rg_is_inherited(base->registry))
        return false;
    PyObject *type, *value, *traceback; /* a deallocation may come while an exception is set */
    PyErr_Fetch(&type, &value, &traceback);
    /* A lease inside a publication can skip hold_for_late_writes, because the publication itself
     * keeps the buffer alive. */
    bool is_covered =
        base->write_holds && role != RG_PUBLISHES && is_publication(region, record->id);
    bool held = !is_covered && hold_for_late_writes(base, record, range, owner);
    bool taken =
        rg_wants_buffers(region, record->id) && add_buffer(region, record->id, range, owner);
    PyErr_Restore(type, value, traceback);
    return taken || held;
}

typedef struct {
    PyObject *wanted;
    int depth, budget;
    bool is_complete;
} search;

/* Returns 1 on finding the wanted object, or -1 when the budget runs out. Either stops the
 * search. */
static int look_in(PyObject *object, void *argument)
{
    search *state = argument;
    if (object == state->wanted)
        return 1;
    if (--state->budget < 0)
        return state->is_complete = false, -1;
    if (!PyObject_GC_IsTracked(object) || PyType_Check(object) || PyModule_Check(object))
        return 0;
    if (!state->depth ||
        /* Skip a registry, because traversing one would start this search again. */
        PyObject_TypeCheck(object, rg_base_type))
        return state->is_complete = false, 0;
    state->depth--;
    int stop =
        ((traverseproc)PyType_GetSlot(Py_TYPE(object), Py_tp_traverse))(object, look_in, state);
    state->depth++;
    return stop;
}

rg_reach rg_reaches(PyObject *from, PyObject *to)
{
    /* Deepen the search one level at a time, so that one large attribute cannot use up the budget
     * before its siblings are visited. */
    for (int depth = 2; depth <= 5; depth++) {
        search state = {to, depth, 2000, true};
        int stop = look_in(from, &state);
        if (stop || state.is_complete)
            return stop > 0 ? RG_REACHES : stop ? RG_MAY_REACH : RG_CANNOT_REACH;
    }
    return RG_MAY_REACH;
}
