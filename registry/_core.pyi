from collections.abc import Callable
from types import GenericAlias
from typing import Any, Generic, Self, SupportsInt, final

from memtype import Cache, MemInfo, MemType
from registry._traits import Limits, Traits
from registry._types import Access, Handle, Region

API: object
EXACT: int
NO_OVERLAP: int
SINGLE_THREAD: int
LOCKS_PAGES: int
HIDES_PAGES_FROM_FORK: int
LITTLE_MEMORY: int

# Held leases: their caller, number and bytes, the age of the oldest in seconds, and the number of
# bits set in `periods` (see rg_held in counts.h).
_Held = tuple[int, int, int, float, int]

@final
class Core:
    def __new__(
        cls,
        cache: Cache,
        traits: Traits,
        limits: Limits,
        keep_remote: bool,
        background: bool,
        /,
    ) -> Self: ...
    @property
    def closed(self) -> bool: ...
    @property
    def inherited(self) -> bool: ...
    @property
    def callable_here(self) -> bool:
        """Whether this thread may call the registrar."""
    def counts(
        self,
    ) -> tuple[
        dict[str, Any],
        list[tuple[int, str, int, int]],
        dict[int, int],
        dict[str, int],
        list[tuple[int, int, int]],
        tuple[list[tuple[int, int, int, float, int]], _Held, list[_Held]],
    ]:
        """Returns all the statistics, as a tuple.

        Its items are the plain counters; rows of (type, back end, hits, misses); sizes by exponent;
        the reasons for not caching; the rows of `RegistryStats.reuse`; and a last tuple. That tuple
        has rows of (caller, cause, count, seconds, bytes), the total of held leases, and the held
        leases of each caller.
        """
    def name_callers(self, find: Callable[[], int], /) -> int:
        """Makes each miss from Python call `find`, which returns a number for its caller.

        Returns the upper bound of those numbers.
        """
    @property
    def wants_thread(self) -> bool: ...
    def await_dead(self, nanoseconds: int, /) -> None:
        """Waits until a region is dead or the registry is closed, for at most `nanoseconds`."""
    def become_orphan(self) -> None:
        """Records that this registry was garbage-collected while open.

        Until it is closed, a miss in any registry calls `close_orphans` to close it.
        """

