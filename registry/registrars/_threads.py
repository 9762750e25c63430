"""Whether this is the only thread that can run, as the kernel sees it.

A thread is "parked" if it waits, with no timeout, on a futex that is private to the process. Only
another thread of the process can wake it. So if all other threads are parked at one moment, they
stay parked until this thread wakes one. Idle OpenMP, OpenBLAS and torch workers are parked.
"""

import os
import re
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

GRACE = 0.5
"""How many seconds a running thread gets to park. Workers spin for up to 0.2 s after a job."""

_TASKS = Path("/proc/self/task")
_FUTEX = {"x86_64": "202", "aarch64": "98"}.get(os.uname().machine)
_PRIVATE_WAITS = {"0x80", "0x89", "0x189"}  # FUTEX_WAIT, and FUTEX_WAIT_BITSET on either clock
_STARTS_NO_COPIES = re.compile(r"(memtype-uffd|cuda-EvtHandlr|cuda[0-9a-f]{11})\n")
"""The names of our C thread and of the CUDA driver's threads. They must match in full, because a
program's threads inherit its name."""
_DRIVER = rb"libcuda\.so"
_TOP_OF_STACK = 1024  # bytes; enough to pass the frames of libc's waits, and reach their caller


class _Thread(NamedTuple):
    call: list[str]
    """The system call that the thread sleeps in: its number, its arguments, the stack pointer and
    the program counter. Empty if the thread runs."""
    switches: list[str]
    """How often it has left a CPU. A thread that wakes and sleeps again has higher counts."""

    @property
    def is_parked(self) -> bool:
        number, _, operation, _, timeout = self.call[:5]
        return number == _FUTEX and operation in _PRIVATE_WAITS and timeout == "0x0"


_restless: set[int] = set()
"""Threads that ran throughout their grace, such as a transport's poller. They get no second one
until they have been seen parked."""


def is_alone(drain: Callable[[], None]) -> bool:
    """Whether no other thread can start a copy until this thread lets it.

    Any other Python thread makes the answer False, even a parked one, so that the answer does not
    depend on when a pool of them happens to be idle. `drain` must wait for the GPU's queued work,
    because a callback in that work could wake a parked thread.
    """
    ours = {threading.get_native_id()}
    for thread in threading.enumerate():
        if thread.ident != threading.get_ident() and not thread.name.startswith("memtype-"):
            return False
        ours.add(thread.native_id or 0)
    deadline = time.monotonic() + GRACE
    while before := _read_all(ours):
        if not all(thread.is_parked for thread in before.values() if thread.call):
            return False
        running = {number for number, thread in before.items() if not thread.call}
        _restless.intersection_update(running)
        if not running:
            if _any_in_driver(before.values()):
                return False
            # The threads are read one at a time, so one may have woken another in between. Two
            # equal readings prove that they were all parked at once.
            drain()
            if _read_all(ours) == before:
                break
        if _restless or time.monotonic() > deadline:
            _restless.update(running)
            return False
        time.sleep(0.001)
    return True


def _any_in_driver(threads: Iterable[_Thread]) -> bool:
    """Whether the driver parked any of these threads, as it does in a blocking synchronize. The
    driver's own thread wakes such a thread, possibly after `drain` has returned.

    An address in the driver's code near the top of a stack is taken for a return address.
    """
    lines = rb"^(\w+)-(\w+) ..x. .*/" + _DRIVER
    found = re.findall(lines, Path("/proc/self/maps").read_bytes(), re.MULTILINE)
    code = [range(int(start, 16), int(end, 16)) for start, end in found]
    try:
        with open("/proc/self/mem", "rb", buffering=0) as memory:
            tops = [os.pread(memory.fileno(), _TOP_OF_STACK, int(t.call[-2], 16)) for t in threads]
    except OSError:  # a thread has ended, so it was not parked for good
        return True
    return any(word in part for part in code for top in tops for word in memoryview(top).cast("Q"))


def _read_all(ignored: set[int]) -> dict[int, _Thread]:
    found = {number: _read(number) for number in _numbers() - ignored}
    return {number: thread for number, thread in found.items() if thread}


def _numbers() -> set[int]:
    return set(map(int, os.listdir(_TASKS)))


def _read(number: int) -> _Thread | None:
    """None for a thread that starts no copies."""
    folder = _TASKS / str(number)
    try:
        if _STARTS_NO_COPIES.fullmatch((folder / "comm").read_text("latin-1")):
            return None
        call = (folder / "syscall").read_text().split()
        switches = re.findall(r"ctxt_switches:\s+(\d+)", (folder / "status").read_text("latin-1"))
    except OSError:  # the thread has just ended, or the kernel will not say
        return _Thread([], [])
    return _Thread([] if call[0] in ("running", "-1") else call, switches)
