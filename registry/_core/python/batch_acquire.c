/* acquire_many: reads the caller's rows into a Batch, and has the core acquire them. */
#include "batch_type.h"
#include "python/failure.h"
#include "python/numbers.h"

/* Adds a row's number or name to the exception that is set. */
static void name_row(size_t row, PyObject *names)
{
    if (row == SIZE_MAX || !PyErr_ExceptionMatches(PyExc_Exception))
        return;
    PyObject *error = mt_fetch_error();
    PyObject *result = PyObject_CallFunction(rg_py.name_row, "OkO", error, row, names);
    if (result)
        mt_restore_error(error);
    else
        Py_DECREF(error);
    Py_XDECREF(result);
}

/* Tables */

static bool is_table_of_words(const Py_buffer *table)
{
    const char *format = table->format + (table->format && strchr("@=<", table->format[0]) != NULL);
    return table->ndim == 2 && table->shape[1] == 2 && table->itemsize == 8 && format &&
           strchr("QLql", format[0]) && format[0] && !format[1] && PY_LITTLE_ENDIAN;
}

/* Copies the table into `rows`. Returns false if any number has its top bit set. A true result
 * means that no row is negative or wraps. */
static bool copy_rows(const Py_buffer *table, size_t count, memtype_range *rows)
{
    const char *from = table->buf;
    if (!PyBuffer_IsContiguous(table, 'C')) {
        for (size_t i = 0; i < count; i++, from += table->strides[0]) {
            memcpy(&rows[i].address, from, 8);
            memcpy(&rows[i].nbytes, from + table->strides[1], 8);
        }
        from = (const char *)rows;
    }
    rg_two_words row, bits = {0};
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) {
        memcpy(&row, from + i * sizeof row, sizeof row);
        memcpy(&rows[i], &row, sizeof row);
        bits |= row;
    }
    return !((bits[0] | bits[1]) >> 63);
}

/* Checks a row as `acquire` checks an address and a length. */
static bool check_row(Batch *self, size_t i, bool is_signed, const rg_options *options)
{
    memtype_range row = self->rows[i];
    PyObject *pair = Py_BuildValue(is_signed ? "ll" : "kk", row.address, row.nbytes);
    rg_wanted wanted;
    bool fine = pair && rg_locate(PyTuple_GetItem(pair, 0), PyTuple_GetItem(pair, 1), &wanted) &&
                rg_apply(self->base, &wanted, options);
    Py_XDECREF(pair);
    if (!fine)
        name_row(i, Py_None);
    return fine;
}

static bool fill_from_table(Batch *self, const Py_buffer *table, const rg_options *options)
{
    bool is_signed = strpbrk(table->format, "ql"),
         plain = copy_rows(table, self->count, self->rows);
    bool checks_hint = options->hint != Py_None &&
                       !rg_cache->unchecked_hint(self->base->registry->cache, options->hint);
    for (size_t i = 0; (checks_hint || !plain) && i < self->count; i++)
        if ((checks_hint || (self->rows[i].address | self->rows[i].nbytes) >> 63) &&
            !check_row(self, i, is_signed, options))
            return false;
    return true;
}

/* Makes the batch hold the buffer that its rows are segments of. */
static bool take_source(Batch *self, const mt_buffer *source, uint64_t pieces_hash)
{
    self->source.buffer = *source;
    self->source.refused = MT_NOT_VALUES;
    self->pieces_hash = pieces_hash;
    Py_XINCREF(source->view.owner);
    int in_place = rg_is_in_place(self, 0);
    if (!in_place)
        PyErr_Format(PyExc_ValueError, "the buffer has been moved, resized or transposed since "
                                       "these segments were listed: call memtype.segments again");
    return in_place > 0;
}

/* Reads the rows of an N x 2 array of 64-bit integers. For any other object it returns NULL with no
 * exception. */
static Batch *read_table(Base *base, PyObject *array, const rg_options *options)
{
    Py_buffer table;
    if (PyObject_GetBuffer(array, &table, PyBUF_RECORDS_RO)) {
        if (PyErr_Occurred() && PyErr_ExceptionMatches(PyExc_Exception))
            PyErr_Clear();
        return NULL;
    }
    uint64_t pieces_hash;
    const mt_buffer *source = rg_cache->buffers->segments_source(array, &pieces_hash);
    rg_wanted wanted = {.buffer.view.readonly = source && source->view.readonly};
    Batch *self = is_table_of_words(&table) && rg_apply(base, &wanted, options)
                      ? rg_new_batch(base, (size_t)table.shape[0])
                      : NULL;
    if (self && !fill_from_table(self, &table, options))
        Py_CLEAR(self);
    PyBuffer_Release(&table);
    if (self)
        self->source.needs = wanted.needs;
    if (self && source && !take_source(self, source, pieces_hash))
        Py_CLEAR(self);
    return self;
}

