/* What the files of the stand-in libcuda share. A new .c file in this folder is built with them. */
#ifndef STANDIN_H
#define STANDIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#define EXPORT __attribute__((visibility("default")))
#define DEVICES 2
#define GRANULE ((uint64_t)2 << 20)

typedef uint64_t u64;

enum {
    OK = 0,
    INVALID_VALUE = 1,
    OUT_OF_MEMORY = 2,
    NOT_INITIALIZED = 3,
    NO_DEVICE = 100,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    OPERATING_SYSTEM = 304,
    INVALID_HANDLE = 400,
    ILLEGAL_STATE = 401,
    NOT_FOUND = 500,
    NOT_READY = 600,
    CONTEXT_DESTROYED = 709,
    ALREADY_REGISTERED = 712,
    NOT_REGISTERED = 713,
    NOT_SUPPORTED = 801,
    CAPTURE_UNSUPPORTED = 900,
    CAPTURE_INVALIDATED = 901,
    CAPTURE_IMPLICIT = 906,
    CAPTURED_EVENT = 907,
};

/* What a call needs. UNSAFE calls break a stream capture unless the thread's mode is relaxed. */
enum { ANYTIME = 0, STARTED = 1, CONTEXT = 3, UNSAFE = 4 };

typedef struct entry {
    const char *name;
    int needs;
    void (*body)(void), (*wrapper)(void);
    int id, calls, skip, failures, code;
} entry;

/* Every driver function takes only integers and pointers, or one handle of 64 bytes, so that
 * sixteen words forward the arguments of any of them. */
#define WORDS                                                                                  \
    u64 a, u64 b, u64 c, u64 d, u64 e, u64 f, u64 g, u64 h, u64 i, u64 j, u64 k, u64 l, u64 m, \
        u64 n, u64 o, u64 p

/* Defines and registers a driver function. Its body runs under the one lock. */
#define API(name, needs, ...)                                                                    \
    static int body_##name(__VA_ARGS__);                                                         \
    EXPORT int name(WORDS);                                                                      \
    static entry entry_##name = {                                                                \
        #name, needs, (void (*)(void))body_##name, (void (*)(void))name, 0, 0, 0, 0, 0};         \
    int name(WORDS)                                                                              \
    {                                                                                            \
        return dispatch(&entry_##name, (u64[]){a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p}); \
    }                                                                                            \
    __attribute__((constructor)) static void enrol_##name(void) { enrol(&entry_##name); }        \
    static int body_##name(__VA_ARGS__)

/* dispatch.c */
enum { CALL_ENTER, CALL_EXIT, CONTEXT_ENDING };
void enrol(entry *function);
int dispatch(entry *function, u64 *words);
void lock(void);
void unlock(void);
void observe(int site, const entry *function, void *subject, int *result);

/* kernel.c */
void enter_kernel(void);
void query_kernel(void);
void after_last_ioctl(void);
void *own_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset);

/* contexts.c */
typedef struct {
    int device, references;
    bool active;
} context;
typedef struct {
    int type, id;
} location;         /* type 1: a device; 2, 3: the host */
extern bool linked; /* whether the two devices have peer access */
context *current(void);

/* regions.c: one region for each allocation, registration or mapped chunk */
typedef enum { PLAIN, MANAGED, PINNED, REGISTERED, POOL, GRAPH, VMM, IPC, EXTERNAL, GLOBAL } kind;
typedef struct {
    u64 base, size, id;
    u64 mapping_base, mapping_size; /* the block that it shares with others */
    u64 range_base, range_size;     /* for VMM the reservation, else itself */
    char *bytes;                    /* where the CPU finds its contents */
    kind kind;
    context *context;
    void *pool, *backing;
    int device, handle_types, opened;
    unsigned device_access; /* one bit per device */
    bool host, managed, cpu_access, rdma, sync_memops;
} region;
region *add_region(kind kind, u64 base, u64 size);
void remove_region(region *gone);
region *region_at(u64 address);
region *region_from(u64 address); /* the first that ends after the address */
bool overlaps(u64 base, u64 size);

/* blocks.c */
extern u64 used_bytes;
u64 reserve(u64 size, u64 alignment, u64 wanted);
region *allocate(kind kind, u64 size, bool host, bool managed, void *pool);
void release(region *gone);
bool take_memory(u64 size);
int block_file(const region *allocation, u64 *offset);

/* vmm.c */
bool reservation_at(u64 address, u64 *base, u64 *size);

/* streams.c */
typedef struct graph graph;
bool breaks_capture(void);
graph *capture_of(u64 stream);
void wait_for_device(void);

/* pools.c */
graph *new_graph(void);
void finish_frees(void);

static inline u64 round_up(u64 value, u64 unit) { return (value + unit - 1) / unit * unit; }
static inline u64 page_size(void) { return (u64)sysconf(_SC_PAGESIZE); }

#endif
