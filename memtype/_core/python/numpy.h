/* The reader of numpy's arrays. It reads an array's C fields directly, at a third of the cost of
 * the buffer protocol. That leaves time to check that a view still lies inside its base array. */
#ifndef MT_NUMPY_H
#define MT_NUMPY_H

#include "readers.h"

/* The start of PyArrayObject. This layout is part of numpy's ABI: numpy's macros, such as
 * PyArray_DATA, compile these offsets into every extension, and numpy 1 and 2 use the same
 * offsets. */
typedef struct {
    PyObject_HEAD
    char *data;
    int ndim;
    int64_t *shape, *strides;
    PyObject *base, *dtype;
    unsigned flags;
} ndarray;

#define OWNS_DATA 0x4u
#define WRITEABLE 0x400u
#define WARNS_ON_WRITE 0x80000000u /* numpy exports such an array as read-only */

/* An array with a base is not always a view. A temporary copy made with WRITEBACKIFCOPY has the
 * original as its base, but owns its data. */
mt_inline bool mt_is_view(const ndarray *array)
{
    return array->base && !(array->flags & OWNS_DATA);
}

/* If the array owns its data, sets *out to that memory. Such an array has no gaps, so the size
 * follows from the shape, and the strides can be ignored. */
mt_inline bool mt_owned_range(const ndarray *array, mt_range *out)
{
    if (!(array->flags & OWNS_DATA))
        return true;
    const mt_dtype *dtype = mt_dtype_of(array->dtype);
    if (!dtype)
        return false;
    *out = (mt_range){(uintptr_t)array->data, dtype->itemsize};
    for (int i = 0; i < array->ndim; i++)
        out->size *= (uint64_t)array->shape[i];
    return true;
}

/* `owned` is the memory that the array must lie in. */
mt_inline bool mt_read_ndarray(PyObject *object, mt_range owned, mt_need need, mt_array *out)
{
    const ndarray *array = (const ndarray *)object;
    const mt_dtype *dtype = mt_dtype_of(array->dtype);
    if (!dtype)
        return false;
    out->layout = (mt_layout){(uintptr_t)array->data, dtype->itemsize, array->ndim,
                              array->shape,           array->strides,  1};
    if (!mt_measure_array(out) || !mt_lies_in(out, owned))
        return false;
    if (need == MT_NEED_SPAN)
        return true;
    if (dtype->has_objects)
        return false;
    mt_hold_movable(object, (array->flags & (WRITEABLE | WARNS_ON_WRITE)) != WRITEABLE, out);
    return true;
}

#endif
