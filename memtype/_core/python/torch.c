/* The reader of torch's tensors. It mirrors memtype/_buffers/torch.py. */
#include <dlfcn.h>

#include "failure.h"
#include "readers.h"

/* Functions of torch._C, held for good. */
typedef struct {
    PyObject *object, *self;
    /* The C function behind `object`. Calling it directly is a third faster than calling `object`.
     * NULL if the function takes its arguments as a tuple. */
    _PyCFunctionFastWithKeywords direct;
} function;

static function get_lazy_bits, is_copy_on_write, get_data_address;

const dl_exchange *mt_exchange_in(PyObject *table)
{
    static const char name[] = "dlpack_exchange_api";
    const dl_exchange *exchange =
        PyCapsule_IsValid(table, name) ? PyCapsule_GetPointer(table, name) : NULL;
    return exchange && exchange->major == 1 ? exchange : NULL;
}

static bool find(PyObject *module, const char *name, function *out)
{
    PyObject *found = out->object = PyObject_GetAttrString(module, name);
    if (found && PyCFunction_Check(found) &&
        PyCFunction_GetFlags(found) == (METH_FASTCALL | METH_KEYWORDS)) {
        out->self = PyCFunction_GetSelf(found);
        out->direct = (_PyCFunctionFastWithKeywords)(void (*)(void))PyCFunction_GetFunction(found);
    }
    return found;
}

static bool find_functions(void)
{
    PyObject *module = PyImport_ImportModule("torch._C");
    bool found = module && find(module, "_get_tensor_metadata", &get_lazy_bits) &&
                 find(module, "_is_cow_tensor", &is_copy_on_write) &&
                 find(module, "_data_address", &get_data_address);
    Py_XDECREF(module);
    return found;
}

bool mt_prepare_torch(PyObject *tensor, mt_route *route)
{
    if (!(get_data_address.object || find_functions()) ||
        !(route->get_storage = mt_c_method(tensor, "untyped_storage")))
        return false;
    PyObject *table = PyObject_GetAttrString((PyObject *)route->type, "__dlpack_c_exchange_api__");
    const dl_exchange *exchange = table ? mt_exchange_in(table) : NULL;
    Py_XDECREF(table);
    return exchange && (route->describe_tensor = exchange->describe);
}

static PyTypeObject *storage_type; /* torch.UntypedStorage, held for good */
static PyCFunction storage_address, storage_size;

bool mt_is_torch_storage(PyObject *object) { return Py_IS_TYPE(object, storage_type); }

static bool learn_storage(PyObject *storage)
{
    if (mt_unlikely(!storage_type) && (storage_address = mt_c_method(storage, "data_ptr")) &&
        (storage_size = mt_c_method(storage, "nbytes")))
        storage_type = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(storage));
    return mt_is_torch_storage(storage);
}

/* If the storage is copy-on-write, calling data_ptr() here gives the storage its own copy of the
 * data. So a write to the returned range reaches no tensor that shared the old data. */
bool mt_storage_range(PyObject *storage, mt_range *out)
{
    return learn_storage(storage) && mt_take_number(storage_address(storage, NULL), &out->start) &&
           mt_take_number(storage_size(storage, NULL), &out->size);
}

static PyObject *ask_torch(const function *it, PyObject *tensor)
{
    return it->direct ? it->direct(it->self, &tensor, 1, NULL)
                      : PyObject_CallFunctionObjArgs(it->object, tensor, NULL);
}

bool mt_copy_on_write_range(PyObject *tensor, const mt_route *route, mt_range *out)
{
    if (mt_likely(!mt_take_is(ask_torch(&is_copy_on_write, tensor), Py_True)))
        return false;
    PyObject *storage = route->get_storage(tensor, NULL);
    bool read = storage && learn_storage(storage) &&
                mt_take_number(ask_torch(&get_data_address, tensor), &out->start) &&
                mt_take_number(storage_size(storage, NULL), &out->size);
    Py_XDECREF(storage);
    return read;
}

/* Avoids is_conj() and is_neg(). Each releases the GIL, and getting the GIL back from a busy thread
 * takes milliseconds. */
static bool has_no_lazy_bits(PyObject *tensor)
{
    PyObject *bits = ask_torch(&get_lazy_bits, tensor);
    bool none = bits && PyDict_Size(bits) == 0;
    Py_XDECREF(bits);
    return none;
}

/* Sets the buffer's owner, flags and device. It declines a tensor that is not on a CPU or a GPU,
 * because only Python knows how to wait for work on other devices. */
static bool hold(PyObject *object, PyObject *storage, const dl_tensor *tensor, mt_array *out)
{
    bool on_gpu = tensor->device_type == DL_CUDA || tensor->device_type == DL_ROCM;
    if (!on_gpu && tensor->device_type != DL_CPU)
        return false;
    out->buffer.view.readonly = false;
    out->buffer.flags = MT_CAN_MOVE | (on_gpu ? MT_ON_TORCH_STREAM : 0);
    out->buffer.device = tensor->device_id;
    /* Copy the shape and strides, which still point into the tensor. Allocating the tuple below may
     * run a finalizer that changes the tensor. */
    mt_own_dimensions(&out->layout, &out->room);
    return (out->buffer.view.owner = PyTuple_Pack(2, storage, object));
}

