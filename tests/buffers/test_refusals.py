"""Arrays that have no bytes of their own, and bytes that are not an array's values."""

import ctypes
import mmap
import socket
import types

import numpy as np
import pytest

import memtype
from memtype import Link, MemType, choose_path, support
from memtype.heap import ShareError, send
from registry import Access, RegistrationError
from tests.helpers import run_python


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def refused(reg):
    """Asserts that every entry point refuses a buffer, with the same message."""

    def check(buffer, error, words):
        ours, theirs = socket.socketpair()
        calls = [memtype.extent, memtype.detect, memtype.segments, support.view, reg.acquire]
        calls += [reg.try_acquire, reg.keep, lambda each: reg.acquire_many([each])]
        calls += [lambda each: memtype.detect(each, hint=MemType.HOST)]
        calls += [lambda each: choose_path(each, Link()), lambda each: send(ours, each)]
        with ours, theirs:
            for call in calls:
                with pytest.raises(error, match=words):
                    call(buffer)

    return check


def test_a_view_whose_storage_was_freed_or_has_shrunk(torch, refused):
    flat = torch.zeros(1024)
    view, storage = flat[8:32], flat.untyped_storage()
    storage.resize_(0)
    refused(view, ValueError, "storage was freed")
    storage.resize_(64)
    refused(view, ValueError, "128 bytes into a storage that has shrunk to 64")
    storage.resize_(128)
    assert memtype.extent(view) == (storage.data_ptr() + 32, 96)


def test_tensors_that_are_only_a_shape(torch, refused):
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode():
        fake = torch.zeros(9)[1:]
    refused(fake, ValueError, "meta or fake")
    refused(torch.zeros(9, device="meta")[1:], ValueError, "meta or fake")
    refused(torch.zeros(9, device="meta").untyped_storage(), ValueError, "meta or fake")
    refused(torch._efficientzerotensor(9)[1:], ValueError, "no memory of its own")
    refused(torch.nn.UninitializedParameter(), ValueError, "initialised")
    torch.vmap(lambda row: refused(row, ValueError, "torch.func") or row)(torch.zeros(2, 3))


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_in_several_parts(torch, refused):
    matrix = torch.ones(3, 4)
    for sparse in (matrix.to_sparse(), matrix.to_sparse_csr()):
        refused(sparse, TypeError, "to_dense")
    for layout in (torch.strided, torch.jagged):
        nested = torch.nested.nested_tensor([matrix, matrix[1:]], layout=layout)
        refused(nested, TypeError, r"tensor\.values\(\)")
        assert memtype.extent(nested.values())[1] == 80


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_packed_tensor_has_its_true_size(torch, refused):
    for dtype, nbytes in ((torch.quint4x2, 8), (torch.quint2x4, 4), (torch.quint8, 14)):
        packed = torch.quantize_per_tensor(torch.ones(2, 7), 1.0, 0, dtype)
        assert memtype.extent(packed) == (packed.data_ptr(), nbytes)
    packed = torch.quantize_per_tensor(torch.ones(16), 1.0, 0, torch.quint4x2)
    refused(packed[:4], ValueError, "pass the whole tensor")
    refused(packed[2:6], ValueError, "pass the whole tensor")


@pytest.mark.slow
@pytest.mark.full
def test_arrays_that_are_spread_over_devices(torch):
    pytest.importorskip("jax")
    code = """
    import jax, memtype, numpy, pytest, torch
    from jax.sharding import Mesh, NamedSharding, PartitionSpec
    from torch.distributed.tensor import DTensor, Replicate, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
    spread = DTensor.from_local(torch.ones(64), init_device_mesh("cpu", (2,)), [Replicate()])
    for tensor in (spread, spread[8:]):
        for call in (memtype.extent, memtype.detect):
            with pytest.raises(ValueError, match="to_local"):
                call(tensor)
    assert memtype.extent(spread[8:].to_local()) == (spread.to_local().data_ptr() + 32, 224)

    for spec, nbytes in ((PartitionSpec("x"), 16), (PartitionSpec(), 32)):
        sharding = NamedSharding(Mesh(numpy.array(jax.devices()), "x"), spec)
        array = jax.device_put(numpy.ones(8, "f4"), sharding)
        for call in (memtype.extent, memtype.detect):
            with pytest.raises(ValueError, match="addressable_shards"):
                call(array)
        assert [memtype.extent(shard.data)[1] for shard in array.addressable_shards] == [nbytes] * 2
    """
    run_python(code, {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"})


def test_jax_arrays_without_memory(refused):
    jax = pytest.importorskip("jax")
    array = jax.device_put(np.ones(3, "f4"), jax.devices("cpu")[0])
    jax.jit(lambda traced: refused(traced, TypeError, "being traced"))(array)
    if hasattr(jax, "new_ref"):
        refused(jax.new_ref(array), TypeError, r"ref\[\.\.\.\]")
    array.delete()
    refused(array, ValueError, "donated or deleted")


@pytest.mark.parametrize(("dtype", "packed"), [("uint4", b"\x21\x03" * 2), ("uint2", b"\x39" * 2)])
def test_a_packed_jax_array_has_its_true_size(reg, dtype, packed):
    jax = pytest.importorskip("jax")
    values = np.array([[1, 2, 3, 0]] * 2, getattr(jax.numpy, dtype))
    array, other = (
        jax.device_put(each, jax.devices("cpu")[0]) for each in (values, values.T.copy())
    )
    with reg.acquire(array) as lease:
        assert (lease.address, lease.nbytes) == memtype.extent(array) and lease.valid
        assert ctypes.string_at(lease.address, lease.nbytes) == packed
    assert support.layout(array) != support.layout(other)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 1, 3, 2), (0, 3, 2, 1)])
