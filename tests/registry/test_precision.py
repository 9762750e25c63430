"""A lease ends only when its own pages change, and no input makes a registry slow or large."""

import array
import itertools
import mmap
import os
import threading

import numpy as np
import pytest

from memtype import MemType
from registry import Access, RegistrationError
from tests.fakes import FAR, MiB
from tests.helpers import PAGE, map_pages, run_python, unmap
from tests.registry.test_regions import GPU, use

READ, WRITE = {"access": Access.REMOTE_READ}, {"access": Access.REMOTE_WRITE}


def test_a_lease_on_a_wider_region_ends_only_with_its_own_pages(hooks, reg):
    address = map_pages(50 * PAGE)
    with reg.acquire_many([(address + number * PAGE, PAGE) for number in range(50)]) as batch:
        assert len(batch.regions) == 1
        lost = set()
        for number in (7, 49, 0, 8, 30, 7, *range(10, 30, 2)):
            map_pages(PAGE, at=address + number * PAGE)
            lost.add(number)
            assert [not lease.valid for lease in batch] == [row in lost for row in range(50)]
        assert not batch.valid and use(reg, address + PAGE, PAGE) not in batch.regions
    unmap(address, 50 * PAGE)


def test_rows_join_only_within_one_array(hooks, reg, registrar):
    address = map_pages(8 * PAGE)
    exporter = type("Exporter", (), {})
    arrays = [exporter() for _ in range(8)]
    for number, one in enumerate(arrays):
        one.__array_interface__ = {"shape": (PAGE,), "typestr": "|u1", "version": 3}
        one.__array_interface__["data"] = address + number * PAGE, False
    pool = np.zeros((8, PAGE), np.uint8)
    with reg.acquire_many(arrays) as apart, reg.acquire_many(list(pool)) as joined:
        assert (len(apart.regions), len(joined.regions)) == (8, 1)
    unmap(address, 8 * PAGE)


def test_a_remote_region_is_exact_and_a_local_one_takes_whole_pages(make, registrar):
    registrar.alignment = 1
    reg = make()
    with reg.acquire(FAR + 100, 1200, **READ) as lease:
        assert registrar.live[lease.handle] == (FAR + 100, 1200)
        assert use(reg, FAR + 100, 1199, **READ) != lease.region_id
    assert use(reg, FAR + 100, 8) == use(reg, FAR + 3000, 8)


# Registrars that allow no overlaps


@pytest.fixture(params=["exact", "overlaps"])
def strict(request, registrar):
    def refuse_overlaps(address, nbytes):
        for start, size in list(registrar.live.values()):
            assert address + nbytes <= start or start + size <= address

    registrar.alignment, registrar.before_register = 1, refuse_overlaps
    setattr(registrar, request.param, request.param == "exact")
    return request.param


@pytest.mark.parametrize("second", [100, 150])
def test_one_row_does_not_hit_a_region_that_is_in_anothers_way(strict, make, second):
    use(reg := make(), FAR, 200)
    with reg.acquire_many([(FAR, 100), (FAR + second, 200)]) as batch:
        assert batch.valid


@pytest.mark.parametrize("kept", [False, True])
def test_a_buffer_that_the_cache_holds_in_parts_is_registered_whole(make, registrar, kept):
    registrar.exact, registrar.holds_owner, registrar.overlaps = kept, kept, kept
    memory = mmap.mmap(-1, 8 * PAGE, flags=mmap.MAP_PRIVATE)
    memory.madvise(mmap.MADV_DONTDUMP, 4 * PAGE, 4 * PAGE)  # splits the mapping
    pool, reg = np.frombuffer(memory, np.uint8), make()
    if kept:
        reg.keep(pool)
    with reg.acquire(pool[:100]) as first, reg.acquire(pool[50:]) as rest:
        assert rest.region_id == first.region_id


@pytest.mark.parametrize("strict", ["overlaps"], indirect=True)
class TestWithoutOverlaps:
    def test_sibling_views_share_their_arrays_region(self, strict, make, registrar):
        reg, whole = make(), np.zeros(MiB, np.uint8)
        views = [whole[start : start + 9000 + start] for start in range(0, 16_000, 1000)]
        for _ in range(3):
            reg.acquire_many(views, access=Access.READ).release()
        assert list(registrar.live.values()) == [(whole.ctypes.data, MiB)]
        assert len(registrar.log) == 1

    def test_a_remote_lease_ends_the_region_with_its_last_lease(self, strict, make, registrar):
        with (reg := make()).acquire(FAR, 100) as local:
            assert use(reg, FAR + 5, 9, **WRITE) == local.region_id and local.valid
        assert not registrar.live

    def test_only_regions_that_a_lease_has_opened_are_offered_to_peers(self, strict, make):
        with (reg := make()).acquire(mmap.mmap(-1, PAGE)), reg.keep(FAR, 100):
            local = reg.acquire(FAR, 9)
            assert reg._remote_handles() == []
            use(reg, FAR, 9, **READ)
            assert reg._remote_handles() == [local.handle]
            local.release()

    def test_a_publication_serves_every_access(self, strict, make):
        with (reg := make()).publish(FAR, 100, **READ) as pool:
            assert {use(reg, FAR, 9, **options) for options in ({}, WRITE)} == {pool.region_id}

    def test_an_overlap_with_a_held_region_is_refused(self, strict, make):
        with (reg := make()).acquire(FAR, 100), pytest.raises(RegistrationError, match="in use"):
            reg.acquire(FAR + 50, 100)

    def test_a_callback_cannot_register_over_the_region_that_is_ending(self, strict, make):
        reg = make(on_drop=lambda _: use(reg, FAR, 9))
        with pytest.raises(RegistrationError, match="no overlaps"):
            use(reg, FAR, 9, **READ)

    def test_siblings_in_one_batch_share_memory_that_cannot_be_cached(self, strict, make):
        whole = np.frombuffer(mmap.mmap(-1, MiB), np.uint8)
        with (reg := make()).acquire_many([whole[5:900], whole[:100], whole[9000:]]) as batch:
            assert batch.valid and len(batch.regions) == reg.stats().uncached == 1

    def test_published_rows_on_one_page_share_it(self, strict, make, registrar):
        registrar.alignment = PAGE
        with make().publish_many([(FAR, 8), (FAR + 1000, 8)], **READ) as weights:
            assert len(weights.regions) == 1

    def test_threads_on_one_buffer_never_conflict(self, strict, make):
        reg, data, errors = make(), bytearray(PAGE), []

        def work(options):
            try:
                for _ in range(1000):
                    use(reg, data, **options)
            except RegistrationError as error:
                errors.append(error)

        threads = [threading.Thread(target=work, args=(one,)) for one in ({}, READ, WRITE)]
        [thread.start() for thread in threads]
        [thread.join() for thread in threads]
        assert errors == []


