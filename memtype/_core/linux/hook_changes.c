#include "hook_changes.h"

#include <limits.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/statfs.h>
#include <unistd.h>

#include "cache/events.h"
#include "hook_maps.h"
#include "hook_marks.h"
#include "hook_segments.h"
#include "kernel_numbers.h"

/* Older headers lack these. */
#define ADVICE_POPULATE_READ 22
#define ADVICE_POPULATE_WRITE 23
#define ADVICE_DONTNEED_LOCKED 24
#define ADVICE_COLLAPSE 25
#define ADVICE_GUARD_INSTALL 102
#define MAP_WITHOUT_REPLACING 0x100000 /* MAP_FIXED_NOREPLACE */
#define REMAP_DONTUNMAP 4

static uint64_t page_size;
static uint64_t default_huge_page; /* the size that MAP_HUGETLB alone means, or 0 if unknown */

__attribute__((constructor)) static void read_page_sizes(void)
{
    page_size = getpagesize();
    default_huge_page = mt_kernel_number("/proc", "meminfo", "Hugepagesize:", 0) << 10;
}

/* The whole pages under `length` bytes at `address`. */
MT_IN_HOOK static mt_range pages(uint64_t address, uint64_t length)
{
    address %= MT_USER_TOP;
    if (!length)
        return (mt_range){0, 0};
    uint64_t end = length < MT_USER_TOP - address ? address + length : MT_USER_TOP;
    return (mt_range){address & -page_size, mt_round_up(end, page_size)};
}

MT_IN_HOOK static void add(mt_effect *effect, uint64_t address, uint64_t length)
{
    if (!length)
        return;
    mt_range range = pages(address, length);
    if (!effect->count || range.start < effect->hull.start)
        effect->hull.start = range.start;
    if (range.end > effect->hull.end)
        effect->hull.end = range.end;
    effect->ranges[effect->count++] = range;
}

/* Whether this madvise advice leaves a pinned page in place. Unknown advice counts as a free. */
MT_IN_HOOK static bool is_harmless(int advice)
{
    /* The second range covers DONTFORK, DOFORK, (UN)MERGEABLE, (NO)HUGEPAGE, DONTDUMP, DODUMP,
     * WIPEONFORK, KEEPONFORK, COLD, PAGEOUT and the two POPULATEs. */
    return (advice >= MADV_NORMAL && advice <= MADV_WILLNEED) ||
           (advice >= MADV_DONTFORK && advice <= ADVICE_POPULATE_WRITE) ||
           advice == ADVICE_COLLAPSE;
}

/* MADV_FREE only lets the kernel take the pages, and unknown advice may do nothing. So neither is
 * certain to free the pages. */
MT_IN_HOOK static unsigned kind_of_advice(int advice)
{
    bool certain = advice == MADV_DONTNEED || advice == MADV_REMOVE ||
                   advice == ADVICE_DONTNEED_LOCKED || advice == ADVICE_GUARD_INSTALL;
    return certain ? MT_FREED : MT_MAYBE_FREED;
}

MT_IN_HOOK MT_APART bool mt_advice_may_free(int advice, mt_range range, unsigned *kind)
{
    /* In a shared mapping, these two kinds of advice only empty the page tables. The file keeps the
     * pages. */
    if ((advice == MADV_DONTNEED || advice == ADVICE_DONTNEED_LOCKED) &&
        mt_marks_test(1u << MT_MARK_SHARED, range)) {
        if (mt_maps_all_shared(range))
            return false;
        mt_marks_clear(1u << MT_MARK_SHARED, range);
    }
    /* On pages locked by mlock, advice that would free them fails, unless it is
     * MADV_DONTNEED_LOCKED. So the free is not certain if any page is locked. This msync detects
     * locked pages, and changes nothing. */
    if (advice != ADVICE_DONTNEED_LOCKED &&
        mt_raw_call(SYS_msync, range.start, range.end - range.start, MS_INVALIDATE, 0, 0, 0) ==
            -EBUSY)
        *kind = MT_MAYBE_FREED;
    return true;
}

/* The page size of the mapping that an mmap will make, or 0 if it is unknown. */
MT_IN_HOOK static uint64_t page_of_mmap(uint64_t address, long flags, long file)
{
    struct statfs system;
    unsigned bits = flags >> MAP_HUGE_SHIFT & MAP_HUGE_MASK;
    if (flags & MAP_ANONYMOUS)
        return !(flags & MAP_HUGETLB) ? page_size : bits ? 1ull << bits : default_huge_page;
    bool huge = !(address % MT_SMALLEST_HUGE_PAGE) &&
                !mt_raw_call(SYS_fstatfs, file, (long)&system, 0, 0, 0, 0) &&
                (uint32_t)system.f_type == HUGETLBFS_MAGIC;
    return huge ? (uint64_t)system.f_bsize : page_size;
}

