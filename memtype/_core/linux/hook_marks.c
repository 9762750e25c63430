/* A tree of three levels with one bit for each "grain" of 4 KiB in its leaves. A node is allocated
 * when a page under it is first marked. Nodes are never freed, so a hook can follow any pointer
 * that it finds. */
#include "hook_marks.h"

#include <pthread.h>
#include <stdlib.h>

#define GRAIN_BITS 12
#define LEAF_WORDS 64
#define LEAF_GRAINS (64ull * LEAF_WORDS) /* 16 MiB, which is called a block */
#define FANOUT (1ull << 12)
#define BRANCH_GRAINS (LEAF_GRAINS * FANOUT) /* 64 GiB */
#define LARGEST_RANGE (1ull << 42)           /* the leaves for this range take 512 MiB */

typedef struct {
    _Atomic uint64_t words[LEAF_WORDS][MT_MARKS];
} leaf;

typedef struct {
    /* One bit for each block, so that a huge range is dealt with 64 blocks at a time. */
    struct {
        _Atomic uint64_t has_leaf;
        _Atomic uint64_t answered; /* the whole block has MT_MARK_ANSWER, whatever its leaf says */
    } groups[FANOUT / 64];
    _Atomic(void *) leaves[FANOUT];
} branch;

static _Atomic(void *) branches[FANOUT];
_Static_assert((BRANCH_GRAINS * FANOUT) << GRAIN_BITS == MT_USUAL_TOP, "the tree spans the space");

#define IN_LINE MT_IN_HOOK static inline __attribute__((always_inline))

IN_LINE uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }
IN_LINE uint64_t higher(uint64_t a, uint64_t b) { return a > b ? a : b; }
IN_LINE uint64_t next_multiple(uint64_t number, uint64_t of) { return number - number % of + of; }

/* The grains that a range touches, ignoring addresses above those that the tree covers. */
IN_LINE mt_range grains_of(mt_range range)
{
    uint64_t end = lower(range.end, MT_USUAL_TOP);
    return (mt_range){range.start >> GRAIN_BITS, (end + (1u << GRAIN_BITS) - 1) >> GRAIN_BITS};
}

/* The bits from `start` up to `end`, as a mask for the 64-bit word that holds bit `start`. */
IN_LINE uint64_t bits_from(uint64_t start, uint64_t end)
{
    uint64_t bits = ~0ull << start % 64;
    return end < next_multiple(start, 64) ? bits & ~(~0ull << end % 64) : bits;
}

/* A block is LEAF_GRAINS grains, and a group is 64 blocks. Returns a mask for the group that holds
 * `grains.start`, with a bit set for each block that lies wholly inside `grains`. */
IN_LINE uint64_t whole_blocks(mt_range grains)
{
    uint64_t first = (grains.start + LEAF_GRAINS - 1) / LEAF_GRAINS, end = grains.end / LEAF_GRAINS;
    bool any = first < end && first / 64 == grains.start / LEAF_GRAINS / 64;
    return any ? bits_from(first, end) : 0;
}

IN_LINE _Atomic uint64_t *word_of(leaf *bottom, uint64_t grain, unsigned mark)
{
    return &bottom->words[grain % LEAF_GRAINS / 64][mark];
}

/* Testing and clearing */

IN_LINE unsigned visit_leaf(leaf *bottom, mt_range grains, unsigned sets, bool clear)
{
    unsigned found = 0;
    for (uint64_t at = grains.start; at < grains.end; at = next_multiple(at, 64)) {
        uint64_t bits = bits_from(at, grains.end);
        for (unsigned rest = sets; rest; rest &= rest - 1) {
            _Atomic uint64_t *word = word_of(bottom, at, __builtin_ctz(rest));
            if (!(atomic_load(word) & bits))
                continue;
            found |= rest & -rest;
            if (clear)
                atomic_fetch_and(word, ~bits);
        }
    }
    return found;
}

/* Tests or clears the marks of `grains`, but stops at the end of the group of 64 blocks that holds
 * grains.start. */
IN_LINE unsigned visit_group(branch *middle, mt_range grains, unsigned sets, bool clear)
{
    uint64_t first_block = grains.start / LEAF_GRAINS;
    uint64_t touched = bits_from(first_block, (grains.end - 1) / LEAF_GRAINS + 1);
    __auto_type group = &middle->groups[first_block % FANOUT / 64];
    unsigned found = 0;
    if (sets & 1u << MT_MARK_ANSWER && atomic_load(&group->answered) & touched) {
        found = 1u << MT_MARK_ANSWER;
        if (clear)
            atomic_fetch_and(&group->answered, ~whole_blocks(grains));
    }
    for (uint64_t rest = atomic_load(&group->has_leaf) & touched; rest; rest &= rest - 1) {
        uint64_t block = first_block - first_block % 64 + __builtin_ctzll(rest);
        mt_range part = {higher(grains.start, block * LEAF_GRAINS),
                         lower(grains.end, (block + 1) * LEAF_GRAINS)};
        found |= visit_leaf(atomic_load(&middle->leaves[block % FANOUT]), part, sets, clear);
    }
    return found;
}

IN_LINE unsigned visit(mt_range range, unsigned sets, bool clear)
{
    unsigned found = 0;
    for (mt_range grains = grains_of(range); grains.start < grains.end;) {
        branch *middle = atomic_load(&branches[grains.start / BRANCH_GRAINS]);
        if (middle)
            found |= visit_group(middle, grains, sets, clear);
        grains.start = next_multiple(grains.start, middle ? 64 * LEAF_GRAINS : BRANCH_GRAINS);
    }
    return found;
}

