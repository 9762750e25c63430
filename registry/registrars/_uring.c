/* The one system call that IoUring makes on a miss. Calling it through ctypes would add
 * microseconds. */
#include <Python.h>

#include <errno.h>
#include <stdint.h>
#include <sys/uio.h>
#include <unistd.h>

/* From linux/io_uring.h, which older build machines lack. The numbers are the same on x86-64 and
 * aarch64. */
enum { SYS_REGISTER = 427, REGISTER_BUFFERS_UPDATE = 16 };

struct buffers_update {
    uint32_t first_slot, reserved;
    uint64_t ranges, tags;
    uint32_t count, reserved2;
};

static PyObject *set_buffer(PyObject *module, PyObject *const *args, Py_ssize_t count)
{
    (void)module;
    size_t values[4];
    if (count != 4)
        return PyErr_Format(PyExc_TypeError, "set_buffer takes 4 arguments, not %zd", count);
    for (int i = 0; i < 4; i++) {
        PyObject *number = PyNumber_Index(args[i]);
        if (!number)
            return NULL;
        values[i] = PyLong_AsSize_t(number);
        Py_DECREF(number);
        if (values[i] == (size_t)-1 && PyErr_Occurred())
            return NULL;
    }
    struct iovec range = {(void *)values[2], values[3]};
    struct buffers_update update = {
        .first_slot = (uint32_t)values[1], .ranges = (uintptr_t)&range, .count = 1};

    PyThreadState *state = PyEval_SaveThread();
    long result = syscall(SYS_REGISTER, values[0], REGISTER_BUFFERS_UPDATE, &update, sizeof update);
    int code = result < 0 ? errno : 0;
    PyEval_RestoreThread(state);
    return PyLong_FromLong(code);
}

static PyMethodDef methods[] = {
    {"set_buffer", (PyCFunction)(void (*)(void))set_buffer, METH_FASTCALL, NULL},
    {0},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_uring",
                                        .m_methods = methods};

PyMODINIT_FUNC PyInit__uring(void) { return PyModuleDef_Init(&definition); }
