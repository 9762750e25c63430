"""Libraries that make their own memory system calls, which the libc hooks cannot hear."""

import importlib.util
import json
import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from memtype import _core
from tests.registrars.needs import lacking
from tests.registrars.ring import Ring
from tests.sources.beside_unheard import ROUNDS
from tests.sources.test_libc import pytestmark, run  # noqa: F401

HERE = Path(__file__).parent
WITHOUT_USERFAULTFD = """
import numpy as np
from registry import Registry
from tests.seccomp import refuse_userfaultfd
from tests.sources.beside_unheard import is_cached

class NoDevice:
    def register(self, address, nbytes, info, access): ...
    def deregister(self, handle): ...

refuse_userfaultfd()
reg = Registry(NoDevice())
"""


def compile_library(path, *flags):
    subprocess.run(["cc", "-shared", "-fPIC", *flags, HERE / "unheard.c", "-o", path], check=True)
    return str(path)


@pytest.fixture(scope="module")
def in_c(tmp_path_factory):
    return compile_library(tmp_path_factory.mktemp("unheard") / "libinline.so", "-O2")


@pytest.fixture(scope="module")
def in_go(tmp_path_factory):
    if not shutil.which("go"):
        lacking("Go is not installed")
    path = tmp_path_factory.mktemp("unheard") / "libgo.so"
    command = ["go", "build", "-buildmode=c-shared", "-o", path, HERE / "unheard.go"]
    subprocess.run(command, check=True)
    return str(path)


@pytest.fixture
def wasmtime():
    if not importlib.util.find_spec("wasmtime"):
        lacking("wasmtime is not installed")
    return "wasmtime"


def need_userfaultfd():
    try:
        _core.userfaultfd_probe()
    except OSError:
        lacking("userfaultfd is refused here")


def send(*arguments, **env):
    Ring().close()
    code = f"from tests.sources.beside_unheard import main; main(*{arguments})"
    result = json.loads(run(code, **env))
    print(result)
    assert result["stale"] == 0
    assert result["lost"] > 0, "the library never took its pages away, so this shows nothing"
    assert result["earlier lease valid"] and result["numpy cached"]
    return result


@pytest.mark.parametrize("userfaultfd", ["userfaultfd", "no-userfaultfd"])
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    "which",
    ["in_c", *(pytest.param(name, marks=pytest.mark.full) for name in ("in_go", "wasmtime"))],
)
def test_no_old_bytes_are_sent(request, which, when, userfaultfd):
    library = request.getfixturevalue(which)
    if userfaultfd == "userfaultfd":
        need_userfaultfd()
    # Named, or it would not start beside NVIDIA's HMM.
    sources = "libc,userfaultfd" if os.path.exists("/proc/driver/nvidia") else "auto"
    result = send(library, when, userfaultfd, MEMTYPE_SOURCES=sources)
    (path,) = result["libraries"]
    assert library in path
    if userfaultfd == "userfaultfd":
        assert result["cached"] > ROUNDS // 2  # not while the library's own threads are purging
    else:
        assert result["cached"] == 0
        assert [os.path.basename(path) in reason for reason in result["reasons"]] == [True]


def test_both_sources_are_used_when_both_are_named(in_c):
    need_userfaultfd()
    assert send(in_c, "before", MEMTYPE_SOURCES="libc,userfaultfd")["cached"] == ROUNDS


def test_inline_calls_are_found_however_they_are_compiled(tmp_path):
    ways = [[level, *macro] for level in ("-O0", "-O2", "-Os") for macro in ([], ["-DWRAPPER"])]
    paths = [compile_library(tmp_path / f"lib{n}.so", *flags) for n, flags in enumerate(ways)]
    harmless = compile_library(tmp_path / "libharmless.so", "-O2", "-DHARMLESS")
    run(f"""
        import registry.registrars, memtype.heap, numpy
        cache = Cache()
        ctypes.CDLL({harmless!r})
        assert hears(cache) and cache.stats().unheard_libraries == []
        for path in {paths}:
            ctypes.CDLL(path)
            os.unlink(path)
        assert sorted(cache.stats().unheard_libraries) == [f"{{p}} (deleted)" for p in {paths}]
    """)


