/* The parts of the heap that a finalizer touches. They are in C so that neither the garbage
 * collector nor a KeyboardInterrupt can come between a change of a count and the action that it
 * triggers. The GIL is the only lock. */
#ifndef MEMTYPE_HEAP_NATIVE_H
#define MEMTYPE_HEAP_NATIVE_H

#include <Python.h>

/* One allocation of one range. An address that is allocated again gets a new Block. */
typedef struct {
    PyObject_HEAD
    unsigned long long address, nbytes, size;
    Py_ssize_t holds;    /* one for each Ref, and one for the Handle until it is freed */
    unsigned long epoch; /* differs from heap_epoch if the block was inherited through a fork */
    char owned, ended;
    PyObject *dead; /* the list that the block joins when its last hold goes */
    PyObject *reclaimer, *info, *device, *holders, *undo, *ticket;
} Block;

/* The layout of both Ref and Handle. */
typedef struct {
    PyObject_HEAD
    Block *block;
} Holder;

extern unsigned long heap_epoch; /* counts forks */
extern PyType_Spec block_spec, ref_spec, handle_spec, ticket_spec;
extern PyTypeObject *block_type, *ref_type;

PyObject *heap_dlpack(PyObject *module, PyObject *args);
PyObject *heap_drop_freed_segments(PyObject *module, PyObject *segments);
void heap_free_segment(void *address, size_t nbytes, int device, void *stream);

static inline void heap_free_object(PyObject *self)
{
    PyTypeObject *type = Py_TYPE(self);
    ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
    Py_DECREF(type);
}

#endif
