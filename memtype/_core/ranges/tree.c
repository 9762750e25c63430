#include "tree.h"

mt_inline mt_node *node_at(mt_tree *tree, uint32_t index)
{
    return (mt_node *)mt_slab_chunk(&tree->nodes, index) + index % MT_CHUNK_ITEMS;
}

/* The last place whose key is <= `key`, or 0: two rounds of three comparisons, and no branch. */
mt_inline unsigned search(mt_node *node, uint64_t key)
{
    unsigned at = 4u * ((mt_load(node->keys[4]) <= key) + (mt_load(node->keys[8]) <= key) +
                        (mt_load(node->keys[12]) <= key));
    at += (mt_load(node->keys[at + 1]) <= key) + (mt_load(node->keys[at + 2]) <= key) +
          (mt_load(node->keys[at + 3]) <= key);
    /* Unused places hold the key UINT64_MAX too, so step back over them. */
    if (mt_unlikely(key == UINT64_MAX))
        while (at && !mt_load(node->slots[at]))
            at--;
    return at;
}

mt_inline unsigned length(mt_node *node)
{
    unsigned at =
        4u * (!!mt_load(node->slots[4]) + !!mt_load(node->slots[8]) + !!mt_load(node->slots[12]));
    return at + !!mt_load(node->slots[at]) + !!mt_load(node->slots[at + 1]) +
           !!mt_load(node->slots[at + 2]) + !!mt_load(node->slots[at + 3]);
}

uint32_t mt_tree_floor(mt_tree *tree, uint64_t key)
{
    uint32_t index = mt_load(tree->root);
    for (uint32_t levels = mt_load(tree->height); levels && index; levels--) {
        /* If a writer is at work, `index` may be a leaf's value and not a node's index. So its
         * chunk may not exist. */
        mt_node *chunk = mt_slab_chunk(&tree->nodes, index);
        if (mt_unlikely(!chunk))
            return 0;
        mt_node *node = chunk + index % MT_CHUNK_ITEMS;
        __builtin_prefetch(node->slots);
        index = mt_load(node->slots[search(node, key)]);
    }
    return index;
}

static void find_leaf(mt_tree *tree, uint64_t key)
{
    uint64_t low = 0, high = UINT64_MAX;
    mt_node *node = node_at(tree, mt_load(tree->root));
    for (unsigned level = mt_load(tree->height) - 1; level; level--) {
        __builtin_prefetch(node->slots);
        unsigned at = search(node, key);
        tree->path[level] = (mt_step){node, at};
        uint64_t here = mt_load(node->keys[at]), next = mt_load(node->keys[(at + 1) % MT_FANOUT]);
        low = here;
        high = at + 1 < MT_FANOUT && next < high ? next : high;
        node = node_at(tree, mt_load(node->slots[at]));
    }
    __builtin_prefetch(node->slots);
    tree->path[0].node = node;
    tree->low = low;
    tree->high = high;
}

/* Fills the path, and returns the height. */
mt_inline unsigned descend(mt_tree *tree, uint64_t key)
{
    unsigned height = mt_load(tree->height);
    if (!height)
        return 0;
    if (key < tree->low || key >= tree->high)
        find_leaf(tree, key);
    tree->path[0].at = search(tree->path[0].node, key);
    return height;
}

/* Forgets the cached path. Call it when the keys that lead to a leaf change. */
mt_inline void lose_path(mt_tree *tree) { tree->high = 0; }

uint32_t mt_tree_seek(mt_tree *tree, uint64_t key)
{
    return descend(tree, key) ? mt_load(tree->path[0].node->slots[tree->path[0].at]) : 0;
}

uint32_t mt_tree_above(mt_tree *tree, uint64_t key)
{
    mt_step *path = tree->path;
    unsigned height = descend(tree, key);
    for (unsigned level = 0; level < height; level++) {
        mt_node *node = path[level].node;
        unsigned at = path[level].at + (mt_load(node->keys[path[level].at]) <= key);
        uint32_t index = at < MT_FANOUT ? mt_load(node->slots[at]) : 0;
        if (index) {
            while (level--)
                index = mt_load(node_at(tree, index)->slots[0]);
            return index;
        }
    }
    return 0;
}

mt_inline void put(mt_node *node, unsigned at, uint64_t key, uint32_t value)
{
    mt_store(node->keys[at], key);
    mt_store(node->slots[at], value);
}

mt_inline void copy(mt_node *to, unsigned at, mt_node *from, unsigned source)
{
    put(to, at, mt_load(from->keys[source]), mt_load(from->slots[source]));
}

static void clear_from(mt_node *node, unsigned at)
{
    for (; at < MT_FANOUT; at++)
        put(node, at, UINT64_MAX, 0);
}

static uint32_t new_node(mt_tree *tree)
{
    uint32_t index = tree->free;
    if (index) {
        tree->free = mt_load(node_at(tree, index)->slots[0]);
        tree->spare--;
    } else {
        index = mt_slab_take(&tree->nodes);
    }
    clear_from(node_at(tree, index), 0);
    lose_path(tree);
    return index;
}

