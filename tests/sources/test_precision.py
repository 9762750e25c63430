"""A guard ends only when its pages change, and a bare address is HOST only while it is mapped."""

import pytest

from tests.helpers import FULL
from tests.sources.test_libc import pytestmark, run  # noqa: F401
from tests.sources.test_unheard import need_userfaultfd

FREES = 100_000 if FULL else 17_000  # the ring holds 16,384 events
REGISTRY = f"""
from registry import Access, Registry

class NoDevice:
    def register(self, address, nbytes, info, access): ...
    def deregister(self, handle): ...

FREES = {FREES}
reg = Registry(NoDevice(), max_regions=2 * FREES)
pool = map_pages((2 * FREES + 12) * PAGE)
# Everything lies in one mapping, so the survivors have freed neighbours on both sides.
others = [pool + 2 * n * PAGE for n in range(FREES + 6)]
held, published, kept, idle, doomed, protected = (others.pop(10 * n) for n in range(1, 7))
lease = reg.acquire(held, PAGE)
publication = reg.publish(published, PAGE, access=Access.REMOTE_READ)
keep = reg.keep(kept, PAGE)
doomed_lease = reg.acquire(doomed, PAGE)
for address in (kept, idle, protected):
    reg.acquire(address, PAGE).release()

def hits(address, **access):
    hit = reg.try_acquire(address, PAGE, **access)
    return hit is not None and not hit.release()

def check_survivors():
    assert lease.valid and publication.valid
    assert hits(held) and hits(kept) and hits(idle) and hits(published, access=Access.REMOTE_READ)
"""


@pytest.mark.parametrize("source", ["libc", pytest.param("userfaultfd", marks=pytest.mark.full)])
def test_only_the_freed_buffers_end_when_no_call_comes_between(source):
    if source == "userfaultfd":
        need_userfaultfd()
    code = f"""
for address in others:
    reg.acquire(address, PAGE).release()
libc.madvise(doomed, PAGE, mmap.MADV_DONTNEED)
libc.mprotect(protected, PAGE, mmap.PROT_READ)
for address in others:
    libc.madvise(address, PAGE, mmap.MADV_DONTNEED)
check_survivors()
assert not doomed_lease.valid and not any(map(hits, others))
assert hits(protected) == {source != "libc"}  # userfaultfd does not hear of mprotect
"""
    run(REGISTRY + code, MEMTYPE_SOURCES=source)


@pytest.mark.parametrize("source", ["libc", "userfaultfd"])
def test_the_marks_tell_which_guards_an_overflow_was_about(source):
    """There is no registry here, whose thread might read the ring in time."""
    if source == "userfaultfd":
        need_userfaultfd()
    code = f"""
        cache, pool = Cache(), map_pages(2 * {FREES} * PAGE)
        guards = [cache.guard(pool + n * PAGE, PAGE) for n in range(200)]
        rest = cache.guard(pool + 200 * PAGE, (2 * {FREES} - 200) * PAGE)
        for n in range({FREES}):
            libc.madvise(pool + 2 * n * PAGE, PAGE, mmap.MADV_DONTNEED)
        assert {{guard._change for guard in guards[1::2]}} == {{None}}
        print(*{{guard._change for guard in guards[::2]}})
    """
    changes = run(code, MEMTYPE_SOURCES=source).split()
    assert changes == ["freed" if source == "libc" else "unknown"]


def test_a_lease_and_a_publication_outlive_frees_between_acquires():
    code = """
for address in others:
    reg.acquire(address, PAGE).release()
    libc.madvise(address, PAGE, mmap.MADV_DONTNEED)
check_survivors()
"""
    run(REGISTRY + code)


def test_a_flood_of_mprotect_ends_nothing_and_is_one_event():
    code = """
reg.invalidate(protected, PAGE)
cache = memtype.default_cache()
before = cache._resolver.table.changes()
for turn in range(FREES):
    libc.mprotect(protected, PAGE, mmap.PROT_READ if turn % 2 else READ_WRITE)
assert cache._resolver.table.changes() - before < 100  # Python's own frees count too
check_survivors()
"""
    run(REGISTRY + code)


def test_a_cache_that_lags_is_not_misled_by_anothers_guard_on_the_new_pages():
    run(f"""
        lagging, busy = Cache(), Cache()
        pool = map_pages(3 * PAGE)
        stays, goes = lagging.guard(pool, PAGE), lagging.guard(pool + PAGE, PAGE)
        for turn in range({FREES}):
            libc.madvise(pool + (2 if turn else 1) * PAGE, PAGE, mmap.MADV_DONTNEED)
            again = busy.guard(pool + PAGE, 2 * PAGE)
        assert (stays._change, goes._change, again._change) == (None, "freed", None)
    """)


