/* memtype from C and C++. Add memtype.get_include() to the include path and include Python.h first;
 * there is nothing to link.
 *
 *     const memtype_api *memtype = memtype_import();      // with the GIL
 *     memtype_cache *cache = memtype->cache(NULL);        // with the GIL
 *     memtype_info info;
 *     if (memtype->detect(cache, address, nbytes, &info) == MEMTYPE_OK) ...   // on any thread
 *
 * A call marked "any thread" works with or without the GIL. Such a call takes the GIL if it needs
 * Python. So do not make one while you hold a lock that a thread with the GIL may wait for. */
#ifndef MEMTYPE_H
#define MEMTYPE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the end of memtype_api. */
#define MEMTYPE_API_VERSION 1

struct _object; /* PyObject */

enum { MEMTYPE_UNKNOWN, MEMTYPE_HOST, MEMTYPE_PINNED, MEMTYPE_DEVICE, MEMTYPE_MANAGED };

enum {
    MEMTYPE_ORIGIN_UNKNOWN,
    MEMTYPE_ORIGIN_PLAIN,
    MEMTYPE_ORIGIN_POOL,
    MEMTYPE_ORIGIN_VMM,
    MEMTYPE_ORIGIN_IPC,
    MEMTYPE_ORIGIN_EXTERNAL,
    MEMTYPE_ORIGIN_REGISTERED
};

enum {
    MEMTYPE_CPU_ACCESS = 1,
    MEMTYPE_RDMA = 2,
    MEMTYPE_DMA_BUF = 4,
    MEMTYPE_SHARE_FD = 8,
    MEMTYPE_LEGACY_IPC = 16,
    MEMTYPE_CAPABILITIES_KNOWN = 1 << 30 /* if this bit is clear, ignore the others */
};

enum {
    MEMTYPE_OK = 0,
    MEMTYPE_NONE = 1,     /* no entry, no guard, no hit */
    MEMTYPE_INVALID = -1, /* a range that wraps, a field out of range, or a closed cache */
    MEMTYPE_NO_MEMORY = -2,
    MEMTYPE_FAILED = -3 /* Python raised: error() has the message */
};

typedef struct memtype_info {
    uint64_t base, size; /* size 0: not known */
    int32_t type;
    int32_t device;   /* -1: none, or not known */
    int16_t imported; /* 1, 0, or -1: not known */
    int16_t origin;
    uint32_t capabilities;
    /* Either may be NULL. Strings that memtype returns last as long as the process. */
    const char *backend, *pci_bus_id;
} memtype_info;

typedef struct memtype_change {
    uint64_t address, nbytes;
    int freed; /* 0 if the range was recorded, pinned or otherwise changed */
} memtype_change;

typedef struct memtype_view {
    uint64_t address, nbytes;
    int dense, readonly;
    struct _object *owner; /* a new reference, which holds the buffer's export or storage */
} memtype_view;

typedef struct memtype_cache memtype_cache;
typedef struct memtype_guard memtype_guard;

typedef struct memtype_api {
    uint32_t version;

    /* These three need the GIL. On failure they return NULL or -1, with an exception set. */

    /* The cache inside a memtype.Cache, valid while you hold that object. Pass NULL to get the
     * default cache. */
    memtype_cache *(*cache)(struct _object *object);
    /* The guard inside a memtype.Guard, valid while you hold that object. */
    memtype_guard *(*guard_of)(struct _object *object);
    /* The bytes of a buffer, as memtype.support.view gives them. */
    int (*view)(struct _object *buffer, memtype_view *out);

    /* Any thread. A hit on one entry takes neither the GIL nor a lock. Anything else may take the
     * GIL. If the caller holds the GIL, the call releases it while a GPU's driver is busy. *out is
     * meaningful only after MEMTYPE_OK. */
    int (*detect)(memtype_cache *cache, uint64_t address, uint64_t nbytes, memtype_info *out);
    /* Any thread, never the GIL. Gives the one entry that holds the whole range, or MEMTYPE_NONE.
     * No driver checks the entry, and no hit is counted. */
    int (*lookup)(memtype_cache *cache, uint64_t address, uint64_t nbytes, memtype_info *out);
    /* Any thread, never the GIL. The entry is trusted until forget() is called on it. */
    int (*record)(memtype_cache *cache, const memtype_info *info);
    /* Any thread. Takes the GIL only if the cache has subscribers. */
    int (*forget)(memtype_cache *cache, uint64_t address, uint64_t nbytes);

    /* Any thread; both functions take the GIL. guard() returns MEMTYPE_NONE if there is no reliable
     * way to tell when the pages change. */
    int (*guard)(memtype_cache *cache, uint64_t address, uint64_t nbytes, memtype_guard **out);
    void (*guard_release)(memtype_guard *guard);
    /* Any thread. Takes the GIL only for a driver whose stamp is written in Python. Tests the
     * mappings under a part of the guarded range, or all of it if nbytes is 0. After returning 0
     * for a guard, it always returns 0 for that guard. */
    int (*guard_valid)(memtype_guard *guard, uint64_t address, uint64_t nbytes);
    /* Any thread. Whether changes() always reports the end of this guard. If so, a caller that
     * follows the changes need not test the guard. */
    int (*guard_is_logged)(const memtype_guard *guard);

    /* Any thread, never the GIL. Use these two to maintain a cache of your own that depends on
     * guards. changes() counts the ranges that were freed, forgotten or recorded. read_changes()
     * returns up to `room` of those ranges, starting at *cursor, and advances *cursor. If the
     * cursor is too old, the change returned is {0, UINT64_MAX, 1}, and you must test all your
     * guards. */
    uint64_t (*changes)(memtype_cache *cache);
    size_t (*read_changes)(memtype_cache *cache, uint64_t *cursor, memtype_change *out,
                           size_t room);
    /* A counter that saves calls to changes(). Read the counter, and then call changes(). The
     * result of changes() stays valid while the counter keeps its value. Read the counter
     * atomically, with acquire order. */
    const uint64_t *pulse;

    /* The message behind this thread's last MEMTYPE_FAILED. */
    const char *(*error)(void);
} memtype_api;

#ifdef Py_PYTHON_H
/* GIL held. On failure, returns NULL with an exception set. */
static inline const memtype_api *memtype_import(void)
{
    const memtype_api *api = (const memtype_api *)PyCapsule_Import("memtype._core.API", 0);
    if (api && api->version < MEMTYPE_API_VERSION) {
        PyErr_SetString(PyExc_ImportError, "this extension needs a newer memtype: upgrade it");
        return NULL;
    }
    return api;
}
#endif

#ifdef __cplusplus
}
#endif

#endif
