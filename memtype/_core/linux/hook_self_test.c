/* The calls here go through the process's own symbols, and so through any other library that has
 * hooked or replaced those symbols. The hook sets `probe_heard` when a call touches the address in
 * `probe`, so the test needs no mark or event.
 *
 * The other hooked functions are not called, only checked for a patched site (hook_plan.c). Calling
 * brk would race with malloc on other threads, and a seccomp filter may kill a process that calls
 * the others. */
#include "hook_self_test.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "hook_state.h"

/* Freeing a mapped block of up to 32 MiB makes glibc's malloc raise its mmap threshold. This block
 * is larger, so the test leaves the threshold alone. */
#define BLOCK_SIZE (64u << 20)
#define PRIVATE (MAP_PRIVATE | MAP_ANONYMOUS)

typedef enum { MPROTECT, MADVISE, MMAP, MREMAP, MUNMAP, SYSCALL, ROUTES } route;
static const char *const names[ROUTES] = {"mprotect", "madvise", "mmap",
                                          "mremap",   "munmap",  "syscall"};

static void start_probe(void *address)
{
    atomic_store(&mt_hooks.probe_heard, false);
    atomic_store(&mt_hooks.probe, (uintptr_t)address);
}

static bool end_probe(void)
{
    atomic_store(&mt_hooks.probe, 0);
    return atomic_load(&mt_hooks.probe_heard);
}

/* Whether the hooks see a call of one kind. The test maps two pages, and uses that call to change
 * the second. */
static bool hears(route way, size_t page)
{
    char *first = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, PRIVATE, -1, 0);
    if (first == MAP_FAILED)
        return false;
    char *second = first + page;
    bool unmapped = false; /* once `second` is unmapped, another thread may map that address */
    start_probe(second);
    if (way == MPROTECT)
        mprotect(second, page, PROT_READ);
    else if (way == MADVISE)
        madvise(second, page, MADV_DONTNEED);
    else if (way == MMAP)
        mmap(second, page, PROT_READ, PRIVATE | MAP_FIXED, -1, 0);
    else if (way == MREMAP)
        unmapped = mremap(first, 2 * page, page, 0) == first;
    else if (way == MUNMAP)
        unmapped = !munmap(second, page);
    else
        unmapped = !syscall(SYS_munmap, second, page);
    bool heard = end_probe();
    munmap(first, unmapped ? page : 2 * page);
    return heard;
}

/* Whether the hooks see `free` give up a block's pages. Also true if the allocator keeps the pages,
 * since there is then no call to see. */
static bool hears_free(size_t page)
{
    /* Without `volatile`, the compiler would drop the malloc and the free. */
    char *volatile block = malloc(BLOCK_SIZE);
    if (!block)
        return false;
    uintptr_t middle = ((uintptr_t)block + BLOCK_SIZE / 2) & -page;
    *(volatile char *)middle = 1;
    start_probe((void *)middle);
    free(block);
    unsigned char resident = 0;
    bool stayed = !mincore((void *)middle, page, &resident) && resident & 1;
    return end_probe() || stayed;
}

const char *mt_unheard_route(void)
{
    size_t page = getpagesize();
    for (route way = 0; way < ROUTES; way++)
        if (!hears(way, page))
            return names[way];
    return hears_free(page) ? NULL : "free";
}
