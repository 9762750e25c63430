/* What C does with a Python exception that it cannot raise. GIL held. */
#ifndef MT_FAILURE_H
#define MT_FAILURE_H

#include <Python.h>
#include <stdbool.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cache/services.h"

static inline int mt_raise_again(void *exception)
{
    PyErr_SetObject((PyObject *)Py_TYPE((PyObject *)exception), exception);
    Py_DECREF((PyObject *)exception);
    return -1;
}

/* Takes the exception that is set, with its traceback. */
static inline PyObject *mt_fetch_error(void)
{
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyErr_NormalizeException(&type, &value, &traceback);
    if (value && traceback)
        PyException_SetTraceback(value, traceback);
    Py_XDECREF(type);
    Py_XDECREF(traceback);
    return value;
}

/* Restores an exception that mt_fetch_error took. If `error` is NULL, it raises an error saying
 * that Python is exiting. Always returns NULL. */
static inline PyObject *mt_restore_error(PyObject *error)
{
    if (error)
        PyErr_Restore(Py_NewRef((PyObject *)Py_TYPE(error)), error,
                      PyException_GetTraceback(error));
    else
        PyErr_SetString(PyExc_RuntimeError, MT_EXITING);
    return NULL;
}

/* Takes over a reference to an exception, which may be NULL. An ordinary error is dropped. An
 * interrupt or an exit is meant for the program, so on the main thread it is "put off": it is
 * raised when the main thread next runs Python code. */
static inline void mt_drop_or_put_off(PyObject *value)
{
    bool is_put_off = value && !PyErr_GivenExceptionMatches(value, PyExc_Exception) &&
                      syscall(SYS_gettid) == getpid() && !Py_AddPendingCall(mt_raise_again, value);
    if (!is_put_off)
        Py_XDECREF(value);
}

/* Use this where the slow path will repeat the call in Python, and raise the error there. */
static inline void mt_discard_error(void) { mt_drop_or_put_off(mt_fetch_error()); }

static _Thread_local char mt_failure[512];

static inline const char *mt_last_failure(void) { return mt_failure; }

/* Needs no GIL. */
static inline int mt_fail_with(const char *message)
{
    snprintf(mt_failure, sizeof mt_failure, "%s", message);
    return MEMTYPE_FAILED;
}

static inline int mt_fail(void)
{
    PyObject *value = mt_fetch_error(), *name = value ? PyType_GetName(Py_TYPE(value)) : NULL;
    PyObject *message = name ? PyUnicode_FromFormat("%U: %S", name, value) : NULL;
    const char *text = message ? PyUnicode_AsUTF8AndSize(message, NULL) : NULL;
    mt_fail_with(text ? text : "an error that cannot be printed");
    PyObject *meanwhile = mt_fetch_error();
    Py_XDECREF(message);
    Py_XDECREF(name);
    /* Put exceptions off only after the message is made. Making it can run Python code, and an
     * exception that was already put off would be raised there instead of in the program. */
    mt_drop_or_put_off(value);
    mt_drop_or_put_off(meanwhile);
    return MEMTYPE_FAILED;
}

#endif
