/* The parts of the DLPack 1.x ABI that we read and write. */
#ifndef MT_DLPACK_H
#define MT_DLPACK_H

#include <stdbool.h>
#include <stdint.h>

typedef struct {
    void *data;
    int32_t device_type, device_id;
    int32_t ndim;
    uint8_t code, bits;
    uint16_t lanes;
    int64_t *shape, *strides; /* strides count elements; NULL is row-major */
    uint64_t byte_offset;
} dl_tensor;

enum { DL_UNSIGNED = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_COMPLEX = 5 }; /* code */
enum { DL_CPU = 1, DL_CUDA = 2, DL_ROCM = 10 };                        /* device_type */
enum { DL_OPENCL = 4, DL_VULKAN = 7, DL_METAL = 8, DL_WEBGPU = 15 };   /* device_type */
enum { DL_READ_ONLY = 1, DL_IS_COPY = 2, DL_IS_PADDED = 4 };           /* flags */

#define DL_LEGACY_CAPSULE "dltensor"
#define DL_VERSIONED_CAPSULE "dltensor_versioned"

/* On these devices `data` is a handle to a buffer, such as a cl_mem, and not an address. */
static inline bool dl_data_is_handle(const dl_tensor *tensor)
{
    int32_t type = tensor->device_type;
    return type == DL_OPENCL || type == DL_VULKAN || type == DL_METAL || type == DL_WEBGPU;
}

static inline bool dl_has_whole_bytes(const dl_tensor *tensor)
{
    return !(tensor->bits * tensor->lanes % 8);
}

/* From before DLPack 1.0. */
typedef struct dl_legacy {
    dl_tensor tensor;
    void *context;
    void (*deleter)(struct dl_legacy *self);
} dl_legacy;

typedef struct dl_versioned {
    uint32_t major, minor;
    void *context;
    void (*deleter)(struct dl_versioned *self);
    uint64_t flags;
    dl_tensor tensor;
} dl_versioned;

/* The table of functions that a type's __dlpack_c_exchange_api__ points to. */
typedef struct {
    uint32_t major, minor;
    void *previous, *allocate, *export_managed, *import_managed;
    int (*describe)(void *object, dl_tensor *out); /* may be NULL */
    int (*current_stream)(int32_t device_type, int32_t device_id, void **out);
} dl_exchange;

#endif
