"""With real kernels and real frameworks. Tests of free memory need the GPU to themselves."""

import gc
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import MemType
from memtype.heap import Heap, alloc, send
from memtype.heap._lifetime import holds
from tests.heap.peer import Peer
from tests.heap.rigs import MiB
from tests.heap.test_pools import within_a_second
from tests.helpers import FULL, python_process, run_python

pytestmark = pytest.mark.gpu

SLOW = 300_000_000  # clock cycles
ROUNDS = 1000 if FULL else 100


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def heap(cuda):
    with Heap("cuda") as heap:
        yield heap


def free_memory(cuda):
    return cuda.call("cuMemGetInfo")[0]


def slow_reader_sees_its_own_bytes(torch, heap):
    side, writer = torch.cuda.Stream(), torch.cuda.Stream()
    seen = torch.zeros(MiB, dtype=torch.uint8, device="cuda")
    torch.cuda._sleep(1)  # loading a kernel waits for the device, so load each one first
    with torch.cuda.stream(side):
        tensor = torch.from_dlpack(heap.alloc(MiB)).fill_(1)
        seen.copy_(tensor)
        torch.cuda.synchronize()
        torch.cuda._sleep(SLOW)
        seen.copy_(tensor)
    del tensor
    with torch.cuda.stream(writer):
        torch.from_dlpack(heap.alloc(MiB)).fill_(2)
    assert not side.query(), "the free must not wait"
    torch.cuda.synchronize()
    return bool((seen == 1).all())


def test_a_slow_kernel_never_sees_its_block_reused(torch, heap):
    assert slow_reader_sees_its_own_bytes(torch, heap)


def test_it_does_with_the_wait_taken_out(torch, heap, monkeypatch):
    monkeypatch.setattr(holds._Wait, "done", lambda self: True)
    assert not slow_reader_sees_its_own_bytes(torch, heap)


def test_another_threads_per_thread_stream_is_waited_for(torch, heap):
    buffer = heap.alloc(MiB)

    def work():
        stream = torch.cuda.ExternalStream(2)
        buffer.bind(stream)
        with torch.cuda.stream(stream):
            torch.cuda._sleep(SLOW)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()
        buffer.free()
        assert heap.stats().pending_bytes == MiB
        torch.cuda.synchronize()
        assert heap.stats().pending_bytes == 0


def test_a_model_trains_out_of_the_heap(torch, heap):
    torch.manual_seed(0)
    pool = heap.torch_pool()
    # A pool serves one thread, so backward must not run on another.
    with torch.cuda.use_mem_pool(pool), torch.autograd.set_multithreading_enabled(False):
        layers = torch.nn.Linear(32, 256), torch.nn.ReLU(), torch.nn.Linear(256, 1)
        model = torch.nn.Sequential(*layers).cuda()
        optimizer = torch.optim.Adam(model.parameters(), 1e-2)
        inputs = torch.randn(512, 32, device="cuda")
        losses = []
        for _ in range(100):
            optimizer.zero_grad()
            loss = (model(inputs)[:, 0] - inputs[:, :4].sum(1)).square().mean()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 20
    start, end = heap._arena.span
    tensors = [inputs, *model.parameters(), *(weight.grad for weight in model.parameters())]
    assert all(start <= tensor.data_ptr() < end for tensor in tensors)


def test_a_torch_pool_gives_its_segments_back_and_reports_a_full_heap(torch, cuda):
    with Heap("cuda", reserve=64 * MiB) as heap:
        pool = heap.torch_pool()
        with torch.cuda.use_mem_pool(pool):
            tensor = torch.ones(MiB, device="cuda")
            with pytest.raises(torch.OutOfMemoryError):
                torch.empty(100 * MiB, device="cuda")
        assert heap.stats().used_bytes >= tensor.nbytes
        del tensor, pool
        gc.collect()
        torch.cuda.empty_cache()
        assert heap.stats().used_bytes == 0


