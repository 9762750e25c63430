/* The cupti source. callback.c turns driver calls into events, allocations.c remembers the driver's
 * allocations, and module.c is the Python module. */
#ifndef MEMTYPE_CUPTI_H
#define MEMTYPE_CUPTI_H

#include <stdbool.h>
#include <stdint.h>

#include "../_stamp.h"
#include "cache/events.h"

enum {
    LOCAL = 1 << 0,
    IMPORTED = 1 << 1,
    IPC = 1 << 2,
    EXTERNAL = 1 << 3,
    HOST_ALLOCATED = 1 << 4,
    HOST_REGISTERED = 1 << 5,
    /* graph, module and graphics memory: freed by calls that do not give its address */
    LOOSE = 1 << 6,
    UNVOUCHED = 1 << 7, /* it may be freed before any callback tells us */
};

/* An allocation, a registration or a mapped chunk. */
typedef struct {
    uint64_t base, end;
    uint64_t id; /* the driver's buffer id; a later allocation has a higher one */
    uint64_t context;
    unsigned flags;
    int announced; /* times handed out: more than 1 if an IPC handle is opened repeatedly */
    int dying;     /* frees that have begun and not finished */
} allocation;

/* allocations.c. Each function takes that file's lock, and never calls the driver while holding the
 * lock. */
bool allocations_reset(void);
bool allocations_are_complete(void);
bool allocations_add(allocation *found);
bool allocations_next(bool loose, uint64_t address, allocation *out);
void allocations_spare(const allocation *which);
bool allocations_remove(const allocation *which);
void allocations_gap(uint64_t address, uint64_t *start, uint64_t *end);
void handle_made(uint64_t handle, unsigned flags);
unsigned handle_used(uint64_t handle, int references);

/* callback.c. Each driver function that we watch has one of these actions, which tells the callback
 * how to handle it. The actions' names are exported to Python. */
/* clang-format off */
#define ACTIONS(X)                                                                              \
    X(ALLOCATE) X(ALLOCATE_HOST) X(ALLOCATE_ASYNC) X(EXPOSE) X(OPEN_IPC) X(MAP_EXTERNAL)        \
    X(IMPORT_POINTER) X(REGISTER) X(RESERVE) X(MAP) X(SET_ACCESS) X(ADD_ALLOC_NODE) X(ADD_NODE) \
    X(ADD_NODE_V2) X(FREE) X(FREE_ASYNC) X(CLOSE_IPC) X(UNREGISTER) X(UNMAP) X(CREATE_HANDLE)   \
    X(IMPORT_HANDLE) X(RETAIN_HANDLE) X(RELEASE_HANDLE) X(SWEEP_LOOSE) X(SWEEP_ALL)             \
    X(MAY_END_CONTEXT) X(HEARTBEAT)
/* clang-format on */
#define ENUMERATE(name) name,
typedef enum { IGNORE, ACTIONS(ENUMERATE) ACTION_COUNT } action;
enum { CALLBACK_LIMIT = 4096 };

extern struct hooks {
    mt_publish_fn publish;
    cuda_attributes_fn attributes;
    int (*heartbeat)(int *out);
    uint8_t actions[CALLBACK_LIMIT]; /* by callback id */
} hooks;

void on_callback(void *user, int domain, uint32_t id, const void *data);
bool callbacks_arrive(void);
bool watch(uint64_t address, uint64_t base, bool chunk);
bool recall(uint64_t address, allocation *out);

#endif
