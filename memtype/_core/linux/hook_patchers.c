/* UCX, Open MPI and libfabric hook a function of libc by writing a jump over its start, between two
 * calls of mprotect. Their hooks make the system call through syscall(), so our hooks still see the
 * call.
 *
 * We would miss calls in two cases: if the patcher's hook has its own system-call instruction, or
 * if it restores libc's original bytes over one of our sites. At the first mprotect we cannot know
 * what will be written. So hits wait (mt_events_hold) until the second mprotect, when we check our
 * sites and the code that the new jumps lead to. */
#include "hook_patchers.h"

#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/shm.h>

#include "cache/events.h"
#include "hook_marks.h"
#include "hook_plan.h"
#include "hook_state.h"
#include "ranges/clock.h"

#define LONGEST_SELF_TEST (100 * MT_MILLISECOND)
#define NAP_NS 50000
#define NOT_HELD UINT64_MAX

/* Sleeps briefly. sched_yield would not do: a thread that only yields never looks asleep, so
 * mt_await_other_threads would have to wait for it. nanosleep() is avoided because it is a
 * cancellation point. */
static void nap(void)
{
    mt_raw_call(SYS_nanosleep, (long)&(struct timespec){0, NAP_NS}, 0, 0, 0, 0, 0);
}

/* Exclusion */

/* A thread that patches raises `patching` and then reads `forks`. A thread that forks does the
 * reverse. So at least one of them sees the other. */
static _Atomic unsigned patching, forks;

typedef struct {
    void (*work)(bool may_patch, void *context);
    bool may_patch;
    void *context;
} job;

static int run_job(struct dl_phdr_info *info, size_t size, void *argument)
{
    (void)info, (void)size;
    job *self = argument;
    self->work(self->may_patch, self->context);
    return 1;
}

void mt_exclusively(void (*work)(bool may_patch, void *context), void *context)
{
    int old_cancel_state;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &old_cancel_state);
    uint64_t old_signals = mt_mask_signals(SIG_SETMASK, ~0ull);
    atomic_fetch_add(&patching, 1);
    /* dl_iterate_phdr is called only for its lock. glibc holds a recursive lock during the
     * callback, and every copy of memtype in the process shares that lock. */
    dl_iterate_phdr(run_job, &(job){work, !atomic_load(&forks), context});
    atomic_fetch_sub(&patching, 1);
    mt_mask_signals(SIG_SETMASK, old_signals);
    pthread_setcancelstate(old_cancel_state, NULL);
}

/* Disturbances */

typedef struct {
    long number;
    const long *args;
    long result;
} call;

MT_IN_HOOK static inline bool is_mprotect(long number)
{
    return number == SYS_mprotect || number == SYS_pkey_mprotect;
}

MT_IN_HOOK void mt_report_loss(void)
{
    if (atomic_exchange(&mt_hooks.relied_on, false))
        mt_events_lose();
}

#if MT_HOOKS_BUILT
/* Holds a patcher back until our self-test ends, because the test calls the functions that the
 * patcher is about to overwrite. The wait has a limit, because the test may be blocked on a lock
 * that the patcher holds. */
static void await_self_test(void)
{
    uint64_t deadline = mt_now() + LONGEST_SELF_TEST;
    while (atomic_load(&mt_hooks.testing) && mt_now() < deadline)
        nap();
}

static void disturb(bool may_patch, void *argument)
{
    /* NOT_HELD, unless we have called mt_events_hold for a patch that is still under way. Then it
     * is the value that `tested` had at that call. If `tested` has moved since, the hold has timed
     * out and a new self-test has passed, so mt_events_hold must be called again. */
    static uint64_t held_after = NOT_HELD;
    char unused[MT_REASON_SIZE];
    call *self = argument;
    const long *args = self->args;

    await_self_test();
    /* Raise `disturbances` before any call of mt_report_loss. A thread that is starting to watch
     * pages then either finds mt_hooks_deaf true, or receives the report. */
    atomic_fetch_add(&mt_hooks.disturbances, 1);
    /* This call is on the code of libc or ld.so. Unless it is an mprotect, it may discard the pages
     * that we patched, and they would come back from the file without our patches. */
    if (!is_mprotect(self->number))
        mt_report_loss();
    /* The caller may be UCX, about to redirect libc's functions to its own library, which has a
     * system-call site. Patch that site now, or we could miss the redirected calls. */
    if (!may_patch || !mt_plan_apply_to_ucx(unused))
        mt_report_loss();
    uint64_t tested = atomic_load(&mt_hooks.tested);
    if (held_after != tested && atomic_load(&mt_hooks.relied_on))
        mt_events_hold();

    self->result = mt_raw_call(self->number, args[0], args[1], args[2], args[3], args[4], args[5]);

    int writable = mt_plan_code_is_writable();
    if (writable < 0 || !mt_plan_stands() || (!writable && !mt_plan_new_detours_are_heard()))
        mt_report_loss();
    held_after = writable > 0 && atomic_load(&mt_hooks.relied_on) ? tested : NOT_HELD;
    if (held_after == NOT_HELD)
        mt_events_resume();
}
#else
static void disturb(bool may_patch, void *argument) { (void)may_patch, (void)argument; }
#endif

