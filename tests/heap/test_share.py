"""send, receive and import_external."""

import contextlib
import fcntl
import os
import random
import socket
import zlib

import numpy as np
import pytest

from memtype import Cache, Capability, MemType, Origin
from memtype.heap import Heap, ShareError, _fd, alloc, import_external, receive, send
from tests.heap.peer import Peer
from tests.heap.rigs import HostRig, ManualQueue, MiB, Recorder


def test_every_byte_across_chunks_arrives_and_changes_come_back(heap, rig, peer):
    padding, buffer = heap.alloc(1000), heap.alloc(9 * MiB + 5)
    data = random.Random(0).randbytes(buffer.nbytes)
    rig.write(buffer.address, data)
    send(peer.sock, buffer)
    peer("theirs = receive(sock); info = memtype.detect(theirs)")
    assert peer("info.type.name, info.imported") == (rig.type.name, True)
    assert peer("zlib.crc32(rig.read(theirs.address, theirs.nbytes))") == zlib.crc32(data)
    peer("rig.write(theirs.address + theirs.nbytes - 4, b'back')")
    assert rig.read(buffer.address + buffer.nbytes - 4, 4) == b"back"
    padding.free()


@pytest.mark.parametrize("ending", ["theirs.free()", "del theirs", "kill"])
def test_a_block_is_not_reused_until_its_importer_lets_go_or_dies(heap, rig, peer, ending):
    buffer = heap.alloc(MiB)
    rig.write(buffer.address, b"mine")
    send(peer.sock, buffer)
    buffer.free()
    assert heap.stats().pending_bytes == MiB  # while the message is still on its way
    peer("theirs = receive(sock)")
    rig.write(heap.alloc(MiB).address, b"next")
    heap.trim()
    assert peer("rig.read(theirs.address, 4)") == b"mine"
    peer.kill() if ending == "kill" else peer(ending)
    assert heap.alloc(MiB).address == buffer.address


def test_every_import_its_views_and_its_queues_hold_the_block(host, cache, pair):
    buffer, queue = host.alloc(MiB), ManualQueue()
    for _ in range(3):
        send(pair[0], buffer)
    buffer.free()
    first, second, third = (receive(pair[1], cache=cache) for _ in range(3))
    view = np.asarray(second)
    third.bind(queue)
    queue.launch()
    for theirs in (first, second, third):
        theirs.free()
    del view
    assert host.stats().pending_bytes == MiB
    queue.finish()
    assert host.stats().pending_bytes == 0


def test_a_message_that_is_never_read_lets_go_with_its_socket(host, pair):
    send(pair[0], host.alloc(MiB))
    assert host.stats().pending_bytes == MiB
    pair[1].close()
    assert host.stats().pending_bytes == 0


def test_an_importers_forked_child_does_not_hold_the_block(host):
    with Peer("host") as peer:
        send(peer.sock, host.alloc(MiB))
        peer("theirs = receive(sock); os.fork() or (sock.recv(1), os._exit(0))")
        peer("theirs.free()")
        assert host.stats().pending_bytes == 0


def test_an_import_outlives_its_exporter(rig, cache, peer):
    peer("ours = Heap(rig.name).alloc(8); rig.write(ours.address, b'last'); send(sock, ours)")
    with receive(peer.sock, cache=cache) as theirs:
        peer.kill()
        assert rig.read(theirs.address, 4) == b"last"


def test_a_mapped_chunk_is_reused_and_no_fd_is_kept(heap, rig, cache, pair, settled):
    buffers = [heap.alloc(1000) for _ in range(50)]
    send(pair[0], buffers[0])
    imports = [receive(pair[1], cache=cache)]
    before = rig.resources()["fds"], cache.ranges()
    for buffer in buffers[1:]:
        send(pair[0], buffer)
        imports.append(receive(pair[1], cache=cache))
    assert (rig.resources()["fds"], cache.ranges()) == before
    assert len({a.address - b.address for a, b in zip(imports, buffers, strict=True)}) == 1


@pytest.mark.standin
def test_a_gpu_chunk_is_exported_once_until_trim(cuda, cache, pair, settled):
    with Heap("cuda", cache=cache) as heap:
        buffer = heap.alloc(8)
        fds, exports = cuda.resources()["fds"], cuda.standin.calls("cuMemExportToShareableHandle")
        for _ in range(3):
            send(pair[0], buffer)
            receive(pair[1], cache=cache).free()
        assert cuda.standin.calls("cuMemExportToShareableHandle") == exports + 1
        heap.trim()
        assert cuda.resources()["fds"] == fds


