/* The leases of acquire_many, as rows in C. A row becomes a Lease only when someone asks for it. */
#ifndef RG_BATCH_TYPE_H
#define RG_BATCH_TYPE_H

#include "binding.h"

/* An rg_group, plus the fields that the Python binding needs. */
typedef struct {
    size_t end;
    rg_region *region;
    size_t held;      /* rows that are not released, and have not become a Lease */
    rg_record record; /* zeros for empty rows */
    /* Set during the release, if the region may have to keep the rows' buffers alive afterwards.
     * See rg_hand_over. */
    bool hands_over;
} Group;

typedef struct {
    PyObject_HEAD
    Base *base;
    size_t count, group_count;
    rg_role role;
    bool released, moved, hides_owners;
    /* If the garbage collector released the batch, the first row that was still held, to name in
     * the warning. Cleared when `release` is called. */
    memtype_range collected;
    memtype_range *rows;
    Group *groups;
    rg_wanted *wanted; /* one for each row, holding the row's owner; NULL unless a list was given */
    /* Used when no list was given: the access that all rows need, and the buffer that the rows are
     * segments of, if any. */
    rg_wanted source;
    uint64_t pieces_hash; /* as in mt_leased; 0 unless the rows are segments */
    PyObject *items;      /* holds each `wanted.object`, until the rows are acquired */
    PyObject **leases;    /* NULL, or for each row NULL or the Lease that it has become */
} Batch;

/* Makes a batch with no groups, whose rows are not yet set. */
Batch *rg_new_batch(Base *base, size_t count);
PyObject *rg_batch_exit(PyObject *batch, PyObject *unused);
int rg_is_in_place(Batch *self, size_t row); /* as mt_buffer_in_place */

mt_inline rg_wanted *rg_wanted_for(Batch *self, size_t row)
{
    return self->wanted ? &self->wanted[row] : &self->source;
}

/* batch_acquire.c: the three steps of acquire_many. */
Batch *rg_read_batch(Base *base, PyObject *given, PyObject *names, const rg_options *options);
bool rg_acquire_rows(Batch *self, PyObject *names, PyObject *hint);
bool rg_wait_for_rows(Batch *self, PyObject *wait, bool reads_again);

/* packed_rows.c */
PyObject *rg_pack_rows(const memtype_range *rows, size_t count);

#endif
