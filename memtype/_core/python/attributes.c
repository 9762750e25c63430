#include "attributes.h"

mt_dtype mt_dtypes[32];

/* Remembers only descriptors that are defined in C, because an instance's dict cannot override
 * those. */
PyObject *mt_get_and_learn(PyObject *object, mt_name *name)
{
    if (!mt_interned(name))
        return NULL;
    PyTypeObject *type = Py_TYPE(object);
    PyObject *found = PyObject_GetAttr((PyObject *)type, name->interned);
    if (!found) {
        PyErr_Clear();
    } else if (PyType_GetSlot(type, Py_tp_getattro) == PyObject_GenericGetAttr &&
               (Py_IS_TYPE(found, &PyGetSetDescr_Type) || Py_IS_TYPE(found, &PyMemberDescr_Type))) {
        mt_name old = *name;
        name->descriptor = Py_NewRef(found);
        name->type = (PyTypeObject *)Py_NewRef((PyObject *)type);
        name->get = (descrgetfunc)PyType_GetSlot(Py_TYPE(found), Py_tp_descr_get);
        Py_XDECREF(old.descriptor);
        Py_XDECREF((PyObject *)old.type);
    }
    Py_XDECREF(found);
    return PyObject_GetAttr(object, name->interned);
}

PyObject *mt_get_plainly(PyObject *object, mt_name *name)
{
    return object && mt_interned(name) ? PyObject_GetAttr(object, name->interned) : NULL;
}

PyObject *mt_call(PyObject *object, mt_name *name)
{
    return object && mt_interned(name) ? PyObject_CallMethodObjArgs(object, name->interned, NULL)
                                       : NULL;
}

PyCFunction mt_c_method(PyObject *object, const char *name)
{
    PyObject *bound = PyObject_GetAttrString(object, name);
    bool plain = bound && PyCFunction_Check(bound) && PyCFunction_GetSelf(bound) == object &&
                 PyCFunction_GetFlags(bound) == METH_NOARGS;
    PyCFunction function = plain ? PyCFunction_GetFunction(bound) : NULL;
    Py_XDECREF(bound);
    return function;
}

bool mt_learn_dtype(PyObject *dtype, mt_dtype *slot)
{
    MT_NAME(itemsize);
    MT_NAME(hasobject);
    MT_NAME(isbuiltin);
    uint64_t itemsize, has_objects, builtin;
    if (!mt_take_number(mt_get(dtype, &itemsize_name), &itemsize) ||
        !mt_take_number(mt_get(dtype, &hasobject_name), &has_objects) ||
        !mt_take_number(mt_get(dtype, &isbuiltin_name), &builtin))
        return false;
    PyObject *displaced = slot->dtype;
    *slot = (mt_dtype){Py_NewRef(dtype), itemsize, has_objects, builtin == 1};
    Py_XDECREF(displaced);
    /* The decref may have run a finalizer that changed the slot. */
    return slot->dtype == dtype;
}
