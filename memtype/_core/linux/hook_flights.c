/* Each call in flight holds one slot of a table. It takes the first free slot, so the used slots
 * stay at the front, and a reader has few to scan.
 *
 * A call may never end: a signal handler can jump out of it, its thread can be cancelled, and a
 * vfork child can be killed during the call. Each call has an mt_flight on its stack. Once the
 * mt_flight has been overwritten or unmapped, the call cannot resume, and any thread may free the
 * call's slot. */
#include "hook_flights.h"

#include <linux/futex.h>
#include <time.h>

#include "ranges/clock.h"

#define SLOTS 256u
#define PATIENCE_NS 4000000
#define NAP_NS 20000

/* A range is packed into one word, so that a single write both takes a slot and announces the
 * range. The high bits hold the range's start, and the low bits hold its length plus one, both in
 * "grains" of 4 KiB. Adding one keeps the word from being 0. */
#define GRAIN_BITS 12
#define LENGTH_BITS 28
#define EVERYTHING ((1ull << LENGTH_BITS) - 1) /* stands for any range that cannot be packed */

typedef struct mt_slot {
    _Atomic uint64_t range;           /* 0 in a free slot */
    _Atomic(const mt_flight *) owner; /* NULL at the very start and end of a call */
    _Atomic uint64_t ended;           /* how many calls have ended in this slot */
    /* Set to `ended` plus one once a reader has given up waiting for this call. */
    _Atomic uint64_t given_up;
} mt_slot;

static mt_slot slots[SLOTS];
static _Atomic unsigned slots_used;

/* A shared slot for the calls that find no free slot. Its `range` field counts those calls, and
 * each is treated as overlapping every address. */
static mt_slot crowd;

static _Atomic bool reclaiming; /* so that two threads do not both free one slot */

MT_IN_HOOK static uint64_t pack(mt_range range)
{
    uint64_t grains = (range.end - range.start) >> GRAIN_BITS;
    if (range.end >= MT_USUAL_TOP || grains + 1 >= EVERYTHING)
        return EVERYTHING;
    return range.start >> GRAIN_BITS << LENGTH_BITS | (grains + 1);
}

static mt_range unpack(uint64_t word)
{
    if (word == EVERYTHING)
        return (mt_range){0, UINT64_MAX};
    uint64_t start = word >> LENGTH_BITS << GRAIN_BITS, grains = (word & EVERYTHING) - 1;
    return (mt_range){start, start + (grains << GRAIN_BITS)};
}

/* Takes a free slot. NULL if there is none. */
MT_IN_HOOK static inline __attribute__((always_inline)) mt_slot *take_slot(mt_range range)
{
    uint64_t word = pack(range);
    for (unsigned index = 0; index < SLOTS; index++) {
        /* Raise `slots_used` before taking the slot, so that readers always scan far enough. If the
         * exchange fails, another call has raised `slots_used`. */
        unsigned used = index;
        if (atomic_load(&slots_used) == index)
            atomic_compare_exchange_strong(&slots_used, &used, index + 1);
        uint64_t none = 0;
        if (!atomic_load_explicit(&slots[index].range, memory_order_relaxed) &&
            atomic_compare_exchange_strong(&slots[index].range, &none, word))
            return &slots[index];
    }
    return NULL;
}

MT_IN_HOOK static void free_slot(mt_slot *flight)
{
    if (flight == &crowd) {
        atomic_fetch_add(&crowd.ended, 1);
        atomic_fetch_sub(&crowd.range, 1);
        return;
    }
    /* Only the slot's owner writes `ended`. The stores to `ended` and `range` have release order.
     * So a reader that sees either of them also sees that the call has cleared its marks, and a
     * reader that finds the slot free sees the new `ended`. */
    atomic_store_explicit(&flight->owner, NULL, memory_order_relaxed);
    uint64_t ended = atomic_load_explicit(&flight->ended, memory_order_relaxed);
    atomic_store_explicit(&flight->ended, ended + 1, memory_order_release);
    atomic_store_explicit(&flight->range, 0, memory_order_release);
}

/* Whether a call's mt_flight, on some thread's stack, has been overwritten or unmapped. An intact
 * one still points to its slot. Reading an unmapped stack would crash, so the kernel does the
 * comparison, in a futex call that wakes no thread. The futex call compares only 32 bits. Those are
 * the low half of the pointer, because all machines with hooks are little-endian. */
