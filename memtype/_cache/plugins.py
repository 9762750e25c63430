"""Finds drivers and sources by name: the built-in ones, and those behind entry points."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from memtype import _settings, _vendors
from memtype._errors import UnavailableError
from memtype._fork import importing, late

Kind = Literal["driver", "source"]
# Editors offer these names. Signatures also take any `str`, since a plug-in can have any name.
DriverName = Literal[_vendors.VendorDriverName, "host", "auto"]
SourceName = Literal["libc", "userfaultfd", _vendors.VendorSourceName, "auto"]
BUILT_IN: dict[Kind, dict[str, str]] = {
    "driver": {
        **{name: row.module_name("driver") for name, row in _vendors.having("driver").items()},
        "host": "memtype.drivers.host",
    },
    "source": {
        "libc": "memtype.sources.libc",
        "userfaultfd": "memtype.sources.userfaultfd",
        **{
            name: row.module_name(module)
            for row in _vendors.VENDORS.values()
            for name, module in row.sources.items()
        },
    },
}
"""For each name, the module whose `load()` makes the plug-in."""
AUTO = "auto"
"""In a list of drivers or sources, this name expands to the default choices."""
_REQUIRED = {"driver": ("query",), "source": ("start", "stop")}


class Status(NamedTuple):
    """Whether a driver or source is active in a cache. If it is not, also why, and what to do."""

    kind: str
    name: str
    active: bool
    reason: str | None


def warn(message: str, *args: object, exc_info: bool = False) -> None:
    late("logging").getLogger("memtype").warning(message, *args, exc_info=exc_info)


def explain(error: Exception) -> str:
    return str(error) if isinstance(error, UnavailableError) else f"{type(error).__name__}: {error}"


def _entry_points(kind: Kind) -> dict[str, Callable[[], Any]]:
    with importing():  # reading the metadata imports further modules
        points = late("importlib.metadata").entry_points(group=f"memtype.{kind}s")
    return {point.name: point.load for point in points}


@functools.cache
def installed(kind: Kind) -> tuple[str, ...]:
    """The names of all plug-ins. They are read once, since package metadata is slow to read."""
    return tuple(dict.fromkeys([*BUILT_IN[kind], *sorted(_entry_points(kind))]))


def automatic_sources(driver_name: str) -> tuple[str, ...]:
    """The sources of a driver's vendor that start without being named."""
    row = _vendors.VENDORS.get(driver_name)
    return row.automatic_sources if row else ()


def _check(kind: Kind, plugin: Any) -> None:
    methods = _REQUIRED[kind]
    named = isinstance(getattr(plugin, "name", None), str)
    if isinstance(plugin, type) or not named or not all(hasattr(plugin, x) for x in methods):
        raise TypeError(
            f"{plugin!r} is not a {kind}: it must be a name, or an object with a `name` and "
            + " and ".join(f"`{method}()`" for method in methods)
        )


def load(kind: Kind, name: str) -> Any:
    """Makes the named driver or source. If that raises, the error is the reason in its status."""
    with importing():
        if name in BUILT_IN[kind]:
            return late(BUILT_IN[kind][name]).load()
        found = _entry_points(kind)[name]()
        plugin = found() if callable(found) else found
    _check(kind, plugin)
    return plugin


def _objection(kind: Kind, name: str) -> str | None:
    if name == AUTO or name in BUILT_IN[kind] or name in _entry_points(kind):
        return None
    return f"there is no {kind} {name!r}: choose from {', '.join([AUTO, *installed(kind)])}"


def choose(kind: Kind, given: Iterable[Any] | None) -> list[Any] | None:
    """The plug-ins that `given` lists. If `given` is None, those that the setting lists.

    A result of None means that they are chosen automatically.

    Among sources, "auto" stays in the list for the cache to act on. Among drivers, "auto" is
    replaced by the installed drivers that are not already listed.
    """
    chosen = _asked_for(kind, given)
    if kind == "source" or chosen is None or AUTO not in chosen:
        return chosen
    named = {item if isinstance(item, str) else item.name for item in chosen}
    at = chosen.index(AUTO)
    chosen[at : at + 1] = [name for name in installed(kind) if name not in named]
    return chosen


def _asked_for(kind: Kind, given: Iterable[Any] | None) -> list[Any] | None:
    if given is None:
        names = _settings.get(f"{kind.upper()}S")
        if names is None:
            return None
        objections = {name: _objection(kind, name) for name in names}
        for mistake in filter(None, objections.values()):
            warn("MEMTYPE_%sS: %s", kind.upper(), mistake)
        known = [name for name, objection in objections.items() if not objection]
        # If every name was misspelt, choose automatically (None) rather than load nothing.
        return None if names and not known else known
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise TypeError(f"{kind}s must be a list of names and objects, such as [{given!r}]")
    chosen: list[Any] = []
    for item in given:
        if not isinstance(item, str):
            _check(kind, item)
        elif objection := _objection(kind, item):
            raise ValueError(objection)
        if item not in chosen:
            chosen.append(item)
    return chosen
