"""`memtype run --check`: runs the command as a child, waits for it, and gives the verdict.

Errors that the check finds affect only this process's exit status, and not that of any rank. If a
rank exited with an error, its launcher would stop the whole job.
"""

import contextlib
import ctypes
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NoReturn

import memtype
from memtype._report.dump import supervisor

ERRORS_FOUND = 3
"""The exit status if the command succeeded, but the check did not."""
_STARTUP = Path(memtype.__file__).with_name("_check") / "startup"
_PR_SET_PDEATHSIG = 1
_SIGNALLING_SECONDS = 0.02
"""How long a launcher may take to signal all the processes of a job."""
_PASSED_ON = {
    signal.SIGHUP,
    signal.SIGINT,
    signal.SIGQUIT,
    signal.SIGTERM,
    signal.SIGUSR1,
    signal.SIGUSR2,
    signal.SIGALRM,
    signal.SIGABRT,
}


def run(path: str, words: list[str], environment: dict[str, str]) -> int:
    with tempfile.TemporaryDirectory(prefix="memtype-check-", ignore_cleanup_errors=True) as folder:
        search = os.pathsep.join(filter(None, [str(_STARTUP), environment.get("PYTHONPATH")]))
        settings = {supervisor.FOLDER: folder, "PYTHONPATH": search}
        status = _wait_for(path, words, environment | settings)
        has_errors = _report(Path(folder))
    if status < 0:
        _die(-status)
    return status or (ERRORS_FOUND if has_errors else 0)


def _wait_for(path: str, words: list[str], environment: dict[str, str]) -> int:
    """The command's exit status, or minus the signal that ended it."""
    signals = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    # Restore SIGCHLD's default action. If it were ignored, the child's exit status would be lost.
    on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if not (child := os.fork()):
        try:
            # The parent cannot forward a SIGKILL, so ask the kernel to kill this child if the
            # parent dies.
            ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            os.execve(path, words, environment)
        except OSError as error:
            print(f"memtype: cannot run {path}: {error.strerror}", file=sys.stderr, flush=True)
        finally:
            os._exit(1)
    probe = _SignalProbe()
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        number = signal.sigwait(signals)
        if number != signal.SIGCHLD and not probe.also_got(number):
            os.kill(child, number)
    probe.close()
    return os.waitstatus_to_exitcode(ended[1])


class _SignalProbe:
    """Tells whether a signal was sent to the whole process group, or only to this process.

    A terminal, `timeout` or a launcher signals the group, so the command already has the signal.
    Forwarding would deliver the signal a second time, which many servers take as an order to stop
    at once. The probe is an idle process in the group that blocks its signals. A signal that is
    pending for the probe was therefore sent to the group.
    """

    def __init__(self) -> None:
        self._start()

    def _start(self) -> None:
        self._process = None
        with contextlib.suppress(OSError):
            self._process = subprocess.Popen(
                ["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
            )

    def also_got(self, number: int) -> bool:
        if not self._process:
            return False
        time.sleep(_SIGNALLING_SECONDS)
        pending = None
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self._process.pid}/status").read_text()
            pending = re.search(r"ShdPnd:\s*(\w+)", status)
        if got := bool(pending and int(pending[1], 16) >> (number - 1) & 1):
            # We cannot clear another process's pending signal, so replace the probe.
            self.close()
            self._start()
        return got

    def close(self) -> None:
        if self._process:
            self._process.communicate()


def _report(folder: Path) -> bool:
    """Prints a report from the dumps in `folder`, and returns whether it has an error."""
    from memtype._report.analysis.merge import merge
    from memtype._report.dump import reader
    from memtype._report.render import text

    job = merge([reader.parse(path.read_bytes()) for path in folder.glob("*.json")])
    problems = []
    with contextlib.suppress(FileNotFoundError):
        problems = (folder / supervisor.PROBLEMS).read_text(errors="replace").splitlines()
    # If nobody is reading stderr, SIGPIPE must not kill us before we return the exit status.
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)
    with contextlib.suppress(OSError):
        print(text.check_report(job, list(dict.fromkeys(problems))), end="", file=sys.stderr)
    return any(finding.is_error for check in job.checks for finding in check.findings)


def _die(number: int) -> NoReturn:
    """Kills this process with the signal that killed the command, but without a core dump."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with contextlib.suppress(OSError):  # SIGKILL has no handler
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [number])
    signal.raise_signal(number)
    os._exit(128 + number)
