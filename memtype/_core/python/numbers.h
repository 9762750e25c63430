/* Reads the addresses and lengths that a caller passes as Python ints. */
#ifndef MT_NUMBERS_H
#define MT_NUMBERS_H

#include <Python.h>

#include "ranges/slab.h"

/* Reads an exact int from 1 to 2**63 - 1, a range in which the sum of two cannot wrap. For anything
 * else it returns false, with no exception set. */
mt_inline bool mt_peek_number(PyObject *object, uint64_t *out)
{
    int overflow;
    long value = PyLong_CheckExact(object) ? PyLong_AsLongAndOverflow(object, &overflow) : 0;
    *out = (uint64_t)value;
    return value > 0;
}

/* An exact int that fits in 64 bits. False, with no exception set, for anything else. */
mt_inline bool mt_read_number(PyObject *object, uint64_t *out)
{
    if (!PyLong_CheckExact(object))
        return false;
    *out = PyLong_AsUnsignedLong(object);
    if (mt_likely(*out != UINT64_MAX) || !PyErr_Occurred())
        return true;
    PyErr_Clear();
    return false;
}

#endif
