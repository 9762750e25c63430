/* The core's calls into Python. */
#include "binding.h"
#include "ranges/clock.h"

static Base *base_of(const rg_region *region) { return (Base *)region->registry->object; }

static bool is_native(const rg_region *region)
{
    return region->registry->registrar.register_region;
}

/* The registrar and the callbacks */

/* Clears the exception that the registrar has raised, and records it in `call`. */
static void note_refusal(const rg_region *region, rg_call *call)
{
    PyObject *error = rg_take_failure(call);
    if (!error || PyErr_GivenExceptionMatches(error, rg_py.error))
        rg_fail(call, error ? rg_errno_of(error) : 0, "%s", "");
    else
        rg_fail(call, rg_errno_of(error), RG_REFUSED, region->registry->settings.name,
                region->nbytes, rg_start(region));
}

/* The regions' addresses and lengths, or their handles. */
static PyObject *list_of(const rg_region *first, bool handles)
{
    PyObject *list = PyList_New(0);
    for (const rg_region *region = first; list && region; region = region->next_in_call) {
        PyObject *item = handles ? Py_NewRef(region->handle)
                                 : Py_BuildValue("kk", rg_start(region), region->nbytes);
        if (!item || PyList_Append(list, item))
            Py_CLEAR(list);
        Py_XDECREF(item);
    }
    return list;
}

static bool register_one(rg_region *region, PyObject *info, PyObject *access)
{
    PyObject *address = PyLong_FromUnsignedLong(rg_start(region));
    PyObject *nbytes = address ? PyLong_FromUnsignedLong(region->nbytes) : NULL;
    if (nbytes)
        region->handle = PyObject_CallMethodObjArgs(base_of(region)->registrar, rg_py.register_name,
                                                    address, nbytes, info, access, NULL);
    Py_XDECREF(address);
    Py_XDECREF(nbytes);
    return region->handle;
}

static bool register_many(rg_region *first, PyObject *info, PyObject *access, rg_call *call)
{
    PyObject *registrar = base_of(first)->registrar, *ranges = list_of(first, false);
    Py_ssize_t count = ranges ? PyList_Size(ranges) : 0, i = 0;
    PyObject *result =
        ranges ? PyObject_CallMethod(registrar, "register_many", "OOO", ranges, info, access)
               : NULL;
    PyObject *handles = result ? PySequence_List(result) : NULL;
    bool done = handles && PyList_Size(handles) == count;
    for (rg_region *region = first; done && region; region = region->next_in_call)
        region->handle = Py_NewRef(PyList_GetItem(handles, i++));
    if (result && !done) { /* a bug in the registrar: raise it, since a retry would hide it */
        PyErr_Format(PyExc_TypeError, "register_many must return one handle for each range");
        rg_note_interrupt(call);
    }
    Py_XDECREF(handles);
    Py_XDECREF(result);
    Py_XDECREF(ranges);
    return done;
}

static bool register_regions(rg_region *first, rg_call *call)
{
    bool done;
    if (is_native(first)) {
        Py_BEGIN_ALLOW_THREADS
        done = rg_register_natively(first, call);
        Py_END_ALLOW_THREADS
        return done;
    }
    PyObject *info = rg_cache->info_of(&first->answer);
    PyObject *access = rg_py.accesses[first->grants & ~RG_MOST];
    done = info && (first->next_in_call ? register_many(first, info, access, call)
                                        : register_one(first, info, access));
    if (!done && PyErr_Occurred())
        note_refusal(first, call);
    Py_XDECREF(info);
    return done;
}

static bool read_handle_value(rg_region *region)
{
    if (!region->handle || !PyIndex_Check(region->handle))
        return true;
    PyObject *number = PyNumber_Index(region->handle);
    uint64_t value = number ? PyLong_AsUnsignedLong(number) : 0;
    Py_XDECREF(number);
    if (!PyErr_Occurred())
        region->handle_value = value;
    else if (PyErr_ExceptionMatches(PyExc_Exception)) /* not an integer that fits in 64 bits */
        PyErr_Clear();
    return !PyErr_Occurred();
}