def test_what_may_leave_the_pages_is_no_free():
    run("""
        cache, address = Cache(), map_pages(4 * PAGE)
        guard = cache.guard(address, PAGE)
        unmap(address + PAGE, 3 * PAGE)
        assert libc.mremap(address, PAGE, 2 * PAGE, 1, None) == address  # it may move, but need not
        assert guard.valid
        libc.madvise(address, PAGE, 8)  # MADV_FREE
        assert guard._change == "unknown"
    """)


def test_an_overflow_does_not_turn_what_may_leave_the_pages_into_a_free():
    run(f"""
        cache, pool = Cache(), map_pages(({FREES} + 2) * PAGE)
        stays, unsure = cache.guard(pool, PAGE), cache.guard(pool + PAGE, PAGE)
        rest = cache.guard(pool + 2 * PAGE, {FREES} * PAGE)
        libc.madvise(pool + PAGE, PAGE, 8)  # MADV_FREE
        for n in range({FREES}):
            libc.madvise(pool + (2 + n) * PAGE, PAGE, mmap.MADV_DONTNEED)
        assert (stays._change, unsure._change, rest.valid) == (None, "unknown", False)
    """)


def test_a_segment_attached_where_a_huge_page_could_begin_frees_no_neighbour():
    run("""
        cache, segment = Cache(), libc.shmget(0, PAGE, 0o600)
        start = map_pages(8 * MIB) + 2 * MIB & -2 * MIB
        replaced, neighbour = cache.guard(start, PAGE), cache.guard(start + PAGE, PAGE)
        assert libc.shmat(segment, ctypes.c_void_p(start), 0o40000) != -1  # SHM_REMAP
        libc.shmctl(segment, 0, None)  # IPC_RMID
        assert (replaced.valid, neighbour.valid) == (False, True)
    """)


def test_a_range_that_the_hook_can_only_guess_is_no_free():
    run("""
        cache, pointer = Cache(), ctypes.c_void_p
        calls = [
            lambda at: libc.mmap(at, PAGE, READ_WRITE, 0x100032, -1, 0),  # FIXED, but NOREPLACE
            lambda at: libc.syscall(440, -1, pointer(8), ctypes.c_long(1), 4, 0),  # process_madvise
        ]
        for call in calls:
            address = map_pages(PAGE)
            guard = cache.guard(address, PAGE)
            call(address)
            assert guard._change == "unknown", calls.index(call)
    """)


def test_a_hole_in_a_huge_page_of_a_file_frees_no_neighbour():
    code = """
        cache, fd = Cache(), memfd_create("huge")
        os.write(fd, b"x" * 2 * MIB)
        start = map_pages(4 * MIB) + 2 * MIB & -2 * MIB
        assert libc.mmap(start, 2 * MIB, READ_WRITE, mmap.MAP_SHARED | 0x10, fd, 0) == start
        if libc.madvise(start, 2 * MIB, 25) or "SwapTotal: 0" not in " ".join(  # MADV_COLLAPSE
            open("/proc/meminfo").read().split()
        ):
            raise SystemExit(print("lacking"))
        punched, neighbour = cache._observe(start, PAGE), cache._observe(start + PAGE, PAGE)
        assert libc.fallocate(fd, 3, ctypes.c_long(0), ctypes.c_long(PAGE)) == 0  # punch a hole
        assert (punched._change, punched._freed_range) == ("freed", (start, PAGE))
        assert neighbour._change != "freed" and ctypes.string_at(start + PAGE, 1) == b"x"
    """
    if run(code):
        pytest.skip("it needs MADV_COLLAPSE, of Linux 6.1, and no swap")


def test_a_discard_that_fails_on_locked_pages_is_no_free():
    run("""
        cache, address = Cache(), map_pages(PAGE)
        assert libc.mlock(ctypes.c_void_p(address), ctypes.c_size_t(PAGE)) == 0
        guard = cache.guard(address, PAGE)
        assert libc.madvise(address, PAGE, mmap.MADV_DONTNEED) == -1
        assert guard._change == "unknown"
    """)


def test_a_discard_in_a_shared_mapping_ends_nothing():
    code = """
fd = memfd_create("shared")
os.ftruncate(fd, 2 * PAGE)
shared = map_pages(2 * PAGE, flags=mmap.MAP_SHARED, fd=fd)
promised = map_pages(PAGE, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
keeps = [reg.keep(promised, PAGE)]
leases = [reg.acquire(address, PAGE) for address in (shared, shared + PAGE, promised)]
assert libc.madvise(shared, 2 * PAGE, mmap.MADV_DONTNEED) == 0
assert libc.madvise(promised, PAGE, mmap.MADV_DONTNEED) == 0
assert all(each.valid for each in leases) and hits(promised)

map_pages(PAGE, at=shared + PAGE)  # private pages, where shared ones were
private = reg.acquire(shared + PAGE, PAGE)
assert private.valid and not leases[1].valid
assert libc.madvise(shared, 2 * PAGE, mmap.MADV_DONTNEED) == 0
assert not private.valid
"""
    run(REGISTRY + code)


