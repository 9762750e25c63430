#include "userfaultfd_descriptors.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

#define DESCRIPTORS MT_USERFAULTFD_DESCRIPTORS
#define OWN_PAGES (DESCRIPTORS + 2)

static uint64_t page_size;

__attribute__((constructor)) static void read_page_size(void) { page_size = getpagesize(); }

/* Use write-protect mode, and protect nothing. That gives the events but never a fault.
 * Missing-page mode would make read(2) into an untouched page fail. */
static int register_range(int fd, uint64_t first, uint64_t last)
{
    struct uffdio_register request = {.range = {first, last - first + 1},
                                      .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(fd, UFFDIO_REGISTER, &request) ? errno : 0;
}

int mt_descriptors_register(mt_descriptors *set, unsigned *descriptor, uint64_t first,
                            uint64_t last)
{
    int error = EBUSY;
    for (unsigned step = 0, from = *descriptor; error == EBUSY && step < DESCRIPTORS; step++) {
        *descriptor = (from + step) % DESCRIPTORS;
        if (!step || set->each[*descriptor].used) {
            set->each[*descriptor].used = true;
            error = register_range(set->each[*descriptor].fd, first, last);
        }
    }
    return error;
}

/* Older kernels let one userfaultfd unregister a range that belongs to another, such as the
 * program's own. So this registers the range first, which fails if another userfaultfd owns the
 * range. */
void mt_descriptors_unregister(mt_descriptors *set, unsigned descriptor, const mt_mapping *mapping)
{
    struct uffdio_range range = {mapping->first, mapping->last - mapping->first + 1};
    if (!mt_descriptors_register(set, &descriptor, mapping->first, mapping->last))
        ioctl(set->each[descriptor].fd, UFFDIO_UNREGISTER, &range);
}

static int unprotect(int fd, uint64_t page, uint64_t patience_ns)
{
    struct uffdio_writeprotect request = {.range = {page, page_size},
                                          .mode = UFFDIO_WRITEPROTECT_MODE_DONTWAKE};
    for (uint64_t start = 0, waited = 0; ioctl(fd, UFFDIO_WRITEPROTECT, &request);) {
        if (errno != EAGAIN || waited > patience_ns)
            return errno;
        start = start ? start : mt_now();
        if (waited > MT_MILLISECOND)
            usleep(20);
        else
            sched_yield();
        waited = mt_now() - start;
    }
    return 0;
}

int mt_descriptors_unprotect(const mt_descriptors *set, unsigned descriptor, uint64_t address,
                             uint64_t patience_ns)
{
    return unprotect(set->each[descriptor].fd, address & -page_size, patience_ns);
}

static bool is_ours(const mt_descriptors *set, int descriptor)
{
    static const uint64_t no_request[3];
    struct stat now;
    int fd = set->each[descriptor].fd;
    /* A file on another file system could have the same inode number, so also try an ioctl that
     * only a userfaultfd recognises. */
    return !fstat(fd, &now) && now.st_ino == set->each[descriptor].inode &&
           ioctl(fd, UFFDIO_WAKE, no_request) && errno == EINVAL;
}

bool mt_descriptors_are_ours(const mt_descriptors *set)
{
    for (int i = 0; i < DESCRIPTORS; i++)
        if (!is_ours(set, i))
            return false;
    return true;
}

void mt_descriptors_unmap(const mt_descriptors *set)
{
    munmap(set->own_pages, OWN_PAGES * page_size);
}

void mt_descriptors_close(const mt_descriptors *set)
{
    for (int i = 0; i < DESCRIPTORS; i++)
        if (is_ours(set, i))
            close(set->each[i].fd);
}

static int open_descriptor(mt_descriptors *set, int descriptor)
{
    uint64_t own_page = (uintptr_t)set->own_pages + (descriptor + 1) * page_size;
    int fd = (int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY);
    if (fd < 0)
        return errno;
    /* Never UFFD_FEATURE_WP_ASYNC: unregistering a private file page then crashes Linux 6.12. */
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP};
    int error = ioctl(fd, UFFDIO_API, &api) ? errno : 0;
    error = error ? error : register_range(fd, own_page, own_page + page_size - 1);
    error = error ? error : unprotect(fd, own_page, 0);
    struct stat identity;
    if (error || (fstat(fd, &identity) && (error = errno))) {
        close(fd);
        return error;
    }
    set->each[descriptor].fd = fd;
    set->each[descriptor].inode = identity.st_ino;
    set->each[descriptor].own_page = own_page;
    return 0;
}

/* Unregisters our pages before unmapping them. Unmapping a watched page waits for its event to be
 * read. With no reader, that would block for as long as a forked child has the descriptor open. */
void mt_descriptors_abandon(mt_descriptors *set)
{
    for (int i = 0; i < DESCRIPTORS && set->each[i].fd >= 0; i++) {
        struct uffdio_range page = {set->each[i].own_page, page_size};
        ioctl(set->each[i].fd, UFFDIO_UNREGISTER, &page);
    }
    mt_descriptors_close(set);
    mt_descriptors_unmap(set);
}

/* `own_pages` has one page for each descriptor, and an inaccessible page at each end. Those two
 * keep the descriptors' pages from merging with anyone else's mapping. */
int mt_descriptors_open(mt_descriptors *set, int count)
{
    for (int i = 0; i < DESCRIPTORS; i++)
        set->each[i].fd = -1;
    set->own_pages =
        mmap(NULL, OWN_PAGES * page_size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (set->own_pages == MAP_FAILED)
        return errno;
    int error =
        mprotect(set->own_pages + page_size, DESCRIPTORS * page_size, PROT_READ) ? errno : 0;
    for (int i = 0; !error && i < count; i++)
        error = open_descriptor(set, i);
    if (error)
        mt_descriptors_abandon(set);
    return error;
}
