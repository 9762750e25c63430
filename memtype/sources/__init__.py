"""Sources: allocator events, which take freed ranges out of the table at once."""

from typing import Protocol

from memtype._types import MemInfo

__all__ = ["Events", "Source"]


class Events(Protocol):
    """Where a source reports. Every method may be called from any thread."""

    def allocated(self, address: int, nbytes: int, info: MemInfo | None = None) -> None:
        """Reports an allocation. Drops older answers, and records `info` with `trusted=False`."""

    def freed(self, address: int, nbytes: int) -> None:
        """Reports a free. Call it before the address can be handed out again."""

    def failed(self, reason: str) -> None:
        """Reports that the source no longer sees events. Hits are then checked with the driver."""

    def listen(self, channel: int) -> None:
        """Takes events from a channel in C. Only the built-in sources report that way."""


class Source(Protocol):
    """Passed to `Cache(sources=...)`, or made by an entry point of the group `memtype.sources`.

    Optional members:

    - `amend(info) -> MemInfo`: adds what only the source knows to its driver's answer.
    - `settled() -> bool`: False while a free is under way; an answer is then not cached.
    - `complete: bool` with `gap(address) -> (start, end)`: the source knows all of its driver's
      memory. `gap` gives the range around a host address that holds none of the driver's memory.
      Host hits then skip the driver.
    """

    @property
    def name(self) -> str: ...

    @property
    def driver(self) -> str:
        """The name of the driver whose memory it reports."""

    def start(self, events: Events, /) -> None:
        """Starts reporting to `events`, or raises `UnavailableError` to say why it cannot."""

    def stop(self) -> None: ...

    def covers(self, address: int, info: MemInfo, /) -> bool:
        """Whether every later free of this memory will be reported. Hits then need no check."""
