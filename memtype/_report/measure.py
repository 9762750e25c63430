"""`memtype.measure`: how much the counters change during a `with` block."""

import time
from typing import Any, Self

from memtype import _instances
from memtype._cache.stats import Stats
from memtype._report.dump.difference import since


class Measurement:
    """What every cache, registry and heap counted during a `with` block, on all threads.

    `caches`, `registries` and `heaps` map names to records like those of `stats()`. Current
    amounts, such as `ranges` and `bytes`, are also given as their change over the block. Inside the
    block, the records give the figures so far.
    """

    def __init__(self) -> None:
        self._entries: list[_instances.Entry] = []
        self._before: dict[_instances.Entry, Stats] = {}
        self._result: dict[_instances.Entry, Stats] | None = {}
        self._start = self._end = 0.0

    def __enter__(self) -> Self:
        if self._result is None:
            raise RuntimeError("this measurement is running: call memtype.measure() for another")
        self._entries = _instances.followers[self] = []
        self._before = {e: e.read() for e in _instances.entries() if e.owner() is not None}
        self._result = None
        self._start = time.perf_counter()
        return self

    def __exit__(self, *_: object) -> None:
        self._end = time.perf_counter()
        del _instances.followers[self]
        self._result = self._changes()

    def _changes(self) -> dict[_instances.Entry, Stats]:
        if self._result is not None:
            return self._result
        return {e: since(e.read(), self._before.get(e)) for e in [*self._before, *self._entries]}

    def _of(self, kind: str) -> dict[str, Any]:
        return {e.name: stats for e, stats in self._changes().items() if e.kind == kind}

    @property
    def caches(self) -> dict[str, Any]:
        return self._of("cache")

    @property
    def registries(self) -> dict[str, Any]:
        return self._of("registry")

    @property
    def heaps(self) -> dict[str, Any]:
        return self._of("heap")

    @property
    def seconds(self) -> float:
        return (time.perf_counter() if self._result is None else self._end) - self._start

    def as_dict(self) -> dict[str, Any]:
        groups = {"caches": self.caches, "registries": self.registries, "heaps": self.heaps}
        return {"seconds": self.seconds} | {
            key: {name: stats.as_dict() for name, stats in group.items()}
            for key, group in groups.items()
        }

    def __str__(self) -> str:
        from memtype._report.dump import collect
        from memtype._report.render import text

        records = (
            [
                collect.RECORDS[kind](**{"name": name, **vars(s)})
                for name, s in self._of(kind).items()
            ]
            for kind in _instances.KINDS
        )
        return text.counters(*records).rstrip()
