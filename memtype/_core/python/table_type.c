/* A mt_cache as a Python object. Only this package calls it, with ranges that are already checked
 * and not empty. */
#include "binding.h"
#include "cache/driver_miss.h"
#include "failure.h"
#include "tallies.h"

#define U64 "O&"
#define AS_U64(variable) mt_as_u64, &(variable)

PyObject *mt_memo_make(Table *self, const mt_entry *entry)
{
    /* Make the MemInfo before touching `memos`. Making it may run Python, and so let other threads
     * change `memos`. */
    PyObject *info = mt_info_from(entry);
    if (!info)
        return NULL;
    if (entry->index >= self->memo_count) {
        size_t count = entry->index + entry->index / 2 + 64;
        mt_memo *memos = PyMem_Realloc(self->memos, count * sizeof *memos);
        if (!memos)
            return info;
        memset(memos + self->memo_count, 0, (count - self->memo_count) * sizeof *memos);
        self->memos = memos;
        self->memo_count = count;
    }
    PyObject *old = self->memos[entry->index].info;
    self->memos[entry->index] = (mt_memo){entry->version, Py_NewRef(info)};
    Py_XDECREF(old);
    return info;
}

static void drop_memos(Table *self)
{
    mt_memo *memos = self->memos;
    size_t count = self->memo_count;
    self->memos = NULL;
    self->memo_count = 0;
    while (count--)
        Py_XDECREF(memos[count].info);
    PyMem_Free(memos);
    for (int i = 0; i < MT_SPANNING; i++)
        Py_CLEAR(self->spanning[i].info);
}

/* Reading */

static PyObject *table_entry(Table *self, PyObject *args)
{
    uint64_t address;
    int confirm, bare = false;
    if (!PyArg_ParseTuple(args, U64 "p|p", AS_U64(address), &confirm, &bare))
        return NULL;
    mt_address_from from = bare ? MT_BARE_ADDRESS : MT_HELD_ADDRESS;
    mt_table *table = &self->cache->table;
    mt_entry entry;
    mt_cache_sync(self->cache);
    while (mt_table_find(table, address, &entry)) {
        bool confirmed = !confirm || mt_cache_confirm(self->cache, address, &entry, from);
        if (!mt_table_holds(table, &entry))
            continue;
        if (!confirmed)
            break;
        return Py_BuildValue("NII", mt_memo_get(self, &entry), MT_TRUST(entry.value),
                             MT_DRIVER(entry.value));
    }
    return Py_NewRef(Py_None);
}

static PyObject *table_ranges(Table *self, PyObject *Py_UNUSED(unused))
{
    mt_cache *cache = self->cache;
    mt_entry entry, *entries = NULL;
    size_t count = 0, room = 0;
    mt_cache_sync(cache);
    for (mt_cache_lock(cache); cache->table.count > room; mt_cache_lock(cache)) {
        room = cache->table.count + 64;
        mt_cache_unlock(cache); /* no malloc under the lock */
        PyMem_Free(entries);
        if (!(entries = PyMem_Malloc(room * sizeof *entries)))
            return PyErr_NoMemory();
    }
    MT_EACH(entry, &cache->table, 0, UINT64_MAX)
        entries[count++] = entry;
    mt_cache_unlock(cache);
    PyObject *list = PyList_New(0);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *info = mt_info_from(&entries[i]);
        if (!info || PyList_Append(list, info))
            Py_CLEAR(list);
        Py_XDECREF(info);
    }
    PyMem_Free(entries);
    return list;
}

/* (driver, type, count) for each tally that is not 0. */
static PyObject *tallies_as_list(const uint64_t *totals)
{
    PyObject *rows = PyList_New(0);
    for (unsigned tally = 0; rows && tally < MT_CHECKS; tally++) {
        if (!totals[tally])
            continue;
        PyObject *row = Py_BuildValue("IIk", MT_DRIVER(tally), tally & 7, totals[tally]);
        if (!row || PyList_Append(rows, row))
            Py_CLEAR(rows);
        Py_XDECREF(row);
    }
    return rows;
}

