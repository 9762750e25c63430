/* detect, as called from Python. Hints, hits and host misses are answered in C. All else, errors
 * included, goes to the methods of Cache. */
#include "binding.h"
#include "numbers.h"

#define TYPES 5

static PyObject *hint_name, *hint_only, *miss_name, *types[TYPES],
    *hinted[TYPES]; /* a MemInfo per type, with no other field set */
static Detector *default_cache;
static Table *default_table;

mt_inline bool parse(PyObject *target, PyObject *length, uint64_t *first, uint64_t *last)
{
    uint64_t nbytes = 1;
    bool located = length != Py_None
                       ? mt_read_number(target, first) && mt_read_number(length, &nbytes)
                   : PyLong_CheckExact(target) ? mt_read_number(target, first)
                                               : mt_locate(target, first, &nbytes) && nbytes;
    return located && mt_last_byte(*first, nbytes, last);
}

static PyObject *info_for(Table *table, mt_answer answer)
{
    __auto_type memo = &table->spanning[(answer.base * 0x9e3779b97f4a7c15ull >> 32) % MT_SPANNING];
    if (memo->info && memo->answer.base == answer.base && memo->answer.size == answer.size &&
        memo->answer.kind == answer.kind)
        return Py_NewRef(memo->info);
    /* Make the MemInfo before changing the memo. Making it may run Python, and so let other threads
     * use the memo. */
    PyObject *info = mt_info_of(&answer);
    PyObject *old = memo->info;
    memo->answer = answer;
    memo->info = Py_XNewRef(info);
    Py_XDECREF(old);
    return info;
}

/* The total time that this thread has spent on misses that C answered. */
static uint64_t own_miss_time(Table *table)
{
    uintptr_t thread = mt_thread_identity();
    for (unsigned tries = 0; tries < MT_LANES; tries++) {
        mt_lane *lane = &table->cache->counters.lanes[(mt_home_lane(thread) + tries) % MT_LANES];
        uintptr_t owner = mt_load(lane->owner);
        /* A thread takes the first free lane at or after its home lane. So if we reach a free lane,
         * this thread has none. */
        if (owner == thread || !owner)
            return owner ? mt_load(lane->counts[MT_MISS_NANOSECONDS]) : 0;
    }
    return 0;
}

static bool report_miss(Table *table, uint64_t took)
{
    PyObject *result = took ? PyObject_CallFunction(table->on_miss, "d", (double)took / 1e9) : NULL;
    Py_XDECREF(result);
    return !took || result; /* `took` is 0 if every part of the range was a hit after all */
}

static PyObject *miss(Detector *self, uint64_t first, uint64_t last, mt_address_from from,
                      mt_entry *entry)
{
    Table *table = self->table;
    uint64_t before = table->on_miss ? own_miss_time(table) : 0;
    if (mt_cache_miss(table->cache, first, last, from, entry)) {
        bool failed = table->on_miss && !report_miss(table, own_miss_time(table) - before);
        return failed ? NULL : info_for(table, mt_answer_from(entry));
    }
    PyObject *address = PyLong_FromUnsignedLong(first),
             *nbytes = PyLong_FromUnsignedLong(last - first + 1);
    PyObject *bare = from == MT_BARE_ADDRESS ? Py_True : Py_False;
    PyObject *info = address && nbytes ? PyObject_CallMethodObjArgs((PyObject *)self, miss_name,
                                                                    address, nbytes, bare, NULL)
                                       : NULL;
    Py_XDECREF(address);
    Py_XDECREF(nbytes);
    return info;
}

mt_inline PyObject *answer(Detector *self, uint64_t first, uint64_t last, mt_address_from from)
{
    Table *table = self->table;
    mt_entry entry;
    if (mt_unlikely(!mt_cache_hit(table->cache, first, last, from, &entry)))
        return miss(self, first, last, from, &entry);
    table->hits[MT_TALLY(entry.value)]++;
    return mt_memo_get(table, &entry);
}

mt_inline PyObject *answer_to_type(PyObject *hint)
{
    for (int type = 0; type < TYPES; type++)
        if (hint == types[type])
            return hinted[type];
    return NULL;
}

mt_inline PyObject *unchecked_hint(Table *table, PyObject *hint)
{
    if (!table->takes_hints)
        return NULL;
    return PyObject_TypeCheck(hint, mt_info_type) ? hint : answer_to_type(hint);
}

PyObject *mt_unchecked_hint(mt_cache *cache, PyObject *hint)
{
    return unchecked_hint(((Detector *)cache->object)->table, hint);
}

