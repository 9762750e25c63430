/* Reads the two protocols whose exports are C structs: the buffer protocol and DLPack. */
#include "readers.h"

/* Holds a buffer export. A memoryview will not do: it asks for a format, which some dtypes lack. */
typedef struct {
    PyObject_HEAD
    Py_buffer view;
    bool exported; /* if not, view.obj is only a reference */
    bool visible;  /* whether the garbage collector is shown view.obj */
} Export;

static int export_traverse(Export *self, visitproc visit, void *arg)
{
    if (self->visible)
        Py_VISIT(self->view.obj);
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static void export_dealloc(Export *self)
{
    PyObject_GC_UnTrack(self);
    if (self->exported)
        PyBuffer_Release(&self->view);
    else
        Py_XDECREF(self->view.obj);
    mt_free_object((PyObject *)self);
}

static PyType_Slot slots[] = {
    {Py_tp_traverse, export_traverse}, {Py_tp_dealloc, export_dealloc}, {0}};
static PyType_Spec spec = {
    "memtype._core.Export", sizeof(Export), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
static PyTypeObject *export_type;

PyObject *mt_exporter(PyObject *owner)
{
    if (mt_followed(owner))
        owner = PyTuple_GetItem(owner, 0);
    return Py_IS_TYPE(owner, export_type) ? ((Export *)owner)->view.obj ?: owner : owner;
}

/* Before 3.13, CPython crashes if the garbage collector clears a memoryview that has an export. Two
 * cases could lead to that. If `object` is a memoryview, we hold no export, but a second
 * memoryview, which keeps the memory alive just as well. If `object` forwards our request to a
 * memoryview of its own, we do hold the export, but hide that memoryview from the collector. */
static bool take_export(Export *self, PyObject *object, int request)
{
    bool is_view = PyMemoryView_Check(object);
    PyObject *source = is_view ? PyMemoryView_FromObject(object) : Py_NewRef(object);
    bool taken = source && !PyObject_GetBuffer(source, &self->view, request);
    if (!taken) {
        self->view.obj = NULL;
    } else if (is_view) {
        Py_buffer same = self->view;
        Py_INCREF(same.obj);
        PyBuffer_Release(&same);
    }
    self->exported = taken && !is_view;
    self->visible = taken && self->view.obj == source;
    Py_XDECREF(source);
    return taken;
}

/* Exports the object's buffer, and makes out->buffer.view.owner hold the export. On failure it
 * returns NULL with an exception set. */
static const Py_buffer *export(PyObject *object, int request, mt_array *out)
{
    if (mt_unlikely(!export_type) && !(export_type = (PyTypeObject *)PyType_FromSpec(&spec)))
        return NULL;
    Export *self = (Export *)PyType_GenericAlloc(export_type, 0);
    if (self && take_export(self, object, request)) {
        out->layout = mt_buffer_layout(&self->view);
        if (mt_measure_array(out)) {
            out->buffer.view.readonly = self->view.readonly;
            out->buffer.view.owner = (PyObject *)self;
            return &self->view;
        }
    }
    Py_XDECREF((PyObject *)self);
    return NULL;
}

/* Reads bytes, bytearray, mmap and array. These never hold Python objects, and their memory cannot
 * move while it is exported. */
bool mt_read_fixed_export(PyObject *object, const mt_route *Py_UNUSED(route),
                          mt_need Py_UNUSED(need), mt_array *out)
{
    return export(object, PyBUF_STRIDES, out);
}

/* Whether a struct format contains "O". Field names, which stand between colons, are skipped. */
static bool has_objects(const char *format)
{
    for (bool in_name = false; format && *format; format++) {
        in_name ^= *format == ':';
        if (*format == 'O' && !in_name)
            return true;
    }
    return false;
}

bool mt_read_export(PyObject *object, const mt_route *Py_UNUSED(route), mt_need Py_UNUSED(need),
                    mt_array *out)
{
    const Py_buffer *view = export(object, PyBUF_RECORDS_RO, out);
    if (!view)
        return false;
    out->buffer.flags = MT_CAN_MOVE;
    bool read = !has_objects(view->format);
    if (!read)
        Py_DECREF(out->buffer.view.owner);
    return read;
}

/* For memtype._buffers.protocols */

static PyObject *tuple_of(const int64_t *numbers, int count, int64_t unit)
{
    PyObject *tuple = PyTuple_New(count);
    for (int i = 0; tuple && i < count; i++) {
        /* Multiply as unsigned: a dimension of length 1 may have any stride, which could
         * overflow. */
        PyObject *number = PyLong_FromLong((int64_t)((uint64_t)numbers[i] * (uint64_t)unit));
        if (!number || PyTuple_SetItem(tuple, i, number))
            Py_CLEAR(tuple);
    }
    return tuple;
}

/* A measured layout as a tuple: (address, itemsize, shape, strides in bytes or None). */
static PyObject *layout_tuple(const mt_layout *at)
{
    return Py_BuildValue("kkNN", at->address, at->itemsize, tuple_of(at->shape, at->ndim, 1),
                         at->strides ? tuple_of(at->strides, at->ndim, at->stride_unit)
                                     : Py_NewRef(Py_None));
}

/* Returns (layout, readonly, owner, struct format, whether it holds Python objects). */
PyObject *mt_export_buffer(PyObject *Py_UNUSED(module), PyObject *object)
{
    mt_array array;
    const Py_buffer *view = export(object, PyBUF_RECORDS_RO, &array);
    /* Retry without a format, which datetime64 lacks. */
    if (!view && PyErr_ExceptionMatches(PyExc_Exception)) {
        PyErr_Clear();
        view = export(object, PyBUF_STRIDES, &array);
    }
    if (!view)
        return NULL;
    /* ctypes gives a shape but no strides. Its resize() does not update the shape, so use the shape
     * only if it matches the length. */
    if (!view->strides && view->ndim && view->shape) {
        mt_layout shaped = {(uintptr_t)view->buf, (uint64_t)view->itemsize, view->ndim,
                            .shape = view->shape};
        uint64_t address, nbytes;
        if (mt_measure(&shaped, &address, &nbytes) && nbytes == (uint64_t)view->len)
            array.layout = shaped;
        PyErr_Clear();
    }
    return Py_BuildValue("NNNyN", layout_tuple(&array.layout), PyBool_FromLong(view->readonly),
                         array.buffer.view.owner, view->format ?: "B",
                         PyBool_FromLong(has_objects(view->format)));
}

/* Returns (layout, readonly, (type code, bits, lanes), device type, device). */
PyObject *mt_export_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    const dl_tensor *tensor;
    uint64_t flags = 0;
    if (PyCapsule_IsValid(capsule, DL_LEGACY_CAPSULE)) {
        tensor = &((const dl_legacy *)PyCapsule_GetPointer(capsule, DL_LEGACY_CAPSULE))->tensor;
    } else if (PyCapsule_IsValid(capsule, DL_VERSIONED_CAPSULE)) {
        const dl_versioned *managed = PyCapsule_GetPointer(capsule, DL_VERSIONED_CAPSULE);
        if (managed->major != 1)
            return PyErr_Format(PyExc_BufferError, "DLPack %u is not supported, only 1",
                                managed->major);
        tensor = &managed->tensor;
        flags = managed->flags;
    } else {
        return PyErr_Format(PyExc_TypeError, "__dlpack__ returned %R, not an unused DLPack capsule",
                            capsule);
    }
    if (flags & DL_IS_COPY)
        return PyErr_Format(PyExc_BufferError, "__dlpack__ made a copy, though asked not to");
    if (dl_data_is_handle(tensor))
        return PyErr_Format(PyExc_TypeError,
                            "on DLPack device type %d (OpenCL, Vulkan, Metal or WebGPU) a tensor's "
                            "data is a handle, not an address: copy it to the host, or use SVM",
                            tensor->device_type);
    /* Without DL_IS_PADDED, elements smaller than a byte should be packed. But JAX pads them on the
     * CPU and does not set the flag, so their size is unknown. */
    if (!dl_has_whole_bytes(tensor) && !(flags & DL_IS_PADDED))
        return PyErr_Format(PyExc_ValueError,
                            "elements smaller than a byte have no address: view them as bytes");
    mt_layout at = mt_dlpack_layout(tensor);
    uint64_t address, nbytes;
    if (!mt_measure(&at, &address, &nbytes))
        return NULL;
    return Py_BuildValue("NN(iii)ii", layout_tuple(&at), PyBool_FromLong(flags & DL_READ_ONLY),
                         tensor->code, tensor->bits, tensor->lanes, tensor->device_type,
                         tensor->device_id);
}
