"""The heap on each release of ROCm. The `hip` fixture checks the teardown order and for leaks."""

import os
import socket
import threading

import pytest

from memtype import Cache, Capability, MemType, Origin, UnavailableError
from memtype._vendors.hip import own
from memtype._vendors.hip.api import HipError, call
from memtype.heap import Heap, ShareError, alloc, import_external, receive, send
from tests.drivers.rigs.hip import ipc, memory
from tests.standins import hip as standin
from tests.vendors.hip.helpers import MIB, allocated, foreign_chunk, hold, read, write

with_vmm = pytest.mark.parametrize("release", standin.RELEASES[1:], indirect=True, ids=str)


@pytest.fixture
def heap(release, cache):
    with Heap("hip", chunk_size=2 * MIB, reserve=64 * MIB, cache=cache) as heap:
        yield heap


@pytest.fixture
def stream(hip):
    made = call("hipStreamCreateWithFlags", 1)
    yield made
    call("hipStreamDestroy", made)


@pytest.fixture
def link():
    ends = socket.socketpair()
    yield ends
    for end in ends:
        end.close()


class DeviceArray:
    def __init__(self, address, nbytes):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
        }


@pytest.mark.parametrize("type", [MemType.DEVICE, MemType.PINNED, MemType.MANAGED])
def test_plain_allocations(release, cache, type):
    with alloc(1000, type, backend="hip", device=1, cache=cache) as buffer:
        info = cache.detect(buffer)
        assert (info.type, info.backend, info.device) == (type, "hip", 1)
        assert buffer.__dlpack_device__() == ((1, 0) if type is MemType.PINNED else (10, 1))
    assert call("hipGetDevice") == 0
    with pytest.raises(MemoryError):
        alloc(1 << 40, type, backend="hip", cache=cache)


@pytest.mark.parametrize("release", [(5, 7), (6, 0), (6, 1)], indirect=True, ids=str)
def test_there_is_no_heap_before_rocm_6_2(release, cache):
    with pytest.raises(UnavailableError, match=r"ROCm 6\.2 or later"):
        Heap("hip", cache=cache)


@with_vmm
def test_buffers_of_many_sizes_after_a_trim(heap, cache):
    buffers = [heap.alloc(nbytes) for nbytes in (100, 3 * MIB, 5000, 5 * MIB + 1, MIB)]
    buffers.pop(1).free()
    heap.trim()
    buffers += [heap.alloc(nbytes) for nbytes in (MIB + 1, 7 * MIB)]
    for number, buffer in enumerate(buffers):
        write(buffer.address, bytes([number]) * buffer.nbytes)
    for number, buffer in enumerate(buffers):
        assert read(buffer.address, buffer.nbytes) == bytes([number]) * buffer.nbytes
        assert cache.detect(buffer).origin is Origin.VMM


@with_vmm
def test_trim_counts_only_memory_that_comes_back(heap, release):
    for _ in range(3):
        heap.alloc(4 * MIB).free()
        assert heap.trim() == (0 if release == (7, 2) else 4 * MIB)
    assert standin.kept_bytes() == 0
    assert heap.stats().mapped_bytes == (4 * MIB if release == (7, 2) else 0)


@with_vmm
def test_a_block_waits_for_its_stream(heap, stream):
    buffer = heap.alloc(MIB)
    buffer.bind(stream)
    go = hold(stream)
    buffer.free()
    assert heap.stats().pending_bytes == MIB
    go()
    assert heap.stats().pending_bytes == 0


@with_vmm
def test_a_blocking_stream_waits_for_the_default_one(heap):
    blocking, buffer = call("hipStreamCreateWithFlags", 0), heap.alloc(MIB)
    buffer.bind(blocking)
    go = hold(0)
    buffer.free()
    pending = heap.stats().pending_bytes
    go()
    assert (pending, heap.stats().pending_bytes) == (MIB, 0)
    call("hipStreamDestroy", blocking)


@with_vmm
@pytest.mark.parametrize("default", [0, 1])
def test_the_default_stream_waits_for_the_per_thread_one(heap, default):
    buffer = heap.alloc(MIB)
    buffer.bind(default)
    go = hold(2)
    buffer.free()
    assert heap.stats().pending_bytes == MIB
    go()
    assert heap.stats().pending_bytes == 0


@with_vmm
def test_close_waits_for_work_in_flight(heap, stream):
    buffer, go = heap.alloc(MIB), hold(stream)
    call("hipMemsetAsync", buffer.address, 1, MIB, stream)
    threading.Timer(0.02, go).start()
    heap.close()
    assert standin.take_violation() == ""


@with_vmm
def test_a_free_during_a_capture_breaks_nothing(heap, stream, hip):
    buffer = heap.alloc(MIB)
    buffer.bind(stream)
    call("hipStreamBeginCapture", stream, hip.hipStreamCaptureMode.hipStreamCaptureModeGlobal)
    buffer.free()
    assert heap.stats().pending_bytes == MIB
    heap.alloc(8 * MIB).free()
    alloc(100, MemType.DEVICE, backend="hip").free()
    call("hipGraphDestroy", call("hipStreamEndCapture", stream))
    assert heap.stats().pending_bytes == 0


