/* Runs inside the application's driver calls, on any thread, without the GIL. To "publish" a change
 * is to report it to the caches as an event.
 *
 * A free is published before the driver acts, since afterwards another thread may own the address.
 * Until the free finishes, the allocation is marked dying, so that no cache treats it as watched.
 * New memory is published before the allocating call returns, which drops any cached answer about
 * that range. */
#include <stdatomic.h>
#include <stddef.h>

#include "cupti.h"

/* CUpti_CallbackData. Every argument that we read is a whole word near the start of the call's
 * parameter struct. */
typedef struct {
    int exiting;
    const char *name;
    const uint64_t *arguments;
    const int *result;
    const char *symbol;
    void *context;
    uint32_t context_id;
    uint64_t *kept; /* a word that CUPTI keeps for us from a call's entry to its exit */
} driver_call;

enum { DRIVER_API = 1, RESOURCE = 3, MEM_ALLOC_NODE = 10, HOST_MEMORY = 1 };
enum { CHUNK_ALIGNMENT = 64 << 10 }; /* no VMM granularity is finer */

struct hooks hooks;
static atomic_int contexts_ending;
static _Thread_local int ending_here;
static _Thread_local bool heard;

static void publish(unsigned kind, uint64_t start, uint64_t end)
{
    if (start < end)
        hooks.publish(MT_CUPTI, kind, start, end - start);
}

/* Host memory still exists after it is unregistered, so unregistering is published as a change, not
 * as a free. */
static void publish_end(const allocation *gone)
{
    publish(gone->flags & HOST_REGISTERED ? MT_CHANGED : MT_FREED, gone->base, gone->end);
}

static uint64_t attribute(int which, uint64_t address)
{
    uint64_t value = 0;
    return hooks.attributes(1, &which, (void *[]){&value}, address) ? 0 : value;
}

static bool alive(const allocation *known)
{
    return attribute(CUDA_BUFFER_ID, known->base) == known->id;
}

/* Asks the driver about the allocation at `address`. For memory from a host pool the driver gives
 * no start address, so `base` is used. */
static bool look(uint64_t address, uint64_t base, bool chunk, allocation *out)
{
    const int wanted[] = {
        CUDA_BUFFER_ID,
        CUDA_CONTEXT,
        CUDA_POOL,
        CUDA_HOST_POINTER,
        CUDA_LEGACY_IPC,
        chunk ? CUDA_MAPPING_BASE : CUDA_RANGE_START,
        chunk ? CUDA_MAPPING_SIZE : CUDA_RANGE_SIZE,
    };
    uint64_t id = 0, context = 0, pool = 0, host = 0, start = 0, size = 0;
    unsigned exportable = 0;
    void *values[] = {&id, &context, &pool, &host, &exportable, &start, &size};
    if (hooks.attributes(7, wanted, values, address) || !id)
        return false;
    if (address - start >= size)
        start = base;
    *out = (allocation){.base = start, .end = start + size, .id = id, .context = context};
    bool freed_by_name = chunk || pool || (context && (host || exportable));
    bool of_a_graph = !context && !host;
    if (!freed_by_name)
        out->flags = of_a_graph ? LOOSE : LOOSE | UNVOUCHED;
    return address - start < size;
}

static bool announce(uint64_t address, bool chunk, unsigned flags)
{
    allocation made;
    if (!look(address, address, chunk, &made))
        return false;
    made.flags |= flags, made.announced = 1;
    if (!allocations_add(&made) || made.announced == 1)
        publish(MT_CHANGED, made.base, made.end);
    return true;
}

/* Returns the word that `finish_free` needs: the buffer id shifted left, with the low bit set if
 * the free has been published. */
static uint64_t begin_free(uint64_t address, action what)
{
    allocation ending;
    if (!look(address, address, false, &ending) || ending.base != address)
        return 0;
    ending.dying = 1, ending.announced = -(what == CLOSE_IPC);
    bool last = !allocations_add(&ending) || what != CLOSE_IPC || ending.announced <= 0;
    if (last)
        publish(what == UNREGISTER ? MT_CHANGED : MT_FREED, ending.base, ending.end);
    return ending.id << 1 | last;
}

