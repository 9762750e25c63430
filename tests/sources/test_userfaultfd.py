import ctypes
import mmap
import os
import queue

import pytest

import memtype
from memtype import Cache, MemType
from memtype.sources import userfaultfd as source
from tests.helpers import FULL, PAGE, libc, map_pages, python_process, run_python, unmap

pytestmark = pytest.mark.usefixtures("userfaultfd")
WATCHING = {"MEMTYPE_SOURCES": "userfaultfd", "MEMTYPE_DRIVERS": "host"}
FALL_BACK = {"MEMTYPE_HOOKS": "0"}
MREMAP_MAYMOVE, MREMAP_FIXED, MREMAP_DONTUNMAP = 1, 2, 4

# After the imports: an ordinary user may not be able to read the interpreter's files.
AS_NOBODY = """
        import os, ctypes, importlib.metadata, memtype._cache.stats, memtype.sources.userfaultfd
        memtype.Cache(drivers=["host"], sources=[])
        if {nobody}:
            os.setresgid(65534, 65534, 65534)
            os.setresuid(65534, 65534, 65534)
            ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # dumpable again, as after an exec
"""
# The races run as an ordinary user. With MEMTYPE_TEST_FULL=1 they also run as root, if we are root.
users = pytest.mark.parametrize(
    "nobody", [False] if os.geteuid() else [True, pytest.param(False, marks=pytest.mark.full)]
)


@pytest.fixture
def cache():
    with Cache(drivers=["host"], sources=["userfaultfd"]) as cache:
        yield cache


@pytest.mark.slow
@users
def test_nothing_is_stale_once_munmap_returns(nobody):
    rounds = 200_000 if FULL else 20_000
    assert run_python(
        f"""
        from tests.helpers import PAGE, map_pages, unmap
        {AS_NOBODY.format(nobody=nobody)}
        cache = memtype.Cache(drivers=["host"], sources=["userfaultfd"])
        cached = stale = 0
        for _ in range({rounds}):
            address = map_pages(PAGE, at=1 << 37)
            cache.detect(address, PAGE)
            cached += cache.lookup(address) is not None
            unmap(address, PAGE)
            stale += cache.lookup(address) is not None
        print(cached, stale)
    """,
        timeout=280,
    ).split() == [str(rounds), "0"]


@pytest.mark.slow
@users
@pytest.mark.parametrize(
    ("how", "pairs"), [(0, 1), (0, 4), (1, 2), (2, 2)], ids=["munmap", "many", "mremap", "madvise"]
)
def test_no_guard_survives_the_reuse_of_its_address(racers, nobody, how, pairs):
    rounds = 100_000 if FULL else 10_000
    assert run_python(
        f"""
        import ctypes
        with_gil, without = ctypes.PyDLL({str(racers)!r}), ctypes.CDLL({str(racers)!r})
        {AS_NOBODY.format(nobody=nobody)}
        cache = memtype.Cache(drivers=["host"], sources=["userfaultfd"])
        assert with_gil.attach(ctypes.py_object(cache))
        print(without.race({how}, {pairs}, {rounds // pairs}))
    """,
        timeout=280,
    ).split() == ["0"]


@pytest.mark.parametrize(
    "change", ["munmap", "MAP_FIXED", "mremap", "DONTUNMAP", "DONTNEED", "FREE"]
)
def test_each_change_ends_its_own_pages_only(cache, change):
    address = map_pages(5 * PAGE)
    middle, spare = address + PAGE, address + 4 * PAGE
    guards = [cache.guard(address + i * PAGE, PAGE) for i in range(3)]
    cache.record(middle + 8, 8, MemType.PINNED)
    guards[1] = cache.guard(middle, 8)
    if change == "munmap":
        unmap(middle, PAGE)
    elif change == "MAP_FIXED":
        map_pages(PAGE, at=middle)
    elif change in ("mremap", "DONTUNMAP"):
        flags = MREMAP_MAYMOVE | MREMAP_FIXED | MREMAP_DONTUNMAP * (change == "DONTUNMAP")
        assert libc.mremap(middle, PAGE, PAGE, flags, spare) == spare
    else:
        assert libc.madvise(middle, PAGE, {"DONTNEED": 4, "FREE": 8}[change]) == 0
    assert [guard.valid for guard in guards] == [True, False, True]
    assert cache.lookup(middle) is None and cache.lookup(address).type is MemType.HOST
    assert cache.lookup(middle + 8).type is MemType.PINNED
    map_pages(PAGE, at=middle)  # the hole is not ours to unmap
    unmap(address, 5 * PAGE)


