/* The hooked calls that are in flight (hooks.h), each with the range that it may change. */
#ifndef MT_HOOK_FLIGHTS_H
#define MT_HOOK_FLIGHTS_H

#include "hook_code.h"

/* One call in flight. It lives on that call's stack, and must not be moved. */
typedef struct {
    struct mt_slot *slot;
} mt_flight;

/* Announces a call, with a sequentially consistent write. It neither fails nor waits. */
void mt_flight_begin(mt_flight *flight, mt_range range);
void mt_flight_end(mt_flight *flight);

/* True if every overlapping call that was in flight has ended. With `wait`, the function waits a
 * few milliseconds for those calls. Its reads are sequentially consistent. */
bool mt_flights_ended(mt_range range, bool wait);

/* Returns 0 while a call is in flight. Otherwise the number of calls that have ended, plus one. */
uint64_t mt_flights_count(void);

/* The number of calls that have ended, plus one, even while others are in flight. */
uint64_t mt_flights_so_far(void);

/* For a forked child, in which the threads that made the calls do not exist. */
void mt_flights_forget(void);

#endif
