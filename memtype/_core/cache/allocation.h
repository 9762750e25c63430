/* How a driver describes an allocation without Python. The driver supplies an mt_describe_fn in a
 * capsule. */
#ifndef MT_ALLOCATION_H
#define MT_ALLOCATION_H

#include <stdbool.h>
#include <stdint.h>

#define MT_DESCRIBE_CAPSULE "memtype.describe"

typedef struct {
    uint64_t id; /* its stamp */
    uint64_t base, size;
    /* Its "signature": the rest of the driver's attributes, packed into one number. Never 0. */
    uint32_t signature;
} mt_allocation;

/* Returns false if the address is not the driver's, if the allocation has no signature, or if the
 * call fails. `context` is the capsule's context. The function runs with or without the GIL. */
typedef bool (*mt_describe_fn)(void *context, uint64_t address, mt_allocation *out);

#endif
