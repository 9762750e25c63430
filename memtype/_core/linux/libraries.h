/* Finds the "unheard" libraries: those that make memory system calls with instructions of their
 * own, as Go's runtime and some Rust crates do. The libc hooks hear none of those calls.
 *
 * Everything here is safe on any thread and needs no GIL. These functions may call malloc. Call
 * them only while the hooks are installed, because only the hooks report that code has been
 * mapped. */
#ifndef MT_LIBRARIES_H
#define MT_LIBRARIES_H

#include <stdbool.h>

/* One such library. The entry lasts as long as the process, even if the library is unloaded. */
typedef struct mt_unheard {
    _Atomic(struct mt_unheard *) next;
    const char *path;
    const char *refusal; /* the message for refusing a guard on memory that it may own */
} mt_unheard;

/* The head of the list of unheard libraries, or NULL. The list only grows. Each call searches the
 * code that was mapped after the previous call, and costs two loads if there is no new code. */
const mt_unheard *mt_unheard_libraries(void);

/* Whether malloc is in an unheard library, as of the last mt_unheard_libraries. */
bool mt_malloc_is_unheard(void);

#endif
