/* The reader: the thread that reads the userfaultfd descriptors, and writes their events to the
 * ring (events.h). */
#ifndef MT_USERFAULTFD_READER_H
#define MT_USERFAULTFD_READER_H

#include <pthread.h>
#include <semaphore.h>

#include "hook_code.h"
#include "userfaultfd_descriptors.h"

/* These return 0 or an errno value. */
int mt_userfaultfd_probe(void); /* tests whether the reader could start, then cleans up */
int mt_userfaultfd_start(void); /* also restarts it if the program closed our descriptors */

/* False before the start, in a forked child, and once a call has found our descriptors closed. */
bool mt_userfaultfd_running(void);

/* Whether an madvise may still be discarding some of `pages`. The kernel reports an madvise before
 * it takes the pages and never says when it has finished, so any madvise in the last second counts.
 * The exception is an madvise that overlaps `in_use`: the caller is using those bytes, so that
 * madvise must have finished. */
bool mt_userfaultfd_may_be_discarding(mt_range pages, mt_range in_use);

/* The rest is for userfaultfd.c. */

/* The state of one run of the reader thread. This struct is never freed, because watches still
 * point to it and to its spans after the thread has stopped. */
typedef struct {
    mt_descriptors descriptors;
    mt_spans spans; /* under the lock */
    _Atomic bool stopped;
    sem_t started;
    int start_error;
} mt_event_reader;

/* The reader must never block on this lock. The lock's holder may be inside free(), waiting for the
 * reader to take the event of that unmap. */
extern pthread_mutex_t mt_userfaultfd_lock;

mt_event_reader *mt_running_reader(void); /* or NULL */

/* Stops the reader if the program has closed one of our descriptors, since mt_userfaultfd_settle
 * needs them. Returns whether the reader is stopped. */
bool mt_reader_stop_if_closed(mt_event_reader *self);

/* When mremap moves a watched mapping, the kernel goes on watching it at its new address. Each call
 * gives the new address from one such move, oldest first, or returns false if none is left. The
 * caller must hold the lock. */
bool mt_reader_next_move(uint64_t *address);

#endif
