"""A lease or a send waits for the work that is queued on its buffer."""

import contextlib
import ctypes
import importlib.util
import subprocess
import sys
import types

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from memtype import Cache, DriverError, MemInfo, MemType, extent
from memtype._vendors.cuda import api
from registry import Access, Registry
from tests.buffers import gpus
from tests.buffers.sending import Accepting
from tests.buffers.stream_scenarios import SCENARIOS, WAYS, play, settle, soon
from tests.buffers.test_refusals import Producer
from tests.helpers import FULL, ROOT, run_python
from tests.standins import cuda as standin
from tests.standins import hip as hip_standin

IMITATIONS = {"torch": gpus.ImitationTorch, "cupy": gpus.ImitationCupy}
# This runs at collection, because a default cache that is older than the stand-in lacks its driver.
ON_HIP_STANDIN = hip_standin.install()


@pytest.fixture(params=[pytest.param("cuda", marks=pytest.mark.standin), "hip"])
def gpu_type(request):
    pytest.importorskip("cuda.bindings" if request.param == "cuda" else "rocm.bindings.hip")
    if request.param == "hip" and not ON_HIP_STANDIN:
        pytest.skip("needs the stand-in, and this machine has an AMD GPU")
    return gpus.CudaStandin if request.param == "cuda" else gpus.HipStandin


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def reg(stack):
    with Registry(Accepting()) as reg:
        yield reg


@pytest.fixture
def on_cuda(stack):
    pytest.importorskip("cuda.bindings")
    return gpus.ImitationTorch(gpus.CudaStandin(stack))


@pytest.mark.parametrize("framework", IMITATIONS)
@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.__name__)
def test_over_a_stand_in(scenario, framework, gpu_type):
    if "peer" in scenario.__name__ and framework == "cupy" and not FULL:
        pytest.skip("starts a process, as the same test with torch does")
    play(scenario, IMITATIONS[framework], gpu_type, 50 if FULL else 2)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("framework", ["torch", "cupy"])