MT_IN_HOOK MT_APART static void add_fixed_mmap(mt_effect *effect, const long args[6])
{
    uint64_t address = args[0], length = args[1], unit = page_of_mmap(address, args[3], args[4]);
    if (!unit) {
        add(effect, address, mt_longest_mapping(address, length));
        effect->kind = MT_MAYBE_FREED;
    } else if (!(address % unit)) { /* otherwise the call fails */
        add(effect, address, mt_round_up(length, unit));
    }
}

/* Before Linux 5.16, mt_huge_page_at finds no huge page. That does no harm here, because those
 * kernels do not round mremap's lengths up to huge pages. */
MT_IN_HOOK MT_APART static void add_mremap(mt_effect *effect, const long args[6])
{
    uint64_t address = args[0], flags = args[3], unit = mt_huge_page_at(address) ?: page_size;
    uint64_t old_length = mt_round_up(args[1], unit), new_length = mt_round_up(args[2], unit);
    bool may_move = flags & (MREMAP_FIXED | REMAP_DONTUNMAP) ||
                    (flags & MREMAP_MAYMOVE && new_length > old_length);
    if (may_move)
        add(effect, address, old_length);
    else if (new_length < old_length)
        add(effect, address + new_length, old_length - new_length);
    if (flags & MREMAP_FIXED)
        add(effect, args[4], new_length);
}

MT_IN_HOOK MT_APART static void add_brk(mt_effect *effect, uint64_t wanted)
{
    if (!wanted)
        return;
    /* Ask for the break each time, since code that bypasses the hooks may have moved it. */
    uint64_t old_end = mt_round_up(mt_raw_call(SYS_brk, 0, 0, 0, 0, 0, 0), page_size);
    uint64_t new_end = mt_round_up(wanted, page_size);
    if (new_end < old_end)
        add(effect, new_end, old_end - new_end);
    effect->old_break = old_end;
}

MT_IN_HOOK MT_APART static void add_process_madvise(mt_effect *effect, uint64_t vector,
                                                    uint64_t count)
{
    if (!count || count > IOV_MAX)
        return;
    /* Have the kernel check that the list is readable, so that a bad pointer cannot crash the hook.
     * If the check fails, assume that any page may be freed. */
    mt_range list = pages(vector, count * sizeof(struct iovec));
    add(effect, 0, MT_USER_TOP);
    if (!mt_raw_call(SYS_madvise, list.start, list.end - list.start, ADVICE_POPULATE_READ, 0, 0,
                     0)) {
        effect->vector = (const struct iovec *)vector;
        effect->count = count;
    } else {
        effect->kind = MT_MAYBE_FREED;
    }
}

/* Adds the segment's stated size, if that can be read. For a segment of huge pages the kernel
 * rounds the size up, but the page size cannot be learnt before the call. replaced_by_shmat finds
 * the extra pages afterwards. */
MT_IN_HOOK MT_APART static void add_shmat(mt_effect *effect, long id, uint64_t address, long flags)
{
    struct shmid_ds segment;
    if (!(flags & SHM_REMAP))
        return;
    address &= -page_size; /* as SHM_RND does; without that flag, an unaligned address fails */
    long result = mt_raw_call(SYS_shmctl, id, IPC_STAT, (long)&segment, 0, 0, 0);
    if (!result) {
        add(effect, address, segment.shm_segsz);
        effect->may_grow = true;
    } else if (result != -EINVAL && result != -EIDRM) { /* with no such segment, shmat fails too */
        add(effect, address, MT_USER_TOP);
        effect->kind = MT_MAYBE_FREED;
    }
}

MT_IN_HOOK MT_APART static void add_shmdt(mt_effect *effect, uint64_t address)
{
    uint64_t length = mt_segment_forget(address) ?: mt_segment_look_up(address);
    add(effect, address, length);
    if (length == MT_USER_TOP)
        effect->kind = MT_MAYBE_FREED;
}

