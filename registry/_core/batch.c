#include "batch.h"

#include <stdlib.h>

#include "leases.h"
#include "miss.h"
#include "miss_many.h"

#define MOST_ROUNDS 16

typedef struct {
    uint64_t first, last;
    rg_region *region;
    uint64_t run_last; /* if the row missed: the last byte of its run (see find_runs) */
    unsigned needs;    /* 0 for an empty row */
} row;

typedef struct {
    rg_registry *registry;
    const rg_batch *batch;
    rg_call *call;
    row *rows;
    row **missed;
    size_t misses;
} table;

static row row_at(const rg_batch *batch, size_t i)
{
    memtype_range range = batch->rows[i];
    unsigned needs = batch->needs_by_row ? batch->needs_by_row[i] : batch->needs;
    return (row){range.address, range.address + (range.nbytes - 1),
                 .needs = range.nbytes ? needs : 0};
}

static rg_request request_for(const table *all, const row *one)
{
    return (rg_request){one->first,
                        one->last,
                        one->needs,
                        all->batch->publish,
                        .row = (size_t)(one - all->rows),
                        .run_last = one->run_last};
}

static rg_region *hit(rg_registry *registry, const row *one)
{
    return rg_hit(registry, &(rg_request){one->first, one->last, .needs = one->needs}, true);
}

/* Hits */

/* Whether other rows in the same region can reuse one row's hit, without testing the guard again.
 * The caller has held all the batch's memory since before that hit, so none of it can have been
 * freed since. One test is therefore enough, provided that it covers the whole region. */
static bool can_share(const rg_region *region)
{
    return region && (!(region->traits & MT_NEEDS_TEST) || region->traits & MT_ONE_PIECE);
}

/* Whether this row's region would serve any smaller range with the same access as the row. */
static bool serves_any_part(const rg_registry *registry, const row *hit)
{
    return rg_serves_any_part(hit->region, rg_key_bits(registry, hit->needs));
}

static void add_hits(rg_registry *registry, rg_region *region, size_t count)
{
    atomic_fetch_add(&region->state, count);
    mt_count_many(&registry->hits, region->tally, count);
}

/* Whether every range is non-empty and inside the region. A subtraction that goes below zero sets
 * the top bit, so the loop ORs the differences together and then tests that bit. A range whose
 * address or size already has the top bit set counts as outside. */
static bool lie_in(const rg_region *region, const memtype_range *ranges, size_t count)
{
    rg_two_words bits = {region->first, region->last};
    for (size_t i = 0; i < count; i += 2) {
        memtype_range a = ranges[i], b = ranges[i + (i + 1 < count)];
        rg_two_words first = {a.address, b.address}, nbytes = {a.nbytes, b.nbytes};
        rg_two_words last = first + (nbytes - 1);
        bits |= first | (nbytes - 1) | last | (first - region->first) | (region->last - last);
    }
    return !((bits[0] | bits[1]) >> 63);
}

/* Gives the region of row `hit` to the following rows that can share it, and returns their
 * number. */
static size_t share_hit(rg_registry *registry, row *hit, const row *end)
{
    rg_region *region = hit->region;
    if (!can_share(region))
        return 0;
    const bool any_part = serves_any_part(registry, hit);
    const uint64_t first = region->first, last = region->last;
    row *next = hit + 1;
    for (; next < end && next->needs == hit->needs && next->first >= first && next->last <= last &&
           (any_part || rg_fits(registry, region, next->first, next->last, next->needs));
         next++)
        next->region = region;
    size_t count = (size_t)(next - hit) - 1;
    if (count)
        add_hits(registry, region, count);
    return count;
}

static void hit_rows(table *all)
{
    const row *end = all->rows + all->batch->count;
    for (row *one = all->rows; one < end; one++)
        if (one->needs && (one->region || (one->region = hit(all->registry, one))))
            one += share_hit(all->registry, one, end);
}

/* Misses */

