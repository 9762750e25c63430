/* A local region may be wider than its request, so that later requests hit. But registering costs
 * time for each page, so every way of widening has a budget, and the total stays linear:
 *
 * - A GPU allocation is registered whole, because it is freed whole and holds nobody else's pages.
 * - Rows of one batch that touch share a region, unless they are separate arrays.
 * - When views of one buffer keep missing, their regions grow inside that buffer, until they cover
 *   twice the bytes requested from the buffer so far.
 * - Overlapping idle regions are merged when that saves pages. Each miss earns twice its own size
 *   as "credit". Unspent credit stays with the miss's region, and pays for a later merge. */
#include "plan.h"

#include "index.h"
#include "regions.h"

static uint64_t lower(uint64_t a, uint64_t b) { return a < b ? a : b; }
static uint64_t higher(uint64_t a, uint64_t b) { return a > b ? a : b; }
static uint64_t size_of(rg_span span) { return span.last - span.first + 1; }
static rg_span span_of(const rg_region *region) { return (rg_span){region->first, region->last}; }

static rg_span hull(rg_span a, rg_span b)
{
    return (rg_span){lower(a.first, b.first), higher(a.last, b.last)};
}

static rg_span clipped(rg_span span, rg_span bounds)
{
    return (rg_span){higher(span.first, bounds.first), lower(span.last, bounds.last)};
}

static bool same(rg_span a, rg_span b) { return a.first == b.first && a.last == b.last; }

/* A registrar with byte alignment still pins whole pages, so a local region may as well serve every
 * byte of those pages. */
static rg_span in_pages(const rg_registry *registry, rg_span span)
{
    const uint64_t page = 4096; /* no system has smaller pages */
    uint64_t alignment = registry->registrar.alignment;
    bool may = alignment < page && page % alignment == 0 && !registry->settings.holds_owner &&
               !(registry->registrar.flags & (MEMTYPE_EXACT | MEMTYPE_NO_OVERLAP));
    return rg_rounded(span, may ? page : alignment);
}

/* The size of the largest region that is worth making wider than asked. */
static uint64_t widest(const rg_registry *registry)
{
    const rg_settings *settings = &registry->settings;
    uint64_t limit = settings->most_locked;
    /* A region over the idle limits would be evicted at its release, so widening it is wasted. With
     * `holds_owner`, those limits do not matter: a region can be idle only under a keep, where they
     * do not apply. */
    if (!settings->holds_owner)
        limit = lower(limit, lower(settings->most_idle.bytes, settings->most_idle.memory));
    return registry->registrar.max_size ? lower(limit, registry->registrar.max_size) : limit;
}

static bool fits(const rg_registry *registry, rg_span span)
{
    return size_of(rg_aligned(registry, span)) - 1 < widest(registry);
}

/* Moves the end of `span` up towards `last`, as far as fits. */
static rg_span stretched(const rg_registry *registry, rg_span span, uint64_t last)
{
    uint64_t start = rg_aligned(registry, span).first, room = widest(registry);
    room -= room % registry->registrar.alignment;
    if (room && last - start >= room)
        last = start + room - 1;
    return (rg_span){span.first, room ? higher(span.last, last) : span.last};
}

/* Growth inside a buffer */

static rg_owner *owner_of(rg_registry *registry, rg_span span)
{
    uint64_t hash = (span.first ^ span.last << 1) * 0x9e3779b97f4a7c15ull;
    rg_owner *owner = &registry->owners[hash >> (64 - RG_OWNER_BITS)];
    if (!same(owner->span, span))
        *owner = (rg_owner){.span = span};
    return owner;
}

/* Returns a region that contains this address, or NULL. Also adds to owner->asked the bytes that
 * hits have requested from that region, unless an earlier call has counted them. Over its whole
 * life, a region adds no more than its own size. */
static rg_region *credit_neighbour(rg_registry *registry, rg_owner *owner, uint64_t address)
{
    mt_interval *node = mt_intervals_next(&registry->sets[RG_LOCAL], NULL, address, address);
    if (!node)
        return NULL;
    rg_region *region = MT_CONTAINER(node, rg_region, place);
    uint64_t asked = lower(mt_load(region->growth.asked), size_of(span_of(region)));
    owner->asked += asked - lower(asked, region->growth.counted);
    region->growth.counted = higher(asked, region->growth.counted);
    return region;
}

