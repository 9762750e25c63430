/* The few parts of CUDA's pointer query that our C code uses. */
#ifndef MEMTYPE_CUDA_STAMP_H
#define MEMTYPE_CUDA_STAMP_H

#include <stdbool.h>
#include <stdint.h>

/* cuPointerGetAttributes, and values of CUpointer_attribute. */
typedef int (*cuda_attributes_fn)(unsigned count, const int *wanted, void **out, uint64_t address);
enum {
    CUDA_CONTEXT = 1,
    CUDA_MEMORY_TYPE = 2,
    CUDA_HOST_POINTER = 4,
    CUDA_BUFFER_ID = 7,
    CUDA_IS_MANAGED = 8,
    CUDA_DEVICE = 9,
    CUDA_LEGACY_IPC = 10,
    CUDA_RANGE_START = 11,
    CUDA_RANGE_SIZE = 12,
    CUDA_HANDLE_TYPES = 14,
    CUDA_RDMA = 15,
    CUDA_POOL = 17,
    CUDA_MAPPING_SIZE = 18,
    CUDA_MAPPING_BASE = 19,
    CUDA_BLOCK_ID = 20,
};

/* The low bit says whether the CPU has access. cuMemSetAccess can change the CPU's access without
 * changing the buffer id. */
static inline uint64_t cuda_stamp(uint64_t buffer_id, uint64_t host_pointer)
{
    return buffer_id ? buffer_id << 1 | (host_pointer != 0) : 0;
}

/* A driver that has not started, has shut down or could not start owns no memory. */
static inline bool cuda_is_off(int status)
{
    enum {
        NOT_INITIALIZED = 3,
        DEINITIALIZED = 4,
        NO_DEVICE = 100,
        NOT_READY = 802,
        MISMATCH = 804
    };
    return status == NOT_INITIALIZED || status == DEINITIALIZED || status == NO_DEVICE ||
           (status >= NOT_READY && status <= MISMATCH);
}

#endif