static PyObject *table_counts(Table *self, PyObject *Py_UNUSED(unused))
{
    mt_cache *cache = self->cache;
    uint64_t totals[MT_COUNTERS] = {0};
    memcpy(totals, self->hits, sizeof self->hits);
    mt_counters_add_to(&cache->counters, totals);
    mt_cache_lock(cache);
    uint64_t allocations = cache->allocations, frees = cache->frees, stale = cache->stale,
             evictions = cache->evictions, ranges = cache->table.count;
    mt_cache_unlock(cache);
    return Py_BuildValue("N{sksksksksksksk}", tallies_as_list(totals), "hints", self->hints,
                         "checks", totals[MT_CHECKS], "allocations", allocations, "frees", frees,
                         "stale", stale, "evictions", evictions, "ranges", ranges);
}

static PyObject *table_misses(Table *self, PyObject *Py_UNUSED(unused))
{
    mt_cache *cache = self->cache;
    uint64_t totals[MT_COUNTERS] = {0};
    mt_counters_add_to(&cache->counters, totals);
    return Py_BuildValue(
        "NdkNNN", tallies_as_list(&totals[MT_MISSES]), (double)totals[MT_MISS_NANOSECONDS] / 1e9,
        totals[MT_QUERIES], mt_sizes_as_dict(&totals[MT_MISSES_BY_SIZE]),
        mt_reasons_as_dict(&cache->not_cached), mt_reasons_as_dict(&cache->no_guard));
}

static PyObject *table_report_misses(Table *self, PyObject *function)
{
    if (!self->on_miss)
        self->on_miss = Py_NewRef(function);
    return Py_NewRef(Py_None);
}

/* Fills */

static PyObject *table_changes(Table *self, PyObject *Py_UNUSED(unused))
{
    return PyLong_FromUnsignedLong(mt_cache_changes(self->cache));
}

static PyObject *table_describe_host(Table *self, PyObject *args)
{
    mt_fill fill = {0};
    uint64_t last;
    int keep;
    if (!PyArg_ParseTuple(args, U64 U64 "p", AS_U64(fill.address), AS_U64(last), &keep))
        return NULL;
    fill.keep = keep;
    if ((errno = mt_describe_host(self->cache, &fill, last)))
        return errno == ENOENT ? Py_NewRef(Py_None) : PyErr_SetFromErrno(PyExc_OSError);
    mt_entry entry = {.first = fill.first, .last = fill.last, .value = fill.value};
    unsigned flags = fill.value & (MT_COUNTED | MT_ANONYMOUS | MT_WRITABLE | MT_HOOKED);
    return Py_BuildValue("NIIN", mt_info_from(&entry), MT_TRUST(fill.value), flags,
                         PyBool_FromLong(fill.keep));
}

static bool set_bounds(mt_fill *fill, PyObject *info)
{
    uint64_t size;
    return mt_as_u64(((Info *)info)->fields[INFO_BASE], &fill->first) &&
           mt_as_u64(((Info *)info)->fields[INFO_SIZE], &size) &&
           (mt_last_byte(fill->first, size, &fill->last), true);
}

static PyObject *table_fill(Table *self, PyObject *args)
{
    mt_fill fill;
    PyObject *info;
    unsigned driver, trust, flags;
    int keep, learn;
    if (!PyArg_ParseTuple(args, U64 U64 "(OIIkI)pp", AS_U64(fill.since), AS_U64(fill.address),
                          &info, &trust, &driver, &fill.id, &flags, &keep, &learn))
        return NULL;
    uint32_t kind = mt_info_kind(info);
    if (!kind || !set_bounds(&fill, info))
        return NULL;
    fill.value = mt_value(kind, driver, trust) | flags;
    fill.keep = keep;
    if (learn)
        mt_learn_signature(self->cache, &fill);
    uint64_t first = fill.first, last = fill.last;
    bool kept = mt_cache_fill(self->cache, &fill);
    bool narrowed = first != fill.first || last != fill.last;
    return Py_BuildValue(
        "NN", narrowed ? mt_info_at(info, fill.first, fill.last - fill.first + 1) : Py_NewRef(info),
        PyBool_FromLong(kept));
}