/* Reads a tensor that must lie in `storage`. */
static bool read_in(PyObject *storage, PyObject *object, const mt_route *route, mt_need need,
                    dl_tensor *tensor, mt_array *out)
{
    mt_range owned;
    /* Describe the tensor after the calls that may run Python, because the description points into
     * the tensor. */
    return mt_storage_range(storage, &owned) &&
           (need == MT_NEED_SPAN || has_no_lazy_bits(object)) &&
           !route->describe_tensor(object, tensor) && dl_has_whole_bytes(tensor) &&
           !dl_data_is_handle(tensor) &&
           (out->layout = mt_dlpack_layout(tensor), mt_measure_array(out)) &&
           mt_lies_in(out, owned) && (need == MT_NEED_SPAN || hold(object, storage, tensor, out));
}

bool mt_read_torch(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    PyObject *storage = route->get_storage(object, NULL);
    bool read = storage && read_in(storage, object, route, need, &(dl_tensor){0}, out);
    Py_XDECREF(storage);
    return read;
}

bool mt_read_torch_again(PyObject *object, const mt_route *route, PyObject *storage, mt_array *out)
{
    dl_tensor tensor;
    if (route->read != mt_read_torch || !mt_is_torch_storage(storage) ||
        !read_in(storage, object, route, MT_NEED_SPAN, &tensor, out))
        return false;
    /* Asking for the conjugate and negative bits nearly doubles the time, so skip the dtypes that
     * cannot have them. torch sets them only on complex tensors and their imaginary parts. */
    if (tensor.code != DL_COMPLEX && tensor.code != DL_FLOAT && tensor.code != DL_BFLOAT)
        return true;
    mt_own_dimensions(&out->layout, &out->room); /* has_no_lazy_bits may run Python code */
    return has_no_lazy_bits(object);
}

/* numpy.from_dlpack(tensor) keeps only the tensor's export, and torch has no call that leads from
 * an export back to its tensor. But torch stores the tensor's handle just before the export, and
 * points the export's context at that handle. This layout is private, so we first confirm the
 * layout on a sample export of our own. We then rely on the layout only for exports that have the
 * sample's deleter. */

typedef struct {
    void **context, *deleter;
    const dl_tensor *tensor;
    bool is_versioned;
} managed_export;

/* Reads the export in a capsule. Returns true only if the capsule has one of the two names, and the
 * export's context points to the word just before the export, as it does in torch's exports. */
static bool open_export(PyObject *capsule, const char *versioned_name, const char *legacy_name,
                        managed_export *out)
{
    if (PyCapsule_IsValid(capsule, versioned_name)) {
        const dl_versioned *it = PyCapsule_GetPointer(capsule, versioned_name);
        *out = (managed_export){it->context, (void *)it->deleter, &it->tensor, true};
        return (uintptr_t)it->context + sizeof(void *) == (uintptr_t)it;
    }
    if (PyCapsule_IsValid(capsule, legacy_name)) {
        const dl_legacy *it = PyCapsule_GetPointer(capsule, legacy_name);
        *out = (managed_export){it->context, (void *)it->deleter, &it->tensor, false};
        return (uintptr_t)it->context + sizeof(void *) == (uintptr_t)it;
    }
    return false;
}

/* Whether an export has the same deleter as a sample that we get from torch, and the sample has the
 * private layout described above. It may return false with an exception set. */
static bool is_like_sample(const managed_export *export)
{
    PyObject *make = mt_provided("sample_torch_export"), *capsule, *handle;
    PyObject *made = make ? PyObject_CallFunction(make, "i", export->is_versioned) : NULL;
    managed_export sample;
    bool alike = made && made != Py_None && PyArg_ParseTuple(made, "OO", &capsule, &handle) &&
                 open_export(capsule, DL_VERSIONED_CAPSULE, DL_LEGACY_CAPSULE, &sample) &&
                 sample.deleter == export->deleter &&
                 (handle == Py_None || *sample.context == PyLong_AsVoidPtr(handle));
    Py_XDECREF(make);
    Py_XDECREF(made);
    return alike;
}

typedef int32_t (*get_data_function)(void *tensor, void **data); /* of torch's stable C ABI */

/* Returns torch's get_data_function, or NULL if the export's context cannot safely be passed to
 * it. */
static get_data_function get_data_for(const managed_export *export)
{
    static void *last_deleter;
    static get_data_function found;
    if (export->deleter == last_deleter)
        return found;
    Dl_info info;
    void *library =
        dladdr(export->deleter, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    void *address = library ? dlsym(library, "aoti_torch_get_data_ptr") : NULL;
    if (library)
        dlclose(library);
    bool is_safe = address && is_like_sample(export);
    if (PyErr_Occurred()) { /* the next call tries again */
        mt_discard_error();
        return NULL;
    }
    last_deleter = export->deleter;
    return found = is_safe ? address : NULL;
}

bool mt_exported_tensor_has_moved(PyObject *capsule)
{
    managed_export export;
    if (!open_export(capsule, "numpy_dltensor_versioned", "numpy_dltensor", &export))
        return false;
    get_data_function get_data = get_data_for(&export);
    void *data;
    return get_data && (get_data(export.context, &data) ||
                        (uintptr_t)data != mt_dlpack_layout(export.tensor).address);
}
