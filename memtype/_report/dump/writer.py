"""Where a dump goes, and in which form."""

import json
import os
import re
import sys

from memtype._fork import late
from memtype._report.dump import files
from memtype._report.dump.launcher import placement
from memtype._report.dump.schema import Dump

DEFAULT_NAME = "memtype-{host}-{pid}.json"
_STREAMS = {
    "-": "stdout",
    "stdout": "stdout",
    "/dev/stdout": "stdout",
    "stderr": "stderr",
    "/dev/stderr": "stderr",
}
_FIELD = re.compile(r"\{([^{}]*)\}")


def is_stream(destination: str) -> bool:
    return destination.lower() in _STREAMS


def is_bare(destination: str) -> bool:
    """Whether a name could mean either a file or a folder.

    That is so if the name does not exist yet, and has no suffix and no {field}.
    """
    return not (
        is_stream(destination)
        or destination.endswith("/")
        or "." in os.path.basename(destination)
        or _FIELD.search(destination)
        or os.path.lexists(os.path.expanduser(destination))
    )


def anchor(destination: str, *, shared: bool = False) -> str:
    """Checks a destination, and makes it independent of the current directory.

    `shared` says that several processes write to it. In that case, a name that could mean a file or
    a folder (see `is_bare`) is taken as a folder.
    """
    if is_stream(destination):
        return destination
    destination = os.path.expanduser(destination)
    path = os.path.abspath(destination)
    # Look for misspelt {fields}. Skip the folders that exist, whose names may really contain
    # braces.
    for name in _FIELD.findall(path.removeprefix(_existing_parent(path))):
        if name.lower() not in ("pid", "host", "rank"):
            raise ValueError(
                f"{{{name}}} in {destination!r} is not known: use {{pid}}, {{host}} or {{rank}}"
            )
    if (shared and is_bare(destination)) or destination.endswith("/") or os.path.isdir(destination):
        return os.path.join(path, DEFAULT_NAME)
    return path


def _existing_parent(path: str) -> str:
    folder = os.path.dirname(path)
    return folder if os.path.exists(folder) else _existing_parent(folder)


def check(target: str) -> None:
    """Raises now if it is already clear that a dump cannot be written to the folder."""
    if is_stream(target) or files.is_special(target):
        return
    folder = _existing_parent(os.path.realpath(target))
    if not os.path.isdir(folder):
        raise NotADirectoryError(f"{folder} is a file, not a folder")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise PermissionError(f"{folder} is not writable")


def expand(destination: str, *, child: bool = False) -> str:
    """Fills in the {fields}. A child adds its pid to the name, to avoid its parent's file."""
    if is_stream(destination):
        return destination
    if child and "{pid}" not in destination.lower() and not files.is_special(destination):
        stem, suffix = os.path.splitext(destination)
        destination = f"{stem}.{{pid}}{suffix}"
    values = {"pid": os.getpid(), "host": os.uname().nodename, "rank": placement()[0] or 0}
    return _FIELD.sub(lambda m: str(values.get(m[1].lower(), m[0])), destination)


def as_json(dump: Dump, indent: int | None = 1) -> str:
    return json.dumps(dump, default=vars, indent=indent) + "\n"


def render(dump: Dump, target: str) -> str:
    """Streams and .txt files get the table, .html files the page, and every other file JSON."""
    if is_stream(target) or target.lower().endswith(".txt"):
        return str(late("memtype._report.render.text").dump_table(dump))
    if target.lower().endswith((".html", ".htm")):
        job = late("memtype._report.analysis.merge").merge([dump])
        return str(late("memtype._report.render.page").render(job))
    return as_json(dump)


def write(dump: Dump, target: str) -> None:
    """Writes a dump, but never over another process's: see `files.deliver`."""
    text = render(dump, target)
    if is_stream(target):
        stream = getattr(sys, _STREAMS[target.lower()])
        stream.write(text)
        stream.flush()
    else:
        files.deliver(target, text)
