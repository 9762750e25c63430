/* What all the code that runs inside a hook has in common.
 *
 * Such code runs in place of one system-call instruction, even inside free, in signal handlers and
 * after vfork. So it takes no lock, allocates nothing, calls nothing in libc and touches no
 * thread-local storage. The one exception is for a system call that changes the pages of libc's own
 * code: see hook_patchers.c. */
#ifndef MT_HOOK_CODE_H
#define MT_HOOK_CODE_H

#include <errno.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/syscall.h>

#if defined(__x86_64__) || defined(__aarch64__)
#define MT_CAN_HOOK 1
#else
#define MT_CAN_HOOK 0
#endif

/* Whether the code that installs the hooks is compiled. */
#if MT_CAN_HOOK && defined(__GLIBC__)
#define MT_HOOKS_BUILT 1
#else
#define MT_HOOKS_BUILT 0
#endif

/* A system call preserves the vector registers, so the hook must too. On x86-64 the hook is
 * compiled not to use them. On aarch64 not every compiler can do that, so hook_entry.c saves
 * them. */
#ifdef __x86_64__
#define MT_GENERAL_REGISTERS __attribute__((target("general-regs-only")))
#else
#define MT_GENERAL_REGISTERS
#endif

/* Put this on every function that a hook can reach. It turns the stack protector off, because the
 * protector reads thread-local storage. */
#if __has_attribute(no_stack_protector)
#define MT_IN_HOOK MT_GENERAL_REGISTERS __attribute__((no_stack_protector))
#else
#define MT_IN_HOOK MT_GENERAL_REGISTERS
#endif

/* Keeps a rare case out of line, so that the common case has fewer registers to save. */
#define MT_APART __attribute__((noinline))

#ifndef SYS_process_madvise
#define SYS_process_madvise 440 /* the number is the same on every architecture */
#endif

/* The system calls that can change pages. */
#define MT_HOOKED_CALLS                                                               \
    SYS_mmap, SYS_munmap, SYS_mremap, SYS_madvise, SYS_process_madvise, SYS_mprotect, \
        SYS_pkey_mprotect, SYS_remap_file_pages, SYS_brk, SYS_shmat, SYS_shmdt

MT_IN_HOOK static inline bool mt_is_hooked_call(long number)
{
    static const long hooked[] = {MT_HOOKED_CALLS};
    for (size_t index = 0; index < sizeof hooked / sizeof *hooked; index++)
        if (hooked[index] == number)
            return true;
    return false;
}

/* The addresses from `start` up to, and not including, `end`. */
typedef struct {
    uint64_t start, end;
} mt_range;

/* Linux maps nothing above this address, unless a program explicitly asks for a higher one. */
#define MT_USUAL_TOP (1ull << 48)
/* Linux never maps anything above this address. The top byte of an address can hold a tag, which
 * Linux ignores. */
#define MT_USER_TOP (1ull << 56)

MT_IN_HOOK static inline bool mt_overlap(mt_range a, mt_range b)
{
    return a.start < b.end && b.start < a.end;
}

/* Makes a system call that bypasses the hooks and leaves errno alone. A failure returns minus the
 * errno value. */
long mt_raw_call(long number, long a, long b, long c, long d, long e, long f);

MT_IN_HOOK static inline bool mt_call_failed(long result) { return result < 0 && result > -4096; }

/* Changes this thread's signal mask as sigprocmask does, and returns the old mask. Signal 1 has
 * bit 0. */
MT_IN_HOOK static inline uint64_t mt_mask_signals(int how, uint64_t mask)
{
    uint64_t old;
    mt_raw_call(SYS_rt_sigprocmask, how, (long)&mask, (long)&old, sizeof mask, 0, 0);
    return old;
}

/* The smallest and largest huge pages of any architecture. Both exist on aarch64. */
#define MT_SMALLEST_HUGE_PAGE (64u << 10)
#define MT_LARGEST_HUGE_PAGE (16ull << 30)

MT_IN_HOOK static inline uint64_t mt_round_up(uint64_t value, uint64_t unit)
{
    return (value + unit - 1) & -unit;
}

/* The kernel rounds a mapping's length up to a multiple of its page size. This rounds `length` up
 * for the largest huge page that could begin at `address`. If none could, it returns `length`. */
MT_IN_HOOK static inline uint64_t mt_longest_mapping(uint64_t address, uint64_t length)
{
    uint64_t bits = address | MT_LARGEST_HUGE_PAGE, alignment = bits & -bits;
    return alignment < MT_SMALLEST_HUGE_PAGE ? length : mt_round_up(length, alignment);
}

/* Returns the huge page size if a page of a hugetlb mapping begins at this address, or else 0.
 * Before Linux 5.16 it finds no huge page. The test is an mremap to the same length: that changes
 * nothing, but the kernel refuses it in the middle of a huge page. Each possible size is tested at
 * its midpoint, from the smallest up, and the last size to be refused is the answer. */
MT_IN_HOOK static inline uint64_t mt_huge_page_at(uint64_t address)
{
    uint64_t found = 0;
    for (uint64_t size = MT_SMALLEST_HUGE_PAGE; size <= MT_LARGEST_HUGE_PAGE && !(address % size);
         size *= 2) {
        if (mt_raw_call(SYS_mremap, address + size / 2, 1, 1, 0, 0, 0) != -EINVAL)
            break;
        found = size;
    }
    return found;
}

/* Whether the running kernel is older than Linux major.minor. Do not call it inside a hook. */
bool mt_kernel_is_before(int major, int minor);

/* Where stubs jump to (hook_entry.h): one address for syscall(), whose caller chooses the system
 * call, and one address for all other sites. */
typedef struct {
    const void *any_call, *hooked_call;
} mt_entries;

/* The hook: what a patched site runs in place of its system call. */
__attribute__((visibility("hidden"))) long mt_hook(long number, const long args[6]);

#endif