static int by_address(const void *left, const void *right)
{
    const row *a = *(row *const *)left, *b = *(row *const *)right;
    if (a->needs != b->needs)
        return a->needs < b->needs ? -1 : 1;
    if (a->first != b->first)
        return a->first < b->first ? -1 : 1;
    if (a->last != b->last) /* the longer row first, since its registration covers the other */
        return a->last > b->last ? -1 : 1;
    return a < b ? -1 : a > b;
}

/* Sorts the rows that have no region, and groups them into "runs" of rows that touch or share
 * pages. The first row of a run may then register the whole run, so that the other rows hit. */
static bool find_runs(table *all)
{
    size_t count = 0;
    for (size_t i = 0; i < all->batch->count; i++)
        count += all->rows[i].needs && !all->rows[i].region;
    if (!count)
        return true;
    row **rows = all->missed = malloc(count * sizeof *rows);
    if (!rows)
        return rg_fail_with_status(all->call, MEMTYPE_NO_MEMORY, NULL);
    for (row *one = all->rows; all->misses < count; one++)
        if (one->needs && !one->region)
            rows[all->misses++] = one;
    qsort(rows, count, sizeof *rows, by_address);
    for (size_t start = 0, end; start < count; start = end) {
        uint64_t last = rows[start]->last;
        for (end = start + 1; end < count && rows[end]->needs == rows[start]->needs; end++) {
            rg_span gap = rg_aligned(all->registry, (rg_span){rows[end]->first, last});
            if (gap.first && gap.first - 1 > gap.last)
                break;
            last = rows[end]->last > last ? rows[end]->last : last;
        }
        for (size_t i = start; i < end; i++)
            rows[i]->run_last = last;
    }
    return true;
}

/* Where regions must not overlap, an idle region may block one row's registration. End such regions
 * first, before another row can hit them and keep them alive. */
static void clear_the_way(table *all)
{
    rg_lock(all->registry);
    for (row *one = all->rows; one < all->rows + all->batch->count; one++) {
        rg_request request = request_for(all, one);
        if (one->needs && !rg_search(all->registry, &request, true))
            rg_clear_span(all->registry, (rg_span){one->first, one->last}, all->call);
    }
    rg_unlock(all->registry);
    rg_finish(all->registry, all->call);
}

/* Each round registers the rows of one kind of memory, in one call to the registrar. Once a round
 * registers at most one row, bulk calls no longer pay, and the caller handles the remaining
 * rows. */
static void miss_in_bulk(table *all, row **rows, size_t count)
{
    rg_request *requests = malloc(count * sizeof *requests);
    rg_region **regions = malloc(count * sizeof *regions);
    size_t made = requests && regions ? count : 0;
    for (unsigned round = 0; round < MOST_ROUNDS && made > 1 && rg_went_well(all->call); round++) {
        size_t left = 0;
        for (size_t i = 0; i < count; i++)
            if (!rows[i]->region)
                regions[left] = NULL, requests[left++] = request_for(all, rows[i]);
        made = left > 1 ? rg_miss_many(all->registry, requests, left, regions, all->call) : 0;
        for (size_t i = 0; i < left; i++)
            all->rows[requests[i].row].region = regions[i];
    }
    free(requests);
    free(regions);
}

/* Where overlaps are forbidden, a row that lies inside another row's region cannot get a region of
 * its own. The row may share a region that this batch has just made, even an uncached one, because
 * so new a region cannot be stale. */
static bool share_uncached(rg_registry *registry, const row *previous, row *one)
{
    rg_region *region = previous->region;
    if (!rg_forbids_overlap(registry) || RG_GET(region->published) ||
        (mt_load(region->state) & (RG_NO_HITS | RG_LOST)) != RG_NO_HITS ||
        !rg_fits(registry, region, one->first, one->last, one->needs))
        return false;
    add_hits(registry, one->region = region, 1);
    rg_share_region(region, one->needs);
    return true;
}

