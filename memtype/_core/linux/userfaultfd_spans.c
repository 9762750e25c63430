#include "userfaultfd_spans.h"

#include <search.h>
#include <stdlib.h>

/* Ranges that overlap compare as equal. */
static int compare(const void *left, const void *right)
{
    const mt_span *a = left, *b = right;
    return a->last < b->first ? -1 : a->first > b->last;
}

mt_span *mt_spans_find(const mt_spans *spans, uint64_t first, uint64_t last)
{
    mt_span **found = tfind(&(mt_span){.first = first, .last = last}, &spans->tree, compare);
    return found ? *found : NULL;
}

static unsigned least_used_descriptor(const mt_spans *spans)
{
    unsigned best = 0;
    for (unsigned i = 1; i < MT_USERFAULTFD_DESCRIPTORS; i++)
        if (spans->by_descriptor[i] < spans->by_descriptor[best])
            best = i;
    return best;
}

static mt_span *add(mt_spans *spans, uint64_t first, uint64_t last)
{
    mt_span *made = malloc(sizeof *made);
    if (!made)
        return NULL;
    *made = (mt_span){
        .first = first, .last = last, .uses = 1, .descriptor = least_used_descriptor(spans)};
    if (!tsearch(made, &spans->tree, compare)) {
        free(made);
        return NULL;
    }
    spans->by_descriptor[made->descriptor]++;
    return made;
}

static void take_out(mt_spans *spans, mt_span *span)
{
    tdelete(span, &spans->tree, compare);
    spans->by_descriptor[span->descriptor]--;
}

/* Merges `part` into `whole`. `part` is freed only when no watch points to it any more. */
static void join(mt_span *whole, mt_span *part)
{
    whole->uses += part->covers_answers && !whole->covers_answers;
    whole->covers_answers |= part->covers_answers;
    part->uses -= part->covers_answers;
    part->joined_to = whole;
    if (part->uses)
        whole->uses++;
    else
        free(part);
}

/* Another span in the range, on either side of `span`. */
static mt_span *neighbour(const mt_spans *spans, const mt_span *span, uint64_t first, uint64_t last)
{
    mt_span *below = first < span->first ? mt_spans_find(spans, first, span->first - 1) : NULL;
    return below || last <= span->last ? below : mt_spans_find(spans, span->last + 1, last);
}

mt_span *mt_spans_use(mt_spans *spans, uint64_t first, uint64_t last)
{
    mt_span *whole = mt_spans_find(spans, first, last);
    if (!whole)
        return add(spans, first, last);
    whole->uses++;
    for (mt_span *part; (part = neighbour(spans, whole, first, last));) {
        take_out(spans, part);
        first = part->first < first ? part->first : first;
        last = part->last > last ? part->last : last;
        join(whole, part);
    }
    whole->first = first < whole->first ? first : whole->first;
    whole->last = last > whole->last ? last : whole->last;
    return whole;
}

bool mt_spans_release(mt_spans *spans, mt_span *used, mt_span *gone)
{
    while (!--used->uses) {
        mt_span *whole = used->joined_to;
        if (!whole) {
            take_out(spans, used);
            *gone = *used;
        }
        free(used);
        if (!whole)
            return true;
        used = whole;
    }
    return false;
}