static bool announce(rg_region *region, rg_call *call)
{
    Base *base = base_of(region);
    PyObject *object = NULL;
    bool done = read_handle_value(region);
    if (done && (base->on_register != Py_None || base->on_drop != Py_None)) {
        rg_record record = rg_record_of(region);
        done = (object = rg_region_object(&record));
        Py_XDECREF(record.handle);
    }
    if (done && base->on_register != Py_None) {
        PyObject *result = PyObject_CallFunctionObjArgs(base->on_register, object, NULL);
        done = result;
        Py_XDECREF(result);
    }
    if (done) {
        region->announced = object;
        return true;
    }
    rg_take_failure(call);
    Py_XDECREF(object);
    return rg_fail(call, 0, "on_register raised an error");
}

/* Bounds the loop below, in which every try could raise a RecursionError. */
#define MOST_INTERRUPTS 64

/* Handles pending signals now, along with the interrupts that earlier calls from C have postponed
 * (see mt_drop_or_put_off). Otherwise such an exception would be raised at the first line of the
 * next Python function called, and that whole function would be skipped.
 *
 * Calling an empty function raises the postponed exceptions. Py_MakePendingCalls would raise them
 * too, but it always takes a lock that the SIGTERM handler for statistics dumps needs. Signals are
 * checked last, because a signal may arrive while the empty function has yielded the GIL to another
 * thread. */
static void handle_signals(rg_call *call)
{
    for (int tries = 0; tries < MOST_INTERRUPTS; tries++) {
        PyObject *result = PyObject_CallNoArgs(rg_py.do_nothing);
        Py_XDECREF(result);
        if (result && !PyErr_CheckSignals())
            return;
        rg_note_interrupt(call);
    }
}

static bool note_drop(const rg_region *region, PyObject *result, rg_call *call)
{
    if (!result && rg_take_failure(call))
        rg_fail(call, 0, RG_DROP_FAILED, region->nbytes, rg_start(region));
    Py_XDECREF(result);
    return result;
}

static void withdraw(rg_region *region, rg_call *call)
{
    PyObject *on_drop = base_of(region)->on_drop;
    if (region->announced && on_drop != Py_None) {
        handle_signals(call);
        note_drop(region, PyObject_CallFunctionObjArgs(on_drop, region->announced, NULL), call);
    }
}

static bool deregister_regions(rg_region *first, rg_call *call)
{
    if (is_native(first)) {
        Py_BEGIN_ALLOW_THREADS
        rg_deregister_natively(first, call);
        Py_END_ALLOW_THREADS
        return true;
    }
    PyObject *registrar = base_of(first)->registrar;
    PyObject *handles = first->next_in_call ? list_of(first, true) : NULL;
    PyErr_Clear(); /* if there is no memory for the list, deregister the regions one by one */
    bool done = true;
    for (rg_region *region = first; !handles && region; region = region->next_in_call) {
        handle_signals(call);
        done &= note_drop(
            region,
            PyObject_CallMethodObjArgs(registrar, rg_py.deregister_name, region->handle, NULL),
            call);
    }
    if (!handles)
        return done;
    Py_ssize_t count = PyList_Size(handles);
    handle_signals(call);
    PyObject *result = PyObject_CallMethod(registrar, "deregister_many", "(N)", handles);
    if (!result && rg_take_failure(call))
        rg_fail(call, 0, "dropping %zd registrations failed, and the registry will not try again",
                count);
    Py_XDECREF(result);
    return result;
}

bool rg_read_keys(rg_region *region)
{
    memtype_keys keys;
    PyObject *result =
        PyObject_CallMethod(base_of(region)->registrar, "keys", "(O)", region->handle);
    PyObject *fields = result ? PySequence_Tuple(result) : NULL;
    bool done = fields && PyArg_ParseTuple(fields, "IIk;keys() must give (lkey, rkey, address)",
                                           &keys.lkey, &keys.rkey, &keys.address);
    if (done && !mt_load(region->has_keys)) {
        /* Write the keys only once: after `has_keys` is set, other threads may be reading them. */
        region->keys = keys;
        mt_store(region->has_keys, true);
    }
    Py_XDECREF(fields);
    Py_XDECREF(result);
    return done;
}

