"""The libc source via the public API. Hooks are permanent, so each test has its own process."""

import os
import platform
import re
import shutil
import subprocess
import sys
import textwrap

import pytest

from memtype import _core
from memtype.sources.libc import AUTOMATIC
from tests.helpers import FULL, ROOT, run_python
from tests.registrars.needs import lacking

PRELUDE = """
import ctypes, mmap, os, signal, threading, time
import memtype
from memtype import Cache, _core
from tests.helpers import PAGE, READ_WRITE, libc, map_pages, memfd_create, unmap

MIB = 1 << 20

def sources(cache):
    return {row.name: row.active or row.reason for row in cache.status() if row.kind == "source"}

def hears(cache):
    address = map_pages(PAGE)
    guard = cache.guard(address, PAGE)
    was_valid = guard is not None and guard.valid
    unmap(address, PAGE)
    return was_valid and not guard.valid

def protect_libc(protection):
    page = ctypes.cast(libc.munmap, ctypes.c_void_p).value & -PAGE
    assert libc.mprotect(page, PAGE, protection | mmap.PROT_EXEC) == 0

def mappings():
    with open("/proc/self/maps") as listing:
        return len(listing.readlines())
"""

pytestmark = pytest.mark.skipif(
    bool(_core.hooks_objection()), reason=_core.hooks_objection() or "never"
)
automatic = pytest.mark.skipif(not AUTOMATIC, reason="the source starts only when named here")


def run(code, timeout=120, **env):
    """Runs a snippet with default settings, or names the libc source where it is not automatic."""
    settings = {"MEMTYPE_SOURCES": "auto" if AUTOMATIC else "libc", **env}
    return run_python(PRELUDE + textwrap.dedent(code), settings, timeout)


# Starting, and falling back


@automatic
def test_the_first_guard_starts_it_and_detect_does_not():
    run("""
        cache = Cache()
        cache.detect(bytearray(MIB))
        assert _core.hooks_sites() == 0 and "libc" not in sources(cache)
        threads = len(os.listdir("/proc/self/task"))
        assert hears(cache) and sources(cache)["libc"] is True
        assert len(os.listdir("/proc/self/task")) == threads
        sites = _core.hooks_sites()
        cache.close()
        assert hears(Cache()) and _core.hooks_sites() == sites > 0
    """)


def test_the_setting_forbids_it_even_by_name():
    code = """
        cache = Cache(sources=["libc"])
        hears(cache)
        assert "MEMTYPE_HOOKS=0" in sources(cache)["libc"] and _core.hooks_sites() == 0
    """
    run(code, MEMTYPE_HOOKS="0")


@automatic
def test_it_falls_back_where_new_code_is_forbidden(fall_back):
    code = """
        if libc.prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))):  # PR_SET_MDWE
            raise SystemExit(print("lacking"))
        cache = Cache()
        assert hears(cache) and sources(cache)["userfaultfd"] is True
        assert "may not make new code" in sources(cache)["libc"] and _core.hooks_sites() == 0
    """
    if run(code):
        pytest.skip("PR_SET_MDWE needs Linux 6.3")


@automatic
def test_it_falls_back_under_address_sanitizer(fall_back):
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.exists(runtime):
        lacking("libasan is not installed")
    code = """
        cache = Cache()
        assert hears(cache) and sources(cache)["userfaultfd"] is True
        assert "sanitizer" in sources(cache)["libc"] and _core.hooks_sites() == 0
    """
    # Older runtimes crash under newer kernels' address randomisation.
    command = ["setarch", "-R", "env", f"LD_PRELOAD={runtime}", "ASAN_OPTIONS=detect_leaks=0"]
    subprocess.run([*command, sys.executable, "-c", PRELUDE + textwrap.dedent(code)], check=True)


@pytest.mark.full
def test_it_falls_back_under_valgrind():
    if not shutil.which("valgrind"):
        lacking("valgrind is not installed")
    code = PRELUDE + textwrap.dedent("""
        cache = Cache(drivers=["host"], sources=["libc", "auto"])
        address = map_pages(PAGE)
        assert cache.guard(address, PAGE) is None or hears(cache)
        assert "valgrind" in sources(cache)["libc"] and _core.hooks_sites() == 0
    """)
    subprocess.run(["valgrind", "-q", "--tool=none", sys.executable, "-c", code], check=True)


