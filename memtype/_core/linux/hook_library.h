/* What the installer needs to know about a loaded library: its code, and the functions in it. */
#ifndef MT_HOOK_LIBRARY_H
#define MT_HOOK_LIBRARY_H

#include <link.h>

#include "hook_code.h"

typedef struct {
    mt_range code;  /* in whole pages */
    int protection; /* as the loader set it */
    /* The unwinder's index (.eh_frame_hdr), which lists the functions even of a stripped library.
     * The functions are numbered in order of address. */
    const uint8_t *unwind_index;
    int functions;
} mt_library;

/* False if the library has no segment of read-only code. */
bool mt_library_read(const struct dl_phdr_info *info, mt_library *out);

/* The number of the function that holds an address, or -1. */
int mt_function_at(const mt_library *library, const void *address);

/* A function's code, without the padding after it. The range is empty if there is no such
 * function. */
mt_range mt_function_code(const mt_library *library, int number);

static inline bool mt_holds(mt_range range, const void *address)
{
    return range.start <= (uintptr_t)address && (uintptr_t)address < range.end;
}

#endif