/* Events */

static PyObject *table_record(Table *self, PyObject *args)
{
    uint64_t address, nbytes, id;
    PyObject *info;
    unsigned driver, trust, flags;
    if (!PyArg_ParseTuple(args, U64 U64 "(OIIkI)", AS_U64(address), AS_U64(nbytes), &info, &trust,
                          &driver, &id, &flags))
        return NULL;
    uint32_t kind = mt_info_kind(info);
    if (!kind)
        return NULL;
    if (!mt_cache_record(self->cache, address, address + nbytes - 1,
                         mt_value(kind, driver, trust) | flags, id))
        return PyErr_NoMemory();
    return Py_NewRef(Py_None);
}

static PyObject *table_forget(Table *self, PyObject *args)
{
    uint64_t address, nbytes;
    if (!PyArg_ParseTuple(args, U64 U64, AS_U64(address), AS_U64(nbytes)))
        return NULL;
    if (!mt_cache_forget(self->cache, address, address + nbytes - 1))
        return PyErr_NoMemory();
    return Py_NewRef(Py_None);
}

static PyObject *table_report(Table *self, PyObject *args)
{
    mt_event event;
    int host, freed;
    if (!PyArg_ParseTuple(args, U64 U64 "pp", AS_U64(event.first), AS_U64(event.last), &host,
                          &freed))
        return NULL;
    event.channel = host ? MT_HOST_CHANNELS : 0;
    event.kind = freed ? MT_FREED : MT_CHANGED;
    mt_cache_report(self->cache, &event);
    return Py_NewRef(Py_None);
}

static PyObject *table_drop(Table *self, PyObject *args)
{
    unsigned drivers;
    int pages;
    if (!PyArg_ParseTuple(args, "Ip", &drivers, &pages))
        return NULL;
    mt_cache_drop(self->cache, drivers, pages);
    return Py_NewRef(Py_None);
}

static PyObject *table_listen(Table *self, PyObject *args)
{
    unsigned channels;
    if (!PyArg_ParseTuple(args, "I", &channels))
        return NULL;
    mt_cache_listen(self->cache, channels);
    return Py_NewRef(Py_None);
}

/* Subscribers */

static PyObject *table_follow(Table *self, PyObject *subscribed)
{
    mt_cache_lock(self->cache);
    mt_cache_follow(self->cache);
    mt_store(self->cache->subscribed, subscribed == Py_True);
    mt_cache_unlock(self->cache);
    mt_wake();
    return Py_NewRef(Py_None);
}

static PyObject *table_await_frees(Table *self, PyObject *argument)
{
    uint64_t cursor;
    if (!mt_as_u64(argument, &cursor))
        return NULL;
    mt_cache *cache = self->cache;
    mt_change changes[256];
    size_t count = 0;
    Py_BEGIN_ALLOW_THREADS
    uint32_t ticket = mt_sleep_ticket();
    mt_cache_lock(cache);
    while (count < 256 && mt_cache_next_change(cache, &cursor, &changes[count]))
        count += changes[count].kind == MT_FREED;
    mt_cache_unlock(cache);
    if (!count && mt_load(cache->subscribed))
        mt_sleep(ticket);
    Py_END_ALLOW_THREADS
    PyObject *list = PyList_New((Py_ssize_t)count);
    for (size_t i = 0; list && i < count; i++) {
        PyObject *range = Py_BuildValue("kk", changes[i].first, changes[i].last);
        if (!range || PyList_SetItem(list, (Py_ssize_t)i, range))
            Py_CLEAR(list);
    }
    return Py_BuildValue("kN", cursor, list);
}

/* Drivers */

/* A failure is not reported here. The slow path runs next, calls the function again, and raises. */
static int stamp_in_python(void *function, uint64_t address, uint64_t *id)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return 1;
    PyObject *result = PyObject_CallFunction(function, "k", address);
    int failed = !result || !mt_as_u64(result, id);
    Py_XDECREF(result);
    if (failed)
        mt_discard_error();
    mt_leave_python(gil);
    return failed;
}