UNHEARD = {
    "munmap": """
        long munmap(void *address, long length) { return unmap(address, length); }
    """,
    "free": """
        void __libc_free(void *);
        void free(long *block) {  /* glibc notes a mapped block's size, and the bit 2, before it */
            if (block && block[-1] & 2)
                unmap((char *)(block - 2) - block[-2], block[-2] + (block[-1] & ~7));
            else
                __libc_free(block);
        }
    """,
}


@automatic
@pytest.mark.parametrize("route", UNHEARD)
def test_the_self_test_refuses_a_library_that_goes_round_libc(route, tmp_path):
    unmap = """
        static long unmap(void *address, long length) {
            long result = 11;
            __asm__ volatile("syscall" : "+a"(result) : "D"(address), "S"(length) : "rcx", "r11");
            return result;
        }
    """
    command = ["cc", "-w", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "inline.so"]
    subprocess.run(command, input=unmap + UNHEARD[route], text=True, check=True)
    code = f"""
        cache = Cache()
        hears(cache)
        assert "did not hear this process's {route}()" in sources(cache)["libc"]
    """
    run(code, LD_PRELOAD=str(tmp_path / "inline.so"))


DETOURS = """
    long syscall(long, ...);
    long detour(void *address, long length) {
    #if OWN_INSTRUCTION
        long result = 11;
        __asm__ volatile("syscall" : "+a"(result) : "D"(address), "S"(length) : "rcx", "r11");
        return result;
    #else
        return syscall(11, address, length);
    #endif
    }
"""


@automatic
@pytest.mark.parametrize(("own", "trampoline"), [(0, True), (1, False), (1, True)])
def test_a_later_patcher_ends_guards_at_once_if_it_goes_round_libc(own, trampoline, tmp_path):
    library = str(tmp_path / "detour.so")
    command = ["cc", "-shared", "-fPIC", f"-DOWN_INSTRUCTION={own}", "-xc", "-"]
    subprocess.run([*command, "-o", library], input=DETOURS, text=True, check=True)
    run(f"""
        def address_of(function):
            return ctypes.cast(function, ctypes.c_void_p).value

        def jump_to(address):  # through r11
            return bytes.fromhex("49bb") + address.to_bytes(8, "little") + bytes.fromhex("41ffe3")

        def overwrite_munmap(code):
            protect_libc(READ_WRITE)
            ctypes.memmove(address_of(libc.munmap), code, len(code))
            protect_libc(mmap.PROT_READ)

        cache, pages = Cache(), map_pages(2 * PAGE)
        goes, stays = cache.guard(pages, PAGE), cache.guard(pages + PAGE, PAGE)
        target = address_of(ctypes.CDLL({library!r}).detour)
        if {trampoline}:
            code, target = jump_to(target), map_pages(PAGE, prot=READ_WRITE | mmap.PROT_EXEC)
            ctypes.memmove(target, code, len(code))
        before = ctypes.string_at(address_of(libc.munmap), 13)
        overwrite_munmap(jump_to(target))
        unmap(pages, PAGE)
        assert not goes.valid
        overwrite_munmap(before)
        assert stays._change == {"unknown" if own else None!r}
    """)


def test_a_change_to_libc_ends_no_guard_and_the_hooks_are_tested_again():
    run("""
        cache, address = Cache(), map_pages(PAGE)
        guard = cache.guard(address, PAGE)
        protect_libc(READ_WRITE)
        protect_libc(mmap.PROT_READ)
        assert guard.valid and hears(cache) and sources(cache)["libc"] is True
        assert guard.valid
        unmap(address, PAGE)
        assert not guard.valid
    """)


@automatic
def test_it_falls_back_if_libc_stays_writable(fall_back):
    run("""
        import memtype.sources.libc
        memtype.sources.libc._PATIENCE_SECONDS = 0
        cache = Cache()
        guard = cache.guard(map_pages(PAGE), PAGE)
        protect_libc(READ_WRITE)
        assert not guard.valid  # after a second's wait for the patch to end
        assert any(hears(cache) for _ in range(5))
        assert "writable" in sources(cache)["libc"] and sources(cache)["userfaultfd"] is True
    """)


