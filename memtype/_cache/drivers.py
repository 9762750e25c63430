"""The drivers of one cache, each wrapped so that a failure or a bad answer is a DriverError."""

from __future__ import annotations

import time
from _thread import get_ident
from collections.abc import Callable
from typing import Any

from memtype import _core
from memtype._arguments import TOP
from memtype._cache import plugins
from memtype._cache.plugins import Status
from memtype._errors import DriverError
from memtype._types import MemInfo, MemType, Origin
from memtype.drivers.host import HOST, HostDriver

_RETRY_SECONDS = 1.0
# The most driver calls that may be nested on one thread. It is more than 1 because a finalizer or a
# signal handler may call `detect` during a query.
_MAX_DEPTH = 4


class Slot:
    """One driver, and the number by which entries in the table refer to it."""

    def __init__(
        self, number: int, driver: Any, counts: dict[str, int], inside: dict[int, int]
    ) -> None:
        self.number, self.driver, self.name = number, driver, str(driver.name)
        self.tracked = bool(getattr(driver, "tracked", False))
        self.native = getattr(driver, "native_stamp", None) is not None
        self.stamped = self.native or getattr(driver, "stamp", None) is not None
        self.describe = getattr(driver, "_native_describe", None)
        """A built-in driver's capsule for misses in C: see _core/cache/driver_miss.h."""
        self._counts, self._inside = counts, inside

    def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        thread = get_ident()
        depth = self._inside.get(thread, 0)
        if depth == _MAX_DEPTH:
            raise DriverError(
                "a driver asked its own cache about memory, which would recurse without end"
            )
        try:
            self._inside[thread] = depth + 1
            return method(*args)
        except Exception as error:
            if depth and isinstance(error, DriverError):
                raise
            raise DriverError(
                f"the {self.name} driver failed at {args[-1]:#x}: {error!r}"
            ) from error
        finally:
            if depth:
                self._inside[thread] = depth
            else:
                self._inside.pop(thread, None)

    def query(self, address: int, context: object = None) -> MemInfo | None:
        _core.add(self._counts, "driver_calls", 1)
        if context is None:
            info = self._call(self.driver.query, address)
        else:
            info = self._call(self.driver.query_in, context, address)
        if info is None or (
            isinstance(info, MemInfo)
            and (not info.size or info.base <= address < info.base + info.size)
        ):
            return info
        raise DriverError(
            f"the {self.name} driver answered {info!r} about {address:#x}: it must give None, or a "
            "MemInfo whose range holds the address"
        )

    def stamp(self, address: int) -> int:
        """Calls the driver's `stamp`.

        For a driver without stamps, returns 1 if the driver claims the address, and otherwise 0.
        """
        if not self.stamped:
            return int(self.query(address) is not None)
        stamp = self._call(self.driver.stamp, address)
        if hasattr(stamp, "__index__") and 0 <= stamp < TOP:
            return int(stamp)
        raise DriverError(
            f"the {self.name} driver stamped {address:#x} with {stamp!r}: it must give an integer "
            "that fits in 64 bits, 0 for memory that is not its own"
        )

    def follows_from_signature(self, address: int, info: MemInfo) -> bool:
        """Whether C may reuse this answer for similar allocations (_core/cache/driver_miss.h)."""
        return bool(
            self.describe and self._call(self.driver._follows_from_signature, info, address)
        )

    def flags(self, info: MemInfo) -> int:
        """The flags to cache with an answer. They are 0 if a guard can rely on the stamp."""
        pinned_later = info.origin is Origin.REGISTERED or (
            info.origin is None and info.type is MemType.PINNED
        )
        if pinned_later:
            return _core.HOST_PAGES
        try:
            return 0 if getattr(self.driver, "vouches", bool)(info) else _core.WEAK_STAMP
        except Exception:  # the answer is still good for `detect`, so only guards are refused
            plugins.warn("the %s driver's vouches() raised", self.name, exc_info=True)
            return _core.WEAK_STAMP


class DriverSet:
    def __init__(
        self, table: _core.Table, chosen: list[Any] | None, counts: dict[str, int]
    ) -> None:
        self._table, self._counts = table, counts
        self.inside: dict[int, int] = {}
        """For each thread, the number of nested driver calls in progress."""
        self.by_number: dict[int, Slot] = {}
        self.claimants: tuple[Slot, ...] = ()
        self.contextual: tuple[Slot, ...] = ()
        self.host: Slot | None = None
        self.absent: dict[str, str] = {}
        self._numbers = iter(range(1, _core.MAX_DRIVERS))
        self._last_try = time.monotonic()
        for item in plugins.installed("driver") if chosen is None else chosen:
            self._load(item) if isinstance(item, str) else self._add(item)

    def _load(self, name: str) -> None:
        try:
            driver = plugins.load("driver", name)
        except Exception as error:
            self.absent[name] = plugins.explain(error)
        else:
            self._add(driver)

    def _add(self, driver: Any) -> None:
        number = next(self._numbers, None)
        if number is None:
            raise ValueError(f"a cache takes at most {_core.MAX_DRIVERS - 1} drivers")
        slot = self.by_number[number] = Slot(number, driver, self._counts, self.inside)
        if isinstance(driver, HostDriver):
            self._table.set_host_driver(number, HOST)
            self.host = slot
        elif hasattr(driver, "query_in"):
            self.contextual += (slot,)
        else:
            self._table.set_stamp(
                number,
                driver.native_stamp if slot.native else slot.stamp,
                f"the {slot.name} driver's stamp may stay the same when this memory is freed",
                f"the {slot.name} driver has neither a stamp nor tracking for this memory",
            )
            if slot.describe:
                self._table.set_describe(number, slot.describe)
            self.claimants += (slot,)

    def load_latecomers(self, at_once: bool = False) -> bool:
        """Tries the absent drivers again: a framework may have loaded a vendor's library."""
        now = time.monotonic()
        if not at_once and now - self._last_try < _RETRY_SECONDS:
            return False
        self._last_try, before = now, len(self.by_number)
        for name in list(self.absent):
            if self.absent.pop(name, None) is not None:  # only one thread wins the pop
                self._load(name)
        return len(self.by_number) > before

    def status(self) -> list[Status]:
        active = [
            Status("driver", slot.name, True, None) for slot in self.by_number.copy().values()
        ]
        return active + [
            Status("driver", name, False, why) for name, why in self.absent.copy().items()
        ]
