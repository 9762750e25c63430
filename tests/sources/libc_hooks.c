/* What the hooks hear, and that they leave the program unharmed. See libc_harness.h. */
#include <fcntl.h>
#include <link.h>
#include <setjmp.h>
#include <signal.h>
#include <spawn.h>
#include <sys/personality.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/shm.h>
#include <sys/uio.h>

#include "libc_harness.h"
#include "linux/hook_flights.h"
#include "linux/hook_patchers.h"
#include "linux/hook_store.h"

SCENARIO(routes)
{
    install();
    char *p = guarded(4), *q;
    HEARD(munmap(p + page, 1), MT_FREED, p + page, page);
    CHECK(last_event.channel == MT_LIBC && marked(p + page - 1) && marked(p + 2 * page));
    SILENT(map(p + page, page, MAP_FIXED); munmap(p + page, page));
    SILENT(map(p, page, 0); map(p, page, NOREPLACE); munmap(p, 0));
    HEARD(map(p, page, MAP_FIXED), MT_FREED, p, page);
    HEARD(syscall(SYS_munmap, p + 2 * page, page), MT_FREED, p + 2 * page, page);
    HEARD(mprotect(p + 3 * page, page, PROT_READ), MT_PROTECTED, p + 3 * page, page);
    SILENT(mprotect(p + 3 * page, page, PROT_NONE));
    HEARD(pkey_mprotect(guard(p + 3 * page, page), page, PROT_READ, 0), MT_PROTECTED, p + 3 * page,
          page);

    p = guarded(4);
    static const int harmless[] = {
        MADV_NORMAL, MADV_WILLNEED, MADV_DONTFORK, MADV_DOFORK, MADV_HUGEPAGE, MADV_DONTDUMP, 22,
        23};
    for (size_t i = 0; i < sizeof harmless / sizeof *harmless; i++)
        SILENT(madvise(p, page, harmless[i]));
    static const int harmful[] = {MADV_DONTNEED, MADV_REMOVE, 24, 102};
    for (size_t i = 0; i < sizeof harmful / sizeof *harmful; i++)
        HEARD(madvise(guard(p, page), page, harmful[i]), MT_FREED, p, page);
    HEARD(madvise(guard(p, page), page, 77), MT_MAYBE_FREED, p, page);
    HEARD(posix_madvise(p + page, page, MADV_FREE), MT_MAYBE_FREED, p + page, page);
    HEARD(remap_file_pages(p + 2 * page, page, 0, 0, 0), MT_FREED, p + 2 * page, page);

    p = guarded(4);
    struct iovec list[] = {{map(NULL, page, 0), page}, {p, 0}, {p + page, page}};
    SILENT(syscall(SYS_process_madvise, -1, list, 3, 20, 0));
    if (!madvise(p, page, 22))
        HEARD(syscall(SYS_process_madvise, -1, list, 3, MADV_DONTNEED, 0), MT_FREED, p + page,
              page);
    long (*wrapper)(int, void *, size_t, int, unsigned) = dlsym(RTLD_DEFAULT, "process_madvise");
    if (wrapper && !madvise(guard(p, 4 * page), page, 22))
        HEARD(wrapper(-1, list, 3, MADV_DONTNEED, 0), MT_FREED, p + page, page);

    p = guarded(4);
    HEARD(mremap(p, 4 * page, 3 * page, MREMAP_MAYMOVE), MT_FREED, p + 3 * page, page);
#ifdef __x86_64__
    SILENT(CHECK(mremap(p, 3 * page, 4 * page, MREMAP_MAYMOVE) == p));
#else
    SILENT(mremap(p, 3 * page, 4 * page, 0)); /* QEMU grows no mapping in place */
#endif
    q = map(NULL, page, 0);
    HEARD(mremap(q, page, page, MREMAP_MAYMOVE | MREMAP_FIXED, p), MT_FREED, p, page);
    HEARD(mremap(p + page, page, 64 * page, MREMAP_MAYMOVE), MT_FREED, p + page, page);

    sbrk(-(uintptr_t)sbrk(0) % page);
    guard(sbrk(0), page); /* lets the marks get their own memory from malloc first */
    sbrk(-(uintptr_t)sbrk(0) % page);
    p = guard(sbrk(2 * page), 2 * page);
    SILENT(sbrk(-1));
    HEARD(sbrk(1 - page), MT_FREED, p + page, page);

    int segment = shmget(IPC_PRIVATE, 3 * page, 0600);
    p = guarded(5);
    HEARD(q = shmat(segment, p, SHM_REMAP), MT_FREED, p, 3 * page);
    shmctl(segment, IPC_RMID, NULL);
    CHECK(q == p && !mprotect(p + page, page, PROT_READ)); /* which cuts it into three mappings */
    HEARD(shmdt(guard(p, 3 * page)), MT_FREED, p, 3 * page);
    CHECK(marked(p + 3 * page));

    char *volatile block = malloc(64 * MIB);
    p = guard(block + MIB, 1);
    free(block);
    CHECK(!marked(p));

    uint64_t code_count = mt_code_count();
    CHECK(!munmap(map(NULL, page, 0), page) && mt_code_count() == code_count);
    CHECK(!mprotect(map(NULL, page, 0), page, PROT_EXEC) && mt_code_count() == code_count + 1);
    void *library = dlopen("libresolv.so.2", RTLD_NOW);
    CHECK(mt_code_count() > code_count + 1);
    struct link_map *loaded;
    CHECK(library && !dlinfo(library, RTLD_DI_LINKMAP, &loaded));
    p = guard((char *)loaded->l_ld, 1);
    dlclose(library);
    CHECK(!marked(p));

    CHECK(losses == 0);
}

