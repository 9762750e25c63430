#include "events.h"

#include <limits.h>
#include <linux/futex.h>
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include "linux/hook_code.h"
#include "ranges/clock.h"

#define RING 16384u
#define WRITING UINT64_MAX
#define PATIENCE (2000 * MT_MILLISECOND)
#define LONGEST_HOLD (1000 * MT_MILLISECOND)

/* An event's "ticket" is its sequence number in its ring. A slot's `turn` is the ticket of its
 * event plus 1, or WRITING while a publisher is filling the slot. */
static struct {
    _Atomic uint64_t turn, first, last;
    _Atomic unsigned channel, kind;
} rings[MT_RINGS][RING];

mt_events_state mt_events = {.mmaps = 1, .event_count = 1, .guard_event_count = 1};
static _Atomic uint64_t unreadable_below[MT_RINGS]; /* a cursor below this must skip ahead */
/* the ticket after that of the host ring's latest MT_MAYBE_FREED event, or 0 if there is none */
static _Atomic uint64_t certain_from;
/* A futex word; it is odd while a thread is about to sleep, or asleep. */
static _Atomic uint32_t sleepers;

MT_IN_HOOK static void raise_above(_Atomic uint64_t *bound, uint64_t ticket)
{
    uint64_t seen = atomic_load(bound);
    while (seen <= ticket && !atomic_compare_exchange_weak(bound, &seen, ticket + 1))
        ;
}

MT_IN_HOOK static void announce(unsigned ring)
{
    atomic_fetch_add(&mt_events.event_count, 1);
    if (ring != MT_ANSWERS_RING)
        atomic_fetch_add(&mt_events.guard_event_count, 1);
    mt_wake();
}

MT_IN_HOOK void mt_events_lose(void)
{
    atomic_fetch_add(&mt_events.losses, 1);
    announce(MT_HOST_RING);
}

MT_IN_HOOK void mt_publish(unsigned channel, unsigned kind, uint64_t address, uint64_t nbytes)
{
    if (!nbytes)
        return;
    unsigned ring = channel == MT_LIBC_ANSWERS ? MT_ANSWERS_RING
                    : channel == MT_CUPTI      ? MT_DEVICE_RING
                                               : MT_HOST_RING;
    uint64_t ticket = atomic_fetch_add(&mt_events.heads[ring], 1);
    if (kind == MT_MAYBE_FREED && ring == MT_HOST_RING)
        raise_above(&certain_from, ticket);
    __auto_type slot = &rings[ring][ticket % RING];
    uint64_t turn = mt_load(slot->turn);
    /* The slot cannot be used if a publisher one lap ahead has already written it, or if a
     * publisher one lap behind is still writing it. */
    if (turn > ticket || !atomic_compare_exchange_strong(&slot->turn, &turn, WRITING)) {
        raise_above(&unreadable_below[ring], ticket);
    } else {
        uint64_t last = address + (nbytes - 1);
        mt_store(slot->first, address);
        mt_store(slot->last, last < address ? UINT64_MAX : last);
        mt_store(slot->channel, channel);
        mt_store(slot->kind, kind);
        mt_store(slot->turn, ticket + 1);
    }
    announce(ring);
}

void mt_events_await_reader(uint64_t reading)
{
    while (mt_load(mt_events.reading) == reading)
        sched_yield();
}

void mt_events_hold(void)
{
    atomic_store(&mt_events.held_until, mt_now() + LONGEST_HOLD);
    mt_events_announce(); /* otherwise hits would not notice the hold */
}

void mt_events_resume(void) { atomic_store(&mt_events.held_until, 0); }

void mt_events_await_resume(void)
{
    for (uint64_t until; (until = mt_load(mt_events.held_until)); sched_yield()) {
        if (mt_now() < until)
            continue;
        mt_events_lose();
        atomic_compare_exchange_strong(&mt_events.held_until, &until, 0);
    }
}

/* If the event is not in its slot yet, its publisher is only a few stores from finishing. But the
 * publisher may never finish, because this reader could be a signal handler that interrupted it. So
 * the wait has a time limit, after which the event counts as overwritten. */
uint64_t mt_events_read(unsigned ring, uint64_t cursor, mt_event *out)
{
    __auto_type slot = &rings[ring][cursor % RING];
    for (uint64_t deadline = 0;; sched_yield()) {
        uint64_t head = mt_load(mt_events.heads[ring]);
        bool late = false;
        if (mt_unlikely(mt_load(slot->turn) != cursor + 1)) {
            deadline = deadline ? deadline : mt_now() + PATIENCE;
            late = mt_now() > deadline;
        }
        if (late || cursor < mt_load(unreadable_below[ring]) || head - cursor > RING) {
            *out = (mt_event){0, UINT64_MAX, 0, MT_OVERWRITTEN};
            return head;
        }
        if (mt_load(slot->turn) != cursor + 1)
            continue;
        out->first = mt_load(slot->first);
        out->last = mt_load(slot->last);
        out->channel = mt_load(slot->channel);
        out->kind = mt_load(slot->kind);
        if (mt_load(slot->turn) == cursor + 1)
            return cursor + 1;
    }
}

bool mt_events_are_certain(uint64_t cursor) { return cursor >= atomic_load(&certain_from); }

MT_IN_HOOK void mt_wake(void)
{
    uint32_t ticket = atomic_load(&sleepers);
    /* If the exchange fails, another thread has made the same change, and does the waking. */
    if (ticket % 2 && atomic_compare_exchange_strong(&sleepers, &ticket, ticket + 1))
        mt_raw_call(SYS_futex, (long)&sleepers, FUTEX_WAKE_PRIVATE, INT_MAX, 0, 0, 0);
}

uint32_t mt_sleep_ticket(void) { return atomic_fetch_or(&sleepers, 1) | 1; }

void mt_sleep(uint32_t ticket)
{
    syscall(SYS_futex, &sleepers, FUTEX_WAIT_PRIVATE, ticket, NULL, NULL, 0);
}

/* Runs in a forked child. The threads that were publishing or reading do not exist there, so this
 * clears what they left half done, and reports that events may have been lost. */
static void in_child(void)
{
    atomic_store(&mt_events.reading, 0);
    mt_events_resume();
    for (unsigned ring = 0; ring < MT_RINGS; ring++) {
        uint64_t head = atomic_fetch_add(&mt_events.heads[ring], 1);
        for (uint64_t i = 0; i < RING && i < head; i++)
            if (mt_load(rings[ring][i].turn) == WRITING)
                mt_store(rings[ring][i].turn, 0);
        raise_above(&unreadable_below[ring], head);
    }
    mt_events_lose();
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
