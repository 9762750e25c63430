/* The functions of buffers.h and waiting.h, as the registry's extension gets them through
 * cache/services.h. */
#ifndef MT_BUFFER_SERVICES_H
#define MT_BUFFER_SERVICES_H

#include "buffers.h"
#include "waiting.h"

typedef struct mt_buffer_services {
    int (*read)(PyObject *object, mt_buffer *out);
    bool (*whole)(PyObject *owner, mt_range *out);
    int (*in_place)(PyObject *owner, const mt_leased *leased);
    const mt_buffer *(*segments_source)(PyObject *object, uint64_t *pieces_hash);
    int (*wait)(mt_waiter *waiter, const mt_buffer *buffer, uint32_t kind);
} mt_buffer_services;

#endif
