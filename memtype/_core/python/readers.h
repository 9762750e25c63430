/* Fast readers in C for the common arrays of each framework.
 *
 * memtype._buffers.describe decides what an object owns. A reader here accepts only the plain
 * cases, in which its answer is sure to match that of `describe`. For anything else the reader
 * returns false, with or without an exception. Python then describes the object, or says why the
 * object is refused. */
#ifndef MT_READERS_H
#define MT_READERS_H

#include "attributes.h"
#include "buffers.h"
#include "layout.h"

typedef enum {
    MT_NEED_SPAN, /* view.address and view.nbytes */
    MT_NEED_OWNER /* also view.readonly, view.owner, the flags and the true strides */
} mt_need;

typedef struct {
    mt_buffer buffer;
    mt_layout layout;
    mt_dimensions room;
} mt_array;

/* The range of an owner whose memory is not known. */
#define MT_ANYWHERE ((mt_range){1, UINT64_MAX})

typedef struct mt_route mt_route;
typedef bool mt_reader(PyObject *object, const mt_route *route, mt_need need, mt_array *out);

/* How to read the objects of one type. */
struct mt_route {
    PyTypeObject *type;
    mt_reader *read;   /* NULL if only Python can read the type */
    bool plain_export; /* the buffer protocol is enough to find the address and length */
    int (*describe_tensor)(void *object, dl_tensor *out);
    /* torch's untyped_storage method, unless the type overrides it. It may be set even if only
     * Python can read the tensor. */
    PyCFunction get_storage;
};

/* buffers.c */
/* Reads an object with its type's reader, or else in Python. On failure it returns false with an
 * exception set. */
bool mt_array_read(PyObject *object, mt_need need, mt_array *out);
mt_route mt_route_of(PyObject *object);
bool mt_measure_description(PyObject *description, mt_array *out); /* takes a Description */
/* As mt_locate, but the address is good for writing: a copy-on-write tensor is copied first. */
bool mt_span_of(PyObject *object, uint64_t *address, uint64_t *nbytes);

/* exports.c: the buffer protocol and DLPack */
mt_reader mt_read_fixed_export, mt_read_export;
/* Given a view.owner, returns a borrowed reference to the object that the memory belongs to. For a
 * tensor, that object is its storage. */
PyObject *mt_exporter(PyObject *owner);
PyObject *mt_export_buffer(PyObject *module, PyObject *object);
PyObject *mt_export_dlpack(PyObject *module, PyObject *capsule);

/* frameworks.c */
mt_reader mt_read_cupy, mt_read_jax, mt_read_arrow;

/* torch.c */
mt_reader mt_read_torch;
bool mt_prepare_torch(PyObject *tensor, mt_route *route);
const dl_exchange *mt_exchange_in(PyObject *table); /* NULL, with no exception, if there is none */
/* If the tensor is copy-on-write, finds its storage's memory without causing the copy. For other
 * tensors it returns false, perhaps with an exception set. */
bool mt_copy_on_write_range(PyObject *tensor, const mt_route *route, mt_range *out);
/* Reads a tensor's address and length again. `storage` is the one saved in the tensor's view.owner,
 * which saves asking the tensor for it. Returns false, as a reader does, if the object is not a
 * tensor, has a conjugate or negative bit, or no longer lies in that storage. */
bool mt_read_torch_again(PyObject *object, const mt_route *route, PyObject *storage, mt_array *out);
/* Whether `capsule` is a torch export from numpy.from_dlpack whose tensor has since moved to other
 * memory. It is safe to pass the base of any numpy array. */
bool mt_exported_tensor_has_moved(PyObject *capsule);
bool mt_is_torch_storage(PyObject *object);
bool mt_storage_range(PyObject *storage, mt_range *out);

/* segments.c */
PyObject *mt_segments(PyObject *module, PyObject *object);

/* Call this after a reader has declined. It clears the reader's error and returns true, unless the
 * error is an interrupt or an exit. */
mt_inline bool mt_may_ask_python(void)
{
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    return true;
}

/* If a view.owner is a pair (buffers.h), returns the second item, the user's object, as a borrowed
 * reference. Otherwise returns NULL. */
mt_inline PyObject *mt_followed(PyObject *owner)
{
    return PyTuple_CheckExact(owner) && Py_SIZE(owner) == 2 ? PyTuple_GetItem(owner, 1) : NULL;
}

mt_inline bool mt_measure_array(mt_array *array)
{
    return mt_measure(&array->layout, &array->buffer.view.address, &array->buffer.view.nbytes);
}

mt_inline bool mt_contains(mt_range owned, uint64_t address, uint64_t nbytes)
{
    uint64_t offset = address - owned.start;
    return owned.start && offset <= owned.size && nbytes <= owned.size - offset;
}

mt_inline bool mt_lies_in(const mt_array *array, mt_range owned)
{
    return mt_contains(owned, array->buffer.view.address, array->buffer.view.nbytes);
}

mt_inline void mt_hold_movable(PyObject *owner, bool readonly, mt_array *out)
{
    out->buffer.view.owner = Py_NewRef(owner);
    out->buffer.view.readonly = readonly;
    out->buffer.flags = MT_CAN_MOVE;
}

#endif
