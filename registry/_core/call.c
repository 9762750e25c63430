#include "call.h"

#include <stdarg.h>
#include <stdio.h>

#include "ranges/clock.h"

const rg_interpreter *rg_py_services;
_Atomic long rg_open_registries, rg_orphans;
_Thread_local rg_thread_work rg_this_thread;

static void in_child(void)
{
    rg_forks++;
    rg_open_registries = rg_orphans = 0;
}

__attribute__((constructor)) static void count_forks(void) { pthread_atfork(NULL, NULL, in_child); }

/* Failures */

bool rg_fail(rg_call *call, int code, const char *format, ...)
{
    rg_failure *failure = &call->failure;
    if (failure->failed)
        return false;
    failure->failed = true;
    failure->out_of_memory = false;
    failure->code = code;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(failure->text, sizeof failure->text, format, arguments);
    va_end(arguments);
    return false;
}

bool rg_fail_with_status(rg_call *call, int status, struct _object *error)
{
    if (call->failure.failed) {
        if (error)
            rg_py_services->discard(error);
        return false;
    }
    rg_fail(call, 0, "%s", error || status == MEMTYPE_NO_MEMORY ? "" : MT_EXITING);
    call->failure.out_of_memory = status == MEMTYPE_NO_MEMORY;
    call->failure.object = error;
    return false;
}

bool rg_ask_cache(rg_registry *registry, rg_span span, mt_answer *answer, rg_call *call)
{
    struct _object *error = NULL;
    int status = rg_cache->identify(registry->cache, span.first, span.last, answer, &error);
    if (status < 0)
        return rg_fail_with_status(call, status, error);
    if (error)
        rg_py_services->discard(error); /* the error only says why the type is UNKNOWN */
    return true;
}

void rg_clear_failure(rg_call *call)
{
    struct _object *object = call->failure.object;
    call->failure.failed = false;
    call->failure.object = NULL;
    if (object)
        rg_py_services->discard(object);
}

bool rg_require_open(rg_registry *registry, rg_call *call)
{
    if (rg_is_inherited(registry))
        return rg_fail(
            call, 0, "this registry belongs to the parent process: make a new one after the fork");
    return !mt_load(registry->closed) ||
           rg_fail(call, 0, "this registry is closed: make a new one");
}

/* The GIL */

bool rg_enter(rg_registry *registry, rg_call *call)
{
    if (!call->depth && registry->python && !call->from_python) {
        if (!rg_cache->enter_python(&call->gil))
            return false;
    } else if (!call->depth && !registry->python && call->from_python) {
        call->thread_state = rg_py_services->release_gil();
    }
    call->depth++;
    return true;
}

void rg_leave(rg_registry *registry, rg_call *call)
{
    if (--call->depth)
        return;
    if (registry->python && !call->from_python)
        rg_cache->leave_python(call->gil);
    else if (!registry->python && call->from_python)
        rg_py_services->restore_gil(call->thread_state);
}

/* Waiting */

void rg_wake(rg_registry *registry)
{
    registry->wakes.count++;
    if (registry->wakes.sleepers)
        pthread_cond_broadcast(&registry->wakes.condition);
}

void rg_sleep(rg_registry *registry, uint64_t wakes, uint64_t nanoseconds)
{
    const uint64_t second = 1000 * MT_MILLISECOND, end = mt_now() + nanoseconds;
    struct timespec deadline = {(time_t)(end / second), (long)(end % second)};
    rg_lock(registry);
    registry->wakes.sleepers++;
    while (registry->wakes.count == wakes &&
           !pthread_cond_timedwait(&registry->wakes.condition, &registry->lock, &deadline))
        ;
    registry->wakes.sleepers--;
    rg_unlock(registry);
}
