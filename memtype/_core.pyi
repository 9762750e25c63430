from collections.abc import Callable
from typing import Any, Literal, Self, SupportsInt, TypeVar, final

from memtype._types import Capability, MemInfo, MemType, Origin

_K = TypeVar("_K", str, int)
_N = TypeVar("_N", int, float)
_Answer = tuple[MemInfo, int, int, int, int]
_F = TypeVar("_F", bound=Callable[..., Any])

API: object
PUBLISH: object
SERVICES: object
MAX_DRIVERS: int

USERFAULTFD: int
CUPTI: int
LIBC: int

RECORDED: int
PENDING: int
WATCHED: int
CHECKED: int
HOST: int
HOST_UNWATCHED: int
UNVERIFIED: int

COUNTED: int
HOOKED: int
HOST_PAGES: int
WEAK_STAMP: int

NO_SOURCE: int
SOURCE_LIBC: int
SOURCE_USERFAULTFD: int
SOURCE_IN_PYTHON: int

class Info:
    def __new__(cls, *fields: object) -> Self: ...
    @property
    def type(self) -> MemType:
        """Where the memory lives: host, pinned, device, managed or unknown."""
    @property
    def base(self) -> int:
        """The first address of the allocation or mapping that holds the queried range."""
    @property
    def size(self) -> int:
        """The length in bytes of that allocation or mapping, or 0 if it is not known."""
    @property
    def backend(self) -> str | None:
        """The vendor whose memory it is, such as 'cuda'. None for plain host memory."""
    @property
    def device(self) -> int | None:
        """The device's number within its back end. None for plain host memory."""
    @property
    def imported(self) -> bool | None:
        """Whether the memory came from another process. None if not known."""
    @property
    def origin(self) -> Origin | None:
        """How the memory was made, such as from a pool or by IPC. None if not known."""
    @property
    def capabilities(self) -> Capability | None:
        """What can be done with the memory, such as RDMA. None if not known."""
    @property
    def pci_bus_id(self) -> str | None:
        """The device's PCI address, for picking the nearest NIC. None if not known."""
    @property
    def reason(self) -> str | None:
        """Why the type is UNKNOWN."""
    def _at(self, base: int, size: int, /) -> Self: ...

@final
class Table:
    def __new__(cls, max_ranges: int, /) -> Self: ...
    def entry(
        self, address: int, confirm: bool, bare: bool = False, /
    ) -> tuple[MemInfo, int, int] | None:
        """The entry at an address, as (info, trust, driver)."""
    def ranges(self) -> list[MemInfo]: ...
    def counts(self) -> tuple[list[tuple[int, int, int]], dict[str, int]]:
        """Hits as (driver, type, count), and the other counters that C keeps."""
    def report_misses(self, function: Callable[[float], object], /) -> None:
        """Sets a function to be called with the duration of each miss that C answers for Python."""
    def misses(
        self,
    ) -> tuple[
        list[tuple[int, int, int]], float, int, dict[int, int], dict[str, int], dict[str, int]
    ]:
        """Statistics of the misses that C answered.

        In order: a list of (driver, type, count), the seconds spent, the number of queries, the
        misses by log2 of their size, the reasons why C cached no answer, and the reasons why it
        gave no guard.
        """
    def changes(self) -> int: ...
    def describe_host(
        self, address: int, last: int, keep: bool, /
    ) -> tuple[MemInfo, int, int, bool] | None:
        """The host mapping at an address, as (info, trust, flags, whether it may be cached).

        _core/cache/cache.h defines the values of `trust` and `flags`.
        """
    def fill(
        self, since: int, at: int, answer: _Answer, keep: bool, learn: bool, /
    ) -> tuple[MemInfo, bool]:
        """Offers an answer to the table.

        The answer is first narrowed, so that it overlaps no entry that takes precedence. Returns
        the narrowed answer, and whether it was cached. With `learn`, C reuses the answer for later
        allocations that have the same signature (see _core/cache/driver_miss.h).
        """
    def record(self, address: int, nbytes: int, answer: _Answer, /) -> None: ...
    def forget(self, address: int, nbytes: int, /) -> None: ...
    def report(self, first: int, last: int, host: bool, freed: bool, /) -> None: ...
    def drop(self, drivers: int, pages: bool, /) -> None: ...
    def listen(self, channels: int, /) -> None: ...
    def follow(self, subscribed: bool, /) -> None: ...
    def await_frees(self, cursor: int, /) -> tuple[int, list[tuple[int, int]]]:
        """The next cursor, and the first and last address of each free.

        If no free is waiting, this sleeps once, and may still return an empty list.
        """
    def set_stamp(self, driver: int, stamp: object, if_weak: str, if_unverified: str, /) -> None:
        """Sets a driver's stamp, which is a capsule or a function.

        `if_weak` and `if_unverified` are the reasons to give when a guard is refused.
        """
    def set_describe(self, driver: int, capsule: object, /) -> None: ...
    def stamp(self, driver: int, address: int, /) -> int | None:
        """The driver's stamp at an address, or None if its C function failed."""
    def set_host_driver(self, driver: int, info: MemInfo, /) -> None: ...
    def set_host_checks(self, drivers: int, miss_in_c: bool, by_signature: int, /) -> None:
        """Sets which drivers are asked before an address is taken to be host memory.

        `drivers` and `by_signature` have one bit for each driver. `by_signature` selects the
        drivers whose misses C may answer from a similar allocation (see _core/cache/driver_miss.h).
        """
    def set_host_source(
        self, source: int, why_none: str, next_start_ns: int, untried: int, /
    ) -> None: ...
    def set_activity(self, driver: int, activity: object, /) -> None: ...
    def end_guards(self) -> None: ...
    def close(self) -> None: ...

