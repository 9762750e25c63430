/* The driver's allocations and VMM handles that we know of, in libc's search trees. */
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "cupti.h"

typedef struct {
    uint64_t value;
    unsigned flags;
    int references;
} handle;

typedef struct {
    uint64_t address;
    allocation *below, *above;
} probe;

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
/* `loose` is the part of `all` that is LOOSE and not imported. sweep(true) in callback.c asks the
 * driver which of those allocations still exist. */
static void *all, *loose, *handles;
static atomic_bool damaged;

static void lock(void) { pthread_mutex_lock(&mutex); }
static void unlock(void) { pthread_mutex_unlock(&mutex); }
static int order(uint64_t left, uint64_t right) { return (left > right) - (left < right); }

static int by_base(const void *left, const void *right)
{
    return order(((const allocation *)left)->base, ((const allocation *)right)->base);
}

static int by_value(const void *left, const void *right)
{
    return order(((const handle *)left)->value, ((const handle *)right)->value);
}

/* A comparison that never matches. A search with it passes both neighbours of the address on the
 * way down the tree, and the comparison records them in the probe. */
static int noting_neighbours(const void *key, const void *node)
{
    probe *search = (probe *)key;
    allocation *passed = (allocation *)node;
    if (passed->end <= search->address)
        return search->below = passed, 1;
    return search->above = passed, -1;
}

/* The caller holds the lock. The result's `above` is the first allocation that ends after the
 * address. */
static probe around(void *tree, uint64_t address)
{
    probe search = {.address = address};
    tfind(&search, &tree, noting_neighbours);
    return search;
}

/* The caller holds the lock. */
static allocation *same(const allocation *which)
{
    allocation *known = around(all, which->base).above;
    return known && known->id == which->id ? known : NULL;
}

/* The caller holds the lock. */
static void erase(allocation *known)
{
    tdelete(known, &loose, by_base);
    tdelete(known, &all, by_base);
    free(known);
}

/* The caller holds the lock. Two allocations cannot overlap, so if `found` overlaps a known
 * allocation, the older of the two must have been freed unseen. The older one is dropped, even if
 * that is `found`. */
static allocation *insert(const allocation *found)
{
    allocation *known;
    while ((known = around(all, found->base).above) && known->base < found->end) {
        if (known->id > found->id)
            return NULL;
        erase(known);
    }
    if ((known = malloc(sizeof *known))) {
        *known = *found;
        bool swept = (found->flags & (LOOSE | IPC | EXTERNAL)) == LOOSE;
        if (tsearch(known, &all, by_base) && (!swept || tsearch(known, &loose, by_base)))
            return known;
        erase(known);
    }
    atomic_store(&damaged, true);
    return NULL;
}

/* Adds an allocation. If it is already known, the old and new flags and counts are merged, and
 * *found gets the result. */
bool allocations_add(allocation *found)
{
    lock();
    allocation *known = same(found);
    if (known) {
        known->flags |= found->flags;
        known->announced += found->announced;
        known->dying += found->dying;
    } else {
        known = insert(found);
    }
    if (known) {
        if (known->announced < 0)
            /* More closes than opens: the IPC handle was opened before we subscribed to CUPTI. */
            known->announced = 0;
        *found = *known;
    }
    unlock();
    return known;
}

/* The first allocation that ends after `address`. */
bool allocations_next(bool only_loose, uint64_t address, allocation *out)
{
    lock();
    allocation *known = around(only_loose ? loose : all, address).above;
    if (known)
        *out = *known;
    unlock();
    return known;
}

/* Takes back one count of `dying`. Call this when a free has returned but the allocation still
 * exists: the call failed, or it closed only one of several opens of an IPC handle. */
void allocations_spare(const allocation *which)
{
    lock();
    allocation *known = same(which);
    if (known && known->dying)
        known->dying--;
    unlock();
}

bool allocations_remove(const allocation *which)
{
    lock();
    allocation *known = same(which);
    bool found = known;
    if (found)
        erase(known);
    unlock();
    return found;
}

/* The range around an address that contains no allocation. If a race has put the address inside an
 * allocation, the range is just the byte at the address. */
void allocations_gap(uint64_t address, uint64_t *start, uint64_t *end)
{
    lock();
    probe search = around(all, address);
    *start = search.below ? search.below->end : 0;
    *end = search.above ? search.above->base : UINT64_MAX;
    unlock();
    if (*end <= address)
        *start = address, *end = address + (address < UINT64_MAX);
}

/* If there is no memory to record the handle, the only effect is that `imported` stays unknown. */
void handle_made(uint64_t value, unsigned flags)
{
    handle *made = malloc(sizeof *made);
    if (!made)
        return;
    *made = (handle){value, flags, 1};
    lock();
    handle **slot = tsearch(made, &handles, by_value);
    bool kept = slot && *slot == made;
    if (slot && !kept)
        **slot = *made;
    unlock();
    if (!kept)
        free(made);
}

/* Adds to a handle's references, and returns its flags. */
unsigned handle_used(uint64_t value, int references)
{
    lock();
    handle **slot = tfind(&(handle){.value = value}, &handles, by_value);
    handle *known = slot ? *slot : NULL;
    unsigned flags = known ? known->flags : 0;
    if (known && !(known->references += references)) {
        tdelete(known, &handles, by_value);
        free(known);
    }
    unlock();
    return flags;
}

static void keep(void *borrowed) { (void)borrowed; }

/* The caller holds the GIL. Returns false if memory ran out. */
bool allocations_reset(void)
{
    static bool fork_safe;
    if (!fork_safe && pthread_atfork(lock, unlock, unlock))
        return false;
    fork_safe = true;
    lock();
    tdestroy(loose, keep);
    tdestroy(all, free);
    tdestroy(handles, free);
    all = loose = handles = NULL;
    atomic_store(&damaged, false);
    unlock();
    return true;
}

bool allocations_are_complete(void) { return !atomic_load(&damaged); }
