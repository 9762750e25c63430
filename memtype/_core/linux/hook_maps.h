/* Reads /proc/self/maps inside the hook. The hook cannot use mappings.h, because that code calls
 * libc. */
#ifndef MT_HOOK_MAPS_H
#define MT_HOOK_MAPS_H

#include "hook_code.h"

typedef struct {
    /* The mapping that was read last. */
    mt_range range;
    uint64_t offset;
    bool shared;

    long file;
    long got; /* the last result of read(): 0 at the end of the file, and negative on an error */
    long used;
    char text[256];
} mt_maps;

void mt_maps_open(mt_maps *maps);
void mt_maps_close(mt_maps *maps);

/* Reads the next mapping. False at the end, or on an error. */
bool mt_maps_next(mt_maps *maps);

/* Whether shared mappings cover all of a range. False if /proc/self/maps cannot be read. */
bool mt_maps_all_shared(mt_range range);

#endif
