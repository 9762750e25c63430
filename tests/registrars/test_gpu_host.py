import ctypes
import itertools
import mmap
import random
import sys
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from memtype import Cache, DriverError, MemInfo, MemType
from memtype._vendors.cuda import api, pinning
from memtype._vendors.cuda.api import call
from registry import Access, RegistrationError, Registry
from registry.registrars import GpuHost, _gpu_host
from tests.helpers import PAGE, libc, map_pages, run_python
from tests.registrars.contract import Contract, interrupted, scramble
from tests.registrars.gpu import allocated, attribute, identity, is_pinned, through_the_gpu
from tests.standins import cuda as standin

pytestmark = pytest.mark.usefixtures("context")
RW = Access.READ | Access.WRITE


class GpuWire:
    def __init__(self):
        self.registrar = GpuHost()

    def send(self, lease):
        assert is_pinned(lease.address) and is_pinned(lease.address + lease.nbytes - 1)
        return through_the_gpu(lease.address, lease.nbytes)

    def holds(self, address, nbytes):
        return any(map(is_pinned, range(address, address + nbytes, PAGE)))


@pytest.fixture
def wire():
    return GpuWire()


@pytest.fixture
def reg(wire, cache):
    with Registry(wire.registrar, cache=cache) as reg:
        yield reg


@pytest.mark.usefixtures("alone")
class TestContract(Contract):
    pass


def pin(address, nbytes, access=RW):
    """Pins a part of one array that spans all memory."""
    return GpuHost().register(address, nbytes, MemInfo(MemType.HOST, 0, 1 << 62), access)


def test_a_range_is_exact_to_the_byte(reg, pages):
    with reg.acquire(pages.address + 100, 200):
        edges = [is_pinned(pages.address + offset) for offset in (99, 100, 299, 300)]
        assert edges == [False, True, True, False]


def test_pinning_twice_shares_one_pin(reg):
    array = np.ones(PAGE)
    with reg.acquire(array) as first, reg.acquire(array) as second:
        assert first.region_id == second.region_id
    assert reg.stats().registrations == 1


def test_handles_come_and_go_and_each_pinned_stretch_can_be_copied_whole(pages, alone):
    scramble(pages)
    rng = random.Random(0)
    live = {}
    for _ in range(80):
        if live and rng.random() < 0.5:
            handle = rng.choice(list(live))
            GpuHost().deregister(handle)
            del live[handle]
        else:
            first = rng.randrange(15)
            last = min(16, first + rng.randrange(1, 6))
            live[pin(pages.address + first * 1000, (last - first) * 1000)] = range(first, last)
        pinned = {step for step in range(16) if is_pinned(pages.address + step * 1000)}
        assert pinned == set().union(*live.values())
        for first in pinned - {step + 1 for step in pinned}:
            steps = range(first, min(set(range(first, 17)) - pinned))
            expected = pages.read()[steps.start * 1000 : steps.stop * 1000]
            assert through_the_gpu(pages.address + steps.start * 1000, len(expected)) == expected
    for handle in live:
        GpuHost().deregister(handle)
    assert not GpuWire().holds(*pages.range)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (0, 2, 3, 1)])
def test_a_copy_runs_over_the_seams_of_four_touching_leases(reg, alone, order):
    pool = np.random.default_rng(0).integers(0, 256, (4, 10_000), np.uint8)
    leases = {row: reg.acquire(pool[row]) for row in order}
    assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()
    leases.pop(0).release()
    assert through_the_gpu(pool[1].ctypes.data, 30_000) == pool[1:].tobytes()
    for lease in leases.values():
        lease.release()


def test_separate_arrays_that_touch_have_a_pin_each(reg, alone, pages):
    low, high = [(ctypes.c_char * PAGE).from_address(pages.part(n, 8)[0]) for n in (0, 1)]
    with reg.acquire(low) as held:
        before = identity(held)
        with reg.acquire(high), reg.acquire(*pages.part(2, 3)), reg.acquire(*pages.part(3, 4)):
            starts = {attribute("RANGE_START_ADDR", pages.part(n, 8)[0]) for n in range(4)}
        assert identity(held) == before and len(starts) == 4


