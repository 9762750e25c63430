/* The HIP driver's stamp, and the test that keeps it from starting ROCm.
 *
 * Every HIP call initialises the runtime, so HIP is asked only after HSA, the layer under HIP, has
 * started. Asking HSA whether it has started is safe: that call starts nothing. No library is
 * loaded here either: torch brings its own ROCm, and only the copy that the program loaded knows
 * the program's memory. */
#include <Python.h>

#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { HIP_OUT_OF_MEMORY = 2, HIP_NO_DEVICE = 100, HIP_INVALID_DEVICE = 101 };
enum { HIP_BUFFER_ID = 7, HIP_RANGE_SIZE = 12 };
enum { HSA_VERSION_MAJOR = 0, HSA_NOT_INITIALIZED = 0x100B };
enum { HSA_ALLOCATED = 1, HSA_GRAPHICS = 3, HSA_IPC = 4, HSA_VMEM = 6 };
enum { MAX_COPIES = 8 };

/* Set in the stamp of memory that HSA knows and HIP does not. HIP's own ids have 32 bits. */
#define FOREIGN (UINT64_C(1) << 63)

struct hsa_pointer_info {
    uint32_t size, type;
    uint64_t agent_base, host_base, nbytes, user_data, owner;
};

/* A loaded HSA library, alone or with the HIP library above it. */
struct runtime {
    void *hsa, *hip;
    int (*system_info)(int, void *);
    int (*pointer_info)(uint64_t, struct hsa_pointer_info *, void *, void *, void *);
    int (*attributes)(unsigned, int *, void **, uint64_t);
    int (*address_range)(uint64_t *, size_t *, uint64_t);
    int (*last_error)(void), (*peek_at_error)(void);
    atomic_bool no_device; /* HIP sees no device, so each call would only leave an error behind */
    bool inherited;        /* started in the parent before a fork, so its memory is not here */
};

static struct runtime runtimes[2 * MAX_COPIES];
static atomic_size_t nruntimes;
/* The first started runtime that has a HIP library. Once it is set, we look for no others. */
static struct runtime *_Atomic settled;
static atomic_ullong loads_seen;

/* Held to append a runtime. Also held around dl_iterate_phdr, so that a fork cannot leave the
 * loader's own lock taken in the child. */
static pthread_mutex_t loader_lock = PTHREAD_MUTEX_INITIALIZER;

struct copies {
    unsigned long long loads;
    size_t count;
    char *paths[MAX_COPIES];
};

static bool is_named(const char *path, const char *prefix)
{
    const char *slash = strrchr(path, '/');
    return strncmp(slash ? slash + 1 : path, prefix, strlen(prefix)) == 0;
}

static int visit(struct dl_phdr_info *object, size_t size, void *data)
{
    (void)size;
    struct copies *copies = data;
    copies->loads = object->dlpi_adds;
    if (copies->loads == atomic_load(&loads_seen))
        return 1;
    const char *path = object->dlpi_name;
    if (is_named(path, "libamdhip64") || is_named(path, "libhsa-runtime64"))
        copies->paths[copies->count++] = strdup(path);
    return copies->count == MAX_COPIES;
}

static void add_runtime(void *hsa, void *hip)
{
    struct runtime found = {.hsa = hsa, .hip = hip};
    *(void **)&found.system_info = dlsym(hsa, "hsa_system_get_info");
    *(void **)&found.pointer_info = dlsym(hsa, "hsa_amd_pointer_info");
    if (!found.system_info || !found.pointer_info)
        return;
    if (hip) {
        *(void **)&found.attributes = dlsym(hip, "hipDrvPointerGetAttributes");
        *(void **)&found.address_range = dlsym(hip, "hipMemGetAddressRange");
        *(void **)&found.last_error = dlsym(hip, "hipGetLastError");
        *(void **)&found.peek_at_error = dlsym(hip, "hipPeekAtLastError");
        if (!found.attributes || !found.address_range || !found.last_error || !found.peek_at_error)
            return;
    }
    pthread_mutex_lock(&loader_lock);
    size_t count = atomic_load(&nruntimes);
    bool known = false;
    for (size_t i = 0; i < count; i++) {
        known |= runtimes[i].hsa == hsa && runtimes[i].hip == hip;
        found.inherited |= runtimes[i].hsa == hsa && runtimes[i].inherited;
    }
    if (!known && count < sizeof runtimes / sizeof *runtimes) {
        runtimes[count] = found;
        atomic_store(&nruntimes, count + 1); /* last: readers take no lock */
    }
    pthread_mutex_unlock(&loader_lock);
}