MT_IN_HOOK unsigned mt_marks_test(unsigned sets, mt_range range)
{
    return range.end > MT_USUAL_TOP ? sets : visit(range, sets, false);
}

MT_IN_HOOK void mt_marks_clear(unsigned sets, mt_range range) { visit(range, sets, true); }

/* The first grain that has the mark or, if `marked` is false, that lacks it. Returns `grains.end`
 * if there is none. */
static uint64_t find(mt_mark mark, mt_range grains, bool marked)
{
    for (uint64_t at = grains.start; at < grains.end; at = next_multiple(at, 64)) {
        branch *middle = atomic_load(&branches[at / BRANCH_GRAINS]);
        leaf *bottom = middle ? atomic_load(&middle->leaves[at / LEAF_GRAINS % FANOUT]) : NULL;
        uint64_t word = bottom ? atomic_load(word_of(bottom, at, mark)) : 0;
        uint64_t found = bits_from(at, grains.end) & (marked ? word : ~word);
        if (found)
            return at - at % 64 + __builtin_ctzll(found);
    }
    return grains.end;
}

bool mt_marks_find_gap(mt_mark mark, mt_range range, mt_range *gap)
{
    mt_range grains = grains_of(range);
    uint64_t start = find(mark, grains, false);
    if (start == grains.end)
        return false;
    uint64_t end = find(mark, (mt_range){start + 1, grains.end}, true);
    *gap = (mt_range){start << GRAIN_BITS, end << GRAIN_BITS};
    return true;
}

/* Setting */

/* The node that `link` points to, made if need be. NULL if there is no memory. */
static void *node_at(_Atomic(void *) *link, size_t size)
{
    void *node = atomic_load(link);
    if (node)
        return node;
    void *made = calloc(1, size);
    if (!made || atomic_compare_exchange_strong(link, &node, made))
        return made;
    free(made);
    return node;
}

static void set_bits(_Atomic uint64_t *word, uint64_t bits)
{
    if ((atomic_load(word) & bits) != bits)
        atomic_fetch_or(word, bits);
}

static leaf *leaf_at(branch *middle, uint64_t grain)
{
    uint64_t index = grain / LEAF_GRAINS % FANOUT;
    leaf *bottom = node_at(&middle->leaves[index], sizeof(leaf));
    if (bottom)
        set_bits(&middle->groups[index / 64].has_leaf, 1ull << index % 64);
    return bottom;
}

static pthread_mutex_t setting = PTHREAD_MUTEX_INITIALIZER;
static void (*before_setting)(void);

void mt_marks_before_setting(void (*function)(void)) { before_setting = function; }

/* Sets a guard's mark. A mark that an event cleared must not be set again until every cache has
 * applied that event, which before_setting ensures. So this notes which marks are missing, calls
 * before_setting, and then sets only the marks that it noted. A mark that a later event clears
 * stays cleared. The lock keeps other threads from setting marks during these steps. */
static void set_for_guard(leaf *bottom, mt_mark mark, mt_range grains)
{
    uint64_t missing[LEAF_WORDS], any = 0, first = grains.start;
    if (find(mark, grains, false) == grains.end)
        return;
    pthread_mutex_lock(&setting);
    for (uint64_t at = first, i = 0; at < grains.end; at = next_multiple(at, 64), i++)
        any |= missing[i] = bits_from(at, grains.end) & ~atomic_load(word_of(bottom, at, mark));
    if (any && before_setting)
        before_setting();
    for (uint64_t at = first, i = 0; any && at < grains.end; at = next_multiple(at, 64), i++)
        set_bits(word_of(bottom, at, mark), missing[i]);
    pthread_mutex_unlock(&setting);
}

static void set_plainly(leaf *bottom, mt_mark mark, mt_range grains)
{
    for (uint64_t at = grains.start; at < grains.end; at = next_multiple(at, 64))
        set_bits(word_of(bottom, at, mark), bits_from(at, grains.end));
}

bool mt_marks_set(mt_mark mark, mt_range range)
{
    mt_range grains = grains_of(range);
    if (mark != MT_MARK_ANSWER && grains.end > grains.start + (LARGEST_RANGE >> GRAIN_BITS))
        return false;
    while (grains.start < grains.end) {
        uint64_t at = grains.start;
        branch *middle = node_at(&branches[at / BRANCH_GRAINS], sizeof(branch));
        if (!middle)
            return false;
        uint64_t blocks = mark == MT_MARK_ANSWER && !(at % LEAF_GRAINS) ? whole_blocks(grains) : 0;
        if (blocks) {
            set_bits(&middle->groups[at / LEAF_GRAINS % FANOUT / 64].answered, blocks);
            grains.start += __builtin_popcountll(blocks) * LEAF_GRAINS;
            continue;
        }
        leaf *bottom = leaf_at(middle, at);
        if (!bottom)
            return false;
        grains.start = lower(grains.end, next_multiple(at, LEAF_GRAINS));
        if (mark == MT_MARK_ANSWER || mark == MT_MARK_SEARCHED || mark == MT_MARK_SHARED)
            set_plainly(bottom, mark, (mt_range){at, grains.start});
        else
            set_for_guard(bottom, mark, (mt_range){at, grains.start});
    }
    return true;
}

static void in_child(void) { pthread_mutex_init(&setting, NULL); }

__attribute__((constructor)) static void watch_forks(void) { pthread_atfork(NULL, NULL, in_child); }
