/* Exports a block through DLPack, as a vector of bytes. */
#include "heap.h"

#include <stdlib.h>

#include "python/dlpack.h"

typedef struct {
    union {
        dl_legacy legacy;
        dl_versioned versioned;
    };
    int64_t length, stride;
    PyObject *ref;
} Export;

static const char LEGACY[] = DL_LEGACY_CAPSULE, VERSIONED[] = DL_VERSIONED_CAPSULE;

/* Consumers call this on any thread, with or without the GIL, and even after Python has ended. */
static void delete_export(void *pointer)
{
    Export *export = pointer;
    if (Py_IsInitialized()) {
        PyGILState_STATE state = PyGILState_Ensure();
        Py_DECREF(export->ref);
        PyGILState_Release(state);
    }
    free(export);
}

static void delete_old(dl_legacy *self) { delete_export(self); }
static void delete_new(dl_versioned *self) { delete_export(self); }

/* A consumer renames the capsule when it takes the export, so the original name means unused. */
static void delete_unused(PyObject *capsule)
{
    const char *name = PyCapsule_GetName(capsule);
    if (name == LEGACY || name == VERSIONED)
        delete_export(PyCapsule_GetPointer(capsule, name));
}

PyObject *heap_dlpack(PyObject *Py_UNUSED(module), PyObject *args)
{
    Holder *ref;
    int device_type, device_id, versioned;
    if (!PyArg_ParseTuple(args, "O!iip", ref_type, &ref, &device_type, &device_id, &versioned))
        return NULL;
    Export *export = calloc(1, sizeof *export);
    if (!export)
        return PyErr_NoMemory();
    export->length = (int64_t)ref->block->nbytes;
    export->stride = 1;
    export->ref = Py_NewRef((PyObject *)ref);
    dl_tensor tensor = {
        .data = (void *)(uintptr_t)ref->block->address,
        .device_type = device_type,
        .device_id = device_id,
        .ndim = 1,
        .code = DL_UNSIGNED,
        .bits = 8,
        .lanes = 1,
        .shape = &export->length,
        .strides = &export->stride,
    };
    if (versioned)
        export->versioned = (dl_versioned){.major = 1, .deleter = delete_new, .tensor = tensor};
    else
        export->legacy = (dl_legacy){.deleter = delete_old, .tensor = tensor};
    PyObject *capsule = PyCapsule_New(export, versioned ? VERSIONED : LEGACY, delete_unused);
    if (!capsule)
        delete_export(export);
    return capsule;
}
