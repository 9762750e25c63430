/* What the files of the Python binding share. Unless a file says otherwise, the GIL is held. */
#ifndef MT_BINDING_H
#define MT_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "table_type.h"

#define MT_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* detect.c */
/* The C base class of memtype.Cache. */
typedef struct {
    PyObject_HEAD
    Table *table;
} Detector;

extern PyType_Spec mt_detector_spec;
extern PyMethodDef mt_detect_functions[];
/* Returns a borrowed reference to `cache`, or to the default cache if `cache` is NULL. */
Detector *mt_detector(PyObject *cache);
PyObject *mt_unchecked_hint(mt_cache *cache, PyObject *hint); /* as in mt_services */

/* gil.c */
extern PyMethodDef mt_gil_functions[];
bool mt_enter_python(mt_gil *gil); /* takes the GIL; fails once Python has begun to exit */
void mt_leave_python(mt_gil gil);

/* slow_path.c */
extern const mt_slow_path mt_slow_path_in_python;
const char *mt_lasting_text(PyObject *text); /* copies a str once; the copy is never freed */
bool mt_answer_of(PyObject *info, mt_answer *out);
/* Answers a miss in Python. It takes the GIL itself, as mt_slow_path's steps do. If the answer is
 * UNKNOWN and `unknown` is not NULL, *unknown receives the answer's MemInfo. */
int mt_detect_in_python(mt_cache *cache, uint64_t first, uint64_t last, mt_address_from from,
                        mt_answer *out, PyObject **unknown, PyObject **error);

/* guard_type.c */
extern PyType_Spec mt_guard_spec;
mt_guard *mt_guard_of(PyObject *object);

/* buffers.c */
extern PyMethodDef mt_buffer_functions[], mt_waiting_functions[];
/* Returns false, with no exception set, if the buffer is invalid or only Python can read it. */
bool mt_locate(PyObject *buffer, uint64_t *address, uint64_t *nbytes);
int mt_view(PyObject *buffer, memtype_view *out);

/* host.c, hooks.c, api.c */
extern PyMethodDef mt_host_functions[], mt_pool_functions[], mt_hook_functions[];
extern const memtype_api mt_api;
extern const mt_services mt_services_for_registry; /* services.c */

/* binding.c */
extern PyTypeObject *mt_info_type, *mt_table_type, *mt_detector_type, *mt_guard_type;
PyObject *mt_provide(PyObject *module, PyObject *function);
PyObject *mt_provided(const char *name); /* a function marked with @_core.provide */
void mt_free_object(PyObject *self);
int mt_as_u64(PyObject *number, void *out); /* an "O&" converter */

/* The last byte of a query. A length of 0 counts as 1. False if the range wraps. */
mt_inline bool mt_last_byte(uint64_t address, uint64_t nbytes, uint64_t *last)
{
    return !__builtin_add_overflow(address, nbytes - (nbytes != 0), last);
}

#endif