static void finish_free(uint64_t address, uint64_t kept, bool deferred)
{
    allocation ending;
    if (!kept || !allocations_next(false, address, &ending) || ending.id != kept >> 1)
        return;
    if (!alive(&ending)) {
        if (allocations_remove(&ending) && !(kept & 1))
            publish_end(&ending);
    } else if (!deferred) {
        /* The memory survived the call, so it is no longer dying. That is not so after a deferred
         * free (cuMemFreeAsync of plain memory), which takes effect later. */
        allocations_spare(&ending);
    }
}

static void begin_unmap(uint64_t start, uint64_t end)
{
    allocation chunk;
    for (uint64_t at = start; at < end;) {
        if (look(at, at, true, &chunk)) {
            chunk.dying = 1, at = chunk.end;
            allocations_add(&chunk);
            publish_end(&chunk);
        } else if (attribute(CUDA_RANGE_SIZE, at)) {
            at += CHUNK_ALIGNMENT; /* a hole in the reservation */
        } else {
            break;
        }
    }
}

static void finish_unmap(uint64_t start, uint64_t end, bool failed)
{
    allocation chunk = {.end = start};
    while (allocations_next(false, chunk.end, &chunk) && chunk.base < end) {
        if (!alive(&chunk))
            allocations_remove(&chunk);
        else if (failed)
            allocations_spare(&chunk);
    }
}

/* Handles cuMemSetAccess. It changes what a cache stores only for chunks of host memory, which can
 * gain or lose CPU access. */
static void access_changed(uint64_t start, uint64_t end)
{
    allocation chunk = {.end = start};
    while (chunk.end < end && look(chunk.end, chunk.end, true, &chunk))
        if (attribute(CUDA_MEMORY_TYPE, chunk.base) == HOST_MEMORY)
            publish(MT_CHANGED, chunk.base, chunk.end);
}

static void sweep(bool loose)
{
    allocation known = {0};
    while (allocations_next(loose, known.end, &known))
        if (!alive(&known) && allocations_remove(&known) && !known.dying)
            publish_end(&known);
}

static void begin_context_end(uint64_t context)
{
    ending_here++;
    atomic_fetch_add(&contexts_ending, 1);
    allocation known = {0};
    while (allocations_next(false, known.end, &known))
        if (known.context == context && allocations_remove(&known))
            publish_end(&known);
}

static void finish_context_end(void)
{
    if (!ending_here)
        return;
    sweep(false);
    atomic_fetch_sub(&contexts_ending, ending_here);
    ending_here = 0;
}

/* A graph's allocation gets its address now, but no memory until the graph is launched. */
static void node_added(const uint64_t *parameters)
{
    enum { SIZE = 13, ADDRESS = 14 }; /* offsets in words, in CUDA_MEM_ALLOC_NODE_PARAMS */
    publish(MT_CHANGED, parameters[ADDRESS], parameters[ADDRESS] + parameters[SIZE]);
}

static uint64_t output(const uint64_t *arguments)
{
    return arguments[0] ? *(const uint64_t *)arguments[0] : 0;
}