def test_beside_another_thread_a_neighbours_lease_leaves_a_pin_in_place(reg, other_thread):
    pool = np.ones((4, 10_000), np.uint8)
    with reg.acquire(pool[1]) as held:
        before = identity(held)
        other_thread.submit(lambda: reg.acquire(pool[0]).release()).result()
        reg.acquire_many([pool[2], pool[3]]).release()
        assert identity(held) == before


def test_beside_another_thread_a_pin_is_never_extended(reg, other_thread, monkeypatch):
    monkeypatch.setattr(_gpu_host, "PATIENCE", 0.01)
    pool = np.ones(40_000, np.uint8)
    with reg.acquire(pool[:20_000]) as held:
        before = identity(held)
        with pytest.raises(RegistrationError, match=r"reg\.keep"):
            reg.acquire(pool[10_000:])
        assert identity(held) == before and not is_pinned(pool[20_000:].ctypes.data)
    with reg.keep(pool), reg.acquire(pool[:20_000]), reg.acquire(pool[10_000:]):
        assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()


def test_a_lease_waits_for_another_threads_pin_to_end(reg, other_thread):
    pool = np.ones(40_000, np.uint8)
    held = reg.acquire(pool[:20_000])
    before = identity(held)
    waiting = other_thread.submit(reg.acquire, pool[10_000:])
    assert not wait([waiting], 0.05).done and identity(held) == before
    held.release()
    with waiting.result() as lease:
        assert through_the_gpu(lease.address, lease.nbytes) == pool[10_000:].tobytes()


def test_beside_another_thread_the_rows_of_a_batch_may_overlap(reg, other_thread):
    pool = np.ones(40_000, np.uint8)
    with reg.acquire_many([pool[:100], pool[10_000:], pool[:20_000]]):
        assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()


@pytest.mark.parametrize(("max_bytes", "split"), [(0, False), (15_000, False), (None, True)])
def test_nothing_cuts_a_batchs_pin_short(cache, other_thread, max_bytes, split):
    pool = np.ones(8 * PAGE, np.uint8)
    if split:  # cuts the array's mapping in three
        middle = (pool.ctypes.data // PAGE + 4) * PAGE
        assert libc.madvise(middle, PAGE, mmap.MADV_DONTDUMP) == 0
    with (
        Registry(GpuHost(), cache=cache, max_bytes=max_bytes) as reg,
        reg.acquire_many(np.array_split(pool, 3)),
    ):
        assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()


def test_beside_another_thread_a_range_inside_a_pin_shares_it(pages, other_thread):
    outer = pin(*pages.range)
    before = identity(outer)
    inner = pin(*pages.part(2, 4))
    GpuHost().deregister(outer)
    assert identity(inner) == before
    GpuHost().deregister(inner)
    assert not GpuWire().holds(*pages.range)


def test_a_joined_pin_stays_whole_once_its_leases_may_be_with_other_threads(reg, alone):
    pool = np.ones((4, 10_000), np.uint8)
    *leases, last = [reg.acquire(row) for row in pool]
    before = identity(last)
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda lease: lease.release(), leases))
        assert identity(last) == before
        last.release()
        assert not GpuWire().holds(pool.ctypes.data, pool.nbytes)


def test_new_pages_under_a_held_pin_are_pinned_anew(pages, alone):
    with Registry(GpuHost()) as reg, reg.acquire(*pages.range) as old:
        before = identity(old)
        pages.map_over()
        pages.fill(b"n")
        with reg.acquire(*pages.part(1, 3)) as new:
            assert identity(new) != before
            assert through_the_gpu(new.address, new.nbytes) == b"n" * new.nbytes


