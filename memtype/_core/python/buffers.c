/* Finds the bytes of an object. It picks a reader by the object's type, and asks Python if the type
 * has no reader or the reader declines. */
#include "failure.h"
#include "numpy.h"

/* The order of the fields of memtype._buffers.description.Description, and of View. */
enum { ADDRESS, ITEMSIZE, SHAPE, STRIDES, READONLY, OWNER, FLAGS, DEVICE };
enum { VIEW_ADDRESS, VIEW_NBYTES, VIEW_DENSE, VIEW_READONLY, VIEW_OWNER };

static PyObject *call_provided(const char *name, PyObject *argument)
{
    PyObject *function = mt_provided(name);
    PyObject *result = function ? PyObject_CallFunctionObjArgs(function, argument, NULL) : NULL;
    Py_XDECREF(function);
    return result;
}

bool mt_measure_description(PyObject *description, mt_array *out)
{
    return PyTuple_GetItem(description, DEVICE) &&
           mt_as_u64(PyTuple_GetItem(description, ADDRESS), &out->layout.address) &&
           mt_as_u64(PyTuple_GetItem(description, ITEMSIZE), &out->layout.itemsize) &&
           mt_read_dimensions(PyTuple_GetItem(description, SHAPE),
                              PyTuple_GetItem(description, STRIDES), &out->room, &out->layout) &&
           mt_measure_array(out);
}

static bool read_in_python(PyObject *object, const mt_route *Py_UNUSED(route), mt_need need,
                           mt_array *out)
{
    PyObject *found = call_provided("describe", object);
    bool read = found && mt_measure_description(found, out);
    if (read && need != MT_NEED_SPAN) {
        out->buffer.view.readonly = PyTuple_GetItem(found, READONLY) == Py_True;
        out->buffer.view.owner = Py_NewRef(PyTuple_GetItem(found, OWNER));
        out->buffer.flags = (unsigned)PyLong_AsLong(PyTuple_GetItem(found, FLAGS));
        out->buffer.device = (int)PyLong_AsLong(PyTuple_GetItem(found, DEVICE));
    }
    Py_XDECREF(found);
    return read;
}

/* Reads an object that supplies its own View, as a heap's Buffer does. */
static bool read_own_view(PyObject *object, const mt_route *Py_UNUSED(route), mt_need need,
                          mt_array *out)
{
    static mt_name method = {.text = "__memtype_view__"};
    PyObject *view = mt_call(object, &method);
    PyObject *owner = view ? PyTuple_GetItem(view, VIEW_OWNER) : NULL;
    out->layout = mt_flat_layout(0, 0);
    bool read = owner && mt_as_u64(PyTuple_GetItem(view, VIEW_ADDRESS), &out->layout.address) &&
                mt_as_u64(PyTuple_GetItem(view, VIEW_NBYTES), &out->layout.itemsize) &&
                mt_measure_array(out);
    if (read && need != MT_NEED_SPAN) {
        out->buffer.view.readonly = PyTuple_GetItem(view, VIEW_READONLY) == Py_True;
        out->buffer.view.owner = Py_NewRef(owner);
    }
    Py_XDECREF(view);
    return read;
}

static mt_reader read_numpy, read_numpy_span, read_export;

mt_inline bool is_numpy(mt_reader *read) { return read == read_numpy || read == read_numpy_span; }

/* The readers, under the names that memtype._buffers.route returns. */
static const struct {
    const char *name;
    mt_reader *read;
    bool plain_export;
} readers[] = {
    {"fixed export", mt_read_fixed_export, true},
    {"export", read_export, true},
    {"numpy", read_numpy, false},
    {"numpy span", read_numpy_span, false},
    {"torch", mt_read_torch, false},
    {"cupy", mt_read_cupy, false},
    {"jax", mt_read_jax, false},
    {"arrow", mt_read_arrow, false},
    {"own view", read_own_view, false},
    {"python", read_in_python, false},
};

/* Each route holds a reference to its type, so the type's address cannot be reused. */
static mt_route routes[64];

static mt_route learn(PyObject *object, mt_route *slot)
{
    mt_route found = {.type = Py_TYPE(object)};
    PyObject *name = call_provided("route", (PyObject *)found.type);
    if (!name) {
        mt_discard_error();
        return found;
    }
    for (size_t i = 0; PyUnicode_Check(name) && i < sizeof readers / sizeof *readers; i++) {
        if (!PyUnicode_CompareWithASCIIString(name, readers[i].name)) {
            found.read = readers[i].read;
            found.plain_export = readers[i].plain_export;
        }
    }
    Py_DECREF(name);
    if (found.read == mt_read_torch && !mt_prepare_torch(object, &found)) {
        mt_discard_error();
        found.read = read_in_python;
    }
    PyObject *displaced = (PyObject *)slot->type;
    Py_INCREF((PyObject *)found.type);
    *slot = found;
    Py_XDECREF(displaced);
    return found;
}

