"""With no lease or keep, a program runs as it would without `Mlock` and `GpuHost`."""

import ctypes.util
import mmap
import time

import numpy as np
import pytest

import memtype
from registry import RegistrationError, Registry
from registry.registrars import GpuHost, Mlock
from tests.helpers import PAGE, run_python
from tests.registrars import test_gpu_host, test_mlock
from tests.registrars.needs import lacking

BUFFERS = {
    "numpy": lambda: np.ones(3 * PAGE, np.uint8),
    "bytearray": lambda: bytearray(3 * PAGE),
    "mmap": lambda: mmap.mmap(-1, 3 * PAGE, flags=mmap.MAP_PRIVATE),
}


@pytest.fixture(params=["Mlock", "GpuHost"])
def wire(request):
    if request.param == "Mlock":
        return test_mlock.LockWire()
    request.getfixturevalue("context")
    return test_gpu_host.GpuWire()


@pytest.fixture(params=[False, True], ids=["foreground", "background"])
def reg(request, wire, cache):
    with Registry(wire.registrar, cache=cache, background=request.param) as reg:
        yield reg


@pytest.mark.parametrize("kind", BUFFERS)
def test_a_region_ends_with_its_last_lease(wire, reg, kind):
    buffer = BUFFERS[kind]()
    with reg.acquire(buffer) as whole:
        with reg.acquire(memoryview(buffer)[100:]) as view:
            has_its_own = kind == "mmap" and isinstance(wire.registrar, GpuHost)
            assert (view.region_id != whole.region_id) == has_its_own
        assert wire.holds(*memtype.extent(buffer))
    assert not wire.holds(*memtype.extent(buffer))


def test_a_batch_ends_its_regions_whether_it_is_released_or_fails(wire, cache):
    rows = np.ones((4, PAGE), np.uint8)
    slowly = {"background": True, "on_drop": lambda _: time.sleep(0.01)}
    with Registry(wire.registrar, cache=cache, **slowly) as reg:
        with reg.acquire_many(list(rows)):
            assert wire.holds(*memtype.extent(rows))
        assert not wire.holds(*memtype.extent(rows))
        with pytest.raises(RegistrationError):
            reg.acquire_many([*rows, (1 << 62, PAGE)])
        assert not wire.holds(*memtype.extent(rows))


def test_a_kept_buffer_is_registered_once_and_until_the_keep_ends(wire, reg):
    buffer = np.ones(3 * PAGE, np.uint8)
    with reg.keep(buffer):
        for _ in range(5):
            reg.acquire(buffer).release()
        assert wire.holds(*memtype.extent(buffer))
    assert not wire.holds(*memtype.extent(buffer))
    assert reg.stats().registrations == 1


@pytest.mark.usefixtures("context")
def test_the_blocks_of_a_kept_pool_share_one_pin(cache):
    pool = np.ones((100, 1000), np.uint8)
    with Registry(GpuHost(), cache=cache) as reg, reg.keep(pool):
        for block in pool[::2]:
            reg.acquire(block).release()
            assert test_gpu_host.through_the_gpu(*memtype.extent(pool)) == pool.tobytes()
        assert reg.stats().registrations == 1


def test_madvise_and_resize_work_after_a_lock(cache):
    buffer = mmap.mmap(-1, 8 * PAGE, flags=mmap.MAP_PRIVATE)
    buffer[:] = b"x" * len(buffer)
    with Registry(Mlock(), cache=cache) as reg:
        with memoryview(buffer)[PAGE : 3 * PAGE] as part:
            reg.acquire(part).release()
        buffer.madvise(mmap.MADV_DONTNEED)
        buffer.resize(64 * PAGE)
        assert buffer[:] == bytes(64 * PAGE)


TRIMS = {
    "c": "libc.malloc_trim(0)",
    "jemalloc": "libc.mallctl(b'arena.4096.purge', None, None, None, 0)",  # 4096: every arena
    "tcmalloc_minimal": "libc.MallocExtension_ReleaseFreeMemory()",
}


@pytest.mark.parametrize("allocator", TRIMS)
def test_256_mib_go_back_to_the_system_after_a_lock(allocator):
    if not (library := ctypes.util.find_library(allocator)):
        lacking(f"lib{allocator} is not installed")
    out = run_python(
        f"""
import ctypes
from registry import Registry
from registry.registrars import Mlock

def resident_mib():
    return int(open("/proc/self/status").read().partition("RssAnon:")[2].split()[0]) >> 10

libc, reg = ctypes.CDLL(None), Registry(Mlock())
# glibc keeps blocks of this size in its heap, and the last one stops it from lowering the top.
blocks = [bytearray(b'x') * (64 << 10) for _ in range(4097)]
for block in blocks[:-1]:
    reg.acquire(block).release()
before = resident_mib()
del block, blocks[:-1]
{TRIMS[allocator]}
print(before - resident_mib())
""",
        env={"LD_PRELOAD": library} if allocator != "c" else {},
    )
    assert int(out) >= 240


def stale_batches(reg, lease_the_copy):
    """Copies an array behind a busy stream and refills it at once, as a data loader does."""
    torch = pytest.importorskip("torch")
    batch, stale = np.zeros(1 << 18, np.float32), 0
    for number in range(20):
        batch[:] = number
        lease = reg.acquire(batch)
        if not lease_the_copy:
            lease.release()
        torch.cuda._sleep(20_000_000)
        on_gpu = torch.from_numpy(batch).to("cuda", non_blocking=True)
        if lease_the_copy:
            lease.release()
        batch[:] = -1
        stale += not bool((on_gpu == number).all())
    return stale


@pytest.mark.gpu
@pytest.mark.parametrize("lease_the_copy", [False, True])
def test_an_array_can_be_refilled_after_a_non_blocking_copy_once_its_lease_has_ended(
    cache, lease_the_copy
):
    with Registry(GpuHost(), cache=cache) as reg:
        assert stale_batches(reg, lease_the_copy) == 0
