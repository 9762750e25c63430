/* Calls libibverbs without the GIL, through function addresses that _protection_domain.py finds.
 *
 * A region's Python object is made before the registration, and freeing the object deregisters the
 * region. So a KeyboardInterrupt cannot leak a key. */
#include <Python.h>
#include <structmember.h>

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/mman.h>
#include <unistd.h>

/* Copied from infiniband/verbs.h, so that the build does not need that header. The layout is part
 * of the libibverbs ABI. */
struct ibv_mr {
    void *context, *pd, *addr;
    size_t length;
    uint32_t handle, lkey, rkey;
};

typedef struct Region Region;

typedef struct {
    PyObject_HEAD
    PyObject *owner, *weak_references;
    void *pd; /* NULL once closed */
    struct ibv_mr *(*reg_mr_iova2)(void *pd, void *addr, size_t, uint64_t iova, unsigned access);
    struct ibv_mr *(*reg_dmabuf_mr)(void *pd, uint64_t offset, size_t, uint64_t iova, int fd,
                                    int access);
    int (*dereg_mr)(struct ibv_mr *);
    pid_t pid;        /* a forked child shares the device, so it could end its parent's regions */
    atomic_int calls; /* calls under way; incremented with the GIL, decremented without it */
    Region *regions;  /* a linked list, protected by the GIL */
} Domain;

struct Region {
    PyObject_HEAD
    Domain *domain;
    Region *next, **link;
    _Atomic(struct ibv_mr *) mr;
    unsigned long address;
    unsigned lkey, rkey;
};

static PyTypeObject *region_type;

/* Counts the registrations under way in which libibverbs sets MADV_DONTFORK and we then clear it.
 * A child forked in between would lack those pages, so a fork waits until the count is zero. */
static atomic_int marking;

static void await_zero(atomic_int *count)
{
    while (*count)
        usleep(100);
}

static void before_fork(void) { await_zero(&marking); }
static void in_child(void) { marking = 0; }

static PyObject *os_error(int code)
{
    errno = code > 0 ? code : EIO;
    return PyErr_SetFromErrno(PyExc_OSError);
}

/* Regions */

/* Returns 0 or the errno. */
static int deregister(Region *region)
{
    Domain *domain = region->domain;
    struct ibv_mr *mr = atomic_exchange(&region->mr, NULL);
    if (!mr || domain->pid != getpid())
        return 0;
    domain->calls++;
    PyThreadState *state = PyEval_SaveThread();
    int code = domain->dereg_mr(mr);
    if (code)
        region->mr = mr;
    domain->calls--;
    PyEval_RestoreThread(state);
    return code;
}

static PyObject *region_close(Region *self, PyObject *Py_UNUSED(unused))
{
    int code = deregister(self);
    return code ? os_error(code) : Py_NewRef(Py_None);
}

static void region_dealloc(Region *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    deregister(self);
    if ((*self->link = self->next))
        self->next->link = self->link;
    Py_DECREF(self->domain);
    PyObject_Free(self);
    Py_DECREF(type);
}

static PyObject *region_mr(Region *self, void *Py_UNUSED(unused))
{
    return PyLong_FromVoidPtr(self->mr);
}

static PyObject *region_repr(Region *self)
{
    return PyUnicode_FromFormat("<MemoryRegion at %p, lkey %u, rkey %u>", (void *)self->address,
                                self->lkey, self->rkey);
}

static PyMethodDef region_methods[] = {{"close", (PyCFunction)region_close, METH_NOARGS, NULL},
                                       {0}};
static PyGetSetDef region_getters[] = {{"mr", (getter)region_mr, NULL, NULL, NULL}, {0}};
static PyMemberDef region_members[] = {
    {"lkey", T_UINT, offsetof(Region, lkey), READONLY, NULL},
    {"rkey", T_UINT, offsetof(Region, rkey), READONLY, NULL},
    {"address", T_ULONG, offsetof(Region, address), READONLY, NULL},
    {0}};
static PyType_Slot region_slots[] = {
    {Py_tp_dealloc, region_dealloc}, {Py_tp_repr, region_repr},
    {Py_tp_methods, region_methods}, {Py_tp_getset, region_getters},
    {Py_tp_members, region_members}, {0}};
static PyType_Spec region_spec = {"registry.registrars._ibverbs.MemoryRegion", sizeof(Region), 0,
                                  Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
                                  region_slots};

/* Domains */

static PyObject *domain_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *owner;
    unsigned long pd, reg_mr_iova2, reg_dmabuf_mr, dereg_mr;
    if (!PyArg_ParseTuple(args, "Okkkk", &owner, &pd, &reg_mr_iova2, &reg_dmabuf_mr, &dereg_mr))
        return NULL;
    Domain *self = (Domain *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->owner = Py_NewRef(owner);
    self->pd = (void *)pd;
    self->reg_mr_iova2 = (void *)reg_mr_iova2;
    self->reg_dmabuf_mr = (void *)reg_dmabuf_mr;
    self->dereg_mr = (void *)dereg_mr;
    self->pid = getpid();
    return (PyObject *)self;
}

