"""Dumps under a real mpirun and torchrun, on loopback."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cli.command import MEMTYPE, memtype, running, until
from tests.registrars.needs import OPEN_MPI, lacking

MPIRUN = ["mpirun", "-n", "4"]
WORK = "import os, sys, time, memtype\nfor _ in range(5): memtype.detect(b'bytes')\n"


@pytest.fixture
def mpi(monkeypatch):
    if not (importlib.util.find_spec("mpi4py") and shutil.which("mpirun")):
        lacking("needs mpi4py and mpirun")
    for name, value in OPEN_MPI.items():
        monkeypatch.setenv(name, value)


def report(folder):
    return json.loads(memtype("stats", "--json", folder).stdout)


def ranks(found):
    return sorted(rank["rank"] for rank in found["ranks"])


def test_two_runs_of_four_ranks_with_one_file_name_lose_nothing(mpi, tmp_path):
    (tmp_path / "job.py").write_text(WORK)
    for _ in range(2):
        command = [*MPIRUN, *MEMTYPE, "run", "-o", "out.json", "job.py"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
        assert done.stderr.count("out.json") >= 3  # each rank that finds the name taken says so
    found = report(tmp_path)
    assert [(run["dumps"], run["reported"]) for run in found["runs"]] == [(4, False), (4, True)]
    assert ranks(found) == [0, 1, 2, 3]
    assert found["caches"][0]["hits"] + found["caches"][0]["misses"] == 20


def test_ranks_stuck_in_a_barrier_are_seen_dumped_and_ended(mpi, tmp_path):
    (tmp_path / "job.py").write_text(
        WORK + "from mpi4py import MPI\n"
        "os.write(1, b'%d %d\\n' % (MPI.COMM_WORLD.rank, os.getpid()))\n"
        "time.sleep(600) if MPI.COMM_WORLD.rank == 0 else MPI.COMM_WORLD.Barrier()\n"
    )
    options = ["-o", "dumps/{rank}.json", "--trigger", "signal:USR1,signal:TERM"]
    with running([*MEMTYPE, "run", *options, *MPIRUN, sys.executable, "job.py"], tmp_path) as job:
        pids = dict(map(int, job.stdout.readline().split()) for _ in range(4))

        def top_shows_every_rank():
            lines = memtype("top", "--interval", "0.1").stdout.splitlines()
            rows = [line.split()[:3] for line in lines]
            return all([str(rank), str(pid), "0"] in rows for rank, pid in pids.items())

        until(top_shows_every_rank)  # on busy cores a rank can take longer than top waits
        os.kill(pids[2], signal.SIGUSR1)
        until((tmp_path / "dumps/2.json").exists)
        assert not (tmp_path / "dumps/1.json").exists()
        os.kill(pids[1], signal.SIGTERM)
        assert job.wait(60) == 128 + signal.SIGTERM
    assert {1, 2} <= set(ranks(report(tmp_path / "dumps")))


@pytest.mark.slow
def test_when_one_torchrun_rank_raises_the_others_still_dump(tmp_path):
    if not importlib.util.find_spec("torch"):
        lacking("needs torch")
    (tmp_path / "job.py").write_text(
        WORK + "open('ready' + os.environ['RANK'], 'w')\n"
        "while os.environ['RANK'] != '1' or not os.path.exists('ready0'): time.sleep(0.01)\n"
        "raise ValueError('planted')\n"
    )
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    done = memtype("run", "-o", "dumps", *torchrun, *loopback, "job.py", cwd=tmp_path)
    assert (done.returncode, "planted" in done.stderr) == (1, True)
    assert "had imported" not in done.stderr
    found = report(tmp_path / "dumps")
    assert (ranks(found), len(found["runs"])) == ([0, 1], 1)
