/* memtype.segments: the dense pieces of a strided buffer, as a table of (address, nbytes). */
#include "readers.h"

typedef struct {
    uint64_t address, nbytes;
} row;

typedef struct {
    PyObject_HEAD
    mt_buffer source;
    uint64_t pieces_hash; /* see mt_hash_pieces */
    Py_ssize_t shape[2];
    row *rows;
} Segments;

#define MAX_ROWS (1l << 23) /* 128 MiB of them */

static PyTypeObject *segments_type;

const mt_buffer *mt_segments_source(PyObject *object, uint64_t *pieces_hash)
{
    if (!Py_IS_TYPE(object, segments_type))
        return NULL;
    *pieces_hash = ((Segments *)object)->pieces_hash;
    return &((Segments *)object)->source;
}

/* Works from the innermost dimension outwards. For each index of a dimension, it copies the rows
 * made so far and shifts them by that dimension's stride. */
static void fill(row *rows, row first, const mt_dimensions *outer, int ndim)
{
    size_t done = 1;
    rows[0] = first;
    while (ndim--) {
        size_t steps = (size_t)outer->shape[ndim];
        uint64_t stride = (uint64_t)outer->strides[ndim];
        for (size_t i = 0; i < done; i++) {
            row next = rows[i];
            for (size_t step = 1; step < steps; step++) {
                next.address += stride;
                rows[step * done + i] = next;
            }
        }
        done *= steps;
    }
}

/* Runs no Python code, because such code could change the array that the layout points into. */
static row *make_rows(const mt_array *array, Py_ssize_t *count)
{
    mt_dimensions outer;
    row first = {.address = array->layout.address};
    int ndim = array->buffer.view.nbytes ? mt_split(&array->layout, &first.nbytes, &outer) : 0;
    bool too_many = false;
    *count = array->buffer.view.nbytes != 0;
    for (int i = 0; i < ndim; i++)
        too_many |= __builtin_mul_overflow(*count, outer.shape[i], count);
    if (too_many || *count > MAX_ROWS) {
        PyErr_Format(
            PyExc_ValueError,
            "the buffer has more than %ld pieces, of %lu bytes each: make a contiguous copy",
            MAX_ROWS, first.nbytes);
        return NULL;
    }
    row *rows = PyMem_New(row, *count + 1);
    if (rows)
        fill(rows, first, &outer, ndim);
    else
        PyErr_Format(PyExc_MemoryError, "there is no memory to list the buffer's %zd pieces",
                     *count);
    return rows;
}

static int segments_getbuffer(Segments *self, Py_buffer *view, int request)
{
    static Py_ssize_t strides[] = {sizeof(row), sizeof(uint64_t)};
    if ((request & PyBUF_F_CONTIGUOUS) == PyBUF_F_CONTIGUOUS) {
        view->obj = NULL;
        PyErr_SetString(PyExc_BufferError, "segments are in C order");
        return -1;
    }
    Py_ssize_t length = self->shape[0] * (Py_ssize_t)sizeof(row);
    if (PyBuffer_FillInfo(view, (PyObject *)self, self->rows, length, 1, request))
        return -1;
    if (request & PyBUF_ND) {
        view->ndim = 2;
        view->itemsize = sizeof(uint64_t);
        view->shape = self->shape;
        view->strides = view->strides ? strides : NULL;
        view->format = view->format ? "Q" : NULL;
    }
    return 0;
}

static Py_ssize_t segments_length(Segments *self) { return self->shape[0]; }

static PyObject *segments_item(Segments *self, Py_ssize_t index)
{
    if (index < 0 || index >= self->shape[0])
        return PyErr_Format(PyExc_IndexError, "there are %zd segments", self->shape[0]);
    return Py_BuildValue("[kk]", self->rows[index].address, self->rows[index].nbytes);
}

static PyObject *segments_tolist(PyObject *self, PyObject *Py_UNUSED(nothing))
{
    return PySequence_List(self);
}

static PyObject *segments_shape(Segments *self, void *Py_UNUSED(closure))
{
    return Py_BuildValue("nn", self->shape[0], self->shape[1]);
}

static PyObject *segments_repr(Segments *self)
{
    return PyUnicode_FromFormat("<%zd segments of %lu bytes>", self->shape[0],
                                self->rows[0].nbytes);
}

static int segments_traverse(Segments *self, visitproc visit, void *arg)
{
    Py_VISIT(self->source.view.owner);
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static void segments_dealloc(Segments *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF(self->source.view.owner);
    PyMem_Free(self->rows);
    mt_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {
    {"tolist", segments_tolist, METH_NOARGS, "The rows, as lists of an address and nbytes."}, {0}};
static PyGetSetDef properties[] = {{"shape", (getter)segments_shape, NULL, "(N, 2)", NULL}, {0}};
static PyType_Slot slots[] = {{Py_bf_getbuffer, segments_getbuffer},
                              {Py_sq_length, segments_length},
                              {Py_sq_item, segments_item},
                              {Py_tp_repr, segments_repr},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {Py_tp_traverse, segments_traverse},
                              {Py_tp_dealloc, segments_dealloc},
                              {0}};
static PyType_Spec spec = {
    "memtype._core.Segments", sizeof(Segments), 0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};

/* Raises an error if the raw bytes are not the array's values (MT_NOT_VALUES). For JAX, waits until
 * the values are computed. */
static bool await_values(PyObject *object, unsigned flags)
{
    if (mt_likely(!(flags & (MT_NOT_VALUES | MT_NAMES_ITS_WORK))))
        return true;
    PyObject *function = mt_provided("require_values");
    PyObject *result = function ? PyObject_CallFunctionObjArgs(function, object, NULL) : NULL;
    Py_XDECREF(function);
    return mt_take_is(result, Py_None);
}

PyObject *mt_segments(PyObject *Py_UNUSED(module), PyObject *object)
{
    if (!segments_type && !(segments_type = (PyTypeObject *)PyType_FromSpec(&spec)))
        return NULL;
    Segments *self = (Segments *)PyType_GenericAlloc(segments_type, 0);
    mt_array array;
    if (self && mt_array_read(object, MT_NEED_OWNER, &array)) {
        self->source = array.buffer;
        self->pieces_hash = mt_hash_pieces(&array.layout, array.buffer.view.nbytes);
        self->shape[1] = 2;
        self->rows = make_rows(&array, &self->shape[0]);
        if (self->rows && await_values(object, array.buffer.flags))
            return (PyObject *)self;
    }
    Py_XDECREF((PyObject *)self);
    return NULL;
}