def test_on_a_gpu(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    command = [sys.executable, "-m", "tests.buffers.stream_scenarios", framework, "1000"]
    subprocess.run(command, cwd=ROOT, timeout=280, check=True)


@pytest.mark.gpu
@pytest.mark.slow
def test_the_benchmark_runs():
    if not importlib.util.find_spec("torch"):
        pytest.skip("needs torch")
    command = [sys.executable, "-m", "bench.waiting", "--quick"]
    assert "a table of" in subprocess.check_output(command, cwd=ROOT, text=True, timeout=200)


OTHERS_ON_A_GPU = {
    "jax": """
        import jax
        slow = jax.jit(lambda a, value: (a @ a @ a)[0] * 0 + value)
        ones, old, pending = jax.numpy.ones((4096, 4096)), 0, 0
        for value in range(1, 201):
            array = slow(ones, value).astype("uint8")
            pending += not array.is_ready()
            with reg.acquire(array) as lease:
                old += gpu.peek(lease.address) != value
        assert old == 0 and pending > 100, (old, pending)
    """,
    "numba": """
        from numba import cuda
        stream = gpu.new_stream()
        for make in (cuda.managed_array, cuda.mapped_array):
            array = make(4096, "u1", stream=cuda.external_stream(int(stream)))
            for value, part in enumerate((array, array[8:], memoryview(array)), 1):
                reg.acquire(part).release()
                go = gpu.hold(stream)
                gpus.cuda.call("cuMemsetD8Async", array.ctypes.data, value, 4096, stream)
                early = reg.try_acquire(part)
                with soon(go, 0.05), reg.acquire(part) as lease:
                    assert early is None and lease.valid and part[-1] == value

        import numpy
        from memtype import extent
        def fill(array, value, stream=0):
            gpus.cuda.call("cuMemsetD8Async", extent(array)[0], value, 4096, int(stream))
        makers = cuda.device_array, cuda.managed_array, cuda.mapped_array
        on_gpu, managed, mapped = arrays = [make(4096, "u1") for make in makers]
        cases = [(each, (each,)) for each in arrays] + [(on_gpu, (on_gpu[8:],))]
        cases += [(on_gpu, extent(on_gpu)), (managed, (numpy.asarray(managed),))]
        for stream, (array, target) in itertools.product((0, cuda.stream()), cases):
            fill(array, 0)
            reg.acquire(*target).release()
            for value in range(1, 101):
                go = gpu.hold(int(stream))
                fill(array, value, stream)
                early = reg.try_acquire(*target)
                with soon(go), reg.acquire(*target) as lease:
                    assert early is None and gpu.peek(lease.address) == value, (stream, target)
        bound = cuda.device_array(4096, "u1", stream=cuda.stream())
        with soon(gpu.hold(0), 0.05):
            fill(bound, 9)
            with reg.acquire(bound) as lease:
                assert gpu.peek(lease.address) == 9
        for stream in (gpu.new_stream(), gpu.new_stream(gpus.BLOCKING)):
            with soon(gpu.hold(0), 0.05), gpu.capturing(stream):
                for _, target in cases:
                    reg.acquire(*target).release()
    """,
    "cupy": """
        work = gpus.Cupy(gpu)
        array = work.empty()
        with work.side_stream(), soon(work.fill_later(array, 7), 0.05):
            producer, stream = OnlyDLPack(array), work.stream()
            with reg.acquire(producer) as lease:
                assert gpu.peek(lease.address) == 7
        blocking = work.cupy.cuda.Stream()
        with soon(work.fill_later(array, 8), 0.05), blocking, reg.acquire(array) as lease:
            assert gpu.peek(lease.address) == 8
    """,
    "torch": """
        work = gpus.Torch(gpu)
        torch, array = work.torch, work.empty()
        with work.side_stream(), soon(work.fill_later(array, 7), 0.05):
            with reg.acquire(OnlyDLPack(array)) as lease:
                assert gpu.peek(lease.address) == 7
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            array.fill_(8)
            for buffer in (array, OnlyDLPack(array), array.untyped_storage()):
                reg.acquire(buffer).release()
        pinned = torch.zeros(8, pin_memory=True)
        go = gpu.hold(work.handle())
        graph.replay()
        reg.acquire(pinned).release()
        with soon(go, 0.05), reg.acquire(array) as lease:
            assert gpu.peek(lease.address) == 8
        with pytest.raises(ValueError, match="not been recorded"):
            reg.acquire(array, wait=torch.cuda.Event())
    """,
}
PRELUDE = """
        import contextlib, itertools, pytest
        from tests.buffers import gpus
        from tests.buffers.random_arrays import OnlyDLPack
        from tests.buffers.stream_scenarios import Accepting, Registry, soon
        stack = contextlib.ExitStack()
        gpu, reg = gpus.Cuda(stack), Registry(Accepting())
"""


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("framework", OTHERS_ON_A_GPU)
def test_other_frameworks_dlpack_and_torchs_graphs_on_a_gpu(framework):
    if not importlib.util.find_spec(framework):
        pytest.skip(f"needs {framework}")
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "JAX_PLATFORMS": "cuda,cpu"}
    run_python(PRELUDE + OTHERS_ON_A_GPU[framework], settings)


@pytest.mark.parametrize("framework", IMITATIONS)
def test_an_array_on_another_device_waits_for_that_devices_stream(gpu_type, framework, stack, reg):
    work = IMITATIONS[framework](gpu_type(stack))
    stack.callback(unrelated := work.gpu.hold(0))
    with work.gpu.on_device(1):
        array, go = work.empty(device=1), work.gpu.hold(0)
    reg.acquire(array, wait=False).release()
    assert reg.try_acquire(array) is reg.try_acquire(*extent(array)) is None
    with soon(go):
        reg.acquire(array).release()
    assert reg.try_acquire(work.empty()) is None, "the thread is not back on device 0"
    unrelated()


def test_an_address_waits_for_both_frameworks_once_they_have_started(gpu_type, stack, reg):
    gpu = gpu_type(stack)
    torch, cupy = gpus.ImitationTorch(gpu), gpus.ImitationCupy(gpu)
    torch.started, address = False, gpu.allocate()
    for _ in range(2):
        reg.acquire(address, 8).release()
    torch.started = True
    with torch.side_stream(), cupy.side_stream():
        for work in (torch, cupy):
            go = gpu.hold(work.handle())
            assert reg.try_acquire(address, 8) is None
            go()
            reg.try_acquire(address, 8).release()


def naming_no_stream(address, **version):
    fields = {"data": (address, False), "shape": (8,), "typestr": "|u1", **version}
    return types.SimpleNamespace(__cuda_array_interface__=fields)


