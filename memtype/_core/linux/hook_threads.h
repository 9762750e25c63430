/* Waits for threads that passed a site just before it was patched, since the hooks miss their
 * calls. */
#ifndef MT_HOOK_THREADS_H
#define MT_HOOK_THREADS_H

/* Returns once each other thread has been seen asleep, or has been seen to run in `milliseconds`
 * separate intervals of one millisecond. By then the thread has finished any task that is shorter
 * than that and does not sleep. Total CPU time would be a poor measure, because a thread that
 * yields in a loop gets little CPU time. The function gives up after two seconds, because a thread
 * may be stopped or waiting for a disk. It takes no lock and allocates nothing. */
void mt_await_other_threads(int milliseconds);

#endif
