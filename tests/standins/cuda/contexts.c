/* Two devices that cannot reach each other, and contexts on them. */
#include <stdio.h>

#include "standin.h"

static context primary[DEVICES] = {{.device = 0}, {.device = 1}};
static _Thread_local context *stack[64];
static _Thread_local int depth;

/* By CUdevice_attribute: unified addressing, compute capability 9, managed memory, host
 * registration, VMM, fd handles, GPUDirect RDMA, pools, dma-buf and host-NUMA VMM. */
static int attributes[256] = {
    [41] = 1,  [75] = 9,  [83] = 1,  [89] = 1,  [91] = 1,  [99] = 1,  [102] = 1, [103] = 1,
    [110] = 1, [113] = 1, [115] = 1, [116] = 1, [119] = 1, [124] = 1, [141] = 1, [142] = 1,
};

#define CHECK(device)                        \
    if ((device) < 0 || (device) >= DEVICES) \
    return INVALID_DEVICE

context *current(void) { return depth ? stack[depth - 1] : NULL; }

/* The driver maps a new context's buffers. */
static void begin_context(void)
{
    enter_kernel();
    munmap(own_mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 4096);
}

/* Destroys a context. Its memory is released with no call to a free function. */
static void end(context *gone)
{
    if (!gone->active)
        return;
    unlock();
    observe(CONTEXT_ENDING, NULL, gone, NULL);
    lock();
    for (region *each = region_from(0); each;) {
        u64 next = each->base + each->size;
        if (each->context == gone)
            release(each);
        each = region_from(next);
    }
    enter_kernel();
    gone->active = false;
}

EXPORT int standin_set_attribute(int attribute, int value)
{
    int old = attributes[attribute];
    attributes[attribute] = value;
    return old;
}

API(cuDeviceGetCount, STARTED, int *count) { return *count = DEVICES, OK; }
API(cuDeviceGet, STARTED, int *out, int device)
{
    CHECK(device);
    return *out = device, OK;
}

API(cuDeviceGetName, STARTED, char *out, int size, int device)
{
    CHECK(device);
    return snprintf(out, (size_t)size, "Stand-in GPU"), OK;
}

API(cuDeviceGetPCIBusId, STARTED, char *out, int size, int device)
{
    CHECK(device);
    return snprintf(out, (size_t)size, "0000:%02X:00.0", 0x1A + device), OK;
}

/* The first version knows no MIG: it gives every instance the UUID of the whole GPU. */
API(cuDeviceGetUuid, STARTED, char *out, int device)
{
    CHECK(device);
    return memset(out, 0x51, 16), OK;
}

API(cuDeviceGetUuid_v2, STARTED, char *out, int device)
{
    CHECK(device);
    return memset(out, 0x51 + device, 16), OK;
}

API(cuDeviceGetAttribute, STARTED, int *out, unsigned attribute, int device)
{
    CHECK(device);
    if (attribute == 17) /* KERNEL_EXEC_TIMEOUT */
        enter_kernel();
    return attribute < 256 ? (*out = attributes[attribute], OK) : INVALID_VALUE;
}

bool linked;
EXPORT void standin_link_devices(int on) { linked = on; }

API(cuDeviceCanAccessPeer, STARTED, int *out, int device, int peer)
{
    CHECK(device);
    CHECK(peer);
    return *out = linked && device != peer, OK;
}

API(cuDevicePrimaryCtxRetain, STARTED, context **out, int device)
{
    CHECK(device);
    primary[device].references++;
    if (!primary[device].active)
        begin_context();
    primary[device].active = true;
    return *out = &primary[device], OK;
}

API(cuDevicePrimaryCtxRelease, STARTED, int device)
{
    CHECK(device);
    if (!primary[device].references)
        return INVALID_CONTEXT;
    if (!--primary[device].references)
        end(&primary[device]);
    return OK;
}

API(cuDevicePrimaryCtxReset, STARTED, int device)
{
    CHECK(device);
    return end(&primary[device]), OK;
}

API(cuDevicePrimaryCtxGetState, STARTED, int device, unsigned *flags, int *active)
{
    CHECK(device);
    return *flags = 0, *active = primary[device].active, OK;
}

API(cuCtxCreate, STARTED, context **out, void *parameters, unsigned flags, int device)
{
    (void)parameters, (void)flags;
    CHECK(device);
    begin_context();
    *out = stack[depth++] = malloc(sizeof(context));
    **out = (context){.device = device, .active = true};
    return OK;
}

API(cuCtxDestroy, STARTED, context *gone)
{
    if (!gone || !gone->active)
        return INVALID_CONTEXT;
    end(gone);
    if (current() == gone)
        depth--;
    return OK;
}

API(cuCtxPushCurrent, STARTED, context *next)
{
    return next && depth < 64 ? (stack[depth++] = next, OK) : INVALID_VALUE;
}

API(cuCtxPopCurrent, STARTED, context **out)
{
    if (!depth)
        return INVALID_CONTEXT;
    if (out)
        *out = current();
    return depth--, OK;
}

API(cuCtxSetCurrent, STARTED, context *next)
{
    if (depth)
        depth--;
    if (next)
        stack[depth++] = next;
    return OK;
}

API(cuCtxGetCurrent, STARTED, context **out) { return *out = current(), OK; }
API(cuCtxGetDevice, CONTEXT, int *out) { return *out = current()->device, OK; }
API(cuCtxSynchronize, CONTEXT | UNSAFE, void) { return wait_for_device(), OK; }

/* The driver exports today's versions of these under versioned names too. */
EXPORT int cuCtxPushCurrent_v2(WORDS) __attribute__((alias("cuCtxPushCurrent")));
EXPORT int cuCtxPopCurrent_v2(WORDS) __attribute__((alias("cuCtxPopCurrent")));
