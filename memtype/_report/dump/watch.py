"""Follows a running job, through its processes' sockets or through the folder of its dumps."""

import glob
import os
import selectors
import socket
import time
from dataclasses import dataclass

from memtype import _settings
from memtype._report.dump import live, reader
from memtype._report.dump.schema import Dump

_ANSWER_SECONDS = 0.5


@dataclass
class Watched:
    """The last two dumps of one process."""

    now: Dump | None = None
    before: Dump | None = None
    note: str = ""
    """Why the figures are not fresh."""
    pid: int = 0

    def take(self, dump: Dump) -> None:
        old, new = self.now and self.now.process, dump.process
        same = old and (old.run, old.pid) == (new.run, new.pid) and old.uptime < new.uptime
        self.before, self.now, self.note = self.now if same else None, dump, ""


class Sockets:
    """Polls the processes of this host for dumps, through their sockets."""

    def __init__(self) -> None:
        self._watched: dict[str, Watched] = {}
        # The connections that await an answer. A process gets no new connection until it has
        # answered the last one.
        self._waiting = selectors.DefaultSelector()

    def poll(self) -> list[Watched]:
        self._watched = {
            name: self._watched.get(name) or Watched(pid=live.pid_of(name))
            for name in live.listening()
        }
        asked = {key.data[0] for key in self._waiting.get_map().values()}
        for name, watched in self._watched.items():
            watched.note = "no answer"
            if name not in asked and (connection := live.connect(name)):
                self._waiting.register(connection, selectors.EVENT_READ, (name, bytearray()))
        deadline = time.monotonic() + _ANSWER_SECONDS
        while self._waiting.get_map() and (left := deadline - time.monotonic()) > 0:
            for key, _ in self._waiting.select(left):
                assert isinstance(key.fileobj, socket.socket)
                self._receive(key.fileobj, *key.data)
        return list(self._watched.values())

    def _receive(self, connection: socket.socket, name: str, data: bytearray) -> None:
        try:
            block = connection.recv(1 << 20)
        except OSError:
            block = b""
        data += block
        too_large = len(data) > _settings.get("STATS_MAX_SIZE")
        if block and not too_large:
            return
        self._waiting.unregister(connection)
        connection.close()
        if watched := self._watched.get(name):
            try:
                watched.take(reader.parse(bytes(data)))
            except reader.DumpError:
                watched.note = "over MEMTYPE_STATS_MAX_SIZE" if too_large else "no answer"


def dumps_in(folder: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "**", "*.json"), recursive=True))


class Folder:
    """Polls a folder for the dumps that processes on any host write there on a timer."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._files: dict[str, tuple[int, Watched]] = {}

    def poll(self) -> list[Watched]:
        known, self._files = self._files, {}
        for path in dumps_in(self._folder):
            seen, watched = known.get(path, (-1, Watched()))
            try:
                if (modified := os.stat(path).st_mtime_ns) != seen:
                    seen = modified
                    watched.take(reader.read(path, _settings.get("STATS_MAX_SIZE")))
            except (OSError, reader.DumpError):
                pass  # skip a bad file; `memtype stats` can say what is wrong with it
            self._files[path] = seen, watched
        for _, watched in self._files.values():
            if watched.now:
                age = time.time() - watched.now.process.time
                watched.note = f"{age:,.0f} s old" if age > 2 * _period(watched.now) + 1 else ""
        return [watched for _, watched in self._files.values() if watched.now]


def _period(dump: Dump) -> float:
    return dump.history[-1].uptime - dump.history[-2].uptime if len(dump.history) > 1 else 0.0