def test_an_array_of_arrow_tensors_has_their_shape_and_order(reg, order):
    pa = pytest.importorskip("pyarrow")
    cube = np.arange(72, dtype="i2").reshape(3, 2, 3, 4)
    kind = pa.fixed_shape_tensor(pa.int16(), (2, 3, 4), permutation=[at - 1 for at in order[1:]])
    rows = pa.FixedSizeListArray.from_arrays(pa.array(cube.ravel()), 24)
    array, values = pa.ExtensionArray.from_storage(kind, rows)[1:], cube.transpose(order)[1:]
    assert (array.to_numpy_ndarray() == values).all()
    assert support.layout(array) == support.layout(values)
    assert support.caveat(array) == support.caveat(values)
    assert support.layout(rows) == support.layout(cube.reshape(3, 24))


def test_segments_are_not_taken_for_the_buffer_that_they_describe(refused):
    refused(memtype.segments(np.ones((4, 4))[:, 1]), TypeError, "alone to acquire_many")


def test_arrow_data_in_several_buffers(refused):
    pa = pytest.importorskip("pyarrow")
    refused(pa.array([1, None]), TypeError, "fill_null")
    refused(pa.array([True]), TypeError, "cast to uint8")
    refused(pa.array(["a"]), TypeError, r"buffers\(\)")
    refused(pa.chunked_array([[1], [2]]), TypeError, "combine_chunks")
    refused(pa.table({"a": [1]}), TypeError, "each chunk")


def test_a_numpy_view_outside_what_it_was_cut_from(refused):
    memory, data = mmap.mmap(-1, 4096), bytearray(64)
    over_memory, over_data = np.ndarray(9, "u1", memory), np.ndarray(64, "u1", data)[8:]
    memory.close()
    data.clear()
    refused(over_memory, ValueError, "outside the mmap")
    refused(over_data, ValueError, "outside the bytearray")
    whole = np.zeros(64)
    tail = whole[32:]
    whole.resize(4, refcheck=False)
    refused(tail, ValueError, "outside the ndarray")


class Shared(np.ndarray):
    reads = 0

    @property
    def __cuda_array_interface__(self):
        self.reads += 1
        return self.__array_interface__


@pytest.mark.parametrize("kind", [Shared, np.ma.MaskedArray])
def test_a_plain_view_of_a_subclass_that_has_shrunk(refused, kind):
    whole = np.empty_like(np.zeros(64).view(kind))
    tail = np.asarray(whole)[32:]
    np.ndarray.resize(whole, 4, refcheck=False)
    refused(tail, ValueError, f"outside the {kind.__name__}")


def test_finding_the_bounds_of_a_subclass_does_not_describe_it_again(reg):
    whole = Shared(64)
    reg.acquire(whole).release()
    assert whole.reads == 1


def test_acquire_follows_longer_chains_than_detect(torch, reg):
    tensor, array = torch.zeros(1024), np.zeros(64)
    views = [tensor.numpy()[1:], memoryview(array), np.lib.stride_tricks.as_strided(array, (65,))]
    tensor.share_memory_()
    array.resize(4, refcheck=False)
    for view in views:
        with pytest.raises(ValueError, match="reaches outside"):
            reg.acquire(view)