GROWING_UNDER_A_POLLER = """
import faulthandler, gc, sys, threading, torch
from memtype.heap import Heap

heap, done, polls = Heap("cuda", chunk_size=32 << 20), threading.Event(), 0
torch.zeros(1, device="cuda")

def poll():
    global polls
    while not done.is_set():
        torch.cuda.memory_stats()
        polls += 1

sys.setswitchinterval(1e-4)
faulthandler.dump_traceback_later(WATCHDOG, exit=True)  # it needs no GIL
poller = threading.Thread(target=poll)
poller.start()
for _ in range(3):
    pool = heap.torch_pool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [torch.full((12 << 20,), n, dtype=torch.uint8, device="cuda") for n in range(30)]
    assert heap.stats().used_bytes == 30 * (12 << 20)
    assert [int(tensor[-1]) for tensor in tensors] == list(range(30))
    del tensors, pool
    gc.collect()
    torch.cuda.empty_cache()
    assert heap.stats().used_bytes == 0
    assert heap.trim()
done.set()
poller.join()
settings = torch.cuda.memory._snapshot()["allocator_settings"]
print(polls > 90, settings["max_split_size"] >> 20)
"""


def test_a_torch_pool_grows_and_shrinks_under_a_thread_that_polls_torch(torch):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}
    output = run_python(f"WATCHDOG = 20{GROWING_UNDER_A_POLLER}", environment)
    assert output.split() == ["True", "512"]


def test_it_deadlocks_if_torch_keeps_its_lock(torch):
    sabotage = "import memtype.heap._frameworks as f; f._unlock_around_allocations = id"
    done = python_process(f"{sabotage}; WATCHDOG = 5{GROWING_UNDER_A_POLLER}")
    assert "Timeout" in done.stderr and "in memory_stats" in done.stderr, done.stderr


def test_cupy_allocates_from_the_heap_and_its_stream_is_bound(cupy, torch, heap):
    with cupy.cuda.using_allocator(heap.cupy_allocator):
        assert int(cupy.arange(1000).sum()) == 499_500
        cupy.cuda.Device().synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            array = cupy.empty(MiB, "u1")
            with torch.cuda.stream(torch.cuda.ExternalStream(stream.ptr)):
                torch.cuda._sleep(SLOW)
    del array, stream
    assert heap.stats().pending_bytes >= MiB
    cupy.cuda.Device().synchronize()
    assert heap.stats().pending_bytes == 0


@pytest.mark.parametrize("managed", [False, True])
def test_torch_and_cupy_take_a_buffer_without_a_copy(torch, cupy, heap, managed):
    buffer = alloc(1000, MemType.MANAGED) if managed else heap.alloc(1000)
    tensors = torch.from_dlpack(buffer), torch.as_tensor(buffer, device="cuda")
    with cupy.cuda.Stream():  # not kept here: the buffer must keep the stream alive
        arrays = cupy.from_dlpack(buffer), cupy.asarray(buffer)
    pointers = {tensor.data_ptr() for tensor in tensors} | {array.data.ptr for array in arrays}
    assert pointers == {buffer.address}
    buffer.free()
    tensors[0].fill_(3)
    assert int(arrays[1].sum()) == 3000


def test_jax_takes_a_buffer_and_exit_is_quiet_with_pools_open():
    pytest.importorskip("jax")
    code = """
import os, cupy, jax, torch
from memtype.heap import Heap
heap = Heap("cuda")
buffer = heap.alloc(1000)
torch.from_dlpack(buffer).fill_(3)
torch.cuda.synchronize()
array = jax.dlpack.from_dlpack(buffer)
print(array.unsafe_buffer_pointer() == buffer.address, array.sum(dtype="int32"), flush=True)
os.dup2(1, 2)
cupy.cuda.set_allocator(heap.cupy_allocator)
other, pool = cupy.empty(8), heap.torch_pool()
with torch.cuda.use_mem_pool(pool):
    tensor = torch.ones(8, device="cuda")
"""
    environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    assert run_python(code, env=environment).split() == ["True", "3000"]