@pytest.mark.parametrize("queued_on", ["default", "blocking"])
def test_without_a_framework_the_default_stream_is_waited_for(gpu_type, stack, reg, queued_on):
    gpu = gpu_type(stack)
    gpus.ImitationTorch(gpu).started = False
    address, stream = gpu.allocate(), queued_on == "blocking" and gpu.new_stream(gpus.BLOCKING)
    stack.callback(gpu.hold(gpu.new_stream()))
    targets = [(address, 8), (naming_no_stream(address, version=3, stream=None),)]
    targets.append((naming_no_stream(address, version=2),))
    for target in targets:
        reg.acquire(*target).release()
        go = gpu.hold(stream or 0)
        early, rows = reg.try_acquire(*target), [target if len(target) > 1 else target[0]] * 2
        assert waits_for(go, reg.acquire_many, rows) and early is None


def test_an_address_keeps_to_the_current_stream_and_an_interface_does_not(gpu_type, stack, reg):
    work = gpus.ImitationTorch(gpu_type(stack))
    address = work.gpu.allocate()
    array = naming_no_stream(address, version=3, stream=None)
    reg.acquire(array).release()
    with work.side_stream():
        for stream, address_waits in ((0, False), (work.handle(), True)):
            go = work.gpu.hold(stream)
            by_array, by_address = reg.try_acquire(array), reg.try_acquire(address, 8)
            go()
            assert by_array is None and (by_address is None) == address_waits
            del by_address


def test_the_default_stream_is_left_alone_during_a_capture(gpu_type, stack, reg):
    gpu = gpu_type(stack)
    address = gpu.allocate()
    with gpu.capturing(gpu.new_stream(gpus.BLOCKING)):
        reg.acquire(address, 8).release()
        reg.acquire(naming_no_stream(address, version=3)).release()
    assert reg.stats().waits == 0


@pytest.mark.standin
def test_recorded_memory_waits_for_the_default_stream_if_it_can_be_that_devices(stack):
    pytest.importorskip("cuda.bindings")
    gpu = gpus.CudaStandin(stack)
    waits = {("cuda", 0): True, (None, 0): True, ("acme", 0): False, ("cuda", 99): False}
    with Cache() as cache, Registry(Accepting(), cache) as reg:
        for address, ((backend, device), expected) in enumerate(waits.items(), 1 << 40):
            address <<= 20
            cache.record(address, 4096, MemInfo(MemType.DEVICE, backend=backend, device=device))
            reg.acquire(address, 8).release()
            go = gpu.hold(0)
            waited = reg.try_acquire(address, 8) is None
            go()
            assert waited == expected, (backend, device)


@pytest.mark.standin
def test_a_hint_waits_once_cuda_has_started_and_a_forked_child_leaves_cuda_alone():
    pytest.importorskip("cuda.bindings")
    code = """
        import contextlib, os
        from memtype import MemType
        from registry import Registry
        from tests.buffers import gpus
        from tests.buffers.sending import Accepting
        far, hint, reg = (1 << 60, 8), {"hint": MemType.DEVICE}, Registry(Accepting())
        reg.acquire(*far, **hint).release()
        gpu = gpus.CudaStandin(stack := contextlib.ExitStack())
        go = gpu.hold(0)
        assert reg.try_acquire(*far, **hint) is None
        if not os.fork():
            Registry(Accepting()).acquire(*far, **hint).release()
            os._exit(0)
        assert os.wait()[1] == 0
        go()
    """
    run_python(code)


class Shared(np.ndarray):
    """As in Numba's managed arrays, slices and copies keep the class but not the stream."""

    @property
    def __cuda_array_interface__(self):
        return self.__array_interface__ | {"stream": self.stream}


def managed_array(stack):
    address = int(gpus.cuda.call("cuMemAllocManaged", 64, 1))
    stack.callback(gpus.cuda.call, "cuMemFree", address)
    return np.frombuffer((ctypes.c_char * 64).from_address(address), np.uint8).view(Shared)


@pytest.mark.standin
def test_a_numpy_array_that_names_a_stream_waits_for_it(on_cuda, stack, reg):
    gpu, array = on_cuda.gpu, managed_array(stack)
    stream = gpu.new_stream()
    array.stream = int(stream)
    views, copy = [array, array[8:], array[8:][8:], memoryview(array)[8:]], array.copy()
    views += as_strided(array[8:]), memoryview(as_strided(array[8:]))
    for each in (*views, copy):
        reg.acquire(each).release()
    go = gpu.hold(stream)
    assert [reg.try_acquire(each) for each in views] == [None] * len(views)
    reg.try_acquire(copy).release()
    go()
    for each in views:
        with reg.try_acquire(each) as lease:
            start = np.asarray(each).ctypes.data
            assert lease.valid and (lease.address, lease.nbytes) == (start, each.nbytes)