@automatic
def test_code_that_another_patcher_has_left_writable_stays_so(fall_back):
    run("""
        import memtype.sources.libc
        memtype.sources.libc._START_SECONDS = 0.01
        protect_libc(READ_WRITE)
        cache = Cache()
        assert hears(cache) and "writable" in sources(cache)["libc"]
        code = ctypes.cast(libc.munmap, ctypes.c_void_p).value
        ctypes.memmove(code, ctypes.string_at(code, 1), 1)
    """)


def test_dlclose_leaves_the_hooks_loaded():
    run("""
        import _ctypes
        assert hears(Cache())
        handle = ctypes.CDLL(_core.__file__)._handle
        for _ in range(2):  # this handle, and Python's own
            _ctypes.dlclose(handle)
        assert hears(Cache())
    """)


def test_a_second_copy_of_memtype_names_the_first(tmp_path):
    (tmp_path / "memtype").mkdir()
    copy = shutil.copy(_core.__file__, tmp_path / "memtype")
    run(f"""
        import importlib.util, pytest
        assert hears(cache := Cache())
        spec = importlib.util.spec_from_file_location("vendored._core", {copy!r})
        with pytest.raises(RuntimeError, match="another copy of memtype"):
            importlib.util.module_from_spec(spec).hooks_install()
        assert hears(cache)
    """)


def test_a_forked_child_hears_its_own_frees_and_the_parent_keeps_its_guards():
    run("""
        cache, address = Cache(), map_pages(PAGE)
        guard = cache.guard(address, PAGE)
        if not (child := os.fork()):
            os._exit(guard.valid or not hears(cache) or sources(cache)["libc"] is not True)
        assert os.waitpid(child, 0)[1] == 0
        import subprocess
        subprocess.run("true", check=True)
        os.waitpid(os.posix_spawn("/bin/true", ["true"], {}), 0)
        assert guard.valid and hears(cache)
    """)


# What ends a guard, and what does not


def test_other_memorys_unmaps_end_nothing():
    run("""
        cache, address = Cache(), map_pages(3 * PAGE)
        guard = cache.guard(address + PAGE, PAGE)
        for _ in range(20_000):  # more than a ring of events holds
            map_pages(PAGE, at=address)
        for _ in range(20_000):
            cache.detect(address + 2 * PAGE, 1)
            map_pages(PAGE, at=address + 2 * PAGE)
        for advice in (mmap.MADV_DONTFORK, mmap.MADV_DOFORK, mmap.MADV_WILLNEED):
            libc.madvise(address, 3 * PAGE, advice)
        assert guard.valid
        map_pages(PAGE, at=address + PAGE)
        assert not guard.valid
    """)


def test_an_answer_does_not_outlive_its_mapping():
    run("""
        cache = Cache()
        assert hears(cache)
        for _ in range(2000):
            address = map_pages(PAGE, at=1 << 37)
            cache.detect(address, PAGE)
            assert cache.lookup(address) is not None
            unmap(address, PAGE)
            assert cache.lookup(address) is None
    """)


@pytest.mark.slow
@pytest.mark.parametrize("paused", [False, True], ids=["freely", "paused"])
@pytest.mark.parametrize(
    ("how", "pairs"), [(0, 1), (0, 4), (1, 2), (2, 2)], ids=["munmap", "many", "mremap", "madvise"]
)
def test_no_guard_survives_the_reuse_of_its_address(racers, how, pairs, paused):
    rounds = 100_000 if FULL else 2000 if paused else 10_000
    code = f"""
        with_gil, without = ctypes.PyDLL({str(racers)!r}), ctypes.CDLL({str(racers)!r})
        cache = Cache()
        assert hears(cache) and with_gil.attach(ctypes.py_object(cache))

        def pause_threads():
            libc.signal(signal.SIGUSR1, libc.usleep)  # for as many microseconds as its number
            while {paused}:
                for thread in map(int, os.listdir("/proc/self/task")):
                    if thread != threading.get_native_id():
                        libc.tgkill(os.getpid(), thread, signal.SIGUSR1)
                time.sleep(0.0001)

        threading.Thread(target=pause_threads, daemon=True).start()
        assert without.race({how}, {pairs}, {rounds // pairs}) == 0
        assert sources(cache)["libc"] is True
    """
    run(code, timeout=280)