static void miss_rows(table *all)
{
    rg_call *call = all->call;
    row **rows = all->missed;
    bool in_bulk = all->registry->settings.registers_many;
    for (size_t i = 0; in_bulk && i < all->misses; i += RG_MOST_IN_A_CALL) {
        size_t left = all->misses - i;
        miss_in_bulk(all, rows + i, left < RG_MOST_IN_A_CALL ? left : RG_MOST_IN_A_CALL);
    }
    for (size_t i = 0; i < all->misses && rg_went_well(call); i++) {
        if (rows[i]->region || (i && share_uncached(all->registry, rows[i - 1], rows[i])))
            continue;
        rg_request request = request_for(all, rows[i]);
        call->row = request.row;
        rows[i]->region = rg_acquire(all->registry, &request, false, call);
        /* If registering the whole run failed, stop the run's other rows from trying the same. */
        uint64_t run_last = request.run_last ? 0 : rows[i]->run_last;
        for (size_t j = i; run_last && j < all->misses && rows[j]->run_last == run_last; j++)
            rows[j]->run_last = 0;
    }
}

/* The whole batch */

static rg_group *groups_of(const table *all, size_t *group_count)
{
    const row *rows = all->rows;
    size_t count = all->batch->count, most = 1;
    for (size_t i = 1; i < count; i++)
        most += rows[i].region != rows[i - 1].region;
    rg_group *groups = malloc(most * sizeof *groups);
    if (!groups)
        return rg_fail_with_status(all->call, MEMTYPE_NO_MEMORY, NULL), NULL;
    *group_count = 0;
    for (size_t end = 1; end <= count; end++)
        if (end == count || rows[end].region != rows[end - 1].region)
            groups[(*group_count)++] = (rg_group){end, rows[end - 1].region};
    return groups;
}

/* `first` is row 0, which may already have been given its region. */
static rg_group *acquire_row_by_row(table *all, row first, size_t *group_count)
{
    rg_registry *registry = all->registry;
    const rg_batch *batch = all->batch;
    size_t count = batch->count;
    rg_group *groups = NULL;
    row *rows = all->rows = malloc((count + 1) * sizeof *rows);
    if (rows) {
        rows[0] = first;
        for (size_t i = 1; i < count; i++)
            rows[i] = row_at(batch, i);
        if (registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP))
            clear_the_way(all);
        if (!batch->publish)
            hit_rows(all);
        if (find_runs(all))
            miss_rows(all);
        groups = rg_went_well(all->call) ? groups_of(all, group_count) : NULL;
    } else {
        rg_fail_with_status(all->call, MEMTYPE_NO_MEMORY, NULL);
        rows = &first, count = 1;
    }
    for (size_t i = 0; !groups && i < count; i++)
        if (rows[i].region)
            rg_release((rg_hold){rows[i].region, !batch->publish, false}, all->call);
    if (!groups && !rg_is_inherited(registry))
        rg_finish(registry, all->call);
    free(all->missed);
    free(all->rows);
    return groups;
}

rg_group *rg_acquire_many(rg_registry *registry, const rg_batch *batch, size_t *group_count,
                          rg_call *call)
{
    call->row = SIZE_MAX;
    if (!rg_require_open(registry, call) || !rg_before_acquiring(registry, call))
        return NULL;
    row first = batch->count ? row_at(batch, 0) : (row){0};
    /* The rows are usually blocks of one pool. Then one hit serves them all. */
    if (first.needs && !batch->needs_by_row && !batch->publish &&
        !(registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP)))
        first.region = hit(registry, &first);
    rg_group *group;
    if (can_share(first.region) && serves_any_part(registry, &first) &&
        lie_in(first.region, batch->rows, batch->count) && (group = malloc(sizeof *group))) {
        add_hits(registry, first.region, batch->count - 1);
        *group = (rg_group){batch->count, first.region};
        *group_count = 1;
        return group;
    }
    return acquire_row_by_row(&(table){registry, batch, .call = call}, first, group_count);
}
