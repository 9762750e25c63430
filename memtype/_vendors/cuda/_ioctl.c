/* Counts libcuda's calls of ioctl and mmap. mmap matters because libcuda reserves addresses with
 * it, and later fills them without an ioctl.
 *
 * A library calls an imported function through a pointer, its "import slot". We put a counting
 * function, the hook, in that slot, so no code is patched. The hooks are never removed, since a
 * thread may be inside a hook, and other libraries may have saved a hook's address to call it. */
#include <Python.h>
#include <dlfcn.h>
#include <errno.h>
#include <link.h>
#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "_stamp.h"
#include "cache/activity.h"
#include "ranges/clock.h"

typedef int (*ioctl_fn)(int fd, unsigned long request, ...);
typedef void *(*mmap_fn)(void *at, size_t size, int protection, int flags, int fd, off_t offset);
typedef int (*device_attribute_fn)(int *out, int attribute, int device);
typedef int (*get_access_fn)(unsigned long long *out, const int location[2], uint64_t address);

/* Values of CUdevice_attribute. Reading KERNEL_EXEC_TIMEOUT makes the driver call the kernel, so it
 * can test the hook. Reading WARP_SIZE does not, so it is a cheap test of whether CUDA has
 * started. */
enum { WARP_SIZE = 10, KERNEL_EXEC_TIMEOUT = 17 };
#define ONE_CALL (MT_CALL_BEGINS - 1)
#define NEVER UINT64_MAX

typedef enum {
    ABSENT,   /* not installed */
    WAITING,  /* the probe (a test call) must wait until the program starts CUDA */
    COUNTING, /* the hook counted the probe's call into the kernel */
    BYPASSED, /* the probe succeeded, but the hook counted no call */
    TAKEN,    /* a slot holds someone else's function */
} hook_state;

static bool proven(void);
static bool has_access(uint64_t address, int device);
static uint64_t ms_since_last_call(bool counting_queries);
static mt_activity activity = {
    .proven = proven, .has_access = has_access, .ms_since_last_call = ms_since_last_call};
static device_attribute_fn get_device_attribute;
static get_access_fn get_access;
static _Atomic hook_state state;
/* the count of calls when a probe last found that CUDA had not started */
static _Atomic uint64_t probed_at = NEVER;

/* `last` is the latest return from ioctl: its time in milliseconds in the high bits, and a tag of
 * its thread in the low bits. `elsewhere` is the time of the latest return on any other thread. */
typedef struct {
    _Atomic uint64_t last, elsewhere;
} returns;
enum { TAG_BITS = 24, TAG_MASK = (1 << TAG_BITS) - 1 };
static returns of_any_call, of_changes;
static _Atomic unsigned changes_in_kernel;

/* The kernel module's NV_ESC_RM_CONTROL, the request behind queries such as cuMemGetInfo. Frees and
 * unmaps use other requests, so a program that only polls the amount of free memory is not mistaken
 * for one that frees memory. */
static bool is_query(unsigned long request)
{
    return _IOC_TYPE(request) == 'F' && _IOC_NR(request) == 0x2a;
}

static uint64_t thread_tag(void) { return (uint64_t)pthread_self() >> 12 & TAG_MASK; }

static void record_return(returns *of)
{
    uint64_t tag = thread_tag();
    uint64_t earlier = atomic_exchange(&of->last, mt_now() / MT_MILLISECOND << TAG_BITS | tag);
    uint64_t time = earlier >> TAG_BITS, known = of->elsewhere;
    while ((earlier & TAG_MASK) != tag && known < time &&
           !atomic_compare_exchange_weak(&of->elsewhere, &known, time))
        ;
}

/* The time since another thread last returned from ioctl. This thread's own calls are left out,
 * because the driver calls that made them have already returned. */
static uint64_t ms_since_last_call(bool counting_queries)
{
    if (changes_in_kernel)
        return 0;
    returns *of = counting_queries ? &of_any_call : &of_changes;
    uint64_t last = of->last;
    uint64_t time = (last & TAG_MASK) == thread_tag() ? of->elsewhere : last >> TAG_BITS;
    uint64_t now = mt_now() / MT_MILLISECOND;
    return now > time ? now - time : 0;
}

enum { IOCTL, MMAP, MMAP64, IMPORTS };
static void *_Atomic next[IMPORTS]; /* what each slot held before */
static void *_Atomic *slots[IMPORTS];

/* Each hook leaves errno as the function that it wraps set it. */
static int counting_ioctl(int fd, unsigned long request, void *argument)
{
    bool may_change = !is_query(request);
    changes_in_kernel += may_change;
    atomic_fetch_add(&activity.calls, MT_CALL_BEGINS);
    int result = ((ioctl_fn)next[IOCTL])(fd, request, argument);
    record_return(&of_any_call);
    if (may_change)
        record_return(&of_changes);
    changes_in_kernel -= may_change;
    atomic_fetch_sub(&activity.calls, 1);
    return result;
}

