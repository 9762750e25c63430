/* Calls whose length the kernel may round up to huge pages. See libc_harness.h. */
#include <signal.h>
#include <sys/resource.h>
#include <sys/statfs.h>

#include "libc_harness.h"

#define OF_2_MIB (21 << MAP_HUGE_SHIFT)
#define HUGE (SHM_HUGETLB | SHM_NORESERVE | OF_2_MIB)

static bool default_huge_page_is_2_mib(void)
{
    struct statfs system;
    int file = memfd_create("huge", MFD_HUGETLB);
    return file >= 0 && !fstatfs(file, &system) && !close(file) && system.f_bsize == 2 * MIB;
}

/* The kernel rounds these lengths up. The calls are reported even if it has no huge page. */
SCENARIO(huge_pages)
{
    install();
    int file = memfd_create("huge", MFD_HUGETLB);
    if (!default_huge_page_is_2_mib())
        _exit(LACKING);
    char *p = map((void *)((1ul << 37) + 2 * MIB), 4 * MIB, 0);
    HEARD(mmap(guard(p, 4 * MIB), page, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0), MT_FREED, p,
          2 * MIB);
    HEARD(map(guard(p, 4 * MIB), page, MAP_FIXED | MAP_HUGETLB), MT_FREED, p, 2 * MIB);
    CHECK(map(p, 4 * MIB, MAP_FIXED | MAP_HUGETLB | MAP_NORESERVE) == p);
    if (!mt_kernel_is_before(5, 16))
        HEARD(mremap(guard(p, 4 * MIB), 2 * MIB + 1, 1, 0), MT_FREED, p + 2 * MIB, 2 * MIB);
    file = memfd_create("small", 0);
    HEARD(mmap(guard(p, 4 * MIB), page, PROT_READ, MAP_SHARED | MAP_FIXED, file, 0), MT_FREED, p,
          page);
}

/* A page of any size could begin at this address. */
static char *map_aligned(void)
{
    char *p = map((void *)(1ul << 37), 4 * MIB, 0);
    CHECK(p == (char *)(1ul << 37));
    return p;
}

/* Each call is reported with the page size that it really uses. */
SCENARIO(aligned_replacements)
{
    install();
    char *p = map_aligned();
    HEARD(CHECK(shmat(new_segment(page, 0), guard(p, 4 * MIB), SHM_REMAP) == p), MT_FREED, p, page);
    HEARD(CHECK(!shmdt(guard(p, 4 * MIB))), MT_FREED, p, page);
    if (!default_huge_page_is_2_mib())
        return;
    SILENT(CHECK(map(guard(p, 4 * MIB) + page, page, MAP_FIXED | MAP_HUGETLB) == MAP_FAILED));
    HEARD(map(p, page, MAP_FIXED | MAP_HUGETLB), MT_FREED, p, 2 * MIB);
}

SCENARIO(huge_segments)
{
    int segment = new_segment(3 * MIB, HUGE);
    char *p = map_aligned(), *earlier = shmat(segment, NULL, 0);
    CHECK(!munmap(earlier, 2 * MIB));
    install();
    HEARD(CHECK(!shmdt(guard(earlier, 4 * MIB))), MT_FREED, earlier, 4 * MIB);
    CHECK(shmat(new_segment(page, HUGE), guard(p, 4 * MIB), SHM_REMAP) == p);
    CHECK(!marked(p) && !marked(p + 2 * MIB - 1) && marked(p + 2 * MIB));
    CHECK(last_event.kind == MT_FREED && last_event.last == (uintptr_t)p + 2 * MIB - 1);
    HEARD(CHECK(!shmdt(guard(p, 4 * MIB))), MT_FREED, p, 2 * MIB);
}

/* No freed page is missed, and no page that stays is reported as certainly freed. */
SCENARIO(segments_without_resources)
{
    int small = new_segment(page, 0), huge = new_segment(page, HUGE);
    install();
    char *p = map_aligned(), *last = p + 2 * MIB - 1;
    CHECK(!munmap(p, page) && guard(p + page, 2 * MIB));
    SILENT(CHECK(shmat(small, p + 1, SHM_REMAP) == MAP_FAILED));
    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
    guard(p, page); /* as if it had been unmapped without a hook */
    HEARD(CHECK(shmat(small, p, 0) == p), MT_FREED, p, page);
    CHECK(shmat(huge, p, SHM_REMAP) == p && !marked(last));
    CHECK(last_event.kind == (mt_kernel_is_before(5, 16) ? MT_MAYBE_FREED : MT_FREED));

    CHECK(map(p, 4 * MIB, MAP_FIXED) == p && guard(p, 4 * MIB));
    CHECK(!setrlimit(RLIMIT_AS, &(struct rlimit){0, 0}));
    CHECK(shmat(small, p, SHM_REMAP) == MAP_FAILED && marked(last));
    CHECK(!munmap(p, page)); /* as a shmat would that failed halfway */
    CHECK(shmat(huge, p, SHM_REMAP) == MAP_FAILED && !marked(last));
    CHECK(last_event.kind == MT_MAYBE_FREED);
}

static volatile unsigned events_at_signal;

static void note_events(int unused)
{
    (void)unused;
    events_at_signal = events;
}

static void send_signal(uint64_t unused)
{
    (void)unused;
    inside_hook = NULL;
    raise(SIGUSR1);
}

/* A handler might jump out of the call, so it must not run between the two reports. */
SCENARIO(signal_during_shmat)
{
    int segment = new_segment(page, HUGE);
    install();
    char *p = guard(map_aligned(), 4 * MIB);
    signal(SIGUSR1, note_events);
    inside_hook = send_signal;
    sigset_t mask;
    CHECK(!sigemptyset(&mask) && !sigaddset(&mask, SIGUSR2) &&
          !sigprocmask(SIG_SETMASK, &mask, NULL));
    CHECK(shmat(segment, p, SHM_REMAP) == p && events == 2 && events_at_signal == 2);
    CHECK(shmat(segment, p + 1, SHM_REMAP) == MAP_FAILED && !sigprocmask(SIG_SETMASK, NULL, &mask));
    CHECK(sigismember(&mask, SIGUSR2) && !sigismember(&mask, SIGUSR1));
}
