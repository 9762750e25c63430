/* The functions behind memtype.h. Most run without the GIL. */
#include "binding.h"
#include "failure.h"

static memtype_cache *api_cache(PyObject *object)
{
    Detector *detector = mt_detector(object);
    return detector ? detector->table->cache : NULL;
}

/* Sets every field but the bounds. */
mt_inline void copy_kind(uint64_t value, memtype_info *out)
{
    const memtype_info *kind = &mt_kinds[MT_KIND(value)].info;
    size_t bounds = offsetof(memtype_info, type);
    memcpy((char *)out + bounds, (const char *)kind + bounds, sizeof *out - bounds);
}

mt_inline int answer(const mt_entry *entry, memtype_info *out)
{
    copy_kind(entry->value, out);
    out->base = entry->first;
    out->size = entry->last - entry->first + 1;
    return MEMTYPE_OK;
}

/* Makes the exception that a step of mt_slow_path left in `error` this thread's error message. */
static int fail(PyObject *error)
{
    mt_gil gil;
    if (!error || !mt_enter_python(&gil))
        return mt_fail_with(MT_EXITING);
    mt_restore_error(error);
    mt_fail();
    mt_leave_python(gil);
    return MEMTYPE_FAILED;
}

static int detect_in_python(mt_cache *cache, uint64_t first, uint64_t last, memtype_info *out)
{
    mt_answer found;
    PyObject *error;
    if (mt_detect_in_python(cache, first, last, MT_BARE_ADDRESS, &found, NULL, &error))
        return fail(error);
    *out = mt_kinds[found.kind].info;
    out->base = found.base;
    out->size = found.size;
    return MEMTYPE_OK;
}

/* Each thread saves one recent answer in its lane (mt_recent). Saving an answer costs as much as a
 * hit, so only every 256th hit saves one. */
mt_inline bool is_time_to_note(_Atomic uint64_t *hits)
{
    return mt_unlikely(!(uint8_t)mt_load(*hits));
}

static void note(mt_cache *cache, mt_lane *lane, const mt_entry *entry)
{
    lane->recent.record = mt_table_record(&cache->table, entry->index);
    lane->recent.count = &lane->counts[MT_TALLY(entry->value)];
    lane->recent.version = entry->version;
    lane->recent.level = mt_table_level(&cache->table, entry);
    answer(entry, &lane->recent.info);
}

static __attribute__((noinline)) int detect_in_full(mt_cache *cache, uint64_t address,
                                                    uint64_t nbytes, memtype_info *out)
{
    uint64_t last;
    mt_entry entry;
    if (!mt_last_byte(address, nbytes, &last))
        return MEMTYPE_INVALID;
    if (!mt_cache_hit(cache, address, last, MT_BARE_ADDRESS, &entry))
        return mt_cache_miss(cache, address, last, MT_BARE_ADDRESS, &entry)
                   ? answer(&entry, out)
                   : detect_in_python(cache, address, last, out);
    mt_lane *lane = mt_own_lane(&cache->counters);
    if (lane && is_time_to_note(&lane->counts[MT_TALLY(entry.value)]))
        note(cache, lane, &entry);
    mt_count(&cache->counters, MT_TALLY(entry.value));
    return answer(&entry, out);
}

/* Returns the hit counter for this value. Usually that is the counter that lane->recent already
 * points to. In that case this returns the saved pointer, and not the equal one computed from
 * `value`, so that the CPU knows the counter's address before it has read the entry. That matters
 * because many clouds turn speculative store bypass off, and then a store with an unknown address
 * holds up every later load. */
mt_inline _Atomic uint64_t *counter_for(mt_lane *lane, uint64_t value)
{
    _Atomic uint64_t *count = &lane->counts[MT_TALLY(value)], *usual = lane->recent.count;
    uintptr_t hidden = (uintptr_t)usual;
    __asm__("" : "+r"(hidden)); /* hides from gcc that the two are equal, or it would use `count` */
    if (mt_unlikely(hidden != (uintptr_t)count)) {
        __asm__ volatile(""); /* forces a branch: a conditional move would wait for `count` */
        return count;
    }
    return usual;
}

/* Whether an entry with this value is known to be valid without asking a driver or the kernel. The
 * entry may go during the call, so the caller must test the record's version afterwards. */
