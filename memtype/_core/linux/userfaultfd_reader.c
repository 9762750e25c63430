/* The reader thread never waits for a lock and calls no allocator, because a thread that waits for
 * the reader may be inside free(), holding malloc's lock. */
#include "userfaultfd_reader.h"

#include <errno.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "cache/events.h"
#include "hook_marks.h"

#ifndef SYS_close_range
#define SYS_close_range 436
#endif
#define CLOSE_IN_A_PRIVATE_TABLE 2 /* CLOSE_RANGE_UNSHARE */

#define DESCRIPTORS MT_USERFAULTFD_DESCRIPTORS
#define MOVES 256
#define DISCARDS 1024
#define LONGEST_DISCARD (1000 * MT_MILLISECOND)

pthread_mutex_t mt_userfaultfd_lock = PTHREAD_MUTEX_INITIALIZER;
static _Atomic(mt_event_reader *) current;
static _Atomic uint64_t moved_to[MOVES];
static _Atomic unsigned moves_noted;

bool mt_reader_next_move(uint64_t *address)
{
    static unsigned moves_handled;
    unsigned noted = moves_noted;
    if (noted == moves_handled)
        return false;
    if (noted - moves_handled > MOVES)
        moves_handled = noted - MOVES;
    *address = moved_to[moves_handled++ % MOVES];
    return true;
}

/* The latest calls of madvise. Only the reader thread writes this array. */
static struct {
    _Atomic uint64_t start, end, time;
} discards[DISCARDS];
static _Atomic uint64_t discards_noted;

static void note_discard(uint64_t start, uint64_t end)
{
    __auto_type slot = &discards[discards_noted % DISCARDS];
    slot->start = start;
    slot->end = end;
    slot->time = mt_now();
    discards_noted++;
}

bool mt_userfaultfd_may_be_discarding(mt_range pages, mt_range in_use)
{
    uint64_t now = mt_now();
    for (uint64_t number = discards_noted; number--;) {
        __auto_type slot = &discards[number % DISCARDS];
        mt_range range = {slot->start, slot->end};
        bool is_recent = slot->time + LONGEST_DISCARD > now;
        /* If a newer madvise has overwritten this slot, the old range is lost: assume the worst. */
        if (discards_noted - number >= DISCARDS)
            return true;
        if (!is_recent)
            break;
        if (mt_overlap(range, pages) && !mt_overlap(range, in_use))
            return true;
    }
    return false;
}

/* ---- Events ---- */

/* Clears the pages' marks, and only then writes the event to the ring. If the ring wraps and
 * overwrites the event before a cache reads it, the cache finds the changed pages by their cleared
 * marks. */
static void report(unsigned kind, uint64_t address, uint64_t nbytes)
{
    mt_marks_clear(1u << MT_MARK_USERFAULTFD, (mt_range){address, address + nbytes});
    mt_publish(MT_USERFAULTFD, kind, address, nbytes);
}

/* Between begin_reporting and end_reporting, a cache that looks for events waits. */
static void begin_reporting(void)
{
    atomic_fetch_add(&mt_events.reading, 1);
    mt_events_announce();
}

static void end_reporting(void) { atomic_fetch_add(&mt_events.reading, 1); }

/* Memory that is mapped over part of a watched mapping is not watched, so the new mapping does not
 * merge with the rest. Each such boundary is a "seam", and adds to the number of mappings. After
 * this many seams the watch is ended, so that the process does not reach its limit on mappings. */
#define MOST_SEAMS 512

typedef struct {
    uint64_t end;
    bool readable, writable;
    size_t count;
} seams;

static bool count_seam(const mt_mapping *mapping, void *context)
{
    seams *seen = context;
    seen->count += mapping->anonymous && mapping->first == seen->end &&
                   mapping->readable == seen->readable && mapping->writable == seen->writable;
    *seen = (seams){mapping->anonymous ? mapping->last + 1 : 0, mapping->readable,
                    mapping->writable, seen->count};
    return true;
}

typedef struct {
    mt_descriptors *set;
    unsigned descriptor;
} unregistering;

static bool unregister_regardless(const mt_mapping *mapping, void *context)
{
    unregistering *with = context;
    /* The mapping may extend into other spans, so report all of it as changed, which invalidates
     * every guard on it. Do that before unregistering it, or a guard could miss an unmap in
     * between. */
    begin_reporting();
    report(MT_CHANGED, mapping->first, mapping->last - mapping->first + 1);
    end_reporting();
    mt_descriptors_unregister(with->set, with->descriptor, mapping);
    return true;
}

static void limit_seams(mt_event_reader *self, uint64_t unmapped)
{
    static unsigned replacements;
    bool mapped_again = !msync((void *)unmapped, 1, MS_ASYNC);
    if (!mapped_again || ++replacements < MOST_SEAMS || pthread_mutex_trylock(&mt_userfaultfd_lock))
        return;
    replacements = 0;
    mt_span *cut = self->stopped ? NULL : mt_spans_find(&self->spans, unmapped, unmapped);
    seams seen = {0};
    if (cut && !mt_mappings_scan(cut->first, cut->last, count_seam, &seen) &&
        seen.count >= MOST_SEAMS)
        mt_mappings_scan(cut->first, cut->last, unregister_regardless,
                         &(unregistering){&self->descriptors, cut->descriptor});
    pthread_mutex_unlock(&mt_userfaultfd_lock);
}

