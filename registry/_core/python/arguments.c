/* Converts a Python caller's arguments into a request for the core. */
#include "binding.h"
#include "python/numbers.h"
#include "ranges/clock.h"

bool rg_locate(PyObject *target, PyObject *nbytes, rg_wanted *out)
{
    memtype_view *view = &out->buffer.view;
    *out = (rg_wanted){.buffer.view.dense = true};
    if (nbytes == Py_None && PyLong_Check(target))
        return PyErr_Format(PyExc_TypeError, "an address needs a length: pass nbytes too");
    if (nbytes == Py_None) {
        bool read = !rg_cache->buffers->read(out->object = target, &out->buffer);
        view->owner = read ? view->owner : NULL;
        return read;
    }
    if (mt_read_number(target, &view->address) && mt_read_number(nbytes, &view->nbytes) &&
        view->address + view->nbytes >= view->address)
        return true;
    PyObject *range = PyObject_CallFunctionObjArgs(rg_py.checked_range, target, nbytes, NULL);
    bool read = range && PyArg_ParseTuple(range, "kk", &view->address, &view->nbytes);
    Py_XDECREF(range);
    return read;
}

static bool read_access(PyObject *access, rg_wanted *wanted)
{
    bool readonly = wanted->buffer.view.readonly;
    if (access == Py_None) {
        wanted->needs = readonly ? MEMTYPE_READ : wanted->object ? RG_LOCAL_BITS : RG_MOST;
        return true;
    }
    unsigned bits = 0;
    while (bits < 16 && access != rg_py.accesses[bits])
        bits++;
    if (bits == 16)
        return PyErr_Format(PyExc_TypeError,
                            "access must be an Access, such as Access.READ, not %R", access);
    if (!bits)
        return PyErr_Format(PyExc_ValueError, "access must allow something, such as Access.READ");
    wanted->needs = rg_needs(bits);
    return !(readonly && wanted->needs & MEMTYPE_WRITE) ||
           PyErr_Format(rg_py.error, "the buffer is read-only, so it cannot be registered for %S",
                        access);
}

bool rg_require_remote(unsigned needs)
{
    return needs & RG_REMOTE_BITS ||
           PyErr_Format(PyExc_ValueError, "publish needs remote access, such as "
                                          "Access.REMOTE_READ. For local access, use keep.");
}

static bool has_context(const rg_wanted *wanted)
{
    return wanted->object && wanted->buffer.flags & MT_HAS_CONTEXT;
}

/* Calls Cache.detect with the hint. A wrong or malformed hint raises. */
static PyObject *detect(Base *base, const rg_wanted *wanted, PyObject *hint)
{
    const memtype_view *view = &wanted->buffer.view;
    PyObject *method = PyObject_GetAttrString(base->core->cache, "detect");
    PyObject *args = !method               ? NULL
                     : has_context(wanted) ? PyTuple_Pack(1, wanted->object)
                                           : Py_BuildValue("kk", view->address, view->nbytes);
    PyObject *options = args ? Py_BuildValue("{sO}", "hint", hint) : NULL;
    PyObject *info = options ? PyObject_Call(method, args, options) : NULL;
    Py_XDECREF(options);
    Py_XDECREF(args);
    Py_XDECREF(method);
    return info;
}

static bool check_layout(const rg_wanted *wanted, const rg_options *options)
{
    int span = PyObject_IsTrue(options->span);
    if (!span)
        Py_XDECREF(PyObject_CallFunction(rg_py.refuse_layout, "Oi", wanted->object,
                                         (int)options->any_order));
    return span > 0;
}

bool rg_apply(Base *base, rg_wanted *wanted, const rg_options *options)
{
    const mt_buffer *buffer = &wanted->buffer;
    if (!read_access(options->access, wanted))
        return false;
    if (!buffer->view.nbytes)
        return true;
    unsigned refused = options->any_order ? MT_NOT_DENSE_VALUES : MT_NOT_IN_C_ORDER;
    wanted->refused = buffer->flags & refused ? 0 : (uint8_t)refused;
    if (mt_unlikely(buffer->flags & refused) && !check_layout(wanted, options))
        return false;
    if (options->hint == Py_None || rg_cache->unchecked_hint(base->registry->cache, options->hint))
        return true;
    PyObject *info = detect(base, wanted, options->hint);
    Py_XDECREF(info);
    return info;
}

