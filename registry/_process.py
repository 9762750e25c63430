"""Work that involves all of a process's registries: eviction, finalizers, fork and threads."""

from __future__ import annotations

import contextlib
import errno
import os
import threading
import time
import weakref
from collections.abc import Callable
from typing import NamedTuple

from registry import _core, _failures
from registry._traits import Traits

_SEARCH_SECONDS = 0.2


class Member(NamedTuple):
    registry: Callable[[], _core.Base | None]
    core: _core.Core
    traits: Traits
    background: bool
    name: str


_members: dict[_core.Core, Member] = {}
orphans: list[tuple[_core.Core, Callable[[], None]]] = []
"""Registries that were garbage-collected while open, with the function that closes each.

A finalizer cannot close a registry, because the finalizer may be running inside that registry's
registrar. The next miss in any registry closes the orphans instead.
"""
_this_thread = threading.local()
_threads: dict[_core.Core, threading.Thread] = {}


def join(
    registry: _core.Base, core: _core.Core, traits: Traits, background: bool, name: str
) -> None:
    _members[core] = Member(weakref.ref(registry), core, traits, background, name)
    if background:
        start_threads()


def leave(core: _core.Core) -> None:
    _members.pop(core, None)


def may_call_registrar(core: _core.Core) -> bool:
    """Whether this thread may call the registrar.

    memtype's own threads, such as a heap's, may do so only if the registrar is thread safe or the
    registry has `background=True`.
    """
    member = _members.get(core)
    if member is None or member.traits.thread_safe or member.background:
        return True
    return not threading.current_thread().name.startswith("memtype-")


def close_orphans(only: _core.Core | None = None) -> None:
    if not orphans or _core.thread_is_busy() or getattr(_this_thread, "is_closing", False):
        return
    try:
        # Prevent recursion: a subclass's `close` may cause a miss, and a miss calls this function.
        _this_thread.is_closing = True
        for orphan in list(orphans):
            if only in (None, orphan[0]) and (orphan[0].inherited or orphan[0].callable_here):
                _close(*orphan)
                with contextlib.suppress(ValueError):
                    orphans.remove(orphan)
    finally:
        _this_thread.is_closing = False


def _close(core: _core.Core, close: Callable[[], None]) -> None:
    try:
        close()  # another thread may be closing this registry too, which is harmless
    except Exception as error:  # there is no caller to raise it to
        _failures.log(error)
    if not core.closed and isinstance(registry := getattr(close, "__self__", None), _core.Base):
        registry._close()


def make_way(asking: _core.Base, code: int, count: int) -> bool:
    """Evicts other registries' idle regions, and returns whether any ended.

    The core calls this when a registrar is out of resources and its own registry has nothing idle.
    ENOSPC means that a table is full, so then only registries on the same registrar can help.
    """
    ended = False
    for member in list(_members.values()):
        other = member.registry()
        if other is None or other is asking or not member.core.callable_here:
            continue
        if code != errno.ENOSPC or other._registrar is asking._registrar:
            ended |= other._give_way(count)
    return ended


def _before_fork() -> None:
    """Ends the idle regions whose pages a forked child would lack. The child may need other data
    that lies on those pages.
    """
    for member in list(_members.values()):
        registry = member.registry()
        hides = member.traits.flags & _core.HIDES_PAGES_FROM_FORK
        if registry is not None and hides and member.core.callable_here and not member.core.closed:
            registry._flush(False)


os.register_at_fork(before=_before_fork, after_in_child=_members.clear)


def start_threads() -> None:
    """Starts a thread for each registry that wants one, and has none."""
    for member in list(_members.values()):
        if member.core.wants_thread and member.core not in _threads:
            name = f"memtype-{member.name}"
            thread = threading.Thread(target=_end_dead, args=(member,), name=name, daemon=True)
            if _threads.setdefault(member.core, thread) is thread:
                thread.start()


def _end_dead(member: Member) -> None:
    """The body of a registry's thread. It holds the registry only during each pass, so that the
    registry can be garbage-collected.
    """
    core, next_search, running = member.core, 0.0, True
    while running and not core.closed:
        if member.background:
            core.await_dead(int(_SEARCH_SECONDS * 1e9))
        else:  # no need to wake for each dead region, since the next acquire usually ends it
            time.sleep(_SEARCH_SECONDS)
        close_orphans(only=core)
        if due := time.monotonic() >= next_search:
            next_search = time.monotonic() + _SEARCH_SECONDS / 2
        if (registry := member.registry()) is not None:
            running = registry._take_turn(due)
        del registry
    _threads.pop(core, None)
