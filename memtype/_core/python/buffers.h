/* From an object to the bytes that it owns. The GIL is held in every call. */
#ifndef MT_BUFFERS_H
#define MT_BUFFERS_H

#include <Python.h>
#include <stdbool.h>

#include "memtype.h"

/* view.owner keeps the memory alive. If the object can be pointed at other memory, as by
 * `tensor.data = new`, the owner is a pair: what holds the memory, and the object. */
typedef struct {
    memtype_view view; /* part of the public ABI, so no field can be added to it */
    unsigned flags;
    int device; /* set with MT_ON_TORCH_STREAM and MT_ON_CUPY_STREAM */
} mt_buffer;

typedef struct {
    uint64_t start, size;
} mt_range;

/* memtype._buffers.description.Flag repeats the flags that Python sets. */
enum {
    MT_NOT_VALUES = 1,  /* a conjugate or negative bit, a mask, or pointers to objects */
    MT_CAN_MOVE = 2,    /* the object can leave this memory while view.owner is held */
    MT_HAS_CONTEXT = 4, /* View.context is set: the memory must be detected through the object */
    MT_NOT_DENSE = 8,   /* the elements leave gaps, or share bytes */
    MT_PERMUTED = 16,   /* dense, but transposed or reversed */

    /* Where work on the buffer may be queued. With none of these flags, it is treated like a bare
     * address. */
    MT_ON_TORCH_STREAM = 32,
    MT_ON_CUPY_STREAM = 64,
    MT_NAMES_ITS_WORK = 128, /* Python asks the object */

    /* The combinations that get a buffer refused. memtype.support.caveat explains them to the
     * user. */
    MT_NOT_DENSE_VALUES = MT_NOT_VALUES | MT_NOT_DENSE,
    MT_NOT_IN_C_ORDER = MT_NOT_DENSE_VALUES | MT_PERMUTED
};

/* 0, or -1 with an exception that names the cause and the way out. It never waits. */
int mt_buffer_read(PyObject *object, mt_buffer *out);

/* For a view.owner: all the memory of the object that the view is cut from. False, perhaps with an
 * exception, if only Python can say. */
bool mt_buffer_whole(PyObject *owner, mt_range *out);

/* For the view.owner of an MT_CAN_MOVE buffer: 1 if the object still has those bytes, 0 if not, -1
 * on an error. Unless they were only a part of it, it must not have grown either. It may run Python
 * code. */
int mt_buffer_in_place(PyObject *owner, uint64_t address, uint64_t nbytes, bool is_part);

/* The buffer that a result of memtype.segments was cut from, good while that result is held. NULL,
 * with no exception, for any other object. */
const mt_buffer *mt_segments_source(PyObject *object);

#endif