/* Lists */

/* Reads a list that has only plain (address, nbytes) tuples, as cheaply as a table. For any other
 * list it returns NULL with no exception. */
static Batch *read_pairs(Base *base, PyObject *list, const rg_options *options)
{
    Py_ssize_t count = PyList_Size(list);
    if (!count || !PyTuple_CheckExact(PyList_GetItem(list, 0)) || options->hint != Py_None)
        return NULL;
    rg_wanted wanted = {0};
    Batch *self = rg_apply(base, &wanted, options) ? rg_new_batch(base, (size_t)count) : NULL;
    /* Making the batch may have run Python code, which can change the list. The loop below runs no
     * Python code. */
    bool plain = self && PyList_Size(list) == count;
    for (Py_ssize_t i = 0; plain && i < count; i++) {
        PyObject *pair = PyList_GetItem(list, i);
        memtype_range *row = &self->rows[i];
        plain = PyTuple_CheckExact(pair) && Py_SIZE(pair) == 2 &&
                mt_read_number(PyTuple_GetItem(pair, 0), &row->address) &&
                mt_read_number(PyTuple_GetItem(pair, 1), &row->nbytes) &&
                row->address + row->nbytes >= row->address;
    }
    if (plain)
        self->source.needs = wanted.needs;
    else
        Py_CLEAR(self);
    return self;
}

static bool read_item(Base *base, PyObject *item, const rg_options *options, rg_wanted *out)
{
    if (!PyTuple_Check(item))
        return rg_locate(item, Py_None, out) && rg_apply(base, out, options);
    if (PySequence_Size(item) != 2)
        return PyErr_Format(PyExc_ValueError,
                            "a row is a buffer or (address, nbytes), not a sequence of %zd",
                            PySequence_Size(item));
    PyObject *target = PySequence_GetItem(item, 0);
    PyObject *nbytes = target ? PySequence_GetItem(item, 1) : NULL;
    bool read = nbytes && rg_locate(target, nbytes, out) && rg_apply(base, out, options);
    Py_XDECREF(target); /* if `target` is a buffer, `item` still holds it */
    Py_XDECREF(nbytes);
    return read;
}

static Batch *read_list(Base *base, PyObject *items, PyObject *names, const rg_options *options)
{
    Batch *self = rg_new_batch(base, (size_t)PyList_Size(items));
    if (self && !(self->wanted = PyMem_Calloc(self->count + 1, sizeof *self->wanted))) {
        Py_DECREF((PyObject *)self);
        return (Batch *)PyErr_NoMemory();
    }
    for (size_t i = 0; self && i < self->count; i++) {
        rg_wanted wanted = {0};
        PyObject *item = PyList_GetItem(items, (Py_ssize_t)i);
        bool read = true;
        /* The batch borrows the buffer object from this row. If the row is a list, other code could
         * remove the buffer from it, so replace the row with a tuple. */
        if (PyList_Check(item))
            read = (item = PyList_AsTuple(item)) && !PyList_SetItem(items, (Py_ssize_t)i, item);
        read = read && read_item(base, item, options, &wanted);
        if (read) {
            self->wanted[i] = wanted;
            self->rows[i] = (memtype_range){wanted.buffer.view.address, wanted.buffer.view.nbytes};
        } else {
            name_row(i, names);
            Py_CLEAR(self);
            Py_XDECREF(wanted.buffer.view.owner);
        }
    }
    return self;
}

/* Acquiring */

/* Moves the core's groups into the batch. If memory runs out, releases the groups instead. */
static bool take_groups(Batch *self, const rg_group *groups, size_t count)
{
    self->groups = PyMem_Malloc((count + 1) * sizeof *self->groups);
    for (size_t i = 0, start = 0; i < count; start = groups[i++].end) {
        rg_region *region = groups[i].region;
        size_t rows = groups[i].end - start;
        if (self->groups)
            self->groups[self->group_count++] =
                region ? (Group){groups[i].end, region, rows, rg_record_of(region), false}
                       : (Group){.end = groups[i].end};
        else if (region)
            rg_let_go(region, self->role, rows, false, NULL);
    }
    return self->groups || PyErr_NoMemory();
}

