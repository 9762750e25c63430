/* Where the elements of a strided array lie, and the span of bytes that they make up. */
#ifndef MT_LAYOUT_H
#define MT_LAYOUT_H

#include "binding.h"
#include "dlpack.h"

#define MT_MAX_DIMENSIONS 64

typedef struct {
    uint64_t address, itemsize; /* `address` is the first element's, not always the lowest */
    int ndim;
    const int64_t *shape, *strides; /* NULL strides are row-major */
    int64_t stride_unit;            /* in bytes */
} mt_layout;

/* Storage for a layout's shape and strides, for when the layout cannot point at C arrays in the
 * object itself. */
typedef struct {
    int64_t shape[MT_MAX_DIMENSIONS], strides[MT_MAX_DIMENSIONS];
} mt_dimensions;

bool mt_malformed(const char *why); /* sets a ValueError and gives false */

/* Fills the dimensions in from tuples; `strides` counts bytes, or is None. May raise. */
bool mt_read_dimensions(PyObject *shape, PyObject *strides, mt_dimensions *room, mt_layout *out);

/* The next four functions take a layout that mt_measure has accepted. */
void mt_own_dimensions(mt_layout *at, mt_dimensions *room);     /* copies them to `room` */
unsigned mt_layout_flags(const mt_layout *at, uint64_t nbytes); /* MT_PERMUTED, MT_NOT_DENSE or 0 */
/* Splits a layout into pieces of equal size. The contiguous inner dimensions form one piece, whose
 * size goes in *piece. The other dimensions that are longer than 1 go in `outer`, and their number
 * is returned. */
int mt_split(const mt_layout *at, uint64_t *piece, mt_dimensions *outer);
/* A hash of the pieces that memtype.segments would list, in their order. 0 if there are none. */
uint64_t mt_hash_pieces(const mt_layout *at, uint64_t nbytes);

mt_inline mt_layout mt_flat_layout(uint64_t address, uint64_t nbytes)
{
    return (mt_layout){.address = address, .itemsize = nbytes};
}

mt_inline mt_layout mt_buffer_layout(const Py_buffer *view)
{
    /* After a resize, an Arrow buffer exports its new length together with its old shape. */
    bool is_bytes = view->ndim == 1 && view->itemsize == 1;
    if (!view->strides || (is_bytes && view->strides[0] == 1 && view->shape[0] != view->len))
        return mt_flat_layout((uintptr_t)view->buf, (uint64_t)view->len);
    return (mt_layout){
        (uintptr_t)view->buf, (uint64_t)view->itemsize, view->ndim, view->shape, view->strides, 1};
}

/* The tensor's elements must be whole bytes, or be padded to whole bytes. */
mt_inline mt_layout mt_dlpack_layout(const dl_tensor *tensor)
{
    unsigned itemsize = ((unsigned)tensor->bits * tensor->lanes + 7) / 8;
    uint64_t address = tensor->data ? (uintptr_t)tensor->data + tensor->byte_offset : 0;
    return (mt_layout){address, itemsize, tensor->ndim, tensor->shape, tensor->strides, itemsize};
}

/* The span from the lowest byte of any element to the highest. False leaves a ValueError set. */
mt_inline bool mt_measure(const mt_layout *at, uint64_t *address, uint64_t *nbytes)
{
    if (at->ndim < 0 || at->ndim > MT_MAX_DIMENSIONS || (at->ndim && !at->shape))
        return mt_malformed("it has no shape, or too many dimensions");
    int64_t below = 0, above = 0, items = 1;
    bool wraps = at->itemsize > INT64_MAX, empty = !at->itemsize;
    for (int i = 0; i < at->ndim; i++) {
        if (at->shape[i] < 0)
            return mt_malformed("a dimension is negative");
        empty |= !at->shape[i];
        if (at->strides) {
            int64_t reach;
            wraps |= __builtin_mul_overflow(at->shape[i] - 1, at->strides[i], &reach);
            wraps |= __builtin_mul_overflow(reach, at->stride_unit, &reach);
            wraps |= reach < 0 ? __builtin_sub_overflow(below, reach, &below)
                               : __builtin_add_overflow(above, reach, &above);
        } else {
            wraps |= __builtin_mul_overflow(items, at->shape[i], &items);
        }
    }
    *address = at->address;
    *nbytes = 0;
    if (empty)
        return true;
    if (!at->address)
        return mt_malformed("it has elements but no memory");
    uint64_t last;
    wraps |= __builtin_mul_overflow((uint64_t)items, at->itemsize, nbytes);
    wraps |= __builtin_add_overflow(*nbytes, (uint64_t)below + (uint64_t)above, nbytes);
    wraps |= __builtin_sub_overflow(at->address, (uint64_t)below, address);
    return (!wraps && mt_last_byte(*address, *nbytes, &last)) ||
           mt_malformed("it does not fit in 64 bits");
}

#endif
