/* A B+tree from 64-bit keys to non-zero 32-bit values, with one writer at a time.
 *
 * mt_tree_floor may run at the same time as the writer. The call is then memory-safe and
 * terminates, but may return any value that was ever stored, a node's index, or 0. So the caller
 * must validate the result. */
#ifndef MT_TREE_H
#define MT_TREE_H

#include "slab.h"

#define MT_FANOUT 16
#define MT_MAX_HEIGHT 24

/* keys[i] is the least key under slots[i]. Unused places hold UINT64_MAX and 0. */
typedef struct {
    _Atomic uint64_t keys[MT_FANOUT];
    _Atomic uint32_t slots[MT_FANOUT];
} mt_node;

typedef struct {
    mt_node *node;
    unsigned at;
} mt_step;

/* Zeroed memory is an empty tree. */
typedef struct {
    _Atomic uint32_t root, height;
    mt_slab nodes;

    /* Only the writer uses the fields below. One change takes several searches, nearly always in
     * the same leaf, so the path to the most recent leaf is cached. That path is valid for the keys
     * from `low` up to `high`. */
    _Alignas(64) uint64_t low, high;
    mt_step path[MT_MAX_HEIGHT]; /* from the leaf to the root */
    uint32_t free, spare;        /* the list of released nodes, and its length */
} mt_tree;

/* The value at the greatest key <= `key`. If there is none, the value at the least key, or 0. */
uint32_t mt_tree_floor(mt_tree *tree, uint64_t key);

/* Only the writer may call the functions below. */

uint32_t mt_tree_seek(mt_tree *tree, uint64_t key); /* as mt_tree_floor */

/* The value at the least key > `key`, or 0. */
uint32_t mt_tree_above(mt_tree *tree, uint64_t key);

/* Makes room for `inserts` insertions, which then cannot fail. */
bool mt_tree_reserve(mt_tree *tree, uint32_t inserts);
void mt_tree_insert(mt_tree *tree, uint64_t key, uint32_t value); /* the key is absent */
void mt_tree_erase(mt_tree *tree, uint64_t key);                  /* the key is present */
void mt_tree_destroy(mt_tree *tree);

#endif
