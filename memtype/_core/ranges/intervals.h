/* A set of intervals that may overlap. The caller embeds the nodes in its own structs and does the
 * locking; nothing here allocates. It is a treap ordered by start and then by end, in which each
 * node also knows the highest end in its subtree. Every operation takes logarithmic time. */
#ifndef MT_INTERVALS_H
#define MT_INTERVALS_H

#include "slab.h"

typedef struct mt_interval {
    uint64_t first, last; /* inclusive; not to be changed while the node is in a set */
    uint64_t highest_last;
    struct mt_interval *left, *right;
} mt_interval;

typedef struct {
    mt_interval *root;
} mt_intervals;

void mt_intervals_add(mt_intervals *set, mt_interval *node);
void mt_intervals_remove(mt_intervals *set, mt_interval *node);

/* The next node after `after` (NULL: the lowest) that starts at or before `starts_by` and ends at
 * or after `reaches`. `after` need not be in the set any more. */
mt_interval *mt_intervals_next(const mt_intervals *set, const mt_interval *after,
                               uint64_t starts_by, uint64_t reaches);

/* The lowest node that starts at or after `address`. */
mt_interval *mt_intervals_from(const mt_intervals *set, uint64_t address);

/* Visit the nodes that overlap, or that hold all of, [from, to]. The body may remove nodes. */
#define MT_EACH_OVERLAPPING(node, set, from, to) \
    for (mt_interval *node = NULL; (node = mt_intervals_next(set, node, to, from));)
#define MT_EACH_COVERING(node, set, from, to) MT_EACH_OVERLAPPING(node, set, to, from)

#define MT_CONTAINER(pointer, type, member) ((type *)((char *)(pointer) - offsetof(type, member)))

#endif