@pytest.mark.parametrize("release", [(6, 2), (7, 1), (7, 15)], indirect=True, ids=str)
def test_chunks_are_received_by_each_releases_convention(heap, cache, link):
    data = os.urandom(3 * MIB)
    with heap.alloc(len(data)) as buffer:
        write(buffer.address, data)
        send(link[0], buffer, cache=cache)
        with receive(link[1], cache=cache) as peer:
            assert peer.address != buffer.address
            assert read(peer.address, peer.nbytes) == data
            assert cache.detect(peer).imported is True


@pytest.mark.parametrize("release", [(7, 0)], indirect=True, ids=str)
def test_rocm_7_0_refuses_the_call_that_crashes_it(heap, cache, link):
    with heap.alloc(MIB) as buffer:
        send(link[0], buffer, cache=cache)
        with pytest.raises(UnavailableError, match=r"crashes on ROCm 7\.0"):
            receive(link[1], cache=cache)


def test_malloc_memory_is_received_as_external_memory(release, cache, link):
    with allocated("hipMalloc", 5000) as address:
        write(address + 100, b"hello")
        send(link[0], DeviceArray(address + 100, 5), cache=cache)
        with receive(link[1], cache=cache) as peer:
            assert read(peer.address, 5) == b"hello"
            write(peer.address, b"again")
            assert cache.detect(peer).imported is True
        assert read(address + 100, 5) == b"again"


def test_someone_elses_chunk_is_sent_without_taking_its_handle(cache, link):
    with foreign_chunk(2 * MIB) as address:
        write(address + 100, b"hello")
        send(link[0], DeviceArray(address + 100, 5), cache=cache)
        with receive(link[1], cache=cache) as peer:
            assert read(peer.address, 5) == b"hello"


def test_import_external(release, cache):
    with allocated("hipMalloc", 2 * MIB) as address:
        write(address, b"hello")
        _, [fd] = ipc.export_legacy(address, 2 * MIB)
        with import_external(fd, 2 * MIB, backend="hip", cache=cache) as buffer:
            assert read(buffer.address, 5) == b"hello"
            assert cache.detect(buffer).origin is Origin.EXTERNAL
        with pytest.raises(ShareError, match="no smaller"):
            import_external(fd, 4 * MIB, backend="hip", cache=cache)
        os.close(fd)


def test_external_memory_is_on_the_device_that_imported_it(release, cache, link):
    with memory.active(1), allocated("hipMalloc", 2 * MIB) as address:
        _, [fd] = ipc.export_legacy(address, 2 * MIB)
        send(link[0], DeviceArray(address, 5), cache=cache)
        external = import_external(fd, 2 * MIB, backend="hip", device=1, cache=cache)
        os.close(fd)
        with external, receive(link[1], cache=cache) as received, Cache(sources=[]) as other:
            for buffer in (external, received):
                assert call("hipPointerGetAttributes", buffer.address).device == 0
                assert buffer.__dlpack_device__() == (10, 1)
                for info in (cache.detect(buffer), other.detect(buffer)):
                    assert (info.device, info.pci_bus_id) == (1, "0000:c2:00.0")
    assert own.external_devices == {}


def test_someone_elses_external_memory_is_on_the_device_that_hsa_names(cache):
    with memory.active(1), allocated("hipMalloc", 2 * MIB) as address:
        _, [fd] = ipc.export_legacy(address, 2 * MIB)
        undo = [lambda: os.close(fd)]
        external = ipc.import_external(fd, 2 * MIB, undo)
        own.external_devices.clear()
        info = cache.detect(external, 8)
        for step in reversed(undo):
            step()
    assert (info.origin, info.device) == (Origin.EXTERNAL, 1)


@pytest.mark.parametrize("release", [(7, 0), (7, 1)], indirect=True, ids=str)
def test_pool_memory_is_not_sent(release, cache, link):
    with allocated("hipMallocAsync", MIB, 0) as address:
        info = cache.detect(address, MIB)
        assert info.origin is (Origin.VMM if release == (7, 0) else Origin.POOL)
        assert info.capabilities == Capability.RDMA
        with pytest.raises(ShareError, match="pool"):
            send(link[0], DeviceArray(address, MIB), cache=cache)


def test_the_stand_in_catches_a_wrong_teardown_and_a_wrong_route(hip, stream):
    with memory.active(0), allocated("hipMalloc", 2 * MIB) as plain:
        address = memory.reserve(2 * MIB, 0, 0)
        _, [fd] = ipc.export_legacy(plain, 2 * MIB)
        handle = ipc.import_fd(fd)
        memory.map_handle(address, 2 * MIB, handle)
        with pytest.raises(HipError, match="hipMemSetAccess"):
            memory.set_access(address, 2 * MIB, [0], None)
        os.close(fd)
        with pytest.raises(HipError):
            memory.unreserve(address, 2 * MIB)
        assert "before its unmap" in standin.take_violation()

        go = hold(stream)
        call("hipMemsetAsync", address, 0, 8, stream)
        memory.unmap(address, 2 * MIB)
        assert "synchronised" in standin.take_violation()
        memory.unreserve(address, 2 * MIB)
        assert "before its handles" in standin.take_violation()
        memory.release(handle)
        go()
    assert "gone" in standin.take_violation()
