/* The libc source's hooks, for Python. */
#include "binding.h"

#include "linux/hook_install.h"

static PyObject *hooks_objection(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return Py_BuildValue("z", mt_hooks_objection());
}

/* Returns True once the hooks work, and False if the caller should try again later. Raises
 * BlockingIOError if another library has left libc's code writable, which may or may not last.
 * Raises RuntimeError if the hooks cannot be installed for any other reason. */
static PyObject *hooks_install(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    char reason[MT_REASON_SIZE];
    mt_install_result result;
    Py_BEGIN_ALLOW_THREADS
    result = mt_hooks_install(reason);
    Py_END_ALLOW_THREADS
    if (result == MT_INSTALL_WRITABLE)
        return PyErr_Format(PyExc_BlockingIOError, "%s", reason);
    if (result == MT_INSTALL_REFUSED)
        return PyErr_Format(PyExc_RuntimeError, "%s", reason);
    return PyBool_FromLong(result == MT_INSTALL_DONE);
}

static PyObject *hooks_sites(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing))
{
    return PyLong_FromUnsignedLong(mt_hooks_sites());
}

PyMethodDef mt_hook_functions[] = {{"hooks_objection", hooks_objection, METH_NOARGS, NULL},
                                   {"hooks_install", hooks_install, METH_NOARGS, NULL},
                                   {"hooks_sites", hooks_sites, METH_NOARGS, NULL},
                                   {0}};
