/* The functions that memtype's extension offers to the registry's extension. The two extensions are
 * built and shipped together, so this interface is private and may change freely. Nothing here
 * needs the GIL unless its comment says so. */
#ifndef MT_SERVICES_H
#define MT_SERVICES_H

#include "memtype.h"
#include "ranges/slab.h"

#define MT_SERVICES_CAPSULE "memtype._core.SERVICES"

/* A compact memtype_info: the bounds, and one number that encodes the other fields (kinds.h). */
typedef struct {
    uint64_t base, size;
    uint32_t kind;
} mt_answer;

/* What a guard's owner is told. */
typedef enum {
    MT_PAGES_GONE, /* the guard has ended, because its pages were freed or replaced */
    /* The guard is still valid, but a new lease should get a new registration. An mprotect of the
     * pages is one cause. */
    MT_PAGES_DOUBTED,
    MT_PAGES_UNKNOWN, /* the guard has ended, because a change could have gone unnoticed */
} mt_news;

/* The options for making a guard. */
typedef struct {
    /* Called at the change itself, on any thread, with the cache's lock held. So it must not call
     * the cache, Python or malloc. It is never called after the guard's release.
     * [first, last] is the part of the guard that the news is about. */
    void (*notify)(void *context, mt_news news, uint64_t first, uint64_t last);
    void *context;
    bool skip_files; /* refuse mapped files, because guarding a file faults its pages in */
    bool writes;     /* the owner will write to the pages */
    /* If the caller passed an array, this is the object that owns the array's memory (view.owner),
     * as a borrowed reference. It is NULL for a bare address. The guarded range may reach past the
     * array. The caller need not hold the GIL. */
    struct _object *array;
    /* If the range has been widened, the bytes that the caller asked for. Nobody is freeing those
     * bytes, but another thread may be freeing the rest. Both fields are 0 if the range was not
     * widened. */
    uint64_t asked_first, asked_last;
    /* The owner keeps account of which bytes have changed. So a change that `notify` reports does
     * not end the guard, and later changes to the guard's other pages are reported too. */
    bool partial;
    /* For `memtype run --check`, which would rather miss a change than have no guard. The guard is
     * never refused, and it goes on recording frees after it has ended. */
    bool observes;
    /* The owner has promised that the pages stay mapped, and would carry on without a guard. So the
     * hooks may provide the guard even when a library that bypasses them is loaded. Such a guard
     * still catches most frees, and a file's lost pages. */
    bool promised;
} mt_guard_terms;

/* Why a guard is being tested. */
typedef enum {
    MT_FOR_HIT,   /* a caller is about to use these bytes */
    MT_FOR_VALID, /* a caller asks whether the pages are still there */
    MT_FOR_SWEEP, /* nobody waits for the answer, so tests that are not yet due are left out */
    /* Not a purpose, but a flag that may be added to one. It means that the caller has promised not
     * to wait for the GIL (busy.h). */
    MT_KEEP_GIL = 4,
} mt_purpose;

typedef enum {
    MT_HOLDS,
    MT_ENDED,
    MT_UNSURE, /* other threads keep unmapping, and the wait for them has run out */
} mt_verdict;

/* A guard's traits, as bits. A guard with no traits needs no test, because `notify` has reported
 * every change by the time that `sync` returns. */
enum {
    MT_NEEDS_TEST = 1,
    MT_ENDS_SILENTLY = 2, /* only a test finds that the guard has ended, so it should be swept */
    MT_TEST_NEEDS_GIL = 4,
    MT_ONE_PIECE = 8,  /* testing any one byte tests the whole guard */
    MT_ON_A_FILE = 16, /* both a test and `sweep_files` can find that the guard has ended */
};

typedef struct {
    int state;
    struct _object *type, *value, *traceback;
} mt_gil;

#define MT_EXITING "Python is exiting, and this call needs it"

/* If a call that takes `error` returns MEMTYPE_FAILED, *error owns a Python exception, or is NULL
 * because Python is exiting. */
typedef struct {
    /* `sync` has nothing to do while this count equals the value that `sync` last returned. */
    const _Atomic uint64_t *guard_event_count;
    uint64_t (*sync)(memtype_cache *cache);

    /* Detects the memory. If its type is UNKNOWN, the result is MEMTYPE_NONE, and *error is the
     * MemInfo or NULL. */
    int (*identify)(memtype_cache *cache, uint64_t first, uint64_t last, mt_answer *out,
                    struct _object **error);
    const memtype_info *(*kind)(uint32_t kind);
    bool (*readonly)(memtype_cache *cache, uint64_t first, uint64_t last);

    /* Makes a guard. If none can be made, it returns MEMTYPE_NONE, and sets *reason to text that
     * lasts as long as the process. */
    int (*vouch)(memtype_cache *cache, uint64_t first, uint64_t last, const mt_guard_terms *terms,
                 memtype_guard **out, const char **reason, struct _object **error);
    /* Makes a guard that trusts the caller's promise that the pages stay mapped. The guard ends
     * only if the cache happens to see a free. Returns NULL if memory runs out. */
    memtype_guard *(*guard_for_keep)(memtype_cache *cache, uint64_t first, uint64_t last, bool host,
                                     const mt_guard_terms *terms);
    unsigned (*traits)(const memtype_guard *guard);
    mt_verdict (*test)(memtype_guard *guard, uint64_t first, uint64_t last, mt_purpose purpose);
    void (*release)(memtype_guard *guard);
    /* Ends the guards whose files have lost pages. It costs one fstat for each file. Call it with
     * no lock held. */
    void (*sweep_files)(void);
    /* As mt_prefault in linux/prefault.h. It can take seconds, so call it without the GIL. */
    int (*prefault)(uint64_t first, uint64_t last, int node);

    /* Takes the GIL, or returns false if Python is exiting. Any exception that is set is saved and
     * cleared, and leave_python restores it. */
    bool (*enter_python)(mt_gil *gil);
    void (*leave_python)(mt_gil gil);

    /* GIL held. NULL or false leaves an exception set. */
    struct _object *(*info_of)(const mt_answer *answer);
    bool (*answer_of)(struct _object *info, mt_answer *out);
    /* Returns what detect(..., hint=hint) would return, as a borrowed reference, if the cache
     * accepts this hint without verifying it. Otherwise returns NULL, with no exception set. */
    struct _object *(*unchecked_hint)(memtype_cache *cache, struct _object *hint);
    const struct mt_buffer_services *buffers; /* python/buffer_services.h */
} mt_services;

#endif
