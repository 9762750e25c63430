/* One call into a registry: how it fails, when it has the GIL, and how it waits for other threads.
 */
#ifndef RG_CALL_H
#define RG_CALL_H

#include "registry.h"

typedef struct {
    bool failed, out_of_memory;
    int code;               /* an errno value if a registrar refused; otherwise 0 */
    struct _object *object; /* or NULL: an exception, or the MemInfo that explains `text` */
    char text[320];         /* empty if the exception says it all */
} rg_failure;

/* What a caller wants a lease on. */
typedef struct {
    uint64_t first, last;
    unsigned needs;
    bool publish;
    size_t row;            /* in its batch */
    struct _object *array; /* borrowed: what holds the memory; NULL for a bare address */
    uint64_t run_last;     /* in a batch, the last byte of this row's run of touching rows; or 0 */

    /* The rest is filled in by the search for a hit, or by the miss. */
    bool identified;
    mt_answer answer;
    /* The bounds of the whole array that contains the range; unset if `owner.last` is 0. */
    rg_span owner;
    bool is_allocated; /* an allocator owns that array; set only if rg_affects_copies */
    /* Nanoseconds spent on finding the Python call stack that made this request (see counts.h). */
    uint64_t spent;
    /* A region fits the request, but the test of its guard timed out, because other threads kept
     * unmapping memory. */
    bool unsure;
    /* If the last search found no overlapping region, the value that registry->openings had then;
     * otherwise 0. While that value is unchanged, searching again would find nothing. */
    uint64_t alone_at;
} rg_request;

/* Regions linked through `next_in_call`. */
typedef struct {
    rg_region *first, *last;
} rg_chain;

typedef struct rg_call {
    bool from_python; /* the caller holds the GIL */
    /* If not NULL, this function runs before a miss, and fills in the parts of the request that
     * only the caller knows. */
    bool (*describe)(struct rg_call *call, rg_request *request);
    unsigned caller; /* see counts.h */
    size_t row;      /* in a batch, the row that failed */

    /* The regions that this call must deregister. A failure on a region in `asked` fails the call.
     * A failure on a region in `incidental` is only logged. */
    rg_chain asked, incidental;

    /* The call must wait for other threads' deregistrations in this range; unset if `last` is 0. */
    rg_span awaited;

    unsigned depth; /* how deeply rg_enter is nested */
    union {
        mt_gil gil;
        void *thread_state;
    };

    /* A KeyboardInterrupt or the like. The call still ends its regions, and raises this exception
     * afterwards. */
    struct _object *interrupt;
    rg_failure failure;
} rg_call;

/* The Python services that every registry uses, even one with a native registrar. All but the first
 * two take the GIL themselves, and do nothing once Python is exiting. */
typedef struct {
    void *(*release_gil)(void);
    void (*restore_gil)(void *thread_state);
    /* Calls rg_sleep without the GIL, then runs signal handlers. False if the wait should end. */
    bool (*sleep)(rg_registry *registry, uint64_t wakes, rg_call *call);
    void (*discard)(struct _object *object);
    void (*log)(rg_failure *failure, rg_call *call); /* takes over the failure's object */
    /* Asks the other registries to end up to `count` idle regions each. True if any did. */
    bool (*make_way)(rg_registry *registry, int code, uint64_t count, rg_call *call);
    void (*close_orphans)(rg_call *call);
    bool (*start_threads)(void); /* starts the threads that registries want, without waiting */
} rg_interpreter;

extern const rg_interpreter *rg_py_services __attribute__((visibility("hidden")));
extern _Atomic long rg_open_registries __attribute__((visibility("hidden")));
/* The number of registries that were garbage-collected while open. The next miss in any other
 * registry closes them. */
extern _Atomic long rg_orphans __attribute__((visibility("hidden")));

/* How many misses this thread has under way, and how many regions it has claimed for
 * deregistration, across all registries. */
typedef struct {
    uint64_t misses, claims;
} rg_thread_work;

extern _Thread_local rg_thread_work rg_this_thread __attribute__((visibility("hidden")));

mt_inline bool rg_thread_is_busy(void) { return rg_this_thread.misses || rg_this_thread.claims; }

/* An initializer would also zero the failure's text, which is too slow for every call. */
mt_inline void rg_begin_call(rg_call *call, bool from_python)
{
    call->from_python = from_python;
    call->describe = NULL;
    call->caller = call->depth = 0;
    call->asked.first = call->incidental.first = NULL;
    call->awaited.last = 0;
    call->failure.failed = false;
    call->failure.object = call->interrupt = NULL;
}

mt_inline bool rg_went_well(const rg_call *call)
{
    return mt_likely(!call->failure.failed && !call->interrupt);
}

/* These record the call's failure, unless it has one already, and return false. */
__attribute__((format(printf, 3, 4))) bool rg_fail(rg_call *call, int code, const char *format,
                                                   ...);
/* `status` is what a function of mt_services returned */
bool rg_fail_with_status(rg_call *call, int status, struct _object *error);

/* Identifies the memory in a span. UNKNOWN is an answer here, and not a failure. */
bool rg_ask_cache(rg_registry *registry, rg_span span, mt_answer *answer, rg_call *call);
void rg_clear_failure(rg_call *call);
bool rg_require_open(rg_registry *registry, rg_call *call);

/* Put these two calls round any work that may call the registrar. They can nest. In between, the
 * GIL is held if the registrar or a callback is written in Python, and released otherwise. rg_enter
 * returns false if Python is exiting. */
bool rg_enter(rg_registry *registry, rg_call *call);
void rg_leave(rg_registry *registry, rg_call *call);

void rg_wake(rg_registry *registry); /* lock held */
/* Returns once the count of wakes differs from `wakes`, or after the time given. */
void rg_sleep(rg_registry *registry, uint64_t wakes, uint64_t nanoseconds);

#endif
