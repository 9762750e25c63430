#include "userfaultfd.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define STOPPED "the program closed the userfaultfd descriptors"
#define NO_MEMORY "there is no memory for one more watch"

#define BRIEF_NS MT_MILLISECOND
#define PATIENT_NS (5000 * MT_MILLISECOND)

struct mt_watch {
    mt_event_reader *reader;
    mt_span *span;
    unsigned descriptor;
};

/* ---- Unregistering mappings that no span needs. Callers must hold the lock. ---- */

typedef struct {
    mt_event_reader *reader;
    unsigned descriptor;
} unregistering;

/* Unregisters a mapping only as a whole, because mremap cannot grow a mapping that is only partly
 * watched. */
static bool unregister_if_unused(const mt_mapping *mapping, void *context)
{
    unregistering *with = context;
    if (!mt_spans_find(&with->reader->spans, mapping->first, mapping->last))
        mt_descriptors_unregister(&with->reader->descriptors, with->descriptor, mapping);
    return true;
}

static void unregister_unused(mt_event_reader *self, unsigned descriptor, uint64_t first,
                              uint64_t last)
{
    mt_mappings_walk(first, last, unregister_if_unused, &(unregistering){self, descriptor});
}

static void release_span(mt_event_reader *self, mt_span *used)
{
    mt_span gone;
    if (mt_spans_release(&self->spans, used, &gone))
        unregister_unused(self, gone.descriptor, gone.first, gone.last);
}

/* Unregisters the mappings that mremap has moved. This runs soon after a move: the move invalidates
 * the mapping's guards, and releasing those calls mt_userfaultfd_unwatch, which calls this. */
static void unregister_moved(mt_event_reader *self)
{
    for (uint64_t address; mt_reader_next_move(&address);)
        unregister_unused(self, 0, address, address);
}

/* ---- Watching ---- */

static bool count_mapping(const mt_mapping *mapping, void *count)
{
    (void)mapping;
    ++*(long *)count;
    return true;
}

static long max_map_count(void)
{
    long limit = 65530;
    FILE *setting = fopen("/proc/sys/vm/max_map_count", "re");
    if (setting) {
        limit = fscanf(setting, "%ld", &limit) == 1 ? limit : 65530;
        fclose(setting);
    }
    return limit;
}

/* A watched mapping no longer merges with its neighbours, and a process may have only so many
 * mappings. So new watches are refused once the process has used half of vm.max_map_count. Counting
 * the mappings is slow, so they are counted again only when enough watches have been added that the
 * limit could have been reached. The caller must hold the lock. */
static bool has_room_for_mappings(void)
{
    static long watches_left = 1000;
    static bool has_room = true;
    if (--watches_left < 0) {
        long count = 0;
        mt_mappings_scan(0, UINT64_MAX, count_mapping, &count);
        long room = max_map_count() / 2 - count;
        has_room = room > 0;
        watches_left = room / 2 > 1000 ? room / 2 : 1000;
    }
    return has_room;
}

/* If the last page of the brk heap were watched, whatever brk added would become a separate mapping
 * that never merged with the heap. So that page is left unwatched, and brk simply extends it. When
 * the heap is next watched, the added pages are watched too, and merge with the rest. Watching only
 * part of a mapping can make mremap fail, but nobody calls mremap on the heap. */
static uint64_t last_to_register(const mt_mapping *mapping, uint64_t address)
{
    uint64_t page_size = (uint64_t)getpagesize();
    bool ends_heap =
        mapping->anonymous && (((uintptr_t)sbrk(0) - 1) | (page_size - 1)) == mapping->last;
    return ends_heap && address <= mapping->last - page_size ? mapping->last - page_size
                                                             : mapping->last;
}

/* An inaccessible mapping just above may be reserved for this mapping to grow into, so the
 * reservation is watched too. Otherwise, pages that the program later made accessible there would
 * never merge with this mapping, and an mremap across both would fail. */
static uint64_t last_of_reservation(const mt_mapping *mapping)
{
    mt_mapping next;
    bool reserved = mapping->anonymous && !mt_mapping_at(mapping->last + 1, &next) &&
                    next.anonymous && !next.readable && !next.writable;
    return reserved ? next.last : mapping->last;
}

static const char *explain(mt_event_reader *self, int error)
{
    if (mt_reader_stop_if_closed(self))
        return STOPPED;
    switch (error) {
    case EBUSY:
        return "another userfaultfd watches the mapping";
    case EINVAL:
        return "userfaultfd cannot watch this kind of mapping: use Registry.keep";
    case EPERM:
        return "userfaultfd cannot watch a mapping that can never be written: use Registry.keep";
    case EAGAIN:
        return "other threads kept unmapping memory that userfaultfd watches";
    case ENOENT:
        return "the mapping changed while it was being watched";
    default:
        return NO_MEMORY;
    }
}

