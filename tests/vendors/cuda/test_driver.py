"""Cases particular to CUDA: addresses that change type, VMM, graphs, and having no side effects."""

import ctypes
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import Cache, Capability, DriverError, MemType, Origin
from memtype._vendors.cuda import api
from memtype._vendors.cuda import driver as cuda
from memtype._vendors.cuda.api import call
from tests.drivers.rigs import cuda as rig
from tests.drivers.rigs.cuda import CHUNK
from tests.drivers.walk import map_host
from tests.helpers import libc, run_python
from tests.standins import cuda as standin

pytest.importorskip("cuda.bindings")


def free_address(nbytes):
    """An unmapped range that is aligned as the driver's blocks are."""
    with mmap.mmap(-1, nbytes + 2 * CHUNK) as room:
        return (rig.address_of(room) // CHUNK + 1) * CHUNK


@pytest.fixture
def cache(session):
    with Cache(drivers=["cuda", "host"], sources=[]) as made:
        yield made


def test_an_address_goes_from_device_to_host_and_back(session, cache):
    address, nbytes, free = session.allocate("plain", 1 << 30)
    middle = address + nbytes // 2
    assert cache.detect(middle, 8).type is MemType.DEVICE
    free()
    map_host(middle, CHUNK)
    assert cache.detect(middle, 8).type is MemType.HOST
    libc.munmap(middle, CHUNK)
    address, nbytes, free = session.allocate("plain", 1 << 30)
    assert address <= middle < address + nbytes
    assert cache.detect(middle, 8).type is MemType.DEVICE
    free()


@pytest.mark.standin
def test_one_address_takes_every_type_in_turn(session, cache):
    address = free_address(16 * CHUNK)
    for kind in ("plain", "pinned", "managed", "pool", "external"):
        map_host(address, CHUNK)
        assert cache.detect(address, 8).type is MemType.HOST
        libc.munmap(address, CHUNK)
        for next_kind in (kind, "pinned"):
            standin.place_next(address)
            buffer = session.allocate(next_kind, 1000)
            assert buffer.address == address
            assert cache.detect(address, 8).type is rig.KINDS[next_kind].type
            buffer.free()


def test_a_graphs_allocation_exists_from_its_launch(session, cache):
    graph, address = session.capture(lambda: call("cuMemAllocAsync", 1000, session.stream))
    assert cache.detect(address, 1000).type is MemType.UNKNOWN
    call("cuGraphLaunch", graph, session.stream)
    assert cache.detect(address, 1000).type is MemType.DEVICE
    call("cuStreamSynchronize", session.stream)
    call("cuMemFree", address)
    call("cuGraphExecDestroy", graph)


def test_host_memory_where_a_destroyed_contexts_allocation_was(cache):
    context = call("cuCtxCreate", None, 0, call("cuDeviceGet", 0))
    middle = int(call("cuMemAlloc", 1 << 30)) + (1 << 29)
    guard = cache.guard(middle, 8)
    assert guard.valid
    call("cuCtxDestroy", context)
    map_host(middle, CHUNK)
    assert cache.detect(middle, 8).type is MemType.HOST
    assert not guard.valid
    libc.munmap(middle, CHUNK)


def test_three_chunks_are_one_answer_until_the_middle_one_goes(session, cache):
    first, middle, _ = (session.allocate(kind, CHUNK) for kind in ("vmm_fd", "vmm", "vmm_fd"))
    span = first.address + 8, 3 * CHUNK - 16
    info = cache.detect(*span)
    assert (info.type, info.base, info.size) == (MemType.DEVICE, first.address, 3 * CHUNK)
    assert Capability.SHARE_FD not in info.capabilities  # only capabilities that all three share
    guard, beside = cache.guard(*span), cache.guard(first.address, CHUNK)
    middle.free()
    assert cache.detect(*span).type is MemType.UNKNOWN
    assert session.allocate("vmm", CHUNK).address == middle.address
    assert cache.detect(*span).type is MemType.DEVICE
    assert not guard.valid
    assert beside.valid


@pytest.mark.parametrize("reserved", [CHUNK, 2 * CHUNK])
def test_mapping_one_handle_again_ends_a_guard(cache, reserved):
    address, handle = int(call("cuMemAddressReserve", reserved, 0, 0, 0)), rig.create()
    call("cuMemMap", address, CHUNK, 0, handle, 0)
    info, guard = cache.detect(address, 8), cache.guard(address, 8)
    assert (info.origin, info.size) == (Origin.VMM, CHUNK)
    call("cuMemUnmap", address, CHUNK)
    call("cuMemMap", address, CHUNK, 0, handle, 0)
    assert not guard.valid
    call("cuMemUnmap", address, CHUNK)
    call("cuMemRelease", handle)
    call("cuMemAddressFree", address, reserved)


def test_cpu_access_follows_set_access(session, cache):
    address = session.allocate("vmm_host_closed", CHUNK).address
    assert Capability.CPU_ACCESS not in cache.detect(address, 8).capabilities
    rig.grant(address, rig.ON_HOST)
    assert Capability.CPU_ACCESS in cache.detect(address, 8).capabilities
    ctypes.memset(address, 1, 8)


@pytest.mark.parametrize("kind", sorted(rig.KINDS.keys() - {"pool_managed"}))
def test_exports_work_where_the_capabilities_say(session, cache, kind):
    """Managed pools are left out: driver 580 crashes in some calls on them."""
    address, _, free = session.allocate(kind, 80 << 20)
    call("cuStreamSynchronize", session.stream)
    capabilities = cache.detect(address, 8).capabilities
    page, driver = address - address % mmap.PAGESIZE, api.driver()
    dma_buf = driver.CUmemRangeHandleType(1)
    refused, fd = driver.cuMemGetHandleForAddressRange(page, mmap.PAGESIZE, dma_buf, 0)
    if not refused:
        os.close(fd)
    no_handle = driver.cuIpcGetMemHandle(address)[0]
    free()
    assert (Capability.DMA_BUF in capabilities) == (not refused)
    assert (Capability.LEGACY_IPC in capabilities) == (not no_handle)


@pytest.mark.standin
def test_no_export_is_tried_and_no_handle_is_kept(session, cache):
    buffers = [session.allocate(kind, CHUNK) for kind in rig.KINDS]
    exports = ("cuMemExportToShareableHandle", "cuIpcGetMemHandle", "cuMemGetHandleForAddressRange")
    before = [*map(standin.calls, exports)], standin.live()
    for buffer in buffers:
        cache.detect(buffer.address, buffer.nbytes)
    assert ([*map(standin.calls, exports)], standin.live()) == before
    for buffer in buffers:
        buffer.free()


@pytest.mark.standin
def test_dma_buf_needs_the_device_to_offer_it(session):
    address, _, free = session.allocate("plain", 1000)
    with standin.device_attribute(124, 0):
        assert Capability.DMA_BUF not in cuda.load().query(address).capabilities
    free()


@pytest.mark.standin
def test_each_device_has_its_own_number_and_bus_id(cache):
    for device, bus_id in enumerate(["0000:1a:00.0", "0000:1b:00.0"]):
        with api.primary_context(device):
            address = call("cuMemAlloc", 8)
            info = cache.detect(address, 8)
            call("cuMemFree", address)
        assert (info.device, info.pci_bus_id, info.imported) == (device, bus_id, False)


@pytest.mark.gpu
def test_the_bus_id_names_a_device_in_sysfs(session, cache):
    address, _, free = session.allocate("plain", 8)
    bus_id = cache.detect(address, 8).pci_bus_id
    free()
    if not os.path.isdir("/sys/bus/pci/devices"):
        pytest.skip("no PCI devices in sysfs")
    with open(f"/sys/bus/pci/devices/{bus_id}/vendor") as vendor:
        assert vendor.read().strip() == "0x10de"


@pytest.mark.parametrize("flags", [mmap.MAP_SHARED, mmap.MAP_PRIVATE])
@pytest.mark.parametrize(("offset", "nbytes"), [(0, CHUNK), (8, CHUNK - 16), (0, 1000)])
def test_a_registered_mapping_shaped_like_the_drivers_own(session, cache, flags, offset, nbytes):
    address = free_address(CHUNK)
    map_host(address, CHUNK, flags)
    pin = session.pin(address + offset, nbytes)
    assert cache.detect(pin.address, nbytes).origin is Origin.REGISTERED
    pin.free()
    assert session.truth(pin.address) is None
    libc.munmap(address, CHUNK)


@pytest.mark.parametrize("flags", [1, 2, 4])  # portable, mapped, write-combined
@pytest.mark.parametrize("nbytes", [1000, CHUNK])
def test_pinned_memory_with_flags_is_the_drivers_own(cache, flags, nbytes):
    address = call("cuMemHostAlloc", nbytes, flags)
    info = cache.detect(address, nbytes)
    call("cuMemFreeHost", address)
    assert (info.type, info.origin) == (MemType.PINNED, Origin.PLAIN)


@pytest.mark.parametrize("threaded", [False, True])
def test_asking_disturbs_neither_a_capture_nor_a_context(session, cache, threaded):
    buffers = [session.allocate(kind, CHUNK) for kind in rig.KINDS]

    def ask():
        context = int(call("cuCtxGetCurrent"))
        origins = [cache.detect(buffer.address, buffer.nbytes).origin for buffer in buffers]
        assert int(call("cuCtxGetCurrent")) == context
        assert bool(context) != threaded
        return origins

    call("cuStreamBeginCapture", session.stream, api.driver().CUstreamCaptureMode(0))
    try:
        with ThreadPoolExecutor(1) as thread:
            origins = thread.submit(ask).result() if threaded else ask()
    finally:
        call("cuGraphDestroy", call("cuStreamEndCapture", session.stream))
    assert origins == [kind.origin for kind in rig.KINDS.values()]
    for buffer in buffers:
        buffer.free()


def test_a_million_queries_of_a_host_buffer_take_one_slow_path(cache):
    data, detect = bytearray(100), cache.detect
    for _ in range(1_000_000):
        detect(data)
    assert (cache.stats().misses, cache.stats().hits) == (1, 999_999)


@pytest.mark.standin
@pytest.mark.parametrize("cached", [False, True])
def test_a_failing_driver_is_not_taken_for_host(session, cache, cached):
    address, _, free = session.allocate("pinned", 1000)
    if cached:
        cache.detect(address, 8)
    with standin.failing("cuPointerGetAttributes", 999), pytest.raises(DriverError, match="999"):
        cache.detect(address, 8)
    assert cache.detect(address, 8).type is MemType.PINNED
    free()


def test_a_fresh_process_is_left_as_it_was_and_sees_a_later_pin():
    run_python("""
import mmap, os, sys
import memtype
assert not any(name.startswith("cuda.bindings") for name in sys.modules)
threads = os.listdir("/proc/self/task")
data = mmap.mmap(-1, 1 << 20)
assert memtype.detect(data).type is memtype.MemType.HOST
assert os.listdir("/proc/self/task") == threads

from memtype._vendors.cuda import api
assert not api.started()
api.start()
memtype.detect(data)
assert api.call("cuDevicePrimaryCtxGetState", 0)[1] == 0

address = memtype.extent(data)[0]
with api.primary_context(0):
    api.call("cuMemHostRegister", address + 8192, 4096, 0)
assert int(api.call("cuCtxGetCurrent")) == 0
assert memtype.detect(memoryview(data)[8192:12288]).type is memtype.MemType.PINNED
assert memtype.detect(data).type is memtype.MemType.HOST
""")


def test_a_child_forked_after_a_detect_can_start_cuda_and_one_forked_later_can_still_ask():
    run_python("""
import os, warnings
import memtype
from memtype._vendors.cuda import api
warnings.simplefilter("ignore", DeprecationWarning)

def in_child(work):
    if not (pid := os.fork()):
        os._exit(0 if work() else 1)
    assert os.waitpid(pid, 0)[1] == 0

def allocate():
    with api.primary_context(0):
        address = int(api.call("cuMemAlloc", 8))
    return memtype.detect(address).type is memtype.MemType.DEVICE and address

memtype.detect(b"host")
in_child(allocate)
address = allocate()
in_child(lambda: memtype.detect(address).type is memtype.MemType.UNKNOWN)
in_child(lambda: memtype.detect(b"host").type is memtype.MemType.HOST)
""")


def test_with_every_gpu_hidden_host_memory_is_still_host():
    code = """
import memtype
from memtype._vendors.cuda import api
assert api.driver().cuInit(0)[0].name == "CUDA_ERROR_NO_DEVICE"
print(memtype.detect(b"host").type.name)
"""
    assert run_python(code, env={"CUDA_VISIBLE_DEVICES": ""}).strip() == "HOST"


def test_without_cuda_python_a_gpu_pointer_is_unknown_and_names_the_extra():
    reason = run_python("""
import ctypes, sys
sys.modules["cuda.bindings"] = None
import memtype
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_uint64()
allocate = getattr(cuda, "cuMemAlloc_v2", cuda.cuMemAlloc)
assert not (cuda.cuInit(0) or cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0))
assert not (cuda.cuCtxSetCurrent(context) or allocate(ctypes.byref(address), ctypes.c_size_t(8)))
info = memtype.detect(address.value, 8)
assert info.type is memtype.MemType.UNKNOWN
print(info.reason)
""")
    assert "memtype[cuda]" in reason
