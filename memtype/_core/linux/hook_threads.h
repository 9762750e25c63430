/* Waits for threads that passed a site just before it was patched, since the hooks miss their
 * calls. */
#ifndef MT_HOOK_THREADS_H
#define MT_HOOK_THREADS_H

/* Returns once each other thread has been seen asleep, or has made progress in this many separate
 * milliseconds. By then it has finished any shorter task that does not sleep. Total CPU time would
 * be a poor measure, since a thread that yields in a loop gets little.
 *
 * It gives up after two seconds, since a thread may be stopped, or waiting for a disk. It takes no
 * lock and allocates nothing. */
void mt_await_other_threads(int milliseconds);

#endif