static char *unmap_unheard(char *at)
{
    SILENT(CHECK(!mt_raw_call(SYS_munmap, (long)at, page, 0, 0, 0, 0)));
    return at;
}

/* An unmap that passes no hook is heard when the address is next mapped, in whatever way. */
SCENARIO(missed_unmaps)
{
    install();
    int segment = new_segment(page, 0);
    char *p = unmap_unheard(guarded(1));
    HEARD(CHECK(map(p, page, 0) == p), MT_FREED, p, page);
    p = unmap_unheard(guarded(1));
    HEARD(CHECK(shmat(segment, p, 0) == p), MT_FREED, p, page);
    p = guarded(2);
    unmap_unheard(p + page);
    HEARD(CHECK(mremap(p, 1, page + 1, 0) == p), MT_FREED, p + page, page);
    CHECK(marked(p));

    guard(sbrk(0), 16 * MIB); /* lets the marks get their own memory from malloc first */
    sbrk(-(uintptr_t)sbrk(0) % page);
    p = guard(sbrk(page), page);
    SILENT(mt_raw_call(SYS_brk, (long)p, 0, 0, 0, 0, 0));
    HEARD(CHECK(!brk(p + 1)), MT_FREED, p, page);
}

/* shmdt needs no descriptor, and so no look at /proc/self/maps, to know what it unmaps. */
SCENARIO(segments)
{
    enum { ATTACHED = 200 };
    int segment = new_segment(2 * page + 1, 0);
    char *attached[ATTACHED];
    for (int i = 0; i < ATTACHED; i++) {
        if (i == ATTACHED / 2)
            install();
        attached[i] = shmat(segment, NULL, 0);
    }
    char *moved = map(NULL, 3 * page, 0), *source = shmat(segment, NULL, 0);
    CHECK(mremap(source, 3 * page, 3 * page, MREMAP_MAYMOVE | MREMAP_FIXED, moved) == moved);
    HEARD(CHECK(!shmdt(guard(moved, 3 * page))), MT_FREED, moved, 3 * page);

    CHECK(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0}));
    for (int i = 0; i < ATTACHED; i++)
        HEARD(CHECK(!shmdt(guard(attached[i], 3 * page))), MT_FREED, attached[i], 3 * page);
}

SCENARIO(channels)
{
    char *p = map(NULL, 3 * page, 0);
    CHECK(watch(MT_MARK_GUARD, p, page, true) == MT_HOOKS_DEAF && !mt_hooks_calls());
    install();
    CHECK(watch(MT_MARK_ANSWER, p, 3 * page, false) == MT_HOOKS_WATCHING);
    guard(p + page, 1);
    uint64_t calls = mt_hooks_calls();
    CHECK(calls && calls == mt_hooks_calls());
    HEARD(munmap(p, page), MT_FREED, p, page);
    CHECK(last_event.channel == MT_LIBC_ANSWERS && mt_hooks_calls() > calls);
    HEARD(munmap(p + page, 2 * page), MT_FREED, p + page, 2 * page);
    CHECK(last_event.channel == MT_LIBC && !marked(p + 2 * page));

    CHECK(mt_hooks_watch(MT_MARK_GUARD, 1ull << 63, UINT64_MAX, false) == MT_HOOKS_WATCHING);
    CHECK(mt_hooks_watch(MT_MARK_GUARD, 0, UINT64_MAX, false) == MT_HOOKS_BUSY);
    unsigned before = events;
    munmap((void *)(1ull << 50), page); /* too high for marks */
    CHECK(events == before + 1 && last_event.channel == MT_LIBC);
}