bool rg_acquire_rows(Batch *self, PyObject *names, PyObject *hint)
{
    uint8_t *needs = self->wanted ? PyMem_Malloc(self->count + 1) : NULL;
    if (self->wanted && !needs)
        return PyErr_NoMemory();
    for (size_t i = 0; needs && i < self->count; i++)
        needs[i] = (uint8_t)self->wanted[i].needs;
    rg_batch batch = {self->rows, self->count, self->source.needs, needs,
                      self->role == RG_PUBLISHES};
    rg_acquiring acquiring;
    rg_begin_acquiring(&acquiring, self->base, rg_wanted_for(self, 0), self->wanted, hint);
    size_t count;
    rg_group *groups = rg_acquire_many(self->base->registry, &batch, &count, &acquiring.call);
    PyMem_Free(needs);
    if (!groups) {
        bool is_interrupt = acquiring.call.interrupt;
        rg_raise(&acquiring.call);
        name_row(is_interrupt ? SIZE_MAX : acquiring.call.row, names);
        return false;
    }
    bool taken = take_groups(self, groups, count);
    free(groups);
    return taken;
}

static int read_and_wait(mt_waiter *waiter, PyObject *object, uint32_t kind)
{
    mt_buffer buffer;
    int failed = rg_cache->buffers->read(Py_NewRef(object), &buffer);
    int ready = failed ? -1 : rg_cache->buffers->wait(waiter, &buffer, kind);
    Py_XDECREF(failed ? NULL : buffer.view.owner);
    Py_DECREF(object);
    return ready;
}

/* One waiter serves the whole batch, so each stream is waited for once. `reads_again` is for rows
 * that an earlier call read: their buffers may name other streams or events by now. */
bool rg_wait_for_rows(Batch *self, PyObject *wait, bool reads_again)
{
    mt_waiter waiter;
    mt_begin_waiting(&waiter, wait, true);
    int ready = self->count ? 1 : rg_cache->buffers->wait(&waiter, NULL, 0); /* checks `wait` */
    const Group *group = self->groups; /* NULL if the rows have only been read */
    for (size_t row = 0; ready > 0 && row < self->count;
         row = self->wanted ? row + 1 : group->end) {
        group += group && row == group->end;
        const rg_wanted *wanted = rg_wanted_for(self, row);
        const mt_buffer *buffer = wanted->buffer.view.owner ? &wanted->buffer : NULL;
        uint32_t kind = group ? group->record.answer.kind : 0;
        ready = reads_again && buffer && buffer->flags & (MT_NAMES_ITS_WORK | MT_MAY_NAME_WORK)
                    ? read_and_wait(&waiter, wanted->object, kind)
                    : rg_cache->buffers->wait(&waiter, buffer, kind);
    }
    rg_count_wait(self->base->registry, &waiter);
    return ready > 0;
}

Batch *rg_read_batch(Base *base, PyObject *given, PyObject *names, const rg_options *options)
{
    Batch *self = NULL;
    /* Work on a private copy, which no other code can change meanwhile. */
    PyObject *items =
        PyList_Check(given) ? PySequence_List(given) : PyObject_CallMethod(given, "tolist", NULL);
    if (items && !PyList_Check(items))
        PyErr_Format(PyExc_TypeError, "tolist() of the rows gave %R, not a list", items);
    else if (items)
        self = read_list(base, items, names, options);
    if (self)
        self->items = items;
    else
        Py_XDECREF(items);
    return self;
}

PyObject *rg_acquire_many_from_python(Base *base, PyObject *args)
{
    PyObject *given, *names;
    rg_options options;
    if (!PyArg_ParseTuple(args, "OOOOOO", &given, &names, &options.access, &options.hint,
                          &options.span, &options.wait))
        return NULL;
    /* Named buffers need not be in C order, because a manifest tells peers their strides. */
    options.any_order = names != Py_None;
    if (!rg_is_open(base->registry))
        return NULL;
    Batch *self = (PyList_Check(given) ? read_pairs : read_table)(base, given, &options);
    if (!self && !PyErr_Occurred())
        self = rg_read_batch(base, given, names, &options);
    if (self && !(rg_acquire_rows(self, names, options.hint) &&
                  rg_wait_for_rows(self, options.wait, false)))
        return rg_take_back((PyObject *)self, rg_batch_exit), NULL;
    if (self)
        Py_CLEAR(self->items);
    return (PyObject *)self;
}