def test_a_chunk_that_was_trimmed_and_mapped_anew_is_not_mistaken(heap, rig, cache, pair):
    send(pair[0], heap.alloc(4 * MiB))
    kept = receive(pair[1], cache=cache)
    for tag in (b"old", b"new"):
        buffer = heap.alloc(4 * MiB)
        rig.write(buffer.address, tag)
        send(pair[0], buffer)
        theirs = receive(pair[1], cache=cache)
        assert rig.read(theirs.address, 3) == tag
        del theirs, buffer
        assert heap.trim() == 4 * MiB
    kept.free()


@pytest.mark.parametrize("room", [16 << 30, 256 * MiB])
def test_a_receiver_needs_addresses_only_for_what_it_receives(rig, cache, peer, room):
    with Heap(rig.name, chunk_size=4 * MiB, cache=cache) as heap:
        peer(
            "import resource; used = int(open('/proc/self/statm').read().split()[0]) * "
            f"resource.getpagesize(); resource.setrlimit(resource.RLIMIT_AS, (used + {room}, -1))"
        )
        peer("imports = []")
        buffers = [heap.alloc(4096), heap.alloc(4096), heap.alloc(4096, align=32 << 30)]
        for number, buffer in enumerate(buffers):
            rig.write(buffer.address, bytes([number]) * 4096)
            send(peer.sock, buffer)
            peer("imports.append(receive(sock))")
        assert peer("[set(rig.read(b.address, b.nbytes)) for b in imports]") == [{0}, {1}, {2}]
        assert peer("imports[1].address - imports[0].address") == 4096  # one mapping of the chunk


def test_a_buffer_across_the_edge_of_a_receivers_reservation(cache, pair):
    with Heap(cache=cache) as heap:
        buffers = [heap.alloc(size) for size in ((1 << 30) - 4096, 8192, 4096)]
        imports = []
        for buffer in buffers:
            send(pair[0], buffer)
            imports.append(receive(pair[1], cache=cache))
        for number, (ours, theirs) in enumerate(zip(buffers, imports, strict=True), 1):
            np.asarray(theirs)[[0, -1]] = number
            assert list(np.asarray(ours)[[0, -1]]) == [number, number]


def test_a_new_chunk_is_never_mapped_over_one_that_is_still_imported(cache, pair):
    """Only a faulty sender asks for this, and it must not corrupt the earlier import."""
    with Heap(cache=cache) as first, Heap(cache=cache) as second:
        second._arena.id = first._arena.id
        large = first.alloc(3 * 4096, exclusive=True)
        small = [second.alloc(4096, exclusive=True) for _ in range(3)]
        np.asarray(large)[:] = 7
        imports = []
        for buffer in (large, small[2]):
            send(pair[0], buffer)
            imports.append(receive(pair[1], cache=cache))
        assert [set(bytes(buffer)) for buffer in imports] == [{7}, {0}]


def test_a_thousand_rounds_leave_both_sides_as_they_were(heap, rig, peer, settled):
    def rounds(count):
        peer.start(f"for _ in range({count}): receive(sock).free(); sock.send(b'.')")
        for _ in range(count):
            send(peer.sock, heap.alloc(MiB))
            assert peer.sock.recv(1) == b"."
        peer.result()
        peer("Heap().close()")  # frees the addresses that it has kept for the next receive
        stats = heap.stats()
        return rig.resources(), peer("rig.resources()"), stats.mapped_bytes, stats.pending_bytes

    assert rounds(2) == rounds(1000)


def test_more_chunks_than_one_message_has_fds(cache, pair):
    page = os.sysconf("SC_PAGESIZE")
    with Heap("host", chunk_size=page, cache=cache) as heap:
        buffer = heap.alloc(300 * page)
        memoryview(buffer)[:] = random.Random(0).randbytes(buffer.nbytes)
        send(pair[0], buffer)
        assert bytes(receive(pair[1], cache=cache)) == bytes(buffer)


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_SEQPACKET, socket.SOCK_DGRAM])
def test_each_kind_of_socket_and_the_users_own_bytes_around_a_message(host, cache, kind):
    left, right = socket.socketpair(socket.AF_UNIX, kind)
    with left, right:
        left.send(b"before")
        send(left, host.alloc(0))
        left.send(b"after")
        assert right.recv(6) == b"before"
        assert receive(right, cache=cache).nbytes == 0
        assert right.recv(9) == b"after"


