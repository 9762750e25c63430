/* Turns exceptions into a call's failure, and back. */
#include "binding.h"
#include "python/failure.h"

static bool keep_as_interrupt(rg_call *call, PyObject *error)
{
    if (call->interrupt)
        Py_XDECREF(error);
    else
        call->interrupt = error;
    return false;
}

bool rg_note_interrupt(rg_call *call) { return keep_as_interrupt(call, mt_fetch_error()); }

/* An exception from a signal handler is meant for the program, whatever its class. Do not mistake
 * it for a registrar's error, which would be logged or retried. */
PyObject *rg_take_failure(rg_call *call)
{
    if (!PyErr_ExceptionMatches(PyExc_Exception))
        return rg_note_interrupt(call), NULL;
    PyObject *error = mt_fetch_error();
    PyObject *signalled = PyObject_CallFunctionObjArgs(rg_py.from_signal_handler, error, NULL);
    if (!signalled)
        rg_note_interrupt(call);
    else if (signalled != Py_None)
        keep_as_interrupt(call, Py_NewRef(signalled));
    bool is_failure = signalled == Py_None && !call->failure.failed;
    Py_XDECREF(signalled);
    if (is_failure)
        return call->failure.object = error;
    Py_DECREF(error);
    return NULL;
}

int rg_errno_of(PyObject *error)
{
    int code = EIO;
    Py_XINCREF(error);
    for (int depth = 0; error && code == EIO && depth < 16; depth++) {
        PyObject *number = PyObject_GetAttrString(error, "errno"), *cause;
        long value = number && PyLong_Check(number) ? PyLong_AsLong(number) : 0;
        PyErr_Clear();
        if (PyErr_GivenExceptionMatches(error, PyExc_MemoryError))
            code = ENOMEM;
        else if (value == ENOMEM || value == ENOSPC || value == EAGAIN)
            code = (int)value;
        cause = PyException_GetCause(error);
        Py_XDECREF(number);
        Py_DECREF(error);
        error = cause;
    }
    Py_XDECREF(error);
    return code;
}

/* Makes the exception for a failure, and takes ownership of the failure's object. On error, returns
 * NULL with a different exception set. */
PyObject *rg_exception_for(rg_failure *failure)
{
    PyObject *object = failure->object;
    failure->object = NULL;
    if (failure->out_of_memory)
        return PyErr_NoMemory();
    if (!failure->text[0])
        return object;
    PyObject *text =
        PyUnicode_DecodeUTF8(failure->text, (Py_ssize_t)strlen(failure->text), "replace");
    PyObject *error =
        PyObject_CallFunction(rg_py.explain, "NOi", text, object ? object : Py_None, failure->code);
    Py_XDECREF(object);
    return error;
}

bool rg_raise(rg_call *call)
{
    if (call->interrupt)
        Py_CLEAR(call->failure.object);
    PyObject *error = call->interrupt ? call->interrupt : rg_exception_for(&call->failure);
    if (error)
        mt_restore_error(error);
    return false;
}

bool rg_is_open(rg_registry *registry)
{
    rg_call call;
    rg_begin_call(&call, true);
    return rg_require_open(registry, &call) || rg_raise(&call);
}