def test_a_shrinking_brk(fall_back):
    assert run_python(
        """
        import ctypes, memtype
        from tests.helpers import libc
        libc.mallopt(-1, 1 << 20), libc.mallopt(-3, 1 << 24)  # trim past 1 MiB; no mmap
        cache = memtype.Cache(drivers=["host"])
        cache.guard(*memtype.extent(b"warm up"))
        # malloc trims only the top of the heap. Later allocations fill the hole, below `block`.
        hole, block = libc.malloc(4 << 20), libc.malloc(8 << 20)
        libc.free(hole)
        page = block + (6 << 20)
        guard = cache.guard(page, 4096)
        def report():
            names = [m.name for m in memtype._mappings.every() if m.start <= page < m.end]
            print(guard.valid, *names or ["unmapped"])
        report()
        libc.free(block)
        report()
    """,
        FALL_BACK,
    ).split() == ["True", "[heap]", "False", "unmapped"]


def test_a_mapping_placed_over_a_watched_one_is_watched_in_turn(cache):
    address = map_pages(PAGE)
    for _ in range(3):
        guard = cache.guard(address, PAGE)
        assert guard.valid
        map_pages(PAGE, at=address)
        assert not guard.valid
    unmap(address, PAGE)


def test_only_private_anonymous_memory_is_guarded(cache):
    fd = libc.memfd_create(b"test", 0)
    os.ftruncate(fd, PAGE)
    for memory in (mmap.mmap(fd, PAGE), mmap.mmap(fd, PAGE, mmap.MAP_PRIVATE), mmap.mmap(-1, PAGE)):
        address = memtype.extent(memory)[0]
        assert cache.guard(address, PAGE) is None and cache.detect(memory).type is MemType.HOST
        memory.close()
        assert cache.lookup(address) is None
    os.close(fd)


def test_a_range_that_another_userfaultfd_has(cache):
    number = {"x86_64": 323, "aarch64": 282}[os.uname().machine]
    fd, address = libc.syscall(number, os.O_CLOEXEC | 1), map_pages(PAGE, at=3 << 36)
    assert libc.ioctl(fd, 0xC018AA3F, (ctypes.c_uint64 * 3)(0xAA)) == 0
    assert libc.ioctl(fd, 0xC020AA00, (ctypes.c_uint64 * 4)(address, PAGE, 2)) == 0
    assert cache.guard(address, PAGE) is None and cache.detect(address, 1).type is MemType.HOST
    assert cache.lookup(address) is None
    assert "another userfaultfd watches the mapping" in cache.stats().uncached
    os.close(fd)
    unmap(address, PAGE)


def test_a_flood_of_unmaps_ends_everything_watched(cache):
    flood, address = map_pages(PAGE), map_pages(PAGE, at=3 << 36)
    guard, _ = cache.guard(address, PAGE), cache.guard(flood, PAGE)
    unmap(address, PAGE)
    for _ in range(40_000):
        libc.madvise(flood, PAGE, mmap.MADV_DONTNEED)
    assert cache.lookup(address) is None and not guard.valid
    assert cache.guard(flood, PAGE).valid
    unmap(flood, PAGE)


def test_subscribers_hear_of_an_unmap(cache):
    heard, address = queue.Queue(), map_pages(PAGE)
    cache.detect(address, 1)
    with cache.subscribe(lambda *span: heard.put(span)):
        unmap(address, PAGE)
        while not (span := heard.get(timeout=30))[0] <= address < sum(span):
            pass
    assert span[1] < 2**40


def test_watching_small_buffers_adds_no_mappings():
    before, after = run_python(
        """
        import memtype
        from memtype import _mappings
        cache, buffers = memtype.default_cache(), [bytearray(600) for _ in range(100_000)]
        extents = [memtype.extent(buffer) for buffer in buffers]
        cache.guard(*extents[0])
        before = len(_mappings.every())
        assert all(cache.guard(*extent) for extent in extents)
        print(before, len(_mappings.every()))
    """,
        WATCHING,
    ).split()
    assert int(after) <= int(before) + 2  # the interpreter's own


