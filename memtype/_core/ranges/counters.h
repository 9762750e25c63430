/* Exact counters that threads increment with no locked instruction and no shared cache line. Each
 * thread has its own set of counters, called a "lane". */
#ifndef MT_COUNTERS_H
#define MT_COUNTERS_H

#include <pthread.h>

#include "memtype.h"
#include "table.h"

#define MT_COUNTERS 328
#define MT_LANES 256

/* A recent answer given to the lane's thread. It is valid while its record has this version. */
typedef struct {
    mt_record *record;
    _Atomic uint64_t *count;
    uint64_t version;
    memtype_info info;
    unsigned level; /* which front table (table.h) held the answer; queries try it first */
} mt_recent;

/* Lanes are 4 KiB apart, so that a lane's offset can be masked straight out of a hash. */
typedef union {
    struct {
        _Atomic uintptr_t owner;
        union {
            mt_recent recent; /* in a cache */
            uint64_t ticks;   /* in a registry: the time of the owner's last hit */
        };
        _Atomic uint64_t counts[MT_COUNTERS];
    };
    char spacing[4096];
} mt_lane;

/* A zeroed mt_counters needs no other initialization. A thread never gives its lane up, but a later
 * thread with the same identity inherits it. Threads that find no free lane share the last one. */
typedef struct {
    _Atomic bool claimed[MT_LANES];
    _Alignas(64) mt_lane lanes[MT_LANES + 1];
} mt_counters;

/* A number that identifies this thread. Thread-local storage is not used, because in a library
 * loaded by dlopen it costs a call. */
mt_inline uintptr_t mt_thread_identity(void)
{
#if defined(__aarch64__) || (defined(__x86_64__) && (__GNUC__ >= 11 || __clang_major__ >= 14))
    return (uintptr_t)__builtin_thread_pointer();
#else
    return (uintptr_t)pthread_self();
#endif
}

/* The first lane that a thread tries. A thread's identity is an address in the thread's stack, and
 * stacks can all have the same alignment, so the hash mixes all the bits of the identity. */
mt_inline unsigned mt_home_lane(uintptr_t thread)
{
    return (unsigned)(thread * 0x9e3779b97f4a7c15ull >> 44) / sizeof(mt_lane) % MT_LANES;
}

/* Rounds a size up to a power of two, and returns the exponent. Sizes are counted by exponent. */
mt_inline unsigned mt_size_class(uint64_t nbytes)
{
    return nbytes > 1 ? 64 - (unsigned)__builtin_clzll(nbytes - 1) : 0;
}

/* For a counter that has one writer at a time. */
mt_inline void mt_bump(_Atomic uint64_t *count)
{
    atomic_store_explicit(count, atomic_load_explicit(count, memory_order_relaxed) + 1,
                          memory_order_relaxed);
}

/* Returns this thread's lane, if that is its home lane or the next lane. Otherwise returns NULL. */
mt_inline mt_lane *mt_own_lane(mt_counters *counters)
{
    uintptr_t thread = mt_thread_identity();
    mt_lane *lane = &counters->lanes[mt_home_lane(thread)];
    __asm__("" : "+r"(lane)); /* or gcc works the address out a second time */
    if (!lane)
        __builtin_unreachable();
    if (mt_likely(mt_load(lane->owner) == thread))
        return lane;
    return mt_load(lane[1].owner) == thread ? lane + 1 : NULL;
}

static __attribute__((noinline, unused)) void mt_count_away(mt_counters *counters, unsigned which)
{
    uintptr_t thread = mt_thread_identity();
    for (unsigned tries = 0; tries < 16; tries++) {
        unsigned number = (mt_home_lane(thread) + tries) % MT_LANES;
        mt_lane *lane = &counters->lanes[number];
        uintptr_t owner = mt_load(lane->owner);
        if (!owner && atomic_compare_exchange_strong(&lane->owner, &owner, thread))
            mt_store(counters->claimed[number], true);
        else if (owner != thread)
            continue;
        mt_bump(&lane->counts[which]);
        return;
    }
    atomic_fetch_add(&counters->lanes[MT_LANES].counts[which], 1);
}

mt_inline void mt_count(mt_counters *counters, unsigned which)
{
    mt_lane *lane = mt_own_lane(counters);
    if (mt_likely(lane))
        mt_bump(&lane->counts[which]);
    else
        mt_count_away(counters, which);
}

static inline void mt_count_many(mt_counters *counters, unsigned which, uint64_t count)
{
    mt_lane *lane = mt_own_lane(counters);
    if (mt_likely(lane))
        atomic_store_explicit(&lane->counts[which], mt_load(lane->counts[which]) + count,
                              memory_order_relaxed);
    else
        atomic_fetch_add(&counters->lanes[MT_LANES].counts[which], count);
}

static inline void mt_counters_add_to(mt_counters *counters, uint64_t totals[MT_COUNTERS])
{
    for (unsigned lane = 0; lane <= MT_LANES; lane++)
        if (lane == MT_LANES || mt_load(counters->claimed[lane]))
            for (unsigned which = 0; which < MT_COUNTERS; which++)
                totals[which] += mt_load(counters->lanes[lane].counts[which]);
}

#endif
