/* The reader of torch's tensors. It mirrors memtype/_buffers/torch.py. */
#include "readers.h"

bool mt_prepare_torch(PyObject *tensor, mt_route *route)
{
    PyObject *table = PyObject_GetAttrString((PyObject *)route->type, "__dlpack_c_exchange_api__");
    const dl_exchange *exchange = table ? PyCapsule_GetPointer(table, "dlpack_exchange_api") : NULL;
    Py_XDECREF(table);
    return exchange && exchange->major == 1 && (route->describe_tensor = exchange->describe) &&
           (route->get_storage = mt_c_method(tensor, "untyped_storage"));
}

static PyTypeObject *storage_type; /* torch.UntypedStorage, held for good */

bool mt_is_torch_storage(PyObject *object) { return Py_IS_TYPE(object, storage_type); }

bool mt_storage_range(PyObject *storage, mt_range *out)
{
    static PyCFunction data_ptr, nbytes;
    if (mt_unlikely(!storage_type) && (data_ptr = mt_c_method(storage, "data_ptr")) &&
        (nbytes = mt_c_method(storage, "nbytes")))
        storage_type = (PyTypeObject *)Py_NewRef((PyObject *)Py_TYPE(storage));
    return mt_is_torch_storage(storage) && mt_take_number(data_ptr(storage, NULL), &out->start) &&
           mt_take_number(nbytes(storage, NULL), &out->size);
}

/* The lazy bits, conjugate and negative, are part of a tensor's "key set": one word that says how
 * torch dispatches operations on it. Asking torch for the bits costs more than all the rest of a
 * read, so the key sets that had neither bit are remembered, and the word is read from the tensor.
 *
 * Its place is not part of torch's API. So nothing is read until torch has confirmed the pointer,
 * and a word is remembered only once torch has given that same word as the tensor's key set. If
 * torch ever disagrees, it is asked about every tensor from then on. */

typedef struct {
    PyObject_HEAD
    const struct {
        char other_fields[168];
        /* The key set is places[0] in torch 2.13 and 2.14, and places[1] in torch 2.11. */
        uint64_t places[2];
    } *implementation; /* a c10::TensorImpl */
} tensor_object;

static enum { UNTRIED, CONFIRMED, REFUTED } layout;
static unsigned key_set_place; /* the index in places; the first tensor decides it */
static uint64_t plain_key_sets[16];
static unsigned plain_count;

static uint64_t key_set_of(const PyObject *tensor)
{
    return ((const tensor_object *)tensor)->implementation->places[key_set_place];
}

static PyObject *ask_torch(PyObject **function, const char *name, PyObject *tensor)
{
    if (mt_unlikely(!*function)) {
        PyObject *module = PyImport_ImportModule("torch._C");
        *function = module ? PyObject_GetAttrString(module, name) : NULL;
        Py_XDECREF(module);
    }
    return *function ? PyObject_CallFunctionObjArgs(*function, tensor, NULL) : NULL;
}

/* For a tensor that has no lazy bits. False after an interrupt. */
static bool remember_key_set(PyObject *tensor)
{
    static PyObject *get_keys;
    MT_NAME(_cdata);
    MT_NAME(raw_repr);
    uint64_t pointer, key_set;
    PyObject *keys = ask_torch(&get_keys, "_dispatch_keys", tensor);
    bool told = mt_take_number(mt_call(keys, &raw_repr_name), &key_set) &&
                mt_take_number(mt_get_plainly(tensor, &_cdata_name), &pointer);
    Py_XDECREF(keys);
    if (!told && !PyErr_ExceptionMatches(PyExc_Exception))
        return false;
    PyErr_Clear();
    bool readable = told && pointer == (uintptr_t)((const tensor_object *)tensor)->implementation;
    /* Try places[1] if places[0] does not match. If a torch has its key set in neither, places[1]
     * may lie just past the object: it is read once, and then the layout is given up. */
    if (readable && layout == UNTRIED && key_set != key_set_of(tensor))
        key_set_place = 1;
    if (!readable || key_set != key_set_of(tensor)) {
        layout = REFUTED;
    } else if (layout != REFUTED && plain_count < Py_ARRAY_LENGTH(plain_key_sets)) {
        layout = CONFIRMED;
        plain_key_sets[plain_count++] = key_set;
    }
    return true;
}

static bool has_no_lazy_bits(PyObject *tensor)
{
    for (unsigned i = 0; layout == CONFIRMED && i < plain_count; i++)
        if (plain_key_sets[i] == key_set_of(tensor))
            return true;
    /* Not is_conj() and is_neg(): each gives up the GIL, and getting it back from a busy thread
     * takes milliseconds. */
    static PyObject *get_bits;
    PyObject *bits = ask_torch(&get_bits, "_get_tensor_metadata", tensor);
    bool none = bits && PyDict_Size(bits) == 0;
    Py_XDECREF(bits);
    return none && (layout == REFUTED || plain_count == Py_ARRAY_LENGTH(plain_key_sets) ||
                    remember_key_set(tensor));
}

bool mt_read_torch(PyObject *object, const mt_route *route, mt_need need, mt_array *out)
{
    mt_range owned;
    dl_tensor tensor;
    PyObject *storage = route->get_storage(object, NULL);
    /* The description comes last: it points into the tensor, and the others may run Python. */
    bool read = storage && mt_storage_range(storage, &owned) &&
                (need == MT_NEED_SPAN || has_no_lazy_bits(object)) &&
                !route->describe_tensor(object, &tensor) && dl_has_whole_bytes(&tensor) &&
                !dl_data_is_handle(&tensor) &&
                (out->layout = mt_dlpack_layout(&tensor), mt_measure_array(out)) &&
                mt_lies_in(out, owned);
    if (read && need != MT_NEED_SPAN)
        mt_hold_movable(storage, false, out);
    Py_XDECREF(storage);
    return read;
}
