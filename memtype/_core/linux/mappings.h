/* The process's memory mappings, from PROCMAP_QUERY or, before Linux 6.11, /proc/self/maps.
 * Everything here is safe on any thread, needs no GIL and does not call malloc. */
#ifndef MT_MAPPINGS_H
#define MT_MAPPINGS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MT_MAPPING_NAME_SIZE 4096

typedef struct {
    uint64_t first, last;   /* inclusive */
    uint64_t device, inode; /* as stat gives them */
    uint64_t offset;        /* of `first` in the file */
    bool readable, writable, executable, shared;
    bool anonymous; /* private, with no file behind it */
    /* The path. It may be left empty for an anonymous mapping. */
    char name[MT_MAPPING_NAME_SIZE];
} mt_mapping;

/* Returns 0, ENOENT if nothing is mapped at the address, or another errno value. */
int mt_mapping_at(uint64_t address, mt_mapping *out);

/* Both functions call `visit` on each mapping that overlaps [first, last], in order, until `visit`
 * returns false. They return 0 or an errno value. mt_mappings_scan always reads the text of
 * /proc/self/maps, which has the name of every mapping. It opens the file anew, so it also works on
 * a thread with a private descriptor table. */
typedef bool (*mt_mapping_visitor)(const mt_mapping *mapping, void *context);
int mt_mappings_walk(uint64_t first, uint64_t last, mt_mapping_visitor visit, void *context);
int mt_mappings_scan(uint64_t first, uint64_t last, mt_mapping_visitor visit, void *context);

/* Whether PROCMAP_QUERY works here. */
bool mt_mappings_can_query(void);

/* Whether the mapping is of a GPU's device node or a dma-buf. Such memory is never treated as host
 * memory. */
bool mt_mapping_is_gpu(const mt_mapping *mapping);

#endif