def test_read_only_memory_does_not_join_the_writable_memory_that_it_touches(pages, alone):
    assert libc.mprotect(*pages.part(4, 8), mmap.PROT_READ) == 0
    parts = [pages.part(first, first + 2) for first in (0, 2, 4, 6)]
    handles = [pin(*part, Access.READ) for part in parts]
    starts = [attribute("RANGE_START_ADDR", address) for address, _ in parts]
    for handle in handles:
        GpuHost().deregister(handle)
    assert starts == [parts[0][0]] * 2 + [parts[2][0]] * 2


def test_a_batch_of_touching_rows_is_pinned_and_unpinned_in_one_call(reg, monkeypatch):
    calls = []

    def counted(name):
        real = getattr(pinning, name)
        return lambda *arguments: calls.append(name) or real(*arguments)

    for name in ("pin", "unpin"):
        monkeypatch.setattr(pinning, name, counted(name))
    pool = np.ones((1002, 32), np.uint8)
    with reg.acquire_many(list(pool[1:-1])):
        assert through_the_gpu(pool[1].ctypes.data, 32_000) == pool[1:-1].tobytes()
        assert not is_pinned(pool[0].ctypes.data) and not is_pinned(pool[-1].ctypes.data)
    assert calls == ["pin", "unpin"] and not is_pinned(pool[1].ctypes.data)


def test_a_pin_that_fails_leaves_its_neighbours_as_they_were(pages, alone):
    held = pin(*pages.part(0, 1))
    libc.munmap(*pages.part(6, 7))
    with pytest.raises(DriverError, match="unmapped"):
        pin(*pages.part(1, 8))
    assert [is_pinned(pages.part(page, 8)[0]) for page in (0, 1, 3, 5)] == [True] + [False] * 3
    GpuHost().deregister(held)


@pytest.mark.parametrize("theirs", [(0, 8), (0, 3), (3, 4), (4, 8)])
def test_a_foreign_pin_is_never_undone(reg, pages, theirs):
    address, nbytes = pages.part(*theirs)
    call("cuMemHostRegister", address, nbytes, 0)
    identity = attribute("BUFFER_ID", address)
    with reg.acquire(*pages.part(2, 6)):
        pass
    reg.close()
    assert attribute("BUFFER_ID", address) == identity
    call("cuMemHostUnregister", address)
    assert not GpuWire().holds(*pages.range)


def test_a_range_between_our_pin_and_a_foreign_one_harms_neither(pages, alone):
    ours = pin(*pages.part(0, 3))
    call("cuMemHostRegister", *pages.part(5, 8), 0)
    GpuHost().deregister(pin(*pages.part(2, 6)))
    assert is_pinned(pages.address)
    GpuHost().deregister(ours)
    call("cuMemHostUnregister", pages.part(5, 8)[0])
    assert not GpuWire().holds(*pages.range)


def test_memory_allocated_pinned_is_taken_as_it_is(reg):
    address = int(call("cuMemHostAlloc", PAGE, 0))
    reg.acquire(address, PAGE).release()
    reg.close()
    assert is_pinned(address)
    call("cuMemFreeHost", address)


def test_a_bare_address_is_not_cached(reg, pages):
    reg.acquire(*pages.range).release()
    assert not is_pinned(pages.address)


def test_the_successor_of_a_dropped_array_sends_its_own_bytes(wire, reg):
    for byte in range(6):
        array = np.full(33 << 20, byte, np.uint8)
        with reg.acquire(array):
            assert through_the_gpu(array.ctypes.data, PAGE) == bytes([byte]) * PAGE
        del array


def test_pages_that_cannot_be_watched_are_pinned_anew_under_a_held_pin(pages, alone):
    old = pin(*pages.range)
    identity = attribute("BUFFER_ID", pages.address)
    pages.map_over()
    pages.fill(b"n")
    new = pin(*pages.range)
    assert attribute("BUFFER_ID", pages.address) != identity
    assert through_the_gpu(*pages.range) == b"n" * pages.nbytes
    for handle in (old, new):
        GpuHost().deregister(handle)
    with pytest.raises(ValueError, match="not registered"):
        GpuHost().deregister(new)


