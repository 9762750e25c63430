/* The process's rings of allocator events. Sources in C publish; each cache reads at its own
 * cursor.
 *
 * Publishing happens inside a free, so it takes no lock, allocates nothing and never waits. A
 * reader that falls a whole ring behind is told that events were overwritten. There are three
 * rings, so that a flood of one sort of event cannot overwrite events of another sort. */
#ifndef MT_EVENTS_H
#define MT_EVENTS_H

#include "ranges/slab.h"

/* A channel identifies the source of an event. Channels are bits, and each cache listens to a set
 * of them. */
enum { MT_USERFAULTFD = 1, MT_CUPTI = 2, MT_LIBC = 4, MT_LIBC_ANSWERS = 8 };
#define MT_HOST_CHANNELS (MT_USERFAULTFD | MT_LIBC | MT_LIBC_ANSWERS)

/* The kinds of event. */
enum {
    MT_FREED,       /* the memory is gone: subscribers are told */
    MT_CHANGED,     /* what drivers said about the memory may no longer hold */
    MT_MAYBE_FREED, /* as MT_FREED, but the pages may have stayed */
    MT_PROTECTED,   /* mprotect: the pages stay, but may allow other access than before */
    /* only in a cache's log: a free from Cache.forget, which tells the subscribers itself */
    MT_FORGOTTEN,
    MT_OVERWRITTEN, /* only from mt_events_read: it replaces events that can no longer be read */
};

enum {
    MT_HOST_RING,    /* MT_LIBC and MT_USERFAULTFD */
    MT_ANSWERS_RING, /* MT_LIBC_ANSWERS: changes to pages that no guard depends on */
    MT_DEVICE_RING,  /* MT_CUPTI */
    MT_RINGS,
};

/* The function in the capsule memtype._core.PUBLISH. A range that would wrap is cut off at the top
 * of the address space. */
typedef void (*mt_publish_fn)(unsigned channel, unsigned kind, uint64_t address, uint64_t nbytes);
#define MT_PUBLISH_CAPSULE "memtype._core.PUBLISH"

typedef struct {
    uint64_t first, last;
    unsigned channel, kind;
} mt_event;

/* A cache's hit reads `event_count`, and a registry's hit reads `guard_event_count`. While that
 * count stays the same, there is no new event to apply. Neither count is ever 0. */
typedef struct {
    _Atomic uint64_t heads[MT_RINGS]; /* for each ring, the events written or being written */
    _Atomic uint64_t reading; /* odd while the userfaultfd reader holds events not yet published */
    _Atomic uint64_t held_until; /* the hold's deadline, or 0 if mt_events_hold is not in force */
    _Atomic uint64_t losses;     /* calls of mt_events_lose */
    _Atomic uint64_t mmaps;      /* 1 + the calls of mmap that the libc hooks have begun */
    /* Grows with each event, and with each change to a cache whose log has a reader (see
     * mt_cache_follow). `pulse` in memtype.h points here. */
    _Alignas(64) _Atomic uint64_t event_count;
    _Alignas(64) _Atomic uint64_t guard_event_count; /* moves only for what could end a guard */
} mt_events_state;

extern mt_events_state mt_events __attribute__((visibility("hidden")));

/* Makes the next hit of every cache and registry look for events. */
mt_inline void mt_events_announce(void)
{
    atomic_fetch_add(&mt_events.guard_event_count, 1);
    atomic_fetch_add(&mt_events.event_count, 1);
}

/* The next two functions run inside hooked system calls, so they use only general registers and
 * never call libc. */
void mt_publish(unsigned channel, unsigned kind, uint64_t address, uint64_t nbytes);
void mt_events_lose(void); /* a host source may have missed a free, of any pages */

/* A source calls mt_events_hold when it may be missing events but cannot tell yet, and
 * mt_events_resume once it can tell. Readers wait in between. After one second they stop waiting,
 * and call mt_events_lose. */
void mt_events_hold(void);
void mt_events_resume(void);

/* For mt_events_head. */
void mt_events_await_reader(uint64_t reading);
void mt_events_await_resume(void);

/* Returns the head of the host ring. A reader that reaches it has seen the event of every free that
 * has returned. */
mt_inline uint64_t mt_events_head(void)
{
    uint64_t reading = mt_load(mt_events.reading);
    if (mt_unlikely(reading % 2))
        mt_events_await_reader(reading);
    if (mt_unlikely(mt_load(mt_events.held_until)))
        mt_events_await_resume();
    return mt_load(mt_events.heads[MT_HOST_RING]);
}

/* Reads the event at `cursor`, which is behind the ring's head, and returns the next cursor. */
uint64_t mt_events_read(unsigned ring, uint64_t cursor, mt_event *out);

/* True if none of the host ring's events from `cursor` onwards is MT_MAYBE_FREED. The answer covers
 * even events that have been overwritten. */
bool mt_events_are_certain(uint64_t cursor);

/* The threads that call subscribers sleep between events. Such a thread takes a ticket, looks for
 * work, and calls mt_sleep. mt_sleep returns at once if mt_wake was called after the ticket was
 * taken.
 *
 * mt_wake costs one load unless a ticket has been taken since its last call. Before calling
 * mt_wake, announce the work with a sequentially consistent write, or under a lock that the sleeper
 * takes.
 */
uint32_t mt_sleep_ticket(void);
void mt_sleep(uint32_t ticket);
void mt_wake(void);

#endif