def test_a_view_is_sent_as_just_its_own_bytes(host, cache, pair):
    array = np.asarray(host.alloc(4000)).view(np.float32)
    send(pair[0], array[10:20])
    array[:] = np.arange(1000)
    del array
    with receive(pair[1], cache=cache) as theirs:
        assert np.asarray(theirs).view(np.float32).tolist() == list(range(10, 20))
        assert host.stats().used_bytes
    assert host.stats().used_bytes == 0


def test_an_import_is_registered_not_exported_and_deregistered_in_time(heap, rig, cache, pair):
    from registry import Registry

    send(pair[0], heap.alloc(MiB))
    theirs, recorder = receive(pair[1], cache=cache), Recorder(rig)
    assert Capability.SHARE_FD not in cache.detect(theirs).capabilities
    with pytest.raises(ShareError, match="cannot be exported again"):
        send(pair[1], theirs)
    with Registry(recorder, cache=cache) as registry:
        with registry.acquire(theirs) as lease:
            assert lease.info.imported
        theirs.free()
        assert recorder.registered == recorder.deregistered == 1
    assert cache.lookup(theirs.address) is None


def test_processes_that_cannot_trace_each_other(tmp_path):
    """Neither is dumpable, and under root each also becomes another user."""
    with Peer("host") as sender, Peer("host") as receiver:
        path = str(tmp_path / "socket")
        sender(f"import socket; door = socket.socket(1); door.bind({path!r}); door.listen()")
        receiver(f"import socket; link = socket.socket(1); link.connect({path!r})")
        for uid, process in enumerate((sender, receiver), 60001):
            process("import ctypes; memtype.detect(b'load everything first'); Heap().close()")
            process(f"os.geteuid() or os.setuid({uid}); ctypes.CDLL(None).prctl(4, 0, 0, 0, 0)")
        sender("ours = Heap().alloc(2, exclusive=True); memoryview(ours)[:] = b'hi'")
        sender("link = door.accept()[0]; send(link, ours)")
        assert receiver("bytes(receive(link))") == b"hi"


def test_what_cannot_be_shared_says_what_to_use(host, pair, cache):
    array = np.asarray(host.alloc(100))
    frozen = array.view()
    frozen.flags.writeable = False
    send(pair[0], array)
    for thing, reason in [
        (np.zeros(8), r"Heap\('host'\)"),
        (alloc(8, cache=cache), r"Heap\('host'\)"),
        (array[::2], "dense"),
        (array[:0], "empty"),
        (frozen, "read-only"),
        (np.asarray(receive(pair[1], cache=cache)), "exported again"),
    ]:
        with pytest.raises(ShareError, match=reason):
            send(pair[0], thing, cache=cache)
    with socket.socket() as tcp, pytest.raises(ShareError, match="nixl or verbs"):
        send(tcp, array)
    with pytest.raises(TypeError, match="Unix socket"):
        receive(pair[1].fileno())


class DeviceArray:
    def __init__(self, address, nbytes):
        data = (int(address), False)
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": data,
        }


def test_plain_device_memory_goes_by_legacy_ipc_and_is_held_meanwhile(cuda, cache):
    buffer = alloc(4 * MiB, MemType.DEVICE, cache=cache)
    cuda.write(buffer.address + 100, b"plain")
    with Peer("cuda") as peer:
        send(peer.sock, buffer, cache=cache)
        send(peer.sock, DeviceArray(buffer.address + 100, 5), cache=cache)
        buffer.free()
        peer("before = rig.resources(); whole, part = receive(sock), receive(sock)")
        assert peer("part.address - whole.address") == 100
        peer("whole.free(); info = memtype.detect(part)")
        assert peer("info.origin.name, info.imported") == ("IPC", True)
        assert peer("rig.read(part.address, 5)") == b"plain"
        peer("part.free()")
        assert peer("memtype.default_cache().lookup(part.address)") is None
    Heap(cache=cache).close()
    assert cache.ranges() == []


