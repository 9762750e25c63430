/* Signal handlers that work while the main thread is stuck in C.
 *
 * A handler written in Python runs only when the main thread returns to the interpreter, which a
 * rank that waits in a collective never does. The handlers here wake another thread, which writes
 * the dump. */

#include <Python.h>

#include <errno.h>
#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    struct sigaction previous;
    bool ends;     /* the signal ends the process after the dump is written */
    timer_t timer; /* sends the signal again if the dump never comes */
} listener;

static listener listeners[NSIG];
static sem_t wake;
static _Atomic pid_t owner; /* the process that has a thread in wait(); a forked child has none */
static atomic_long requests;
static atomic_int ending_signal;
static time_t patience_seconds;
static PyObject *hold;

static void die(int number)
{
    sigset_t only;
    sigemptyset(&only);
    sigaddset(&only, number);
    signal(number, SIG_DFL);
    pthread_sigmask(SIG_UNBLOCK, &only, NULL);
    raise(number);
    /* in a container's process 1, the default action does not end the process */
    _exit(128 + number);
}

static void request_dump(void)
{
    atomic_fetch_add(&requests, 1);
    sem_post(&wake);
}

static int hold_main_thread(void *Py_UNUSED(argument))
{
    PyObject *result = PyObject_CallNoArgs(hold);
    Py_XDECREF(result);
    return result ? 0 : -1;
}

static void begin_ending(int number, const siginfo_t *info)
{
    static const char late[] = "memtype: the process ends before its last dump is written: "
                               "another thread kept the GIL, or the file system is slow\n";
    listener *self = &listeners[number];
    if (info && info->si_code == SI_TIMER && info->si_value.sival_ptr == self) {
        ssize_t written = write(STDERR_FILENO, late, sizeof late - 1);
        (void)written;
        die(number);
    }
    /* Launchers often signal both a process and its group. The second signal must not cut the dump
     * short. */
    int none = 0;
    if (!atomic_compare_exchange_strong(&ending_signal, &none, number))
        return;
    struct itimerspec deadline = {.it_value.tv_sec = patience_seconds};
    timer_settime(self->timer, 0, &deadline, NULL);
    request_dump();
    /* Py_AddPendingCall takes a lock. Very rarely the interrupted code holds that lock, and this
     * call deadlocks. Even then the process ends: the timer sends the signal again, and SA_NODEFER
     * lets that signal interrupt this handler. */
    Py_AddPendingCall(hold_main_thread, NULL);
}

static void handle(int number, siginfo_t *info, void *context)
{
    int saved = errno;
    const listener *self = &listeners[number];
    bool served = atomic_load(&owner) == getpid();
    if (self->ends) {
        if (!served)
            die(number);
        begin_ending(number, info);
    } else {
        if (served)
            request_dump();
        if (self->previous.sa_handler != SIG_DFL && self->previous.sa_handler != SIG_IGN) {
            if (self->previous.sa_flags & SA_SIGINFO)
                self->previous.sa_sigaction(number, info, context);
            else
                self->previous.sa_handler(number);
        }
    }
    errno = saved;
}

static int make_timer(int number)
{
    struct sigevent event = {.sigev_notify = SIGEV_SIGNAL,
                             .sigev_signo = number,
                             .sigev_value.sival_ptr = &listeners[number]};
    return timer_create(CLOCK_MONOTONIC, &event, &listeners[number].timer);
}

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *callback;
    int patience;
    if (!PyArg_ParseTuple(args, "Oi", &callback, &patience))
        return NULL;
    Py_XDECREF(hold);
    hold = Py_NewRef(callback);
    patience_seconds = patience;
    sem_init(&wake, 0, 0);
    atomic_store(&requests, 0);
    atomic_store(&ending_signal, 0);
    /* A forked child inherits the signal handlers but no POSIX timer, so make the timers again. */
    for (int number = 1; number < NSIG; number++)
        if (listeners[number].ends && make_timer(number))
            return PyErr_SetFromErrno(PyExc_OSError);
    atomic_store(&owner, getpid());
    Py_RETURN_NONE;
}

