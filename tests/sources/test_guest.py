"""A program behaves as it would without us, under each host source that the kernel serves."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from memtype.sources import libc
from tests.helpers import ROOT
from tests.sources.page_losses import BY_ALLOCATOR, NOT_PRIVATE
from tests.standins.cuda import build

SETTINGS = {
    "libc": {"MEMTYPE_SOURCES": "auto" if libc.AUTOMATIC else "libc"},
    "fall-back": {"MEMTYPE_HOOKS": "0"},
    "named": {"MEMTYPE_SOURCES": "userfaultfd"},
}
UNSEEN_BY_USERFAULTFD = {"madvise_guard", "shmat_remap"}


@pytest.fixture(params=SETTINGS)
def source(request):
    if request.param != "libc":
        request.getfixturevalue("userfaultfd" if request.param == "named" else "fall_back")
    return request.param


def command(source, *arguments, **env):
    env = {**os.environ, "MEMTYPE_DRIVERS": "host", **SETTINGS[source], **env}
    return {"args": [sys.executable, *arguments], "env": env, "cwd": ROOT, "text": True}


def run(source, *arguments, **env):
    done = subprocess.run(**command(source, *arguments, **env), capture_output=True, timeout=100)
    assert done.returncode == 0, done.stderr
    return done.stdout


def play(source, scenario, **env):
    at_work = run(source, "-m", "tests.sources.guest_scenarios", scenario, **env).split()
    assert at_work == ["libc" if source == "libc" else "userfaultfd"]


@pytest.mark.parametrize(
    "scenario",
    [
        "close_every_descriptor",
        "commit_a_reservation_and_grow",
        "map_blocks_over_an_arena",
        "send_many_arrays_on_an_old_kernel",
    ],
)
def test_a_program(source, scenario):
    play(source, scenario)


def test_busy_arenas_do_not_hold_up_a_hit_elsewhere(source):
    helper = build("libchurn.so", [Path(__file__).with_name("churn.c")])
    play(source, "hit_beside_busy_arenas", CHURN=str(helper))


@pytest.mark.parametrize("source", ["libc", "fall-back"], indirect=True)
def test_detect_is_as_before_after_an_acquire(source):
    play(source, "detect_files_after_an_acquire")


@pytest.mark.parametrize(
    "scenario",
    [
        "watches_end_with_their_last_use",
        "watches_that_came_to_overlap",
        "a_watch_that_mremap_moved",
        "the_programs_own_userfaultfd_is_left_alone",
    ],
)
def test_no_watch_outlives_its_use(fall_back, scenario):
    play("fall-back", scenario)


def test_the_wait_for_an_unmap_is_bounded_and_only_for_its_own_mapping(fall_back):
    play("fall-back", "a_slow_unmap")


def test_watching_stops_before_the_mappings_run_out(fall_back):
    if int(Path("/proc/sys/vm/max_map_count").read_text()) > 2**21:
        pytest.skip("vm.max_map_count is too high to reach")
    play("fall-back", "watching_stops_before_the_mappings_run_out")


@pytest.mark.parametrize("source", ["fall-back", "named"], indirect=True)
def test_userfaultfd_misses_only_what_the_docs_say(source):
    report = json.loads(run(source, "-m", "tests.sources.send_after_losses"))
    assert "userfaultfd" in report["sources"]
    ways = report["ways"]
    assert {name for name, way in ways.items() if way["stale"]} <= UNSEEN_BY_USERFAULTFD
    private = ways.keys() - NOT_PRIVATE - BY_ALLOCATOR
    assert len(private) >= 15 and all(ways[n]["cached"] and ways[n]["lost"] for n in private)


FREES_FOR_EVER = """
import threading
from registry import Registry
from tests.sources.guest_scenarios import *

def work():
    while True:
        address = map_pages(PAGE)
        reg.acquire(address, PAGE).release()
        unmap(address, PAGE)
        done[0] += 1

reg, done = Registry(Nothing()), [0]
threading.Thread(target=work, daemon=True).start()
for _ in sys.stdin:
    seen = done[0]
    while done[0] < seen + 3:
        time.sleep(0.0002)
    print(flush=True)
os._exit(0)
"""


def test_stopping_and_continuing_a_program_that_frees_registered_memory(source):
    """Under userfaultfd a thread can wait in munmap for the stopped reader, until SIGCONT."""

    def has_stopped(patience):
        deadline = time.monotonic() + patience
        while not os.waitid(os.P_PID, child.pid, os.WSTOPPED | os.WNOHANG):
            if time.monotonic() > deadline:
                return False
            time.sleep(0.0005)
        return True

    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(**command(source, "-c", FREES_FOR_EVER), **pipes) as child:
        try:
            for _ in range(100 if source == "libc" else 20):
                print(file=child.stdin, flush=True)
                assert child.stdout.readline() == "\n"  # it is making progress
                child.send_signal(signal.SIGSTOP)
                assert has_stopped(30 if source == "libc" else 0.05) or source != "libc"
                child.send_signal(signal.SIGCONT)
        finally:
            child.kill()
