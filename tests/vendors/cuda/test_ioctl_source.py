"""By default, hits skip the driver until libcuda enters the kernel, and they stay right."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import MemType
from memtype._vendors.cuda.api import call
from registry import Registry
from tests.drivers.rigs import cuda as rig
from tests.drivers.rigs.cuda import CHUNK
from tests.drivers.walk import DatingRegistrar, host_buffer, map_host, walk
from tests.helpers import run_python, unmap
from tests.standins import cuda as standin

pytest.importorskip("cuda.bindings")

ASKS = 50
SETTLING = 0.025  # seconds
COUNTED = [
    *((kind, CHUNK) for kind in ("plain", "pinned", "vmm", "vmm_host", "vmm_import")),
    ("managed", 1000),
]
SILENT = [
    *((kind, nbytes) for kind in ("plain", "pinned") for nbytes in (1000, CHUNK - 4096)),
    *((kind, 32 << 20) for kind in ("pool", "pool_host", "pool_managed", "graph")),
    *((kind, CHUNK) for kind in ("ipc", "external", "module")),
]


@pytest.fixture
def registry(cache):
    with Registry(DatingRegistrar(), cache) as made:
        yield made


@pytest.fixture(params=["detect", "acquire"])
def ask(request, cache, registry):
    if request.param == "detect":
        return lambda address: cache.detect(address, 8)
    return lambda address: registry.acquire(address, 8).release()


def enter_kernel():
    call("cuMemGetInfo")


def checks(cache, ask, address):
    """Asks ASKS times, and returns how many of the hits were checked with the driver."""
    before = cache.stats().checks
    for _ in range(ASKS):
        ask(address)
    return cache.stats().checks - before


def settle(ask, address):
    """Asks until hits need no check. A miss may enter the kernel, so the next hit is checked."""
    for _ in range(3):
        ask(address)


@pytest.mark.parametrize(("kind", "nbytes"), COUNTED)
def test_hits_are_checked_once_for_each_move_of_the_count(session, cache, ask, kind, nbytes):
    buffer = session.allocate(kind, nbytes)
    settle(ask, buffer.address)
    assert checks(cache, ask, buffer.address) == 0
    enter_kernel()
    assert checks(cache, ask, buffer.address) == 1
    assert checks(cache, ask, buffer.address) == 0
    buffer.free()


@pytest.mark.parametrize(("kind", "nbytes"), SILENT)
def test_memory_that_can_be_freed_silently_stays_checked(session, cache, ask, kind, nbytes):
    buffer = session.allocate(kind, nbytes)
    settle(ask, buffer.address)
    assert checks(cache, ask, buffer.address) >= ASKS
    buffer.free()


@pytest.mark.parametrize(("kind", "nbytes"), COUNTED + SILENT)
def test_a_free_ends_the_answer_and_the_lease(session, cache, registry, kind, nbytes):
    neighbour, buffer = session.allocate(kind, 1000), session.allocate(kind, nbytes)
    if kind == "ipc":  # both buffers are the same import
        neighbour.free()
    settle(lambda address: registry.acquire(address, 8).release(), buffer.address)
    with registry.acquire(buffer.address, 8) as lease:
        settle(lambda address: cache.detect(address, 8), buffer.address)
        assert lease.valid
        buffer.free()
        assert not lease.valid
    assert cache.detect(buffer.address, 8).backend != "cuda"
    assert registry.try_acquire(buffer.address, 8) is None
    if kind != "ipc":
        neighbour.free()


@pytest.mark.parametrize("access", ["never", "taken_away"])
def test_the_unmap_of_a_chunk_without_access_is_seen(session, cache, ask, registry, access):
    chunk = session.map(rig.create(), *[rig.ON_DEVICE] * (access != "never"))
    settle(ask, chunk.address)
    if access == "taken_away":
        rig.grant(chunk.address, rig.ON_DEVICE, flags=0)
        settle(ask, chunk.address)
    chunk.free()
    assert cache.detect(chunk.address, 8).type is MemType.UNKNOWN
    assert registry.try_acquire(chunk.address, 8) is None


def test_a_thread_with_no_context_skips_checks_on_a_chunk(session, cache, ask):
    chunk = session.allocate("vmm", CHUNK)
    with ThreadPoolExecutor(1) as other:
        other.submit(settle, ask, chunk.address).result()
        assert other.submit(checks, cache, ask, chunk.address).result() == 0


def test_host_hits_skip_the_driver_and_see_a_pin_come_and_go(session, cache):
    address, nbytes, free = host_buffer(CHUNK)

    def detect(at):
        return cache.detect(at, 8).type

    time.sleep(SETTLING)  # an earlier test's threads may have entered the kernel
    for _ in range(2):
        settle(detect, address)
        assert (checks(cache, detect, address), detect(address)) == (0, MemType.HOST)
        pin = session.pin(address, nbytes // 2)
        settle(detect, address)
        assert (checks(cache, detect, address), detect(address)) == (0, MemType.PINNED)
        pin.free()
    free()


def test_a_host_answer_is_noted_for_its_address_only(session, cache):
    address, _, free = host_buffer(CHUNK)
    pin = session.pin(address + 100, 50)
    settle(lambda at: cache.detect(at, 8), address)
    assert cache.detect(address, 8).type is MemType.HOST
    assert cache.detect(address + 100, 8).type is MemType.PINNED
    pin.free()
    free()


def reserve_where_host_memory_was(cache, nbytes):
    """Reserves an address that the cache last saw as host memory.

    The driver may reserve another address than the one asked for, so this tries several.
    """
    for _ in range(10):
        with mmap.mmap(-1, 3 * nbytes) as room:
            address = (rig.address_of(room) // nbytes + 1) * nbytes
        map_host(address, CHUNK)
        time.sleep(SETTLING)
        settle(lambda at: cache.detect(at, 8), address)
        assert checks(cache, lambda at: cache.detect(at, 8), address) == 0
        unmap(address, CHUNK)
        reserved = int(call("cuMemAddressReserve", nbytes, 0, address, 0))
        if reserved == address:
            return address
        call("cuMemAddressFree", reserved, nbytes)
    pytest.fail("the driver never reserved the address that was asked for")


def test_a_chunk_that_is_mapped_where_host_memory_was_is_seen(session, cache):
    """Neither cuMemAddressReserve nor cuMemMap makes an ioctl."""
    handle, nbytes = rig.create(), 16 * CHUNK
    address = reserve_where_host_memory_was(cache, nbytes)
    assert cache.detect(address, 8).type is not MemType.DEVICE
    call("cuMemMap", address, CHUNK, 0, handle, 0)
    assert cache.detect(address, 8).type is MemType.DEVICE
    call("cuMemUnmap", address, CHUNK)
    call("cuMemAddressFree", address, nbytes)
    call("cuMemRelease", handle)


def test_asking_while_another_thread_pins_does_not_leave_the_old_answer(session, cache):
    address, nbytes, free = host_buffer(1 << 16)
    stale, done = 0, []

    def keep_asking():
        while not done:
            cache.detect(address, 8)
            os.sched_yield()

    with ThreadPoolExecutor(1) as other:
        asking = other.submit(keep_asking)
        try:
            for _ in range(200):
                pin = session.pin(address, nbytes)
                stale += cache.detect(address, 8).type is not MemType.PINNED
                pin.free()
        finally:
            done.append(True)
    asking.result()
    free()
    assert stale <= 2  # a thread that stalls for 20 ms inside the pin is a known limit


def test_room_in_a_block_of_pinned_memory_is_not_noted_as_host(session, cache):
    neighbour, first = session.allocate("pinned", 1000), session.allocate("pinned", 1000)
    first.free()
    settle(lambda at: cache.detect(at, 8), first.address)
    assert cache.detect(first.address, 8).type is MemType.HOST
    second = session.allocate("pinned", 1000)
    assert second.address == first.address
    assert cache.detect(first.address, 8).type is MemType.PINNED
    second.free()
    neighbour.free()


@pytest.mark.standin
@pytest.mark.parametrize("look", ["valid", "guard", "sweep", "other_chunk"])
def test_only_an_address_that_was_asked_about_is_noted(session, cache, registry, look):
    """Each look happens inside cuMemUnmap, while the driver still reports the unmapped chunk."""
    first, second = (session.allocate("vmm", CHUNK) for _ in range(2))
    lease, guard = registry.acquire(first.address, 2 * CHUNK), cache.guard(second.address, 8)
    looks = {
        "valid": lambda: lease.valid,
        "guard": lambda: guard.valid,
        "sweep": lambda: registry.stats().regions == 1,
        "other_chunk": lambda: registry.acquire(first.address, 8).release() is None,
    }
    seen = []
    with standin.after_last_ioctl(lambda: seen.append(looks[look]())):
        second.free()
    assert seen == [True]
    assert cache.detect(second.address, 8).type is MemType.UNKNOWN
    assert not lease.valid
    assert not guard.valid
    assert registry.try_acquire(second.address, 8) is None
    lease.release()


@pytest.mark.standin
def test_sweeps_leave_the_driver_alone_while_the_count_stands_still(session, registry):
    buffers = [session.allocate("plain", CHUNK) for _ in range(20)]
    for _ in range(200):
        for buffer in buffers:
            registry.acquire(buffer.address, 8).release()
    before = standin.calls("cuPointerGetAttributes")
    for _ in range(5000):
        registry.acquire(buffers[0].address, 8).release()
    assert standin.calls("cuPointerGetAttributes") == before
    for buffer in buffers:
        buffer.free()


@pytest.mark.parametrize(("kind", "nbytes"), [("plain", CHUNK), ("plain", 1000), ("pool", CHUNK)])
def test_hits_on_other_memory_sweep_up_a_freed_region(session, cache, kind, nbytes):
    registrar, ended = DatingRegistrar(), []
    registrar.deregister = ended.append
    busy = session.allocate("plain", CHUNK)
    neighbour, doomed = (session.allocate(kind, nbytes) for _ in range(2))
    with Registry(registrar, cache) as registry:
        for buffer in (busy, doomed):
            settle(lambda at: registry.acquire(at, 8).release(), buffer.address)
        doomed.free()
        for _ in range(20_000):
            registry.acquire(busy.address, 8).release()
        assert len(ended) == 1
    busy.free()
    neighbour.free()


def test_stats_sweeps_all(session, registry):
    buffers = [session.allocate(kind, CHUNK) for kind in ("plain", "vmm", "pool")]
    for buffer in buffers:
        settle(lambda at: registry.acquire(at, 8).release(), buffer.address)
    assert registry.stats().regions == 3
    for buffer in buffers:
        buffer.free()
    assert registry.stats().regions == 0


@pytest.mark.parametrize("kind", ["vmm", "pool"])
def test_sweeps_stay_out_of_the_driver_during_a_run_of_frees(session, cache, kind):
    """The driver can crash if it is asked about memory that another thread is unmapping."""
    registrar, ended = DatingRegistrar(), []
    registrar.deregister = ended.append
    doomed = session.allocate(kind, CHUNK)
    with Registry(registrar, cache) as registry, ThreadPoolExecutor(1) as other:
        other.submit(call, "cuCtxSetCurrent", call("cuCtxGetCurrent")).result()
        registry.acquire(doomed.address, 8).release()
        asked, deadline = [], time.monotonic() + 20
        while len(asked) < 20 and time.monotonic() < deadline:
            before, began = cache.stats().checks, time.monotonic()
            other.submit(lambda: call("cuMemFree", call("cuMemAlloc", CHUNK))).result()
            registry._take_turn(True)  # as the registry's own thread does
            if time.monotonic() - began < 0.002:
                asked.append(cache.stats().checks - before)
        assert asked == [0] * 20
        other.submit(doomed.free).result()
        time.sleep(SETTLING)
        other.submit(enter_kernel).result()  # a poll for free memory holds up no sweep
        registry._take_turn(True)
        assert len(ended) == 1


def test_a_sweep_does_not_keep_the_answer_that_it_got_during_an_unmap(session, cache):
    registrar, ended = DatingRegistrar(), []
    registrar.deregister = ended.append
    doomed = session.allocate("vmm", CHUNK)
    with Registry(registrar, cache) as registry, ThreadPoolExecutor(1) as sweeper:
        settle(lambda at: registry.acquire(at, 8).release(), doomed.address)

        def sweep_while_the_unmap_is_held_up():
            for _ in range(3):
                time.sleep(0.005)
                sweeper.submit(registry._take_turn, True).result()

        with standin.after_last_ioctl(sweep_while_the_unmap_is_held_up):
            doomed.free()
        assert not ended
        registry._take_turn(True)
        assert len(ended) == 1


PRELUDE = """
import ctypes, os, memtype, registry
from memtype import MemType
from memtype._vendors.cuda import _ioctl, api
from tests.drivers.walk import DatingRegistrar
from tests.standins import cupti
cupti.install()