class Detector:
    def detect(
        self,
        target: object,
        /,
        nbytes: SupportsInt | None = None,
        *,
        hint: MemType | MemInfo | None = None,
    ) -> MemInfo: ...
    def _detect_held(self, first: int, last: int, /) -> MemInfo:
        """`detect`, for memory that the caller holds."""
    def _attach(self, table: Table, check_hints: bool, /) -> None: ...

@final
class Guard:
    @property
    def valid(self) -> bool: ...
    @property
    def _change(self) -> Literal["freed", "unknown"] | None:
        """None while the guard is valid.

        Otherwise, why the guard ended. "unknown" turns into "freed" if a free is seen later.
        """
    @property
    def _freed_range(self) -> tuple[int, int] | None:
        """The smallest `(address, nbytes)` that covers every byte known to be freed, or None."""
    @classmethod
    def _make(
        cls,
        cache: Detector,
        first: int,
        last: int,
        owner: object,
        observes: bool,
        skip_files: bool,
        /,
    ) -> Guard | str:
        """A guard, or the reason why there can be none. `owner` is a View's, or None."""

def detect(
    target: object, /, nbytes: SupportsInt | None = None, *, hint: MemType | MemInfo | None = None
) -> MemInfo: ...
def install_detect(subclass: type[Detector], hinted: tuple[MemInfo, ...], /) -> None: ...
def provide(function: _F, /) -> _F:
    """A decorator that registers a function for C to call by name, so that C imports nothing."""

def begin_exit() -> None:
    """Marks the start of exit. A C call from another thread then fails if it needs the GIL."""

def hooks_objection() -> str | None: ...
def hooks_install() -> bool: ...
def hooks_sites() -> int: ...
def add(counts: dict[_K, _N], key: _K, amount: _N, /) -> None: ...

_Layout = tuple[int, int, tuple[int, ...], tuple[int, ...] | None]

class Segments:
    @property
    def shape(self) -> tuple[int, int]: ...
    def tolist(self) -> list[list[int]]: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> list[int]: ...
    def __buffer__(self, flags: int, /) -> memoryview: ...

def segments(buffer: object, /) -> Segments: ...
def locate(buffer: object, /) -> tuple[int, int] | None: ...
def measure(description: tuple[object, ...], /) -> tuple[int, int, int]: ...
def layout_key(tensors: list[object], /) -> bytes | None: ...
def exported_tensor_has_moved(capsule: object, /) -> bool: ...
def export_buffer(buffer: object, /) -> tuple[_Layout, bool, object, bytes, bool]: ...
def export_dlpack(capsule: object, /) -> tuple[_Layout, bool, tuple[int, int, int], int, int]: ...
def wait(buffer: object, info: MemInfo, how: object, deadline_ns: int, /) -> float: ...
def capturing() -> bool:
    """Whether the current stream of torch or of CuPy is being captured into a graph."""

_Mapping = tuple[int, int, bool, bool, bool, str, bool, tuple[int, int, int]]

def mapping(address: int, /) -> _Mapping | None: ...
def mappings() -> list[_Mapping]: ...
def fault_in(address: int, nbytes: int, collapse: bool, node: int, /) -> int: ...
def available_memory() -> int: ...
def mapping_is_gpu(name: str, /) -> bool: ...
def mappings_can_query() -> bool: ...
def unheard_libraries() -> list[str]: ...
def userfaultfd_probe() -> None: ...
def userfaultfd_start() -> None: ...
def userfaultfd_running() -> bool: ...
def userfaultfd_cover(address: int, /) -> str | None: ...
def userfaultfd_uncover() -> None: ...
