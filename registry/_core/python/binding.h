/* What the files of the Python binding share. Unless a file says otherwise, the GIL is held. */
#ifndef RG_BINDING_H
#define RG_BINDING_H

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../batch.h"
#include "../control.h"
#include "../idle.h"
#include "../leases.h"
#include "../miss.h"
#include "../stats.h"
#include "python/buffer_services.h"

#define RG_METHOD(function) ((PyCFunction)(void (*)(void))(function))

/* core_type.c. A Core owns the rg_registry, and refers to no user object except the cache. So
 * statistics dumps and the registry's thread can hold a Core without keeping the Registry alive. */
typedef struct {
    PyObject_HEAD
    rg_registry *registry;
    PyObject *cache;
    PyObject *find_caller; /* NULL unless advice is on */
    bool is_orphan;
} Core;

/* callers.c */
bool rg_find_caller(Core *core, unsigned *out);
PyObject *rg_name_callers(Core *self, PyObject *function);
void rg_copy_causes(rg_registry *registry, rg_causes *out); /* lock held */
PyObject *rg_causes_as_rows(const rg_causes *causes);

/* base_type.c: the base of Registry. It owns the Python objects in the regions. */
typedef struct {
    PyObject_HEAD
    rg_registry *registry;
    Core *core;
    PyObject *registrar, *on_register, *on_drop;
    PyObject *write_holds; /* NULL, or the registrar's dict: see rg_hand_over */
} Base;

/* A copy of a region's details, which a lease can still report after its release. */
typedef struct {
    uint64_t id, handle_value, start, nbytes;
    mt_answer answer;
    unsigned access;
    PyObject *handle; /* NULL with a native registrar */
} rg_record;

mt_inline rg_record rg_record_of(const rg_region *region)
{
    return (rg_record){
        region->id,     region->handle_value,      rg_start(region),          region->nbytes,
        region->answer, region->grants & ~RG_MOST, Py_XNewRef(region->handle)};
}

/* lease.c */

/* How a lease, or a row of a batch, holds its region: by a reference, as its publisher, or as an
 * observer. An observer can test the region, but does not keep it registered. The rows of
 * publish_many are observers. */
typedef enum { RG_REFERS, RG_PUBLISHES, RG_OBSERVES } rg_role;

typedef struct {
    PyObject_HEAD
    Base *base;
    rg_region *region; /* NULL for an empty row of a batch, and once released */
    PyObject *owner;
    uint64_t address, nbytes;
    uint64_t pieces_hash;  /* as in mt_leased */
    uint8_t role, refused; /* `refused` is as in rg_wanted */
    bool held, released_by_batch;
    bool can_move, moved; /* whether the owner can replace its memory, and whether it has done so */
    bool is_segment;      /* the lease covers only part of its owner's bytes */
    bool finalized;       /* by the garbage collector */
    bool collected;       /* the collector has released the lease, and `release` was not called */
    rg_record record;
} Lease;

/* Takes over the hold on `region` and the reference to `owner`, even when it fails. Either may be
 * NULL. */
Lease *rg_lease_new(Base *base, rg_region *region, rg_role role, uint64_t address, uint64_t nbytes,
                    PyObject *owner);
int rg_lease_is_valid(Lease *lease); /* -1 leaves an exception set */
/* A release has three steps: let go of the region, call rg_finish, and drop the owner. The steps
 * are separate so that many releases can share one rg_finish. */
bool rg_let_go(rg_region *region, rg_role role, size_t count, bool has_buffer, rg_call *call);
bool rg_lease_let_go(Lease *lease, rg_call *call);
void rg_lease_drop_owner(Lease *lease);
PyObject *rg_lease_enter(PyObject *lease, PyObject *unused);
PyObject *rg_lease_exit(PyObject *lease, PyObject *unused);
PyObject *rg_region_object(const rg_record *record); /* a registry.Region */
void rg_warn_unreleased(uint64_t address, uint64_t nbytes);

/* peers.c */
PyObject *rg_remote_handles(Base *self, PyObject *unused);

/* holding.c */

/* Keeps a released buffer's `owner` alive while a device may still reach the buffer. Call this
 * after the release and its rg_finish. Returns false if `owner` is not needed. It can be needed in
 * two ways:
 *
 * A region that is due to end, but is still registered, holds `owner` until the deregistration.
 *
 * A registrar whose peers can write even after a deregistration has `_write_holds`, which maps
 * handles to dicts. If the region's handle is there, `owner` is added to its dict. */
bool rg_hand_over(Base *base, rg_region *region, const rg_record *record, rg_role role,
                  memtype_range range, PyObject *owner);

/* Whether one object refers to another, as far as a short search can tell. The search runs no
 * Python code. */
