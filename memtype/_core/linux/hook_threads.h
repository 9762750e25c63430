/* Waits for threads that passed a site just before it was patched, since the hooks miss their
 * calls. */
#ifndef MT_HOOK_THREADS_H
#define MT_HOOK_THREADS_H

/* Waits until every other thread has finished what it was doing, provided that this takes less than
 * `milliseconds` and does not sleep. It looks at the threads once a millisecond. A thread is done
 * once it is seen asleep, or once `milliseconds` looks have found that it ran since the look
 * before. Total CPU time would be a poor measure, because a thread that yields in a loop gets
 * little CPU time.
 *
 * The function gives up after two seconds, because a thread may be stopped or waiting for a disk.
 * It takes no lock and allocates nothing. */
void mt_await_other_threads(int milliseconds);

#endif