@pytest.mark.parametrize("frees", [0, FREES], ids=["read", "overwritten"])
def test_an_observer_hears_the_free_after_what_may_leave_the_pages(frees):
    run(f"""
        cache, pool = Cache(), map_pages(({frees} + 2) * PAGE)
        observer, guard = cache._observe(pool, PAGE), cache.guard(pool, PAGE)
        rest = cache.guard(pool + PAGE, ({frees} + 1) * PAGE)
        libc.madvise(pool, PAGE, 8)  # MADV_FREE
        for n in range({frees}):
            libc.madvise(pool + (1 + n) * PAGE, PAGE, mmap.MADV_DONTNEED)
        assert guard._change == observer._change == "unknown"
        unmap(pool, PAGE)
        assert observer._freed_range == (pool, PAGE)
    """)


def test_an_observer_notes_each_free_and_is_never_refused():
    run("""
        cache, shared = Cache(), map_pages(8 * PAGE, flags=mmap.MAP_SHARED | mmap.MAP_ANONYMOUS)
        assert cache.guard(shared, 8 * PAGE) is None
        observer = cache._observe(shared, 8 * PAGE)
        assert observer._freed_range is None
        for page, noted in ((5, (shared + 5 * PAGE, PAGE)), (2, (shared + 2 * PAGE, 4 * PAGE))):
            unmap(shared + page * PAGE, PAGE)
            assert observer._freed_range == noted
    """)


@pytest.mark.parametrize(
    "env", [{}, {"MEMTYPE_HOOKS": "0"}, {"MEMTYPE_SOURCES": "userfaultfd"}], ids=str
)
def test_a_bare_address_is_host_only_while_it_can_be_read(env):
    code = """
        from memtype import MemType, detect
        changes = [
            lambda at: unmap(at, 64 * MIB),
            lambda at: map_pages(64 * MIB, at=at, prot=0),
            lambda at: libc.mprotect(at, 64 * MIB, 0),
            lambda at: libc.mprotect(at + 32 * MIB, PAGE, 0),
        ]
        for change in changes:
            start = map_pages(64 * MIB)
            # The first answer is for an array, which makes an entry that nothing watches.
            assert detect((ctypes.c_char * MIB).from_address(start)).type is MemType.HOST
            for _ in range(3):
                assert detect(start + 32 * MIB, 8).type is MemType.HOST
            change(start)
            assert detect(start + 32 * MIB, 8).type is MemType.UNKNOWN
    """
    run(code, **env)


def test_the_first_bare_address_starts_the_hooks_and_an_array_starts_nothing():
    run("""
        class Described:
            def __init__(self, data):
                self.data, pointer = data, (memtype.extent(data)[0], False)
                self.__array_interface__ = dict(shape=(8,), typestr="|u1", data=pointer, version=3)

        data, cache = bytearray(MIB), memtype.default_cache()
        for array in (data, Described(data), data):
            assert memtype.detect(array).type is memtype.MemType.HOST
            memtype.choose_path(array, memtype.Link())
        memtype.detect(8, 8)  # nor does an address that is not the host's
        assert not _core.hooks_sites() and "libc" not in sources(cache)
        memtype.detect(*memtype.extent(data))
        assert sources(cache)["libc"] is True and "userfaultfd" not in sources(cache)
    """)


def test_a_detect_in_a_huge_mapping_takes_no_memory_for_its_size():
    run("""
        def resident():
            return int(open("/proc/self/statm").read().split()[1]) * PAGE

        assert hears(memtype.default_cache())
        huge = map_pages(60 << 30, prot=mmap.PROT_READ)
        before = resident()
        assert memtype.detect(huge + (30 << 30), 8).size >= 1 << 30
        assert resident() - before < MIB
        libc.mprotect(huge + (30 << 30), PAGE, 0)
        assert memtype.detect(huge + (30 << 30), 8).type is memtype.MemType.UNKNOWN
    """)


def test_under_userfaultfd_no_region_grows_over_a_discard_that_may_be_under_way():
    need_userfaultfd()
    code = """
        from registry import Registry

        class Ranges(list):
            def register(self, address, nbytes, info, access):
                self.append((address, address + nbytes))
            def deregister(self, handle): ...

        ranges, pool = Ranges(), mmap.mmap(-1, 64 * PAGE, flags=mmap.MAP_PRIVATE)
        reg, view, discarded = Registry(ranges), memoryview(pool), memtype.extent(pool)[0] + PAGE
        watching = Cache().guard(discarded, PAGE)
        for page in (0, *range(2, 64)) * 3:
            pool.madvise(mmap.MADV_DONTNEED, PAGE, PAGE)
            # That cut a hole in the cached answer, which would stop the growth. A new one has none.
            memtype.default_cache().forget(*memtype.extent(pool))
            reg.acquire(view[page * PAGE :][:PAGE]).release()
        assert memtype.default_cache().stats().uncached, "no region tried to grow that far"
        assert [start for start, end in ranges if start <= discarded < end] == []
    """
    run(code, MEMTYPE_SOURCES="userfaultfd")
