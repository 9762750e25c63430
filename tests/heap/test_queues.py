"""Frees that wait for queues."""

import threading

import numpy as np
import pytest

from memtype.heap import Heap, alloc
from tests.heap.rigs import ManualQueue, MiB


def reused(heap, buffer):
    return heap.alloc(buffer.nbytes).address == buffer.address


@pytest.mark.parametrize("first", [0, 1])
def test_work_put_on_a_queue_after_another_was_bound_still_counts(heap, first):
    queues = ManualQueue(), ManualQueue()
    buffer = heap.alloc(MiB)
    address = buffer.address
    for queue in queues:
        buffer.bind(queue)
        queue.launch()
    queues[0].finish()
    queues[0].launch()
    del buffer
    assert heap.stats().pending_bytes == MiB
    queues[first].finish()
    assert heap.alloc(MiB).address != address
    queues[1 - first].finish()
    assert heap.alloc(MiB).address == address


def test_binds_are_counted_and_the_last_release_marks(host):
    queue, buffer = ManualQueue(), host.alloc(MiB)
    first, second = buffer.bind(queue), buffer.bind(queue)
    first.release()
    first.release()
    assert queue.marks == 0
    queue.launch()
    second.release()
    assert queue.marks == 1
    queue.launch()  # launched after the release, so the buffer does not wait for it
    buffer.free()
    assert not reused(host, buffer)
    queue.finish(1)
    assert reused(host, buffer)


def test_the_marker_follows_the_last_view_not_the_handle(host):
    queue, buffer = ManualQueue(), host.alloc(MiB)
    view = np.asarray(buffer)
    buffer.bind(queue)
    buffer.free()
    queue.launch()
    del view
    assert queue.marks == 0  # a finalizer must not call into the queue
    assert not reused(host, buffer)
    queue.finish()
    assert reused(host, buffer)


def test_a_slow_queue_does_not_keep_back_other_blocks(cache):
    with Heap("host", reserve=2 * MiB, cache=cache) as heap:
        slow, fast = ManualQueue(), ManualQueue()
        for queue in (slow, fast):
            buffer = heap.alloc(MiB)
            buffer.bind(queue)
            queue.launch()
            buffer.free()
        with pytest.raises(MemoryError, match=f"{2 * MiB} wait for queues"):
            heap.alloc(MiB)
        fast.finish()
        assert reused(heap, buffer)
        slow.finish()


def test_a_long_lived_buffer_gathers_no_markers(host):
    queue, buffer = ManualQueue(), host.alloc(8)
    for _ in range(100):
        with buffer.bind(queue):
            queue.finish()
            queue.launch()
    assert len(buffer._block.holders._ended) == 1
    queue.finish()


def test_a_failing_queue_keeps_its_block_back(host):
    queue, buffer = ManualQueue(), host.alloc(MiB)
    buffer.bind(queue)
    queue.mark = lambda: 1 / 0
    with pytest.warns(RuntimeWarning, match="ZeroDivisionError"):
        buffer.free()
    assert not reused(host, buffer)
    del queue.mark
    assert reused(host, buffer)


def test_trim_close_and_plain_frees_wait_too(host, cache):
    queue = ManualQueue()
    queue.launch()
    for buffer in (host.alloc(MiB), alloc(MiB, cache=cache)):
        buffer.bind(queue)
        buffer.free()
    assert host.trim() == 0
    host.close()
    assert len(cache.ranges()) == 2
    queue.finish()
    host.close()
    assert cache.ranges() == []


@pytest.mark.parametrize("queue", [None, "stream", 1.5, True, object()])
def test_what_is_no_queue_is_refused(host, queue):
    with pytest.raises(TypeError, match="not a queue"):
        host.alloc(8).bind(queue)


@pytest.fixture
def device_heap(cuda, cache):
    with Heap("cuda", cache=cache) as heap:
        yield heap


@pytest.fixture
def stream(cuda):
    stream = cuda.call("cuStreamCreate", 1)
    yield stream
    cuda.call("cuStreamDestroy", stream)


