"""`memtype.guard`, for callers who keep their own registration cache."""

from __future__ import annotations

from typing import SupportsIndex

from memtype import _buffers, _settings
from memtype._cache import default_cache
from memtype._core import Guard


class Unwatched:
    """What `guard` returns for pages that cannot be watched. It is never valid."""

    valid = False

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __repr__(self) -> str:
        return f"<a memtype guard that is never valid: {self.reason}>"


def guard(target: object, /, nbytes: SupportsIndex | None = None) -> Guard | Unwatched:
    """Watches the pages under a buffer, or under `nbytes` at an address.

    `valid` on the result is true for as long as the pages stay the same, and for that long a
    registration made after this call is good. The guard does not keep the buffer alive. Where the
    pages cannot be watched, `valid` is false from the start, and the logger "memtype" says why,
    once.
    """
    if nbytes is not None:
        found = default_cache()._vouch(target, nbytes)  # type: ignore[arg-type]
    elif isinstance(target, int):
        raise TypeError("with an address, give its length too: guard(address, nbytes)")
    else:
        view = _buffers.view(target)
        if not view.nbytes:
            return Unwatched("an empty buffer has no pages")
        found = default_cache()._vouch(view.address, view.nbytes, view.owner)
    if not isinstance(found, str):
        return found
    _settings.warn(found, f"a guard is not valid, since its pages cannot be watched: {found}")
    return Unwatched(found)
