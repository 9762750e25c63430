/* The function by which torch frees a segment of a heap.
 *
 * torch calls this function with the allocator's lock held, and other threads wait for that lock
 * with the GIL held. So the function must not take the GIL. It only records the address, and a
 * later call into the heap frees the segment. */
#include "heap.h"

#include <stdatomic.h>
#include <stdlib.h>

struct freed {
    void *address;
    struct freed *next;
};

static _Atomic(struct freed *) noted;
static struct freed *taken; /* under the GIL */

void heap_free_segment(void *address, size_t Py_UNUSED(nbytes), int Py_UNUSED(device),
                       void *Py_UNUSED(stream))
{
    struct freed *freed = malloc(sizeof *freed);
    if (!freed)
        return; /* the segment stays allocated */
    freed->address = address;
    freed->next = atomic_load(&noted);
    while (!atomic_compare_exchange_weak(&noted, &freed->next, freed))
        ;
}

PyObject *heap_drop_freed_segments(PyObject *Py_UNUSED(module), PyObject *segments)
{
    while (taken || (taken = atomic_exchange(&noted, NULL))) {
        PyObject *address = PyLong_FromVoidPtr(taken->address);
        if (!address)
            return NULL;
        struct freed *freed = taken;
        taken = freed->next;
        free(freed);
        int status = PyDict_Contains(segments, address);
        if (status > 0)
            status = PyDict_DelItem(segments, address);
        Py_DECREF(address);
        if (status < 0)
            return NULL;
    }
    Py_RETURN_NONE;
}