cache = memtype.default_cache()
leases = registry.Registry(DatingRegistrar())
rows = {row.name: row for row in cache.status() if row.kind == "source"}
assert cache.detect(b"host").type is MemType.HOST and not api.started()
api.start()
api.call("cuCtxSetCurrent", api.call("cuDevicePrimaryCtxRetain", 0))
address = int(api.call("cuMemAlloc", 2 << 20))

def checks():
    for count in (3, 50):
        before = cache.stats().checks
        for _ in range(count):
            assert cache.detect(address, 8).type is MemType.DEVICE
            leases.acquire(address, 8).release()
    return cache.stats().checks - before

def free_is_seen():
    api.call("cuMemFree", address)
    return cache.detect(address, 8).backend != "cuda" and not leases.try_acquire(address, 8)
"""


def test_it_starts_by_itself_before_cuda_does():
    run_python(PRELUDE + "assert rows['cuda_ioctl'].active and checks() == 0 and free_is_seen()")


@pytest.mark.parametrize("env", [{"MEMTYPE_HOOKS": "0"}, {"MEMTYPE_SOURCES": "none"}], ids=str)
def test_turned_off_it_hooks_nothing_and_hits_are_checked(env):
    code = """
assert checks() >= 100 and free_is_seen() and _ioctl.state() == "absent"
print(rows.get("cuda_ioctl"))
"""
    row = run_python(PRELUDE + code, env=env)
    assert ("MEMTYPE_HOOKS=0" in row) == ("MEMTYPE_HOOKS" in env)


def test_beside_cupti_small_blocks_skip_their_checks_too():
    code = """