static void publish(const struct uffd_msg *message)
{
    /* Report a move as a free of the old range, because with MREMAP_DONTUNMAP no unmap event
     * follows. */
    if (message->event == UFFD_EVENT_REMAP) {
        moved_to[moves_noted % MOVES] = message->arg.remap.to;
        moves_noted++;
        report(MT_FREED, message->arg.remap.from, message->arg.remap.len);
    } else if (message->event == UFFD_EVENT_UNMAP || message->event == UFFD_EVENT_REMOVE) {
        if (message->event == UFFD_EVENT_REMOVE)
            note_discard(message->arg.remove.start, message->arg.remove.end);
        report(MT_FREED, message->arg.remove.start,
               message->arg.remove.end - message->arg.remove.start);
    }
}

static void read_events(mt_event_reader *self, int fd)
{
    struct uffd_msg messages[32];
    /* The program's munmap returns as soon as we read its event, before the event is in the ring.
     * So caches must start waiting before the read. */
    begin_reporting();
    ssize_t count = read(fd, messages, sizeof messages) / (ssize_t)sizeof *messages;
    for (ssize_t i = 0; i < count; i++)
        publish(&messages[i]);
    end_reporting();
    for (ssize_t i = 0; i < count; i++)
        if (messages[i].event == UFFD_EVENT_UNMAP)
            limit_seams(self, messages[i].arg.remove.start);
}

static bool has_descriptor(const mt_event_reader *self, int fd)
{
    for (int i = 0; i < DESCRIPTORS; i++)
        if (self->descriptors.each[i].fd == fd)
            return true;
    return false;
}

/* Gives this thread a descriptor table of its own, which holds only our userfaultfd descriptors.
 * Whatever the program then closes or opens, we still read every event, and never read a file of
 * the program's.
 */
static int take_private_table(const mt_event_reader *self)
{
    int highest = 0;
    for (int i = 0; i < DESCRIPTORS; i++)
        highest = self->descriptors.each[i].fd > highest ? self->descriptors.each[i].fd : highest;
    if (syscall(SYS_close_range, highest + 1, ~0u, CLOSE_IN_A_PRIVATE_TABLE))
        return errno;
    for (int fd = 0; fd < highest; fd++)
        if (!has_descriptor(self, fd))
            /* Avoid close(), which a sanitizer would attribute to the program. */
            syscall(SYS_close, fd);
    return 0;
}

static void *run_reader(void *argument)
{
    mt_event_reader *self = argument;
    int error = self->start_error = take_private_table(self);
    struct pollfd ready[DESCRIPTORS];
    for (int i = 0; i < DESCRIPTORS; i++)
        ready[i] = (struct pollfd){.fd = self->descriptors.each[i].fd, .events = POLLIN};
    sem_post(&self->started);
    while (!error && !self->stopped && poll(ready, DESCRIPTORS, -1))
        for (int i = 0; i < DESCRIPTORS; i++)
            if (ready[i].revents)
                read_events(self, ready[i].fd);
    /* Closing the descriptors makes the kernel drop every watch. They must be closed before the
     * thread ends: glibc then calls madvise on the thread's stack, which may be watched, and nobody
     * would read that event. */
    for (int i = 0; !error && i < DESCRIPTORS; i++)
        syscall(SYS_close, ready[i].fd);
    return NULL;
}

/* ---- Starting and stopping ---- */

bool mt_reader_stop_if_closed(mt_event_reader *self)
{
    if (!self->stopped && mt_descriptors_are_ours(&self->descriptors))
        return false;
    if (!atomic_exchange(&self->stopped, true)) {
        report(MT_CHANGED, 0, UINT64_MAX);
        mt_descriptors_close(&self->descriptors);
        mt_descriptors_unmap(&self->descriptors);
    }
    return true;
}

static int start_thread(mt_event_reader *self)
{
    sem_init(&self->started, 0, 0);
    /* A signal handler that ran on the reader thread and freed watched memory would deadlock,
     * waiting for that same thread to read the event. */
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread;
    int error = pthread_create(&thread, NULL, run_reader, self);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error)
        return error;
    while (sem_wait(&self->started))
        ;
    if (self->start_error) {
        pthread_join(thread, NULL);
        return self->start_error;
    }
    pthread_setname_np(thread, "memtype-uffd");
    pthread_detach(thread);
    return 0;
}

mt_event_reader *mt_running_reader(void)
{
    mt_event_reader *self = current;
    return self && !self->stopped ? self : NULL;
}

bool mt_userfaultfd_running(void) { return mt_running_reader(); }

int mt_userfaultfd_probe(void)
{
    if (mt_running_reader())
        return 0;
    mt_descriptors trial = {0};
    int error = mt_descriptors_open(&trial, 1);
    if (!error)
        mt_descriptors_abandon(&trial);
    return error;
}

static int start_reader(void)
{
    mt_event_reader *self = calloc(1, sizeof *self);
    int error = self ? mt_descriptors_open(&self->descriptors, DESCRIPTORS) : ENOMEM;
    if (!error && (error = start_thread(self)))
        mt_descriptors_abandon(&self->descriptors);
    if (error) {
        free(self);
        return error;
    }
    current = self;
    return 0;
}

int mt_userfaultfd_start(void)
{
    pthread_mutex_lock(&mt_userfaultfd_lock);
    mt_event_reader *self = mt_running_reader();
    int error = self && !mt_reader_stop_if_closed(self) ? 0 : start_reader();
    pthread_mutex_unlock(&mt_userfaultfd_lock);
    return error;
}

/* The child closes the inherited descriptors. Calls on those descriptors would act on the parent,
 * and the child's copies would stay open after the parent's reader has stopped. */
static void in_child(void)
{
    pthread_mutex_init(&mt_userfaultfd_lock, NULL);
    mt_event_reader *self = current;
    if (self && !atomic_exchange(&self->stopped, true))
        mt_descriptors_close(&self->descriptors);
}

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
