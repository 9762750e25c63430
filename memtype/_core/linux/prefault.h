/* Faults pages in ahead of a call that would take the faults one by one, as a driver does when it
 * pins new memory. Everything here is safe on any thread and needs no GIL. */
#ifndef MT_PREFAULT_H
#define MT_PREFAULT_H

#include <stdbool.h>
#include <stdint.h>

/* For a smaller range, it is not worth starting threads or checking the free memory. */
#define MT_LARGE_RANGE (32u << 20)

/* The bytes that the process can still take before the kernel kills something: what is free or can
 * be reclaimed or swapped, within the limits of its cgroups. UINT64_MAX if that is not known. */
uint64_t mt_available_memory(void);

/* Faults in [first, last] on this thread. Returns 0 or an errno value: EINVAL before Linux 5.14. */
int mt_populate(uint64_t first, uint64_t last, bool writes);

#define MT_CALLERS_NODE (-1)

typedef enum {
    MT_READING,
    MT_WRITING,
    MT_COLLAPSING, /* for a memfd, which by default gets huge pages only by MADV_COLLAPSE */
} mt_fault_mode;

/* Faults in [first, last] on several threads, which inherit the caller's memory policy and allowed
 * CPUs. If some of those CPUs are on NUMA node `node`, the threads use only those. Returns the same
 * values as mt_populate. */
int mt_fault_in(uint64_t first, uint64_t last, mt_fault_mode mode, int node);

/* Like mt_fault_in, but for memory that the program allocated. It returns at once if the range is
 * small or mostly resident. Only anonymous memory is faulted for writing, so no page of a file is
 * copied or made dirty. Returns 0 or an errno value. ENOMEM means that the pages do not fit in
 * memory. The caller can ignore any other error, since the driver will fault the pages in when it
 * pins them. */
int mt_prefault(uint64_t first, uint64_t last, int node);

#endif