MT_IN_HOOK static bool is_overwritten(const mt_flight *flight, const mt_slot *slot)
{
    long result = mt_raw_call(SYS_futex, (long)&flight->slot, FUTEX_CMP_REQUEUE_PRIVATE, 0, 0,
                              (long)&slot->given_up, (uint32_t)(uintptr_t)slot);
    return result == -EAGAIN || result == -EFAULT;
}

/* Frees a slot if its call will never end. */
MT_IN_HOOK static bool reclaim(mt_slot *slot)
{
    uint64_t ended = atomic_load(&slot->ended);
    const mt_flight *owner = atomic_load(&slot->owner);
    if (slot == &crowd || !owner || !is_overwritten(owner, slot) ||
        atomic_exchange(&reclaiming, true))
        return false;
    /* The stack is also overwritten after a normal return, but such a call raises `ended` first. So
     * if `ended` has not moved, the call was abandoned. */
    bool abandoned = atomic_load(&slot->ended) == ended;
    if (abandoned)
        free_slot(slot);
    atomic_store(&reclaiming, false);
    return abandoned;
}

MT_IN_HOOK MT_APART static mt_slot *take_slot_when_full(mt_range range)
{
    for (unsigned index = 0; index < SLOTS; index++)
        reclaim(&slots[index]);
    mt_slot *slot = take_slot(range);
    if (!slot)
        atomic_fetch_add(&crowd.range, 1);
    return slot ? slot : &crowd;
}

MT_IN_HOOK void mt_flight_begin(mt_flight *flight, mt_range range)
{
    mt_slot *slot = take_slot(range);
    flight->slot = slot = slot ? slot : take_slot_when_full(range);
    atomic_store_explicit(&slot->owner, flight, memory_order_release);
}

MT_IN_HOOK void mt_flight_end(mt_flight *flight)
{
    free_slot(flight->slot);
    /* The fence makes the slot's new `ended` visible before this stack frame is reused. Otherwise
     * `reclaim` could take this call for an abandoned one. */
    atomic_thread_fence(memory_order_release);
}

static bool overlaps(mt_slot *flight, mt_range range)
{
    uint64_t word = atomic_load(&flight->range);
    return word && (flight == &crowd || mt_overlap(unpack(word), range));
}

/* Waits until the call that is in the slot now has ended. */
static bool await(mt_slot *flight, mt_range range)
{
    uint64_t ended = atomic_load(&flight->ended);
    if (atomic_load(&flight->given_up) == ended + 1)
        return false;
    for (uint64_t deadline = mt_now() + PATIENCE_NS; mt_now() < deadline;) {
        if (!overlaps(flight, range) || (flight != &crowd && atomic_load(&flight->ended) != ended))
            return true;
        /* Avoid nanosleep(), which is a cancellation point. */
        mt_raw_call(SYS_nanosleep, (long)&(struct timespec){0, NAP_NS}, 0, 0, 0, 0, 0);
    }
    atomic_store(&flight->given_up, ended + 1);
    return !overlaps(flight, range);
}

static bool has_ended(mt_slot *flight, mt_range range, bool wait)
{
    return !overlaps(flight, range) || reclaim(flight) || (wait && await(flight, range));
}

bool mt_flights_ended(mt_range range, bool wait)
{
    for (unsigned index = 0, used = atomic_load(&slots_used); index < used; index++)
        if (!has_ended(&slots[index], range, wait))
            return false;
    return has_ended(&crowd, range, wait);
}

uint64_t mt_flights_count(void)
{
    uint64_t count = 1;
    for (unsigned index = 0, used = atomic_load(&slots_used); index <= used; index++) {
        mt_slot *flight = index < used ? &slots[index] : &crowd;
        /* Read `range` first. If it is 0, `ended` already includes the slot's last call. */
        if (atomic_load(&flight->range) && !reclaim(flight))
            return 0;
        count += atomic_load(&flight->ended);
    }
    return count;
}

MT_IN_HOOK uint64_t mt_flights_so_far(void)
{
    uint64_t count = 1 + atomic_load(&crowd.ended);
    for (unsigned index = 0, used = atomic_load(&slots_used); index < used; index++)
        count += atomic_load(&slots[index].ended);
    return count;
}

void mt_flights_forget(void)
{
    for (unsigned index = 0, used = atomic_load(&slots_used); index < used; index++)
        if (atomic_load(&slots[index].range))
            free_slot(&slots[index]);
    atomic_fetch_add(&crowd.ended, 1);
    atomic_store(&crowd.range, 0);
    atomic_store(&reclaiming, false);
}
