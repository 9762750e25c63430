"""A lease holds its owner's memory, or stops being valid when the owner gives it up."""

import ctypes
import gc
import importlib.util
import io
import mmap
import sys
import textwrap
import types
import weakref

import numpy as np
import pytest

import memtype
from memtype import support
from memtype._vendors.cuda import api
from memtype.heap import Heap
from registry import Registry, _owners
from registry.registrars import GpuHost
from tests.buffers.random_arrays import OnlyDLPack
from tests.helpers import run_python
from tests.registrars.gpu import is_pinned, through_the_gpu

MiB = 1 << 20


@pytest.fixture
def gpu_host():
    pytest.importorskip("cuda.bindings")
    with api.primary_context(0), Registry(GpuHost()) as reg:
        yield reg


def jax_array(count, value=1, dtype="float32"):
    """An array in memory that JAX owns. It is committed to the CPU, so jit leaves it there."""
    jax = pytest.importorskip("jax")
    cpu = jax.devices("cpu")[0]
    with jax.default_device(cpu):
        array = jax.numpy.full(count, value, dtype)
    return jax.device_put(array, cpu).block_until_ready()


def being_computed(dtype="float32"):
    """An array of 256 x 256 ones. Work is added until JAX is still busy when we look."""
    jax = pytest.importorskip("jax")
    loop = jax.jit(lambda a, n: jax.lax.fori_loop(0, n, lambda _, each: each @ each / 256, a))
    for steps in (100, 1000, 10_000):
        if not (array := loop(jax_array((256, 256)), steps).astype(dtype)).is_ready():
            break
    return array


def donate(array):
    return sys.modules["jax"].jit(lambda each: each + 1, donate_argnums=0)(array)


def tensor():
    return pytest.importorskip("torch").ones(1024)


def arrow_buffer(nbytes=4096):
    return pytest.importorskip("pyarrow").allocate_buffer(nbytes, resizable=True)


def arrow_array(buffer):
    pa = sys.modules["pyarrow"]
    return pa.Array.from_buffers(pa.uint8(), 64, [None, buffer])


def shrink(array):
    array.resize(4, refcheck=False)


def unpickle_into(array):
    array.__setstate__(array.__reduce__()[2])


def itself(owner):
    return owner


# How to make an owner, a view of it, and how it gives its memory up.
WAYS = {
    "torch, freed": (tensor, lambda t: t[8:], lambda t: t.untyped_storage().resize_(0)),
    "torch, shared": (tensor, itself, lambda t: t.share_memory_()),
    "torch, grown": (tensor, lambda t: t[8:], lambda t: t.resize_(MiB)),
    "torch, storage": (tensor, lambda t: t.untyped_storage(), lambda t: t.share_memory_()),
    "torch, under numpy": (tensor, lambda t: t.numpy()[8:], lambda t: t.share_memory_()),
    "torch, under DLPack": (tensor, OnlyDLPack, lambda t: t.share_memory_()),
    "torch, under numpy by DLPack": (
        tensor,
        lambda t: np.from_dlpack(t[4:])[4:],
        lambda t: t.share_memory_(),
    ),
    "numpy": (lambda: np.ones(512), itself, shrink),
    "numpy, unpickled into": (lambda: np.ones(512), itself, unpickle_into),
    "numpy, base unpickled into": (lambda: np.ones(512), lambda a: a[8:], unpickle_into),
    "numpy, emptied": (
        lambda: np.ones(512),
        lambda a: a[8:],
        lambda a: a.resize(0, refcheck=False),
    ),
    "numpy, under a memoryview": (lambda: np.ones(512), memoryview, shrink),
    "mmap": (lambda: mmap.mmap(-1, 4096), lambda m: np.ndarray(9, "u1", m), mmap.mmap.close),
    "bytearray": (lambda: bytearray(99), lambda b: np.ndarray(9, "u1", b), bytearray.clear),
    "bytearray, subclass": (
        lambda: type("Subclass", (bytearray,), {})(99),
        lambda b: np.ndarray(9, "u1", b),
        bytearray.clear,
    ),
    "BytesIO": (
        lambda: io.BytesIO(bytes(99)),
        lambda file: np.ndarray(9, "u1", file.getbuffer()),
        io.BytesIO.close,
    ),
    "ctypes": (lambda: (ctypes.c_char * 2 * 4)(), lambda c: c[1], lambda c: ctypes.resize(c, MiB)),
    "jax, deleted": (lambda: jax_array(1024), itself, lambda array: array.delete()),
    "arrow, whole": (arrow_buffer, itself, lambda b: b.resize(16, shrink_to_fit=True)),
    "arrow": (arrow_buffer, lambda b: b[64:], lambda b: b.resize(16, shrink_to_fit=True)),
    "arrow, array": (arrow_buffer, arrow_array, lambda b: b.resize(16, shrink_to_fit=True)),
    "arrow, under numpy": (arrow_buffer, np.frombuffer, lambda b: b.resize(16, shrink_to_fit=True)),
}


