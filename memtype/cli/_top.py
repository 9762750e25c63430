"""`memtype top`: a live view of a running job."""

import argparse
import contextlib
import functools
import os
import select
import shutil
import signal
import sys
import termios
import time
import tty
from collections.abc import Iterator

from memtype import _settings
from memtype._errors import MemtypeError

HELP = "watch the ranks of a running job: rates, pinned bytes and the leading cause of misses"

_NOBODY = [
    "No process of yours on this host is reporting.",
    "Start the job with `memtype run`, or with MEMTYPE_STATS set.",
]
_NO_DUMPS = [
    "There is no dump in this folder yet.",
    "Start the job with `memtype run --trigger timer:2s -o FOLDER/`.",
]


def _interval(text: str) -> float:
    try:
        return _settings.seconds(text, "a time of 1ms or more, such as 2, 500ms or 1m")
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Press q to leave. Into a pipe or a file, it prints one screen and ends."
    parser.add_argument(
        "folder",
        metavar="FOLDER",
        nargs="?",
        help="follow the dumps that timers write here, from any host (default: ask the processes "
        "of this host)",
    )
    parser.add_argument(
        "--interval", metavar="TIME", type=_interval, default=1.0, help="between screens (1s)"
    )


def execute(options: argparse.Namespace) -> int:
    from memtype._report.dump import watch
    from memtype._report.render.top import screen

    folder = options.folder
    # a missing folder is fine: the job's first dump creates it
    if folder and os.path.isfile(folder):
        raise MemtypeError(f"{folder} is not a folder: name the one that the job's dumps go to")
    show = functools.partial(screen, latest_only=bool(folder))
    source = watch.Folder(folder) if folder else watch.Sockets()
    nothing = _NO_DUMPS if folder else _NOBODY
    if not sys.stdout.isatty():
        if not source.poll():
            raise MemtypeError(" ".join(nothing))
        time.sleep(options.interval)
        print(*show(source.poll()) or nothing, sep="\n")
        return 0
    with _full_screen():
        while True:
            width, height = shutil.get_terminal_size()
            body = show(source.poll(), width=width - 1, height=height - 1) or nothing
            title = f"memtype top  {time.strftime('%X')}  every {options.interval:g} s  q quits"
            # Leave the last column empty. On a full line, "clear to end" would erase its last
            # character.
            lines = [line[: width - 1] + "\x1b[K" for line in [title, "", *body][:height]]
            print("\x1b[H" + "\n".join(lines) + "\x1b[J", end="", flush=True)
            if _quits(options.interval):
                return 0


def _quits(seconds: float) -> bool:
    keyboard = [0] if os.isatty(0) else []
    return bool(select.select(keyboard, [], [], seconds)[0]) and os.read(0, 1) in b"qQ\x04"


@contextlib.contextmanager
def _full_screen() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
        undo.callback(signal.signal, signal.SIGTERM, previous)
        if os.isatty(0):
            undo.callback(termios.tcsetattr, 0, termios.TCSAFLUSH, termios.tcgetattr(0))
            tty.setcbreak(0)
        undo.callback(print, "\x1b[?25h\x1b[?1049l", end="", flush=True)
        print("\x1b[?1049h\x1b[?25l", end="")  # switch to the alternate screen, and hide the cursor
        yield
