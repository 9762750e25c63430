/* Taking the GIL from C. Python ends a thread that asks for the GIL once finalization has begun,
 * and in C++ that aborts the process. So once the exit handlers start, mt_enter_python fails in
 * every thread but the exiting one. */
#include "binding.h"

#include <dlfcn.h>

#include "cache/busy.h"
#include "ranges/clock.h"

#define PATIENCE (5000 * MT_MILLISECOND) /* how long exit waits for threads already in Python */

static _Atomic uintptr_t exiting_thread;
static _Atomic long inside;
static _Thread_local long own_depth;

static bool is_refused(void)
{
    uintptr_t exiting = atomic_load(&exiting_thread);
    return exiting && !own_depth && (exiting != mt_thread_identity() || !Py_IsInitialized());
}

bool mt_enter_python(mt_gil *gil)
{
    if (is_refused())
        return false;
    /* Test again after adding to `inside`. Then either this thread sees that the exit has begun, or
     * the exiting thread sees the count and waits. */
    atomic_fetch_add(&inside, 1);
    if (is_refused()) {
        atomic_fetch_sub(&inside, 1);
        return false;
    }
    own_depth++;
    gil->state = PyGILState_Ensure();
    /* Put aside any exception: an extension may release a lease while it is returning an error. */
    PyErr_Fetch(&gil->type, &gil->value, &gil->traceback);
    return true;
}

void mt_leave_python(mt_gil gil)
{
    PyErr_Restore(gil.type, gil.value, gil.traceback);
    PyGILState_Release((PyGILState_STATE)gil.state);
    own_depth--;
    atomic_fetch_sub(&inside, 1);
}

/* The limited API cannot ask whether this thread has the GIL, so this function is found with dlsym.
 * It returns the state of the thread that is running Python. Before 3.12 that may be another
 * thread, so release_if_held compares the result with this thread's own state. */
static PyThreadState *(*running_thread)(void);

static void *release_if_held(void)
{
    PyThreadState *running = running_thread();
    return running && running == PyGILState_GetThisThreadState() ? PyEval_SaveThread() : NULL;
}

static void restore(void *thread_state) { PyEval_RestoreThread(thread_state); }

__attribute__((constructor)) static void offer_to_release(void)
{
    running_thread = dlsym(RTLD_DEFAULT, "PyThreadState_GetUnchecked")
                         ?: dlsym(RTLD_DEFAULT, "_PyThreadState_UncheckedGet");
    mt_busy.release_gil = running_thread ? release_if_held : NULL;
    mt_busy.restore_gil = restore;
}

static PyObject *begin_exit(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(unused))
{
    atomic_store(&exiting_thread, mt_thread_identity());
    Py_BEGIN_ALLOW_THREADS
    for (uint64_t end = mt_now() + PATIENCE; atomic_load(&inside) > own_depth && mt_now() < end;)
        usleep(200);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

PyMethodDef mt_gil_functions[] = {{"begin_exit", begin_exit, METH_NOARGS, NULL}, {0}};

static void in_child(void)
{
    atomic_store(&inside, own_depth);
    atomic_store(&exiting_thread, 0);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
