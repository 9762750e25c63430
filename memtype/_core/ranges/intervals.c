#include "intervals.h"

/* A treap is balanced if priorities are random. A hash of the node's address will do. */
static uint64_t priority(const mt_interval *node)
{
    uint64_t hash = (uintptr_t)node * 0x9e3779b97f4a7c15ull;
    return (hash ^ hash >> 32) * 0xd6e8feb86659fd93ull;
}

/* Equal intervals are ordered by their nodes' addresses, so that each node has exactly one
 * place. */
static bool before(const mt_interval *a, const mt_interval *b)
{
    if (mt_likely(a->first != b->first))
        return a->first < b->first;
    return a->last != b->last ? a->last < b->last : (uintptr_t)a < (uintptr_t)b;
}

mt_inline mt_interval **side_for(const mt_interval *node, mt_interval *tree)
{
    return before(node, tree) ? &tree->left : &tree->right;
}

static mt_interval *updated(mt_interval *node)
{
    node->highest_last = node->last;
    if (node->left && node->left->highest_last > node->highest_last)
        node->highest_last = node->left->highest_last;
    if (node->right && node->right->highest_last > node->highest_last)
        node->highest_last = node->right->highest_last;
    return node;
}

static void split(mt_interval *tree, const mt_interval *at, mt_interval **low, mt_interval **high)
{
    if (!tree) {
        *low = *high = NULL;
    } else if (before(tree, at)) {
        split(tree->right, at, &tree->right, high);
        *low = updated(tree);
    } else {
        split(tree->left, at, low, &tree->left);
        *high = updated(tree);
    }
}

static mt_interval *joined(mt_interval *low, mt_interval *high)
{
    if (!low || !high)
        return low ? low : high;
    if (priority(low) > priority(high)) {
        low->right = joined(low->right, high);
        return updated(low);
    }
    high->left = joined(low, high->left);
    return updated(high);
}

void mt_intervals_add(mt_intervals *set, mt_interval *node)
{
    mt_interval **link = &set->root;
    for (uint64_t own = priority(node); *link && priority(*link) > own;) {
        if ((*link)->highest_last < node->last)
            (*link)->highest_last = node->last;
        link = side_for(node, *link);
    }
    split(*link, node, &node->left, &node->right);
    *link = updated(node);
}

static mt_interval *without(mt_interval *tree, mt_interval *node)
{
    if (tree == node)
        return joined(node->left, node->right);
    mt_interval **side = side_for(node, tree);
    *side = without(*side, node);
    return tree->highest_last == node->last ? updated(tree) : tree;
}

void mt_intervals_remove(mt_intervals *set, mt_interval *node)
{
    /* Removing the node cannot change the `highest_last` of a subtree in which another interval
     * ends later. So walk down past such subtrees, and update only from there on. */
    mt_interval **link = &set->root;
    while (*link != node && (*link)->highest_last > node->last)
        link = side_for(node, *link);
    *link = without(*link, node);
}

mt_inline bool has_reach(const mt_interval *tree, uint64_t reaches)
{
    return tree && tree->highest_last >= reaches;
}

static mt_interval *lowest(mt_interval *tree, uint64_t starts_by, uint64_t reaches)
{
    while (has_reach(tree, reaches)) {
        if (tree->first > starts_by || has_reach(tree->left, reaches))
            tree = tree->left;
        else if (tree->last >= reaches)
            return tree;
        else
            tree = tree->right;
    }
    return NULL;
}

mt_interval *mt_intervals_next(const mt_intervals *set, const mt_interval *after,
                               uint64_t starts_by, uint64_t reaches)
{
    if (!after)
        return lowest(set->root, starts_by, reaches);
    /* On the way down to `after`, find the lowest later node that reaches far enough, either itself
     * or in its right subtree. */
    mt_interval *later = NULL;
    for (mt_interval *tree = set->root; has_reach(tree, reaches);) {
        bool is_later = before(after, tree);
        if (is_later && (tree->last >= reaches || has_reach(tree->right, reaches)))
            later = tree;
        tree = is_later ? tree->left : tree->right;
    }
    if (!later || later->first > starts_by)
        return NULL;
    return later->last >= reaches ? later : lowest(later->right, starts_by, reaches);
}

mt_interval *mt_intervals_from(const mt_intervals *set, uint64_t address)
{
    mt_interval *found = NULL;
    for (mt_interval *tree = set->root; tree;) {
        if (tree->first >= address)
            found = tree;
        tree = tree->first >= address ? tree->left : tree->right;
    }
    return found;
}