@pytest.mark.standin
def test_a_wrapper_that_hides_a_managed_arrays_stream_waits_for_the_default_one(stack, reg):
    pytest.importorskip("cuda.bindings")
    gpu, array = gpus.CudaStandin(stack), managed_array(stack)
    array.stream = int(gpu.new_stream(gpus.BLOCKING))
    wrappers = np.asarray(array), np.frombuffer(array), (ctypes.c_char * 64).from_buffer(array)
    reg.acquire(array).release()
    go = gpu.hold(array.stream)
    early = [reg.try_acquire(each) for each in wrappers]
    go()
    assert early == [None] * 3 and all(reg.try_acquire(each) for each in wrappers)


@pytest.mark.standin
def test_managed_memory_waits_on_its_own_device_and_on_the_current_one(stack, reg):
    pytest.importorskip("cuda.bindings")
    gpu, array = gpus.CudaStandin(stack), np.asarray(managed_array(stack))
    for busy in (0, 1):
        with gpu.on_device(busy):
            go = gpu.hold(0)
        with gpu.on_device(1):
            assert waits_for(go, reg.acquire, array)


@pytest.mark.standin
@pytest.mark.parametrize("cut", [lambda array: array[8:], memoryview], ids=["slice", "memoryview"])
def test_refreshing_a_view_waits_for_a_stream_that_its_base_has_gained(on_cuda, stack, reg, cut):
    gpu, array = on_cuda.gpu, managed_array(stack)
    array.stream = None
    with reg.publish_many([cut(array)], access=Access.REMOTE_READ) as pool:
        array.stream = int(gpu.new_stream())
        go, finished = gpu.hold(array.stream), []
        with soon(lambda: (finished.append(True), go()), 0.03):
            assert not pool.refresh() and finished


def test_a_numpy_subclass_may_switch_its_cuda_interface_off(reg):
    array = np.zeros(8).view(type("OnHost", (np.ndarray,), {"__cuda_array_interface__": None}))
    with reg.acquire(array) as lease:
        assert (lease.address, lease.nbytes) == (array.ctypes.data, 64)


def dlpack_producer(gpu, own):
    producer = Producer(data=gpu.allocate(), device_type=2)

    def export(stream, **_):
        if stream != -1:
            gpu.order(stream, gpu.record(own))
        return Producer.__dlpack__(producer)

    producer.__dlpack__, producer.__dlpack_device__ = export, lambda: (2, 0)
    return producer


def waits_for(go, call, *args, **options):
    """Whether the call lasts until another thread has let a held stream go on."""
    finished = []
    with soon(lambda: (finished.append(True), go()), 0.05), call(*args, **options):
        return bool(finished)


def test_a_dlpack_producer_is_given_a_stream_to_order(gpu_type, stack, reg):
    gpu = gpu_type(stack)
    producer = dlpack_producer(gpu, own := gpu.new_stream())
    reg.acquire(producer).release()
    go = gpu.hold(own)
    assert reg.try_acquire(producer) is None
    go()
    reg.try_acquire(producer).release()


def test_a_batch_waits_for_each_dlpack_producer(gpu_type, stack, reg):
    gpu = gpu_type(stack)
    busy = dlpack_producer(gpu, own := gpu.new_stream())
    for idle in (dlpack_producer(gpu, gpu.new_stream()), (gpu.allocate(), 8)):
        assert waits_for(gpu.hold(own), reg.acquire_many, [idle, busy])


@pytest.mark.standin
@pytest.mark.parametrize("max_size", [None, 1 << 20])
@pytest.mark.parametrize("change", ["a row is taken", "another stream", "a first stream"])
def test_a_refresh_waits_for_the_stream_that_a_buffer_names_now(on_cuda, change, max_size):
    gpu, registrar = on_cuda.gpu, Accepting()
    registrar.max_size = max_size
    busy, idle = int(gpu.new_stream()), int(gpu.new_stream())
    fields = {"data": (gpu.allocate(), False), "shape": (gpus.NBYTES,), "typestr": "|u1"}
    first = {"a row is taken": busy, "another stream": idle}.get(change)
    fields |= {"version": 3, "stream": first}
    array = types.SimpleNamespace(__cuda_array_interface__=fields)
    with Registry(registrar) as reg, reg.publish_many([array], access=Access.REMOTE_READ) as pool:
        rows = list(pool) if change == "a row is taken" else []
        array.__cuda_array_interface__ = fields | {"stream": busy}
        go, finished = gpu.hold(busy), []
        with soon(lambda: (finished.append(True), go()), 0.03):
            assert not pool.refresh() and finished
        assert all(row.valid for row in rows)


