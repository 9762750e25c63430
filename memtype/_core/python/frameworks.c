/* The readers of CuPy, JAX and Arrow. Each mirrors its file in memtype/_buffers. */
#include "readers.h"

/* CuPy */

static bool read_cupy_layout(PyObject *array, uint64_t address, mt_array *out)
{
    MT_NAME(dtype);
    MT_NAME(_c_contiguous);
    MT_NAME(size);
    MT_NAME(shape);
    MT_NAME(strides);
    PyObject *dtype = mt_get(array, &dtype_name);
    const mt_dtype *facts = dtype ? mt_dtype_of(dtype) : NULL;
    bool plain = facts && !facts->has_objects;
    out->layout = mt_flat_layout(address, plain ? facts->itemsize : 0);
    Py_XDECREF(dtype);
    if (!plain)
        return false;
    uint64_t count;
    if (mt_take_is(mt_get(array, &_c_contiguous_name), Py_True))
        return mt_take_number(mt_get(array, &size_name), &count) &&
               !__builtin_mul_overflow(out->layout.itemsize, count, &out->layout.itemsize);
    PyObject *shape = PyErr_Occurred() ? NULL : mt_get(array, &shape_name);
    PyObject *strides = shape ? mt_get(array, &strides_name) : NULL;
    bool read = strides && mt_read_dimensions(shape, strides, &out->room, &out->layout);
    Py_XDECREF(shape);
    Py_XDECREF(strides);
    return read;
}

bool mt_read_cupy(PyObject *object, const mt_route *Py_UNUSED(route), mt_need need, mt_array *out)
{
    MT_NAME(data);
    MT_NAME(mem);
    MT_NAME(ptr);
    static mt_name start_name = {.text = "ptr"};
    MT_NAME(size);
    MT_NAME(device_id);
    uint64_t address, device;
    mt_range owned;
    PyObject *pointer = mt_get(object, &data_name), *memory = mt_get(pointer, &mem_name);
    bool read = memory && mt_take_number(mt_get(pointer, &ptr_name), &address) &&
                mt_take_number(mt_get(memory, &start_name), &owned.start) &&
                mt_take_number(mt_get(memory, &size_name), &owned.size) &&
                read_cupy_layout(object, address, out) && mt_measure_array(out) &&
                mt_lies_in(out, owned);
    if (read && need != MT_NEED_SPAN &&
        (read = mt_take_number(mt_get(pointer, &device_id_name), &device))) {
        mt_hold_movable(object, false, out);
        out->buffer.flags |= MT_ON_CUPY_STREAM;
        out->buffer.device = (int)device;
    }
    Py_XDECREF(pointer);
    Py_XDECREF(memory);
    return read;
}

/* JAX */

static bool is_on_cpu(PyObject *array)
{
    MT_NAME(platform);
    PyObject *name = mt_call(array, &platform_name);
    bool same = name && PyUnicode_Check(name) && !PyUnicode_CompareWithASCIIString(name, "cpu");
    Py_XDECREF(name);
    return same;
}

/* Computes the size from the shape and dtype, at a fifth of the cost of asking the runtime. For
 * one-byte dtypes that numpy lacks, it still asks the runtime, which may pack several such elements
 * into a byte. The CPU's runtime overstates their size, so there they are left to Python. */
static bool read_jax_size(PyObject *array, mt_array *out, int *ndim)
{
    MT_NAME(aval);
    MT_NAME(shape);
    MT_NAME(dtype);
    MT_NAME(on_device_size_in_bytes);
    mt_layout *at = &out->layout;
    PyObject *abstract = mt_get_plainly(array, &aval_name);
    PyObject *dtype = mt_get_plainly(abstract, &dtype_name);
    PyObject *shape = dtype ? mt_get_plainly(abstract, &shape_name) : NULL;
    const mt_dtype *facts = shape ? mt_dtype_of(dtype) : NULL;
    bool read = facts;
    if (read && (facts->itemsize > 1 || facts->is_builtin)) {
        at->itemsize = facts->itemsize;
        read = mt_read_dimensions(shape, Py_None, &out->room, at);
        *ndim = at->ndim;
    } else if (read) {
        *ndim = (int)PyTuple_Size(shape);
        read = !is_on_cpu(array) && !PyErr_Occurred() &&
               mt_take_number(mt_call(array, &on_device_size_in_bytes_name), &at->itemsize);
    }
    Py_XDECREF(abstract);
    Py_XDECREF(dtype);
    Py_XDECREF(shape);
    return read;
}

/* Compares the layout's text with that of a row-major layout. (XLA lists the dimensions from minor
 * to major.) That takes a tenth of the time of reading array.format. If the text differs, the array
 * is left to Python, which does read array.format. */
static bool is_row_major(PyObject *array, int ndim)
{
    static const char *const row_major[] = {"{1,0}", "{2,1,0}", "{3,2,1,0}", "{4,3,2,1,0}"};
    MT_NAME(_pjrt_layout);
    if (ndim < 2 || ndim - 2 >= (int)Py_ARRAY_LENGTH(row_major))
        return ndim < 2;
    PyObject *layout = mt_get_plainly(array, &_pjrt_layout_name);
    PyObject *text = layout ? PyObject_Str(layout) : NULL;
    bool same = text && !PyUnicode_CompareWithASCIIString(text, row_major[ndim - 2]);
    Py_XDECREF(text);
    Py_XDECREF(layout);
    return same;
}

bool mt_read_jax(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    MT_NAME(unsafe_buffer_pointer);
    MT_NAME(is_ready);
    int ndim = 0;
    out->layout = mt_flat_layout(0, 0);
    if (!mt_take_number(mt_call(object, &unsafe_buffer_pointer_name), &out->layout.address) ||
        !read_jax_size(object, out, &ndim) || !mt_measure_array(out))
        return false;
    if (need == MT_NEED_SPAN)
        return true;
    if (!mt_take_is(mt_call(object, &is_ready_name), Py_True))
        return false;
    if (is_on_cpu(object)) {
        out->buffer.flags = MT_CAN_MOVE;
        return mt_read_fixed_export(object, route, need, out);
    }
    if (PyErr_Occurred() || !is_row_major(object, ndim))
        return false;
    mt_hold_movable(object, true, out);
    return true;
}

/* Arrow */

/* Reads an Arrow Buffer, unless it is a slice of another Buffer. */
bool mt_read_arrow(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    MT_NAME(parent);
    if (!mt_take_is(mt_get(object, &parent_name), Py_None) ||
        !mt_read_export(object, route, need, out))
        return false;
    if (need == MT_NEED_SPAN)
        Py_DECREF(out->buffer.view.owner);
    return true;
}