def test_read_only_memory_is_copied(reg, pages):
    map_pages(pages.nbytes, at=pages.address, prot=mmap.PROT_READ)
    with reg.acquire(*pages.range, access=Access.READ):
        assert through_the_gpu(*pages.range) == bytes(pages.nbytes)


def test_device_memory_is_refused(reg):
    with allocated(PAGE) as address, pytest.raises(RegistrationError, match="DEVICE"):
        reg.acquire(address, PAGE)


def test_a_thread_without_a_context_is_left_without(reg, pages, other_thread):
    def work():
        with reg.acquire(*pages.range):
            assert is_pinned(pages.address)
        return int(call("cuCtxGetCurrent"))

    assert not other_thread.submit(work).result()


def test_a_graph_capture_survives_a_pin(reg, pages):
    stream = call("cuStreamCreate", 1)
    mode = api.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    call("cuStreamBeginCapture", stream, mode)
    with reg.acquire(*pages.range):
        pinned = is_pinned(pages.address)
    graph = call("cuStreamEndCapture", stream)  # raises if the capture was broken
    call("cuGraphDestroy", graph)
    call("cuStreamDestroy", stream)
    assert pinned


@pytest.mark.standin
def test_running_out_evicts_idle_pins(reg):
    first, second = np.ones(PAGE), np.ones(PAGE)
    reg.keep(first)
    reg.acquire(first).release()
    assert is_pinned(first.ctypes.data)
    with standin.failing("cuMemHostRegister", api.OUT_OF_MEMORY, times=1), reg.acquire(second):
        assert is_pinned(second.ctypes.data)
    assert not is_pinned(first.ctypes.data)


@pytest.mark.standin
def test_a_failed_pin_leaves_the_one_that_it_overlaps(pages, alone):
    held = pin(*pages.part(0, 4))
    with standin.failing("cuMemHostRegister", api.OUT_OF_MEMORY, 1), pytest.raises(MemoryError):
        pin(*pages.part(2, 8))
    assert is_pinned(pages.address) and not is_pinned(pages.part(4, 5)[0])
    GpuHost().deregister(held)


@pytest.mark.filterwarnings("ignore:Exception ignored (in|while closing).*generator")
@pytest.mark.parametrize("neighbour", ["none", "ours", "foreign"])
def test_an_interrupt_anywhere_leaves_nothing_pinned(pages, alone, neighbour):
    registrar, info = GpuHost(), MemInfo(MemType.HOST)

    def work():
        registrar.deregister(registrar.register(*pages.part(0, 4), info, RW))

    leaks = 0
    for number in itertools.count():
        if neighbour == "foreign":
            call("cuMemHostRegister", *pages.part(0, 2), 0)
        held = pin(*pages.part(2, 8)) if neighbour == "ours" else None
        reached = interrupted(number, KeyboardInterrupt, work)
        if held:
            registrar.deregister(held)
        if neighbour == "foreign":
            call("cuMemHostUnregister", pages.address)  # raises if it has been undone
        leaks += GpuWire().holds(*pages.range)
        # Only as `deregister` begins can nothing be done. A registry holds signals back there.
        for handle in [each for each in registrar._pins.live if each.address == pages.address]:
            registrar.deregister(handle)
        assert not GpuWire().holds(*pages.range)
        if not reached:
            break
    assert number > 30 and leaks <= 1


@pytest.mark.timeout(60, method="thread")
def test_a_finalizer_may_end_the_pin_that_its_thread_waits_for(pages, other_thread, monkeypatch):
    monkeypatch.setattr(_gpu_host, "PATIENCE", 0.01)

    def profile(frame, event, _):
        if held and not next(countdown):
            GpuHost().deregister(held.pop())

    for number in itertools.count():
        held, countdown = [pin(*pages.part(0, 4))], itertools.count(-number)
        sys.setprofile(profile)
        try:
            GpuHost().deregister(pin(*pages.part(2, 6)))
        except RegistrationError:
            break
        finally:
            sys.setprofile(None)
    for handle in held:
        GpuHost().deregister(handle)
    assert number > 30 and not GpuWire().holds(*pages.range)