#define COUNTING_MMAP(name, import)                                                           \
    static void *name(void *at, size_t size, int protection, int flags, int fd, off_t offset) \
    {                                                                                         \
        atomic_fetch_add(&activity.calls, MT_CALL_BEGINS);                                    \
        void *result = ((mmap_fn)next[import])(at, size, protection, flags, fd, offset);      \
        atomic_fetch_sub(&activity.calls, 1);                                                 \
        return result;                                                                        \
    }
COUNTING_MMAP(counting_mmap, MMAP)
COUNTING_MMAP(counting_mmap64, MMAP64)

static const struct {
    const char *name;
    void *hook, *real;
} imports[IMPORTS] = {
    [IOCTL] = {"ioctl", counting_ioctl, ioctl},
    [MMAP] = {"mmap", counting_mmap, mmap},
    [MMAP64] = {"mmap64", counting_mmap64, mmap64},
};

static bool slots_are_ours(void)
{
    for (int i = 0; i < IMPORTS; i++)
        if (slots[i] && *slots[i] != imports[i].hook)
            return false;
    return true;
}

/* Makes a test call that enters the kernel, to see whether the hook counts it. Once a probe has
 * found that CUDA has not started, probing is skipped until the count of calls changes, as it will
 * in cuInit. Several threads may probe at once, because any counted call proves that the hook
 * works. */
static bool probe(void)
{
    uint64_t before = activity.calls;
    if (before == probed_at)
        return false;
    int value, saved = errno, failed = get_device_attribute(&value, KERNEL_EXEC_TIMEOUT, 0);
    errno = saved;
    if (failed) {
        probed_at = before;
        return false;
    }
    bool moved = activity.calls / ONE_CALL != before / ONE_CALL;
    atomic_compare_exchange_strong(&state, &(hook_state){WAITING}, moved ? COUNTING : BYPASSED);
    return state == COUNTING;
}

static bool proven(void)
{
    hook_state now = state;
    if (now == ABSENT || now == BYPASSED)
        return false;
    bool ours = slots_are_ours();
    if (ours == (now == TAKEN)) {
        /* Someone has replaced or restored a hook, so calls may have gone uncounted. Raise the
         * count, so that caches check every entry again. */
        atomic_fetch_add(&activity.calls, ONE_CALL);
        atomic_compare_exchange_strong(&state, &now, ours ? WAITING : TAKEN);
        now = state;
    }
    return ours && (now == COUNTING || (now == WAITING && probe()));
}

static bool is_off(void)
{
    int value;
    if (mt_likely(cuda_is_off(get_device_attribute(&value, WARP_SIZE, 0))))
        return true;
    activity.is_off = NULL;
    return false;
}

/* Whether `device` may access `address`, according to cuMemGetAccess. The pointer attribute
 * ACCESS_FLAGS says the same, but works only on a thread that has a context. */
static bool has_access(uint64_t address, int device)
{
    enum { ON_DEVICE = 1 }; /* CUmemLocationType */
    unsigned long long flags = 0;
    return get_access && !get_access(&flags, (int[]){ON_DEVICE, device}, address) && flags;
}

/* In the child, the threads that were in the kernel do not exist, and the driver's state is
 * invalid. */
static void in_child(void)
{
    activity.calls = (activity.calls & ~MT_CALLS_IN_KERNEL) + ONE_CALL;
    changes_in_kernel = 0;
    activity.is_off = is_off;
    if (state == COUNTING)
        state = WAITING;
}

/* glibc has relocated the addresses in a dynamic section; other loaders leave them relative. */
static const void *dynamic_address(const struct link_map *library, uintptr_t value)
{
    return (const void *)(value < library->l_addr ? library->l_addr + value : value);
}

static bool append_slots(PyObject *found, const struct link_map *library, const char *function)
{
    uintptr_t tags[DT_NUM] = {0};
    for (const Elf64_Dyn *each = library->l_ld; each->d_tag != DT_NULL; each++)
        if ((uint64_t)each->d_tag < DT_NUM)
            tags[each->d_tag] = each->d_un.d_val;
    const char *names = dynamic_address(library, tags[DT_STRTAB]);
    const Elf64_Sym *symbols = dynamic_address(library, tags[DT_SYMTAB]);
    static const int tables[][2] = {{DT_JMPREL, DT_PLTRELSZ}, {DT_RELA, DT_RELASZ}};
    for (int table = 0; table < 2; table++) {
        const Elf64_Rela *relocations = dynamic_address(library, tags[tables[table][0]]);
        for (size_t i = 0; i < tags[tables[table][1]] / sizeof *relocations; i++) {
            if (strcmp(names + symbols[ELF64_R_SYM(relocations[i].r_info)].st_name, function))
                continue;
            PyObject *slot = PyLong_FromSize_t(library->l_addr + relocations[i].r_offset);
            int failed = !slot || PyList_Append(found, slot);
            Py_XDECREF(slot);
            if (failed)
                return false;
        }
    }
    return true;
}

