"""What the registry needs to know about the object behind a buffer."""

from typing import NoReturn

from memtype import support
from registry._types import RegistrationError

_GONE = (0, 0)  # the bounds of an object that has freed its memory


def refuse_layout(buffer: object, any_order: bool) -> NoReturn:
    why = support.caveat(buffer, any_order=any_order)
    raise RegistrationError(f"{why}. To register its bytes as they lie, pass span=True.")


def bounds(buffer: object, allocated: bool = False) -> tuple[int, int] | None:
    """The start and end of the whole object that a view was cut from, or None if unknown.

    With `allocated`, also None unless an allocator owns the object's memory.
    """
    try:
        found = support.allocation(buffer, allocated)[1]
    except Exception:  # a framework's own error; without bounds, the region is not widened
        return None
    return None if found == _GONE else found
