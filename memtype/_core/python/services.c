/* The functions behind cache/services.h. */
#include "binding.h"
#include "buffer_services.h"
#include "linux/prefault.h"

static uint64_t sync_for_guards(mt_cache *cache)
{
    uint64_t count = mt_load(mt_events.guard_event_count);
    mt_cache_catch_up(cache);
    return count;
}

/* Finds the type of the memory that a registry is about to register. It passes MT_HELD_ADDRESS, so
 * the cache does not ask the kernel whether the address is still mapped. That is safe because
 * whoever registers memory must keep it mapped. Besides, the registry next takes a guard, which
 * does query the mapping. */
static int identify(mt_cache *cache, uint64_t first, uint64_t last, mt_answer *out,
                    PyObject **error)
{
    mt_entry entry;
    *error = NULL;
    if (mt_cache_hit(cache, first, last, MT_HELD_ADDRESS, &entry)) {
        mt_count(&cache->counters, MT_TALLY(entry.value));
    } else if (!mt_cache_miss(cache, first, last, MT_HELD_ADDRESS, &entry)) {
        int status = mt_detect_in_python(cache, first, last, MT_HELD_ADDRESS, out, error, error);
        return !status && *error ? MEMTYPE_NONE : status;
    }
    *out = mt_answer_from(&entry);
    return mt_kinds[out->kind].info.type == MEMTYPE_UNKNOWN ? MEMTYPE_NONE : MEMTYPE_OK;
}

static const memtype_info *kind(uint32_t number) { return &mt_kinds[number].info; }

static unsigned traits(const mt_guard *guard) { return guard->traits; }

static const mt_buffer_services buffers = {mt_buffer_read, mt_buffer_whole, mt_buffer_in_place,
                                           mt_segments_source, mt_wait};

const mt_services mt_services_for_registry = {
    .guard_event_count = &mt_events.guard_event_count,
    .sync = sync_for_guards,
    .identify = identify,
    .kind = kind,
    .readonly = mt_cache_readonly,
    .vouch = mt_vouch,
    .guard_for_keep = mt_guard_for_keep,
    .traits = traits,
    .test = mt_guard_test,
    .release = mt_guard_release,
    .sweep_files = mt_files_sweep,
    .prefault = mt_prefault,
    .enter_python = mt_enter_python,
    .leave_python = mt_leave_python,
    .info_of = mt_info_of,
    .answer_of = mt_answer_of,
    .unchecked_hint = mt_unchecked_hint,
    .buffers = &buffers,
};