static void domain_dealloc(Domain *self)
{
    PyTypeObject *type = Py_TYPE((PyObject *)self);
    if (self->weak_references)
        PyObject_ClearWeakRefs((PyObject *)self);
    Py_DECREF(self->owner);
    PyObject_Free(self);
    Py_DECREF(type);
}

static Region *new_region(Domain *domain, unsigned long address)
{
    Region *region = (Region *)PyType_GenericAlloc(region_type, 0);
    if (!region)
        return NULL;
    region->domain = (Domain *)Py_NewRef((PyObject *)domain);
    region->address = address;
    if ((region->next = domain->regions))
        region->next->link = &region->next;
    *(region->link = &domain->regions) = region;
    return region;
}

static PyObject *domain_register(Domain *self, PyObject *args)
{
    unsigned long address, nbytes, offset;
    int flags, fd, inherit;
    if (!PyArg_ParseTuple(args, "kkiikp", &address, &nbytes, &flags, &fd, &offset, &inherit))
        return NULL;
    void *pd = self->pd;
    if (!pd)
        return PyErr_Format(PyExc_ValueError, "The protection domain has been closed.");
    if (self->pid != getpid())
        return PyErr_Format(PyExc_ValueError,
                            "The protection domain is the parent process's: make a new one.");
    if (fd >= 0 && !self->reg_dmabuf_mr)
        return os_error(EOPNOTSUPP);
    Region *region = new_region(self, address);
    if (!region)
        return NULL;

    self->calls++;
    marking += inherit;
    PyThreadState *state = PyEval_SaveThread();
    errno = 0;
    /* Either way the region's address in a work request (its iova) is its address in memory. */
    struct ibv_mr *mr = fd < 0 ? self->reg_mr_iova2(pd, (void *)address, nbytes, address, flags)
                               : self->reg_dmabuf_mr(pd, offset, nbytes, address, fd, flags);
    int code = errno;
    if (mr) {
        unsigned long lead = address % getpagesize();
        if (inherit)
            madvise((void *)(address - lead), lead + nbytes, MADV_DOFORK);
        region->lkey = mr->lkey;
        region->rkey = mr->rkey;
        region->mr = mr;
    }
    marking -= inherit;
    self->calls--;
    PyEval_RestoreThread(state);

    if (mr)
        return (PyObject *)region;
    Py_DECREF(region);
    return os_error(code);
}

/* Holds the GIL throughout, so that the list cannot change and no other call begins. A region that
 * cannot be deregistered stays registered, and the caller's ibv_dealloc_pd then reports the
 * error. */
static PyObject *domain_close(Domain *self, PyObject *Py_UNUSED(unused))
{
    self->pd = NULL;
    if (self->pid == getpid()) {
        await_zero(&self->calls);
        for (Region *region = self->regions; region; region = region->next)
            if (region->mr && !self->dereg_mr(region->mr))
                region->mr = NULL;
    }
    return Py_NewRef(Py_None);
}

static PyMethodDef domain_methods[] = {
    {"register", (PyCFunction)domain_register, METH_VARARGS, NULL},
    {"close", (PyCFunction)domain_close, METH_NOARGS, NULL},
    {0}};
static PyMemberDef domain_members[] = {
    {"__weaklistoffset__", T_PYSSIZET, offsetof(Domain, weak_references), READONLY, NULL}, {0}};
static PyType_Slot domain_slots[] = {{Py_tp_new, domain_new},
                                     {Py_tp_dealloc, domain_dealloc},
                                     {Py_tp_methods, domain_methods},
                                     {Py_tp_members, domain_members},
                                     {0}};
static PyType_Spec domain_spec = {"registry.registrars._ibverbs.Domain", sizeof(Domain), 0,
                                  Py_TPFLAGS_DEFAULT, domain_slots};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT,
                                        .m_name = "registry.registrars._ibverbs", .m_size = -1};

PyMODINIT_FUNC PyInit__ibverbs(void)
{
    int code = pthread_atfork(before_fork, NULL, in_child);
    if (code)
        return os_error(code);
    PyObject *module = PyModule_Create(&definition);
    PyObject *domain_type = module ? PyType_FromSpec(&domain_spec) : NULL;
    region_type = domain_type ? (PyTypeObject *)PyType_FromSpec(&region_spec) : NULL;
    if (!region_type || PyModule_AddType(module, region_type) ||
        PyModule_AddType(module, (PyTypeObject *)domain_type))
        Py_CLEAR(module);
    Py_XDECREF(domain_type);
    return module;
}