# Bad and large input


@pytest.mark.parametrize(
    "one", [bytearray(9), b"ab", "text", array.array("Q", [1, 2]), mmap.mmap(-1, 9)], ids=type
)
def test_one_buffer_is_not_a_batch(reg, one):
    with pytest.raises(TypeError, match="use acquire"):
        reg.acquire_many(one)


def test_too_many_rows_are_refused_before_they_are_read(reg):
    table = np.broadcast_to(np.array([FAR, 1], np.uint64), (10_000_000, 2))
    for rows in (table, range(10_000_000), itertools.repeat((FAR, 1))):
        with pytest.raises(ValueError, match="up to 4,194,304 rows"):
            reg.acquire_many(rows)


def test_a_bad_row_in_a_large_table_is_found_without_a_copy_in_python():
    output = run_python("""
        import resource
        import numpy as np
        from registry import Registry
        from tests.fakes import FAR, FakeRegistrar

        table, reg = np.full((4_000_000, 2), FAR, np.int64), Registry(FakeRegistrar())
        table[-1, 1] = -1
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (size + (128 << 20),) * 2)
        try:
            reg.acquire_many(table)
        except ValueError as error:
            print(error)
    """)
    assert output.startswith("row 3999999: ")


def test_a_bad_entry_of_a_mapping_is_named(reg):
    class Shaped(dict):
        shape = (300, 2)

    model = Shaped({f"layer.{number}": np.zeros((2, 3)).T for number in range(300)})
    with reg.acquire_many(model) as batch:
        assert batch.names == tuple(model)
    for bad, error in (("text", TypeError), (np.zeros(9)[::2], RegistrationError)):
        with pytest.raises(error, match=r"^'layer.123' \(row 123\): "):
            reg.acquire_many(model | {"layer.123": bad})
    with pytest.raises(RegistrationError, match=r"^'layer.5' \(row 5\): .*UNKNOWN"):
        reg.acquire_many(model | {"layer.5": (GPU, 8)})
    with pytest.raises(TypeError, match="keys must be strings"):
        reg.acquire_many({b"w": np.zeros(9)})
    with pytest.raises(RegistrationError, match=r"^row 0: .*C order"):
        reg.acquire_many(list(model.values()))


needs_plain_malloc = pytest.mark.skipif(
    "libasan" in os.environ.get("LD_PRELOAD", ""),
    reason="AddressSanitizer's malloc holds freed blocks back, and maps more",
)


def resident():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * PAGE


@needs_plain_malloc
def test_hits_on_a_pool_that_is_published_twice_take_no_memory(reg, cache):
    cache.record(GPU, 1 << 40, MemType.HOST)
    with reg.publish(GPU, 1 << 40, **READ), reg.publish(GPU, 1 << 40, **WRITE):
        before = resident()
        for number in range(100_000):  # an index entry for each would take 10 MiB
            use(reg, GPU + number * 2 * PAGE, PAGE, **(WRITE if number % 2 else READ))
        assert resident() - before < 2 * MiB and reg.stats().registrations == 2


@needs_plain_malloc
def test_a_first_hit_makes_no_system_call():
    """In particular no mmap, which waits for as long as another thread is pinning memory."""
    code = """
        import os
        from memtype import MemType, default_cache
        from registry import Registry
        from tests.fakes import FAR, FakeRegistrar
        from tests.seccomp import die_on_mapping_calls

        default_cache().record(FAR, 1 << 30, MemType.HOST)
        reg, addresses = Registry(FakeRegistrar()), range(FAR, FAR + 10_000 * 8192, 8192)
        for address in addresses:
            reg.acquire(address, 1).release()
        die_on_mapping_calls()
        for address in addresses:
            reg.try_acquire(address, 1).release()
        os.write(1, b"hit")
        os._exit(0)
    """
    # Python's own allocator may map a new arena at any moment. malloc grows by brk instead.
    output = run_python(code, {"PYTHONMALLOC": "malloc"})
    assert output == "hit"
