"""The lines of the user's program that led to a call."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Container, Iterator
from types import CodeType, FrameType

from memtype._fork import late

CALLED_FROM = " <- "
WRAPPER = " (wrapper)"
"""The suffix of a frame whose call only forwards the enclosing function's parameters."""
OTHERS = "(others)"
"""A table of counts has limited rows. Names or stacks that do not fit are counted under this."""
NOT_CALLERS = frozenset(["memtype", "registry", "contextlib", "runpy", "threading"])

_FRAMES = 4


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _line(frame: FrameType) -> str:
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def _callers(hidden: Container[str]) -> Iterator[FrameType]:
    """The innermost few frames that are not in the `hidden` packages."""
    frame: FrameType | None = sys._getframe(1)
    left = _FRAMES
    while frame and left:
        if package_of(frame) not in hidden:
            left -= 1
            yield frame
        frame = frame.f_back


def plain_stack(hidden: Container[str] = NOT_CALLERS) -> str:
    """Like `call_stack`, but faster: it adds no WRAPPER suffixes."""
    return CALLED_FROM.join(map(_line, _callers(hidden)))


def call_stack() -> str:
    """The innermost few frames outside this package, as "send.py:9 <- train.py:40"."""
    return CALLED_FROM.join(map(_marked, _callers(NOT_CALLERS))) or OTHERS


def _marked(frame: FrameType) -> str:
    return _line(frame) + (WRAPPER if _passes_on(frame.f_code, frame.f_lasti) else "")


@functools.lru_cache(maxsize=1024)
def _passes_on(code: CodeType, offset: int) -> bool:
    """Whether the call at `offset` is like `acquire(buffer)` in `def send(buffer)`.

    That is true if the call's arguments use only the enclosing function's parameters, with no local
    variable and no nested call.
    """
    parameters = set(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    if not parameters:
        return False
    first, last, left, right = next(itertools.islice(code.co_positions(), offset // 2, None))
    if first is None or last is None or left is None or right is None:
        return False
    used: list[str] = []
    for step in late("dis").get_instructions(code):
        names = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opname.startswith("STORE_FAST"):
            parameters.discard(names[0])
        line, end_line, column, end_column = step.positions
        if None in step.positions or (line, column) < (first, left):
            continue
        if (end_line, end_column) >= (last, right) or (line, column) == (first, left):
            continue  # this instruction comes after the arguments, or loads the function to call
        if step.opname.startswith("CALL"):
            return False
        if step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")):
            used += names
    data = set(used) - {"self", "cls"}
    return bool(data) and data <= parameters