static void on_success(action what, const uint64_t *arguments)
{
    switch (what) {
    case ALLOCATE:
        announce(output(arguments), false, LOCAL);
        break;
    case ALLOCATE_HOST:
        announce(output(arguments), false, LOCAL | HOST_ALLOCATED);
        break;
    case EXPOSE:
        announce(output(arguments), false, 0);
        break;
    case OPEN_IPC:
        announce(output(arguments), false, IMPORTED | IPC);
        break;
    case MAP_EXTERNAL:
        announce(output(arguments), false, IMPORTED | EXTERNAL);
        break;
    case IMPORT_POINTER:
        announce(output(arguments), false, IMPORTED);
        break;
    case REGISTER:
        announce(arguments[0], false, LOCAL | HOST_REGISTERED);
        break;
    case MAP:
        announce(arguments[0], true, handle_used(arguments[3], 0));
        break;
    case SET_ACCESS:
        access_changed(arguments[0], arguments[0] + arguments[1]);
        break;
    case CREATE_HANDLE:
        handle_made(output(arguments), LOCAL);
        break;
    case IMPORT_HANDLE:
        handle_made(output(arguments), IMPORTED);
        break;
    case RETAIN_HANDLE:
        handle_used(output(arguments), 1);
        break;
    case ADD_ALLOC_NODE:
        node_added((const uint64_t *)arguments[4]);
        break;
    case ADD_NODE:
    case ADD_NODE_V2: {
        const uint64_t *node = (const uint64_t *)arguments[what == ADD_NODE ? 4 : 5];
        if (*(const int *)node == MEM_ALLOC_NODE)
            node_added(node + 2);
        break;
    }
    case ALLOCATE_ASYNC: /* during stream capture, this only reserves an address */
    case RESERVE:
        if (what == RESERVE || !announce(output(arguments), false, LOCAL))
            publish(MT_CHANGED, output(arguments), output(arguments) + arguments[1]);
        break;
    default:
        break;
    }
}

static void on_call(action what, const driver_call *call)
{
    const uint64_t *arguments = call->arguments;
    bool exiting = call->exiting, failed = exiting && *call->result;
    switch (what) {
    case FREE:
    case FREE_ASYNC:
    case CLOSE_IPC:
    case UNREGISTER:
        if (exiting)
            finish_free(arguments[0], *call->kept, what == FREE_ASYNC && !failed);
        else
            *call->kept = begin_free(arguments[0], what);
        break;
    case UNMAP:
        if (exiting)
            finish_unmap(arguments[0], arguments[0] + arguments[1], failed);
        else
            begin_unmap(arguments[0], arguments[0] + arguments[1]);
        break;
    case RELEASE_HANDLE:
        if (!exiting)
            handle_used(arguments[0], -1);
        break;
    case SWEEP_LOOSE:
        if (exiting)
            sweep(true);
        break;
    case SWEEP_ALL:
        if (exiting)
            sweep(false);
        break;
    case MAY_END_CONTEXT:
        if (exiting)
            finish_context_end();
        break;
    case HEARTBEAT:
        heard = true;
        break;
    default:
        if (exiting && !failed)
            on_success(what, arguments);
    }
}

void on_callback(void *user, int domain, uint32_t id, const void *data)
{
    (void)user;
    if (domain == RESOURCE)
        begin_context_end(*(const uint64_t *)data); /* the only RESOURCE callback that we enable */
    else if (domain == DRIVER_API && id < CALLBACK_LIMIT)
        on_call(hooks.actions[id], data);
}

/* Tests that callbacks still arrive. Another tool's cuptiFinalize ends them without notice. */
bool callbacks_arrive(void)
{
    int ignored;
    heard = false;
    hooks.heartbeat(&ignored);
    return heard && allocations_are_complete();
}

/* Whether the free of the allocation at `address` will be published. The allocation is first added
 * to the tree, and only then tested for being alive. If a free began earlier, the allocation is
 * marked dying or fails that test. If a free begins later, it finds the allocation in the tree and
 * is published. */
bool watch(uint64_t address, uint64_t base, bool chunk)
{
    allocation found;
    if (!look(address, base, chunk, &found) || !allocations_add(&found))
        return false;
    bool ending = found.dying || atomic_load(&contexts_ending);
    if (!alive(&found))
        return allocations_remove(&found), false;
    return !ending && (found.flags & (IPC | EXTERNAL) || !(found.flags & UNVOUCHED));
}

/* The allocation that we remember at `address`, if the driver still has it too. */
bool recall(uint64_t address, allocation *out)
{
    if (!allocations_next(false, address, out) || out->base > address)
        return false;
    return alive(out) || (allocations_remove(out), false);
}