# Not disturbing the program


def test_free_returns_after_every_descriptor_was_closed():
    run("""
        cache, block = Cache(), libc.malloc(64 * MIB)
        guard = cache.guard(block, 64 * MIB)
        os.closerange(3, 256)
        pipes = [os.pipe() for _ in range(4)]
        assert guard.valid
        libc.free(block)
        assert not guard.valid and hears(cache)
    """)


def test_threads_that_trim_their_arenas_leave_other_guards_alone():
    run("""
        cache, address = Cache(), map_pages(PAGE)
        guard, ended = cache.guard(address, PAGE), []

        def churn():
            for _ in range(100):
                blocks = [libc.malloc(100_000) for _ in range(64)]
                last = cache.guard(blocks[-1], 100_000)
                for block in blocks:
                    libc.free(block)
                libc.malloc_trim(0)
                ended.append(last is None or not last.valid)

        threads = [threading.Thread(target=churn) for _ in range(2)]
        for thread in threads:
            thread.start()
        while any(thread.is_alive() for thread in threads):
            assert guard.valid and cache.guard(address, PAGE).valid
        assert len(ended) == 200 and any(ended) and guard.valid
    """)


def test_detect_on_a_file_mapping_is_still_a_hit():
    run("""
        cache, file = Cache(), memfd_create("file")
        assert hears(cache)
        os.ftruncate(file, MIB)
        view = mmap.mmap(file, MIB)
        cache.detect(view)
        before = cache.stats().driver_calls
        for _ in range(100):
            cache.detect(view)
        assert cache.stats().driver_calls == before
    """)


def test_the_kernel_is_not_asked_about_the_newest_mapping():
    run("""
        import resource
        from tests.seccomp import refuse_procmap_query
        cache = Cache(drivers=["host"])
        assert cache.guard(map_pages(MIB, at=1 << 37), MIB)  # the first one here calls malloc
        refuse_procmap_query()
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))  # so /proc/self/maps cannot be read
        address = map_pages(MIB - 1, at=1 << 37)
        info = cache.detect(address, 8)
        assert (info.type, info.base, info.size) == (memtype.MemType.HOST, address, MIB)
        guard = cache.guard(address, MIB)
        assert guard.valid
        unmap(address, MIB)
        assert not guard.valid
    """)


def test_the_newest_mapping_is_never_taken_for_what_it_was():
    run("""
        from registry import Access, Registry

        class Accesses:
            def register(self, address, nbytes, info, access): return access
            def deregister(self, handle): pass

        cache, reg, file = memtype.default_cache(), Registry(Accesses()), memfd_create("pages")
        assert hears(cache)
        for change in (
            lambda address: unmap(address, PAGE),
            lambda address: libc.mprotect(address, PAGE, 0),
            lambda address: map_pages(PAGE, at=address, prot=0),
        ):
            address = map_pages(PAGE, at=1 << 37)
            change(address)
            assert cache.detect(address, 8).type is memtype.MemType.UNKNOWN
        with reg.acquire(map_pages(PAGE, at=1 << 37, prot=mmap.PROT_READ), 8) as lease:
            assert lease.handle == Access.READ
        for flags in (mmap.MAP_SHARED, mmap.MAP_PRIVATE):
            os.ftruncate(file, PAGE)
            guard = cache.guard(map_pages(PAGE, at=1 << 37, flags=flags, fd=file), PAGE)
            os.ftruncate(file, 0)
            assert not (guard and guard.valid)
    """)


