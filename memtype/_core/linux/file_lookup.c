#include "file_lookup.h"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <sys/vfs.h>
#include <unistd.h>

#define USE_KEEP ": use Registry.keep"
#define NO_FILE \
    "anonymous shared memory cannot be cached, as it has no file to check" USE_KEEP ", or a memfd"
#define NO_DESCRIPTOR                                                                        \
    "the mapped file has no name and no open descriptor, so its changes cannot be checked: " \
    "leave one open, or use Registry.keep"
#define WRONG_FILE_SYSTEM \
    "the mapped file is not on tmpfs, ext4 or XFS, so its changes cannot be checked" USE_KEEP
#define PUNCH_UNSEEN "this kernel does not record when shared memory loses pages" USE_KEEP

static bool same_time(struct timespec a, struct timespec b)
{
    return a.tv_sec == b.tv_sec && a.tv_nsec == b.tv_nsec;
}

struct timespec mt_file_clock(void)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME_COARSE, &now);
    return now;
}

/* ---- What this kernel's ctimes show ---- */

typedef enum { UNTESTED, NO_PUNCHES, COARSE, FINE_GRAINED } ctime_quality;

static bool punch_shows(int fd)
{
    struct stat before, after;
    return !fstat(fd, &before) &&
           !fallocate(fd, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0, 1 << 16) &&
           !fstat(fd, &after) && !same_time(before.st_ctim, after.st_ctim);
}

/* Linux 6.13 made ctimes fine-grained. The test is whether two holes punched within one clock tick
 * give different ctimes. */
static ctime_quality test_ctimes(int fd)
{
    for (int tries = 0; tries < 8; tries++) {
        struct timespec start = mt_file_clock();
        if (!punch_shows(fd) || !punch_shows(fd))
            break;
        if (same_time(start, mt_file_clock()))
            return FINE_GRAINED;
    }
    for (struct timespec start = mt_file_clock(); same_time(start, mt_file_clock());)
        usleep(500);
    return punch_shows(fd) ? COARSE : NO_PUNCHES;
}

static ctime_quality ctimes(void)
{
    static _Atomic ctime_quality known;
    int fd = known == UNTESTED ? memfd_create("memtype-self-test", MFD_CLOEXEC) : -1;
    if (fd >= 0) {
        known = test_ctimes(fd);
        close(fd);
    }
    return known;
}

/* ---- Finding a descriptor ---- */

/* AT_STATX_DONT_SYNC stops statx from contacting a file server. So this cannot block on a
 * descriptor that the program has open on a hung network mount. */
static bool is_mapped_file(int fd, const mt_mapping *mapping, struct statx *found)
{
    return !statx(fd, "", AT_EMPTY_PATH | AT_STATX_DONT_SYNC, STATX_TYPE | STATX_INO | STATX_BTIME,
                  found) &&
           found->stx_ino == mapping->inode &&
           makedev(found->stx_dev_major, found->stx_dev_minor) == mapping->device;
}

/* An O_PATH descriptor needs no read permission, and closing one does not release the program's
 * locks on the file.
 */
static int open_if_mapped(const char *path, const mt_mapping *mapping, struct statx *found)
{
    int fd = open(path, O_PATH | O_CLOEXEC);
    if (fd < 0 || is_mapped_file(fd, mapping, found))
        return fd;
    close(fd);
    return -1;
}

static int reopen_if_mapped(int theirs, const mt_mapping *mapping, struct statx *found)
{
    if (!is_mapped_file(theirs, mapping, found))
        return -1;
    char path[32];
    snprintf(path, sizeof path, "/proc/self/fd/%d", theirs);
    return open_if_mapped(path, mapping, found);
}

/* Finds a memfd or a deleted file among the process's descriptors. Files tend to be used in the
 * order in which they were opened, so the search first tries the descriptors that follow the last
 * match, and then the whole list. */
static int open_from_descriptors(const mt_mapping *mapping, struct statx *found)
{
    static _Atomic int last_find;
    /* A search costs a system call for each descriptor. So a search that fails is not repeated for
     * about one second. */
    static _Atomic uint64_t failed_searches[64];
    _Atomic uint64_t *failed = &failed_searches[mapping->inode % 64];
    uint64_t search =
        mapping->inode ^ mapping->device << 24 ^ (uint64_t)mt_file_clock().tv_sec << 44;
    if (*failed == search)
        return -1;

    int fd = -1, theirs = 0;
    for (int step = 0, from = last_find; fd < 0 && step < 4; step++)
        fd = reopen_if_mapped(theirs = from + step, mapping, found);
    DIR *list = fd < 0 ? opendir("/proc/self/fd") : NULL;
    if (list) {
        for (struct dirent *entry; fd < 0 && (entry = readdir(list));)
            if (entry->d_name[0] != '.')
                fd = reopen_if_mapped(theirs = atoi(entry->d_name), mapping, found);
        closedir(list);
    }
    if (fd >= 0)
        last_find = theirs;
    else
        *failed = search;
    return fd;
}

static bool can_be_checked(const struct statfs *system)
{
    return system->f_type == TMPFS_MAGIC || system->f_type == EXT4_SUPER_MAGIC ||
           system->f_type == XFS_SUPER_MAGIC;
}

const char *mt_file_open(const mt_mapping *mapping, mt_opened_file *out)
{
    /* Refuse System V segments by name. A segment reports its id as its inode number, so a search
     * by inode number could mistake an unrelated memfd for it. */
    if (!strncmp(mapping->name, "/SYSV", 5) || !strcmp(mapping->name, "/dev/zero (deleted)") ||
        mapping->name[0] != '/')
        return NO_FILE;
    struct statx found;
    struct statfs system;
    int fd = open_if_mapped(mapping->name, mapping, &found);
    /* Do not search the descriptors if the file system cannot be checked. On overlayfs and Btrfs
     * the search would fail and give the wrong reason, since the mapping and stat report different
     * devices. */
    if (fd < 0 && !statfs(mapping->name, &system) && !can_be_checked(&system))
        return WRONG_FILE_SYSTEM;
    if (fd < 0 && (fd = open_from_descriptors(mapping, &found)) < 0)
        return NO_DESCRIPTOR;

    const char *refusal = NULL;
    if (!S_ISREG(found.stx_mode) || fstatfs(fd, &system) || !can_be_checked(&system))
        refusal = WRONG_FILE_SYSTEM;
    else if (system.f_type == TMPFS_MAGIC && ctimes() < COARSE)
        refusal = PUNCH_UNSEEN;
    if (refusal) {
        close(fd);
        return refusal;
    }
    out->fd = fd;
    out->on_disk = system.f_type != TMPFS_MAGIC;
    /* ext4's magic number is also reported by the ext2 driver, and for file systems with small
     * inodes. Neither has fine-grained times. Neither has a birth time, so a missing birth time
     * identifies them. */
    out->fine_grained = (!out->on_disk || found.stx_mask & STATX_BTIME) && ctimes() == FINE_GRAINED;
    return NULL;
}
