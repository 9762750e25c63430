/* The functions of memtype._core that memtype._buffers calls, and memtype.segments. */
#include "readers.h"

static PyObject *pair(uint64_t first, uint64_t second)
{
    PyObject *a = PyLong_FromUnsignedLong(first), *b = PyLong_FromUnsignedLong(second);
    PyObject *both = a && b ? PyTuple_Pack(2, a, b) : NULL;
    Py_XDECREF(a);
    Py_XDECREF(b);
    return both;
}

/* Returns (address, nbytes), or None if Python must describe the object or refuse it. */
static PyObject *locate(PyObject *Py_UNUSED(module), PyObject *object)
{
    uint64_t address, nbytes;
    return mt_span_of(object, &address, &nbytes) ? pair(address, nbytes) : Py_NewRef(Py_None);
}

/* Takes a Description, and returns (address, nbytes, layout flags). */
static PyObject *measure(PyObject *Py_UNUSED(module), PyObject *description)
{
    mt_array array;
    if (!mt_measure_description(description, &array))
        return NULL;
    const memtype_view *view = &array.buffer.view;
    return Py_BuildValue("kkI", view->address, view->nbytes,
                         mt_layout_flags(&array.layout, view->nbytes));
}

/* Takes a list of torch tensors, and returns a bytes key. Two lists have equal keys only if all
 * their dtypes, shapes and strides are equal. Returns None if the list holds anything else. */
static PyObject *layout_key(PyObject *Py_UNUSED(module), PyObject *tensors)
{
    MT_NAME(dtype);
    enum { MOST_DIMENSIONS = 8, MOST_WORDS = 2 + 2 * MOST_DIMENSIONS };
    Py_ssize_t count = PyList_Size(tensors), i = 0;
    int64_t *words = count < 0 ? NULL : PyMem_New(int64_t, count *MOST_WORDS + 1), *out = words;
    if (!words)
        return count < 0 ? NULL : PyErr_NoMemory();
    for (; i < count; i++) {
        PyObject *tensor = Py_XNewRef(PyList_GetItem(tensors, i));
        mt_route route = tensor ? mt_route_of(tensor) : (mt_route){0};
        dl_tensor it;
        /* torch never frees a dtype, so its address names it. DLPack's type would not do: it is
         * the same for uint4 as for uint8. */
        PyObject *dtype = route.read == mt_read_torch ? mt_get(tensor, &dtype_name) : NULL;
        bool read = dtype && !route.describe_tensor(tensor, &it) && it.ndim <= MOST_DIMENSIONS &&
                    (it.strides || !it.ndim);
        if (read)
            *out++ = (intptr_t)dtype, *out++ = it.ndim;
        for (int d = 0; read && d < it.ndim; d++)
            *out++ = it.shape[d], *out++ = it.strides[d];
        Py_XDECREF(dtype);
        Py_XDECREF(tensor);
        if (!read)
            break;
    }
    PyObject *key = i == count ? PyBytes_FromStringAndSize((char *)words, 8 * (out - words))
                    : mt_may_ask_python() ? Py_NewRef(Py_None)
                                          : NULL;
    PyMem_Free(words);
    return key;
}

static PyObject *has_moved(PyObject *Py_UNUSED(module), PyObject *capsule)
{
    return PyBool_FromLong(mt_exported_tensor_has_moved(capsule));
}

#define SEGMENTS_DOC                                                                           \
    "segments($module, buffer, /)\n--\n\n"                                                     \
    "The dense pieces of a strided buffer, in C order, as N rows of (address, nbytes).\n\n"    \
    "There may be up to 8,388,608 rows.\n"                                                     \
    "The result holds the buffer's memory. It has `shape`, `tolist()` and, as N x 2 uint64,\n" \
    "the buffer protocol."

PyMethodDef mt_buffer_functions[] = {{"locate", locate, METH_O, NULL},
                                     {"measure", measure, METH_O, NULL},
                                     {"layout_key", layout_key, METH_O, NULL},
                                     {"exported_tensor_has_moved", has_moved, METH_O, NULL},
                                     {"export_buffer", mt_export_buffer, METH_O, NULL},
                                     {"export_dlpack", mt_export_dlpack, METH_O, NULL},
                                     {"segments", mt_segments, METH_O, SEGMENTS_DOC},
                                     {0}};