typedef enum { RG_CANNOT_REACH, RG_MAY_REACH, RG_REACHES } rg_reach;
rg_reach rg_reaches(PyObject *from, PyObject *to);

/* context.c: replaces the Lease method `name` with one that is cheaper to call. `function` must
 * ignore its arguments. */
bool rg_bind_cheaply(const char *name, PyCFunction function);

/* arguments.c */

/* What a caller has passed for one lease, checked. */
typedef struct {
    mt_buffer buffer; /* its view.owner is a new reference, or NULL */
    PyObject *object; /* borrowed; NULL for a bare address */
    unsigned needs;
    uint8_t refused; /* the buffer stops being valid if it gains one of these mt_buffer.flags */
} rg_wanted;

typedef struct {
    PyObject *access, *hint, *span, *wait;
    bool any_order; /* a dense buffer need not be in C order */
} rg_options;

#define RG_NOTHING_THERE "there is nothing to register in 0 bytes: leave empty buffers out"

/* Reads a buffer, or an address and a length. The range may be empty. */
bool rg_locate(PyObject *target, PyObject *nbytes, rg_wanted *out);
/* Applies the options to `wanted`. Raises if the buffer cannot be leased with those options. */
bool rg_apply(Base *base, rg_wanted *wanted, const rg_options *options);
bool rg_require_remote(unsigned needs); /* for a publication */

/* A call that may miss. */
typedef struct {
    rg_call call;
    Base *base;
    const rg_wanted *wanted;
    bool one_for_each_row, has_caller;
    PyObject *hint;
} rg_acquiring;

bool rg_describe_request(rg_call *acquiring, rg_request *request);

mt_inline void rg_begin_acquiring(rg_acquiring *out, Base *base, const rg_wanted *wanted,
                                  bool one_for_each_row, PyObject *hint)
{
    rg_begin_call(&out->call, true);
    out->call.describe = rg_describe_request;
    out->base = base, out->wanted = wanted, out->hint = hint;
    out->one_for_each_row = one_for_each_row, out->has_caller = false;
}

/* acquire.c */
PyObject *rg_acquire_from_python(Base *self, PyObject *const *args, Py_ssize_t count,
                                 PyObject *names);
PyObject *rg_try_from_python(Base *self, PyObject *const *args, Py_ssize_t count, PyObject *names);
PyObject *rg_publish_from_python(Base *self, PyObject *args);
void rg_count_wait(rg_registry *registry, const mt_waiter *waiter);
/* Releases a lease or a batch that will not be returned to the caller. Preserves the current
 * exception. */
void rg_take_back(PyObject *leases, PyCFunction exit);

/* batch_acquire.c, keep_type.c */
PyObject *rg_acquire_many_from_python(Base *self, PyObject *args);
PyObject *rg_keep_from_python(Base *self, PyObject *args);

/* calls.c: from the core into Python. */
extern const rg_python rg_python_parts;
extern const rg_interpreter rg_interpreter_services;
bool rg_read_keys(rg_region *region);

/* failures.c: converts between Python exceptions and a call's rg_failure. */
bool rg_note_interrupt(rg_call *call); /* takes the exception that is set; returns false */
/* Clears the current exception. If that exception becomes the call's failure, returns a borrowed
 * reference to it. */
PyObject *rg_take_failure(rg_call *call);
/* The exception's errno if the registrar ran out of resources; otherwise EIO. */
int rg_errno_of(PyObject *error);
PyObject *rg_exception_for(rg_failure *failure);
bool rg_raise(rg_call *call); /* returns false */
bool rg_is_open(rg_registry *registry);

/* If the call failed, this sets its exception. */
mt_inline bool rg_succeeded(rg_call *call) { return rg_went_well(call) || rg_raise(call); }

/* What _core.install has been given. */
typedef struct {
    PyObject *accesses[16]; /* every member of Access, indexed by its value */
    PyObject *region, *error;
    PyObject *checked_range, *refuse_layout, *bounds;
    PyObject *explain, *log, *name_row, *from_signal_handler;
    PyObject *make_way, *close_orphans, *start_threads;
    PyObject *do_nothing; /* an empty function written in Python */
    PyObject *register_name, *deregister_name;
} rg_installed;

extern rg_installed rg_py __attribute__((visibility("hidden")));
extern PyType_Spec rg_core_spec, rg_base_spec, rg_lease_spec, rg_batch_spec, rg_keep_spec;
extern PyTypeObject *rg_core_type, *rg_base_type, *rg_lease_type, *rg_batch_type, *rg_keep_type;
extern PyMethodDef rg_base_methods[], rg_publication_functions[];
extern const memtype_api *rg_memtype;
extern const memtype_registry_api rg_api;
void rg_free_object(PyObject *self);

#endif
