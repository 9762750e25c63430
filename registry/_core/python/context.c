/* Makes `with lease:` cheap. The statement binds __enter__ and __exit__, and two ordinary bound
 * methods cost more than the hit and the release together. The bound methods here are recycled. */
#include "binding.h"

typedef struct {
    PyObject_HEAD
    /* For a bound method, the lease. For a descriptor, the ordinary descriptor that this one
     * replaces. */
    PyObject *held;
    PyCFunction function;
} Method;

static PyTypeObject *method_type;
static Method *spares[2];

static PyObject *new_method(PyObject *held, PyCFunction function)
{
    Method **spare = &spares[!spares[0]], *self = *spare;
    *spare = NULL;
    if (self)
        PyObject_Init((PyObject *)self, method_type);
    else if (!(self = PyObject_GC_New(Method, method_type)))
        return NULL;
    self->held = Py_NewRef(held);
    self->function = function;
    PyObject_GC_Track(self);
    return (PyObject *)self;
}

static PyObject *method_bind(Method *self, PyObject *instance, PyObject *Py_UNUSED(owner))
{
    /* A method that is already bound to a lease stays bound to it. This case arises if someone
     * stores the bound method as a class attribute. */
    if (Py_IS_TYPE(self->held, rg_lease_type))
        return Py_NewRef((PyObject *)self);
    return instance && Py_IS_TYPE(instance, rg_lease_type) ? new_method(instance, self->function)
                                                           : Py_NewRef(self->held);
}

static PyObject *method_call(Method *self, PyObject *args, PyObject *keywords)
{
    return Py_IS_TYPE(self->held, rg_lease_type) ? self->function(self->held, NULL)
                                                 : PyObject_Call(self->held, args, keywords);
}

static int method_traverse(Method *self, visitproc visit, void *arg)
{
    Py_VISIT(self->held);
    Py_VISIT(method_type);
    return 0;
}

static void method_dealloc(Method *self)
{
    PyObject_GC_UnTrack(self);
    PyObject *held = self->held;
    Method **spare = &spares[spares[0] != NULL];
    if (*spare)
        PyObject_GC_Del(self);
    else
        *spare = self;
    Py_DECREF((PyObject *)method_type);
    Py_DECREF(held);
}

bool rg_bind_cheaply(const char *name, PyCFunction function)
{
    static PyType_Slot slots[] = {{Py_tp_descr_get, method_bind},
                                  {Py_tp_call, method_call},
                                  {Py_tp_dealloc, method_dealloc},
                                  {Py_tp_traverse, method_traverse},
                                  {0}};
    static PyType_Spec spec = {
        "registry._core.Method", sizeof(Method), 0,
        Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_GC | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    if (!method_type && !(method_type = (PyTypeObject *)PyType_FromSpec(&spec)))
        return false;
    PyObject *ordinary = PyObject_GetAttrString((PyObject *)rg_lease_type, name);
    PyObject *descriptor = ordinary ? new_method(ordinary, function) : NULL;
    bool done = descriptor && !PyObject_SetAttrString((PyObject *)rg_lease_type, name, descriptor);
    Py_XDECREF(descriptor);
    Py_XDECREF(ordinary);
    return done;
}