assert rows["cuda_ioctl"].active and rows["cupti"].active
assert checks() == 0 and free_is_seen()
address = int(api.call("cuMemAlloc", 1000))
assert checks() == 0 and free_is_seen()
"""
    run_python(PRELUDE + code, env={"MEMTYPE_SOURCES": "auto,cupti"})


@pytest.mark.parametrize("then", ["checks() >= 100 and free_is_seen()", "free_is_seen()"])
def test_when_another_library_takes_the_slot_hits_are_checked_again(then):
    code = f"""
assert checks() == 0
(slot,) = _ioctl.find_slots(api.LIBRARY, "ioctl")
libc = ctypes.CDLL(None)
assert not libc.mprotect(ctypes.c_void_p(slot & -4096), 4096, 3)
ctypes.c_void_p.from_address(slot).value = ctypes.cast(libc.ioctl, ctypes.c_void_p).value
assert {then}
"""
    run_python(PRELUDE + code)


def test_when_another_library_takes_the_slot_of_mmap_no_more_checks_are_noted():
    code = """
assert checks() == 0
slot = (_ioctl.find_slots(api.LIBRARY, "mmap") or _ioctl.find_slots(api.LIBRARY, "mmap64"))[0]
libc = ctypes.CDLL(None)
assert not libc.mprotect(ctypes.c_void_p(slot & -4096), 4096, 3)
ctypes.c_void_p.from_address(slot).value = ctypes.cast(libc.mmap, ctypes.c_void_p).value
api.call("cuMemGetInfo")
assert checks() >= 100 and free_is_seen()
"""
    run_python(PRELUDE + code)


def test_a_forked_child_does_not_trust_its_parents_checks():
    code = """
assert checks() == 0
if not (child := os.fork()):
    os._exit(cache.detect(address, 8).backend == "cuda")
assert os.waitpid(child, 0)[1] == 0 and checks() == 0
"""
    run_python(PRELUDE + code)


@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 8])
@pytest.mark.parametrize(
    "kinds", [None, ["plain", "pinned", "pool", "vmm"]], ids=["every_kind", "common_kinds"]
)
def test_random_steps_give_no_wrong_answer_and_no_stale_lease(cache, registry, kinds, threads):
    steps = 50_000 if standin.has_real_gpu() else 8000
    counts = walk(cache, rig, steps, threads, kinds, registry)
    stats, leases = cache.stats(), registry.stats()
    print(dict(counts), f"{stats.hits=} {stats.checks=} {stats.stale=} {leases.hits=}")
    assert stats.stale
    assert leases.hits