def test_a_base_that_is_not_the_memory(reg):
    """C extensions can make arrays whose `base` is other memory. So does nditer, for its copy."""
    data, array = np.arange(8), np.zeros(8, "f4")
    set_base = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.py_object)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, *[ctypes.c_ssize_t] * 8)
    get_table = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    address = get_table(("PyCapsule_GetPointer", ctypes.pythonapi))(
        np._core._multiarray_umath._ARRAY_API, None
    )
    table = ctypes.cast(address, ctypes.POINTER(ctypes.c_void_p))
    for placeholder in (np.zeros(0), b"kept alive"):
        shape = ctypes.c_ssize_t(8)
        arguments = 1, ctypes.addressof(shape), data.dtype.num, 0, data.ctypes.data, 0, 0x400, 0
        foreign = new(table[93])(np.ndarray, *arguments)  # PyArray_New
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(placeholder))
        assert set_base(table[282])(foreign, placeholder) == 0  # PyArray_SetBaseObject
        with reg.acquire(foreign) as lease:
            assert (lease.address, lease.nbytes, lease.valid) == (data.ctypes.data, 64, True)
    flags = [["readwrite", "updateifcopy"]]
    with np.nditer(array, [], flags, op_dtypes=["f8"], casting="same_kind") as iterator:
        copy = iterator.operands[0]
        assert copy.base is array
        assert support.view(copy)[:2] == memtype.extent(copy) == (copy.ctypes.data, 64)


class Tensor(ctypes.Structure):
    """DLManagedTensorVersioned."""

    _fields_ = [
        *[(name, ctypes.c_uint32) for name in ("major", "minor")],
        *[(name, ctypes.c_uint64) for name in ("context", "deleter", "flags", "data")],
        *[(name, ctypes.c_int32) for name in ("device_type", "device", "ndim")],
        *[("code", ctypes.c_uint8), ("bits", ctypes.c_uint8), ("lanes", ctypes.c_uint16)],
        *[(name, ctypes.c_uint64) for name in ("shape", "strides", "byte_offset")],
    ]


class Producer:
    """Ten elements through DLPack, with any fields."""

    name = b"dltensor_versioned"

    def __init__(self, **fields):
        self.data, self.length = np.zeros(80, "u1"), ctypes.c_int64(10)
        plain = {"major": 1, "device_type": 1, "ndim": 1, "code": 1, "bits": 8, "lanes": 1}
        pointers = {"data": self.data.ctypes.data, "shape": ctypes.addressof(self.length)}
        self.tensor = Tensor(**plain | pointers | fields)

    def __dlpack__(self, **_):
        new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
        return new(("PyCapsule_New", ctypes.pythonapi))(ctypes.byref(self.tensor), self.name, None)


@pytest.mark.parametrize("device_type", [4, 7, 8, 15])
def test_dlpack_whose_data_is_a_handle(refused, device_type):
    refused(Producer(device_type=device_type), TypeError, "a handle, not an address")


def test_dlpack_elements_smaller_than_a_byte(refused):
    padded, pairs = Producer(bits=4, flags=4), Producer(bits=4, lanes=2)
    assert memtype.extent(padded) == (padded.data.ctypes.data, 10)
    assert memtype.extent(pairs) == (pairs.data.ctypes.data, 10)
    refused(Producer(bits=4), ValueError, "view them as bytes")


def interface(**fields):
    plain = {"shape": (2, 3), "typestr": "<i2", "version": 3}
    return types.SimpleNamespace(__array_interface__=plain | fields)


def test_an_array_interface_whose_data_is_a_buffer(refused):
    data = bytearray(16)
    view = support.view(interface(data=data, offset=4))
    assert view[:4] == (memtype.extent(data)[0] + 4, 12, True, False)
    with pytest.raises(BufferError):
        data.clear()
    assert support.view(interface(data=bytes(12))).readonly
    refused(interface(data=data, offset=5), ValueError, "outside the 16 bytes")
    refused(interface(data=data, strides=(-6, 2)), ValueError, "outside the 16 bytes")
    refused(interface(data=None), ValueError, "malformed")


def test_a_pillow_image(reg):
    image = pytest.importorskip("PIL.Image").effect_noise((300, 200), 50).convert("RGB")
    assert memtype.detect(image).type is MemType.HOST
    with reg.acquire(image) as lease:
        assert ctypes.string_at(lease.address, lease.nbytes) == image.tobytes()


def lazy(make):
    return lambda: make(pytest.importorskip("torch").ones(4096).cfloat())


def quantized():
    torch = pytest.importorskip("torch")
    return torch.quantize_per_tensor(torch.ones(4096), 0.5, 0, torch.quint8)


class Packed(ctypes.Structure):
    _pack_, _layout_ = 1, "ms"
    _fields_ = [("tag", ctypes.c_char), ("value", ctypes.py_object)]