/* Makes a system call on the code of libc or ld.so. This is the only place where the hook breaks
 * the rules of hook_code.h. That is safe, because only a patcher makes such a call, and it does so
 * by calling a function of libc such as mprotect. So the thread is not inside malloc, and no vector
 * register needs preserving across that function call. */
__attribute__((noinline, used)) static long call_on_code(long number, const long args[6])
{
    int saved = errno;
    call self = {number, args, 0};
    mt_exclusively(disturb, &self);
    errno = saved;
    return self.result;
}

/* Calls call_on_code, unless libc's code may be unable to run. A patcher may make a page of libc
 * non-executable while it writes there, and call_on_code, which uses libc, could then crash. So
 * from such an mprotect until the next self-test, the system call is made directly. That leaves our
 * sites unchecked, so we report that the hooks may have missed calls. */
MT_IN_HOOK MT_APART static long call_on_code_if_it_runs(long number, const long args[6])
{
    static _Atomic uint64_t stopped_at; /* a count of disturbances */
    bool stops = is_mprotect(number) && !(args[2] & PROT_EXEC);
    if (!stops && atomic_load(&mt_hooks.tested) >= atomic_load(&stopped_at))
        return call_on_code(number, args);
    long result = mt_raw_call(number, args[0], args[1], args[2], args[3], args[4], args[5]);
    atomic_store(&stopped_at, atomic_fetch_add(&mt_hooks.disturbances, 1) + 1);
    mt_report_loss();
    return result;
}

MT_IN_HOOK static bool makes_code(long number, const long args[6])
{
    if (number == SYS_mmap || is_mprotect(number))
        return args[2] & PROT_EXEC;
    return number == SYS_shmat && args[2] & SHM_EXEC;
}

MT_IN_HOOK MT_APART static void note_new_code(long number, const long args[6],
                                              const mt_effect *effect, long result)
{
    bool mapped = number == SYS_mmap && !mt_call_failed(result);
    mt_marks_clear(1u << MT_MARK_SEARCHED,
                   mapped ? (mt_range){result, result + args[1]} : effect->hull);
    atomic_fetch_add(&mt_hooks.code_count, 1);
}

MT_IN_HOOK static inline bool overlaps_code(mt_range range)
{
    return mt_overlap(range, mt_hooks.code[MT_LIBC_CODE]) ||
           mt_overlap(range, mt_hooks.code[MT_LOADER_CODE]);
}

/* Tells the self-test if the call touches the test's probe address. Returns whether the call
 * touches the code of libc or ld.so. */
MT_IN_HOOK MT_APART static bool examine(const mt_effect *effect)
{
    uint64_t probe = atomic_load(&mt_hooks.probe);
    bool on_code = false;
    for (unsigned index = 0; index < effect->count; index++) {
        mt_range range = mt_effect_range(effect, index);
        on_code |= overlaps_code(range);
        if (probe && range.start <= probe && probe < range.end)
            atomic_store(&mt_hooks.probe_heard, true);
    }
    return on_code;
}

MT_IN_HOOK long mt_make_call(long number, const long args[6], const mt_effect *effect)
{
    bool unusual = overlaps_code(effect->hull) || atomic_load(&mt_hooks.probe);
    long result = unusual && examine(effect)
                      ? call_on_code_if_it_runs(number, args)
                      : mt_raw_call(number, args[0], args[1], args[2], args[3], args[4], args[5]);
    if (makes_code(number, args))
        note_new_code(number, args, effect, result);
    return result;
}

bool mt_hooks_deaf(void)
{
    return atomic_load(&mt_hooks.tested) != atomic_load(&mt_hooks.disturbances);
}

uint64_t mt_code_count(void) { return atomic_load(&mt_hooks.code_count); }

static void before_fork(void)
{
    atomic_fetch_add(&forks, 1);
    while (atomic_load(&patching))
        nap();
}

static void in_parent(void) { atomic_fetch_sub(&forks, 1); }

static void in_child(void)
{
    atomic_store(&forks, 0);
    atomic_store(&patching, 0); /* another thread may have raised it during the fork */
    atomic_store(&mt_hooks.testing, false);
    atomic_store(&mt_hooks.probe, 0);
}

__attribute__((constructor)) static void watch_forks(void)
{
    pthread_atfork(before_fork, in_parent, in_child);
}
