#include "hook_threads.h"

#include "hook_code.h"

#if MT_HOOKS_BUILT
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "ranges/clock.h"

#define PATIENCE (2000 * MT_MILLISECOND)
#define BATCH 128 /* threads that are waited for together */
#define SMALLEST_ENTRY 24

/* A thread's CPU time, or UINT64_MAX if the thread has ended. */
static uint64_t cpu_time(int thread)
{
    /* The id of the thread's CPU clock, computed from the kernel's thread id as
     * pthread_getcpuclockid does. */
    clockid_t clock = (clockid_t)(~(unsigned)thread << 3 | 6);
    struct timespec time;
    if (clock_gettime(clock, &time))
        return UINT64_MAX;
    return (uint64_t)time.tv_sec * 1000 * MT_MILLISECOND + (uint64_t)time.tv_nsec;
}

/* State D (uninterruptible wait) does not count as asleep, because the thread may be in the middle
 * of the work that we are waiting for. For example, it may be waiting for a page, or for the lock
 * on the process's mappings. */
static bool is_asleep_or_gone(int threads, int thread)
{
    char path[32], text[64] = "";
    snprintf(path, sizeof path, "%d/stat", thread);
    int file = openat(threads, path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return errno == ENOENT;
    ssize_t length = read(file, text, sizeof text - 1);
    close(file);
    const char *name_end = strrchr(text, ')'); /* "id (name) state ..." */
    return length <= 0 || (name_end && name_end[1] && strchr("SIZX", name_end[2]));
}

typedef struct {
    int id, runs_wanted;
    uint64_t cpu_time; /* at the last look */
} awaited;

static bool is_done(int threads, awaited *thread)
{
    uint64_t now = cpu_time(thread->id);
    thread->runs_wanted -= now != thread->cpu_time;
    thread->cpu_time = now;
    return !thread->runs_wanted || now == UINT64_MAX || is_asleep_or_gone(threads, thread->id);
}

static void await_batch(int threads, awaited *batch, int count, uint64_t deadline)
{
    for (;;) {
        for (int index = count; index-- > 0;)
            if (is_done(threads, &batch[index]))
                batch[index] = batch[--count];
        if (!count || mt_now() > deadline)
            return;
        nanosleep(&(struct timespec){0, MT_MILLISECOND}, NULL);
    }
}

void mt_await_other_threads(int milliseconds)
{
    /* Avoid opendir, which allocates. */
    int threads = open("/proc/self/task", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (threads < 0)
        return;
    int self = syscall(SYS_gettid);
    uint64_t deadline = mt_now() + PATIENCE;
    _Alignas(struct dirent64) char entries[BATCH * SMALLEST_ENTRY];
    for (long size; (size = syscall(SYS_getdents64, threads, entries, sizeof entries)) > 0;) {
        awaited batch[BATCH];
        int count = 0;
        for (char *at = entries; at < entries + size; at += ((struct dirent64 *)at)->d_reclen) {
            int id = atoi(((struct dirent64 *)at)->d_name);
            if (id && id != self)
                /* Add one, since the first look at a thread always finds a new CPU time. */
                batch[count++] = (awaited){id, milliseconds + 1, 0};
        }
        await_batch(threads, batch, count, deadline);
    }
    close(threads);
}
#endif