/* What else a miss needs to know */

/* Reads the bounds of the object that a view is cut from. Unknown bounds leave *start and *end
 * unchanged. With `allocated`, the bounds count as unknown unless an allocator owns the memory. */
static bool read_bounds(const rg_wanted *wanted, bool allocated, uint64_t *start, uint64_t *end)
{
    mt_range whole;
    PyObject *owner = wanted->buffer.view.owner;
    if (owner && !allocated && rg_cache->buffers->whole(owner, &whole)) {
        *start = whole.start, *end = whole.start + whole.size;
        return true;
    }
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    PyObject *bounds = PyObject_CallFunctionObjArgs(rg_py.bounds, wanted->object,
                                                    allocated ? Py_True : Py_False, NULL);
    bool done = bounds == Py_None || (bounds && PyArg_ParseTuple(bounds, "kk", start, end));
    Py_XDECREF(bounds);
    return done;
}

static bool find_owner(rg_registry *registry, rg_request *request, const rg_wanted *wanted)
{
    const memtype_view *view = &wanted->buffer.view;
    if (!(request->array = view->owner))
        return true;
    /* If the registrar affects copies, only an allocator's array counts as an owner. So begin with
     * empty bounds, which contain no request. */
    bool allocated = rg_affects_copies(registry);
    uint64_t start = view->address, end = allocated ? start : start + view->nbytes;
    bool may_widen = !rg_key_bits(registry, request->needs) && !request->publish &&
                     !(registry->registrar.flags & MEMTYPE_EXACT);
    if ((may_widen || registry->settings.holds_owner) && wanted->object &&
        !read_bounds(wanted, allocated, &start, &end))
        return false;
    /* Check the bounds, because an extension may give an array any object as its base. */
    bool contains = start <= request->first && request->last < end;
    request->owner =
        contains ? (rg_span){start, end - 1} : (rg_span){request->first, request->last};
    request->is_allocated = allocated && contains;
    return true;
}

static bool find_caller(rg_acquiring *acquiring, rg_request *request)
{
    Core *core = acquiring->base->core;
    if (!core->find_caller || acquiring->has_caller)
        return true;
    uint64_t began = mt_now();
    acquiring->has_caller = rg_find_caller(core, &acquiring->call.caller);
    request->spent = mt_now() - began;
    return acquiring->has_caller;
}

/* Identifies the memory through Cache.detect if there is a hint, or if the buffer can be detected
 * only through its object (MT_HAS_CONTEXT). Otherwise the miss identifies it by address. */
static bool identify(rg_acquiring *acquiring, rg_request *request, const rg_wanted *wanted)
{
    if (acquiring->hint == Py_None && !has_context(wanted))
        return true;
    rg_wanted row = *wanted;
    row.buffer.view.address = request->first;
    row.buffer.view.nbytes = request->last - request->first + 1;
    PyObject *info = detect(acquiring->base, &row, acquiring->hint);
    request->identified = info && rg_cache->answer_of(info, &request->answer);
    if (request->identified && rg_cache->kind(request->answer.kind)->type == MEMTYPE_UNKNOWN)
        return rg_refuse_unknown(request, info, &acquiring->call);
    Py_XDECREF(info);
    return request->identified;
}

bool rg_describe_request(rg_call *call, rg_request *request)
{
    rg_acquiring *acquiring = (rg_acquiring *)call;
    const rg_wanted *wanted = acquiring->wanted + (acquiring->one_for_each_row ? request->row : 0);
    /* A batch may have millions of misses, so let Ctrl-C interrupt it at each one. */
    if (PyErr_CheckSignals())
        return rg_note_interrupt(call);
    if (find_owner(acquiring->base->registry, request, wanted) && find_caller(acquiring, request) &&
        identify(acquiring, request, wanted))
        return true;
    if (PyErr_Occurred() && rg_take_failure(call))
        rg_fail(call, 0, "%s", "");
    return false;
}
