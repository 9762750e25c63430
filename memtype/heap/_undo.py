"""Undoes a setup that was done in several steps."""

import contextlib
import functools
import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any


class Repeatable(functools.partial[object]):
    """A step that is safe to run twice. After a KeyboardInterrupt it is repeated, not skipped."""


def call_into(results: list[Any], function: Callable[..., Any], *args: object) -> Any:
    """Calls a C function and appends its result. No KeyboardInterrupt can come between the two."""
    results += itertools.starmap(function, [args])
    return results[-1]


class Undo(list[Callable[[], object]]):
    """Steps that run in reverse, inside `context()`. A step that fails is kept, to be retried.

    The objects in `keep` stay alive until every step has run.
    """

    __slots__ = ("context", "keep")

    def __init__(
        self,
        context: Callable[[], AbstractContextManager[None]] = contextlib.nullcontext,
        keep: object = None,
    ) -> None:
        self.context, self.keep = context, keep

    def run(self) -> None:
        if self:
            with self.context():
                while self:
                    self._run_last()
        self.keep = None

    def _run_last(self) -> None:
        step = self[-1]
        if isinstance(step, Repeatable):
            step()
            del self[-1]
            return
        del self[-1]
        try:
            step()
        except Exception:
            self.append(step)
            raise
