"""The hooks on their own, through the scenarios in libc_*.c. `.ci/hooks`
runs the same ones on other versions of glibc and on aarch64."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import FULL, ROOT
from tests.registrars.needs import lacking
from tests.sources.other_patchers import find_ucx

SOURCES = [
    *(ROOT / "tests/sources").glob("libc_*.c"),
    *(ROOT / "memtype/_core/linux").glob("hook*.c"),
    ROOT / "memtype/_core/linux/inline_calls.c",
    ROOT / "memtype/_core/linux/kernel_numbers.c",
    ROOT / "memtype/_core/linux/mappings.c",
]
FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-O2", "-Wall", "-Wextra", "-Werror", "-pthread", "-fPIC"]
LACKING = 77

ONCE = """routes channels bad_arguments marks registers backtraces children old_kernel flights
    disturbances patch_lost far_stubs no_new_code late_clear
    huge_pages sleeper early_test missed_unmaps segments jumps_out cancellations
    patcher_that_goes_round_libc patcher_that_stops_the_code hold_after_a_hold_that_ran_out
    later_patcher earlier_patcher first_instructions earlier_tracer""".split()  # noqa: SIM905
SEGMENTS = [
    "aligned_replacements",
    "huge_segments",
    "segments_without_resources",
    "signal_during_shmat",
]
# These stop at every instruction of a hook in turn, which takes seconds.
STEPPED = [
    pytest.param(name, marks=pytest.mark.full) for name in ("every_pause", "every_backtrace")
]
ROUNDS = {
    "under_threads": 500 if FULL else 10,
    "race": 100_000 if FULL else 10_000,
    "every_offset": 12_800 if FULL else 640,
    "race_restless_patcher": 500 if FULL else 20,
    "race_pausing_patcher": 20 if FULL else 2,
}

pytestmark = pytest.mark.skipif(
    platform.machine() not in ("x86_64", "aarch64"), reason="there are no hooks for this machine"
)


def run(*command, cwd=None):
    return subprocess.run(command, capture_output=True, text=True, timeout=1200, cwd=cwd)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    """The same code is also linked as a library, `program` with the suffix .so."""
    folder, compiler = tmp_path_factory.mktemp("hooks"), os.environ.get("CC", "cc")

    def compile_(*arguments):
        done = run(compiler, *FLAGS, *arguments, cwd=folder)
        assert done.returncode == 0, done.stderr

    compile_("-c", f"-iquote{ROOT / 'memtype/_core'}", *SOURCES)
    compile_(*folder.glob("*.o"), "-o", "hooks", "-ldl")
    compile_(*folder.glob("*.o"), "-o", "hooks.so", "-ldl", "-shared", "-Wl,-Bsymbolic")
    return folder / "hooks"


def play(program, scenario, rounds=0, *library, under=()):
    done = run(*under, program, scenario, str(rounds), *library)
    if done.returncode == LACKING:
        pytest.skip("this kernel or architecture lacks what the scenario needs")
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("scenario", [*ONCE, *SEGMENTS, *STEPPED, *ROUNDS])
def test_scenario(program, scenario):
    play(program, scenario, ROUNDS.get(scenario, 0))


@pytest.mark.parametrize("scenario", SEGMENTS)
def test_segments_where_the_kernel_seems_old(program, scenario):
    play(program, scenario, under=("setarch", platform.machine(), "--uname-2.6"))


@pytest.fixture(params=["system", "wheel"])
def ucx(request):
    return find_ucx(request.param) or lacking(f"the {request.param}'s UCX is not installed")


@pytest.mark.timeout(1200)
def test_no_crash_when_ucx_starts_at_the_same_moment(program, ucx):
    """Each start of UCX 1.22 takes 0.4 s, so the full count is spread over many processes."""
    processes, rounds = (16, 125) if FULL else (2, 2)
    with ThreadPoolExecutor(processes) as pool:
        list(pool.map(lambda _: play(program, "race_ucx", rounds, ucx), range(processes)))


def test_a_later_ucx_hides_no_call(program, ucx):
    play(program, "later_ucx", 0, ucx)


def test_of_two_copies_that_start_together_one_wins_and_the_other_says_so(program):
    play(program, "race_second_copy", 2000 if FULL else 20, program.with_suffix(".so"))


@pytest.mark.full
def test_uprobes_come_and_go_and_every_call_is_heard(program, tmp_path):
    if platform.machine() != "x86_64" or not shutil.which("qemu-system-x86_64"):
        lacking("the guest needs Debian on x86-64, with qemu-system-x86")
    libc = shutil.copy(run("cc", "-print-file-name=libc.so.6").stdout.strip(), tmp_path)
    guest = [sys.executable, ROOT / "tests/rxe_guest.py", "-e", f"LD_LIBRARY_PATH={tmp_path}"]
    done = run(*guest, "--", program, "uprobes", "0", libc)
    assert done.returncode == 0, done.stdout + done.stderr


def test_valgrind_is_refused(program):
    if not shutil.which("valgrind"):
        lacking("valgrind is not installed")
    done = run("valgrind", "-q", "--tool=none", program, "refused", "0")
    assert done.returncode == 0, done.stderr
    assert "valgrind" in done.stdout
