"""The C programs in this folder: lock-free readers against writers, plain and under sanitizers."""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.helpers import FULL, ROOT
from tests.registrars.needs import lacking

WITHOUT_PYTHON = [
    "memtype/_core/ranges",
    "memtype/_core/cache",
    "memtype/_core/linux",
    "registry/_core",
]
SOURCES = [path for folder in WITHOUT_PYTHON for path in (ROOT / folder).glob("*.c")]
FOLDERS = ["memtype/include", "memtype/_core", "registry/_core"]
FLAGS = ["-std=c11", "-D_GNU_SOURCE", "-g1", "-Wall", "-Wextra", "-Werror", "-pthread"]
FLAGS += [f"-iquote{ROOT / folder}" for folder in FOLDERS]
ROUNDS = {"table": 8000, "ring": 8000, "cache": 8000, "pages": 20, "leases": 2000}
ROUNDS["intervals"] = 1000
REFUSED = 77

# Only the plain build is fast enough to meet the narrowest races, so it gets more rounds.
BUILDS = {
    "plain": (["-O2"], 10),
    "address": (["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"], 1),
    "thread": (["-O1", "-fsanitize=thread"], 1),
}


def run(*command, cwd=None):
    env = {**os.environ, "TSAN_OPTIONS": "halt_on_error=1 atexit_sleep_ms=0"}
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=240)


@pytest.fixture(
    scope="module",
    params=[
        "plain",
        *(pytest.param(name, marks=pytest.mark.full) for name in ("address", "thread")),
    ],
)
def launch(request, tmp_path_factory):
    """Builds a program against the core, and runs it."""
    flags, factor = BUILDS[request.param]
    folder = tmp_path_factory.mktemp(request.param)
    compiler = [os.environ.get("CC", "cc"), *FLAGS, *flags]
    (folder / "probe.c").write_text("int main(void) { return 0; }")
    if run(*compiler, "probe.c", "-o", "probe", cwd=folder).returncode:
        lacking(f"the compiler cannot build with {flags}")
    # Older sanitizers cannot start under the address randomisation of newer kernels.
    fixed = ["setarch", platform.machine(), "-R"]
    prefix = fixed if shutil.which("setarch") and not run(*fixed, "true").returncode else []
    if run(*prefix, folder / "probe").returncode:
        lacking(f"a program built with {flags} cannot start here")
    built = run(*compiler, "-c", *SOURCES, cwd=folder)
    assert built.returncode == 0, built.stderr

    def launch(name):
        source = Path(__file__).with_name(f"{name}.c")
        built = run(*compiler, source, *folder.glob("*.o"), "-o", folder / name)
        assert built.returncode == 0, built.stderr
        return run(*prefix, folder / name, str(ROUNDS[name] * factor * (5 if FULL else 1)))

    return launch


@pytest.mark.parametrize("name", ROUNDS)
def test_readers_against_writers(launch, name):
    done = launch(name)
    if done.returncode == REFUSED:
        pytest.skip("userfaultfd is refused here")
    assert (done.returncode, done.stderr) == (0, "")