static PyObject *find_slots(PyObject *module, PyObject *args)
{
    (void)module;
    const char *name, *function;
    if (!PyArg_ParseTuple(args, "ss", &name, &function))
        return NULL;
    struct link_map *library;
    void *handle = dlopen(name, RTLD_LAZY | RTLD_NOLOAD); /* never closed: hits read the slot */
    if (!handle || dlinfo(handle, RTLD_DI_LINKMAP, &library))
        return PyErr_Format(PyExc_OSError, "%s is not loaded", name);
    PyObject *found = PyList_New(0);
    if (found && !append_slots(found, library, function))
        Py_CLEAR(found);
    return found;
}

/* Until its first call, a lazily bound slot points at a stub in its own library. Calling that stub
 * would write the real address over our hook. So we look the real function up ourselves. */
static void *target_of(void *held, void *slot, void *real)
{
    Dl_info target, home;
    bool unbound =
        dladdr(held, &target) && dladdr(slot, &home) && target.dli_fbase == home.dli_fbase;
    return unbound ? real : held;
}

/* This function and `begin` hold the GIL throughout, so only one thread runs them at a time. */
static PyObject *hook(PyObject *module, PyObject *args)
{
    (void)module;
    const char *function;
    unsigned long long address;
    int writable, i = 0;
    if (!PyArg_ParseTuple(args, "sKp", &function, &address, &writable))
        return NULL;
    while (strcmp(imports[i].name, function))
        if (++i == IMPORTS)
            return PyErr_Format(PyExc_ValueError, "there is no hook for %s", function);
    if (slots[i])
        Py_RETURN_NONE;
    size_t page_size = (size_t)sysconf(_SC_PAGESIZE);
    void *page = (void *)(address & ~(page_size - 1));
    if (!writable && mprotect(page, page_size, PROT_READ | PROT_WRITE))
        return PyErr_SetFromErrno(PyExc_OSError);
    slots[i] = (void *_Atomic *)address;
    void *held = *slots[i];
    do
        next[i] = target_of(held, (void *)address, imports[i].real);
    while (!atomic_compare_exchange_strong(slots[i], &held, imports[i].hook));
    if (!writable && mprotect(page, page_size, PROT_READ))
        return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *begin(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long attribute_function, access_function;
    if (!PyArg_ParseTuple(args, "KK", &attribute_function, &access_function))
        return NULL;
    if (state != ABSENT || !slots[IOCTL])
        Py_RETURN_NONE;
    if ((errno = pthread_atfork(NULL, NULL, in_child)))
        return PyErr_SetFromErrno(PyExc_OSError);
    get_device_attribute = (device_attribute_fn)attribute_function;
    get_access = (get_access_fn)access_function;
    activity.slot = slots[IOCTL];
    activity.hook = imports[IOCTL].hook;
    activity.is_off = is_off;
    state = WAITING;
    Py_RETURN_NONE;
}

static PyObject *get_state(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    static const char *const names[] = {"absent", "waiting", "counting", "bypassed", "taken"};
    /* Force a new probe. Probes normally wait for the count to change, but it never will if the
     * driver bypasses our hook. */
    probed_at = NEVER;
    Py_BEGIN_ALLOW_THREADS
    proven();
    Py_END_ALLOW_THREADS
    return PyUnicode_FromString(names[state]);
}

static PyObject *get_calls(PyObject *module, PyObject *unused)
{
    (void)module, (void)unused;
    unsigned long long calls = activity.calls;
    return Py_BuildValue("KK", calls / ONE_CALL, calls & MT_CALLS_IN_KERNEL);
}

static PyObject *chunk_has_access(PyObject *module, PyObject *args)
{
    (void)module;
    unsigned long long address;
    int device;
    bool found;
    if (!PyArg_ParseTuple(args, "Ki", &address, &device))
        return NULL;
    Py_BEGIN_ALLOW_THREADS
    found = has_access(address, device);
    Py_END_ALLOW_THREADS
    return PyBool_FromLong(found);
}

static int execute(PyObject *module)
{
    PyObject *capsule = PyCapsule_New(&activity, MT_ACTIVITY_CAPSULE, NULL);
    int failed = PyModule_AddObjectRef(module, "ACTIVITY", capsule);
    Py_XDECREF(capsule);
    return failed;
}

static PyMethodDef methods[] = {
    {"find_slots", find_slots, METH_VARARGS, "Where a loaded library keeps a function's address."},
    {"hook", hook, METH_VARARGS, "Puts a function's hook in its slot, once in a process."},
    {"begin", begin, METH_VARARGS, "Takes the driver's functions, once the hooks are in place."},
    {"state", get_state, METH_NOARGS, "Probes if need be, and names the hook's state."},
    {"calls", get_calls, METH_NOARGS, "(calls begun, calls still in the kernel)"},
    {"has_access", chunk_has_access, METH_VARARGS, "Whether a device may use a VMM chunk."},
    {0},
};
static PyModuleDef_Slot steps[] = {{Py_mod_exec, execute}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, .m_name = "_ioctl", .m_methods = methods,
                             .m_slots = steps};

PyMODINIT_FUNC PyInit__ioctl(void) { return PyModuleDef_Init(&module); }
