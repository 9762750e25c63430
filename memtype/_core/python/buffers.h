/* From an object to the bytes that it owns. The GIL is held in every call. */
#ifndef MT_BUFFERS_H
#define MT_BUFFERS_H

#include <Python.h>
#include <stdbool.h>

#include "memtype.h"

/* view.owner keeps the memory alive. Some objects can be pointed at other memory, as by
 * `tensor.data = new`. For those, the owner is a pair. Its first item holds the memory (a tensor's
 * storage), and its second is the object itself. */
typedef struct {
    memtype_view view; /* part of the public ABI, so no field can be added to it */
    unsigned flags;
    int device; /* set with MT_ON_TORCH_STREAM and MT_ON_CUPY_STREAM */
} mt_buffer;

typedef struct {
    uint64_t start, size;
} mt_range;

/* The values of mt_buffer.flags. Keep memtype._buffers.description.Flag in step with them. */
enum {
    /* The raw bytes are not the array's values: the array is lazily conjugated or negated, has a
     * mask, or holds pointers to objects. */
    MT_NOT_VALUES = 1,
    MT_CAN_MOVE = 2,    /* the object can move to other memory while view.owner is held */
    MT_HAS_CONTEXT = 4, /* it has a SYCL context, so pass `detect` the object, not its address */
    MT_NOT_DENSE = 8,   /* the elements leave gaps, or share bytes */
    MT_PERMUTED = 16,   /* dense, but transposed or reversed */

    /* These flags say where work on the buffer may be queued. A buffer that has none of them is
     * treated like a bare address. */
    MT_ON_TORCH_STREAM = 32,
    MT_ON_CUPY_STREAM = 64,
    MT_NAMES_ITS_WORK = 128, /* to learn what to wait for, call `own_work` in Python */
    MT_MAY_NAME_WORK = 256,  /* a later reading may name other work, even if this one named none */

    /* The combinations that get a buffer refused. memtype.support.caveat explains them to the
     * user. */
    MT_NOT_DENSE_VALUES = MT_NOT_VALUES | MT_NOT_DENSE,
    MT_NOT_IN_C_ORDER = MT_NOT_DENSE_VALUES | MT_PERMUTED
};

/* Returns 0, or -1 with an exception that names the cause and the remedy. It never waits. */
int mt_buffer_read(PyObject *object, mt_buffer *out);

/* Given a view.owner, finds the whole range of the base object that the view was cut from. Returns
 * false, perhaps with an exception set, if only Python can find that range. */
bool mt_buffer_whole(PyObject *owner, mt_range *out);

/* A buffer as it was when it was leased. The lease is valid only while the object still matches. */
typedef struct {
    mt_range bytes;
    bool is_part;         /* the lease covers only part of the object, so the object may grow */
    unsigned refused;     /* the mt_buffer.flags that the object must not gain */
    uint64_t pieces_hash; /* for segments, mt_hash_pieces of the object; otherwise 0 */
} mt_leased;

/* Given the view.owner of an MT_CAN_MOVE buffer, returns 1 if the object is still as it was leased,
 * 0 if not, and -1 on an error. The call may run Python code. */
int mt_buffer_in_place(PyObject *owner, const mt_leased *leased);

/* If `object` is a result of memtype.segments, returns the buffer that it describes, and stores the
 * hash of its pieces. The pointer is valid while `object` is held. Otherwise returns NULL, with no
 * exception set. */
const mt_buffer *mt_segments_source(PyObject *object, uint64_t *pieces_hash);

#endif