class Protocol:
    def __init__(self, stream):
        self.__cuda_stream__ = lambda: (0, int(stream))


@pytest.mark.standin
@pytest.mark.parametrize(
    "bind",
    [
        lambda buffer, stream: buffer.bind(stream),
        lambda buffer, stream: buffer.bind(int(stream)),
        lambda buffer, stream: buffer.bind(Protocol(stream)),
        lambda buffer, stream: buffer.__dlpack__(stream=int(stream)),
    ],
)
def test_cuda_streams(cuda, device_heap, stream, bind):
    device_heap.stats()
    events = cuda.standin.live()["events"]
    buffer = device_heap.alloc(MiB)
    bind(buffer, stream)
    finish = cuda.standin.hold(stream)
    try:
        buffer.free()
        assert not reused(device_heap, buffer)
    finally:
        finish()
    assert reused(device_heap, buffer)
    assert cuda.standin.live()["events"] == events


@pytest.mark.standin
@pytest.mark.parametrize("how", ["a blocking stream", "the per-thread stream", "the interface"])
def test_a_block_waits_for_the_default_streams_work(cuda, device_heap, how):
    blocking, buffer = cuda.call("cuStreamCreate", 0), device_heap.alloc(MiB)
    address = buffer.address
    if how == "the interface":
        assert buffer.__cuda_array_interface__
    else:
        buffer.bind(blocking if how == "a blocking stream" else 2)
    finish = cuda.standin.hold(0)
    try:
        del buffer
        assert device_heap.alloc(MiB).address != address
    finally:
        finish()
    assert device_heap.alloc(MiB).address == address
    cuda.call("cuStreamDestroy", blocking)


@pytest.mark.standin
@pytest.mark.parametrize("name", ["cuStreamIsCapturing", "cuEventCreate", "cuEventRecord"])
def test_a_marker_that_fails_is_placed_later(cuda, device_heap, stream, name):
    buffer = device_heap.alloc(MiB)
    buffer.bind(stream)
    events = cuda.standin.live()["events"]
    finish = cuda.standin.hold(stream)
    with cuda.standin.failing(name, 999):
        try:
            with pytest.warns(RuntimeWarning, match=name):
                buffer.free()
        finally:
            finish()
        assert device_heap._arena.stats().pending_bytes == MiB
    assert reused(device_heap, buffer)
    assert cuda.standin.live()["events"] == events


def test_a_capture_survives_frees_polls_and_growth(cuda, device_heap, stream):
    other = cuda.call("cuStreamCreate", 1)
    buffer, elsewhere = device_heap.alloc(MiB), device_heap.alloc(MiB)
    elsewhere.bind(other)
    mode = cuda.cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    cuda.call("cuStreamBeginCapture", stream, mode)
    try:
        buffer.bind(stream)
        cuda.call("cuMemsetD8Async", buffer.address, 1, MiB, stream)
        buffer.free()
        elsewhere.free()
        assert device_heap.alloc(8 * MiB).address != buffer.address
        assert device_heap.stats().pending_bytes >= MiB
    finally:
        cuda.call("cuGraphDestroy", cuda.call("cuStreamEndCapture", stream))
    device_heap.stats()
    cuda.call("cuCtxSynchronize")
    assert device_heap.stats().pending_bytes == 0
    cuda.call("cuStreamDestroy", other)


@pytest.mark.standin
def test_per_thread_default_streams_are_separate_queues(cuda, device_heap):
    buffer, finishes = device_heap.alloc(MiB), []

    def work():
        buffer.bind(cuda.cu.CUstream(2))
        finishes.append(cuda.standin.hold(2))

    for _ in range(2):  # in turn, so that the second thread may reuse the first one's id
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    try:
        assert len(buffer._block.holders._bound) == 2
        buffer.free()
        finishes[0]()
        assert not reused(device_heap, buffer)
    finally:
        for finish in finishes:
            finish()
    assert reused(device_heap, buffer)
