/* The storage of MemInfo: read-only fields that C can copy without running Python. */
#include "binding.h"

#include <structmember.h>

static PyObject *assemble(PyTypeObject *type, PyObject *const *fields, uint32_t kind)
{
    Info *info = (Info *)PyType_GenericAlloc(type, 0);
    if (!info)
        return NULL;
    for (int i = 0; i < INFO_FIELDS; i++)
        info->fields[i] = Py_NewRef(fields[i]);
    info->kind = kind;
    return (PyObject *)info;
}

static PyObject *with_bounds(Info *info, PyObject *base, PyObject *size, PyObject *reason)
{
    PyObject *fields[INFO_FIELDS];
    memcpy(fields, info->fields, sizeof fields);
    fields[INFO_BASE] = base;
    fields[INFO_SIZE] = size;
    fields[INFO_REASON] = reason;
    return assemble(Py_TYPE((PyObject *)info), fields, info->kind);
}

PyObject *mt_info_at(PyObject *self, uint64_t base, uint64_t size)
{
    Info *info = (Info *)self;
    PyObject *start = PyLong_FromUnsignedLong(base), *length = PyLong_FromUnsignedLong(size);
    PyObject *copy =
        start && length ? with_bounds(info, start, length, info->fields[INFO_REASON]) : NULL;
    Py_XDECREF(start);
    Py_XDECREF(length);
    return copy;
}

PyObject *mt_info_of(const mt_answer *answer)
{
    mt_kind *kind = &mt_kinds[answer->kind];
    if (!kind->object) { /* no MemInfo has been made for this kind (cache/kinds.h) yet */
        const memtype_info *c = &kind->info;
        PyObject *convert = mt_provided("from_codes");
        PyObject *object =
            convert ? PyObject_CallFunction(convert, "iiiiIzz", c->type, c->device, c->imported,
                                            c->origin, c->capabilities, c->backend, c->pci_bus_id)
                    : NULL;
        Py_XDECREF(convert);
        if (!object)
            return NULL;
        ((Info *)object)->kind = answer->kind;
        kind->object = object;
    }
    return mt_info_at(kind->object, answer->base, answer->size);
}

/* Returns the value of an int or of an enum member. Returns `none` if the field is None. */
static long code(PyObject *field, long none)
{
    if (field == Py_None)
        return none;
    PyObject *value =
        PyLong_Check(field) ? Py_NewRef(field) : PyObject_GetAttrString(field, "_value_");
    long number = value ? PyLong_AsLong(value) : -1;
    Py_XDECREF(value);
    return number;
}

static const char *text(PyObject *field)
{
    return field == Py_None ? NULL : PyUnicode_AsUTF8AndSize(field, NULL);
}

uint32_t mt_info_kind(PyObject *self)
{
    if (!PyObject_TypeCheck(self, mt_info_type)) {
        PyErr_SetString(PyExc_TypeError, "expected a MemInfo");
        return 0;
    }
    Info *info = (Info *)self;
    if (info->kind)
        return info->kind;
    PyObject **fields = info->fields;
    memtype_info c = {.type = (int32_t)code(fields[INFO_TYPE], 0),
                      .device = (int32_t)code(fields[INFO_DEVICE], -1),
                      .imported = (int16_t)code(fields[INFO_IMPORTED], -1),
                      .origin = (int16_t)code(fields[INFO_ORIGIN], 0)};
    if (fields[INFO_CAPABILITIES] != Py_None)
        c.capabilities = (uint32_t)code(fields[INFO_CAPABILITIES], 0) | MEMTYPE_CAPABILITIES_KNOWN;
    c.backend = text(fields[INFO_BACKEND]);
    c.pci_bus_id = text(fields[INFO_PCI_BUS_ID]);
    if (PyErr_Occurred())
        return 0;
    uint32_t kind = mt_kind_intern(&c);
    if (!kind) {
        PyErr_SetString(PyExc_MemoryError, "too many different combinations of MemInfo's fields");
        return 0;
    }
    info->kind = kind;
    if (!mt_kinds[kind].object)
        mt_kinds[kind].object = with_bounds(info, fields[INFO_BASE], fields[INFO_SIZE], Py_None);
    return mt_kinds[kind].object ? kind : 0;
}

static PyObject *info_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords))
{
    PyObject *fields[INFO_FIELDS];
    for (int i = 0; i < INFO_FIELDS; i++)
        if (!(fields[i] = PyTuple_GetItem(args, i)))
            return NULL;
    return assemble(type, fields, 0);
}

static PyObject *info_at(Info *info, PyObject *const *args, Py_ssize_t count)
{
    if (count != 2)
        return PyErr_Format(PyExc_TypeError, "_at() takes a base and a size");
    /* A driver makes many answers by copying one MemInfo with new bounds. Look up the number of its
     * kind (cache/kinds.h) before copying, so that every copy inherits the number. */
    if (!mt_info_kind((PyObject *)info))
        return NULL;
    return with_bounds(info, args[0], args[1], info->fields[INFO_REASON]);
}

static void info_dealloc(Info *info)
{
    for (int i = 0; i < INFO_FIELDS; i++)
        Py_XDECREF(info->fields[i]);
    mt_free_object((PyObject *)info);
}

#define FIELD(name, i, doc) {name, T_OBJECT_EX, offsetof(Info, fields[i]), READONLY, doc}

static PyMemberDef members[] = {
    FIELD("type", INFO_TYPE, "Where the memory lives: host, pinned, device, managed or unknown."),
    FIELD("base", INFO_BASE,
          "The first address of the allocation or mapping that holds the queried range."),
    FIELD("size", INFO_SIZE,
          "The length in bytes of that allocation or mapping, or 0 if it is not known."),
    FIELD("backend", INFO_BACKEND,
          "The vendor whose memory it is, such as 'cuda'. None for plain host memory."),
    FIELD("device", INFO_DEVICE,
          "The device's number within its back end. None for plain host memory."),
    FIELD("imported", INFO_IMPORTED,
          "Whether the memory came from another process. None if not known."),
    FIELD("origin", INFO_ORIGIN,
          "How the memory was made, such as from a pool or by IPC. None if not known."),
    FIELD("capabilities", INFO_CAPABILITIES,
          "What can be done with the memory, such as RDMA. None if not known."),
    FIELD("pci_bus_id", INFO_PCI_BUS_ID,
          "The device's PCI address, for picking the nearest NIC. None if not known."),
    FIELD("reason", INFO_REASON, "Why the type is UNKNOWN."),
    {0}};
static PyMethodDef methods[] = {{"_at", MT_METHOD(info_at), METH_FASTCALL, NULL}, {0}};
static PyType_Slot slots[] = {{Py_tp_new, info_new},
                              {Py_tp_dealloc, info_dealloc},
                              {Py_tp_members, members},
                              {Py_tp_methods, methods},
                              {0}};
PyType_Spec mt_info_spec = {"memtype._core.Info", sizeof(Info), 0,
                            Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