static void forget(rg_region *region, bool handle_too)
{
    Py_CLEAR(region->announced);
    if (handle_too)
        Py_CLEAR(region->handle);
}

const rg_python rg_python_parts = {register_regions, announce, withdraw, deregister_regions,
                                   forget};

/* The interpreter services that every registry needs */

static void *release_gil(void) { return PyEval_SaveThread(); }
static void restore_gil(void *thread_state) { PyEval_RestoreThread(thread_state); }

static bool sleep_without_gil(rg_registry *registry, uint64_t wakes, rg_call *call)
{
    const uint64_t between_signal_checks = 20 * MT_MILLISECOND;
    if (!Py_IsInitialized()) /* Python has shut down, so the awaited threads may never finish */
        return false;
    if (!PyGILState_GetThisThreadState()) {
        /* A thread that Python does not know cannot hold the GIL. */
        rg_sleep(registry, wakes, between_signal_checks);
        return true;
    }
    mt_gil gil;
    if (!rg_cache->enter_python(&gil))
        return false;
    Py_BEGIN_ALLOW_THREADS
    rg_sleep(registry, wakes, between_signal_checks);
    Py_END_ALLOW_THREADS
    bool goes_on = !PyErr_CheckSignals() || rg_note_interrupt(call);
    rg_cache->leave_python(gil);
    return goes_on;
}

static void discard(PyObject *object)
{
    mt_gil gil;
    if (rg_cache->enter_python(&gil)) {
        Py_DECREF(object);
        rg_cache->leave_python(gil);
    }
}

static void log_failure(rg_failure *failure, rg_call *call)
{
    mt_gil gil;
    if (!rg_cache->enter_python(&gil))
        return;
    PyObject *error = rg_exception_for(failure);
    PyObject *result = error ? PyObject_CallFunctionObjArgs(rg_py.log, error, NULL) : NULL;
    if (!result)
        rg_note_interrupt(call);
    Py_XDECREF(result);
    Py_XDECREF(error);
    rg_cache->leave_python(gil);
}

static bool make_way(rg_registry *registry, int code, uint64_t count, rg_call *call)
{
    mt_gil gil;
    if (!rg_cache->enter_python(&gil))
        return false;
    PyObject *result = PyObject_CallFunction(rg_py.make_way, "Oik", registry->object, code, count);
    bool any = result ? result == Py_True : rg_note_interrupt(call);
    Py_XDECREF(result);
    rg_cache->leave_python(gil);
    return any;
}

static void close_orphans(rg_call *call)
{
    mt_gil gil;
    if (!rg_cache->enter_python(&gil))
        return;
    PyObject *result = PyObject_CallNoArgs(rg_py.close_orphans);
    if (!result)
        rg_note_interrupt(call);
    Py_XDECREF(result);
    rg_cache->leave_python(gil);
}

static void *start_in_python(void *Py_UNUSED(unused))
{
    mt_gil gil;
    if (rg_cache->enter_python(&gil)) {
        PyObject *result = PyObject_CallNoArgs(rg_py.start_threads);
        if (!result)
            PyErr_WriteUnraisable(rg_py.start_threads);
        Py_XDECREF(result);
        rg_cache->leave_python(gil);
    }
    return NULL;
}

/* The caller may be a finalizer, or a thread that must not wait for the GIL. So a short-lived
 * thread makes the call into Python. */
static bool start_threads(void)
{
    pthread_t thread;
    return !pthread_create(&thread, NULL, start_in_python, NULL) && !pthread_detach(thread);
}

const rg_interpreter rg_interpreter_services = {release_gil,   restore_gil,  sleep_without_gil,
                                                discard,       log_failure,  make_way,
                                                close_orphans, start_threads};
