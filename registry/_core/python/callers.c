/* Hands the causes of misses and the held leases to Python, and asks Python which call stack caused
 * a miss. */
#include "binding.h"

bool rg_find_caller(Core *core, unsigned *out)
{
    PyObject *number = PyObject_CallNoArgs(core->find_caller);
    if (!number)
        return false;
    unsigned long caller = PyLong_AsUnsignedLong(number);
    Py_DECREF(number);
    *out = caller < RG_CALLERS ? (unsigned)caller : 0;
    return !PyErr_Occurred();
}

PyObject *rg_name_callers(Core *self, PyObject *function)
{
    if (!self->find_caller)
        self->find_caller = Py_NewRef(function);
    return PyLong_FromLong(RG_CALLERS);
}

/* Appends `row` and steals its reference. On failure, drops the list and returns NULL. */
static PyObject *with_row(PyObject *list, PyObject *row)
{
    if (!row || PyList_Append(list, row))
        Py_CLEAR(list);
    Py_XDECREF(row);
    return list;
}

static PyObject *cost_rows(const rg_causes *causes)
{
    PyObject *rows = PyList_New(0);
    for (unsigned caller = 0; caller <= causes->last_caller; caller++)
        for (unsigned cause = 0; rows && cause < RG_CAUSES; cause++) {
            const rg_cost *cost = &causes->costs[caller][cause];
            if (cost->count || cost->nanoseconds)
                rows = with_row(rows, Py_BuildValue("IIkdk", caller, cause, cost->count,
                                                    (double)cost->nanoseconds / 1e9, cost->bytes));
        }
    return rows;
}

static PyObject *held_row(unsigned caller, const rg_held *held)
{
    return Py_BuildValue("Ikkdi", caller, held->leases, held->bytes, (double)held->oldest / 1e9,
                         __builtin_popcount(held->periods));
}

static PyObject *holder_rows(const rg_causes *causes)
{
    const rg_holders *holders =
        causes->abandoned.all.bytes > causes->now.all.bytes ? &causes->abandoned : &causes->now;
    PyObject *rows = PyList_New(0);
    for (unsigned caller = 0; rows && caller <= causes->last_caller; caller++)
        if (holders->callers[caller].leases)
            rows = with_row(rows, held_row(caller, &holders->callers[caller]));
    return rows;
}

void rg_copy_causes(rg_registry *registry, rg_causes *out)
{
    const rg_causes *causes = &registry->stats.causes;
    if (!rg_is_inherited(registry))
        rg_count_holders(registry);
    size_t callers = (out->last_caller = causes->last_caller) + 1;
    memcpy(out->costs, causes->costs, callers * sizeof *out->costs);
    out->now.all = causes->now.all;
    out->abandoned.all = causes->abandoned.all;
    memcpy(out->now.callers, causes->now.callers, callers * sizeof(rg_held));
    memcpy(out->abandoned.callers, causes->abandoned.callers, callers * sizeof(rg_held));
}

PyObject *rg_causes_as_rows(const rg_causes *causes)
{
    return Py_BuildValue("NNN", cost_rows(causes), held_row(0, &causes->now.all),
                         holder_rows(causes));
}
