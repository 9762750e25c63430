"""`memtype run`: execs the program, so signals and the exit status need no forwarding.

With `--check`, this process waits for the program instead: see _check.py.
"""

import argparse
import os
import shutil
import signal
import sys
from collections.abc import Callable

from memtype import _settings
from memtype._errors import MemtypeError
from memtype._report.dump import import_check, launcher, triggers, writer
from memtype.cli import _check

HELP = "run an unchanged program, or its launcher, with statistics dumps on, or check it"


def _checked(check: Callable[[str], object]) -> Callable[[str], str]:
    def convert(text: str) -> str:
        try:
            check(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None
        return text

    return convert


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "memtype run [options] (script.py | -m module | command) [args ...]"
    parser.add_argument(
        "-o",
        "--output",
        metavar="DEST",
        type=_checked(writer.anchor),
        help="where dumps go: a file, a folder/, stdout or stderr; may hold {pid}, {host} and "
        f"{{rank}} (default: MEMTYPE_STATS, else {writer.DEFAULT_NAME})",
    )
    parser.add_argument(
        "--trigger",
        metavar="LIST",
        type=_checked(_settings.SETTINGS["STATS_TRIGGER"].parse),
        help="when to dump, such as exit,timer:10s,signal:USR1 (default: MEMTYPE_STATS_TRIGGER, "
        "else exit)",
    )
    parser.add_argument(
        "--advice", action="store_true", help="record call sites, and print advice at the end"
    )
    parser.add_argument(
        "--check",
        action="store_true",
        help="find stale registrations in a program that uses NIXL, Mooncake, pyverbs or CUDA's "
        f"host registration; the exit status is {_check.ERRORS_FOUND} if there are any",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="the program is a module")
    parser.add_argument("program", nargs=argparse.REMAINDER, help="the program and its arguments")
    parser.set_defaults(fail=parser.error)


def _is_python(name: str) -> bool:
    """Whether to run this path as a Python script, rather than execute it directly."""
    if os.path.isdir(name):
        return os.path.exists(os.path.join(name, "__main__.py"))
    # Do not read a pipe, or the program would lose its first line.
    if name.endswith(".py") or not os.path.isfile(name):
        return name == "-" or os.path.exists(name)
    with open(name, "rb") as file:
        first = file.readline(256)
    if first.startswith(b"#!"):
        return b"python" in first or not os.access(name, os.X_OK)
    return not first.startswith(b"\x7fELF")


def _find(name: str) -> str | None:
    return shutil.which(name) or shutil.which(os.path.join(os.curdir, name))


def execute(options: argparse.Namespace) -> int:
    program = options.program[1:] if options.program[:1] == ["--"] else options.program
    if not program:
        options.fail("name a script, a command, or a module after -m")
    try:
        if python := options.module or _is_python(program[0]):
            path, words = sys.executable, [sys.executable, "-m" if options.module else "--"]
        elif found := _find(program[0]):
            path, words = found, []
        else:
            options.fail(
                f"there is no file {program[0]!r} that can be run, here or on PATH: name a Python "
                "script, a command, or a module after -m"
            )
        environment = _environment(options, python)
        sys.stderr.flush()
        # Python ignores these signals, and the program would inherit that across exec.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        if options.check:
            return _check.run(path, [*words, *program], environment)
        environment[import_check.VARIABLE] = import_check.start(
            f"memtype: no dump was written here: {program[0]} ended, and no process of it on this "
            "host had imported memtype"
        )
        os.execve(path, [*words, *program], environment)
    except OSError as error:
        raise MemtypeError(f"cannot run {program[0]}: {error.strerror}") from None


def _environment(options: argparse.Namespace, python: bool) -> dict[str, str]:
    rank, world_size = launcher.placement()
    shared = not python or (world_size or 1) > 1
    asked = options.output or _settings.get("STATS")
    try:
        destination = writer.anchor(asked or writer.DEFAULT_NAME, shared=shared)
    except ValueError as error:
        options.fail(f"MEMTYPE_STATS: {error}")
    if not (asked or rank):
        print(f"memtype: dumps go to {destination}; `memtype stats` reads them", file=sys.stderr)
    elif asked and not shared and writer.is_bare(asked):
        print(f"memtype: {asked} will be a file; for a folder, write {asked}/", file=sys.stderr)
    environment = {
        **os.environ,
        "MEMTYPE_STATS": destination,
        triggers.ROOT: str(os.getpid()) if python and not options.check else "",
        launcher.RUN: launcher.new_run(),
    }
    if options.trigger:
        environment["MEMTYPE_STATS_TRIGGER"] = options.trigger
    if options.advice:
        environment["MEMTYPE_ADVICE"] = "1"
    return environment
