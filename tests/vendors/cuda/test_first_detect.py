"""The first detect of a common allocation needs no Python, and no query holds up other threads."""

import pytest

from memtype._vendors.cuda import api
from memtype._vendors.cuda import driver as cuda
from tests.drivers.rigs import cuda as rig
from tests.drivers.rigs.cuda import CHUNK
from tests.helpers import run_python

pytest.importorskip("cuda.bindings")

COMMON = ["plain", "pitched", "managed", "pool", "pool_fd"]
SIZES = [1000, CHUNK - 4096, CHUNK, CHUNK + 4096]


@pytest.fixture
def queries(monkeypatch):
    """The addresses that Python's driver has been asked about."""
    asked, query = [], cuda._Cuda.query
    monkeypatch.setattr(cuda._Cuda, "query", lambda self, at: asked.append(at) or query(self, at))
    return asked


@pytest.mark.parametrize("kind", COMMON)
def test_python_is_asked_only_about_the_first_of_a_kind(session, cache, queries, kind):
    for nbytes in range(5000, 5020):
        buffer = session.allocate(kind, nbytes)
        info = cache.detect(buffer.address + 100, 8)
        buffer.free()
        assert (info.type, info.base, info.size) == (rig.KINDS[kind].type, *buffer[:2])
    stats = cache.stats()
    assert len(queries) == 1
    assert stats.driver_calls == 20
    assert stats.by_driver == {"cuda": {"hits": 0, "misses": 20}}
    assert stats.by_type == {info.type.name: {"hits": 0, "misses": 20}}


def test_python_is_asked_only_about_the_first_chunk_and_those_without_access(cache, queries):
    start = int(api.call("cuMemAddressReserve", 8 * CHUNK, 0, 0, 0))
    chunks = range(start, start + 8 * CHUNK, CHUNK)
    closed = chunks[0], chunks[5]
    for at in chunks:
        api.call("cuMemMap", at, CHUNK, 0, handle := rig.create(shareable=True), 0)
        api.call("cuMemRelease", handle)
        if at not in closed:
            rig.grant(at, rig.ON_DEVICE)
    answers = [cache.detect(at + 100, 8) for at in chunks]
    assert queries == [chunks[n] + 100 for n in (0, 1, 5)]
    assert answers == [cuda.load().query(at) for at in chunks]
    for at in chunks:
        api.call("cuMemUnmap", at, CHUNK)
        assert cache.detect(at + 100, 8).type.name == "UNKNOWN"
    api.call("cuMemAddressFree", start, 8 * CHUNK)


def test_each_kind_gets_pythons_answer_after_all_others_have_been_seen(session, cache):
    driver = cuda.load()
    for kind in [*rig.KINDS] * 2:
        for nbytes in SIZES:
            buffer = session.allocate(kind, nbytes)
            answers = cache.detect(buffer.address, 8), driver.query(buffer.address)
            buffer.free()
            assert answers[0] == answers[1], kind


@pytest.mark.standin
def test_a_graphs_allocation_does_not_teach_what_a_chunk_is(session, cache):
    """The two have the same signature."""
    graph = session.allocate("graph", CHUNK)
    handle, address = rig.create(), int(api.call("cuMemAddressReserve", CHUNK, 0, 0, 0))
    api.call("cuMemMap", address, CHUNK, 0, handle, 0)
    origins = [cache.detect(at, 8).origin.name for at in (graph.address, address)]
    api.call("cuMemUnmap", address, CHUNK)
    api.call("cuMemRelease", handle)
    api.call("cuMemAddressFree", address, CHUNK)
    graph.free()
    assert origins == ["POOL", "VMM"]


def test_a_small_block_stays_checked_after_a_large_one_was_seen(session, cache):
    for nbytes in [*reversed(SIZES)] * 2:
        buffer = session.allocate("plain", nbytes)
        for count in (3, 10):
            before = cache.stats().checks
            for _ in range(count):
                cache.detect(buffer.address, 8)
        assert cache.stats().checks - before == (10 if nbytes < CHUNK else 0)
        buffer.free()