SCENARIO(bad_arguments)
{
    install();
    char *p = guarded(1);
    SILENT(munmap(p + 1, page); madvise(p + 16, page, MADV_DONTNEED); munmap(MAP_FAILED, page));
    CHECK(munmap(p, -page) == -1 && errno == EINVAL);
    CHECK(shmat(-1, p, SHM_REMAP) == (void *)-1 && shmdt((void *)page) == -1);
    if (madvise((void *)page, page, 22)) /* an emulator lets any advice pass */
        CHECK(syscall(SYS_process_madvise, -1, page, 2, MADV_DONTNEED, 0) == -1);
    CHECK(syscall(SYS_process_madvise, -1, page, 1 << 20, MADV_DONTNEED, 0) == -1);
    install();
    HEARD(munmap(guard(p, page), page), MT_FREED, p, page);
}

/* Checks the marks against an array, on random ranges across word, leaf and branch boundaries. */
SCENARIO(marks)
{
    enum { BLOCK = 4096, GRAINS = 4 * BLOCK, GRAIN = 4096 };
    static unsigned char model[GRAINS], answered[GRAINS / BLOCK];
    uint64_t base = (1ull << 36) - GRAINS / 2 * GRAIN;
    for (int step = 0; step < 20000; step++) {
        uint64_t first = random_below(GRAINS), longest = step % 8 ? 130 : GRAINS;
        uint64_t end = first + 1 + random_below(longest);
        end = end < GRAINS ? end : GRAINS;
        mt_range range = {base + first * GRAIN, base + end * GRAIN};
        unsigned expected = 0, action = random_below(5);
        uint64_t gap = 0;
        mt_range found = {0, 0};
        for (uint64_t grain = first; grain < end; grain++) {
            expected |= model[grain] | answered[grain / BLOCK];
            if (!gap && !(model[grain] & 1u << MT_MARK_GUARD))
                gap = base + grain * GRAIN;
        }
        CHECK(mt_marks_test(3, range) == expected);
        CHECK(mt_marks_find_gap(MT_MARK_GUARD, range, &found) == !!gap && found.start == gap);
        for (uint64_t grain = first; grain < end; grain++) {
            bool whole = first <= grain / BLOCK * BLOCK && (grain / BLOCK + 1) * BLOCK <= end;
            if (action >= 2) {
                model[grain] &= ~(action - 1);
                answered[grain / BLOCK] &= whole ? ~(action - 1) : ~0u;
            } else if (action == MT_MARK_ANSWER && whole) {
                answered[grain / BLOCK] = 1u << MT_MARK_ANSWER;
            } else {
                model[grain] |= 1u << action;
            }
        }
        if (action < 2)
            CHECK(mt_marks_set(action, range));
        else
            mt_marks_clear(action - 1, range);
    }
}