/* Finds the ROCm libraries loaded since the last call. Their handles are never closed. */
static void look_for_runtimes(void)
{
    struct copies copies = {0};
    pthread_mutex_lock(&loader_lock);
    dl_iterate_phdr(visit, &copies);
    pthread_mutex_unlock(&loader_lock);
    if (copies.loads == atomic_load(&loads_seen) && !copies.count)
        return;

    void *hsa[MAX_COPIES], *hip[MAX_COPIES];
    size_t nhsa = 0, nhip = 0;
    for (size_t i = 0; i < copies.count; i++) {
        void *handle = copies.paths[i] ? dlopen(copies.paths[i], RTLD_LAZY | RTLD_NOLOAD) : NULL;
        if (handle && is_named(copies.paths[i], "libamdhip64"))
            hip[nhip++] = handle;
        else if (handle)
            hsa[nhsa++] = handle;
        free(copies.paths[i]);
    }
    for (size_t i = 0; i < nhsa; i++) {
        add_runtime(hsa[i], NULL);
        for (size_t j = 0; j < nhip; j++) {
            /* A HIP library that is not linked to HSA opens an HSA library itself when it starts.
             * That could be any of them, so pair it with each. */
            void *linked = dlsym(hip[j], "hsa_system_get_info");
            if (!linked || linked == dlsym(hsa[i], "hsa_system_get_info"))
                add_runtime(hsa[i], hip[j]);
        }
    }
    dlerror();
    atomic_store(&loads_seen, copies.loads);
}

static bool is_started(const struct runtime *runtime)
{
    uint16_t major;
    return !runtime->inherited && runtime->system_info(HSA_VERSION_MAJOR, &major) == 0;
}

static struct runtime *started_runtime(void)
{
    struct runtime *found = atomic_load(&settled);
    if (found)
        return is_started(found) ? found : NULL;
    look_for_runtimes();
    for (size_t i = 0, count = atomic_load(&nruntimes); i < count; i++) {
        if (!is_started(&runtimes[i]))
            continue;
        found = &runtimes[i];
        if (found->hip) {
            atomic_store(&settled, found);
            break;
        }
    }
    return found;
}

static int hip_stamp(struct runtime *runtime, uint64_t address, uint64_t *id)
{
    /* hipDrvPointerGetAttributes succeeds for any address, so it leaves nothing in the thread's
     * last error. HIP writes only 32 bits of each value. */
    uint64_t buffer_id = 0, size = 0;
    int status = runtime->attributes(2, (int[]){HIP_BUFFER_ID, HIP_RANGE_SIZE},
                                     (void *[]){&buffer_id, &size}, address);
    if (status) {
        runtime->last_error();
        if (status != HIP_NO_DEVICE && status != HIP_INVALID_DEVICE)
            return status;
        atomic_store(&runtime->no_device, true);
        return 0;
    }
    if (buffer_id && (uint32_t)size == UINT32_MAX) {
        /* For memory that another library got straight from HSA, HIP reports one allocation of
         * unbounded size. The size above has only 32 bits, so read the full size to be sure. */
        uint64_t base;
        size_t whole = SIZE_MAX;
        if (runtime->address_range(&base, &whole, address))
            runtime->last_error();
        if (whole == SIZE_MAX)
            return 0;
    }
    *id = buffer_id;
    return 0;
}

struct query {
    struct runtime *runtime;
    uint64_t address, *id;
    int status;
};

static void *run_query(void *argument)
{
    struct query *query = argument;
    query->status = hip_stamp(query->runtime, query->address, query->id);
    return NULL;
}

/* Before ROCm 7 every call replaces the thread's last error, and no call can restore the old error.
 * So while the program has an unread error, HIP is asked on another thread. */