class Interface:
    """It gives an address, or with `by_buffer` the array itself."""

    def __init__(self, by_buffer=False):
        self.array, self.by_buffer = np.ones(512), by_buffer

    @property
    def __array_interface__(self):
        return self.array.__array_interface__ | ({"data": self.array} if self.by_buffer else {})


class Exporter:
    def __init__(self):
        self.array = np.ones(512)

    def __buffer__(self, flags):
        return memoryview(self.array)


def parameter():
    return pytest.importorskip("torch").nn.Parameter(tensor())


def half():
    return tensor()[:512]


def new_array(holder):
    holder.array = holder.array.copy()


# The object lives on, but is pointed at other memory.
POINTED_ELSEWHERE = {
    "data =": (parameter, itself, lambda p: setattr(p, "data", tensor())),
    "set_": (tensor, itself, lambda t: t.set_(tensor())),
    "set_, in the same storage": (half, itself, lambda t: t.set_(t.untyped_storage(), 512, (512,))),
    "swap_tensors": (
        tensor,
        itself,
        lambda t: sys.modules["torch"].utils.swap_tensors(t, tensor()),
    ),
    "set_, under DLPack": (tensor, OnlyDLPack, lambda t: t.set_(tensor())),
    "an interface with an address": (Interface, itself, new_array),
    "an interface with a buffer": (lambda: Interface(by_buffer=True), itself, new_array),
}
if sys.version_info >= (3, 12):
    POINTED_ELSEWHERE["__buffer__"] = Exporter, itself, new_array


@pytest.mark.parametrize("way", WAYS | POINTED_ELSEWHERE)
def test_an_owner_that_gives_its_memory_up(reg, way):
    make, cut, give_up = (WAYS | POINTED_ELSEWHERE)[way]
    owner = make()
    view = cut(owner)
    leases = [reg.acquire(view), reg.acquire(view), reg.acquire_many([view])[0]]
    leases.append(reg.acquire_many(pieces := memtype.segments(view))[0])
    assert [lease.valid for lease in leases] == [True] * 4
    give_up(owner)
    assert [lease.valid for lease in leases] == [False] * 4
    with pytest.raises(ValueError, match="segments again"):
        reg.acquire_many(pieces)


