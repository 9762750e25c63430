/* Counts how often each reason was given for not caching. It takes no lock. A reason is text that
 * lasts as long as the process, and reasons are compared by address. */
#ifndef MT_REASONS_H
#define MT_REASONS_H

#include "slab.h"

#define MT_MAX_REASONS 64

/* Starts out zeroed. The last row has no text, and counts the reasons that found no free row. */
typedef struct {
    struct {
        _Atomic(const char *) text;
        _Atomic uint64_t count;
    } rows[MT_MAX_REASONS + 1];
} mt_reasons;

static inline void mt_count_reason(mt_reasons *reasons, const char *text)
{
    unsigned row = 0;
    for (; row < MT_MAX_REASONS; row++) {
        const char *there = mt_load(reasons->rows[row].text);
        if (!there && atomic_compare_exchange_strong(&reasons->rows[row].text, &there, text))
            break;
        if (there == text)
            break;
    }
    atomic_fetch_add(&reasons->rows[row].count, 1);
}

#endif