/* Checks that the hook preserves every register that a successful munmap leaves alone. */
SCENARIO(registers)
{
    install();
    char *p = guarded(1);
    uint64_t changed;
#ifdef __x86_64__
    __asm__ volatile("mov %%rdi, %%rbx; mov %%rsi, %%r12\n"
                     ".irp r, rdx, r8, r9, r10; lea 7(%%rdi), %%\\r; .endr\n"
                     ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15; movq %%rdx, %%xmm\\n; .endr\n"
                     "sub $256, %%rsp; mov %%rdx, -136(%%rsp)\n" /* the end of munmap's red zone */
                     "call *%%rax\n"
                     "xor %%rbx, %%rdi; xor %%r12, %%rsi; or %%rdi, %%rax; or %%rsi, %%rax\n"
                     "add $7, %%rbx; mov -136(%%rsp), %%rcx; add $256, %%rsp\n"
                     ".irp r, rcx, rdx, r8, r9, r10; xor %%rbx, %%\\r; or %%\\r, %%rax; .endr\n"
                     ".irp n, 0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15\n"
                     "movq %%xmm\\n, %%rcx; xor %%rbx, %%rcx; or %%rcx, %%rax; .endr\n"
                     : "=a"(changed), "+D"(p), "+S"((size_t){page})
                     : "a"(dlsym(RTLD_DEFAULT, "munmap"))
                     : "rbx", "rcx", "rdx", "r8", "r9", "r10", "r11", "r12", "memory");
#else
    void *function = dlsym(RTLD_DEFAULT, "munmap");
    __asm__ volatile("mov x0, %1; mov x1, %2; mov x19, %2; mov x30, %3\n"
                     ".irp n, 2,3,4,5,6,7,9,10,11,12,13,14,15,16,17,18\n"
                     "add x\\n, x19, #\\n; fmov d\\n, x\\n; .endr\n"
                     "blr x30\n"
                     "eor x1, x1, x19; orr x0, x0, x1\n"
                     ".irp n, 2,3,4,5,6,7,9,10,11,12,13,14,15,16,17,18\n"
                     "add x1, x19, #\\n; eor x\\n, x\\n, x1; orr x0, x0, x\\n\n"
                     "fmov x8, d\\n; eor x8, x8, x1; orr x0, x0, x8; .endr\n"
                     "mov %0, x0"
                     : "=r"(changed)
                     : "r"(p), "r"(page), "r"(function)
                     : "x0", "x1", "x2", "x3", "x4", "x5", "x6", "x7", "x8", "x9", "x10", "x11",
                       "x12", "x13", "x14", "x15", "x16", "x17", "x18", "x19", "x30", "memory");
#endif
    CHECK(changed == 0 && events == 1);
    errno = E2BIG;
    CHECK(!munmap(guarded(1), page) && syscall(SYS_getpid) == getpid() && errno == E2BIG);
    CHECK(munmap(guarded(1) + 1, page) == -1 && errno == EINVAL);
}

static __attribute__((noinline)) void unmap_and_trace(bool through_syscall)
{
    wanted_frame = __builtin_return_address(0);
    frame_found = false;
    through_syscall ? syscall(SYS_munmap, guarded(1), page) : munmap(guarded(1), page);
    CHECK(frame_found);
}

SCENARIO(backtraces)
{
    find_frame(0); /* loads the unwinder */
    install();
    inside_hook = find_frame;
    unmap_and_trace(false);
    unmap_and_trace(true);
}

static void *unmap_one(void *at) { return (void *)(long)munmap(at, page); }

SCENARIO(children)
{
    install();
    pid_t child;
    CHECK(!posix_spawn(&child, "/bin/true", NULL, NULL, (char *[]){"true", NULL}, environ));
    expect_success(child);
    if (!(child = syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0)))
        _exit(0);
    expect_success(child);

    static char *p;
    p = guarded(1);
    if (!(child = vfork()))
        _exit(munmap(p, page) || events != 1);
    expect_success(child);

    if (!(child = fork())) {
        install();
        p = guarded(1);
        HEARD(munmap(p, page), MT_FREED, p, page);
        _exit(0);
    }
    expect_success(child);

    pthread_t thread;
    pthread_attr_t large; /* a stack too large for libc to keep */
    pthread_attr_init(&large);
    pthread_attr_setstacksize(&large, 64 * MIB);
    CHECK(!pthread_create(&thread, &large, unmap_one, guarded(1)) && !pthread_join(thread, NULL));
    CHECK(mt_hooks_calls() && (!losses || mt_kernel_is_before(5, 12)));
}

/* The personality makes uname report Linux 2.6, and is inherited by exec. */
SCENARIO(old_kernel)
{
    if (personality(-1) != UNAME26) {
        personality(UNAME26);
        execl("/proc/self/exe", "libc_hooks", "old_kernel", "0", NULL);
    }
    install();
    pid_t child = fork();
    if (!child)
        _exit(watch(MT_MARK_GUARD, &child, 1, false) != MT_HOOKS_WATCHING);
    expect_success(child);
    CHECK(losses == 1 && guarded(1));
}

static jmp_buf escape;

static void jump_out(uint64_t unused)
{
    (void)unused;
    longjmp(escape, 1);
}

