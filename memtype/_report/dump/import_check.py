"""Warns when a command of `memtype run` ends without having imported memtype.

`memtype run` execs the command, so a separate, detached process does the waiting. That process
exits as soon as any process reports an import.
"""

import contextlib
import os
import select
import socket

VARIABLE = "_MEMTYPE_IMPORT_CHECK"
_PREFIX = "\0memtype-import-check-"
_POLL_MILLISECONDS = 20


def report_import() -> None:
    if token := os.environ.get(VARIABLE):
        # The first report makes the waiting process exit, so sending a later report fails.
        with (
            contextlib.suppress(OSError),
            socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender,
        ):
            sender.setblocking(False)
            sender.sendto(b"!", _PREFIX + token)


def start(message: str) -> str:
    """Starts a process that waits for this one to end, and then prints `message`.

    It prints nothing if any process has called `report_import` by then.

    Returns the value for the environment variable VARIABLE.
    """
    if os.getpid() == 1:
        # Process 1 adopts orphans, so the waiting process would become the program's child, and
        # would end with the program.
        return ""
    token = os.urandom(8).hex()
    with (
        contextlib.suppress(OSError),  # if this setup fails, the command runs without the warning
        socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as reports,
        # Watch a /proc file and not a pidfd, because conda's Python and the kernels of many
        # clusters lack pidfds.
        open("/proc/self/stat", "rb", 0) as process,
    ):
        reports.bind(_PREFIX + token)
        if child := os.fork():
            os.waitpid(child, 0)
            return token
        try:
            # Fork twice, so that the program has no child that it did not start.
            if not os.fork():
                os.setsid()
                _close_all_but(2, reports.fileno(), process.fileno())
                if not _reported_before_end(reports, process.fileno()):
                    os.write(2, os.fsencode(message + "\n"))
        finally:
            os._exit(0)
    return ""


def _reported_before_end(reports: socket.socket, stat: int) -> bool:
    poll = select.poll()
    poll.register(reports, select.POLLIN)
    while _is_running(stat):
        if poll.poll(_POLL_MILLISECONDS):
            return True
    return bool(poll.poll(0))


def _is_running(stat: int) -> bool:
    try:
        return os.pread(stat, 1024, 0).rpartition(b")")[2].split()[0] not in (b"Z", b"X")
    except ProcessLookupError:
        return False


def _close_all_but(*kept: int) -> None:
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - set(kept):
        with contextlib.suppress(OSError):
            os.close(fd)