static void release_node(mt_tree *tree, uint32_t index)
{
    mt_store(node_at(tree, index)->slots[0], tree->free);
    tree->free = index;
    tree->spare++;
    lose_path(tree);
}

bool mt_tree_reserve(mt_tree *tree, uint32_t inserts)
{
    uint32_t tallest = mt_load(tree->height) + inserts;
    return tallest <= MT_MAX_HEIGHT &&
           (tree->spare >= inserts * tallest ||
            mt_slab_reserve(&tree->nodes, sizeof(mt_node), inserts * tallest));
}

/* Copies the least key of the node at path[level] into that node's ancestors. */
static void update_least(mt_tree *tree, unsigned level, unsigned height)
{
    mt_step *path = tree->path;
    uint64_t key = mt_load(path[level].node->keys[0]);
    lose_path(tree);
    while (++level < height) {
        mt_store(path[level].node->keys[path[level].at], key);
        if (path[level].at)
            break;
    }
}

static void put_between(mt_node *node, unsigned at, uint64_t key, uint32_t value)
{
    for (unsigned i = length(node); i > at; i--)
        copy(node, i, node, i - 1);
    put(node, at, key, value);
}

static void set_root(mt_tree *tree, uint32_t root, unsigned height)
{
    mt_store(tree->root, root);
    mt_store(tree->height, height);
}

void mt_tree_insert(mt_tree *tree, uint64_t key, uint32_t value)
{
    mt_step *path = tree->path;
    unsigned height = descend(tree, key);
    for (unsigned level = 0; level < height; level++) {
        mt_node *node = path[level].node;
        unsigned at = path[level].at + (mt_load(node->keys[path[level].at]) < key);
        uint32_t sibling = 0;
        if (mt_load(node->slots[MT_FANOUT - 1])) {
            /* Allocators hand out rising or falling addresses, so most insertions are at one end of
             * a node. Splitting evenly there would leave every node half empty. */
            unsigned kept = at == MT_FANOUT ? MT_FANOUT - 3 : at <= 1 ? 3 : MT_FANOUT / 2;
            sibling = new_node(tree);
            mt_node *right = node_at(tree, sibling);
            for (unsigned i = kept; i < MT_FANOUT; i++)
                copy(right, i - kept, node, i);
            clear_from(node, kept);
            if (at > kept) {
                node = right;
                at -= kept;
            }
        }
        put_between(node, at, key, value);
        if (!at)
            update_least(tree, level, height);
        if (!sibling)
            return;
        key = mt_load(node_at(tree, sibling)->keys[0]);
        value = sibling;
    }
    uint32_t root = new_node(tree);
    if (height)
        put(node_at(tree, root), 0, mt_load(path[height - 1].node->keys[0]), mt_load(tree->root));
    put(node_at(tree, root), height != 0, key, value);
    set_root(tree, root, height + 1);
}

/* Moves the child at `at` + 1 into the child at `at`, if that leaves room to spare. */
static bool merge(mt_tree *tree, mt_node *parent, unsigned at)
{
    if (at + 1 >= MT_FANOUT || !mt_load(parent->slots[at + 1]))
        return false;
    mt_node *left = node_at(tree, mt_load(parent->slots[at]));
    mt_node *right = node_at(tree, mt_load(parent->slots[at + 1]));
    unsigned kept = length(left), moved = length(right);
    if (kept + moved > MT_FANOUT * 3 / 4)
        return false;
    for (unsigned i = 0; i < moved; i++)
        copy(left, kept + i, right, i);
    return true;
}

void mt_tree_erase(mt_tree *tree, uint64_t key)
{
    mt_step *path = tree->path;
    unsigned height = descend(tree, key);
    for (unsigned level = 0; level < height; level++) {
        mt_node *node = path[level].node;
        unsigned left = length(node) - 1;
        for (unsigned i = path[level].at; i < left; i++)
            copy(node, i, node, i + 1);
        put(node, left, UINT64_MAX, 0);
        if (left && !path[level].at)
            update_least(tree, level, height);
        if (left > MT_FANOUT / 4 || level + 1 == height)
            break;
        /* Go up a level only if the parent loses a child: either this node is empty, or two
         * siblings have merged. */
        mt_step *up = &path[level + 1];
        if (left && merge(tree, up->node, up->at))
            up->at++;
        else if (left && !(up->at && merge(tree, up->node, up->at - 1)))
            break;
        release_node(tree, mt_load(up->node->slots[up->at]));
    }
    while (height) {
        uint32_t root = mt_load(tree->root);
        uint32_t only = mt_load(node_at(tree, root)->slots[0]);
        if (mt_load(node_at(tree, root)->slots[1]) || (only && height == 1))
            break;
        height = only ? height - 1 : 0;
        set_root(tree, only, height);
        release_node(tree, root);
    }
}

void mt_tree_destroy(mt_tree *tree) { mt_slab_destroy(&tree->nodes, sizeof(mt_node)); }