ON_A_GPU = {
    "torch": """
        import torch
        for give_up in (lambda t: t.untyped_storage().resize_(0), lambda t: t.resize_(1 << 24)):
            check(torch.ones(1024, device="cuda"), give_up)
    """,
    "cupy": """
        import cupy
        check(cupy.empty(1024)[8:], lambda array: array.data.mem.free())
    """,
    "jax": """
        import jax, numpy
        for give_up in (jax.jit(lambda a: a + 1, donate_argnums=0), lambda a: a.delete()):
            check(jax.device_put(numpy.ones(1024, "f4")).block_until_ready(), give_up)
    """,
}
CHECK = """
from registry import Access, Registry
from tests.buffers.sending import Accepting

def check(array, give_up):
    with Registry(Accepting()) as reg, reg.acquire(array) as lease:
        assert lease.valid and lease.info.type.name == "DEVICE", lease.info
        give_up(array)
        assert not lease.valid
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("framework", ON_A_GPU)
def test_an_owner_on_a_gpu_that_gives_its_memory_up(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": "cuda,cpu"}
    run_python(CHECK + textwrap.dedent(ON_A_GPU[framework]), settings)


@pytest.mark.slow
def test_a_cupy_array_over_a_tensor_follows_it():
    """As cupy.asarray(tensor) makes one, but over host memory, so that no GPU is needed."""
    if not all(map(importlib.util.find_spec, ("cupy", "torch"))):
        pytest.skip("needs CuPy and torch")
    run_python("""
        import cupy, torch
        from registry import Access, Registry
        from tests.buffers.sending import Accepting

        tensor = torch.ones(1024)
        memory = cupy.cuda.UnownedMemory(tensor.data_ptr(), 4096, tensor, 0)
        array = cupy.ndarray(1024, "f4", cupy.cuda.MemoryPointer(memory, 0))
        with Registry(Accepting()) as reg, reg.acquire(array, wait=False) as lease:
            assert lease.valid
            tensor.share_memory_()
            assert not lease.valid
    """)


def test_a_lease_holds_memory_that_its_array_lets_go(reg):
    ones, exported = tensor(), jax_array(1024)
    leases = reg.acquire(ones), reg.acquire(np.asarray(exported))
    ones.data = ones * 2
    exported.delete()
    litter = [(tensor() * 3, jax_array(1024, 3)) for _ in range(9)]
    assert [lease.valid for lease in leases] == [False, True] and litter
    for lease in leases:
        assert ctypes.string_at(lease.address, 4096) == np.ones(1024, "f4").tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("finished", [True, False])
def test_jax_copies_a_donated_array_that_a_lease_holds(reg, dtype, finished):
    array = jax_array((256, 256), 1, dtype) if finished else being_computed(dtype)
    with reg.acquire(array) as lease:
        donate(array).block_until_ready()
        assert lease.valid
        assert ctypes.string_at(lease.address, 64) == np.ones(64, array.dtype).tobytes()[:64]
    donate(array)
    assert array.is_deleted()


def test_changes_that_leave_the_memory_in_place_leave_the_lease_valid(reg):
    weights = parameter()
    views = weights, weights.detach()[8:], OnlyDLPack(weights.detach())
    views += np.from_dlpack(weights.detach()[8:]), np.from_dlpack(np.ones(9)), Interface()
    leases = [reg.acquire(view) for view in views]
    weights.data.mul_(2)
    weights.data = weights.data.view(32, 32)
    assert [lease.valid for lease in leases] == [True] * len(views)


@pytest.mark.parametrize(
    "way", ["torch, under numpy by DLPack", "arrow, under numpy", "BytesIO", "bytearray, subclass"]
)
def test_a_view_whose_owner_has_given_its_memory_up_is_refused(reg, way):
    make, cut, give_up = WAYS[way]
    view = cut(owner := make())
    give_up(owner)
    with pytest.raises(ValueError, match="resized, moved or closed"):
        reg.acquire(view)


def test_torchs_exports_are_not_followed_if_a_sample_has_another_layout():
    pytest.importorskip("torch")
    run_python(
        textwrap.dedent("""
        import numpy as np, torch, memtype
        from memtype._buffers import protocols

        @memtype._core.provide
        def sample_torch_export(versioned):
            capsule, handle = protocols.sample_torch_export(versioned)
            return capsule, handle + 8

        view = np.from_dlpack(ones := torch.ones(9))
        ones.share_memory_()
        assert not memtype._core.exported_tensor_has_moved(view.base)
        """)
    )


def test_detect_leaves_a_copy_on_write_tensor_shared_and_a_lease_does_not(reg):
    torch, ones = pytest.importorskip("torch"), tensor()
    for view in (lambda t: t, lambda t: t[8:], torch.nn.Parameter):
        clone = view(ones._lazy_clone())
        assert memtype.detect(clone).type is memtype.MemType.HOST
        assert torch._C._data_address(clone) == torch._C._data_address(ones)
        with reg.acquire(clone) as lease:
            ctypes.memset(lease.address, 0, lease.nbytes)
            assert lease.valid and not clone.any() and ones.all()
    ctypes.memset(memtype.extent(clone := ones._lazy_clone())[0], 0, 4096)
    assert not clone.any() and ones.all()


@pytest.mark.parametrize("view", [itself, memoryview])
def test_a_cycle_through_an_export_is_collected(view):
    data = type("Subclass", (bytearray,), {})(99)
    data.held, data.view, alive = support.view(view(data)), view(data), weakref.ref(data)
    gc.collect()
    with pytest.raises(BufferError):
        data.clear()
    del data
    gc.collect()
    assert alive() is None


def test_a_lease_holds_the_memory_of_a_memoryview_that_is_released(reg):
    data = bytearray(99)
    with memoryview(data) as view:
        lease = reg.acquire(view)
    with lease, pytest.raises(BufferError):
        assert lease.valid
        data.clear()
    data.clear()


def test_a_view_outlives_the_heap_buffer_that_it_is_of(reg):
    with Heap("host") as heap:
        buffer = heap.alloc(4096)
        with reg.acquire(np.asarray(buffer)) as lease:
            buffer.free()
            assert lease.valid


@pytest.mark.parametrize("call", ["acquire", "segments"])
def test_what_jax_is_still_computing_is_waited_for_but_not_by_detect(reg, call):
    jax = pytest.importorskip("jax")
    square = jax.jit(lambda a, n: jax.lax.fori_loop(0, n, lambda _, each: each @ each / 256, a))
    for steps in (100, 1000, 10_000):  # add work until JAX is still busy when we look
        pending = square(jax_array((256, 256)), steps)
        memtype.detect(pending)
        if reg.try_acquire(pending) is None and not pending.is_ready():
            break
    else:
        pytest.fail("detect or try_acquire waited")
    held = reg.acquire(pending) if call == "acquire" else memtype.segments(pending)
    assert pending.is_ready() and held
    assert ctypes.string_at(*memtype.extent(pending)) == np.ones(256 * 256, "f4").tobytes()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("give_up", [donate, lambda array: array.delete()])
def test_a_pin_on_a_jax_array_never_outlives_its_pages(gpu_host, dtype, give_up):
    count = 20 * MiB  # so large that malloc unmaps it, and maps the next one in its place
    old = jax_array(count, 1, dtype)
    address = old.unsafe_buffer_pointer()
    with gpu_host.acquire(old):
        assert is_pinned(address)
        give_up(old)
        new = jax_array(count, 2, dtype)
        sent = through_the_gpu(new.unsafe_buffer_pointer(), 64)
        assert sent == np.asarray(new)[:32].tobytes()[:64]
        assert new.unsafe_buffer_pointer() != address
    assert not is_pinned(address)


def test_an_idle_pin_on_a_copy_holds_that_copy(gpu_host):
    image = pytest.importorskip("PIL.Image").new("L", (6000, 6000), 7)
    with gpu_host.acquire(image) as lease:
        address = lease.address
    assert not is_pinned(address) or ctypes.string_at(address + 30 * MiB, 2) == b"\7\7"
    gpu_host.stats()
    assert not is_pinned(address)


def arrow_numbers():
    return pytest.importorskip("pyarrow").array(range(99))


def test_bounds_are_those_of_the_object_that_a_view_is_cut_from():
    array, data, ones, arrow = np.ones((8, 8)), bytearray(99), tensor(), arrow_buffer()
    windows = np.lib.stride_tricks.sliding_window_view(array[1], 2)
    for view, whole in (
        (array[2].view("u1")[3:], array),
        (windows, array),
        (np.frombuffer(memoryview(data)[9:], "u1"), data),
        (ones[8:16], ones),
        (ones.numpy()[8:16], ones),
        (arrow[8:][8:], arrow),
    ):
        start, nbytes = memtype.extent(whole)
        assert _owners.bounds(view) == (start, start + nbytes)
    for unknown in (OnlyDLPack(array), ones.to_sparse(), types.SimpleNamespace(), 5):
        assert _owners.bounds(unknown) is None


@pytest.mark.parametrize(
    "make", [lambda: np.ones(9)[1:], tensor, lambda: jax_array(9), bytearray, arrow_buffer]
)
def test_reading_leaves_no_reference_behind(make):
    buffer = make()
    root = support.allocation(buffer)[0]
    before = sys.getrefcount(buffer), sys.getrefcount(root)
    for call in (memtype.detect, memtype.extent, memtype.segments, support.view, _owners.bounds):
        call(buffer)
    assert (sys.getrefcount(buffer), sys.getrefcount(root)) == before