@pytest.fixture
def foreign_vmm(cuda, cache):
    """Makes two VMM chunks in a row, as another library would."""
    from memtype.heap._backends import Gpu
    from memtype.heap._undo import Undo

    gpu = Gpu("cuda", 0, (), None)
    undo = Undo(gpu.active)

    def make(shareable):
        if not shareable:
            none = cuda.cu.CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_NONE
            gpu._layout[0].requestedHandleTypes = none
        with gpu.active():
            base = gpu.reserve(8 * MiB, undo) + 2 * MiB
            for address in (base, base + 2 * MiB):
                gpu.map(address, 2 * MiB, gpu.create(2 * MiB, undo), undo)
        return base

    yield make
    undo.run()


def test_foreign_vmm_memory_goes_by_fd(cuda, cache, pair, foreign_vmm):
    address = foreign_vmm(shareable=True) + 2 * MiB - 3
    cuda.write(address, b"across")
    send(pair[0], DeviceArray(address, 6), cache=cache)
    with receive(pair[1], cache=cache) as theirs:
        assert cuda.read(theirs.address, 6) == b"across"


def test_gpu_memory_with_no_route(cuda, cache, pair, foreign_vmm):
    pooled = cuda.call("cuMemAllocAsync", 100, 0)
    for thing, reason in [
        (DeviceArray(foreign_vmm(shareable=False), 6), "POSIX fd handle type"),
        (DeviceArray(pooled, 100), "stream-ordered pool"),
        (alloc(8, MemType.MANAGED, cache=cache), "managed"),
        (alloc(8, MemType.PINNED, cache=cache), "host memory"),
    ]:
        with pytest.raises(ShareError, match=reason):
            send(pair[0], thing, cache=cache)
    cuda.call("cuMemFreeAsync", pooled, 0)


def test_import_external_of_a_memfd(cache, settled):
    before = HostRig().resources()
    with open(_fd.memfd("external"), "r+b", buffering=0) as file:
        file.write(b"external")
        with pytest.raises(ShareError, match="F_SEAL_SHRINK"):
            import_external(file, 8, cache=cache)
        fcntl.fcntl(file, _fd.F_ADD_SEALS, _fd.F_SEAL_SHRINK)
        with pytest.raises(ShareError, match="holds 8 bytes"):
            import_external(file, 9, cache=cache)
        buffer = import_external(file.fileno(), 8, cache=cache)
    info = cache.detect(buffer)
    assert (bytes(buffer), info.origin, info.imported) == (b"external", Origin.EXTERNAL, True)
    buffer.free()
    assert (HostRig().resources(), cache.ranges()) == (before, [])


def test_import_external_of_gpu_memory(cuda, cache, settled):
    with Heap("cuda", cache=cache) as heap:
        ours = heap.alloc(2 * MiB)
        cuda.write(ours.address, b"opaque")
        (chunk,), before = heap._arena.ready_chunks(), cuda.resources()
        with heap._arena.backend.active():
            fd = heap._arena.backend.export(chunk.handle)
        with import_external(fd, 2 * MiB, backend="cuda", cache=cache) as buffer:
            os.close(fd)
            info = cache.detect(buffer)
            assert (info.type, info.origin, info.imported) == (cuda.type, Origin.EXTERNAL, True)
            assert cuda.read(buffer.address, 6) == b"opaque"
        assert cuda.resources() == before


def test_import_external_of_what_is_not_memory(pair):
    for fd in (-1, 1 << 20, pair[0]):
        with pytest.raises(ShareError, match="not"):
            import_external(fd, 8)


@pytest.mark.standin
def test_a_receive_after_a_free_reserves_no_addresses(cuda, cache, pair, settled):
    before = cuda.resources()
    with Heap("cuda", cache=cache) as heap, Cache(sources=[]) as theirs:
        buffer = heap.alloc(100)
        cuda.write(buffer.address, b"again")
        for _ in range(100):  # the background thread frees the addresses five times a second
            send(pair[0], buffer, cache=cache)
            with receive(pair[1], cache=theirs) as first:
                expected = theirs.ranges()
            assert theirs.ranges() == []
            send(pair[0], buffer, cache=cache)
            with cuda.standin.failing("cuMemAddressReserve", 2), contextlib.suppress(MemoryError):
                second = receive(pair[1], cache=theirs)
                break
        assert (second.address, theirs.ranges()) == (first.address, expected)
        assert cuda.read(second.address, 5) == b"again"
        second.free()
    assert cuda.resources() == before