def test_many_heaps_closed_with_kernels_in_flight(torch, cuda):
    stream = torch.cuda.Stream()

    def cycle():
        with Heap("cuda") as heap:
            buffer = heap.alloc(64 * MiB)  # not bound to the stream, but close() must still wait
            with torch.cuda.stream(stream):
                torch.cuda._sleep(SLOW // 20)
            cuda.call("cuMemsetD8Async", buffer.address, 1, buffer.nbytes, stream.cuda_stream)
            assert not stream.query()
        torch.cuda.synchronize()  # raises after a fault

    cycle()
    before = free_memory(cuda)
    for _ in range(ROUNDS // 10):
        cycle()
    assert free_memory(cuda) == before


def test_tensors_are_changed_on_the_other_side(torch, cupy, heap):
    from_heap = torch.from_dlpack(heap.alloc(4000)).view(torch.float32)
    arrays = [from_heap, torch.empty(2000, device="cuda")[1000:], cupy.empty(1000, "f4")]
    with Peer("cuda") as peer:
        peer("import torch")
        for array in arrays:
            array[:] = 21
            torch.cuda.synchronize()
            send(peer.sock, array)
            peer("torch.from_dlpack(receive(sock)).view(torch.float32).mul_(2); None")
            peer("torch.cuda.synchronize()")
            assert array.tolist() == [42] * 1000


@pytest.mark.parametrize("source", ["heap", "plain"])
def test_many_rounds_return_gpu_memory_while_the_importer_lives(cuda, heap, source):
    def rounds(count):
        peer.start(f"for _ in range({count}): receive(sock).free(); sock.send(b'.')")
        for _ in range(count):
            with heap.alloc(8 * MiB) if source == "heap" else alloc(8 * MiB, cuda.type) as buffer:
                send(peer.sock, buffer)
            assert peer.sock.recv(1) == b"."
            heap.trim()
        peer.result()
        peer("Heap().close()")  # frees the addresses that it has kept for the next receive
        return free_memory(cuda), cuda.resources(), peer("rig.resources()")

    with Peer("cuda") as peer:
        assert rounds(2) == rounds(ROUNDS)


@pytest.mark.parametrize("stream", ["default", "side"])
def test_a_receiver_never_reads_bytes_from_before_the_send(torch, cuda, stream):
    tensor = torch.zeros(MiB, dtype=torch.int32, device="cuda")
    torch.cuda._sleep(1)
    stream = torch.cuda.Stream() if stream == "side" else torch.cuda.default_stream()
    with Peer("cuda") as peer, torch.cuda.stream(stream):
        send(peer.sock, tensor)
        peer("first = receive(sock)")  # keeps the allocation open

        def old_bytes(values, cycles, **options):
            count = 0
            for value in values:
                torch.cuda._sleep(cycles)
                tensor.fill_(value)
                send(peer.sock, tensor, **options)
                seen = peer("theirs = receive(sock); rig.read(theirs.address, 4)")
                count += int.from_bytes(seen, "little") != value
            return count

        assert old_bytes(range(1, ROUNDS + 1), SLOW // 100) == 0
        assert old_bytes(range(3), SLOW, wait=False) > 0
    torch.cuda.synchronize()


def test_a_sent_tensor_comes_back_with_no_further_call(torch, cuda):
    with Peer("cuda") as peer:
        before = torch.cuda.memory_allocated()
        send(peer.sock, torch.ones(64 * MiB, dtype=torch.uint8, device="cuda"))
        peer("theirs = receive(sock)")
        assert torch.cuda.memory_allocated() >= before + 64 * MiB
        peer("del theirs")
        assert within_a_second(lambda: torch.cuda.memory_allocated() <= before)


@pytest.mark.parametrize("type", [MemType.PINNED, MemType.DEVICE])
def test_a_pool_that_is_freed_in_the_background_breaks_no_capture(torch, cache, type):
    pool = torch.from_dlpack(alloc(64 * MiB, type, cache=cache))
    counter, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    counter += 1
    with torch.cuda.graph(graph):
        counter += 1
        del pool
        time.sleep(0.6)
        counter += 1
    graph.replay()
    assert counter.item() == 3 and within_a_second(lambda: not cache.ranges())


def test_a_pinned_pool_outlasts_a_copy_that_is_still_queued(torch):
    pool = torch.from_dlpack(buffer := alloc(64 * MiB, MemType.PINNED)).fill_(7)
    target = torch.zeros(64 * MiB, dtype=torch.uint8, device="cuda")
    assert pool.is_pinned()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(SLOW)
        target.copy_(pool, non_blocking=True)
    del pool
    buffer.free()
    torch.cuda.synchronize()
    assert bool((target == 7).all())
