/* Which addresses the userfaultfd source must keep watching. Callers must hold mt_userfaultfd_lock
 * for every call.
 *
 * A span is a range that some watches rely on. Spans never overlap: where a new mapping reaches
 * into several, those spans are joined, and the joined span lasts until the last of their uses
 * ends. */
#ifndef MT_USERFAULTFD_SPANS_H
#define MT_USERFAULTFD_SPANS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A hit may call mt_userfaultfd_settle, which waits for every unmap on the watch's descriptor, even
 * one of unrelated memory. So spans are spread over several descriptors, and a busy malloc arena
 * holds up only the hits that share its descriptor. */
#define MT_USERFAULTFD_DESCRIPTORS 8

typedef struct mt_span {
    uint64_t first, last;
    unsigned descriptor; /* the one to try first when registering a mapping in this span */
    size_t uses;
    bool covers_answers; /* whether `detect` relies on the span; that counts as one use */
    /* Set once this span is merged into another. This span then counts as one use of the other. */
    struct mt_span *joined_to;
} mt_span;

/* Zeroed memory is an empty set. */
typedef struct {
    void *tree; /* tsearch's */
    size_t by_descriptor[MT_USERFAULTFD_DESCRIPTORS];
} mt_spans;

/* Some span that overlaps the range, or NULL. It calls no allocator. */
mt_span *mt_spans_find(const mt_spans *spans, uint64_t first, uint64_t last);

/* Returns a span that covers the range, and adds one use to it. It makes, extends or joins spans as
 * needed. Returns NULL if there is no memory. */
mt_span *mt_spans_use(mt_spans *spans, uint64_t first, uint64_t last);

/* Ends one use. If that takes a span out of the set, returns true with a copy of it in `gone`. */
bool mt_spans_release(mt_spans *spans, mt_span *used, mt_span *gone);

#endif
