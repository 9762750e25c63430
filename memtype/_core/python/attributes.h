/* Quick ways to read the attributes of a framework's objects. */
#ifndef MT_ATTRIBUTES_H
#define MT_ATTRIBUTES_H

#include "binding.h"

/* A cache for one call site that reads an attribute. It remembers the descriptor of the last type
 * seen there, which halves the cost of a read. The struct owns its three references to Python
 * objects. */
typedef struct {
    const char *text;
    PyObject *interned, *descriptor;
    PyTypeObject *type;
    descrgetfunc get;
} mt_name;

#define MT_NAME(word) static mt_name word##_name = {.text = #word}

/* Returns the name as a borrowed str, or NULL with an exception set. */
mt_inline PyObject *mt_interned(mt_name *name)
{
    return name->interned ?: (name->interned = PyUnicode_InternFromString(name->text));
}

PyObject *mt_get_and_learn(PyObject *object, mt_name *name);
/* Reads an attribute without caching its descriptor. Use it for attributes defined in Python. */
PyObject *mt_get_plainly(PyObject *object, mt_name *name);

/* mt_call and mt_get return NULL if `object` is NULL, so that calls can be chained. */
PyObject *mt_call(PyObject *object, mt_name *name);

mt_inline PyObject *mt_get(PyObject *object, mt_name *name)
{
    if (mt_likely(object && Py_TYPE(object) == name->type))
        return name->get(name->descriptor, object, (PyObject *)name->type);
    return object ? mt_get_and_learn(object, name) : NULL;
}

/* The next two functions release the reference to `result`, which may be NULL. */
mt_inline bool mt_take_number(PyObject *result, uint64_t *out)
{
    bool read = result && mt_as_u64(result, out);
    Py_XDECREF(result);
    return read;
}

mt_inline bool mt_take_is(PyObject *result, PyObject *expected)
{
    Py_XDECREF(result);
    return result == expected;
}

/* Returns the C function behind a method that takes no arguments. Calling that function directly,
 * on objects of the same type, costs a third as much as calling the method. Returns NULL for any
 * other attribute, such as a subclass's override. */
PyCFunction mt_c_method(PyObject *object, const char *name);

/* What the readers need to know of a numpy dtype. CuPy and JAX use numpy's dtypes too. */
typedef struct {
    PyObject *dtype; /* a strong reference, so its address cannot be reused */
    uint64_t itemsize;
    bool has_objects, is_builtin;
} mt_dtype;

extern mt_dtype mt_dtypes[32];
bool mt_learn_dtype(PyObject *dtype, mt_dtype *slot);

/* The result is valid until Python code next runs. It is NULL, perhaps with an exception set, if
 * the dtype cannot be read. */
mt_inline const mt_dtype *mt_dtype_of(PyObject *dtype)
{
    mt_dtype *slot = &mt_dtypes[(uintptr_t)dtype * 0x9e3779b97f4a7c15ull >> 59];
    return mt_likely(slot->dtype == dtype) || mt_learn_dtype(dtype, slot) ? slot : NULL;
}

#endif
