"""`memtype stats`: merges dumps into one report."""

import argparse
import os
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from memtype import _settings
from memtype._errors import MemtypeError

if TYPE_CHECKING:
    from memtype._report.dump.runs import Run
    from memtype._report.dump.schema import Dump

HELP = "merge dumps, name the outliers and say what to change"
_BAR = 30


def _run_number(text: str) -> int | str:
    if text.lower() == "all":
        return "all"
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f"use a run's number, from 1, or all; not {text!r}")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", help="a JSON dump, or a folder of them")
    parser.add_argument("--html", metavar="PAGE", help="also write one self-contained HTML page")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    parser.add_argument(
        "--run",
        metavar="N",
        type=_run_number,
        help="of several runs, report number N, or add up all (default: the one that ended last)",
    )


def execute(options: argparse.Namespace) -> int:
    """Reports on every file that can be read; the status is 1 if any cannot."""
    from memtype._report.analysis import merge
    from memtype._report.dump import files, reader, runs
    from memtype._report.render import page, summary, text

    if options.html and options.html.lower().endswith(".json"):
        # `--html dumps/*.json` would overwrite the first dump with the page.
        raise MemtypeError(f"--html takes the page to write, not {options.html}: --html page.html")
    dumps, problems = [], []
    max_size = _settings.get("STATS_MAX_SIZE")
    for path in _with_progress([path for name in options.files for path in _files(name)]):
        try:
            dumps.append(reader.read(path, max_size))
        except reader.DumpError as error:
            problems.append(error)
    found = runs.split(dumps)
    chosen = _choose(found, options.run)
    job = merge.merge(_dumps_of(chosen))
    if options.json:
        sys.stdout.write(summary.as_json(job, found, chosen, list(map(str, problems))))
    elif dumps:
        sys.stdout.write(summary.run_list(found, chosen) + text.job_report(job))
    sys.stdout.flush()
    for problem in problems:
        print(f"memtype: {problem}", file=sys.stderr)
    if dumps and options.html:
        try:
            files.replace(options.html, page.render(job))
        except OSError as error:
            raise MemtypeError(f"cannot write {options.html}: {error.strerror}") from None
    return 1 if problems else 0


def _choose(found: "list[Run]", number: int | str | None) -> "list[Run]":
    if not isinstance(number, int) or not found:
        return found if number else found[-1:]
    if number > len(found):
        raise MemtypeError(f"there is no run {number}: the last in these dumps is {len(found)}")
    return [found[number - 1]]


def _dumps_of(chosen: "list[Run]") -> "list[Dump]":
    return [dump for run in chosen for dump in run.dumps]


def _files(name: str) -> list[str]:
    from memtype._report.dump.watch import dumps_in

    if not os.path.isdir(name):
        return [name]
    if not (found := dumps_in(name)):
        raise MemtypeError(f"{name}: this folder holds no .json file. `memtype run` writes dumps.")
    return found


def _with_progress(paths: Sequence[str]) -> Iterator[str]:
    if len(paths) < 2 or not sys.stderr.isatty():
        yield from paths
        return
    drawn = -1
    try:
        for done, path in enumerate(paths):
            if (filled := _BAR * done // len(paths)) != drawn:
                drawn = filled
                bar = f"\rreading [{'#' * filled:{_BAR}}] {done}/{len(paths)}"
                print(bar, end="", file=sys.stderr, flush=True)
            yield path
    finally:
        print("\r\x1b[K", end="", file=sys.stderr, flush=True)
