"""Lists this process's caches, registries and heaps, and keeps their counters after they end.

A *group* is one row of a dump. A group holds objects of one kind: either those with the same name,
or unnamed ones that were made by the same call. So a program that makes an object for each request
still has short dumps.

There is no lock, because each change to shared state is one atomic operation on a dict or a deque.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import time
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from memtype._callers import OTHERS, call_stack, plain_stack
from memtype._core import add

if TYPE_CHECKING:
    from memtype._cache.stats import Stats

KINDS = ("cache", "registry", "heap")
MAX_GONE = 1000
"""Up to this many groups keep their own row after their objects end. Older ones join OTHERS."""
_LEVELS = {"regions", "bytes", "leases", "held_bytes", "ranges", "chunks"}
_LEVELS |= {"mapped_bytes", "used_bytes", "pending_bytes"}
"""The counters that measure what an object holds now. They are 0 once the object has ended."""
_REST = 20
"""Limits the cost of tracking a group's peak size.

Adding up the sizes of a group's members may take at most one part in _REST of the elapsed time.
"""


class Entry:
    def __init__(
        self,
        group: Group,
        owner: object,
        read: Callable[[], Stats],
        status: Callable[[], list[Any]],
    ) -> None:
        self.group, self.kind, self.name = group, group.kind, ""
        self.read, self.status = read, status
        queue = _collected.append  # bound now: the owner may outlive this module's globals
        self.owner = weakref.ref(owner, lambda _: queue(self))
        self.inherited: Stats | None = None
        """In a forked child, what the parent had counted."""

    @property
    def ended(self) -> bool:
        owner = self.owner()
        return owner is None or bool(getattr(owner, "_closed", False))

    def freeze(self) -> None:
        """Keeps the last figures, and lets go of the internals that they were read from."""
        stats, status = self.read(), self.status()
        self.read, self.status = lambda: stats, lambda: status


class Group:
    def __init__(self, kind: str, name: str) -> None:
        self.kind, self.name, self.made_at = kind, name, ""
        self.numbers = itertools.count(1)
        self.members: dict[Entry, bool] = {}
        self.totals: dict[str, Any] = {}
        """The summed counters of former members. The key `instances` says how many there were."""
        self._next_look = 0.0

    def fold_ended(self) -> None:
        """Moves the members that have ended into `totals`."""
        peak = 0
        for entry in list(self.members):
            if entry.ended and entry.inherited is None and self.members.pop(entry, False):
                _names.pop((entry.kind, entry.name), None)
                fields = vars(entry.read())
                # Adding the peaks assumes that these members all peaked at the same time.
                peak += fields.get("peak_bytes", 0)
                counts = {k: v for k, v in fields.items() if k not in _LEVELS}
                _accumulate(self.totals, {**counts, "instances": 1})
        if self.totals and (began := time.monotonic()) >= self._next_look:
            now = sum(getattr(entry.read(), "bytes", 0) for entry in list(self.members))
            peak = max(peak, now)
            self._next_look = began + _REST * (time.monotonic() - began)
        if peak:
            _accumulate(self.totals, {"peak_bytes": peak})


def _accumulate(totals: dict[Any, Any], more: Mapping[Any, Any]) -> None:
    for key, value in more.items():
        if isinstance(value, Mapping):
            _accumulate(totals.setdefault(key, {}), value)
        elif key == "reuse":  # the last item of each row is its count
            _accumulate(totals.setdefault(key, {}), {row[:-1]: row[-1] for row in value})
        elif not isinstance(value, int | float):
            totals[key] = value
        elif str(key).startswith(("max_", "peak_", "oldest_", "periods")):
            totals[key] = max(totals.get(key, 0), value)
        else:
            add(totals, key, value)


_groups: dict[tuple[str, str], Group] = {}
_names: dict[tuple[str, str], Entry] = {}
_unnamed: dict[tuple[str, str], str] = {}
"""Maps (kind, call stack) to the name of the group for the unnamed objects made there."""
_numbers = {kind: itertools.count(1) for kind in KINDS}
_collected: deque[Entry] = deque()
_gone: dict[Group, bool] = {}
followers: dict[object, list[Entry]] = {}
"""A list for each running `measure()` block. Each new entry is appended to all of them."""
on_enrol: list[Callable[[], None]] = []


def enrol(
    kind: str,
    name: str | None,
    owner: object,
    read: Callable[[], Stats],
    status: Callable[[], list[Any]] = list,
) -> str:
    """Lists a "cache", "registry" or "heap" for dumps, and returns its name, made unique.

    `read` gives its statistics, and `status` its drivers and sources. Neither function may hold a
    reference to `owner`.
    """
    if kind not in KINDS:
        raise ValueError(f"kind must be one of {', '.join(KINDS)}, not {kind!r}")
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name must be a str or None, not {name!r}")
    _sweep()
    # Reports show where a registry was made, but not a cache or a heap. For those two the faster
    # `plain_stack` is enough, which keeps the first `detect` quick.
    made_at = call_stack() if kind == "registry" else plain_stack()
    own = name or f"{kind}-{next(_numbers[kind])}"
    group = _group(kind, name or _unnamed.setdefault((kind, made_at), own))
    group.made_at = made_at
    _gone.pop(group, None)
    group.fold_ended()
    entry = Entry(group, owner, read, status)
    for number in group.numbers:
        entry.name = own if number == 1 or not name else f"{own}-{number}"
        if _names.setdefault((kind, entry.name), entry) is entry:
            break
        name = own
    group.members[entry] = True
    for follower in list(followers.values()):
        follower.append(entry)
    for callback in on_enrol:
        callback()
    return entry.name


def _group(kind: str, name: str) -> Group:
    return _groups.get((kind, name)) or _groups.setdefault((kind, name), Group(kind, name))


def hide(kind: str, name: str) -> None:
    """Takes an object that memtype made for itself off the list."""
    entry = _names.pop((kind, name))
    del entry.group.members[entry]
    for follower in list(followers.values()):
        with contextlib.suppress(ValueError):
            follower.remove(entry)


def groups() -> list[Group]:
    _sweep()
    return [group for group in list(_groups.values()) if group.members or group.totals]


def entries() -> list[Entry]:
    return [entry for group in groups() for entry in list(group.members)]


def _sweep() -> None:
    with contextlib.suppress(IndexError):
        while entry := _collected.popleft():
            if entry in entry.group.members:
                entry.freeze()
                _gone[entry.group] = True
    for group in list(_gone)[:-MAX_GONE] if len(_gone) > MAX_GONE else ():
        if _gone.pop(group, False) and group.name != OTHERS:
            group.fold_ended()
            if not group.members and _groups.pop((group.kind, group.name), False):
                reuse = [(*row, n) for row, n in group.totals.get("reuse", {}).items()]
                _accumulate(_group(group.kind, OTHERS).totals, {**group.totals, "reuse": reuse})


def _after_fork() -> None:
    """A forked child lists only the live caches in its dumps. The parent reports all the rest."""
    for key, entry in list(_names.items()):
        if entry.kind != "cache" or entry.owner() is None:
            del _names[key]
            entry.group.members.pop(entry, False)
    for key, group in list(_groups.items()):
        group.totals.clear()
        if not group.members:
            del _groups[key]
    _collected.clear()
    _gone.clear()


os.register_at_fork(after_in_child=_after_fork)