/* A call site passes the same tuple of keyword names each time. So this remembers the last tuple
 * that was ("hint",), and compares by identity. */
static bool is_hint_only(PyObject *names)
{
    if (Py_SIZE(names) != 1 || PyTuple_GetItem(names, 0) != hint_name)
        return false;
    PyObject *old = hint_only;
    hint_only = Py_NewRef(names);
    Py_XDECREF(old);
    return true;
}

static bool take_keywords(PyObject *const *values, PyObject *names, Py_ssize_t count,
                          PyObject **length, PyObject **hint)
{
    for (Py_ssize_t i = 0; i < Py_SIZE(names); i++) {
        PyObject *name = PyTuple_GetItem(names, i);
        if (!PyUnicode_CompareWithASCIIString(name, "hint")) {
            *hint = values[i];
        } else if (count == 1 && !PyUnicode_CompareWithASCIIString(name, "nbytes")) {
            *length = values[i];
        } else {
            PyErr_Format(PyExc_TypeError, "detect() got an unexpected keyword argument %R", name);
            return false;
        }
    }
    return true;
}

static __attribute__((noinline)) PyObject *detect_in_full(Detector *self, PyObject *const *args,
                                                          Py_ssize_t count, PyObject *names)
{
    if (mt_unlikely(count < 1 || count > 2))
        return PyErr_Format(PyExc_TypeError, "detect() takes a buffer, or an address and nbytes");
    if (mt_unlikely(!self->table))
        return PyErr_Format(PyExc_TypeError, "Cache.__init__ was not called");
    PyObject *length = count == 2 ? args[1] : Py_None, *hint = Py_None;
    if (names) {
        if (mt_likely(names == hint_only) || is_hint_only(names))
            hint = args[count];
        else if (!take_keywords(args + count, names, count, &length, &hint))
            return NULL;
    }
    Table *table = self->table;
    uint64_t first, last;
    if (mt_likely(parse(args[0], length, &first, &last))) {
        if (hint == Py_None) {
            bool is_array = length == Py_None && !PyLong_CheckExact(args[0]);
            return is_array ? answer(self, first, last, MT_HELD_ADDRESS)
                            : answer(self, first, last, MT_BARE_ADDRESS);
        }
        PyObject *info = unchecked_hint(table, hint);
        if (mt_likely(info)) {
            table->hints++;
            return Py_NewRef(info);
        }
    }
    return PyObject_CallMethod((PyObject *)self, "_detect", "OOO", args[0], length, hint);
}

/* Answers the commonest calls, and returns NULL for any other. It is separate from detect_in_full
 * so that these calls run straight through. */
mt_inline PyObject *plain_answer(Table *table, PyObject *const *args, Py_ssize_t count,
                                 PyObject *names)
{
    uint64_t address, nbytes;
    mt_entry entry;
    if (mt_unlikely(count != 2 || !table || !mt_peek_number(args[0], &address) ||
                    !mt_peek_number(args[1], &nbytes)))
        return NULL;
    if (names) {
        PyObject *info = names == hint_only && table->takes_hints ? answer_to_type(args[2]) : NULL;
        table->hints += info != NULL;
        return Py_XNewRef(info);
    }
    if (mt_unlikely(!mt_table_probe(&table->cache->table, address, &entry) ||
                    nbytes - 1 > entry.last - address ||
                    !mt_cache_plainly_true(table->cache, address, MT_BARE_ADDRESS, &entry) ||
                    !mt_memo_has(table, &entry)))
        return NULL;
    table->hits[MT_TALLY(entry.value)]++;
    return Py_NewRef(table->memos[entry.index].info);
}

static PyObject *detect(Detector *self, PyObject *const *args, Py_ssize_t count, PyObject *names)
{
    PyObject *info = plain_answer(self->table, args, count, names);
    return mt_likely(info) ? info : detect_in_full(self, args, count, names);
}

Detector *mt_detector(PyObject *cache)
{
    if (cache) {
        if (PyObject_TypeCheck(cache, mt_detector_type) && ((Detector *)cache)->table)
            return (Detector *)cache;
        PyErr_Format(PyExc_TypeError, "expected a memtype.Cache, not %R", cache);
        return NULL;
    }
    if (!default_cache || mt_load(default_cache->table->cache->closed)) {
        PyObject *get = mt_provided("default_cache");
        PyObject *made = get ? PyObject_CallNoArgs(get) : NULL;
        Py_XDECREF(get);
        if (!made)
            return NULL;
        default_cache = (Detector *)made; /* never released: C callers keep pointers into it */
        default_table = default_cache->table;
    }
    return default_cache;
}

