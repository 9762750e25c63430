"""SymmetricHeap. The scenarios that every rank runs are in ranks.py."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys

import pytest

from memtype.heap import SymmetricHeap
from memtype.heap._sharing import frames
from memtype.heap._symmetric import sockets
from tests.heap.peer import Peer
from tests.helpers import ROOT
from tests.registrars.needs import OPEN_MPI

BACKENDS = ["host"] + [
    name
    for name, package in (("cuda", "cuda"), ("hip", "rocm"))
    if importlib.util.find_spec(package)
]


def expected(size, backends):
    return sorted(f"rank {rank} passed on {name}" for rank in range(size) for name in backends)


# The ranks are forked from one process, so that torch is imported only once.
LAUNCHER = """
import os, runpy, sys, torch.distributed
ranks = []
for rank in range(int(os.environ["WORLD_SIZE"])):
    if not (child := os.fork()):
        os.environ["RANK"] = str(rank)
        runpy.run_module("tests.heap.ranks", run_name="__main__")
    ranks.append(child)
print([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in ranks])
"""


def run_gloo(folder, size, backends):
    pytest.importorskip("torch")
    shared = {"STORE": str(folder / "store"), "WORLD_SIZE": str(size), "GLOO_SOCKET_IFNAME": "lo"}
    command = [sys.executable, "-c", LAUNCHER, "gloo", *backends]
    with subprocess.Popen(
        command,
        env=os.environ | shared,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        process_group=0,
    ) as job:
        try:
            *lines, statuses = job.communicate(timeout=200)[0].splitlines()
        except BaseException:
            os.killpg(job.pid, signal.SIGKILL)
            raise
    assert sorted(lines) == expected(size, backends)
    assert statuses == str([0, -9, 0, 0][:size])


@pytest.mark.slow
def test_four_ranks_under_gloo(tmp_path):
    run_gloo(tmp_path, 4, ["host"])


@pytest.mark.gpu
def test_two_ranks_on_one_gpu(tmp_path):
    run_gloo(tmp_path, 2, ["cuda"])


@pytest.mark.slow
@pytest.mark.full
def test_four_ranks_under_mpi():
    if not (importlib.util.find_spec("mpi4py") and shutil.which("mpiexec")):
        pytest.skip("needs mpi4py and mpiexec")
    command = ["mpiexec", "-n", "4", sys.executable, "-m", "mpi4py", "-m", "tests.heap.ranks"]
    command += ["mpi", *BACKENDS]
    done = subprocess.run(
        command, env=os.environ | OPEN_MPI, stdout=subprocess.PIPE, text=True, cwd=ROOT, timeout=200
    )
    assert (done.returncode, sorted(done.stdout.splitlines())) == (0, expected(4, BACKENDS))


@pytest.mark.parametrize("group", [None, 4, "world"])
def test_what_is_no_group(group):
    with pytest.raises(TypeError, match="process group or an mpi4py communicator"):
        SymmetricHeap(group)


@pytest.mark.parametrize(
    ("uid", "secret", "admitted"),
    [(None, "right", True), (None, "wrong", False), (60001, "right", False)],
)
def test_the_listener_admits_only_the_same_user_with_the_secret(uid, secret, admitted):
    if uid and os.geteuid():
        pytest.skip("needs root, to become another user")
    name, mesh = f"\0memtype-test-{os.getpid()}", sockets.Mesh(0)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener, Peer("host") as caller:
        listener.bind(name)
        listener.listen()
        caller("from memtype.heap._sharing import frames")
        caller("from memtype.heap._symmetric import sockets")
        caller(f"{uid} and os.setuid({uid})")
        caller(f"link = sockets._socket(); link.connect({name!r})")
        caller(f"frames.write(link, sockets._RANK.pack(1) + b'{secret}', (), frames.Deadline(9))")
        mesh._accept(listener, "right", 2, frames.Deadline(9))
    assert bool(mesh.links) == admitted
    mesh.close()