static int hip_stamp_keeping_error(struct runtime *runtime, uint64_t address, uint64_t *id)
{
    int unread = runtime->peek_at_error();
    if (!unread || unread == HIP_NO_DEVICE) /* with no device, the peek itself fails */
        return hip_stamp(runtime, address, id);
    struct query query = {runtime, address, id, HIP_OUT_OF_MEMORY};
    pthread_t thread;
    if (!pthread_create(&thread, NULL, run_query, &query))
        pthread_join(thread, NULL);
    return query.status;
}

/* HSA has no allocation ids, so the stamp is a hash of HSA's answer. The stamp therefore does not
 * change if the memory is replaced by an allocation with the same type, address, size and owner. */
static int hsa_stamp(struct runtime *runtime, uint64_t address, uint64_t *id)
{
    struct hsa_pointer_info info = {.size = sizeof info};
    int status = runtime->pointer_info(address, &info, NULL, NULL, NULL);
    if (status)
        return status == HSA_NOT_INITIALIZED ? 0 : status;
    if (info.type != HSA_ALLOCATED && info.type != HSA_GRAPHICS && info.type != HSA_IPC &&
        info.type != HSA_VMEM)
        return 0;
    uint64_t digest = 0, fields[] = {info.type, info.agent_base, info.nbytes, info.owner};
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) {
        digest = (digest ^ fields[i]) * UINT64_C(0x9E3779B97F4A7C15);
        digest ^= digest >> 32;
    }
    *id = digest | FOREIGN;
    return 0;
}

static int stamp(void *context, uint64_t address, uint64_t *id)
{
    (void)context;
    *id = 0;
    struct runtime *runtime = address ? started_runtime() : NULL;
    if (!runtime)
        return 0;
    if (runtime->hip && !atomic_load(&runtime->no_device)) {
        int status = hip_stamp_keeping_error(runtime, address, id);
        if (status || *id)
            return status;
    }
    return hsa_stamp(runtime, address, id);
}

static void before_fork(void) { pthread_mutex_lock(&loader_lock); }

static void after_fork_in_parent(void) { pthread_mutex_unlock(&loader_lock); }

static void after_fork_in_child(void)
{
    for (size_t i = 0; i < atomic_load(&nruntimes); i++)
        runtimes[i].inherited |= is_started(&runtimes[i]);
    pthread_mutex_unlock(&loader_lock);
}

static void watch_forks(void)
{
    pthread_atfork(before_fork, after_fork_in_parent, after_fork_in_child);
}

static PyObject *py_stamp(PyObject *module, PyObject *argument)
{
    (void)module;
    uint64_t id, address = PyLong_AsUnsignedLongLong(argument);
    if (PyErr_Occurred())
        return NULL;
    PyThreadState *thread = PyEval_SaveThread();
    int status = stamp(NULL, address, &id);
    PyEval_RestoreThread(thread);
    return Py_BuildValue("iK", status, (unsigned long long)id);
}

static PyObject *py_started(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    struct runtime *runtime = started_runtime();
    if (!runtime)
        return Py_NewRef(Py_None);
    void *hip = atomic_load(&runtime->no_device) ? NULL : runtime->hip;
    return Py_BuildValue("NN", PyLong_FromVoidPtr(hip), PyLong_FromVoidPtr(runtime->hsa));
}

static PyObject *py_loaded(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    look_for_runtimes();
    return PyBool_FromLong(atomic_load(&nruntimes) > 0);
}

static PyMethodDef methods[] = {
    {"stamp", py_stamp, METH_O, NULL},
    {"started", py_started, METH_NOARGS, NULL},
    {"loaded", py_loaded, METH_NOARGS, NULL},
    {0},
};

static struct PyModuleDef definition = {
    PyModuleDef_HEAD_INIT,
    .m_name = "memtype._vendors.hip._stamp",
    .m_size = -1,
    .m_methods = methods,
};

PyMODINIT_FUNC PyInit__stamp(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);

    PyObject *module = PyModule_Create(&definition);
    PyObject *capsule = module ? PyCapsule_New((void *)stamp, "memtype.stamp", NULL) : NULL;
    if (!capsule || PyModule_AddObjectRef(module, "STAMP", capsule) < 0)
        Py_CLEAR(module);
    Py_XDECREF(capsule);
    return module;
}
