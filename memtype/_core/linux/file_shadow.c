#include "file_shadow.h"

#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#include "prefault.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#define CLOSE_IN_A_PRIVATE_TABLE 2 /* CLOSE_RANGE_UNSHARE */

static uint64_t bytes(uint64_t pages) { return pages * getpagesize(); }

/* ---- The mapping ---- */

/* Whether any process has a lock on a file with this inode number. True if /proc/locks cannot be
 * read. */
static bool is_locked(uint64_t inode)
{
    char line[256], wanted[32];
    snprintf(wanted, sizeof wanted, ":%lu ", inode);
    FILE *locks = fopen("/proc/locks", "re");
    bool locked = !locks;
    while (!locked && fgets(line, sizeof line, locks))
        locked = strstr(line, wanted);
    if (locks)
        fclose(locks);
    return locked;
}

/* Closing any ordinary descriptor of a file releases the POSIX locks that were taken on that file
 * through the same descriptor table. So a thread with a table of its own opens and closes the file.
 * Without close_range (Linux 5.9), the file is opened only if nobody has locked the file. */
static void *map_file(void *path)
{
    bool private_table = !syscall(SYS_close_range, 0, ~0u, CLOSE_IN_A_PRIVATE_TABLE);
    struct stat status;
    if (!private_table && (stat(path, &status) || is_locked(status.st_ino)))
        return MAP_FAILED;
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0)
        return MAP_FAILED;
    void *start = mmap(NULL, bytes(1), PROT_NONE, MAP_SHARED, fd, 0);
    close(fd);
    return start;
}

bool mt_shadow_open(mt_shadow *shadow, int fd)
{
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    /* Start the thread with all signals blocked. It will have its own, empty descriptor table, so a
     * signal handler that ran on it could not use the program's descriptors. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    bool started = !pthread_create(&thread, NULL, map_file, path);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    void *start = MAP_FAILED;
    if (started)
        pthread_join(thread, &start);
    if (start == MAP_FAILED)
        return false;
    *shadow = (mt_shadow){start, 1};
    munlock(start, bytes(1)); /* after mlockall, every new mapping is locked */
    madvise(start, bytes(1), MADV_DONTFORK);
    madvise(start, bytes(1), MADV_DONTDUMP);
    /* A huge page has one page-table entry, so losing a part of it would look like losing it
     * all. */
    madvise(start, bytes(1), MADV_NOHUGEPAGE);
    return true;
}

void mt_shadow_close(mt_shadow *shadow)
{
    if (shadow->start)
        munmap(shadow->start, bytes(shadow->pages));
    shadow->start = NULL;
}

bool mt_shadow_grow(mt_shadow *shadow, uint64_t pages)
{
    if (pages <= shadow->pages)
        return true;
    pages += pages / 4; /* leave room, since growing moves every page-table entry */
    void *start = mremap(shadow->start, bytes(shadow->pages), bytes(pages), MREMAP_MAYMOVE);
    if (start != MAP_FAILED)
        *shadow = (mt_shadow){start, pages};
    return start != MAP_FAILED;
}

/* For kernels before 5.14. Unlike a load, this cannot raise SIGBUS. */
static bool touch_pages(char *start, uint64_t count)
{
    char sink[MT_SHADOW_WINDOW];
    struct iovec from[MT_SHADOW_WINDOW], to = {sink, count};
    for (uint64_t i = 0; i < count; i++)
        from[i] = (struct iovec){start + bytes(i), 1};
    return process_vm_readv(getpid(), &to, 1, from, count, 0) == (ssize_t)count;
}

/* On a fault the kernel also maps neighbouring pages, which would hide the loss of a neighbour. The
 * kernel maps only neighbours that have the same protection, so this function makes only the wanted
 * pages readable. */
bool mt_shadow_fill(const mt_shadow *shadow, uint64_t first, uint64_t count)
{
    char *start = shadow->start + bytes(first);
    if (mprotect(start, bytes(count), PROT_READ))
        return false;
    int error = mt_populate((uintptr_t)start, (uintptr_t)start + bytes(count) - 1, false);
    bool filled = !error || (error == EINVAL && touch_pages(start, count));
    return !mprotect(start, bytes(count), PROT_NONE) && filled;
}

/* ---- The page tables ---- */

#define PRESENT_OR_MIGRATING (3ull << 62)

/* /proc/self/pagemap stays open, so that a process that later runs out of descriptors can still
 * check its files. */
static struct {
    pthread_mutex_t lock;
    int fd;
    uint64_t device, inode;
} pagemap = {PTHREAD_MUTEX_INITIALIZER, -1, 0, 0};

/* The program may have closed the descriptor and opened something else under its number. */
static bool pagemap_is_open(void)
{
    struct stat status;
    return !fstat(pagemap.fd, &status) && status.st_ino == pagemap.inode &&
           status.st_dev == pagemap.device;
}

static int pagemap_descriptor(void)
{
    pthread_mutex_lock(&pagemap.lock);
    if (!pagemap_is_open()) {
        struct stat status;
        pagemap.fd = open("/proc/self/pagemap", O_RDONLY | O_CLOEXEC);
        if (!fstat(pagemap.fd, &status))
            pagemap.device = status.st_dev, pagemap.inode = status.st_ino;
    }
    int fd = pagemap.fd;
    pthread_mutex_unlock(&pagemap.lock);
    return fd;
}

bool mt_shadow_read(const mt_shadow *shadow, uint64_t first, uint64_t count, bool *present)
{
    uint64_t entries[MT_SHADOW_WINDOW], page = (uintptr_t)shadow->start / bytes(1) + first;
    ssize_t size = count * sizeof *entries;
    if (!shadow->start ||
        pread(pagemap_descriptor(), entries, size, page * sizeof *entries) != size)
        return false;
    for (uint64_t i = 0; i < count; i++)
        present[i] = entries[i] & PRESENT_OR_MIGRATING;
    return true;
}

void mt_shadow_resident(const mt_shadow *shadow, uint64_t first, uint64_t count, bool *resident)
{
    unsigned char states[MT_SHADOW_WINDOW];
    bool failed = mincore(shadow->start + bytes(first), bytes(count), states);
    for (uint64_t i = 0; i < count; i++)
        resident[i] = failed || states[i] & 1;
}

/* The descriptor that a forked child inherits still reads the parent's page tables. */
static void in_child(void)
{
    pthread_mutex_init(&pagemap.lock, NULL);
    if (pagemap_is_open())
        close(pagemap.fd);
    pagemap.fd = -1;
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