static rg_span grown(rg_registry *registry, rg_owner *owner, rg_span span, rg_span whole)
{
    rg_region *below =
        span.first > whole.first ? credit_neighbour(registry, owner, span.first - 1) : NULL;
    rg_region *above =
        span.last < whole.last ? credit_neighbour(registry, owner, span.last + 1) : NULL;
    uint64_t shared = (below ? lower(below->last, span.last) + 1 - span.first : 0) +
                      (above ? span.last + 1 - higher(above->first, span.first) : 0);
    owner->covered += size_of(span) - lower(shared, size_of(span));
    if (!owner->spent) /* a single view says nothing about the rest of the buffer */
        return span;
    /* Register the whole buffer once half of it has been asked for, or once the separate
     * registrations inside it add up to its size. */
    uint64_t allowed = 2 * owner->asked, spent = owner->spent + size_of(span);
    bool whole_fits = fits(registry, whole);
    if (whole_fits && higher(allowed, spent) >= size_of(whole))
        return whole;
    if (!below == !above || allowed <= owner->covered)
        return span;

    /* There is a region on one side only, so the program is probably working through the buffer
     * away from that side. Extend the new region in the same direction. */
    uint64_t ahead =
        lower(allowed - owner->covered, whole_fits ? size_of(whole) - spent : UINT64_MAX);
    ahead -= ahead % registry->registrar.alignment;
    rg_span longer = {span.first - lower(ahead, span.first - whole.first), span.last};
    if (below)
        longer = stretched(registry, span, span.last + lower(ahead, whole.last - span.last));
    else if (!fits(registry, longer))
        return span;
    owner->covered += size_of(longer) - size_of(span);
    return longer;
}

/* Merging */

static bool is_alike(const rg_region *region, const rg_request *request, const rg_plan *plan)
{
    const memtype_info *a = rg_cache->kind(region->answer.kind),
                       *b = rg_cache->kind(request->answer.kind);
    return region->keep_id == (plan->keep ? plan->keep->id : 0) &&
           (a == b || (a->type == b->type && a->device == b->device && a->backend && b->backend &&
                       !__builtin_strcmp(a->backend, b->backend)));
}

static void merge(rg_registry *registry, const rg_request *request, rg_plan *plan)
{
    rg_region **idle = plan->merged;
    unsigned count = 0, seen = 0;
    MT_EACH_OVERLAPPING(node, &registry->sets[RG_LOCAL], plan->span.first, plan->span.last) {
        rg_region *region = MT_CONTAINER(node, rg_region, place);
        if (seen++ == RG_MOST_MERGED)
            break;
        if (!(mt_load(region->state) & RG_REFERENCES) && is_alike(region, request, plan))
            idle[count++] = region;
    }
    while (count) {
        rg_span all = plan->span;
        uint64_t apart = size_of(all), credit = 2 * apart;
        unsigned largest = 0, grants = plan->grants;
        for (unsigned i = 0; i < count; i++) {
            all = hull(all, span_of(idle[i]));
            apart += size_of(span_of(idle[i]));
            credit += idle[i]->growth.credit;
            grants |= idle[i]->grants & RG_LOCAL_BITS;
            largest = idle[i]->nbytes > idle[largest]->nbytes ? i : largest;
        }
        uint64_t joined = size_of(all);
        if (joined <= credit && joined <= apart - apart / 4 && fits(registry, all)) {
            plan->span = all;
            plan->grants = (grants & RG_LOCAL_BITS) == RG_LOCAL_BITS ? grants | RG_MOST : grants;
            plan->credit = credit - joined;
            plan->merged_count = count;
            return;
        }
        idle[largest] = idle[--count]; /* merging the smaller ones may still pay */
    }
}

/* The plan */

/* Extends the region over its whole keep or array. Where regions must not overlap, a later request
 * for nearby bytes might be unable to get a region of its own, so this region must cover them. */
static void cover_whole(rg_registry *registry, const rg_request *request, rg_span bounds,
                        rg_plan *plan)
{
    rg_span whole = plan->keep            ? bounds
                    : request->owner.last ? clipped(hull(request->owner, plan->span), bounds)
                                          : plan->span;
    uint64_t most = registry->registrar.max_size;
    if (!most || size_of(rg_aligned(registry, whole)) <= most)
        plan->span = whole;
}

/* Extends the region over the rows of the batch that touch the request. Separate arrays are freed
 * separately, so an array's region stays inside that array. */
static void cover_run(rg_registry *registry, const rg_request *request, rg_span bounds,
                      rg_plan *plan)
{
    uint64_t last = request->run_last;
    if (request->array && !plan->keep)
        last = lower(last, request->owner.last);
    /* A row that asked for default access and was granted only READ lies in read-only memory. Do
     * not extend its region over the other rows, which may be writable. */
    if (last > plan->span.last && plan->grants != (RG_MOST | MEMTYPE_READ))
        plan->span = stretched(registry, plan->span,
                               lower(in_pages(registry, (rg_span){last, last}).last, bounds.last));
}

