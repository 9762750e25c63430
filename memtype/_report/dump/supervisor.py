"""How checked processes report to `memtype run --check`, which waits for the command to end.

`memtype run` makes a private folder. Each process keeps its latest counts there, as a dump, and
adds a line to the file "problems" for anything that it could not check.
"""

import contextlib
import os
from typing import TYPE_CHECKING

from memtype._fork import late
from memtype._report.dump import files

if TYPE_CHECKING:
    from memtype._report.dump.schema import CheckRecord

FOLDER = "_MEMTYPE_CHECK"
"""The environment variable that names the private folder. sitecustomize.py reads it too."""
PROBLEMS = "problems"

folder = os.environ.get(FOLDER, "")
_token = os.urandom(4).hex()  # a long job may use a pid twice


def send(checks: "list[CheckRecord]") -> None:
    # The folder is missing if `memtype run` has ended, or runs on another host.
    if os.path.isdir(folder):
        process = late("memtype._report.dump.collect").process()
        dump = late("memtype._report.dump.schema").Dump(
            process=process, caches=[], registries=[], heaps=[], checks=checks
        )
        text = late("memtype._report.dump.writer").as_json(dump, indent=None)
        with contextlib.suppress(OSError):
            path = os.path.join(folder, f"{process.pid}-{_token}.json")
            files.replace(path, text)


def tell_the_command(problem: str) -> None:
    path = os.path.join(folder or os.devnull, PROBLEMS)
    with contextlib.suppress(OSError, ValueError), open(path, "a") as file:
        file.write(problem + "\n")
