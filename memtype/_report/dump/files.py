"""Writes a dump's file atomically, and never overwrites another process's dump."""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterator

from memtype import _settings

_HEAD = 1024
_STARTED = time.time()

_written: dict[str, tuple[str, int]] = {}
"""For each requested path: the path that was really used, and the hash of our last dump there."""
os.register_at_fork(after_in_child=_written.clear)


def is_special(path: str) -> bool:
    return os.path.exists(path) and not os.path.isfile(path)


@contextlib.contextmanager
def _scratch(path: str, data: bytes) -> Iterator[str]:
    folder = os.path.dirname(path)
    if not os.path.exists(folder):
        os.makedirs(folder, exist_ok=True)
    scratch = os.path.join(folder, f".memtype-{os.urandom(8).hex()}.tmp")
    try:
        with open(scratch, "xb") as file:
            file.write(data)
        yield scratch
    finally:
        with contextlib.suppress(OSError):
            os.unlink(scratch)


def replace(path: str, text: str) -> None:
    """A reader of `path` sees the old text or the new, never a part."""
    if is_special(path):
        # Write in place, since a rename would replace /dev/null with a file. O_NONBLOCK makes a
        # pipe with no reader fail instead of hanging.
        with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "w", encoding="utf-8") as file:
            os.set_blocking(file.fileno(), True)
            file.write(text)
        return
    path = os.path.realpath(path)
    with _scratch(path, text.encode()) as scratch:
        os.replace(scratch, path)


def deliver(path: str, text: str) -> None:
    """Like `replace`, but a dump that this process did not write is kept.

    A dump from an earlier run is renamed. If the dump belongs to a process that is still running,
    our dump gets another name.
    """
    if is_special(path):
        replace(path, text)
        return
    path, data = os.path.realpath(path), text.encode()
    with _scratch(path, data) as scratch:
        used, last = _written.get(path, (path, None))
        if last is not None and _content_hash(used) == last:
            os.replace(scratch, used)
        else:
            used = _claim(scratch, path)
        _written[path] = used, hash(data)


def _content_hash(path: str) -> int | None:
    try:
        with open(path, "rb") as file:
            return hash(file.read())
    except FileNotFoundError:
        return None


def _claim(scratch: str, path: str) -> str:
    while not _create(scratch, path):
        with contextlib.suppress(FileNotFoundError):  # another rank has just renamed it
            with open(path, "rb") as file:
                head, modified = file.read(_HEAD), os.fstat(file.fileno()).st_mtime
            if b"memtype" not in head:
                os.replace(scratch, path)
                break
            if modified >= _STARTED:
                other = next(n for n in _names(path, str(os.getpid())) if _create(scratch, n))
                _settings.warn(
                    path,
                    f"{path} holds another process's dump, so this one goes to {other}. "
                    "Name a folder/, or put {rank} or {pid} in the name.",
                )
                return other
            _set_aside(path, modified)
    return path


def _set_aside(path: str, modified: float) -> None:
    # The new name includes the pid, since several ranks may find the same old file at once.
    tag = f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(modified))}-{os.getpid()}"
    kept = next(name for name in _names(path, tag) if not os.path.lexists(name))
    os.rename(path, kept)
    _settings.warn(kept, f"the earlier dump in {path} is kept as {os.path.basename(kept)}")


def _names(path: str, tag: str) -> Iterator[str]:
    stem, suffix = os.path.splitext(path)
    yield f"{stem}.{tag}{suffix}"
    for number in itertools.count(2):
        yield f"{stem}.{tag}-{number}{suffix}"


def _create(scratch: str, path: str) -> bool:
    """Gives `scratch` the name `path`, unless that name is taken. If processes race, one wins."""
    try:
        try:
            os.link(scratch, path)
        except OSError as error:
            if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                raise
            # This file system has no hard links (a mounted bucket, for example). Reserve the name
            # with a placeholder. It contains "memtype", so `_claim` in another process will take it
            # for a dump and not overwrite it.
            with open(path, "xb") as file:
                file.write(b"memtype")
            os.replace(scratch, path)
    except FileExistsError:
        return False
    return True
