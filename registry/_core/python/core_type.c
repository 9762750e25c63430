/* Core, the Python object that wraps an rg_registry: its constructor and its counters. Only this
 * package uses Core, and it passes arguments that are already checked. */
#include "binding.h"
#include "python/tallies.h"

static PyObject *core_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *object;
    const char *name;
    memtype_registrar traits = {0};
    rg_settings settings = {0};
    int holds_owner, thread_safe, keep_remote, background;
    memtype_cache *cache;
    if (!PyArg_ParseTuple(args, "O(skkIIpp)(kkkk)pp", &object, &name, &traits.alignment,
                          &traits.max_size, &traits.types, &traits.flags, &holds_owner,
                          &thread_safe, &settings.most_idle.regions, &settings.most_idle.bytes,
                          &settings.most_idle.memory, &settings.most_locked, &keep_remote,
                          &background) ||
        !(cache = rg_memtype->cache(object)))
        return NULL;
    Core *self = (Core *)PyType_GenericAlloc(type, 0);
    rg_registry *registry = self ? self->registry = rg_new(cache) : NULL;
    if (!registry) {
        Py_XDECREF((PyObject *)self);
        return PyErr_NoMemory();
    }
    self->cache = Py_NewRef(object);
    snprintf(settings.name, sizeof settings.name, "%s", name);
    settings.holds_owner = holds_owner, settings.thread_safe = thread_safe;
    settings.keep_remote = keep_remote, settings.background = background;
    registry->settings = settings;
    registry->registrar = traits;
    mt_store(registry->thread_state, background ? RG_THREAD_STARTED : RG_NO_THREAD);
    return (PyObject *)self;
}

static bool append(PyObject *list, PyObject *item)
{
    bool done = item && !PyList_Append(list, item);
    Py_XDECREF(item);
    return done;
}

static PyObject *rows_by_kind(rg_registry *registry, const rg_counts *counts)
{
    uint64_t hits[MT_COUNTERS] = {0};
    mt_counters_add_to(&registry->hits, hits);
    PyObject *rows = PyList_New(0);
    for (unsigned i = 0; rows && i < counts->tallies; i++)
        if (!append(rows, Py_BuildValue("iskk", counts->rows[i].type, counts->rows[i].backend,
                                        hits[i], counts->rows[i].misses)))
            Py_CLEAR(rows);
    return rows;
}

static PyObject *reuse_rows(const rg_reuse_row *table, size_t count)
{
    PyObject *rows = PyList_New(0);
    for (size_t i = 0; rows && i < count; i++)
        if (table[i].count &&
            !append(rows, Py_BuildValue("kkk", table[i].regions, table[i].bytes, table[i].count)))
            Py_CLEAR(rows);
    return rows;
}

static PyObject *core_counts(Core *self, PyObject *Py_UNUSED(unused))
{
    rg_registry *registry = self->registry;
    rg_reuse_row *reuse = PyMem_Malloc(sizeof registry->stats.reuse.rows);
    rg_causes *causes = reuse ? PyMem_Malloc(sizeof *causes) : NULL;
    if (!causes)
        return PyMem_Free(reuse), PyErr_NoMemory();
    if (!rg_is_inherited(registry))
        rg_lock(registry);
    rg_counts counts = registry->stats.counts;
    rg_copy_causes(registry, causes);
    size_t reuse_count = registry->stats.reuse.row_count ? 2 * RG_REUSE_ROWS : 0;
    memcpy(reuse, registry->stats.reuse.rows, reuse_count * sizeof *reuse);
    if (!rg_is_inherited(registry))
        rg_unlock(registry);
    const rg_amount *most = &registry->settings.most_idle;
    PyObject *result = Py_BuildValue(
        "{sksksksksksksksksksksksksdsdsd}NNNNN", "registrations", counts.registrations,
        "deregistrations", counts.deregistrations, "merges", counts.merges, "invalidations",
        counts.invalidations, "evictions", counts.evictions, "uncached", counts.uncached, "regions",
        counts.regions, "bytes", counts.bytes, "peak_bytes", counts.peak_bytes, "max_regions",
        most->regions, "max_bytes", most->bytes < most->memory ? most->bytes : most->memory,
        "waits", counts.waits, "wait_seconds", (double)counts.wait_nanoseconds / 1e9,
        "default_wait_seconds", (double)counts.default_wait_nanoseconds / 1e9, "registrar_seconds",
        (double)counts.registrar_nanoseconds / 1e9, rows_by_kind(registry, &counts),
        mt_sizes_as_dict(counts.sizes), mt_reasons_as_dict(&registry->stats.reasons),
        reuse_rows(reuse, reuse_count), rg_causes_as_rows(causes));
    PyMem_Free(causes);
    PyMem_Free(reuse);
    return result;
}

static PyObject *core_await_dead(Core *self, PyObject *argument)
{
    uint64_t nanoseconds = PyLong_AsUnsignedLong(argument);
    if (PyErr_Occurred())
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    rg_await_dead(self->registry, nanoseconds);
    Py_END_ALLOW_THREADS
    return Py_NewRef(Py_None);
}

static PyObject *core_become_orphan(Core *self, PyObject *Py_UNUSED(unused))
{
    rg_orphans += !self->is_orphan;
    self->is_orphan = true;
    return Py_NewRef(Py_None);
}

static PyObject *core_wants_thread(Core *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(mt_load(self->registry->thread_state) == RG_THREAD_STARTED);
}

static PyObject *core_closed(Core *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(mt_load(self->registry->closed));
}

static PyObject *core_inherited(Core *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(rg_is_inherited(self->registry));
}

static PyObject *core_callable_here(Core *self, void *Py_UNUSED(closure))
{
    return PyBool_FromLong(!rg_is_inherited(self->registry) && rg_may_call_here(self->registry));
}

static void core_dealloc(Core *self)
{
    /* A registry inherited through a fork never releases its guards, so the cache that owns the
     * guards must stay alive too. */
    bool inherited = self->registry && rg_is_inherited(self->registry);
    if (self->registry)
        rg_free(self->registry);
    if (!inherited)
        Py_XDECREF(self->cache);
    Py_XDECREF(self->find_caller);
    rg_free_object((PyObject *)self);
}

static PyMethodDef methods[] = {{"counts", RG_METHOD(core_counts), METH_NOARGS, NULL},
                                {"name_callers", RG_METHOD(rg_name_callers), METH_O, NULL},
                                {"await_dead", RG_METHOD(core_await_dead), METH_O, NULL},
                                {"become_orphan", RG_METHOD(core_become_orphan), METH_NOARGS, NULL},
                                {0}};
static PyGetSetDef properties[] = {{"closed", (getter)core_closed, NULL, NULL, NULL},
                                   {"wants_thread", (getter)core_wants_thread, NULL, NULL, NULL},
                                   {"inherited", (getter)core_inherited, NULL, NULL, NULL},
                                   {"callable_here", (getter)core_callable_here, NULL, NULL, NULL},
                                   {0}};
static PyType_Slot slots[] = {{Py_tp_new, core_new},
                              {Py_tp_dealloc, core_dealloc},
                              {Py_tp_methods, methods},
                              {Py_tp_getset, properties},
                              {0}};
PyType_Spec rg_core_spec = {"registry._core.Core", sizeof(Core), 0, Py_TPFLAGS_DEFAULT, slots};