/* The caller must hold the lock. On failure, the watch holds no span. */
static const char *register_mapping(struct mt_watch *watch, const mt_mapping *mapping,
                                    uint64_t address, uint64_t reserved_last)
{
    mt_event_reader *self = watch->reader = mt_running_reader();
    if (!self)
        return STOPPED;
    if (!has_room_for_mappings())
        return "the process has used half of vm.max_map_count: raise it";
    if (!(watch->span = mt_spans_use(&self->spans, mapping->first, reserved_last)))
        return NO_MEMORY;
    watch->descriptor = watch->span->descriptor;
    int error = mt_descriptors_register(&self->descriptors, &watch->descriptor, mapping->first,
                                        last_to_register(mapping, address));
    if (error) {
        release_span(self, watch->span);
        return explain(self, error);
    }
    if (reserved_last != mapping->last)
        mt_descriptors_register(&self->descriptors, &(unsigned){watch->descriptor},
                                mapping->last + 1, reserved_last);
    return NULL;
}

const char *mt_userfaultfd_watch(const mt_mapping *mapping, uint64_t address, struct mt_watch **out)
{
    *out = NULL;
    struct mt_watch *watch = malloc(sizeof *watch);
    if (!watch)
        return NO_MEMORY;
    uint64_t reserved_last = last_of_reservation(mapping);
    pthread_mutex_lock(&mt_userfaultfd_lock);
    const char *refusal = register_mapping(watch, mapping, address, reserved_last);
    pthread_mutex_unlock(&mt_userfaultfd_lock);
    if (refusal) {
        free(watch);
        return refusal;
    }
    /* UFFDIO_REGISTER succeeds even if the range has holes, so test that this page is really
     * watched. */
    mt_event_reader *self = watch->reader;
    int error = mt_descriptors_unprotect(&self->descriptors, watch->descriptor, address, BRIEF_NS);
    if (error) {
        mt_userfaultfd_unwatch(watch);
        return explain(self, error);
    }
    *out = watch;
    return NULL;
}

void mt_userfaultfd_unwatch(struct mt_watch *watch)
{
    if (!watch)
        return;
    pthread_mutex_lock(&mt_userfaultfd_lock);
    if (!watch->reader->stopped) {
        release_span(watch->reader, watch->span);
        unregister_moved(watch->reader);
    }
    pthread_mutex_unlock(&mt_userfaultfd_lock);
    free(watch);
}

static bool settle(mt_event_reader *self, unsigned descriptor, uint64_t patience_ns)
{
    int error = mt_descriptors_unprotect(&self->descriptors, descriptor,
                                         self->descriptors.each[descriptor].own_page, patience_ns);
    if (error && error != EAGAIN)
        mt_reader_stop_if_closed(self);
    /* If this reader has stopped, a newer reader may have reused the descriptor's number, and then
     * the call's success proves nothing. */
    return !error && !self->stopped;
}

bool mt_userfaultfd_settle(const struct mt_watch *watch, bool patient)
{
    mt_event_reader *self = watch ? watch->reader : mt_running_reader();
    uint64_t patience_ns = patient ? PATIENT_NS : BRIEF_NS;
    if (!self || self->stopped)
        return false;
    if (watch)
        return settle(self, watch->descriptor, patience_ns);
    bool settled = true;
    for (unsigned i = 0; i < MT_USERFAULTFD_DESCRIPTORS; i++)
        if (!i || self->descriptors.each[i].used)
            settled &= settle(self, i, settled ? patience_ns : 0);
    return settled;
}

const char *mt_userfaultfd_cover(const mt_mapping *mapping, uint64_t address)
{
    struct mt_watch *watch;
    const char *refusal = mt_userfaultfd_watch(mapping, address, &watch);
    if (refusal)
        return refusal;
    pthread_mutex_lock(&mt_userfaultfd_lock);
    mt_span *covering =
        watch->reader->stopped ? NULL : mt_spans_find(&watch->reader->spans, address, address);
    if (covering && !covering->covers_answers) {
        covering->covers_answers = true;
        covering->uses++;
    }
    pthread_mutex_unlock(&mt_userfaultfd_lock);
    mt_userfaultfd_unwatch(watch);
    return covering ? NULL : STOPPED;
}

/* Ends the use that mt_userfaultfd_cover added to each span that overlaps the range. The caller
 * must hold the lock. */
static void uncover_range(mt_event_reader *self, uint64_t first, uint64_t last)
{
    mt_span *found = mt_spans_find(&self->spans, first, last);
    if (!found)
        return;
    uint64_t below = found->first, above = found->last;
    if (found->covers_answers) {
        found->covers_answers = false;
        release_span(self, found);
    }
    if (first < below)
        uncover_range(self, first, below - 1);
    if (above < last)
        uncover_range(self, above + 1, last);
}

void mt_userfaultfd_uncover(void)
{
    pthread_mutex_lock(&mt_userfaultfd_lock);
    mt_event_reader *self = mt_running_reader();
    if (self) {
        uncover_range(self, 0, UINT64_MAX);
        unregister_moved(self);
    }
    pthread_mutex_unlock(&mt_userfaultfd_lock);
}