def test_constants_in_the_executable_segment_are_not_taken_for_code(tmp_path):
    # As in NVSHMEM, which torch loads. The bytes are a munmap on x86-64, then one on aarch64.
    calls = (
        "0xb8, 11, 0, 0, 0, 0x0f, 0x05, 0x48, 0x3d, 0, 0, 0, 0xe8, 0x1a, 0x80, 0x52, 1, 0, 0, 0xd4"
    )
    constants = tmp_path / "constants.c"
    constants.write_text(f"_Alignas(4) const unsigned char table[8192] = {{[4096] = {calls}}};")
    flags = "-O2", "-Wl,-z,noseparate-code", "-Wl,--build-id", constants
    real = compile_library(tmp_path / "libreal.so", *flags)
    harmless, replaced = (
        compile_library(tmp_path / f"lib{name}.so", *flags, "-DHARMLESS") for name in "ab"
    )
    # A file that is no longer the one that was mapped says nothing, so all of the mapping is read.
    run(f"""
        cache = Cache()
        assert hears(cache)
        loaded = [ctypes.CDLL(path) for path in {[real, harmless, replaced]}]
        os.unlink({replaced!r})
        assert sorted(cache.stats().unheard_libraries) == {[f"{replaced} (deleted)", real]}
    """)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="it is x86-64 assembly")
def test_a_wrapper_is_found_whatever_code_is_round_it(tmp_path):
    wrappers = {
        "after_a_constant": "mov $2, %esi; ret; mov %rsi, %rax; syscall; ret; nop",
        "after_its_caller": "mov $202, %edi; jmp 1f; 1: mov %rdi, %rax; syscall; ret; nop",
        "before_padding": "mov %rdi, %rax; syscall; ret; .byte 0",
        "before_an_error_test": "mov %rdi, %rax; syscall; cmp $-4096, %eax",
        "after_far_load": "mov $11, %eax; cld; mov 0x50f30f9(%rip), %rdi; syscall; push %rbx; ret",
        "after_a_load": "mov $11, %eax; cld; mov (%rbx), %rdi; mov %edx, %esi; syscall; cld; ret",
        "like_a_far_load": "mov $9, %eax; lea 5(%rbx,%rcx,4), %r9; xor %edi, %edi; syscall; ret",
        "from_a_struct": "mov 8(%rdi), %rax; mov (%rdi), %rdi; syscall; ret; nop",
    }
    harmless = {
        "futex_loop": "mov $202, %r8d; 1: mov %r8, %rax; syscall; test %eax, %eax; jne 1b",
        # As in Numba's LLVM: the top half of these offsets is the two bytes of `syscall`.
        "far_address": "mov $11, %eax; ret; lea 0x50f30f9(%rip), %rdi; push %rbx; ret",
        "far_load": "mov $11, %eax; ret; mov 0x50f30f9(%rip), %r9; push %rbx; ret",
    }
    for name, code in (wrappers | harmless).items():
        command = ["cc", "-shared", "-nostdlib", "-Wa,--noexecstack", "-x", "assembler", "-"]
        subprocess.run([*command, "-o", tmp_path / name], input=f"{code}\n".encode(), check=True)
    found = run(f"""
        cache = Cache()
        assert hears(cache)
        for entry in os.scandir({str(tmp_path)!r}):
            ctypes.CDLL(entry.path)
        print(*map(os.path.basename, cache.stats().unheard_libraries))
    """)
    assert set(found.split()) == set(wrappers)


def test_a_library_that_is_rebuilt_and_loaded_again_is_read_again(in_c, tmp_path):
    harmless = compile_library(tmp_path / "libharmless.so", "-O2", "-DHARMLESS")
    run(f"""
        import _ctypes, shutil
        cache, path = Cache(), {str(tmp_path / "libplugin.so")!r}
        assert hears(cache)
        # It keeps its inode, and after the first turns its address.
        for build in [{harmless!r}] * 3 + [{in_c!r}]:
            library = ctypes.CDLL(shutil.copy(build, path))
            assert cache.stats().unheard_libraries == [path] * (build == {in_c!r})
            _ctypes.dlclose(library._handle)
    """)


def test_a_second_libc_is_one_of_them():
    run("""
        cache = Cache()
        assert hears(cache)
        assert libc.dlmopen(ctypes.c_long(-1), b"libc.so.6", os.RTLD_NOW)
        assert [os.path.basename(path) for path in cache.stats().unheard_libraries] == ["libc.so.6"]
    """)