mt_inline mt_route *slot_of(PyObject *object)
{
    return &routes[(uintptr_t)Py_TYPE(object) * 0x9e3779b97f4a7c15ull >> 58];
}

/* Returns a copy, because reading an object may run Python, which may give the slot to another
 * type. */
mt_inline mt_route route_of(PyObject *object)
{
    mt_route *slot = slot_of(object);
    return mt_likely(slot->type == Py_TYPE(object)) ? *slot : learn(object, slot);
}

mt_route mt_route_of(PyObject *object) { return route_of(object); }

mt_inline bool locate_export(PyObject *object, uint64_t *address, uint64_t *nbytes)
{
    Py_buffer view;
    mt_layout at;
    if (PyObject_GetBuffer(object, &view, PyBUF_STRIDES)) {
        mt_discard_error();
        return false;
    }
    *address = (uintptr_t)view.buf;
    *nbytes = (uint64_t)view.len;
    bool located = (view.ndim == 1 && view.strides && view.strides[0] == view.itemsize &&
                    view.len > 0 && view.buf) ||
                   (at = mt_buffer_layout(&view), mt_measure(&at, address, nbytes));
    if (!located)
        mt_discard_error();
    PyBuffer_Release(&view);
    return located;
}

mt_inline bool span_of(PyObject *object, const mt_route *route, uint64_t *address, uint64_t *nbytes)
{
    mt_array array;
    if (route->plain_export)
        return locate_export(object, address, nbytes);
    if (!route->read || !route->read(object, route, MT_NEED_SPAN, &array)) {
        mt_discard_error();
        return false;
    }
    *address = array.buffer.view.address;
    *nbytes = array.buffer.view.nbytes;
    return true;
}

bool mt_span_of(PyObject *object, uint64_t *address, uint64_t *nbytes)
{
    mt_route route = route_of(object);
    return span_of(object, &route, address, nbytes);
}

/* Views. A view's base object can be of any type, and may have been resized since the view was
 * made. So we check that the view still lies in the memory that its base owns. */

/* Follows a chain of arrays and memoryviews to its base object, and finds the memory that the base
 * owns now. With MT_NEED_SPAN it follows only the links that are very cheap to follow. */
static bool base_range(PyObject *base, mt_need need, mt_range *out)
{
    MT_NAME(obj);
    *out = MT_ANYWHERE;
    bool is_exported = false;
    while (base) {
        mt_reader *read = route_of(base).read;
        if (read == read_numpy_span && need == MT_NEED_OWNER) {
            return false; /* the base may name a stream, which only Python can read */
        } else if (is_numpy(read)) {
            const ndarray *array = (const ndarray *)base;
            if (!mt_is_view(array))
                return mt_owned_range(array, out);
            base = array->base;
            is_exported = false; /* an array holds no export of its base */
        } else if (read == mt_read_fixed_export) {
            /* numpy holds such a base without an export, so the base may have been resized. */
            return mt_span_of(base, &out->start, &out->size);
        } else if (need == MT_NEED_SPAN) {
            return true;
        } else if (PyCapsule_CheckExact(base)) {
            return !mt_exported_tensor_has_moved(base);
        } else if (PyMemoryView_Check(base)) {
            if (!(base = mt_get(base, &obj_name)))
                return false;
            Py_DECREF(base); /* the memoryview holds it */
            base = base == Py_None ? NULL : base;
            is_exported = true;
        } else if (read == mt_read_torch || read == mt_read_arrow) {
            return mt_span_of(base, &out->start, &out->size);
        } else {
            return read || is_exported;
        }
    }
    return true;
}

static bool read_numpy(PyObject *object, const mt_route *Py_UNUSED(route), mt_need need,
                       mt_array *out)
{
    const ndarray *array = (const ndarray *)object;
    mt_range owned = MT_ANYWHERE;
    return (!mt_is_view(array) || base_range(array->base, need, &owned)) &&
           mt_read_ndarray(object, owned, need, out);
}

/* Finds the span of a numpy subclass that may have a mask or a stream. It declines to read more,
 * because only Python can see the mask or the stream. */
static bool read_numpy_span(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    return need == MT_NEED_SPAN && read_numpy(object, route, need, out);
}

static bool read_export(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    mt_range owned;
    if (!mt_read_export(object, route, need, out))
        return false;
    if (!PyMemoryView_Check(object) || (base_range(object, need, &owned) && mt_lies_in(out, owned)))
        return true;
    Py_DECREF(out->buffer.view.owner);
    return false;
}

/* Any object */

