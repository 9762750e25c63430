"""The MEMTYPE_* environment variables. `memtype doctor` and the docs list them from here.

Names and values take any letter case, except for file names. The kinds of value are:

- a switch: 1, true, yes or on; 0, false, no or off.
- a size: 4096, 512M, 2 GiB or 1.5g. G, GB and GiB are all 2**30.
- a count: 4096, 16,384, 64K or 1e6. K is 1,024.
- a limit: a size or a count, inf or unlimited.
- an address: 9464, 0.0.0.0:9464, [::1]:9464, or on, which is port 9464.
- names: cuda,host, none or auto.
- a time: 500ms, 10s, 5m or 1h. A bare number is seconds.
"""

import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_PREFIX = "MEMTYPE_"
# Read by the build and the tests.
_NOT_SETTINGS = ("MEMTYPE_TEST_", "MEMTYPE_BUILD_")

_BYTES = {"": 1, "b": 1} | {
    letter + suffix: 1 << 10 * power
    for power, letter in enumerate("kmgtp", 1)
    for suffix in ("", "b", "i", "ib")
}
_SECONDS = {"": 1, "ms": 0.001, "s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600}
_ON = ("1", "on", "yes", "true")
_OFF = ("none", "0", "off", "no", "false")
_NO_LIMIT = (1 << 64) - 1
_PORT = 9464
_UNCATCHABLE = ("SIGKILL", "SIGSTOP", "SIGSEGV", "SIGBUS", "SIGILL", "SIGFPE")


class Triggers(NamedTuple):
    at_exit: bool
    period: float
    """Seconds between dumps; 0 for no timer."""
    signals: tuple[int, ...]


def _flag(text: str) -> bool:
    if text.lower() in ("1", "true", "yes", "on", "y"):
        return True
    if text.lower() in ("0", "false", "no", "off", "n"):
        return False
    raise ValueError("use 1 or 0")


def _words(text: str) -> list[str]:
    return list(dict.fromkeys(text.lower().replace(",", " ").split()))


def _names(text: str) -> list[str] | None:
    names = _words(text)
    return None if names in ([], ["auto"]) else [name for name in names if name != "none"]


def _quantity(text: str, units: dict[str, Any], wanted: str) -> Any:
    lower = text.strip().lower()
    # Commas are accepted only without a unit, because 1,500G might mean 1.5G.
    if re.fullmatch(r"[1-9]\d{0,2}(,\d{3})+", lower):
        lower = lower.replace(",", "")
    digits = lower.rstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        return (int(digits) if digits.isdecimal() else float(digits)) * units[lower[len(digits) :]]
    except (KeyError, ValueError, OverflowError):
        raise ValueError(f"use {wanted}") from None


def _size(text: str) -> int:
    wanted = "a size of 1 byte or more, such as 4096, 512M or 2 GiB"
    if not 1 <= (value := _quantity(text, _BYTES, wanted)) < 1 << 63:
        raise ValueError(f"use {wanted}")
    return int(value)


def _count(text: str) -> int:
    wanted = "a whole number of 1 or more, such as 4096 or 64K"
    value = _quantity(text, {unit: _BYTES[unit] for unit in ("", "k", "m", "g")}, wanted)
    if not 1 <= value < 1 << 63 or value % 1:
        raise ValueError(f"use {wanted}")
    return int(value)


def _limit(parse: Callable[[str], int], *, zero: bool = False) -> Callable[[str], int]:
    def parse_limit(text: str) -> int:
        if text.lower() in ("inf", "infinity", "unlimited"):
            return _NO_LIMIT
        if zero and re.fullmatch(r"0+ *([kmgtp]i?)?b?", text.lower()):
            return 0
        try:
            return parse(text)
        except ValueError as error:
            raise ValueError(f"{error}, or {'0, or ' if zero else ''}inf") from None

    return parse_limit


def _address(text: str) -> tuple[str, int] | None:
    if text.lower() in _OFF:
        return None
    host, _, port = (str(_PORT) if text.lower() in _ON else text).rpartition(":")
    if not (port.isdecimal() and len(port) < 6 and 0 < int(port) < 1 << 16):
        raise ValueError(f"use a port, such as {_PORT}, or a host and a port: 0.0.0.0:{_PORT}")
    return host.strip("[]") or "127.0.0.1", int(port)


def seconds(text: str, wanted: str) -> float:
    if not 0.001 <= (value := _quantity(text, _SECONDS, wanted)) <= 1e9:
        raise ValueError(f"use {wanted}")
    return float(value)


def _signal(text: str) -> int:
    import signal

    name = "SIG" + text.upper().removeprefix("SIG")
    try:
        found = signal.Signals(int(text)) if text.isdecimal() else signal.Signals[name]
    except (KeyError, ValueError):
        raise ValueError(f"there is no signal {text!r}: use a name such as signal:USR1") from None
    if found.name in _UNCATCHABLE:
        raise ValueError(f"{found.name} cannot be handled: use one such as signal:USR1")
    return int(found)


def _triggers(text: str) -> Triggers:
    at_exit, periods, signals = False, [], []
    for item in filter(None, map(str.strip, text.lower().split(","))):
        kind, _, argument = map(str.strip, item.partition(":"))
        if item == "exit":
            at_exit = True
        elif kind == "timer":
            wanted = "a timer of 1ms or more, such as timer:10s, timer:500ms or timer:5m"
            periods.append(seconds(argument, wanted))
        elif kind == "signal":
            signals.append(_signal(argument))
        elif item != "none":
            raise ValueError(
                f"{item!r} is not a trigger: use a list such as exit,timer:10s,signal:USR1"
            )
    return Triggers(at_exit, min(periods, default=0.0), tuple(dict.fromkeys(signals)))


def _destination(text: str) -> str | None:
    if text.lower() in _OFF:
        return None
    return "stderr" if text.lower() in _ON else text


class Setting(NamedTuple):
    name: str
    default: str
    parse: Callable[[str], Any]
    help: str


SETTINGS = {
    setting.name: setting
    for setting in (
        Setting("DRIVERS", "auto", _names, "The drivers to ask, as a list of names, or none."),
        Setting("SOURCES", "auto", _names, "The event sources to start, as a list, or none."),
        Setting("HOOKS", "1", _flag, "Allow hooks in libc and in the CUDA driver's import table."),
        Setting("CHECK_HINTS", "0", _flag, "Verify every hint, and raise on a wrong one."),
        Setting("MAX_RANGES", "1M", _limit(_count), "The default max_ranges of a Cache."),
        Setting(
            "REGISTRY_MAX_REGIONS",
            "16384",
            _limit(_count, zero=True),
            "The default max_regions of a Registry.",
        ),
        Setting(
            "REGISTRY_MAX_BYTES",
            "256 GiB",
            _limit(_size, zero=True),
            "The default max_bytes of a Registry.",
        ),
        Setting(
            "STATS",
            "none",
            _destination,
            "Where dumps go: a file, a folder, stdout or stderr. May hold {pid}, {host}, {rank}.",
        ),
        Setting(
            "STATS_TRIGGER",
            "exit",
            _triggers,
            "When to dump, as a list such as exit,timer:10s,signal:USR1.",
        ),
        Setting(
            "STATS_MAX_SIZE", "16 MiB", _limit(_size), "The largest dump that memtype stats reads."
        ),
        Setting("ADVICE", "0", _flag, "Record slow-path call sites, and print advice at exit."),
        Setting(
            "PROMETHEUS",
            "none",
            _address,
            "Serve metrics on this port of 127.0.0.1, or on host:port. The local rank is added.",
        ),
    )
}

_warned: dict[str, object] = {}
_other_case: dict[str, str] = {}


def warn(topic: str, message: str) -> None:
    """Warns once per topic. It uses logging, because a job may have made `warnings` fatal."""
    if _warned.setdefault(topic, token := object()) is token:
        import logging

        logging.getLogger("memtype").warning("memtype: %s", message)


def written(name: str) -> str:
    """The text of MEMTYPE_<name>; empty if it is not set."""
    text = os.environ.get(_PREFIX + name) or os.environ.get(_other_case.get(name, ""), "")
    return text.strip()


def get(name: str) -> Any:
    """The value of MEMTYPE_<name> now. A mistake warns once and gives the default."""
    setting = SETTINGS[name]
    if text := written(name):
        try:
            return setting.parse(text)
        except ValueError as error:
            mistake = f"{_PREFIX}{name}={text!r}"
            warn(mistake, f"{mistake} is ignored: {error}. The default is {setting.default}.")
    return setting.parse(setting.default)


def reporting() -> bool:
    """Whether dumps, advice or metrics are asked for. It also looks for misspelt names."""
    for variable in list(os.environ):
        upper = variable.upper()
        if not upper.startswith(_PREFIX) or upper.startswith(_NOT_SETTINGS):
            continue
        if (name := upper.removeprefix(_PREFIX)) not in SETTINGS:
            warn(variable, f"{variable} is not a setting. {_suggestion(name)}")
        elif variable != upper:
            _other_case[name] = variable
    return bool(get("STATS") or get("ADVICE") or get("PROMETHEUS"))


def _suggestion(name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, SETTINGS, n=1)
    return f"Did you mean {_PREFIX}{close[0]}?" if close else "`memtype doctor` lists them."