@pytest.mark.standin
def test_a_batch_asks_each_stream_once_and_an_idle_one_needs_no_event(on_cuda, reg):
    cupy = gpus.ImitationCupy(on_cuda.gpu)
    arrays = [work.empty() for work in (on_cuda, cupy) for _ in range(3)]
    rows = [*arrays, *map(extent, arrays)]

    def calls():
        before = [standin.calls(name) for name in ("cuStreamQuery", "cuEventCreate")]
        reg.acquire_many(rows).release()
        return standin.calls("cuStreamQuery") - before[0], standin.calls("cuEventCreate") - before[
            1
        ]

    assert calls() == (1, 0)
    with cupy.side_stream():
        assert calls() == (2, 0)
        events = standin.live()["events"]
        with soon(cupy.fill_later(arrays[0], 1), 0.1):
            assert calls()[1] == 1
    assert (reg.stats().waits, standin.live()["events"]) == (1, events)


@pytest.mark.standin
def test_host_and_pinned_memory_wait_only_when_told_to(on_cuda, stack, reg):
    pinned = int(api.call("cuMemHostAlloc", 4096, 0))
    stack.callback(api.call, "cuMemFreeHost", pinned)
    stack.callback(go := on_cuda.gpu.hold(0))
    for buffer in (np.zeros(8), (ctypes.c_char * 8).from_address(pinned)):
        for lease in WAYS.values():
            lease(reg, buffer).release()
        reg.acquire(buffer).release()
        for how in (on_cuda.stream(), *on_cuda.events()):
            assert reg.try_acquire(buffer, wait=how) is None
    go()
    assert reg.stats().waits == 0


@pytest.mark.standin
@pytest.mark.parametrize("call", ["cuStreamQuery", "cuEventRecord", "cuEventQuery"])
def test_a_failed_kernel_is_an_error_and_gives_no_lease(on_cuda, reg, call):
    array = on_cuda.empty()
    settle(on_cuda, reg, array)
    on_cuda.fill_later(array, 1)
    events = standin.live()["events"]
    with standin.failing(call, 700), pytest.raises(DriverError, match="CUDA error 700"):
        reg.acquire(array)
    reg.flush()
    assert (reg.stats().regions, standin.live()["events"]) == (0, events)


@pytest.mark.parametrize("release", hip_standin.RELEASES, ids=str)
def test_each_release_of_rocm_is_left_with_no_error(release):
    pytest.importorskip("rocm.bindings.hip")
    if not ON_HIP_STANDIN:
        pytest.skip("needs the stand-in, and this machine has an AMD GPU")
    with hip_standin.release(*release):
        for scenario in SCENARIOS:
            if scenario.__name__.startswith(("wait_false", "an_interface")):
                play(scenario, gpus.ImitationTorch, gpus.HipStandin, 1)


@pytest.mark.parametrize("how", [None, 0, 1, 1.5, "stream", [True], np.zeros(2), object])
def test_a_bad_value_is_refused_even_where_nothing_would_wait(reg, how):
    array = np.zeros(8)
    for lease in WAYS.values():
        with pytest.raises(TypeError, match="wait must be True, False, or a GPU's event or stream"):
            lease(reg, array, wait=how)
    with pytest.raises(TypeError, match="wait must be"):
        reg.acquire_many([], wait=how)
    reg.flush()
    assert reg.stats().regions == 0


@pytest.mark.standin
def test_an_event_that_was_never_recorded_is_refused(on_cuda, reg):
    with pytest.raises(ValueError, match="not been recorded"):
        reg.acquire(np.zeros(8), wait=on_cuda.Event(cuda_event=0))


def test_what_only_looks_like_torchs_stream_or_event_is_refused(reg):
    torch = pytest.importorskip("torch")
    for how in (torch.cuda.stream(None), torch.cuda.Stream, torch.cuda.Event, torch.cpu.Event()):
        with pytest.raises(TypeError, match="wait must be"):
            reg.acquire(np.zeros(8), wait=how)