static PyObject *stop(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    atomic_store(&owner, 0);
    Py_RETURN_NONE;
}

static PyObject *listen_for(PyObject *Py_UNUSED(module), PyObject *args)
{
    int number, ends;
    struct sigaction previous;
    if (!PyArg_ParseTuple(args, "ip", &number, &ends))
        return NULL;
    if (sigaction(number, NULL, &previous) || (ends && make_timer(number)))
        return PyErr_SetFromErrno(PyExc_OSError);
    if (previous.sa_sigaction == handle)
        Py_RETURN_NONE;
    listeners[number].previous = previous;
    listeners[number].ends = ends;
    /* Keep the previous handler's choice of SA_RESTART. Python leaves it off, because a handler
     * written in Python cannot run until the interrupted system call returns. */
    bool restart = ends || previous.sa_handler == SIG_DFL || previous.sa_flags & SA_RESTART;
    struct sigaction ours = {.sa_sigaction = handle,
                             .sa_mask = previous.sa_mask,
                             .sa_flags = SA_SIGINFO | SA_ONSTACK | (restart ? SA_RESTART : 0) |
                                         (ends ? SA_NODEFER : 0)};
    if (sigaction(number, &ours, NULL))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static int current_action(PyObject *args, struct sigaction *action)
{
    int number;
    if (!PyArg_ParseTuple(args, "i", &number))
        return -1;
    if (sigaction(number, NULL, action)) {
        PyErr_SetFromErrno(PyExc_OSError);
        return -1;
    }
    return 0;
}

static PyObject *listening(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct sigaction action;
    return current_action(args, &action) ? NULL : PyBool_FromLong(action.sa_sigaction == handle);
}

static PyObject *is_default(PyObject *Py_UNUSED(module), PyObject *args)
{
    struct sigaction action;
    return current_action(args, &action) ? NULL : PyBool_FromLong(action.sa_handler == SIG_DFL);
}

static PyObject *ask(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    request_dump();
    Py_RETURN_NONE;
}

static PyObject *asked(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(atomic_load(&requests));
}

static PyObject *wait_for_request(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    Py_BEGIN_ALLOW_THREADS
    while (sem_wait(&wake) && errno == EINTR)
        continue;
    while (!sem_trywait(&wake)) /* one dump answers a burst of signals */
        continue;
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *ending(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    return PyLong_FromLong(atomic_load(&ending_signal));
}

static PyObject *end(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args))
{
    int number = atomic_load(&ending_signal);
    if (number)
        die(number);
    Py_RETURN_NONE;
}

static PyMethodDef methods[] = {
    {"start", start, METH_VARARGS,
     "Serves signals in this process. After one that ends it, the main thread calls `hold`, and "
     "the process lives at most `patience` seconds."},
    {"stop", stop, METH_NOARGS, "From now on a signal that ends the process does so at once."},
    {"listen", listen_for, METH_VARARGS,
     "Makes a signal ask for a dump. Unless it `ends` the process, the handler before runs too."},
    {"listening", listening, METH_VARARGS, "Whether the handler of listen() is still in place."},
    {"is_default", is_default, METH_VARARGS, "Whether the kernel has no handler for a signal."},
    {"ask", ask, METH_NOARGS, "Asks for a dump, as a signal does."},
    {"asked", asked, METH_NOARGS, "How many dumps have been asked for."},
    {"wait", wait_for_request, METH_NOARGS, "Waits until a dump is asked for."},
    {"ending", ending, METH_NOARGS, "The signal that is ending the process, or 0."},
    {"end", end, METH_NOARGS, "Lets that signal, if there is one, end the process."},
    {0},
};

static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_signals", .m_methods = methods};

PyMODINIT_FUNC PyInit__signals(void) { return PyModuleDef_Init(&module); }
