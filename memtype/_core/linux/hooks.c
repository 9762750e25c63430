/* The hook, and the code that starts a watch on some pages. They run concurrently, in these steps:
 *
 *     a hook                             a watcher
 *     1. lists its range as in flight    A. waits out overlapping calls
 *     2. tests the marks                 B. sets the marks
 *     3. publishes an event              C. waits out overlapping calls
 *     4. clears the marks
 *     5. makes the system call
 *     6. takes its range off the list
 *
 * Steps 1, 2, B and C are sequentially consistent, so either the hook sees the marks at 2, or the
 * watcher sees the call at C.
 *
 * Step A is for a call that began before the watcher did. Such a call could publish its event too
 * early for the watcher to receive, and then clear the watcher's new marks. Every later call
 * publishes an event that the watcher does receive.
 *
 * Step 3 comes before step 4, so if a call finds a mark already cleared, the event for it has been
 * published.
 *
 * For some pages, the hook learns only after step 5 that they have changed (mt_found_gone). It then
 * repeats the other steps for those pages. */
#include "hooks.h"

#include <pthread.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#include "cache/events.h"
#include "hook_changes.h"
#include "hook_flights.h"
#include "hook_patchers.h"
#include "hook_state.h"

/* True before Linux 5.12, where a fork shares pinned pages with the child. The parent's next write
 * then moves the parent to a copy, while the device keeps the old page. */
static bool fork_moves_pages;
static _Atomic unsigned forks; /* the number of forks under way */
static _Atomic bool has_observers;

/* The latest mmap of private, anonymous memory, for mt_hooks_newest_mapping. `calls` is what
 * mt_hooks_calls will return after that mmap, provided that no other hooked call ends in the
 * meantime. The fields need no lock, because only a call in flight writes them. If a second call
 * has written any of them, mt_hooks_calls no longer returns `calls`, and the reader discards what
 * it read. */
static struct {
    _Atomic uint64_t calls, start, end;
    _Atomic bool writable;
} newest;

/* Steps 2 to 4. */
MT_IN_HOOK static void report(unsigned kind, int advice, mt_range range)
{
    unsigned for_guards = 1u << (kind == MT_PROTECTED ? MT_MARK_ACCESS : MT_MARK_GUARD);
    unsigned sets = mt_marks_test(1u << MT_MARK_ANSWER | for_guards, range);
    if (!sets || (advice && sets & for_guards && !mt_advice_may_free(advice, range, &kind)))
        return;
    mt_publish(sets & for_guards ? MT_LIBC : MT_LIBC_ANSWERS, kind, range.start,
               range.end - range.start);
    /* The pages may stay, and an observer (hooks.h) must still be told if they are freed later. So
     * keep MT_MARK_GUARD, and clear MT_MARK_ACCESS instead. If the ring overwrites this event, the
     * missing mark shows a cache which pages the event was about. */
    if (kind == MT_MAYBE_FREED && sets & for_guards && atomic_load(&has_observers))
        sets = (sets & ~for_guards) | 1u << MT_MARK_ACCESS;
    /* Clear only the kinds of mark that the test found. If it found no guard's mark, the event
     * above was not sent to guards. So a guard's mark that has been set since must stay. */
    mt_marks_clear(sets, range);
}

/* Marks on newly mapped pages mean that the old pages there went unreported, usually because they
 * were unmapped without going through a hook. This publishes the missing event, before the program
 * learns the new mapping's address. */
MT_IN_HOOK static void report_missed_unmap(unsigned kind, mt_range mapped)
{
    if (!mapped.end || !mt_marks_test(1u << MT_MARK_ANSWER | 1u << MT_MARK_GUARD, mapped))
        return;
    mt_flight flight;
    mt_flight_begin(&flight, mapped);
    report(kind, 0, mapped);
    mt_flight_end(&flight);
}

/* Blocks asynchronous signals, and returns the old mask. Synchronous ones stay open, since the
 * kernel kills a thread that causes one while it is blocked. If the handler of such a signal jumps
 * out, only siglongjmp restores the mask. */
MT_IN_HOOK MT_APART static uint64_t block_signals(void)
{
    uint64_t synchronous = 1ull << SIGILL | 1ull << SIGTRAP | 1ull << SIGBUS | 1ull << SIGFPE |
                           1ull << SIGSEGV | 1ull << SIGSYS;
    return mt_mask_signals(SIG_BLOCK, ~(synchronous >> 1));
}

/* An mremap that may move guarded pages is first tried without MREMAP_MAYMOVE, because the kernel
 * too would first try to grow the mapping in place. If that works, as it often does for realloc,
 * the pages and their guards stay. */
