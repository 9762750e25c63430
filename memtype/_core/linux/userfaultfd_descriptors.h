/* A set of userfaultfd descriptors, and the system calls made on them. Each function that returns
 * an int returns 0 or an errno value. */
#ifndef MT_USERFAULTFD_DESCRIPTORS_H
#define MT_USERFAULTFD_DESCRIPTORS_H

#include "mappings.h"
#include "ranges/clock.h"
#include "userfaultfd_spans.h"

typedef struct {
    struct {
        int fd;
        uint64_t inode;    /* to detect that the program closed `fd` and reused its number */
        uint64_t own_page; /* a page that is always watched, for mt_userfaultfd_settle */
        _Atomic bool used; /* whether it has watched anything besides `own_page` */
    } each[MT_USERFAULTFD_DESCRIPTORS];
    char *own_pages;
} mt_descriptors;

int mt_descriptors_open(mt_descriptors *set, int count); /* opens the first `count` */
void mt_descriptors_abandon(mt_descriptors *set); /* undoes the open; no thread may be reading */
void mt_descriptors_close(const mt_descriptors *set); /* closes those that are still ours */
/* Unmaps each descriptor's `own_page`. The resulting events wake the reader thread. */
void mt_descriptors_unmap(const mt_descriptors *set);
bool mt_descriptors_are_ours(const mt_descriptors *set); /* the program has closed none */

/* Registers the range with descriptor number `*descriptor`. If another of our descriptors already
 * watches the range, it uses that one instead, and stores its number in `*descriptor`. */
int mt_descriptors_register(mt_descriptors *set, unsigned *descriptor, uint64_t first,
                            uint64_t last);
void mt_descriptors_unregister(mt_descriptors *set, unsigned descriptor, const mt_mapping *mapping);

/* Removes write protection from a page. No page is ever protected, so this only serves as a test.
 * The kernel answers ENOENT if the page is not watched, and EAGAIN while any of the descriptor's
 * mappings has a change whose event is unread. EAGAIN is retried for up to `patience_ns`. */
int mt_descriptors_unprotect(const mt_descriptors *set, unsigned descriptor, uint64_t address,
                             uint64_t patience_ns);

#endif
