/* Some steps of answering a miss or making a guard need Python. These functions do those steps by
 * calling methods of Cache. */
#include "binding.h"
#include "failure.h"
#include "readers.h"

#define MAX_REASONS 4096

const char *mt_lasting_text(PyObject *text)
{
    static PyObject *texts; /* maps each str to its bytes, which are never freed */
    if (!texts && !(texts = PyDict_New()))
        return NULL;
    PyObject *bytes = PyDict_GetItemWithError(texts, text);
    if (bytes || PyErr_Occurred())
        return bytes ? PyBytes_AsString(bytes) : NULL;
    if (PyDict_Size(texts) >= MAX_REASONS)
        return "(others)";
    bytes = PyUnicode_AsEncodedString(text, "utf-8", "backslashreplace");
    const char *kept =
        bytes && !PyDict_SetItem(texts, text, bytes) ? PyBytes_AsString(bytes) : NULL;
    Py_XDECREF(bytes);
    return kept;
}

/* Ends a step that began with mt_enter_python. */
static int finish(mt_gil gil, bool done, PyObject *result, PyObject **error)
{
    *error = done ? NULL : mt_fetch_error();
    Py_XDECREF(result);
    mt_leave_python(gil);
    return done ? MEMTYPE_OK : MEMTYPE_FAILED;
}

static int exiting(PyObject **error)
{
    *error = NULL;
    return MEMTYPE_FAILED;
}

bool mt_answer_of(PyObject *info, mt_answer *out)
{
    return (out->kind = mt_info_kind(info)) &&
           mt_as_u64(((Info *)info)->fields[INFO_BASE], &out->base) &&
           mt_as_u64(((Info *)info)->fields[INFO_SIZE], &out->size);
}

int mt_detect_in_python(mt_cache *cache, uint64_t first, uint64_t last, mt_address_from from,
                        mt_answer *out, PyObject **unknown, PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *info = PyObject_CallMethod(cache->object, "_miss", "kkO", first, last - first + 1,
                                         from == MT_BARE_ADDRESS ? Py_True : Py_False);
    bool done = info && mt_answer_of(info, out);
    PyObject *explained = done && unknown && mt_kinds[out->kind].info.type == MEMTYPE_UNKNOWN
                              ? Py_NewRef(info)
                              : NULL;
    int status = finish(gil, done, info, error);
    if (explained)
        *unknown = explained;
    return status;
}

static int fill(mt_cache *cache, uint64_t address, uint64_t last, mt_entry *out, uint64_t *id,
                PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *info, *result = PyObject_CallMethod(cache->object, "_fill", "kk", address, last);
    unsigned trust, driver, flags;
    mt_answer answer;
    bool done = result && PyArg_ParseTuple(result, "OIIkI", &info, &trust, &driver, id, &flags) &&
                mt_answer_of(info, &answer);
    if (done)
        *out = (mt_entry){.first = answer.size ? answer.base : address,
                          .last = answer.size ? answer.base + answer.size - 1 : last,
                          .value = mt_value(answer.kind, driver, trust) | flags};
    return finish(gil, done, result, error);
}

static int start_host_source(mt_cache *cache, PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *result = PyObject_CallMethod(cache->object, "_start_host_source", NULL);
    return finish(gil, result, result, error);
}

static int add_userfaultfd(mt_cache *cache, PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *result = PyObject_CallMethod(cache->object, "_add_userfaultfd", NULL);
    return finish(gil, result, result, error);
}

static int libc_memory(PyObject *array, uint64_t *start, uint64_t *end, PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *function = mt_provided("libc_memory");
    PyObject *result =
        function ? PyObject_CallFunctionObjArgs(function, mt_exporter(array), NULL) : NULL;
    Py_XDECREF(function);
    return finish(gil, result && PyArg_ParseTuple(result, "kk", start, end), result, error);
}

static int watch(mt_cache *cache, uint64_t address, uint64_t first, uint64_t last,
                 const char **refusal, PyObject **error)
{
    mt_gil gil;
    if (!mt_enter_python(&gil))
        return exiting(error);
    PyObject *result =
        PyObject_CallMethod(cache->object, "_watch", "kkk", address, first, last - first + 1);
    *refusal = NULL;
    bool done = result && (result == Py_None || (*refusal = mt_lasting_text(result)));
    return finish(gil, done, result, error);
}

const mt_slow_path mt_slow_path_in_python = {fill, start_host_source, add_userfaultfd, libc_memory,
                                             watch};