@final
class Lease(Generic[Handle]):
    """The use of a registration. Made by `Registry.acquire`."""

    def __class_getitem__(cls, handle: object, /) -> GenericAlias: ...
    @property
    def address(self) -> int:
        """The address that was asked for."""
    @property
    def nbytes(self) -> int:
        """The length that was asked for."""
    @property
    def offset(self) -> int:
        """The address minus the region's start."""
    @property
    def handle(self) -> Handle:
        """What the registrar returned. None for an empty buffer, which is not registered."""
    @property
    def info(self) -> MemInfo:
        """What memory it is. None for an empty buffer."""
    @property
    def region_id(self) -> int:
        """The region's number, which is never reused."""
    @property
    def valid(self) -> bool:
        """Whether the registration still has the buffer's pages."""
    def release(self) -> None:
        """Ends the lease. Call it once, from any thread."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *details: object) -> None: ...

@final
class Batch:
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Lease: ...
    def column(self, which: int, /) -> bytes:
        """One column, as 64-bit words. `which` is 0 (addresses), 1 (lengths), 2 (offsets) or 3
        (region ids).
        """
    def packed(self) -> bytes:
        """The addresses and lengths, as packed_rows.c describes."""
    def regions(self) -> dict[int, Region]: ...
    def handles(self) -> list[Any]:
        """The handle of each run of rows on one region."""
    def run_starts(self) -> bytes:
        """The first row of each run that `handles` lists, as 64-bit words."""
    def valid(self) -> bool: ...
    @property
    def released(self) -> bool: ...
    @property
    def remote_access(self) -> int:
        """The remote bits of the access that was asked for."""
    def release(self) -> None:
        """Releases the rows that are still held."""

@final
class Keep:
    """The C side of a `registry.Keep`."""

    @property
    def held(self) -> bool:
        """True until it is released."""
    @property
    def live(self) -> bool:
        """True until it is released, its pages are freed, or the registry is closed."""
    def release(self) -> None: ...

class Base(Generic[Handle]):
    def __class_getitem__(cls, handle: object, /) -> GenericAlias: ...
    def acquire(
        self,
        target: object,
        /,
        nbytes: SupportsInt | None = None,
        *,
        access: Access | None = None,
        hint: MemType | MemInfo | None = None,
        span: bool = False,
        wait: object = True,
    ) -> Lease[Handle]:
        """A lease on a registration of a buffer, or of `nbytes` at an address.

        `access` defaults to local, as much as the memory allows. `hint` is as in `detect`. A buffer
        whose bytes are not its values in C order needs `span=True`. For GPU memory, the call
        returns once the work queued on the buffer is done. `wait` may name an event or a
        stream instead, or be False if you have ordered the work yourself.
        """
    def try_acquire(
        self,
        target: object,
        /,
        nbytes: SupportsInt | None = None,
        *,
        access: Access | None = None,
        hint: MemType | MemInfo | None = None,
        span: bool = False,
        wait: object = True,
    ) -> Lease[Handle] | None:
        """Like `acquire`, but returns None instead of registering or waiting."""
    @property
    def _registrar(self) -> object: ...
    def _attach(
        self,
        core: Core,
        registrar: object,
        registers_many: bool,
        deregisters_many: bool,
        on_register: Any,
        on_drop: Any,
        write_holds: object,
        /,
    ) -> None: ...
    def _remote_handles(self) -> list[Any]:
        """The handles of the valid regions that were asked for with remote access."""
    def _publish(
        self,
        target: object,
        nbytes: object,
        access: object,
        hint: object,
        span: object,
        wait: object,
        /,
    ) -> Lease[Handle]: ...
    def _acquire_many(
        self,
        rows: object,
        names: object,
        access: object,
        hint: object,
        span: object,
        wait: object,
        /,
    ) -> Batch: ...
    def _keep(self, target: object, nbytes: object, /) -> Keep: ...
    def _invalidate(self, address: int, nbytes: int, asked: bool, may_deregister: bool, /) -> None:
        """Ends the regions in a range. A failure to deregister raises if `asked`, or else is
        logged.
        """
    def _flush(self, asked: bool, /) -> None: ...
    def _end_dead(self, search: bool, /) -> None:
        """Deregisters dead regions. With `search`, first looks for frees that made no event."""
    def _take_turn(self, search: bool, /) -> bool:
        """Like `_end_dead`, for the registry's thread. Returns False once Python is exiting."""
    def _close(self) -> None: ...
    def _give_way(self, count: int, /) -> bool:
        """Ends up to `count` idle regions. True if any ended."""

def install(
    subclass: type[Base],
    /,
    *,
    accesses: list[Access],
    **called: Callable[..., Any],
) -> None:
    """Passes the C core the Python classes and functions that it calls. binding.h lists them."""

def thread_is_busy() -> bool:
    """Whether this thread is inside a miss or a deregistration, of any registry."""

def native_traits(registrar: object, /) -> tuple[str, int, int, int, int] | None:
    """The name, alignment, max_size, types and flags in a capsule. None for any other object."""

def read_rows(
    registry: Base, rows: list[Any], names: object, access: Access, hint: object, span: bool, /
) -> Batch:
    """Checks the rows of a publication, and registers nothing."""

def publish_rows(
    registry: Base, rows: list[Any], names: object, access: Access, hint: object, span: bool, /
) -> Batch:
    """Makes a publication of each row that is not empty."""

def owners(batch: Batch, /) -> list[object]:
    """For each row from `read_rows`, the object that keeps the row's memory alive."""

def follow(batch: Batch, uncut: Batch, origins: list[int], /) -> None:
    """Makes each piece in `batch` follow its buffer, whose row in `uncut` is in `origins`."""

def hold(publication: Lease, owner: object, /) -> None:
    """Makes a publication keep `owner` alive, in place of its buffer."""

def observe(batch: Batch, publications: list[Lease | None], /) -> None:
    """Attaches each row from `read_rows` to its publication, without adding a reference.

    The row can then test the publication's region, but does not keep it registered.
    """

def wait_for(batch: Batch, wait: object, reads_again: bool, /) -> None: ...
def release_all(leases: tuple[Lease, ...], /) -> None:
    """Releases leases that share a registry, with a single registrar call if possible."""
