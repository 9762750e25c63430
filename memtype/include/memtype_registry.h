/* The registration cache from C and C++. Include Python.h first; there is nothing to link.
 *
 *     const memtype_registry_api *api = memtype_registry_import();   // with the GIL
 *     memtype_registry *registry = api->registry(object);            // with the GIL
 *     memtype_lease lease;
 *     if (api->acquire(registry, address, nbytes, 0, &lease) == MEMTYPE_OK) {
 *         ...
 *         api->release(registry, &lease);
 *     }
 *
 * Every function but registry() works on any thread, with or without the GIL. A function takes the
 * GIL only to run Python code: to call a registrar, callback or driver written in Python, to start
 * a source, or to look at some GPU allocations for the first time. A call that can register
 * releases the GIL while a GPU's driver is busy. Once Python has begun to exit, a call that needs
 * the GIL returns MEMTYPE_FAILED. */
#ifndef MEMTYPE_REGISTRY_H
#define MEMTYPE_REGISTRY_H

#include "memtype.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to the end of memtype_registry_api. */
#define MEMTYPE_REGISTRY_API_VERSION 2

/* Access, as bits. 0 is local access, as much as the memory allows. */
enum { MEMTYPE_READ = 1, MEMTYPE_WRITE = 2, MEMTYPE_REMOTE_READ = 4, MEMTYPE_REMOTE_WRITE = 8 };

typedef struct memtype_registry memtype_registry;

typedef struct memtype_lease {
    uint64_t address, nbytes; /* what was asked for */
    uint64_t offset;          /* the address minus the region's start */
    uint64_t region_id;
    struct _object *handle; /* borrowed until the release; NULL with a native registrar */
    uint64_t handle_value;  /* the handle if it is an integer, or else 0: see keys() */
    void *region;           /* private; NULL once released */
} memtype_lease;

/* What an RDMA work request needs. Use `address` for the first byte in a work request. For a
 * dma-buf, it differs from that byte's address in memory. */
typedef struct memtype_keys {
    uint32_t lkey, rkey;
    uint64_t address;
} memtype_keys;

/* One registration. The registry sets all but the last two fields, and a native registrar fills in
 * those two. */
typedef struct memtype_region {
    uint64_t region_id, address, nbytes;
    unsigned access; /* never 0 */
    uint64_t handle_value;
    memtype_keys keys; /* optional; `address` is preset to the region's */
} memtype_region;

/* Bits of memtype_registrar.flags. Each means what the Python member of that name does. */
enum {
    MEMTYPE_EXACT = 1,
    MEMTYPE_SINGLE_THREAD = 2,
    MEMTYPE_LOCKS_PAGES = 4,
    MEMTYPE_HIDES_PAGES_FROM_FORK = 8,
    MEMTYPE_NO_OVERLAP = 16 /* `overlaps = False` */
};

/* A native registrar: a registrar written in C. Pass registry.Registry a capsule that has this name
 * and points to a memtype_registrar. The struct is copied, and the capsule is held for as long as
 * the registry lives. Both functions are called on any thread, possibly on several at once, with or
 * without the GIL and with no lock of ours held. They return 0 or an errno value. After ENOMEM,
 * ENOSPC or EAGAIN, idle regions are evicted and register_region is called again. */
#define MEMTYPE_REGISTRAR_CAPSULE "memtype.registrar"

typedef struct memtype_registrar {
    uint32_t version; /* MEMTYPE_REGISTRY_API_VERSION */
    const char *name; /* for messages */
    void *context;
    int (*register_region)(void *context, memtype_region *region, const memtype_info *info);
    int (*deregister_region)(void *context, const memtype_region *region);
    uint64_t alignment; /* 0: the page */
    uint64_t max_size;  /* 0: any */
    unsigned types;     /* bits such as 1 << MEMTYPE_HOST; 0: all */
    unsigned flags;
} memtype_registrar;

typedef struct memtype_range {
    uint64_t address, nbytes;
} memtype_range;

typedef struct memtype_keep memtype_keep;

typedef struct memtype_registry_api {
    uint32_t version;
    /* GIL held. Returns the registry inside a registry.Registry. The pointer is valid while you
     * hold that object. On failure, returns NULL with an exception set. */
    memtype_registry *(*registry)(struct _object *object);
    int (*acquire)(memtype_registry *registry, uint64_t address, uint64_t nbytes, unsigned access,
                   memtype_lease *out);
    /* Returns a lease on a hit, and MEMTYPE_NONE on a miss. Never waits for the GIL, a registrar or
     * a deregistration. */
    int (*try_acquire)(memtype_registry *registry, uint64_t address, uint64_t nbytes,
                       unsigned access, memtype_lease *out);
    int (*valid)(memtype_registry *registry, const memtype_lease *lease);
    /* Returns MEMTYPE_INVALID if the lease has already been released. */
    int (*release)(memtype_registry *registry, memtype_lease *lease);
    /* The message behind this thread's last MEMTYPE_FAILED. */
    const char *(*error)(void);

    /* Added in version 2. Each function below does what Registry's method of the same name does, if
     * there is one. */

    int (*keep)(memtype_registry *registry, uint64_t address, uint64_t nbytes, memtype_keep **out);
    int (*end_keep)(memtype_registry *registry, memtype_keep *keep); /* call it once */
    int (*invalidate)(memtype_registry *registry, uint64_t address, uint64_t nbytes);
    int (*flush)(memtype_registry *registry);
    /* `access` must have a remote bit. Releasing the lease withdraws the region. */
    int (*publish)(memtype_registry *registry, uint64_t address, uint64_t nbytes, unsigned access,
                   memtype_lease *out);
    /* Gives all `count` leases or, on a failure, none. An empty range gets a lease with no region
     * and a region_id of 0. */
    int (*acquire_many)(memtype_registry *registry, const memtype_range *ranges, size_t count,
                        unsigned access, memtype_lease *out);
    /* Releases the leases that are still held, and skips the rest. */
    int (*release_many)(memtype_registry *registry, memtype_lease *leases, size_t count);
    /* Sets the registry's one callback, which runs before each deregistration, on the deregistering
     * thread. NULL removes the callback, but a call to it that has begun may still be running. */
    int (*on_drop)(memtype_registry *registry,
                   void (*callback)(void *context, const memtype_region *region), void *context);
    /* The keys of a held lease, with `address` at the lease's first byte. MEMTYPE_NONE if the
     * registrar is written in Python and has no `keys` method. */
    int (*keys)(memtype_registry *registry, const memtype_lease *lease, memtype_keys *out);
} memtype_registry_api;

#ifdef Py_PYTHON_H
/* GIL held. On failure, returns NULL with an exception set. */
static inline const memtype_registry_api *memtype_registry_import(void)
{
    const memtype_registry_api *api =
        (const memtype_registry_api *)PyCapsule_Import("registry._core.API", 0);
    if (api && api->version < MEMTYPE_REGISTRY_API_VERSION) {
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