static PyObject *table_set_stamp(Table *self, PyObject *args)
{
    unsigned driver;
    PyObject *stamp, *weak, *unverified;
    if (!PyArg_ParseTuple(args, "IOUU", &driver, &stamp, &weak, &unverified))
        return NULL;
    if (driver >= MT_MAX_DRIVERS || self->stamps[driver])
        return PyErr_Format(PyExc_ValueError, "no place for a stamp at %u", driver);
    bool native = PyCapsule_CheckExact(stamp);
    void *call = native ? PyCapsule_GetPointer(stamp, "memtype.stamp") : (void *)stamp_in_python;
    __auto_type row = &self->cache->drivers[driver];
    if (!call || !(row->weak_stamp = mt_lasting_text(weak)) ||
        !(row->unverified = mt_lasting_text(unverified)))
        return NULL;
    row->call = (mt_stamp_fn)call;
    row->in_python = !native;
    row->context = native ? PyCapsule_GetContext(stamp) : stamp;
    self->stamps[driver] = Py_NewRef(stamp);
    return Py_NewRef(Py_None);
}

/* The function and its context must last as long as the process. */
static PyObject *table_set_describe(Table *self, PyObject *args)
{
    unsigned driver;
    PyObject *capsule;
    void *call;
    if (!PyArg_ParseTuple(args, "IO", &driver, &capsule) ||
        !(call = PyCapsule_GetPointer(capsule, MT_DESCRIBE_CAPSULE)))
        return NULL;
    self->cache->drivers[driver].describe_context = PyCapsule_GetContext(capsule);
    self->cache->drivers[driver].describe = (mt_describe_fn)call;
    return Py_NewRef(Py_None);
}

static PyObject *table_stamp(Table *self, PyObject *args)
{
    unsigned driver;
    uint64_t address, id;
    if (!PyArg_ParseTuple(args, "I" U64, &driver, AS_U64(address)))
        return NULL;
    if (PyCapsule_CheckExact(self->stamps[driver]))
        return mt_cache_stamp(self->cache, driver, address, &id, false)
                   ? Py_NewRef(Py_None)
                   : PyLong_FromUnsignedLong(id);
    mt_count(&self->cache->counters, MT_CHECKS);
    return PyObject_CallFunction(self->stamps[driver], "k", address);
}

static PyObject *table_set_host_driver(Table *self, PyObject *args)
{
    unsigned driver;
    PyObject *info;
    uint32_t kind;
    if (!PyArg_ParseTuple(args, "IO", &driver, &info) || !(kind = mt_info_kind(info)))
        return NULL;
    mt_store(self->cache->host.value, mt_value(kind, driver, MT_HOST));
    return Py_NewRef(Py_None);
}

static PyObject *table_set_host_checks(Table *self, PyObject *args)
{
    unsigned drivers, by_signature;
    int miss_in_c;
    if (!PyArg_ParseTuple(args, "IpI", &drivers, &miss_in_c, &by_signature))
        return NULL;
    /* Clear `miss_in_c` while the set of drivers changes. Otherwise C could answer a miss by itself
     * with a set that includes a driver that needs Python. */
    mt_store(self->cache->host.miss_in_c, false);
    mt_store(self->cache->asked_of_host, drivers);
    mt_store(self->cache->signatures.drivers, by_signature);
    mt_store(self->cache->host.miss_in_c, miss_in_c);
    return Py_NewRef(Py_None);
}

static PyObject *table_set_host_source(Table *self, PyObject *args)
{
    unsigned source;
    PyObject *why_none;
    uint64_t next_start;
    unsigned untried;
    const char *text;
    if (!PyArg_ParseTuple(args, "IU" U64 "I", &source, &why_none, AS_U64(next_start), &untried) ||
        !(text = mt_lasting_text(why_none)))
        return NULL;
    mt_store(self->cache->host.why_no_source, text);
    mt_store(self->cache->host.next_start, next_start);
    mt_store(self->cache->host.untried, untried);
    mt_store(self->cache->host.source, source);
    return Py_NewRef(Py_None);
}

