/* A mt_cache as a Python object. Python code calls its methods to handle what C cannot. */
#ifndef MT_TABLE_TYPE_H
#define MT_TABLE_TYPE_H

#include "info_type.h"

#define MT_SPANNING 256

typedef struct {
    uint64_t version;
    PyObject *info;
} mt_memo;

typedef struct {
    PyObject_HEAD
    mt_cache *cache;
    /* Whether `detect` returns a caller's `hint=` without checking it. False once the cache is
     * closed. */
    bool takes_hints;
    mt_memo *memos; /* by record index: the MemInfo that a hit returns */
    size_t memo_count;
    /* The MemInfos of answers that span several entries, as for a large numpy array, which lies in
     * two mappings. */
    struct {
        mt_answer answer;
        PyObject *info;
    } spanning[MT_SPANNING];
    PyObject *stamps[MT_MAX_DRIVERS];
    uint64_t hints, hits[MT_CHECKS]; /* counts for the callers that hold the GIL */
    /* A function, or NULL. When C answers a miss for a caller in Python, it calls this function
     * with the seconds that the miss took. */
    PyObject *on_miss;
} Table;

extern PyType_Spec mt_table_spec;
PyObject *mt_memo_make(Table *table, const mt_entry *entry);

mt_inline bool mt_memo_has(Table *table, const mt_entry *entry)
{
    return entry->index < table->memo_count && table->memos[entry->index].version == entry->version;
}

mt_inline PyObject *mt_memo_get(Table *table, const mt_entry *entry)
{
    if (mt_likely(mt_memo_has(table, entry)))
        return Py_NewRef(table->memos[entry->index].info);
    return mt_memo_make(table, entry);
}

#endif