MT_IN_HOOK static bool grew_in_place(const long args[6], const mt_effect *effect)
{
    if (args[3] != MREMAP_MAYMOVE || args[2] <= args[1] ||
        !mt_marks_test(1u << MT_MARK_GUARD, effect->hull))
        return false;
    long in_place[6] = {args[0], args[1], args[2], 0, 0, 0};
    return !mt_call_failed(mt_hook(SYS_mremap, in_place));
}

MT_IN_HOOK static bool maps_plain_memory(long number, const long args[6])
{
    return number == SYS_mmap && args[2] & PROT_READ &&
           (args[3] & (MAP_TYPE | MAP_ANONYMOUS | MAP_HUGETLB)) == (MAP_PRIVATE | MAP_ANONYMOUS);
}

MT_IN_HOOK __attribute__((used)) long mt_hook(long number, const long args[6])
{
    /* On aarch64, every call through syscall() comes here. A call that changes no pages may sleep,
     * so it must not count as in flight. */
    if (!mt_is_hooked_call(number))
        return mt_raw_call(number, args[0], args[1], args[2], args[3], args[4], args[5]);
    if (number == SYS_mmap)
        atomic_fetch_add(&mt_events.mmaps, 1);
    mt_effect effect;
    mt_effect_of(number, args, &effect);
    if (number == SYS_mremap && grew_in_place(args, &effect))
        return args[0];
    /* A shmat's extra pages are reported only after the call, so no signal handler may jump out
     * before then. */
    uint64_t old_signals = effect.may_grow ? block_signals() : 0;

    mt_flight flight;
    mt_flight_begin(&flight, effect.hull);
    for (unsigned index = 0; index < effect.count; index++)
        report(effect.kind, effect.advice, mt_effect_range(&effect, index));
    uint64_t calls = maps_plain_memory(number, args) ? mt_flights_so_far() : 0;
    long result = mt_make_call(number, args, &effect);
    if (calls && !mt_call_failed(result)) {
        mt_store(newest.start, result);
        mt_store(newest.end, result + args[1]);
        mt_store(newest.writable, (args[2] & PROT_WRITE) != 0);
        mt_store(newest.calls, calls + 1);
    }
    mt_flight_end(&flight);

    unsigned kind = MT_FREED;
    mt_range gone = mt_found_gone(number, args, &effect, result, &kind);
    report_missed_unmap(kind, gone);
    if (effect.may_grow)
        mt_mask_signals(SIG_SETMASK, old_signals);
    return result;
}

mt_hooks_state mt_hooks_watch(mt_mark mark, uint64_t first, uint64_t last, bool wait)
{
    /* The next two tests need not be repeated after the marking. If a patch or fork begins after
     * them and puts the watch at risk, it sends an event that the caller will receive. */
    if (mt_hooks_deaf())
        return MT_HOOKS_DEAF;
    if (fork_moves_pages && atomic_load(&forks))
        return MT_HOOKS_BUSY;
    if (first >= MT_USER_TOP)
        return MT_HOOKS_WATCHING;
    mt_range range = {first, last < MT_USER_TOP ? last + 1 : MT_USER_TOP};
    bool watching = mt_flights_ended(range, wait) && mt_marks_set(mark, range) &&
                    (mark != MT_MARK_GUARD || mt_marks_set(MT_MARK_ACCESS, range)) &&
                    mt_flights_ended(range, wait);
    return watching ? MT_HOOKS_WATCHING : MT_HOOKS_BUSY;
}

void mt_hooks_expect_observers(void) { atomic_store(&has_observers, true); }

bool mt_hooks_have_observers(void) { return atomic_load(&has_observers); }

uint64_t mt_hooks_calls(void)
{
    /* Read the count first. If the count includes a call that changed libc's code, that call has
     * already made mt_hooks_deaf true. */
    uint64_t count = mt_flights_count();
    return mt_hooks_deaf() ? 0 : count;
}

bool mt_hooks_newest_mapping(mt_range *pages, bool *writable)
{
    uint64_t calls = mt_load(newest.calls), in_page = (uint64_t)getpagesize() - 1;
    *pages = (mt_range){mt_load(newest.start), (mt_load(newest.end) + in_page) & ~in_page};
    *writable = mt_load(newest.writable);
    return calls && calls == mt_hooks_calls();
}

static void before_fork(void)
{
    /* Count the fork before mt_events_lose. A watcher then either sees the count or receives the
     * event. */
    atomic_fetch_add(&forks, 1);
    if (fork_moves_pages && atomic_load(&mt_hooks.sites))
        mt_events_lose();
}

static void in_parent(void) { atomic_fetch_sub(&forks, 1); }

static void in_child(void)
{
    atomic_store(&forks, 0);
    mt_flights_forget();
}

__attribute__((constructor)) static void watch_forks(void)
{
    fork_moves_pages = mt_kernel_is_before(5, 12);
    pthread_atfork(before_fork, in_parent, in_child);
}
