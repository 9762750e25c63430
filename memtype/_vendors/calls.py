"""Helpers for CUDA's and HIP's Python bindings, whose calls return a status and then outputs."""

from collections.abc import Callable, Sequence
from typing import Any

from memtype._errors import DriverError


class CallError(DriverError):
    """A call into a vendor's library failed. `code` is the status that it returned."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.code = code


def failure(name: str, code: int, statuses: Callable[[int], Any]) -> str:
    """The message for a function that returned `code`. `statuses` is the vendor's enum."""
    try:
        label = statuses(code).name
    except ValueError:  # the library is newer than its bindings
        label = "an unknown error"
    return f"{name} failed with {label} ({code})"


def result(outputs: Sequence[Any]) -> Any:
    """None, the one output, or a tuple of several."""
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None
