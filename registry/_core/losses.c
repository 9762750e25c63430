#include "losses.h"

static mt_interval *new_node(rg_registry *registry)
{
    mt_interval *node = registry->losses.free;
    mt_slab *slab = &registry->losses.slab;
    if (node) {
        registry->losses.free = node->left;
    } else if (mt_slab_reserve(slab, sizeof *node, 1)) {
        uint32_t index = mt_slab_take(slab);
        node = (mt_interval *)mt_slab_chunk(slab, index) + index % MT_CHUNK_ITEMS;
    }
    return node;
}

/* Removes from region->losses the ranges that overlap a span, and returns the span widened to cover
 * them. */
static rg_span remove_overlapping(rg_region *region, rg_span span)
{
    for (mt_interval *node;
         (node = mt_intervals_next(&region->losses, NULL, span.last, span.first));) {
        span.first = node->first < span.first ? node->first : span.first;
        span.last = node->last > span.last ? node->last : span.last;
        mt_intervals_remove(&region->losses, node);
        node->left = region->registry->losses.free;
        region->registry->losses.free = node;
    }
    return span;
}

void rg_free_losses(rg_region *region)
{
    if (region->losses.root)
        remove_overlapping(region, RG_EVERYWHERE);
}

void rg_add_loss(rg_region *region, rg_span lost)
{
    if (atomic_fetch_or(&region->state, RG_LOST) & RG_LOST && !region->losses.root)
        return;
    lost = remove_overlapping(region, lost);
    bool is_part = lost.first > region->first || lost.last < region->last;
    mt_interval *node = is_part ? new_node(region->registry) : NULL;
    if (node) {
        *node = (mt_interval){.first = lost.first, .last = lost.last};
        mt_intervals_add(&region->losses, node);
    } else {
        rg_free_losses(region);
    }
}

bool rg_has_loss(const rg_region *region, rg_span span)
{
    return mt_load(region->state) & RG_LOST &&
           (!region->losses.root ||
            mt_intervals_next(&region->losses, NULL, span.last, span.first));
}
