"""A cache's counters for the queries that Python answers. C counts the rest."""

from __future__ import annotations

from time import perf_counter

from memtype._callers import OTHERS, call_stack
from memtype._core import add
from memtype._types import MemInfo

_MAX_CALLERS = 256
_MAX_REASONS = 64


class Counters:
    def __init__(self, advice: bool) -> None:
        self.counts = {"hints": 0, "unknown": 0, "driver_calls": 0}
        self.seconds = {"slow": 0.0}
        self.hits: dict[int, int] = {}
        """Counts of hits. Here and in `misses`, a key is `8 * driver number + type number`."""
        self.misses: dict[int, int] = {}
        self.sizes: dict[int, int] = {}
        self.reasons: dict[str, int] = {}
        self.callers: dict[str, dict[str, float]] = {}
        self.by_caller = advice
        """Whether misses are counted by their call stacks too."""

    def count(
        self, info: MemInfo | None, driver: int, missed: bool, nbytes: int, since: float
    ) -> None:
        """Counts a query that began at the time `since`. `info` is None if a driver raised."""
        code = 0 if info is None else info.type._value_
        unknown = info is not None and not code
        if unknown:
            add(self.counts, "unknown", 1)
        add(self.misses if missed else self.hits, 8 * driver + code, 1)
        if not missed:
            return
        seconds = perf_counter() - since
        add(self.seconds, "slow", seconds)
        add(self.sizes, 1 << (nbytes - 1).bit_length(), 1)
        if self.by_caller:
            self.count_caller(seconds, unknown)

    def count_caller(self, seconds: float, unknown: bool = False) -> None:
        name = call_stack()
        name = name if name in self.callers or len(self.callers) < _MAX_CALLERS else OTHERS
        row = self.callers.setdefault(name, {"misses": 0, "unknown": 0, "seconds": 0.0})
        for key, amount in (("misses", 1), ("unknown", int(unknown)), ("seconds", seconds)):
            add(row, key, amount)

    def uncached(self, reason: str) -> None:
        known = reason in self.reasons or len(self.reasons) < _MAX_REASONS
        add(self.reasons, reason if known else OTHERS, 1)