def test_a_mapping_that_another_thread_changed_during_its_mmap_is_not_taken_for_new():
    """MAP_POPULATE keeps mmap in the kernel after the mapping has appeared. A signal's handler then
    holds the thread inside the hook: it sleeps for a second, or until the next signal."""
    run("""
        cache, start, size = Cache(drivers=["host"]), 1 << 37, 32 * MIB
        last, turn, mapper = start + size - PAGE, threading.Barrier(2), threading.get_ident()
        assert cache.guard(map_pages(PAGE, at=start), PAGE)
        libc.signal(signal.SIGHUP, libc.sleep)
        libc.signal(signal.SIGUSR1, libc.getpid)

        def unmap_last_page():
            while True:
                turn.wait()
                while libc.msync(ctypes.c_void_p(last), PAGE, 0):
                    pass
                signal.pthread_kill(mapper, signal.SIGHUP)
                unmap(last, PAGE)
                time.sleep(0.02)
                signal.pthread_kill(mapper, signal.SIGUSR1)
                turn.wait()

        threading.Thread(target=unmap_last_page, daemon=True).start()
        for _ in range(4):
            turn.wait()
            map_pages(size, at=start, flags=mmap.MAP_PRIVATE | mmap.MAP_ANON | mmap.MAP_POPULATE)
            turn.wait()
            assert cache.detect(last, 8).type is memtype.MemType.UNKNOWN
            unmap(start, size)
    """)


def test_many_small_buffers_need_few_looks_at_the_mappings():
    """Before Linux 6.11 each look reads all of /proc/self/maps."""
    run("""
        from tests.seccomp import refuse_procmap_query
        refuse_procmap_query()
        cache, blocks = Cache(drivers=["host"]), [libc.malloc(100_000) for _ in range(3000)]
        before = mappings()
        guards = [cache.guard(block, 100_000) for block in blocks]
        assert all(guard.valid for guard in guards)
        assert cache.stats().driver_calls < 30 and mappings() < before + 20
    """)


def test_a_guarded_reservation_can_still_grow():
    run("""
        cache, address = Cache(), map_pages(2 * MIB, prot=0)
        libc.mprotect(address, MIB, READ_WRITE)
        guard = cache.guard(address, MIB)
        libc.mprotect(address + MIB, MIB, READ_WRITE)
        assert guard.valid
        assert libc.mremap(address, 2 * MIB, 8 * MIB, 1, None) != 2**64 - 1
    """)


@pytest.mark.slow
def test_it_adds_no_mappings_but_its_stubs():
    run("""
        cache, arena = Cache(), map_pages(50_000 * 8 * PAGE, flags=0x4022)  # MAP_NORESERVE too
        cache.detect(arena, PAGE)
        before = mappings()
        guard = cache.guard(arena, PAGE)
        for index in range(50_000):
            map_pages(8 * PAGE, at=arena + index * 8 * PAGE, flags=0x4022)
        assert not guard.valid and mappings() < before + 20
    """)


@pytest.mark.slow
def test_a_process_that_frees_guarded_memory_can_be_stopped():
    run("""
        ready, tell = os.pipe()
        if not (child := os.fork()):
            cache = Cache()
            def free_for_ever():
                while True:
                    hears(cache)  # not always: the other thread may be stopped in an unmap there
            if not hears(cache):
                os._exit(1)
            threading.Thread(target=free_for_ever).start()
            os.write(tell, b".")
            free_for_ever()
        os.read(ready, 1)
        try:
            for _ in range(100):
                os.kill(child, signal.SIGSTOP)
                assert os.WIFSTOPPED(os.waitpid(child, os.WUNTRACED)[1])
                os.kill(child, signal.SIGCONT)
                time.sleep(0.001)
        finally:
            os.kill(child, signal.SIGKILL)
    """)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it reads x86-64 code")
def test_the_code_in_a_hook_uses_no_vector_register_no_library_and_no_thread_local():
    listing = subprocess.check_output(["objdump", "-d", _core.__file__], text=True, cwd=ROOT)
    functions = dict(re.findall(r"^\w+ <(\S+)>:\n(.*?)\n\n", listing, re.DOTALL | re.MULTILINE))
    reached, waiting = set(), ["mt_hook"]
    while waiting:
        reached.add(name := waiting.pop())
        assert not re.findall(r".*(?:%[xyz]mm|%fs:|call +\*|@).*", functions[name]), name
        targets = re.findall(r"\s(?:call|j\w+) +\w+ <([^>+]+)", functions[name])
        waiting += set(targets) - reached - {"call_on_code"}  # see hook_patchers.c
    assert {"mt_publish", "mt_make_call", "mt_raw_call"} <= reached
