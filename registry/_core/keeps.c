#include "keeps.h"

#include <stdlib.h>

#include "regions.h"

static void outdate_regions(rg_keep *keep, const rg_span *lost, rg_chain *chain)
{
    RG_EACH_KEPT(node, keep)
        rg_outdate(MT_CONTAINER(node, rg_region, place), lost, chain);
}

void rg_end_keep(rg_keep *keep, const rg_span *lost, rg_chain *chain)
{
    rg_registry *registry = keep->registry;
    outdate_regions(keep, lost, chain);
    if (!keep->live)
        return;
    keep->live = false;
    mt_intervals_remove(&registry->keeps.live, &keep->place);
    registry->swept.keep_count -= !rg_is_alone(&keep->sweep);
    rg_list_remove(&keep->sweep);
}

static void hear(void *context, mt_news news, uint64_t first, uint64_t last)
{
    rg_keep *keep = context;
    if (rg_is_inherited(keep->registry))
        return;
    rg_lock(keep->registry);
    keep->freed |= news != MT_PAGES_DOUBTED;
    if (keep->freed)
        rg_end_keep(keep, news == MT_PAGES_DOUBTED ? NULL : &(rg_span){first, last}, NULL);
    else /* the keep stays in force, but its regions must be registered again */
        outdate_regions(keep, NULL, NULL);
    rg_unlock(keep->registry);
}

static void free_keep(rg_keep *keep)
{
    rg_cache->release(keep->guard);
    rg_cache->release(keep->watch);
    free(keep);
}

/* Takes keep->guard last, after identifying the memory and taking keep->watch. Those two steps
 * remove stale entries from the cache. If keep->guard already existed, such a removal would look
 * like a free and would end the keep. */
static bool watch(rg_keep *keep, rg_span span, rg_call *call)
{
    memtype_cache *cache = keep->registry->cache;
    struct _object *error = NULL;
    const char *reason;
    mt_answer answer;
    if (!rg_ask_cache(keep->registry, span, &answer, call))
        return false;
    int type = rg_cache->kind(answer.kind)->type;
    int status =
        rg_cache->vouch(cache, span.first, span.last, &(mt_guard_terms){.skip_files = true},
                        &keep->watch, &reason, &error);
    if (status < 0)
        return rg_fail_with_status(call, status, error);
    keep->guard = rg_cache->guard_for_keep(cache, span.first, span.last, rg_is_host(type),
                                           &(mt_guard_terms){.notify = hear, .context = keep});
    return keep->guard || rg_fail_with_status(call, MEMTYPE_NO_MEMORY, NULL);
}

rg_keep *rg_new_keep(rg_registry *registry, rg_span span, rg_call *call)
{
    static _Atomic uint64_t last_id;
    if (!rg_require_open(registry, call))
        return NULL;
    rg_keep *keep = malloc(sizeof *keep);
    if (!keep)
        return rg_fail_with_status(call, MEMTYPE_NO_MEMORY, NULL), NULL;
    *keep = (rg_keep){.place = {span.first, span.last},
                      .registry = registry,
                      .id = atomic_fetch_add(&last_id, 1) + 1,
                      .users = 1};
    rg_list_init(&keep->link);
    rg_list_init(&keep->sweep);
    bool made = watch(keep, span, call);
    rg_lock(registry);
    if ((made = made && rg_require_open(registry, call))) {
        rg_list_move(&registry->keeps.all, &keep->link);
        if ((keep->live = !keep->freed))
            mt_intervals_add(&registry->keeps.live, &keep->place);
        if (keep->live && keep->watch && rg_cache->traits(keep->watch) & MT_ENDS_SILENTLY) {
            rg_list_move(&registry->swept.keeps, &keep->sweep);
            registry->swept.keep_count++;
        }
    }
    rg_unlock(registry);
    if (!made)
        free_keep(keep);
    return made ? keep : NULL;
}

void rg_drop_keep(rg_keep *keep)
{
    rg_registry *registry = keep->registry;
    rg_lock(registry);
    bool unused = !--keep->users;
    if (unused)
        rg_list_remove(&keep->link);
    rg_unlock(registry);
    if (unused)
        free_keep(keep);
}
