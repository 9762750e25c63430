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
    MT_CAN_MOVE = 2,    /* the object can move to other memory while view.owner is held */
    MT_HAS_CONTEXT = 4, /* View.context is set: the memory must be detected through the object */
    MT_NOT_DENSE = 8,   /* the elements leave gaps, or share bytes */
    MT_PERMUTED = 16,   /* dense, but transposed or reversed */

    /* These flags say where work on the buffer may be queued. A buffer that has none of them is
     * treated like a bare address. */
    MT_ON_TORCH_STREAM = 32,
    MT_ON_CUPY_STREAM = 64,
    MT_NAMES_ITS_WORK = 128, /* Python asks the object what to wait for */

    /* The combinations that get a buffer refused. memtype.support.caveat explains them to the
     * user. */
    MT_NOT_DENSE_VALUES = MT_NOT_VALUES | MT_NOT_DENSE,
    MT_NOT_IN_C_ORDER = MT_NOT_DENSE_VALUES | MT_PERMUTED
};

/* Returns 0, or -1 with an exception that names the cause and the remedy. It never waits. */
int mt_buffer_read(PyObject *object, mt_buffer *out);

/* Takes a view.owner, and finds all the memory of the view's base object. Returns false, perhaps
 * with an exception set, if only Python can find that memory. */
bool mt_buffer_whole(PyObject *owner, mt_range *out);

/* Takes the view.owner of an MT_CAN_MOVE buffer. Returns 1 if the object still has the given bytes,
 * 0 if not, and -1 on an error. Unless `is_part` says that the bytes were only part of the object,
 * an object that has grown also gives 0. The call may run Python code. */
int mt_buffer_in_place(PyObject *owner, uint64_t address, uint64_t nbytes, bool is_part);

/* If `object` is a result of memtype.segments, returns the buffer that it describes. The pointer is
 * valid while `object` is held. Otherwise returns NULL, with no exception set. */
const mt_buffer *mt_segments_source(PyObject *object);

#endif