def test_a_registrar_outlasts_the_cache_of_one_of_its_registries(wire, reg):
    with Cache() as other:
        Registry(wire.registrar, cache=other).close()
    array = np.ones(PAGE)
    with reg.acquire(array):
        assert is_pinned(array.ctypes.data)


def test_bad_arguments():
    with pytest.raises(ValueError, match="backend"):
        GpuHost("metal")
    with pytest.raises(ValueError, match="device"):
        GpuHost(device=-1)


def test_without_a_gpu_package_the_error_names_it():
    out = run_python("""
import sys
sys.modules["cuda"] = None
from memtype import UnavailableError
from registry.registrars import GpuHost
try:
    GpuHost("cuda")
except UnavailableError as error:
    print(error)
""")
    assert "memtype[cuda]" in out


@pytest.mark.gpu
def test_a_naive_pin_sends_old_bytes(pages):
    call("cuMemHostRegister", *pages.range, 0)
    pages.munmap_and_mmap()
    pages.fill(b"b")
    sent = through_the_gpu(*pages.range)
    call("cuMemHostUnregister", pages.address)
    assert sent == b"a" * pages.nbytes


@pytest.mark.gpu
def test_a_copy_in_flight_survives_an_overlapping_pin(reg, alone):
    torch = pytest.importorskip("torch")
    host = torch.arange(1 << 22)
    first = host[: 3 << 20]
    with reg.acquire(first):
        torch.cuda._sleep(200_000_000)
        on_gpu = first.to("cuda", non_blocking=True)
        reg.acquire(host[2 << 20 :]).release()
        assert torch.equal(on_gpu.cpu(), first)


@pytest.mark.gpu
def test_threads_copy_their_own_rows_of_one_pool(reg):
    torch = pytest.importorskip("torch")
    pool = torch.zeros(4, 1 << 20, dtype=torch.int32)

    def wrong_copies(row):
        wrong = 0
        with torch.cuda.stream(torch.cuda.Stream()):
            for number in range(100):
                pool[row] = number
                with reg.acquire(pool[row]):
                    on_gpu = pool[row].to("cuda", non_blocking=True) + 1
                    pool[row].copy_(on_gpu, non_blocking=True)
                    torch.cuda.current_stream().synchronize()
                wrong += not (pool[row] == number + 1).all()
        return wrong

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(wrong_copies, range(4))) == [0] * 4


@pytest.mark.gpu
def test_threads_copy_overlapping_windows_of_one_pool(reg):
    torch = pytest.importorskip("torch")
    pool = torch.arange(5 << 18, dtype=torch.int32)

    def wrong_copies(thread):
        rng, wrong = random.Random(thread), 0
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(100):
                first = rng.randrange(4)
                window = pool[first << 18 : (first + rng.randrange(1, 3)) << 18]
                with reg.acquire(window):
                    for _ in range(5):
                        wrong += not window.to("cuda", non_blocking=True).cpu().equal(window)
        return wrong

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(wrong_copies, range(4))) == [0] * 4
    assert not pool.is_pinned()


@pytest.mark.gpu
def test_torch_works_after_every_kind_of_pin(reg):
    torch = pytest.importorskip("torch")
    for number in range(3):
        plain, theirs = torch.full((1 << 20,), number), torch.full((999,), number).pin_memory()
        parts = [plain[:600_000], plain[:600_000], plain[500_000:], theirs]
        with reg.acquire_many(parts):
            for part in parts:
                assert part.is_pinned()
                assert part.cuda().sum().item() == number * len(part)
        assert plain.cuda().sum().item() == number << 20
    reg.close()
    assert theirs.is_pinned() and not plain.is_pinned()