MT_IN_HOOK void mt_effect_of(long number, const long args[6], mt_effect *out)
{
    out->kind = MT_FREED;
    out->advice = 0;
    out->hull.start = out->hull.end = out->count = out->old_break = 0;
    out->vector = NULL;
    out->may_grow = false;
    bool any_address = number == SYS_brk || number == SYS_shmat || number == SYS_process_madvise ||
                       number == SYS_remap_file_pages;
    if (!any_address && args[0] & (page_size - 1))
        return; /* the address is unaligned, so the call fails or takes it only as a hint */
    switch (number) {
    case SYS_munmap:
    case SYS_remap_file_pages:
        add(out, args[0], args[1]);
        break;
    case SYS_mmap:
        if (args[3] & MAP_FIXED)
            add_fixed_mmap(out, args);
        /* With MAP_FIXED_NOREPLACE the old pages should stay. But kernels before 4.17 ignore that
         * flag, and replace the pages if MAP_FIXED is set too. */
        if (args[3] & MAP_WITHOUT_REPLACING)
            out->kind = MT_MAYBE_FREED;
        break;
    case SYS_mremap:
        add_mremap(out, args);
        break;
    case SYS_madvise:
        out->kind = kind_of_advice(out->advice = args[2]);
        if (!is_harmless(args[2]))
            add(out, args[0], args[1]);
        break;
    /* The target process need not be checked: advice that frees pages works only on the caller. */
    case SYS_process_madvise:
        out->kind = kind_of_advice(out->advice = args[3]);
        if (!is_harmless(args[3]))
            add_process_madvise(out, args[1], (unsigned)args[2]);
        break;
    case SYS_mprotect:
    case SYS_pkey_mprotect:
        out->kind = MT_PROTECTED;
        add(out, args[0], args[1]);
        break;
    case SYS_brk:
        add_brk(out, args[0]);
        break;
    case SYS_shmat:
        add_shmat(out, args[0], args[1], args[2]);
        break;
    case SYS_shmdt:
        add_shmdt(out, args[0]);
        break;
    }
}

MT_IN_HOOK mt_range mt_effect_range(const mt_effect *effect, unsigned index)
{
    if (!effect->vector)
        return effect->ranges[index];
    return pages((uint64_t)effect->vector[index].iov_base, effect->vector[index].iov_len);
}

MT_IN_HOOK static mt_range between(uint64_t start, uint64_t end)
{
    return start < end ? pages(start, end - start) : (mt_range){0, 0};
}

MT_IN_HOOK MT_APART static mt_range mapped_by_mremap(const long args[6], uint64_t result)
{
    if (result == (uint64_t)args[0])
        return between(result + mt_round_up(args[1], page_size), result + args[2]);
    /* The mapping has moved, and may be a System V segment. A length noted for an earlier segment
     * at the new address could be too short for it, so forget that length. */
    mt_segment_forget(result);
    return pages(result, args[3] & MREMAP_FIXED ? 0 : args[2]);
}

/* Whether a shmat that failed may have unmapped the old pages first, as it can if it runs out of
 * huge pages. msync fails if nothing is mapped at the address. */
MT_IN_HOOK static bool may_have_left_a_hole(uint64_t address, long result)
{
    return result == -ENOMEM && mt_raw_call(SYS_msync, address, page_size, MS_ASYNC, 0, 0, 0);
}

MT_IN_HOOK MT_APART static mt_range replaced_by_shmat(long id, const mt_effect *effect, long result,
                                                      unsigned *kind)
{
    mt_range old = effect->hull;
    bool failed = mt_call_failed(result);
    uint64_t length = failed ? 0 : mt_segment_note(id, result);
    if (length)
        return pages(result, length);
    if (effect->may_grow && (!failed || may_have_left_a_hole(old.start, result))) {
        *kind = MT_MAYBE_FREED;
        return pages(old.start, mt_longest_mapping(old.start, old.end - old.start));
    }
    return failed ? (mt_range){0, 0} : pages(result, mt_segment_size(id));
}

MT_IN_HOOK mt_range mt_found_gone(long number, const long args[6], const mt_effect *effect,
                                  long result, unsigned *kind)
{
    if (number == SYS_shmat)
        return replaced_by_shmat(args[0], effect, result, kind);
    if (mt_call_failed(result))
        return (mt_range){0, 0};
    switch (number) {
    case SYS_mmap:
        return pages(result, args[3] & MAP_FIXED ? 0 : args[1]);
    case SYS_mremap:
        return mapped_by_mremap(args, result);
    case SYS_brk: /* a failed brk returns the old break */
        return between(effect->old_break, args[0] && result == args[0] ? result : 0);
    }
    return (mt_range){0, 0};
}