static void grow_or_merge(rg_registry *registry, const rg_request *request, rg_span bounds,
                          bool may_merge, rg_plan *plan)
{
    const rg_span before = plan->span, asked = {request->first, request->last};
    bool is_view = request->owner.last && !same(request->owner, asked);
    rg_owner *owner = is_view ? owner_of(registry, request->owner) : NULL;
    if (owner) {
        rg_span whole = clipped(hull(request->owner, before), bounds);
        owner->asked += size_of(asked);
        plan->span = grown(registry, owner, before, whole);
        if (same(plan->span, whole)) {
            *owner = (rg_owner){.span = owner->span};
            owner = NULL;
        }
    }
    if (may_merge && same(plan->span, before))
        merge(registry, request, plan);
    if (owner)
        owner->spent += size_of(plan->span);
    plan->speculative |= !same(plan->span, before) || plan->merged_count;
}

static void widen(rg_registry *registry, const rg_request *request, rg_span bounds, rg_width width,
                  rg_plan *plan)
{
    const memtype_info *info = rg_cache->kind(request->answer.kind);
    const rg_span narrow = plan->span;
    bool is_exact = registry->registrar.flags & MEMTYPE_EXACT;
    /* With `holds_owner`, a region may cover only memory that a lease keeps alive. A lease on an
     * array keeps that array alive, so the region can extend within it. A lease on a bare address
     * keeps nothing alive, so its region is not widened. */
    if (registry->settings.holds_owner && !plan->keep) {
        if (request->array)
            cover_run(registry, request, bounds, plan);
        return;
    }
    if (is_exact && !registry->settings.holds_owner)
        return;
    bool is_allocation = info->type == MEMTYPE_DEVICE || info->origin == MEMTYPE_ORIGIN_VMM;
    if (is_allocation && request->answer.size && fits(registry, bounds))
        plan->span = bounds;
    if (is_exact || rg_forbids_overlap(registry))
        cover_whole(registry, request, bounds, plan);
    plan->speculative = !same(plan->span, narrow);
    if (is_exact)
        return;
    cover_run(registry, request, bounds, plan);
    plan->credit = size_of(plan->span);
    bool is_alone = request->alone_at && same(plan->span, narrow);
    if (!rg_forbids_overlap(registry))
        grow_or_merge(registry, request, bounds, width == RG_WIDEST && !is_alone, plan);
}

void rg_make_plan(rg_registry *registry, const rg_request *request, unsigned grants, rg_width width,
                  rg_plan *out)
{
    rg_span asked = {request->first, request->last};
    mt_interval *kept = mt_intervals_next(&registry->keeps.live, NULL, asked.first, asked.last);
    const mt_answer *answer = &request->answer;

    /* The region must stay inside the memory that the cache's answer describes, and inside its
     * keep. */
    rg_span bounds = kept ? (rg_span){kept->first, kept->last} : RG_EVERYWHERE;
    if (answer->size)
        bounds =
            clipped(bounds, hull(asked, (rg_span){answer->base, answer->base + answer->size - 1}));
    /* A publication's key must not give peers access to the rest of a pool. */
    if ((!answer->size && !kept) || request->publish)
        bounds = asked;

    bool has_key = rg_key_bits(registry, grants);
    rg_span narrow =
        clipped(has_key ? rg_aligned(registry, asked) : in_pages(registry, asked), bounds);
    if (registry->registrar.max_size &&
        size_of(rg_aligned(registry, narrow)) > registry->registrar.max_size)
        narrow = asked;
    out->span = narrow;
    out->grants = grants;
    out->credit = size_of(narrow);
    out->keep = kept ? MT_CONTAINER(kept, rg_keep, place) : NULL;
    out->merged_count = 0;
    out->speculative = false;
    if (width != RG_NARROW && !has_key)
        widen(registry, request, bounds, width, out);
    out->wide = !same(out->span, narrow) || out->grants != grants;
}

void rg_plan_failed(rg_registry *registry, rg_request *request)
{
    request->run_last = 0;
    if (request->owner.last)
        *owner_of(registry, request->owner) = (rg_owner){.span = request->owner};
}

bool rg_absorb(rg_region *region, rg_chain *chain)
{
    rg_registry *registry = region->registry;
    mt_intervals *set = &registry->sets[RG_LOCAL];
    /* Counts the overlapping regions that stay. There can be any number of them, so the search
     * stops at RG_MOST_MERGED. */
    unsigned passed_over = 0;
    uint64_t absorbed = 0;
    for (mt_interval *node = mt_intervals_from(set, region->first);
         node && node->first <= region->last && passed_over < RG_MOST_MERGED;
         node = mt_intervals_next(set, node, region->last, 0)) {
        rg_region *other = MT_CONTAINER(node, rg_region, place);
        if (other != region && other->last <= region->last && other->keep_id == region->keep_id &&
            !(other->grants & ~region->grants)) {
            rg_note_shortcut(region, other->first, other->grants & RG_MOST);
            rg_retire(other, chain);
            absorbed++;
        } else {
            passed_over++;
        }
    }
    registry->stats.counts.merges += absorbed;
    return absorbed;
}
