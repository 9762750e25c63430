import gc
import mmap
import os
import platform
import random
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from memtype import MemInfo, MemType, UnavailableError
from registry import Access, RegistrationError, Registry
from registry.registrars import IoUring
from tests.helpers import FULL, PAGE, map_pages, memfd_create, run_python
from tests.registrars.contract import Contract
from tests.registrars.memory import REPLACEMENTS, Pages
from tests.registrars.ring import SINGLE_ISSUER, Ring, RingWire

HOST = MemInfo(MemType.HOST)


@pytest.fixture
def ring():
    ring = Ring()
    yield ring
    ring.close()


@pytest.fixture
def wire(ring):
    with IoUring(ring) as registrar:
        yield RingWire(registrar, ring)


@pytest.fixture
def reg(wire, cache):
    with Registry(wire.registrar, cache=cache) as reg:
        yield reg


class TestContract(Contract):
    pass


@pytest.mark.parametrize("replace", REPLACEMENTS)
def test_a_dict_sends_stale_bytes_where_the_registry_does_not(wire, ring, reg, pages, replace):
    naive = {pages.range: wire.registrar.register(*pages.range, HOST, Access.READ)}
    reg.acquire(*pages.range).release()
    getattr(pages, replace)()
    pages.fill(b"b")
    assert ring.send(naive[pages.range], *pages.range) == b"a" * pages.nbytes
    with reg.acquire(*pages.range) as lease:
        assert wire.send(lease) == b"b" * pages.nbytes


def test_bytes_are_received_into_the_new_pages(ring, reg, pages):
    for byte in (b"x", b"y"):
        with reg.acquire(*pages.range) as lease:
            ring.receive(lease.handle, lease.address, byte * pages.nbytes)
        assert pages.read() == byte * pages.nbytes
        pages.map_over()