static PyObject *table_set_activity(Table *self, PyObject *args)
{
    unsigned driver;
    PyObject *capsule;
    if (!PyArg_ParseTuple(args, "IO", &driver, &capsule))
        return NULL;
    void *activity = capsule == Py_None ? NULL : PyCapsule_GetPointer(capsule, MT_ACTIVITY_CAPSULE);
    if (PyErr_Occurred())
        return NULL;
    mt_cache_count(self->cache, driver, activity);
    return Py_NewRef(Py_None);
}

/* Life */

static PyObject *table_end_guards(Table *self, PyObject *Py_UNUSED(unused))
{
    mt_cache_lock(self->cache);
    mt_pieces_tell(&self->cache->guarded, 0, UINT64_MAX, MT_BY_ANYTHING, MT_PAGES_UNKNOWN);
    mt_cache_unlock(self->cache);
    return Py_NewRef(Py_None);
}

static PyObject *table_close(Table *self, PyObject *Py_UNUSED(unused))
{
    self->takes_hints = false;
    mt_cache_close(self->cache);
    drop_memos(self);
    return Py_NewRef(Py_None);
}

static PyObject *table_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    uint64_t max_ranges;
    if (!PyArg_ParseTuple(args, U64, AS_U64(max_ranges)))
        return NULL;
    Table *self = (Table *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    if (!(self->cache = mt_cache_new())) {
        Py_DECREF(self);
        return PyErr_NoMemory();
    }
    self->cache->max_ranges = max_ranges;
    self->cache->slow_path = &mt_slow_path_in_python;
    return (PyObject *)self;
}

/* There is no tp_clear, because the stamp functions must outlive the table. A reference cycle
 * through a stamp function is still collected, since the collector can clear another object in the
 * cycle. */
static int table_traverse(Table *self, visitproc visit, void *arg)
{
    for (int i = 0; i < MT_MAX_DRIVERS; i++)
        Py_VISIT(self->stamps[i]);
    Py_VISIT(self->on_miss);
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static void table_dealloc(Table *self)
{
    PyObject_GC_UnTrack(self);
    if (self->cache)
        mt_cache_free(self->cache);
    drop_memos(self);
    for (int i = 0; i < MT_MAX_DRIVERS; i++)
        Py_XDECREF(self->stamps[i]);
    Py_XDECREF(self->on_miss);
    mt_free_object((PyObject *)self);
}

#define ENTRY(name, flags) {#name, MT_METHOD(table_##name), flags, NULL}

static PyMethodDef methods[] = {ENTRY(entry, METH_VARARGS),
                                ENTRY(misses, METH_NOARGS),
                                ENTRY(report_misses, METH_O),
                                ENTRY(ranges, METH_NOARGS),
                                ENTRY(counts, METH_NOARGS),
                                ENTRY(changes, METH_NOARGS),
                                ENTRY(describe_host, METH_VARARGS),
                                ENTRY(fill, METH_VARARGS),

                                ENTRY(record, METH_VARARGS),
                                ENTRY(forget, METH_VARARGS),
                                ENTRY(report, METH_VARARGS),
                                ENTRY(listen, METH_VARARGS),
                                ENTRY(follow, METH_O),
                                ENTRY(await_frees, METH_O),
                                ENTRY(set_stamp, METH_VARARGS),
                                ENTRY(set_describe, METH_VARARGS),
                                ENTRY(stamp, METH_VARARGS),
                                ENTRY(set_host_driver, METH_VARARGS),
                                ENTRY(set_host_checks, METH_VARARGS),
                                ENTRY(set_host_source, METH_VARARGS),
                                ENTRY(set_activity, METH_VARARGS),
                                ENTRY(end_guards, METH_NOARGS),
                                ENTRY(drop, METH_VARARGS),
                                ENTRY(close, METH_NOARGS),
                                {0}};
static PyType_Slot slots[] = {{Py_tp_new, table_new},
                              {Py_tp_dealloc, table_dealloc},
                              {Py_tp_traverse, table_traverse},
                              {Py_tp_methods, methods},
                              {0}};
PyType_Spec mt_table_spec = {"memtype._core.Table", sizeof(Table), 0,
                             Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC, slots};