SCENARIO(flights)
{
    enum { THREADS = 260 }; /* more than there are slots */
    install();
    char *p = guarded(THREADS + 1);
    pthread_t threads[THREADS];
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, MIB / 4);
    inside_hook = hold;
    for (unsigned i = 0; i < THREADS; i++) {
        CHECK(!pthread_create(&threads[i], &small, unmap_one, p + i * page));
        while (held <= i)
            sched_yield();
        CHECK(watch(MT_MARK_GUARD, p + i * page, 1, i == 0) == MT_HOOKS_BUSY && !mt_hooks_calls());
        CHECK(i > 200 || watch(MT_MARK_GUARD, p + (i + 1) * page, 1, false) == MT_HOOKS_WATCHING);
    }
    pid_t child = fork();
    if (!child)
        _exit(!guard(p, THREADS * page) || !mt_hooks_calls());
    expect_success(child);
    let_go = true;
    for (unsigned i = 0; i < THREADS; i++)
        pthread_join(threads[i], NULL);
    CHECK(events == THREADS && mt_hooks_calls());
}

/* As a program does when it goes on to other work. */
static __attribute__((noinline)) void use_stack(void)
{
    for (volatile char used[16384], *at = used; at < used + sizeof used; at++)
        *at = 0;
}

/* Leaves more calls than there are slots. */
SCENARIO(jumps_out)
{
    enum { JUMPS = 500 };
    install();
    static char *p;
    static int jumps;
    p = guarded(JUMPS);
    inside_hook = jump_out;
    setjmp(escape);
    if (jumps < JUMPS)
        munmap(p + jumps++ * page, page);
    inside_hook = NULL;
    CHECK(jumps == JUMPS && guard(p, (JUMPS - 1) * page));
    use_stack();
    CHECK(mt_hooks_calls());
    HEARD(munmap(guard(p, JUMPS * page), page), MT_FREED, p, page);
}

static void be_cancelled(uint64_t unused)
{
    (void)unused;
    pthread_cancel(pthread_self());
    pthread_testcancel();
}

SCENARIO(cancellations)
{
    enum { THREADS = 500 };
    install();
    char *p = guarded(THREADS);
    inside_hook = be_cancelled;
    pthread_attr_t large; /* a stack too large for libc to keep */
    pthread_attr_init(&large);
    pthread_attr_setstacksize(&large, 64 * MIB);
    for (int i = 0; i < THREADS; i++) {
        pthread_t thread;
        void *result;
        CHECK(!pthread_create(&thread, i < THREADS / 2 ? NULL : &large, unmap_one, p + i * page));
        CHECK(!pthread_join(thread, &result) && result == PTHREAD_CANCELED);
    }
    CHECK(guard(p + THREADS / 2 * page, THREADS / 2 * page));
    CHECK(guard(p, (THREADS / 2 - 1) * page)); /* the last one's stack may not have been reused */
}

static void *sleep_in_syscall(void *unused)
{
    held++;
    syscall(SYS_nanosleep, &(struct timespec){1000, 0}, NULL);
    return unused;
}

SCENARIO(sleeper)
{
    install();
    pthread_create(&(pthread_t){0}, NULL, sleep_in_syscall, NULL);
    while (!held)
        usleep(1000);
    usleep(20000);
    CHECK(mt_hooks_calls());
}

/* Fills the address space near libc, so that a plain mmap lands beyond the reach of a jump. */
SCENARIO(far_stubs)
{
    char *code = dlsym(RTLD_DEFAULT, "munmap"), *p;
    CHECK(mmap(NULL, 8ul << 30, PROT_NONE, PRIVATE, -1, 0) != MAP_FAILED);
    for (int tries = 0; tries < 50000; tries++)
        if (labs((p = map(NULL, page, 0)) - code) > 4l << 30)
            break;
    munmap(p, page);
    install();
    p = guarded(1);
    HEARD(munmap(p, page), MT_FREED, p, page);
}

SCENARIO(no_new_code)
{
    if (prctl(65, 1, 0, 0, 0)) /* PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN */
        _exit(LACKING);
    char reason[MT_REASON_SIZE], *p = map(NULL, page, 0);
    CHECK(mt_hooks_install(reason) == MT_INSTALL_REFUSED && strstr(reason, "may not"));
    CHECK(!mt_hooks_sites() && watch(MT_MARK_GUARD, p, page, true) == MT_HOOKS_DEAF);
    CHECK(!munmap(p, page));
}

/* The hooks refuse to install under a sanitizer, valgrind or an old glibc. */
SCENARIO(refused)
{
    char reason[MT_REASON_SIZE];
    CHECK(mt_hooks_objection() && mt_hooks_install(reason) == MT_INSTALL_REFUSED);
    CHECK(!mt_hooks_sites());
    puts(reason);
}
