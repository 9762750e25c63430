#include "prefault.h"

#include <errno.h>
#include <limits.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "kernel_numbers.h"
#include "mappings.h"

#define ADVICE_POPULATE_READ 22
#define ADVICE_POPULATE_WRITE 23
#define ADVICE_COLLAPSE 25

#define MOST_THREADS 16
#define SAMPLES 64
/* How much a thread faults in at a time. The kernel holds the address space's lock meanwhile, so
 * this limits how long another thread's mmap waits. */
#define STEP (8u << 20)

static uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }

/* ---- Free memory ---- */

typedef struct {
    const char *marker; /* comes before the group's path in /proc/self/cgroup */
    const char *mount, *limit, *usage, *file_cache[2];
} cgroup_version;

static const cgroup_version CGROUPS[] = {
    {"0::", "/sys/fs/cgroup", "memory.max", "memory.current", {"active_file ", "inactive_file "}},
    {":memory:",
     "/sys/fs/cgroup/memory",
     "memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file ", "total_inactive_file "}},
};

/* The least free memory in a cgroup and its ancestors. The file cache counts as free. */
static uint64_t room_in_cgroup(const cgroup_version *version, const char *group)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s%.*s", version->mount, (int)strcspn(group, "\n"), group);
    uint64_t room = UINT64_MAX;
    for (; strlen(folder) >= strlen(version->mount); *strrchr(folder, '/') = '\0') {
        uint64_t limit = mt_kernel_number(folder, version->limit, "", UINT64_MAX);
        if (limit > INT64_MAX / 2) /* version 1 writes "no limit" as a number */
            continue;
        for (int i = 0; i < 2; i++)
            limit += mt_kernel_number(folder, "memory.stat", version->file_cache[i], 0);
        room = lower(room, limit - lower(limit, mt_kernel_number(folder, version->usage, "", 0)));
    }
    return room;
}

uint64_t mt_available_memory(void)
{
    uint64_t kib = mt_kernel_number("/proc", "meminfo", "MemAvailable:", UINT64_MAX);
    if (kib == UINT64_MAX)
        return UINT64_MAX;
    uint64_t room = kib << 10;
    FILE *groups = fopen("/proc/self/cgroup", "re");
    if (groups) {
        for (char line[PATH_MAX / 2]; fgets(line, sizeof line, groups);)
            for (size_t i = 0; i < sizeof CGROUPS / sizeof *CGROUPS; i++) {
                const char *found = strstr(line, CGROUPS[i].marker);
                if (found)
                    room = lower(room, room_in_cgroup(&CGROUPS[i], strchr(found, '/') ?: ""));
            }
        fclose(groups);
    }
    return room + (mt_kernel_number("/proc", "meminfo", "SwapFree:", 0) << 10);
}

/* ---- Faulting ---- */

int mt_populate(uint64_t first, uint64_t last, bool writes)
{
    first &= -(uint64_t)getpagesize();
    int advice = writes ? ADVICE_POPULATE_WRITE : ADVICE_POPULATE_READ;
    return madvise((void *)first, last - first + 1, advice) ? errno : 0;
}

/* Estimates how many bytes of the range are not resident, by sampling evenly spaced pages. */
static uint64_t missing_bytes(uint64_t first, uint64_t last)
{
    uint64_t stride = (last - first) / SAMPLES, missing = 0;
    for (int i = 0; i < SAMPLES; i++) {
        uint64_t page = (first + i * stride + stride / 2) & -(uint64_t)getpagesize();
        unsigned char resident;
        if (!mincore((void *)page, 1, &resident) && !(resident & 1))
            missing += stride;
    }
    return missing;
}

/* Removes from the set every CPU outside one NUMA node, unless that would leave the set empty. */
static void keep_to_node(cpu_set_t *cpus, int node)
{
    if (node == MT_CALLERS_NODE && syscall(SYS_getcpu, NULL, &node, NULL))
        return;
    char path[64];
    snprintf(path, sizeof path, "/sys/devices/system/node/node%d/cpulist", node);
    FILE *list = fopen(path, "re"); /* such as 0-15,32-47 */
    if (!list)
        return;
    cpu_set_t near;
    CPU_ZERO(&near);
    for (int from, to, count; (count = fscanf(list, "%d-%d", &from, &to)) > 0; fgetc(list))
        for (int cpu = from; cpu <= (count == 2 ? to : from) && cpu < CPU_SETSIZE; cpu++)
            CPU_SET(cpu, &near);
    fclose(list);
    CPU_AND(&near, &near, cpus);
    if (CPU_COUNT(&near))
        *cpus = near;
}