def test_a_guard_on_an_allocation_that_only_c_has_seen(session, cache, queries):
    for _ in range(2):
        buffer = session.allocate("pool", 1000)
        guard = cache.guard(buffer.address, 1000)
        assert guard.valid
        buffer.free()
        assert not guard.valid
    assert len(queries) == 1


@pytest.mark.parametrize("slot", ["counted", "bypassed"])
@pytest.mark.parametrize("buffer", ["data", "address, 8"])
def test_host_hits_before_cuda_starts_are_not_checked_and_see_a_later_pin(buffer, slot):
    run_python(f"""
import ctypes, mmap, memtype
from memtype._vendors.cuda import _ioctl, api
cache, data = memtype.Cache(drivers=["cuda", "host"]), mmap.mmap(-1, 4096, mmap.MAP_PRIVATE)
address, libc = memtype.extent(data)[0], ctypes.CDLL(None)
cache.detect({buffer})
if {slot == "bypassed"}:
    for name in ("ioctl", "mmap", "mmap64"):
        for slot in _ioctl.find_slots(api.LIBRARY, name):
            assert not libc.mprotect(ctypes.c_void_p(slot & -4096), 4096, 3)
            real = ctypes.cast(getattr(libc, name), ctypes.c_void_p)
            ctypes.c_void_p.from_address(slot).value = real.value
checks = cache.stats().checks
assert not api.started()
assert {{cache.detect({buffer}).type.name for _ in range(100)}} == {{"HOST"}}
assert cache.stats().checks == checks
with api.primary_context(0):
    api.call("cuMemHostRegister", address, 4096, 0)
assert cache.detect({buffer}).type.name == "PINNED"
""")


@pytest.mark.standin
def test_python_runs_while_a_query_waits_for_a_pin():
    """The pin keeps the driver's lock until a timer fires, which it cannot without the GIL."""
    run_python("""
import ctypes, faulthandler, mmap, threading
import memtype, registry
from memtype._vendors.cuda import _ioctl, api
from tests.drivers.walk import DatingRegistrar
faulthandler.dump_traceback_later(30, exit=True)
in_kernel, may_return = threading.Event(), threading.Event()
may_return.set()

@ctypes.CFUNCTYPE(ctypes.c_int)
def slow_ioctl():
    in_kernel.set()
    return may_return.wait()

api.driver()
(slot,) = _ioctl.find_slots(api.LIBRARY, "ioctl")
assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(slot & -4096), 4096, 3)
ctypes.c_void_p.from_address(slot).value = ctypes.cast(slow_ioctl, ctypes.c_void_p).value

def pin():
    with api.primary_context(0):
        api.call("cuMemHostRegister", host, 1, 0)

api.start()
api.call("cuCtxSetCurrent", api.call("cuDevicePrimaryCtxRetain", 0))
pages, leases = mmap.mmap(-1, 4096), registry.Registry(DatingRegistrar())
host = memtype.extent(pages)[0]
seen, new, unregistered = (int(api.call("cuMemAlloc", 1000)) for _ in range(3))
stream = api.call("cuStreamCreate", 1)
lease, guard = leases.acquire(seen, 8, wait=stream), memtype.default_cache().guard(seen, 8)
large = int(api.call("cuMemAlloc", 2 << 20))
memtype.default_cache().record(large, 8, memtype.detect(large, 8))
leases.acquire(large, 8)
for ask in [
    lambda: memtype.detect(seen, 8).type is memtype.MemType.DEVICE,
    lambda: memtype.detect(new, 8).type is memtype.MemType.DEVICE,
    lambda: memtype.detect(b"host").type is memtype.MemType.HOST,
    lambda: leases.acquire(seen, 8).valid,
    lambda: leases.acquire(unregistered, 8).valid,
    lambda: leases.acquire(large, 8, wait=stream).valid,
    lambda: lease.valid,
    lambda: guard.valid,
]:
    in_kernel.clear()
    may_return.clear()
    (pinning := threading.Thread(target=pin)).start()
    in_kernel.wait()
    threading.Timer(0.02, may_return.set).start()
    assert ask()
    pinning.join()
    # Not beside `ask`: slow_ioctl needs the GIL under the driver's lock, as no real call does.
    api.call("cuMemHostUnregister", host)
""")
