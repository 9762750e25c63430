#include "layout.h"

#include "buffers.h"

bool mt_malformed(const char *why)
{
    PyErr_Format(PyExc_ValueError, "the buffer describes itself wrongly: %s", why);
    return false;
}

static bool read_numbers(PyObject *tuple, Py_ssize_t count, int64_t *out)
{
    if (!PyTuple_Check(tuple) || Py_SIZE(tuple) != count || count > MT_MAX_DIMENSIONS)
        return mt_malformed("its strides do not match its shape, or it has too many dimensions");
    for (Py_ssize_t i = 0; i < count; i++) {
        int overflow;
        out[i] = PyLong_AsLongAndOverflow(PyTuple_GetItem(tuple, i), &overflow);
        if (out[i] == -1 && (overflow || PyErr_Occurred()))
            return overflow && mt_malformed("it does not fit in 64 bits");
    }
    return true;
}

bool mt_read_dimensions(PyObject *shape, PyObject *strides, mt_dimensions *room, mt_layout *out)
{
    Py_ssize_t count = PyTuple_Check(shape) ? Py_SIZE(shape) : 0;
    out->ndim = (int)count;
    out->shape = room->shape;
    out->strides = strides == Py_None ? NULL : room->strides;
    out->stride_unit = 1;
    return read_numbers(shape, count, room->shape) &&
           (strides == Py_None || read_numbers(strides, count, room->strides));
}

void mt_own_dimensions(mt_layout *at, mt_dimensions *room)
{
    for (int i = 0; i < at->ndim; i++) {
        room->shape[i] = at->shape[i];
        room->strides[i] = at->strides ? at->strides[i] : 0;
    }
    at->shape = room->shape;
    at->strides = at->strides ? room->strides : NULL;
}

static bool is_in_c_order(const mt_layout *at)
{
    uint64_t covered = at->itemsize;
    for (int i = at->ndim; at->strides && i--; covered *= (uint64_t)at->shape[i])
        if (at->shape[i] > 1 && (uint64_t)(at->strides[i] * at->stride_unit) != covered)
            return false;
    return true;
}

/* Whether the dimensions, in some order, leave no gaps. That is so if each stride equals the item
 * size times the lengths of all the dimensions with smaller strides. */
static bool is_dense(const mt_layout *at)
{
    uint64_t todo = 0, covered = at->itemsize;
    for (int i = 0; i < at->ndim; i++)
        todo |= (uint64_t)(at->shape[i] > 1) << i;
    for (int i = at->ndim; todo && i--;) {
        if (todo >> i & 1 && (uint64_t)llabs(at->strides[i] * at->stride_unit) == covered) {
            covered *= (uint64_t)at->shape[i];
            todo &= ~(1ull << i);
            i = at->ndim;
        }
    }
    return !todo;
}

unsigned mt_layout_flags(const mt_layout *at, uint64_t nbytes)
{
    if (!nbytes || is_in_c_order(at))
        return 0;
    return is_dense(at) ? MT_PERMUTED : MT_NOT_DENSE;
}

int mt_split(const mt_layout *at, uint64_t *piece, mt_dimensions *outer)
{
    int inner = at->ndim, count = 0;
    *piece = at->itemsize;
    while (inner && (!at->strides || at->shape[inner - 1] == 1 ||
                     at->strides[inner - 1] * at->stride_unit == (int64_t)*piece))
        *piece *= (uint64_t)at->shape[--inner];
    for (int i = 0; i < inner; i++) {
        if (at->shape[i] > 1) {
            outer->shape[count] = at->shape[i];
            outer->strides[count++] = at->strides[i] * at->stride_unit;
        }
    }
    return count;
}

static uint64_t mix(uint64_t hash, uint64_t number)
{
    hash = (hash ^ number) * 0x9e3779b97f4a7c15ull;
    return hash ^ hash >> 32;
}

uint64_t mt_hash_pieces(const mt_layout *at, uint64_t nbytes)
{
    if (!nbytes)
        return 0;
    mt_dimensions outer;
    uint64_t piece;
    int ndim = mt_split(at, &piece, &outer);
    uint64_t hash = mix(mix(0, at->address), piece);
    while (ndim--) {
        uint64_t steps = (uint64_t)outer.shape[ndim], stride = (uint64_t)outer.strides[ndim];
        /* Merge evenly spaced dimensions, so that a reshape does not change the hash. */
        while (ndim && (uint64_t)outer.strides[ndim - 1] == steps * stride)
            steps *= (uint64_t)outer.shape[--ndim];
        hash = mix(mix(hash, steps), stride);
    }
    return hash | 1;
}