/* Asking torch for the data pointer of a copy-on-write tensor would make it copy the tensor. So for
 * such a tensor this gives the range of the whole storage instead. The storage is one allocation,
 * so its memory type is the tensor's too. */
bool mt_locate(PyObject *object, uint64_t *address, uint64_t *nbytes)
{
    mt_route route = route_of(object);
    mt_range shared;
    if (route.get_storage) {
        if (mt_copy_on_write_range(object, &route, &shared)) {
            *address = shared.start, *nbytes = shared.size;
            return true;
        }
        if (PyErr_Occurred())
            mt_discard_error();
    }
    return span_of(object, &route, address, nbytes);
}

bool mt_array_read(PyObject *object, mt_need need, mt_array *out)
{
    mt_route route = route_of(object);
    out->buffer.flags = 0;
    if (mt_unlikely(!route.read || !route.read(object, &route, need, out))) {
        if (route.read == read_in_python || !mt_may_ask_python() ||
            !read_in_python(object, &route, need, out))
            return false;
    }
    memtype_view *view = &out->buffer.view;
    out->buffer.flags |= mt_layout_flags(&out->layout, view->nbytes);
    view->dense = !(out->buffer.flags & MT_NOT_DENSE);
    return true;
}

int mt_buffer_read(PyObject *object, mt_buffer *out)
{
    mt_array array;
    if (!mt_array_read(object, MT_NEED_OWNER, &array))
        return -1;
    *out = array.buffer;
    return 0;
}

int mt_view(PyObject *object, memtype_view *out)
{
    mt_array array;
    if (!mt_array_read(object, MT_NEED_OWNER, &array))
        return -1;
    *out = array.buffer.view;
    return 0;
}

bool mt_buffer_whole(PyObject *owner, mt_range *out)
{
    owner = mt_exporter(owner);
    bool read = mt_is_torch_storage(owner) ? mt_storage_range(owner, out)
                                           : base_range(owner, MT_NEED_OWNER, out);
    return read && out->size != MT_ANYWHERE.size;
}

static bool is_as_leased(const mt_array *now, const mt_leased *leased)
{
    mt_range span = {now->buffer.view.address, now->buffer.view.nbytes}, bytes = leased->bytes;
    return (!bytes.size || mt_contains(span, bytes.start, bytes.size)) &&
           (leased->is_part || span.size == bytes.size) &&
           !((now->buffer.flags | mt_layout_flags(&now->layout, span.size)) & leased->refused) &&
           (!leased->pieces_hash || leased->pieces_hash == mt_hash_pieces(&now->layout, span.size));
}

/* mt_buffer_in_place for an owner that is a pair. An object that can no longer be read gives 0, as
 * if it had moved. */
static int points_at(PyObject *owner, const mt_leased *leased)
{
    mt_array now;
    PyObject *object = mt_followed(owner);
    mt_route route = route_of(object);
    now.buffer.flags = 0;
    if (mt_read_torch_again(object, &route, mt_exporter(owner), &now))
        return is_as_leased(&now, leased);
    if (!mt_may_ask_python() || !mt_array_read(object, MT_NEED_OWNER, &now))
        return mt_may_ask_python() ? 0 : -1;
    bool is_same = is_as_leased(&now, leased);
    Py_DECREF(now.buffer.view.owner);
    return is_same;
}

/* Whether an object that is its own owner has changed. False may come with an exception. */
static bool has_changed(PyObject *object, const mt_leased *leased)
{
    /* A numpy array can be given other strides, and by __setstate__ other memory. */
    if (is_numpy(route_of(object).read)) {
        mt_array now;
        now.buffer.flags = 0;
        return mt_read_ndarray(object, MT_ANYWHERE, MT_NEED_SPAN, &now) &&
               !is_as_leased(&now, leased);
    }
    mt_range now; /* an object that has grown may still cover its old bytes, even if it moved */
    return !leased->is_part && mt_span_of(object, &now.start, &now.size) &&
           now.size > leased->bytes.size;
}

int mt_buffer_in_place(PyObject *owner, const mt_leased *leased)
{
    if (mt_followed(owner))
        return points_at(owner, leased);
    owner = mt_exporter(owner);
    if (has_changed(owner, leased))
        return 0;
    if (!mt_may_ask_python())
        return -1;
    mt_range owned, bytes = leased->bytes;
    if (!bytes.size ||
        (mt_buffer_whole(owner, &owned) && mt_contains(owned, bytes.start, bytes.size)))
        return 1;
    PyObject *function = mt_may_ask_python() ? mt_provided("in_place") : NULL;
    PyObject *result =
        function ? PyObject_CallFunction(function, "Okk", owner, bytes.start, bytes.size) : NULL;
    Py_XDECREF(function);
    return result ? mt_take_is(result, Py_True) : -1;
}
