/* A "kind" is everything in an answer but its bounds. Kinds are interned for the life of the
 * process, so that a record needs only a small number to describe its memory. */
#ifndef MT_KINDS_H
#define MT_KINDS_H

#include "memtype.h"
#include "ranges/slab.h"

#define MT_MAX_KINDS 65536u

typedef struct {
    _Alignas(64) memtype_info info;
    _Atomic int state;
    struct _object *object; /* the MemInfo to copy from; under the GIL */
} mt_kind;

extern mt_kind mt_kinds[MT_MAX_KINDS] __attribute__((visibility("hidden")));

/* Returns the kind's number, or 0 if there is no room. It takes no lock. */
uint32_t mt_kind_intern(const memtype_info *info);

#endif
