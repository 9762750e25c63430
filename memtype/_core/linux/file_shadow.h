/* A file's shadow is a second mapping of the file. Nothing reads or writes through that mapping.
 * When the kernel takes a page out of a file, it clears that page's entry in every page table. The
 * program's own mapping gets a new page at its next touch, but in the shadow the entry stays empty.
 *
 * Pages are identified by their number in the file. The caller does the locking. */
#ifndef MT_FILE_SHADOW_H
#define MT_FILE_SHADOW_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    char *start;
    uint64_t pages;
} mt_shadow;

/* The most pages that one call reads or fills. */
#define MT_SHADOW_WINDOW 512

/* Creates a shadow of the file that `fd` refers to. A forked child does not inherit the shadow. */
bool mt_shadow_open(mt_shadow *shadow, int fd);
void mt_shadow_close(mt_shadow *shadow);

/* Makes the shadow at least this long. */
bool mt_shadow_grow(mt_shadow *shadow, uint64_t pages);

/* Says for each page whether the shadow has a page-table entry for it. Returns false if the page
 * tables cannot be read. */
bool mt_shadow_read(const mt_shadow *shadow, uint64_t first, uint64_t count, bool *present);

/* Says for each page of the file whether the page is in memory. In case of doubt, the answer is
 * yes. */
void mt_shadow_resident(const mt_shadow *shadow, uint64_t first, uint64_t count, bool *resident);

/* Maps exactly these pages into the shadow. Pages that are holes in the file get allocated. */
bool mt_shadow_fill(const mt_shadow *shadow, uint64_t first, uint64_t count);

#endif