mt_inline bool is_plainly_true(mt_cache *cache, uint64_t address, uint64_t value)
{
    /* A GPU's entry needs the most tests. To make up for that, its case is marked as likely, so
     * that the compiler lays it out with no jump. */
    if (mt_likely(MT_TRUST(value) == MT_CHECKED))
        return mt_is_current_epoch(cache, MT_CHECKED_IN(value)) && mt_cache_is_up_to_date(cache);
    return MT_TRUST(value) == MT_RECORDED ||
           mt_needs_no_check(cache, address, MT_BARE_ADDRESS, value);
}

/* Tries for a hit in one front table. It does the work of mt_table_read and mt_cache_plainly_true.
 * Each of those ends by testing that the record's version is unchanged. Here one test at the end
 * serves for both. */
mt_inline int detect_in_front(mt_cache *cache, uint64_t address, uint64_t nbytes, memtype_info *out,
                              mt_lane *lane, unsigned level)
{
    mt_table *table = &cache->table;
    mt_record *record =
        mt_table_record(table, mt_load(*mt_front_slot(&table->fronts[level], address)));
    uint64_t version = mt_load(record->version);
    uint64_t first = mt_load(record->first), last = mt_load(record->last);
    if (mt_unlikely(address < first || address > last || nbytes - 1 > last - address || !version))
        return detect_in_full(cache, address, nbytes, out);
    uint64_t value = mt_load(record->value);
    if (mt_unlikely(!is_plainly_true(cache, address, value) || mt_load(record->version) != version))
        return detect_in_full(cache, address, nbytes, out);
    _Atomic uint64_t *count = counter_for(lane, value);
    if (is_time_to_note(count))
        return detect_in_full(cache, address, nbytes, out);
    mt_bump(count);
    copy_kind(value, out);
    out->base = first;
    out->size = last - first + 1;
    return MEMTYPE_OK;
}

/* Each front table gets its own copy of the code. A loop over them would add a dependent load. */
static __attribute__((noinline)) int detect_in_fronts(mt_cache *cache, uint64_t address,
                                                      uint64_t nbytes, memtype_info *out,
                                                      mt_lane *lane)
{
    _Static_assert(MT_FRONTS == 3, "one call for each front");
    unsigned level = lane->recent.level;
    return level == MT_FINE ? detect_in_front(cache, address, nbytes, out, lane, MT_FINE)
           : level == 1     ? detect_in_front(cache, address, nbytes, out, lane, 1)
                            : detect_in_front(cache, address, nbytes, out, lane, 2);
}

/* If the range lies in the answer that this thread saved (mt_recent), and that answer is still
 * valid, returns it with no search. All other cases are in other functions, so that this one needs
 * no stack frame. */
static int api_detect(mt_cache *cache, uint64_t address, uint64_t nbytes, memtype_info *out)
{
    mt_lane *lane = mt_own_lane(&cache->counters);
    if (mt_unlikely(!lane))
        return detect_in_full(cache, address, nbytes, out);
    mt_recent *recent = &lane->recent;
    uint64_t offset = address - recent->info.base;
    if (offset < recent->info.size && mt_likely(nbytes <= recent->info.size - offset)) {
        uint64_t value = mt_load(recent->record->value);
        if (mt_likely(is_plainly_true(cache, address, value)) &&
            mt_likely(mt_load(recent->record->version) == recent->version)) {
            mt_bump(recent->count);
            *out = recent->info;
            return MEMTYPE_OK;
        }
    }
    return detect_in_fronts(cache, address, nbytes, out, lane);
}

static int api_lookup(mt_cache *cache, uint64_t address, uint64_t nbytes, memtype_info *out)
{
    uint64_t last;
    mt_entry entry;
    if (!mt_last_byte(address, nbytes, &last))
        return MEMTYPE_INVALID;
    mt_cache_sync(cache);
    bool found = mt_table_find(&cache->table, address, &entry) && last <= entry.last;
    return found ? answer(&entry, out) : MEMTYPE_NONE;
}

static bool well_formed(const memtype_info *info)
{
    uint32_t capabilities = MEMTYPE_CAPABILITIES_KNOWN | (2 * MEMTYPE_LEGACY_IPC - 1);
    return (unsigned)info->type <= MEMTYPE_MANAGED && info->device >= -1 && info->imported >= -1 &&
           info->imported <= 1 && (unsigned)info->origin <= MEMTYPE_ORIGIN_REGISTERED &&
           !(info->capabilities & ~capabilities);
}

