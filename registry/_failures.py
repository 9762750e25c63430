"""Turns the failures that C reports into exceptions and log records."""

import inspect
import logging
import os
import signal
import traceback
from collections.abc import Sequence
from types import FrameType

from memtype import MemInfo, MemtypeError
from registry._types import RegistrationError


def explain(text: str, cause: BaseException | MemInfo | None, code: int) -> RegistrationError:
    """Builds the error. `cause` is an exception, or the MemInfo that says why memory is UNKNOWN.
    `code` is an errno.
    """
    if isinstance(cause, MemInfo):
        return RegistrationError(f"{text}: {cause.reason}")
    if cause is None and code:  # from a native registrar
        cause = OSError(code, os.strerror(code))
    error = RegistrationError(text if cause is None else f"{text}: {str(cause) or repr(cause)}")
    error.__cause__ = cause
    return error


def log(error: BaseException) -> None:
    logging.getLogger("memtype").warning("%s", error, exc_info=error.__cause__)


def name_row(error: BaseException, row: int, names: Sequence[str] | None) -> None:
    """Makes an error say which row of a batch it is about."""
    where = f"row {row}" if names is None else f"{names[row][:200]!r} (row {row})"
    if type(error) in (TypeError, ValueError, BufferError) or isinstance(error, MemtypeError):
        error.args = (f"{where}: {error}",)
    else:  # another library's exception may depend on its `args`
        error.add_note(f"while acquiring {where}")


def from_signal_handler(error: BaseException | None) -> BaseException | None:
    """Returns the exception in `error`'s chain of causes that a signal handler raised, or None.

    Python passes a handler the frame that it interrupts. So a frame in the traceback is a handler's
    if one of its arguments is its own parent frame. If a function has deleted its arguments, its
    code is compared with that of the installed handlers instead.
    """
    for _ in range(16):
        if error is None:
            break
        for frame, _ in traceback.walk_tb(error.__traceback__):
            if _is_a_handler(frame):
                return error
        error = error.__cause__
    return None


def _is_a_handler(frame: FrameType) -> bool:
    names, rest, _, values = inspect.getargvalues(frame)
    if any(name not in values for name in (*names, rest) if name):
        handlers = map(signal.getsignal, signal.valid_signals())
        if any(getattr(each, "__code__", None) is frame.f_code for each in handlers):
            return True
    given = [values.get(name) for name in names]
    if rest and isinstance(more := values.get(rest), tuple):
        given += more
    return len(given) >= 2 and frame.f_back is not None and any(x is frame.f_back for x in given)