class Either(ctypes.Union):
    _fields_ = [("number", ctypes.c_long), ("values", ctypes.py_object * 2)]


class Derived(Packed):
    _fields_ = [("more", ctypes.c_int)]


NOT_VALUES = {
    "objects": (lambda: np.zeros(4096, object), "pointers to objects"),
    "strings": (lambda: np.zeros(4096, "T"), "pointers to objects"),
    "a field": (lambda: np.zeros(4096, "M8[s],O"), "pointers to objects"),
    "memoryview": (lambda: memoryview(np.zeros(4096, "i8,O")), "pointers to objects"),
    "ctypes": (lambda: (ctypes.py_object * 4096)(), "pointers to objects"),
    "packed ctypes": (lambda: (Packed * 4096)(), "pointers to objects"),
    "a ctypes union": (Either, "pointers to objects"),
    "an inherited field": (Derived, "pointers to objects"),
    "interface": (lambda: interface(data=bytearray(48), typestr="|O"), "pointers to objects"),
    "handles": (lambda: Producer(code=3, bits=64), "pointers to objects"),
    "masked": (lambda: np.ma.masked_equal(np.arange(4096), 7), "filled"),
    "conjugate": (lazy(lambda tensor: tensor.conj()), "resolve_conj"),
    "quantized": (quantized, "int_repr"),
    "negative": (lazy(lambda tensor: tensor[:1].conj().imag), "resolve_neg"),
}


def assert_refused(reg, buffer, words):
    """By each call that takes only values in C order, on a miss and on a hit."""
    path = choose_path(buffer, Link())
    assert path.kind == "pack" and words in path.reason
    for access in (None, None, Access.READ, Access.REMOTE_READ):
        for call in (reg.acquire, reg.try_acquire, lambda b, **how: reg.acquire_many([b], **how)):
            with pytest.raises(RegistrationError, match=f"{words}.*span=True"):
                call(buffer, access=access)
        with reg.acquire(buffer, access=access, span=True) as lease:
            assert (lease.address, lease.nbytes) == memtype.extent(buffer)
    ours, theirs = socket.socketpair()
    with ours, theirs, pytest.raises(ShareError, match=words):
        send(ours, buffer)


@pytest.mark.filterwarnings("ignore:.*quantize")
@pytest.mark.parametrize("name", NOT_VALUES)
def test_bytes_that_are_not_the_values(reg, name):
    make, way_out = NOT_VALUES[name]
    buffer = make()
    assert memtype.detect(buffer).type is MemType.HOST
    assert_refused(reg, buffer, way_out)
    with pytest.raises(RegistrationError, match=way_out):
        reg.publish(buffer, access=Access.REMOTE_READ)
    with pytest.raises(RegistrationError, match=way_out):
        reg.acquire_many({"name": buffer})
    with pytest.raises(ValueError, match=way_out):
        memtype.segments(buffer)


def channels_last():
    torch = pytest.importorskip("torch")
    return torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    "make", [lambda: np.ones((64, 32)).T, lambda: np.ones(64)[::-1], channels_last]
)
def test_only_pools_and_mappings_take_a_permuted_buffer(reg, make):
    buffer = make()
    assert_refused(reg, buffer, "not in C order")
    reg.publish(buffer, access=Access.REMOTE_READ).release()
    reg.keep(buffer).release()
    reg.acquire_many({"name": buffer}).release()


def test_a_lazy_bit_that_is_set_in_place_is_seen(torch, reg):
    tensor = torch.ones(4096).cfloat()
    for set_bit in (torch._C._set_conj, torch._C._set_neg):
        reg.acquire(tensor).release()
        set_bit(tensor, True)
        with pytest.raises(RegistrationError, match="bit is set"):
            reg.acquire(tensor)
        set_bit(tensor, False)


def test_what_only_looks_as_if_it_were_not_values():
    named_o = np.zeros(3, [("O", "i4")])
    for buffer in (named_o, memoryview(named_o), np.ma.array([1, 2], mask=[0, 0]), np.ma.ones(2)):
        assert support.caveat(buffer) is None
        assert len(memtype.segments(buffer)) == 1


def test_a_view_that_is_not_dense_is_refused_for_the_true_reason(reg):
    row = np.zeros(8)
    windows = np.lib.stride_tricks.sliding_window_view(row, 3)
    for view in (np.broadcast_to(row, (3, 8)), np.broadcast_to(row[::7], (2, 2)), windows):
        with pytest.raises(RegistrationError, match="elements overlap"):
            reg.acquire(view)
    with pytest.raises(RegistrationError, match="do not fill the 56 bytes"):
        reg.acquire(row[::2])