def churn(send, rounds, seed):
    """Allocates, fills, sends and frees. Returns how many bytes arrived wrong."""
    rng = random.Random(seed)
    wrong = 0
    for number in range(rounds):
        nbytes = rng.choice((1, 2, 3, 8)) * PAGE
        route = rng.randrange(8)
        if route == 0:  # malloc: a heap that grows and is trimmed
            mapping, array = None, np.empty(rng.choice((nbytes, 40 * PAGE)) // 8, np.uint64)
        else:
            mapping = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
            array = np.frombuffer(mapping, np.uint64)
        for again in range(2 if route < 3 else 1):
            if again and route == 1:
                mapping.madvise(mmap.MADV_DONTNEED)
            array[:] = seed << 40 | number << 1 | again
            sent = np.frombuffer(send(array), np.uint8)
            wrong += np.count_nonzero(sent != array.view(np.uint8))
        del array, mapping
    return wrong


def test_the_churn_catches_a_dict(wire, ring):
    naive = {}

    def send(array):
        key = array.ctypes.data, array.nbytes
        if key not in naive:
            naive[key] = wire.registrar.register(*key, HOST, Access.READ)
        return ring.send(naive[key], *key)

    assert churn(send, 50, seed=1) > 0


@pytest.mark.slow
@pytest.mark.usefixtures("watched")
def test_four_threads_that_churn_send_no_wrong_byte(wire, reg):
    rounds = 100_000 if FULL else 10_000

    def send(array):
        with reg.acquire(array) as lease:
            return wire.send(lease)

    with ThreadPoolExecutor(4) as pool:
        assert sum(pool.map(lambda seed: churn(send, rounds // 4, seed), range(1, 5))) == 0
    reg.close()
    stats = reg.stats()
    assert stats.hits > rounds // 10
    assert stats.invalidations > rounds // 10
    assert stats.deregistrations == stats.registrations
    assert not wire.holds(0, 1 << 64)
    print(stats.hits, "hits,", stats.registrations, "registrations")


@pytest.mark.parametrize("move", ["share_memory_", "resize"])
def test_a_tensor_that_moves_leaves_no_registration_behind(wire, reg, move):
    torch = pytest.importorskip("torch")
    nbytes = 40 << 20  # malloc always maps so large a block, and unmaps it when freed
    tensor = torch.ones(nbytes, dtype=torch.uint8)
    address = tensor.data_ptr()
    with reg.acquire(tensor[:PAGE]) as old:
        tensor.share_memory_() if move == "share_memory_" else tensor.untyped_storage().resize_(0)
        successor = torch.full((nbytes,), 2, dtype=torch.uint8)
        if successor.data_ptr() != address:
            pytest.skip("the allocator did not reuse the address")
        with reg.acquire(successor[:PAGE]) as lease:
            assert lease.region_id != old.region_id
            assert wire.send(lease) == b"\2" * PAGE


NO_HOOKS = {"MEMTYPE_HOOKS": "0"}
WITHOUT_USERFAULTFD = """
from tests.seccomp import refuse_userfaultfd
refuse_userfaultfd()

from registry import Registry
from registry.registrars import IoUring
from tests.registrars.ring import Ring
from tests.registrars.test_io_uring import churn, np

ring = Ring()
reg = Registry(IoUring(ring))

def send(buffer):
    with reg.acquire(buffer) as lease:
        return ring.send(lease.handle, lease.address, lease.nbytes)
"""


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the hooks are automatic only there")
@pytest.mark.usefixtures("ring")
def test_without_userfaultfd_the_hooks_still_give_hits():
    code = WITHOUT_USERFAULTFD + "print(churn(send, 500, seed=1), reg.stats().hits)"
    wrong, hits = map(int, run_python(code).split())
    assert wrong == 0
    assert hits > 50


@pytest.mark.usefixtures("ring")
def test_without_any_source_nothing_is_stale_and_the_reason_is_shown():
    out = run_python(
        WITHOUT_USERFAULTFD
        + """
print(churn(send, 500, seed=1), reg.stats().hits, reg.stats().regions)
print(*reg.stats().uncached_reasons)
""",
        env=NO_HOOKS,
    )
    counts, reasons = out.splitlines()
    assert counts == "0 0 0"
    assert "userfaultfd" in reasons


@pytest.mark.usefixtures("ring")
@pytest.mark.parametrize("kind", ["array", "tensor"])
def test_without_any_source_a_kept_buffer_is_registered_once(kind):
    make = "buffer = array = np.zeros(5000, np.uint32)"
    if kind == "tensor":
        pytest.importorskip("torch")
        make = "import torch; buffer = torch.zeros(5000).share_memory_(); array = buffer.numpy()"
    out = run_python(
        f"""{WITHOUT_USERFAULTFD}
{make}
kept = reg.keep(buffer)
for number in range(1000):
    array[:] = number
    assert send(buffer) == array.tobytes()
print(reg.stats().registrations)
kept.release()
""",
        env=NO_HOOKS,
    )
    assert out.split() == ["1"]


@pytest.mark.usefixtures("watched")
def test_a_full_table_evicts_idle_regions_and_never_held_ones(ring, cache):
    pages = Pages(8)
    with IoUring(ring, slots=2) as registrar, Registry(registrar, cache=cache) as reg:
        with reg.acquire(*pages.part(0, 1)) as held:
            for first in (2, 4, 6):
                reg.acquire(*pages.part(first, first + 1)).release()
            with reg.acquire(*pages.part(2, 3)), pytest.raises(RegistrationError, match="All 2"):
                reg.acquire(*pages.part(4, 5))
            assert ring.send(held.handle, held.address, PAGE) == b"a" * PAGE
        assert reg.stats().evictions == 3
    pages.close()


@pytest.mark.usefixtures("ring")
def test_the_memlock_limit_evicts_and_then_is_named():
    out = run_python("""
import os, resource
from registry import RegistrationError, Registry
from registry.registrars import IoUring
from tests.helpers import PAGE
from tests.registrars.memory import Pages
import memtype

pages = [Pages((1 << 20) // PAGE) for _ in range(8)]
with Registry(IoUring()) as warm:  # imports all that is needed while the files can be read
    warm.acquire(*pages[0].range).release()
for each in pages:
    memtype.default_cache().record(*each.range, memtype.MemType.HOST)
resource.setrlimit(resource.RLIMIT_MEMLOCK, (4 << 20, 4 << 20))
if os.getuid() == 0:
    os.setuid(54321)
with Registry(IoUring()) as reg:
    for each in pages:
        reg.acquire(*each.range).release()
    assert reg.stats().evictions > 0
    try:
        reg.acquire_many([each.range for each in pages])
    except RegistrationError as error:
        print(error)
""")
    assert "RLIMIT_MEMLOCK is 4 MiB" in out
    assert "ulimit -l" in out


def test_read_only_memory_is_refused_with_the_reason(reg, pages):
    map_pages(pages.nbytes, at=pages.address, prot=mmap.PROT_READ)
    with pytest.raises(RegistrationError, match="read-only"):
        reg.acquire(*pages.range)


def test_device_memory_is_refused(reg, cache):
    cache.record(1 << 60, PAGE, MemType.DEVICE, device=0)
    with pytest.raises(RegistrationError, match="DEVICE"):
        reg.acquire(1 << 60, PAGE)


def test_every_way_to_name_a_ring(ring, pages):
    named = [types.SimpleNamespace(ring_fd=ring.fd), types.SimpleNamespace(fileno=lambda: ring.fd)]
    for name in (ring.fd, ring, *named):
        with IoUring(name) as registrar:
            index = registrar.register(*pages.range, HOST, Access.READ)
            assert ring.send(index, *pages.range) == pages.read()


@pytest.mark.usefixtures("ring")
def test_a_ring_of_its_own_is_closed_with_it(pages):
    gc.collect()  # or it might close an earlier test's fd meanwhile
    before = len(os.listdir("/proc/self/fd"))
    with IoUring() as registrar:
        index = registrar.register(*pages.range, HOST, Access.READ)
    assert len(os.listdir("/proc/self/fd")) == before
    registrar.deregister(index)
    with pytest.raises(ValueError, match="closed"):
        registrar.register(*pages.range, HOST, Access.READ)


def test_bad_arguments(wire, ring):
    with pytest.raises(UnavailableError, match="fixed buffers already"):
        IoUring(ring)
    with pytest.raises(UnavailableError, match="io_uring_setup returned"):
        IoUring(ring.file)
    with pytest.raises(TypeError, match="descriptor"):
        IoUring("ring")
    with pytest.raises(ValueError, match="slots"):
        IoUring(slots=0)
    with pytest.raises(TypeError, match="slots must be an integer"):
        IoUring(slots=8.0)
    with pytest.raises(ValueError, match="not registered"):
        wire.registrar.deregister(3)


def test_a_seccomp_filter_is_named():
    out = run_python("""
from memtype import UnavailableError
from registry.registrars import IoUring
from tests.seccomp import refuse_io_uring
refuse_io_uring()
try:
    IoUring()
except UnavailableError as error:
    print(error)
""")
    assert "seccomp" in out


@pytest.mark.usefixtures("ring")
def test_a_forked_child_leaves_the_parents_buffers_alone():
    out = run_python("""
import gc, os, sys
from registry import Registry
from registry.registrars import IoUring
from tests.registrars.memory import Pages
from tests.registrars.ring import Ring

ring, pages = Ring(), Pages()
registrar = IoUring(ring)
reg = Registry(registrar)
lease = reg.acquire(*pages.range)
if not (child := os.fork()):
    registrar.close()
    del lease, reg, registrar
    gc.collect()
    sys.exit()
assert os.waitpid(child, 0)[1] == 0
pages.fill(b"p")
print(ring.send(lease.handle, lease.address, 4).decode())
lease.release()
""")
    assert out.split() == ["pppp"]


def test_a_ring_with_a_single_issuer_is_recognised(wire):
    assert not wire.registrar.single_thread
    ring = Ring(SINGLE_ISSUER)
    with IoUring(ring) as registrar:
        assert registrar.single_thread
    ring.close()


def test_a_ring_with_a_single_issuer_gets_no_background_thread():
    ring = Ring(SINGLE_ISSUER)
    with IoUring(ring) as registrar, pytest.raises(ValueError, match="thread"):
        Registry(registrar, background=True)
    ring.close()


ORDINARY_USER = """
import ctypes, os, resource
import numpy as np
from registry import Registry
from registry.registrars import IoUring
from tests.registrars.ring import Ring

MIB = 1 << 20
with Registry(IoUring()) as warm:  # imports all that is needed while the files can be read
    warm.acquire_many([np.ones(MIB, np.uint8)]).release()
    warm.stats()
resource.setrlimit(resource.RLIMIT_MEMLOCK, (8 * MIB, 8 * MIB))
if os.getuid() == 0:
    os.setuid(50_000 + os.getpid() % 10_000)  # io_uring charges the user, and frees its rings late
    ctypes.CDLL(None).prctl(4, 1)  # PR_SET_DUMPABLE, without which /proc/self stays root's
"""


@pytest.mark.usefixtures("ring", "watched")
def test_the_64_rows_of_one_mib_fit_under_a_limit_of_8():
    run_python(
        ORDINARY_USER
        + """
ring, array = Ring(), np.arange(MIB // 8).reshape(64, -1)
with Registry(IoUring(ring)) as reg, reg.acquire_many(list(array)) as batch:
    assert reg.stats().bytes <= 2 * array.nbytes + 64 * 4096
    for lease, row in zip(batch, array, strict=True):
        assert ring.send(lease.handle, lease.address, lease.nbytes) == row.tobytes()
"""
    )


@pytest.mark.usefixtures("ring", "watched")
def test_small_pieces_of_huge_pages_are_named_as_what_used_up_the_limit():
    out = run_python(
        ORDINARY_USER
        + """
import mmap, re
from registry import RegistrationError

def refusal(advice, pieces):
    pool = mmap.mmap(-1, 32 * MIB, flags=mmap.MAP_PRIVATE)
    pool.madvise(advice)
    pool.write(bytes(32 * MIB))
    with Registry(IoUring()) as reg:
        try:
            leases = [reg.acquire(memoryview(pool)[piece]) for piece in pieces]
        except RegistrationError as error:
            return error

print(refusal(mmap.MADV_NOHUGEPAGE, [slice(9 * MIB)]))
print(refusal(mmap.MADV_HUGEPAGE, [slice(n * MIB, n * MIB + 4096) for n in range(0, 32, 2)]))
"""
    )
    small, huge = out.splitlines()
    assert "RLIMIT_MEMLOCK is 8 MiB" in small and "huge" not in small
    if huge == "None":
        pytest.skip("the kernel gave no huge pages")
    assert "RLIMIT_MEMLOCK is 8 MiB" in huge and "huge pages" in huge


def test_the_copy_of_a_privately_mapped_file_is_counted_once(wire, reg):
    file = memfd_create("weights")
    os.write(file, b"w" * (4 << 20))
    private, shared = (mmap.mmap(file, 0, flags) for flags in (mmap.MAP_PRIVATE, mmap.MAP_SHARED))
    os.close(file)
    private[: 1 << 20] = bytes(1 << 20)  # the program's own copies
    for buffer in (private, private, shared, bytearray(2 << 20)):
        reg.acquire(buffer).release()
        reg.flush()
    assert wire.registrar.copied_bytes == 3 << 20


@pytest.mark.usefixtures("ring", "watched")
def test_idle_regions_stay_under_half_the_limit_and_make_way_for_another_registry():
    run_python(
        ORDINARY_USER
        + """
first, second = Registry(IoUring()), Registry(IoUring())
arrays = [np.ones(MIB, np.uint8) for _ in range(7)]
for array in arrays:
    first.acquire(array).release()
assert MIB <= first.stats().bytes <= 4 * MIB

big = np.ones(7 * MIB, np.uint8)
first.acquire(big).release()
assert first.stats().bytes >= 7 * MIB  # the most recent region is spared
with second.acquire(arrays[0]):
    assert first.stats().bytes == 0
"""
    )
