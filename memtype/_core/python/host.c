/* The kernel's view of host memory, for Python: the mappings, the libraries and userfaultfd. */
#include "binding.h"
#include "linux/hook_install.h"
#include "linux/libraries.h"
#include "linux/userfaultfd.h"

#include <stdio.h>

static PyObject *os_error(int error)
{
    errno = error;
    return error ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

/* The fields of memtype._mappings.Mapping. */
static PyObject *as_tuple(const mt_mapping *mapping)
{
    return Py_BuildValue("kkNNNNN(kkk)", mapping->first, mapping->last + 1,
                         PyBool_FromLong(mapping->readable), PyBool_FromLong(mapping->writable),
                         PyBool_FromLong(mapping->anonymous),
                         PyUnicode_DecodeFSDefault(mapping->name), PyBool_FromLong(mapping->shared),
                         mapping->device, mapping->inode, mapping->first - mapping->offset);
}

static PyObject *mapping(PyObject *Py_UNUSED(module), PyObject *number)
{
    uint64_t address;
    if (!mt_as_u64(number, &address))
        return NULL;
    mt_mapping found;
    int error = mt_mapping_at(address, &found);
    return error ? os_error(error == ENOENT ? 0 : error) : as_tuple(&found);
}

static bool append(const mt_mapping *mapping, void *list)
{
    PyObject *fields = as_tuple(mapping);
    bool appended = fields && !PyList_Append(list, fields);
    Py_XDECREF(fields);
    return appended;
}

static PyObject *mappings(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    int error = list ? mt_mappings_scan(0, UINT64_MAX, append, list) : 0;
    if (!error && !PyErr_Occurred())
        return list;
    Py_XDECREF(list);
    return error ? os_error(error) : NULL;
}

static PyObject *mapping_is_gpu(PyObject *Py_UNUSED(module), PyObject *name)
{
    PyObject *encoded = PyUnicode_EncodeFSDefault(name);
    if (!encoded)
        return NULL;
    mt_mapping named = {0};
    snprintf(named.name, sizeof named.name, "%s", PyBytes_AsString(encoded));
    Py_DECREF(encoded);
    return PyBool_FromLong(mt_mapping_is_gpu(&named));
}

static PyObject *mappings_can_query(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(mt_mappings_can_query());
}

/* The paths of the libraries that make their own system calls. Such libraries matter only to the
 * hooks, so the list is empty if no hook is installed. */
static PyObject *unheard_libraries(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    PyObject *list = PyList_New(0);
    const mt_unheard *library = mt_hooks_sites() ? mt_unheard_libraries() : NULL;
    for (; list && library; library = mt_load(library->next)) {
        PyObject *path = PyUnicode_DecodeFSDefault(library->path);
        if (!path || PyList_Append(list, path))
            Py_CLEAR(list);
        Py_XDECREF(path);
    }
    return list;
}

static PyObject *userfaultfd_probe(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return os_error(mt_userfaultfd_probe());
}

static PyObject *userfaultfd_start(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return os_error(mt_userfaultfd_start());
}

static PyObject *userfaultfd_running(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    return PyBool_FromLong(mt_userfaultfd_running());
}

/* Gives None, or the reason why the mapping at the address is not watched. */
static PyObject *userfaultfd_cover(PyObject *Py_UNUSED(module), PyObject *number)
{
    uint64_t address;
    if (!mt_as_u64(number, &address))
        return NULL;
    mt_mapping found;
    PyThreadState *thread = PyEval_SaveThread();
    const char *refusal = mt_mapping_at(address, &found) ? "nothing is mapped there"
                                                         : mt_userfaultfd_cover(&found, address);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("z", refusal);
}

static PyObject *userfaultfd_uncover(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    mt_userfaultfd_uncover();
    Py_RETURN_NONE;
}

PyMethodDef mt_host_functions[] = {{"mapping", mapping, METH_O, NULL},
                                   {"mappings", mappings, METH_NOARGS, NULL},
                                   {"mapping_is_gpu", mapping_is_gpu, METH_O, NULL},
                                   {"mappings_can_query", mappings_can_query, METH_NOARGS, NULL},
                                   {"unheard_libraries", unheard_libraries, METH_NOARGS, NULL},
                                   {"userfaultfd_probe", userfaultfd_probe, METH_NOARGS, NULL},
                                   {"userfaultfd_start", userfaultfd_start, METH_NOARGS, NULL},
                                   {"userfaultfd_running", userfaultfd_running, METH_NOARGS, NULL},
                                   {"userfaultfd_cover", userfaultfd_cover, METH_O, NULL},
                                   {"userfaultfd_uncover", userfaultfd_uncover, METH_NOARGS, NULL},
                                   {0}};