static __attribute__((noinline)) PyObject *detect_after_making(PyObject *const *args,
                                                               Py_ssize_t count, PyObject *names)
{
    return mt_detector(NULL) ? detect_in_full(default_cache, args, count, names) : NULL;
}

static PyObject *detect_default(PyObject *Py_UNUSED(module), PyObject *const *args,
                                Py_ssize_t count, PyObject *names)
{
    PyObject *info = plain_answer(default_table, args, count, names);
    if (mt_likely(info))
        return info;
    if (mt_unlikely(!default_table || mt_load(default_table->cache->closed)))
        return detect_after_making(args, count, names);
    return detect_in_full(default_cache, args, count, names);
}

static PyObject *detector_detect_held(Detector *self, PyObject *args)
{
    uint64_t first, last;
    if (!PyArg_ParseTuple(args, "kk", &first, &last) || !mt_detector((PyObject *)self))
        return NULL;
    return answer(self, first, last, MT_HELD_ADDRESS);
}

static PyObject *detector_attach(Detector *self, PyObject *args)
{
    PyObject *table;
    int check_hints;
    if (!PyArg_ParseTuple(args, "O!p", mt_table_type, &table, &check_hints))
        return NULL;
    if (self->table)
        return PyErr_Format(PyExc_TypeError, "a Cache is initialised once");
    self->table = (Table *)Py_NewRef(table);
    self->table->cache->object = (PyObject *)self;
    self->table->takes_hints = !check_hints;
    return Py_NewRef(Py_None);
}

static int detector_traverse(Detector *self, visitproc visit, void *arg)
{
    Py_VISIT(self->table);
    Py_VISIT(Py_TYPE((PyObject *)self));
    return 0;
}

static void detector_dealloc(Detector *self)
{
    PyObject_GC_UnTrack(self);
    Py_XDECREF((PyObject *)self->table);
    mt_free_object((PyObject *)self);
}

#define DETECT_DOC                                                                    \
    "target, /, nbytes=None, *, hint=None)\n--\n\n"                                   \
    "Say what memory a buffer, or `nbytes` at an address, is. Returns a MemInfo.\n\n" \
    "A `hint` (a MemType or a MemInfo) is returned as the answer, without asking anyone."

static PyMethodDef methods[] = {
    {"detect", MT_METHOD(detect), METH_FASTCALL | METH_KEYWORDS, "detect($self, " DETECT_DOC},
    {"_detect_held", MT_METHOD(detector_detect_held), METH_VARARGS, NULL},
    {"_attach", MT_METHOD(detector_attach), METH_VARARGS, NULL},
    {0}};

/* The interpreter has a fast path for calling a C method, but only on the exact type that owns the
 * method. So this gives the subclass its own descriptor for `detect`. */
static PyObject *install_detect(PyObject *Py_UNUSED(module), PyObject *args)
{
    PyObject *subclass, *infos[TYPES];
    if (!PyArg_ParseTuple(args, "O!(OOOOO)", &PyType_Type, &subclass, &infos[0], &infos[1],
                          &infos[2], &infos[3], &infos[4]))
        return NULL;
    for (int type = 0; type < TYPES; type++)
        types[type] = ((Info *)(hinted[type] = Py_NewRef(infos[type])))->fields[INFO_TYPE];
    if (!(hint_name = PyUnicode_InternFromString("hint")) ||
        !(miss_name = PyUnicode_InternFromString("_miss")))
        return NULL;
    PyObject *descriptor = PyDescr_NewMethod((PyTypeObject *)subclass, &methods[0]);
    int failed = !descriptor || PyObject_SetAttrString(subclass, "detect", descriptor);
    Py_XDECREF(descriptor);
    return failed ? NULL : Py_NewRef(Py_None);
}

PyMethodDef mt_detect_functions[] = {{"detect", MT_METHOD(detect_default),
                                      METH_FASTCALL | METH_KEYWORDS, "detect($module, " DETECT_DOC},
                                     {"install_detect", install_detect, METH_VARARGS, NULL},
                                     {0}};

static PyType_Slot slots[] = {{Py_tp_dealloc, detector_dealloc},
                              {Py_tp_traverse, detector_traverse},
                              {Py_tp_methods, methods},
                              {0}};
PyType_Spec mt_detector_spec = {"memtype._core.Detector", sizeof(Detector), 0,
                                Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE | Py_TPFLAGS_HAVE_GC,
                                slots};
