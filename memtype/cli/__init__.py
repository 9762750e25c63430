"""The `memtype` command."""

import argparse
import io
import os
import signal
import sys
from collections.abc import Sequence

from memtype import _settings
from memtype._errors import MemtypeError
from memtype._report.dump import triggers
from memtype.cli import _demo, _doctor, _run, _stats, _top

__all__ = ["main"]

_COMMANDS = {"demo": _demo, "doctor": _doctor, "run": _run, "stats": _stats, "top": _top}


def _parser() -> argparse.ArgumentParser:
    import memtype

    parser = argparse.ArgumentParser(
        prog="memtype",
        description="What memory is this buffer, and is it registered already?",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"memtype {memtype.__version__}")
    commands = parser.add_subparsers(dest="command", title="commands")
    for name, module in _COMMANDS.items():
        module.configure(
            commands.add_parser(name, help=module.HELP, description=module.HELP, allow_abbrev=False)
        )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command and returns its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # The names that we print may have characters that the locale cannot encode.
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _parser()
    options = parser.parse_args(argv)
    if options.command is None:
        parser.print_help()
        return 2
    if options.command != "demo":
        # The user may have left MEMTYPE_STATS set from running a job. Write no dump of our own,
        # which would overwrite the job's.
        triggers.cancel()
    elif _settings.reporting():
        triggers.install(in_command=True)
    try:
        status: int = _COMMANDS[options.command].execute(options)
        sys.stdout.flush()
    except MemtypeError as error:
        print(f"memtype: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        # Python flushes stdout again at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    return status