static int api_record(mt_cache *cache, const memtype_info *info)
{
    uint64_t last;
    if (!mt_last_byte(info->base, info->size, &last) || !well_formed(info) ||
        mt_load(cache->closed))
        return MEMTYPE_INVALID;
    if (!info->size)
        return MEMTYPE_OK;
    uint32_t kind = mt_kind_intern(info);
    uint64_t value = mt_value(kind, 0, info->type == MEMTYPE_UNKNOWN ? MT_PENDING : MT_RECORDED);
    return kind && mt_cache_record(cache, info->base, last, value, 0) ? MEMTYPE_OK
                                                                      : MEMTYPE_NO_MEMORY;
}

static int api_forget(mt_cache *cache, uint64_t address, uint64_t nbytes)
{
    uint64_t last;
    if (!mt_last_byte(address, nbytes, &last))
        return MEMTYPE_INVALID;
    if (!nbytes)
        return MEMTYPE_OK;
    if (!mt_load(cache->subscribed))
        return mt_cache_forget(cache, address, last) ? MEMTYPE_OK : MEMTYPE_NO_MEMORY;
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return mt_fail_with(MT_EXITING);
    PyObject *result = PyObject_CallMethod(cache->object, "forget", "kk", address, nbytes);
    int status = result ? MEMTYPE_OK : mt_fail();
    Py_XDECREF(result);
    mt_leave_python(gil);
    return status;
}

static int api_guard(mt_cache *cache, uint64_t address, uint64_t nbytes, mt_guard **out)
{
    uint64_t last;
    *out = NULL;
    if (!mt_last_byte(address, nbytes, &last))
        return MEMTYPE_INVALID;
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return mt_fail_with(MT_EXITING);
    PyObject *guard = PyObject_CallMethod(cache->object, "guard", "kk", address, nbytes);
    int status = guard == Py_None                       ? MEMTYPE_NONE
                 : guard && (*out = mt_guard_of(guard)) ? MEMTYPE_OK
                                                        : mt_fail();
    if (!*out)
        Py_XDECREF(guard);
    mt_leave_python(gil);
    return status;
}

static void api_guard_release(mt_guard *guard)
{
    mt_gil gil;
    if (!guard || !mt_enter_python(&gil))
        return;
    Py_DECREF(guard->object);
    mt_leave_python(gil);
}

static int api_guard_valid(mt_guard *guard, uint64_t address, uint64_t nbytes)
{
    uint64_t last = UINT64_MAX;
    if (nbytes &&
        (!mt_last_byte(address, nbytes, &last) || address < guard->pieces[0]->span.first ||
         last > guard->pieces[guard->count - 1]->span.last))
        return 0;
    return mt_guard_test(guard, nbytes ? address : 0, last, MT_FOR_VALID | MT_KEEP_GIL) == MT_HOLDS;
}

static int api_guard_is_logged(const mt_guard *guard) { return !(guard->traits & MT_NEEDS_TEST); }

static uint64_t api_changes(mt_cache *cache) { return mt_cache_changes(cache); }

static size_t api_read_changes(mt_cache *cache, uint64_t *cursor, memtype_change *out, size_t room)
{
    size_t count = 0;
    mt_change change;
    mt_cache_lock(cache);
    while (count < room && mt_cache_next_change(cache, cursor, &change)) {
        uint64_t nbytes = change.last - change.first + 1;
        out[count++] =
            (memtype_change){change.first, nbytes ? nbytes : UINT64_MAX, change.kind != MT_CHANGED};
    }
    mt_cache_follow(cache);
    mt_cache_unlock(cache);
    return count;
}

const memtype_api mt_api = {
    .version = MEMTYPE_API_VERSION,
    .cache = api_cache,
    .guard_of = mt_guard_of,
    .view = mt_view,
    .detect = api_detect,
    .lookup = api_lookup,
    .record = api_record,
    .forget = api_forget,
    .guard = api_guard,
    .guard_release = api_guard_release,
    .guard_valid = api_guard_valid,
    .guard_is_logged = api_guard_is_logged,
    .changes = api_changes,
    .read_changes = api_read_changes,
    .pulse = (const uint64_t *)&mt_events.event_count,
    .error = mt_last_failure,
};
