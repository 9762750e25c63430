"""Mooncake, and the weight-sync example over each transport."""

import importlib.util
import itertools
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.helpers import ROOT
from tests.registrars.needs import LOOPBACK, lacking

HERE = Path(__file__).parent
PYTEST = [sys.executable, "-m", "pytest", "-q", f"--confcutdir={HERE}"]
EXAMPLE = [sys.executable, ROOT / "docs" / "examples" / "weight_sync.py"]


def need(*modules):
    for module in modules:
        if importlib.util.find_spec(module) is None:
            lacking(f"{module} is not installed")


def on_loopback_only(*command):
    """Mooncake listens on every address, so it gets a network of its own."""
    alone = [
        "unshare",
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        'ip link set lo up && exec "$@"',
        "-",
    ]
    if not shutil.which("unshare") or subprocess.run([*alone, "true"]).returncode:
        lacking("this needs unshare, ip and the right to make a network namespace")
    return subprocess.run([*alone, *command], cwd=ROOT, env=os.environ | LOOPBACK).returncode


@pytest.mark.slow
def test_mooncake_over_tcp():
    need("mooncake")
    assert on_loopback_only(*PYTEST, HERE / "with_mooncake.py") == 0


@pytest.mark.full
@pytest.mark.parametrize(("name", "module"), [("nixl", "nixl_cu13"), ("mooncake", "mooncake")])
def test_the_example_without_a_nic(name, module, capfd):
    need("torch", module)
    assert on_loopback_only(*EXAMPLE, name) == 0
    out = capfd.readouterr().out
    assert "step: the same keys" in out and "reload: new keys" in out
    assert f"3 versions arrived over {name}" in out


@pytest.mark.gpu
def test_the_example_on_a_gpu():
    need("torch", "nixl_cu13")
    out = subprocess.check_output([*EXAMPLE, "nixl", "--device=cuda"], env=os.environ | LOOPBACK)
    assert b"3 versions arrived over nixl" in out


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("scenario", "expandable"),
    [*itertools.product(["regions", "empty_cache"], [False, True]), ("sleep_and_wake", False)],
)
def test_a_model_on_a_gpu(scenario, expandable):
    """It compares free GPU memory, so run it alone."""
    need("torch", "nixl_cu13")
    env = os.environ | LOOPBACK | {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    command = [sys.executable, "-m", "tests.registrars.models_on_gpu", scenario]
    assert subprocess.run(command, cwd=ROOT, env=env).returncode == 0


@pytest.mark.full
def test_the_benchmark_of_publishing_runs():
    need("torch")
    out = subprocess.check_output([sys.executable, "-m", "bench.weights", "--quick"], cwd=ROOT)
    assert b"refresh(state_dict)" in out


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_three_transports_over_soft_roce(tmp_path):
    programs = ("qemu-system-x86_64", "rdma", "apt-get")
    if platform.machine() != "x86_64" or not all(map(shutil.which, programs)):
        lacking("the Soft-RoCE guest needs Debian on x86-64, with qemu-system-x86 and iproute2")
    need("torch", "nixl_cu13", "mooncake", "pyverbs")
    # NIXL's wheel has a libibverbs of its own, which cannot load Soft-RoCE's provider.
    package = Path(importlib.util.find_spec("nixl_cu13").origin).parent
    (private,) = package.with_name("nixl_cu13.libs").glob("libibverbs-*")
    (tmp_path / private.name).symlink_to("/usr/lib/x86_64-linux-gnu/libibverbs.so.1")
    env = {
        "LD_LIBRARY_PATH": tmp_path,
        "PYTHONPATH": ROOT,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": 1,
        "UCX_TLS": "rc_verbs,ud_verbs",
        "UCX_NET_DEVICES": "rxe0:1",
        "UCX_MODULES": "ib",
    }
    guest = [sys.executable, ROOT / "tests" / "rxe_guest.py", "--timeout=1400", "--memory=3G"]
    guest += [f"--env={name}={value}" for name, value in env.items()]
    inside = [*PYTEST, HERE / "transports_in_guest.py"]
    done = subprocess.run([*guest, "--", *inside], cwd=ROOT, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    assert done.returncode == 0
    assert "10 passed" in done.stdout
