/* Converts C counters to Python objects. The GIL is held. A NULL result has an exception set. */
#ifndef MT_TALLIES_H
#define MT_TALLIES_H

#include <Python.h>

#include "ranges/reasons.h"

/* Sets dict[key] to `count`, unless that is 0, and releases `key`. On a failure it releases the
 * dict too, and returns NULL. */
static inline PyObject *mt_with_count(PyObject *dict, PyObject *key, uint64_t count)
{
    PyObject *value = dict && key ? PyLong_FromUnsignedLong(count) : NULL;
    if (!value || (count && PyDict_SetItem(dict, key, value)))
        Py_CLEAR(dict);
    Py_XDECREF(value);
    Py_XDECREF(key);
    return dict;
}

/* The dict's keys are the exponents that mt_size_class returns. */
static inline PyObject *mt_sizes_as_dict(const uint64_t sizes[65])
{
    PyObject *dict = PyDict_New();
    for (long exponent = 0; dict && exponent <= 64; exponent++)
        dict = mt_with_count(dict, PyLong_FromLong(exponent), sizes[exponent]);
    return dict;
}

static inline PyObject *mt_reasons_as_dict(mt_reasons *reasons)
{
    PyObject *dict = PyDict_New();
    uint64_t counts[MT_MAX_REASONS + 1];
    const char *texts[MT_MAX_REASONS + 1];
    for (unsigned row = 0; dict && row <= MT_MAX_REASONS; row++) {
        counts[row] = mt_load(reasons->rows[row].count);
        texts[row] = mt_load(reasons->rows[row].text) ?: "(others)";
        uint64_t total = 0; /* two rows can have equal text at different addresses */
        for (unsigned twin = 0; twin <= row; twin++)
            total += strcmp(texts[twin], texts[row]) ? 0 : counts[twin];
        dict = mt_with_count(
            dict, PyUnicode_DecodeUTF8(texts[row], (Py_ssize_t)strlen(texts[row]), "replace"),
            total);
    }
    return dict;
}

#endif
