"""Wraps a library's calls, so that the checker sees them."""

import functools
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from memtype import _callers
from memtype._check import ledger, pages
from memtype._check.owners import Owner, Row

hidden = {*_callers.NOT_CALLERS, "multiprocessing", "concurrent", "asyncio"}
"""The packages whose frames are left out of call stacks: ours, Python's, and those we wrap."""


def stack() -> str:
    return _callers.plain_stack(hidden)


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def get(self, position: int, name: str = "", default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)


def numbers(values: Sequence[Any]) -> list[int]:
    """The values as ints. This indexes them, because a loop would use up a caller's iterator."""
    return [int(values[index]) for index in range(len(values))]


def replace(target: Any, name: str, wrapper: Callable[[Any], Any]) -> None:
    """Replaces a function with `wrapper(function)`, if this version of the library has it."""
    function = getattr(target, name, None)
    if function is not None and not hasattr(function, "_memtype_checked"):
        wrapped = functools.wraps(function)(wrapper(function))
        wrapped._memtype_checked = True  # type: ignore[attr-defined]
        setattr(target, name, wrapped)


def _is_memtypes() -> bool:
    """Whether memtype made the call.

    Such calls are not checked: a Registry may keep a region whose memory was freed, but never uses
    that region.
    """
    registry = sys.modules.get("registry")
    return _callers.package_of(sys._getframe(2)) in ("memtype", "registry") or (
        hasattr(registry, "Registry") and registry._core.thread_is_busy()  # type: ignore[union-attr]
    )


def registers(
    target: Any,
    name: str,
    owner: Callable[[Call], Owner],
    rows: Callable[[Call], list[Row]],
    succeeded: Callable[[Any], bool] = lambda result: True,
) -> None:
    """Wraps a call that registers memory. `rows` finds the ranges in the call's arguments."""

    def wrapper(function: Any) -> Any:
        def register(*args: Any, **kwargs: Any) -> Any:
            call, asked, cold = Call(args, kwargs), [], []
            try:
                if not _is_memtypes():
                    asked = rows(call)
                    cold = [pages.is_cold(address, nbytes) for _, address, nbytes in asked]
            except Exception:  # bad arguments, which are for the library to refuse
                asked = []
            began = time.perf_counter()
            result = function(*args, **kwargs)
            seconds = time.perf_counter() - began
            if asked:
                with ledger.never_failing(name):
                    if succeeded(result):
                        owner(call).register(asked, cold, seconds, stack())
            return result

        return register

    replace(target, name, wrapper)


def deregisters(
    target: Any,
    name: str,
    owner: Callable[[Call], Owner | None],
    keys: Callable[[Call], list[Hashable] | None],
) -> None:
    """Wraps a call that deregisters memory.

    `keys` finds the registrations' keys in the call's arguments. None means all registrations.
    """

    def wrapper(function: Any) -> Any:
        def deregister(*args: Any, **kwargs: Any) -> Any:
            call, found = Call(args, kwargs), None
            with ledger.never_failing(name):
                if found := owner(call):
                    # Count the registrations as ended before the call. If the call then fails, the
                    # checker stops watching them too early and may miss an error. That is better
                    # than reporting a false one.
                    ending = None
                    try:
                        ending = keys(call)
                    finally:
                        found.deregister(ending)
            began = time.perf_counter()
            result = function(*args, **kwargs)
            if found:
                found.record.seconds += time.perf_counter() - began
            return result

        return deregister

    replace(target, name, wrapper)


def uses(
    target: Any,
    name: str,
    ranges: Callable[[Call], Iterable[tuple[Owner | None, Sequence[tuple[int, int]]]]],
) -> None:
    """Wraps a call that transfers from or into some owners' `(address, nbytes)` ranges."""

    def wrapper(function: Any) -> Any:
        def use(*args: Any, **kwargs: Any) -> Any:
            with ledger.never_failing(name):
                for owner, used in ranges(Call(args, kwargs)):
                    if owner and not owner.is_sound(len(used)):
                        owner.use(used, stack)
            return function(*args, **kwargs)

        return use

    replace(target, name, wrapper)
