/* Finds the file behind a mapping, and learns which changes show in the file's ctime. Everything
 * here is safe on any thread and needs no GIL. */
#ifndef MT_FILE_LOOKUP_H
#define MT_FILE_LOOKUP_H

#include <time.h>

#include "mappings.h"

typedef struct {
    int fd; /* O_PATH */
    bool on_disk;
    bool fine_grained; /* every change after a stat gets a new ctime, however soon it comes */
} mt_opened_file;

/* Returns NULL, or the reason why the file's changes cannot be checked. */
const char *mt_file_open(const mt_mapping *mapping, mt_opened_file *out);

/* The clock that file times come from. It moves once a tick, which is 1 to 10 ms. */
struct timespec mt_file_clock(void);

#endif