typedef struct {
    uint64_t first, last;
    mt_fault_mode mode;
    _Atomic uint64_t next; /* a multiple of STEP, so that no two threads share a huge page */
    _Atomic int error;
    pthread_rwlock_t gate; /* locked for writing until every thread has been created */
} job;

/* Faults in each huge page by touching its last byte. Linux zeroes a new huge page in an order that
 * ends at the faulting address, so this makes it zero from low to high, which is fastest. The touch
 * also serves MADV_COLLAPSE, which needs one small page to be present. */
static void make_huge_pages(uint64_t first, uint64_t last, bool collapse)
{
    uint64_t page = getpagesize(), huge = page * (page / 8);
    for (uint64_t at = (first + huge - 1) & -huge; at + huge - 1 <= last; at += huge)
        if (mt_populate(at + huge - 1, at + huge - 1, true) ||
            (collapse && madvise((void *)at, huge, ADVICE_COLLAPSE)))
            return;
}

static void *fault_steps(void *argument)
{
    job *work = argument;
    pthread_rwlock_rdlock(&work->gate);
    pthread_rwlock_unlock(&work->gate);
    for (uint64_t at; !work->error && (at = atomic_fetch_add(&work->next, STEP)) <= work->last;) {
        uint64_t first = at > work->first ? at : work->first,
                 last = lower(at + STEP - 1, work->last);
        if (work->mode != MT_READING)
            make_huge_pages(first, last, work->mode == MT_COLLAPSING);
        int error = mt_populate(first, last, work->mode != MT_READING);
        if (error)
            work->error = error;
    }
    return NULL;
}

/* Starts as many threads as it can, up to `most`, and says how many. */
static int start_threads(pthread_t *threads, uint64_t most, int node, job *work)
{
    cpu_set_t cpus;
    pthread_attr_t attributes;
    if (sched_getaffinity(0, sizeof cpus, &cpus) || pthread_attr_init(&attributes))
        return 0;
    keep_to_node(&cpus, node);
    pthread_attr_setaffinity_np(&attributes, sizeof cpus, &cpus);
    most = lower(most, CPU_COUNT(&cpus));

    sigset_t all, before; /* the program's signals must go to its own threads */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    /* Mapping a new thread's stack needs the lock that faulting threads hold. If the first thread
     * began faulting at once, it would do most of the work before the others existed. */
    pthread_rwlock_wrlock(&work->gate);
    unsigned count = 0;
    while (count < most && !pthread_create(&threads[count], &attributes, fault_steps, work))
        count++;
    pthread_rwlock_unlock(&work->gate);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return count;
}

int mt_fault_in(uint64_t first, uint64_t last, mt_fault_mode mode, int node)
{
    job work = {.first = first,
                .last = last,
                .mode = mode,
                .next = first - first % STEP,
                .gate = PTHREAD_RWLOCK_INITIALIZER};
    pthread_t threads[MOST_THREADS];
    int count = start_threads(threads, lower(MOST_THREADS, (last - first) / STEP + 1), node, &work);
    if (!count)
        fault_steps(&work);
    while (count)
        pthread_join(threads[--count], NULL);
    return work.error;
}

static int fault_if_missing(uint64_t first, uint64_t last, bool writes, int node)
{
    uint64_t missing = last - first < MT_LARGE_RANGE - 1 ? 0 : missing_bytes(first, last);
    if (missing < MT_LARGE_RANGE / 2)
        return 0;
    if (missing > mt_available_memory())
        return ENOMEM;
    return mt_fault_in(first, last, writes ? MT_WRITING : MT_READING, node);
}

int mt_prefault(uint64_t first, uint64_t last, int node)
{
    /* Only large mappings are faulted in here. If the range has more than a few small ones, stop
     * looking, and let the driver fault in the rest when it pins the pages. */
    for (int small = 0; small < 4 && first < last && last - first >= MT_LARGE_RANGE - 1;) {
        mt_mapping mapping;
        int error = mt_mapping_at(first, &mapping)
                        ?: fault_if_missing(first, lower(last, mapping.last),
                                            mapping.anonymous && mapping.writable, node);
        if (error)
            return error;
        small += mapping.last - first < MT_LARGE_RANGE;
        first = mapping.last + 1;
    }
    return 0;
}