def test_only_arrays_that_own_their_memory_rest_on_the_hooks(in_c):
    if not importlib.util.find_spec("torch"):
        lacking("torch is not installed")
    run(
        WITHOUT_USERFAULTFD
        + f"""
import array, torch
from memtype import heap
library = ctypes.CDLL({in_c!r})
file = memfd_create("own")
os.ftruncate(file, MIB)
own = dict(
    numpy=np.ones(MIB), view=np.ones(MIB)[5000:], torch=torch.ones(MIB),
    bytes=bytes(MIB), bytearray=bytearray(MIB), memoryview=memoryview(bytearray(MIB))[9:],
    array=array.array("b", bytes(MIB)), ctypes=ctypes.create_string_buffer(MIB),
    mmap=mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE), file=mmap.mmap(file, MIB),
    on_bytes=np.frombuffer(bytearray(MIB)), heap=heap.alloc(MIB),
    shared=torch.ones(MIB).share_memory_(), on_heap=np.asarray(heap.alloc(MIB)),
)
time.sleep(0.02)  # before Linux 6.13, a file that has only just changed is not cached
assert [name for name, buffer in own.items() if not is_cached(reg, buffer)] == []
rows = np.ones((64, 6000), np.uint8)  # their regions merge
assert all([is_cached(reg, row) for row in rows])

def foreign():
    return (ctypes.c_char * MIB).from_address(map_pages(MIB))
wrappers = [
    foreign(), memoryview(foreign()), np.frombuffer(foreign()),
    torch.frombuffer(foreign(), dtype=torch.uint8), torch.from_numpy(np.frombuffer(foreign())),
    torch.from_dlpack(np.frombuffer(foreign())), np.from_dlpack(np.frombuffer(foreign())),
    torch.ones(MIB).numpy(),  # which makes its storage fixed in size, as a wrapper's is
]
assert [is_cached(reg, wrapper) for wrapper in wrappers] == [False] * 8
assert memtype.default_cache().stats().unheard_libraries == [{in_c!r}]
"""
    )


def test_no_array_rests_on_the_hooks_if_malloc_is_the_librarys(tmp_path):
    library = compile_library(tmp_path / "libmalloc.so", "-O2", "-DMALLOC")
    run(WITHOUT_USERFAULTFD + "assert not is_cached(reg, np.ones(MIB))", LD_PRELOAD=library)


def test_an_address_that_the_library_has_unmapped_is_not_host(tmp_path):
    library = compile_library(tmp_path / "libwrapper.so", "-O2", "-DWRAPPER")
    run(f"""
        assert hears(memtype.default_cache())
        library, address = ctypes.CDLL({library!r}), map_pages(64 * MIB)
        assert memtype.detect(address, 8).type is memtype.MemType.HOST
        assert library.unmap(ctypes.c_void_p(address), 64 * MIB) == 0
        assert memtype.detect(address, 8).type is memtype.MemType.UNKNOWN
        address = map_pages(MIB)  # the same, if it goes before its first detect
        assert library.unmap(ctypes.c_void_p(address), MIB) == 0
        assert memtype.detect(address, 8).type is memtype.MemType.UNKNOWN
    """)


def test_doctor_and_the_dump_name_the_library(in_c, tmp_path):
    (tmp_path / "loads_it.py").write_text(f"import ctypes; ctypes.CDLL({in_c!r})")
    output = run(f"""
        import sys
        from memtype.cli import _doctor
        from memtype._report.dump import collect
        from memtype import _instances
        sys.path.append({str(tmp_path)!r})
        _doctor._at_work(["loads_it"])
        for entry in _instances.entries():
            if entry.kind == "cache":
                assert collect._record(entry, 0).unheard_libraries == [{in_c!r}]
    """)
    assert f"{in_c} makes its own memory system calls" in " ".join(output.split())


def test_batches_and_publications_of_arrays_stay_guarded_beside_one(in_c):
    code = f"""
from registry import Access
library = ctypes.CDLL({in_c!r})
arrays = [np.ones(5000 + n, np.uint8) for n in range(40)]
rows, pool = np.ones((40, 5000), np.uint8), mmap.mmap(-1, MIB, flags=mmap.MAP_PRIVATE)
for batch in (arrays, list(rows), memtype.segments(np.ones((40, 9000), np.uint8)[:, :4000])):
    reg.acquire_many(batch).release()
    before = reg.stats().registrations
    reg.acquire_many(batch).release()
    assert reg.stats().registrations == before, reg.stats().uncached_reasons
publication = reg.publish(pool, access=Access.REMOTE_READ)
pool.madvise(mmap.MADV_DONTNEED)
assert not publication.valid
"""
    run(WITHOUT_USERFAULTFD + code)
