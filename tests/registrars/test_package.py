"""The package as a whole, and its examples. Those for verbs run in the guest."""

import importlib.util
import os
import subprocess
import sys

import pytest

from tests.helpers import ROOT, run_python
from tests.registrars.needs import LOOPBACK, lacking
from tests.registrars.ring import Ring

EXAMPLES = ROOT / "docs" / "examples"


def run_example(name, env=None):
    code = f"import runpy; runpy.run_path({str(EXAMPLES / name)!r}, run_name='__main__')"
    return run_python(code, env=env)


def test_importing_it_imports_no_optional_package():
    out = run_python("import sys, registry.registrars; print(*sys.modules)")
    loaded = {name.partition(".")[0] for name in out.split()}
    assert "registry" in loaded
    assert not loaded & {"cuda", "hip", "rocm", "nixl", "nixl_cu13", "numpy", "pyverbs", "torch"}


def test_io_uring_example():
    Ring().close()
    assert "10 blocks arrived" in run_example("io_uring_write.py")


def test_mlock_example():
    lines = run_example("mlock_overlap.py").splitlines()
    assert [line.split()[0] for line in lines] == ["6", "4", "0"]


@pytest.mark.usefixtures("context", "watched")
def test_gpu_host_example():
    assert "10 batches arrived; 1 registrations" in run_example("gpu_host_copy.py")


@pytest.mark.usefixtures("context")
def test_the_gpu_benchmark_runs():
    script = str(ROOT / "bench" / "gpu_registry.py")
    code = f"import runpy, sys; sys.argv[1:] = ['--quick']; runpy.run_path({script!r})['main']()"
    assert "all of that region" in run_python(code)


@pytest.fixture
def nixl():
    if importlib.util.find_spec("nixl_cu13") is None:
        lacking("nixl-cu13 is not installed")


def run_with_torch(*arguments, env=LOOPBACK):
    pytest.importorskip("torch")
    command, env = [sys.executable, *arguments], os.environ | env
    return subprocess.check_output(command, env=env, cwd=ROOT, text=True, timeout=200)


@pytest.mark.slow
@pytest.mark.usefixtures("nixl")
@pytest.mark.full
def test_the_connector_moves_host_memory():
    out = run_with_torch(EXAMPLES / "nixl_connector.py", "cpu")
    assert "3 caches and models arrived on cpu" in out
    assert "prefill: 39 registrations" in out  # each round: the cache once, and 12 weights


@pytest.mark.gpu
@pytest.mark.usefixtures("nixl")
@pytest.mark.parametrize("expandable", [False, True])
def test_the_connector_moves_gpu_memory(expandable):
    env = LOOPBACK | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    out = run_with_torch(EXAMPLES / "nixl_connector.py", "cuda", env=env)
    assert "3 caches and models arrived on cuda" in out


@pytest.mark.slow
@pytest.mark.usefixtures("nixl")
@pytest.mark.full
def test_the_connector_benchmark_runs():
    out = run_with_torch("-m", "bench.connector", "--quick")
    assert "re-allocated each step" in out
    assert "ns an empty call" in out


@pytest.mark.usefixtures("nixl")
def test_nixl_example():
    assert "800000 bytes arrived" in run_example("nixl_read.py", LOOPBACK)