def test_programs_behave_as_before():
    done = python_process(
        """
        import ctypes, mmap, multiprocessing, os, subprocess, warnings
        import memtype
        from tests.helpers import libc
        warnings.simplefilter("ignore", DeprecationWarning)
        cache = memtype.default_cache()
        cache.subscribe(lambda *_: None)

        block = libc.malloc(1 << 20)
        ctypes.memset(block, 7, 1 << 20)
        for power in range(21, 27):
            assert cache.guard(block + 5000, 10)
            block = libc.realloc(block, 1 << power)
        assert ctypes.string_at(block + 99999, 1) == b"\\7"

        memory = mmap.mmap(-1, 1 << 20, mmap.MAP_PRIVATE)
        assert cache.guard(memtype.extent(memory)[0] + 8192, 10)
        memory.resize(1 << 24)
        guard = cache.guard(*memtype.extent(memory))
        with open("/dev/urandom", "rb", buffering=0) as file:
            assert file.readinto(memoryview(memory)[1 << 23 :][:4096]) == 4096

        assert subprocess.check_output(["echo", "hi"]) == b"hi\\n"
        for method in ("fork", "spawn"):
            with multiprocessing.get_context(method).Pool(2) as pool:
                assert pool.map(memtype.detect, [b"a"])[0].type is memtype.MemType.HOST
        assert guard.valid
    """,
        WATCHING,
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.full
def test_a_torch_dataloader_with_workers():
    pytest.importorskip("torch")
    assert run_python(
        """
        import memtype, torch
        data = torch.arange(1 << 16).reshape(64, -1)
        guard = memtype.default_cache().guard(*memtype.extent(data))
        batches = list(torch.utils.data.DataLoader(data, batch_size=8, num_workers=2))
        print({memtype.detect(x).type.name for x in batches}, torch.cat(batches).equal(data))
        print(guard.valid)
    """,
        WATCHING,
    ).split() == ["{'HOST'}", "True", "True"]


def test_a_forked_child_starts_clean_and_watches_for_itself():
    assert run_python(
        """
        import os, memtype
        from tests.helpers import PAGE, map_pages, unmap
        cache, address = memtype.default_cache(), map_pages(PAGE)
        cache.record(5, 5, memtype.MemType.HOST)
        guard = cache.guard(address, PAGE)
        if not os.fork():
            links = [os.path.realpath(entry) for entry in os.scandir("/proc/self/fd")]
            print(guard.valid, len(cache.ranges()), any("userfaultfd" in x for x in links))
            cache.detect(address, 1)
            unmap(address, PAGE)
            print(cache.lookup(address), flush=True)
            os._exit(0)
        os.wait()
        print(guard.valid)
    """,
        WATCHING,
    ).split() == ["False", "1", "False", "None", "True"]


def test_the_reader_starts_at_the_first_host_guard_and_is_shared(fall_back):
    assert run_python(
        """
        import os, memtype
        data = bytearray(10)
        caches = [memtype.Cache(drivers=["host"]) for _ in range(3)]
        for step in (lambda c: c.detect(data), lambda c: c.guard(*memtype.extent(data))):
            assert all(map(step, caches))
            print(len(os.listdir("/proc/self/task")))
    """,
        FALL_BACK,
    ).split() == ["1", "2"]


def test_a_program_that_closes_our_descriptors_loses_its_guards_and_can_take_new_ones():
    assert run_python(
        """
        import os, memtype
        from tests.helpers import PAGE, map_pages, unmap
        cache, address = memtype.default_cache(), map_pages(PAGE)
        guard = cache.guard(address, PAGE)
        os.closerange(3, 100)
        unmap(address, PAGE)
        print(guard.valid, cache.guard(map_pages(PAGE), PAGE).valid)
    """,
        WATCHING,
    ).split() == ["False", "True"]


def test_where_it_is_refused_everything_works_and_doctor_says_what_is_lost():
    output = run_python(
        """
        from tests.seccomp import refuse_userfaultfd
        refuse_userfaultfd()
        import memtype, memtype.cli
        data = bytearray(10)
        print(memtype.detect(data).type.name, memtype.default_cache().guard(*memtype.extent(data)))
        memtype.cli.main(["doctor"])
    """,
        FALL_BACK,
    )
    assert output.startswith("HOST None") and "Registry.keep" in output


def test_watches_for_detect_end_with_the_last_cache_that_named_the_source():
    assert run_python("""
        import memtype
        from tests.sources.guest_scenarios import FAR, PAGE, is_watched, map_pages
        address = map_pages(PAGE, at=FAR)
        caches = [memtype.Cache(["host"], ["userfaultfd"]) for _ in range(2)]
        assert all(cache.detect(address, 1) for cache in caches)
        for cache in caches:
            print(is_watched(address))
            cache.close()
        print(is_watched(address))
    """).split() == ["True", "True", "False"]


@pytest.mark.parametrize(
    ("disabled", "module", "starts"),
    [("N", "Open Kernel", False), ("Y", "Open Kernel", True), ("N", "x86_64 Kernel", True)],
)
def test_it_is_not_automatic_where_hmm_is_on(monkeypatch, tmp_path, disabled, module, starts):
    texts = {"_HMM_DISABLED": disabled, "_NVIDIA_VERSION": f"NVRM version: NVIDIA UNIX {module}"}
    for name, text in texts.items():
        (tmp_path / name).write_text(f"{text}\n")
        monkeypatch.setattr(source, name, tmp_path / name)
    monkeypatch.setattr("memtype.sources.libc.AUTOMATIC", False)
    address = map_pages(PAGE)
    with Cache(["host"], ["auto"]) as cache, Cache(["host"], ["userfaultfd"]) as named:
        assert (cache.guard(address, PAGE) is not None) is starts
        assert starts or any("HMM" in row.reason for row in cache.status() if not row.active)
        assert named.guard(address, PAGE).valid
    unmap(address, PAGE)
