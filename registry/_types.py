"""What a registry and its registrar agree on."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from memtype import MemInfo, MemtypeError

# The type that a registrar's `register` returns. The default lets users write a bare `Registry` or
# `Lease`. Only type checkers need it, and `typing.TypeVar` takes none before Python 3.13.
if TYPE_CHECKING:
    import typing_extensions

    Handle = typing_extensions.TypeVar("Handle", covariant=True, default=Any)
else:
    Handle = TypeVar("Handle", covariant=True)


class Access(enum.Flag):
    """What a registration allows. `REMOTE_WRITE` implies `WRITE`."""

    READ = 1
    WRITE = 2
    REMOTE_READ = 4
    REMOTE_WRITE = 8


class RegistrationError(MemtypeError):
    """Memory could not be registered or deregistered, or a registry or lease was misused."""


@dataclasses.dataclass(frozen=True, slots=True, eq=False)
class Region(Generic[Handle]):
    """One registration. The `on_register` and `on_drop` callbacks receive it."""

    region_id: int
    address: int
    nbytes: int
    handle: Handle
    info: MemInfo
    access: Access


class Registrar(Protocol[Handle]):
    """Makes and ends registrations. Any thread may call either method, even concurrently.

    Whatever `register` returns is the handle: leases carry it, and `deregister` gets it back.
    When out of resources, raise `MemoryError`, or `OSError` with ENOMEM, ENOSPC or EAGAIN. The
    registry then evicts idle regions and tries again. Optional members:

    - `alignment`: regions start and end on multiples of it (default: the page).
    - `max_size`: the largest region that it takes.
    - `types`: the `MemType`s that it takes.
    - `exact`: regions are never aligned, widened or merged. Idle ones that overlap end first.
    - `overlaps = False`: it is never given a range that overlaps a live one. A view's whole array
      is then registered, with all the access that the memory allows, so that its siblings hit.
    - `holds_owner`: a region lasts only while a lease or a `keep` holds its buffer. Set it if a
      registration affects other code, as mlock makes madvise fail. `info.base` and `info.size` then
      describe the whole array that the range lies in or, for a bare address, the region.
    - `thread_safe = False`: memtype's own thread must not call it, unless `background=True`.
      Nothing then releases freed memory until the next call, so by default idle regions hold at
      most 64 MiB.
    - `single_thread`: the same, and only the thread that registers may call it.
    - `locks_pages`: its registrations count against RLIMIT_MEMLOCK.
    - `hides_pages_from_fork`: a forked child lacks the pages that it has registered, so idle
      regions are deregistered before `os.fork`.
    - `register_many(ranges, info, access)`, `deregister_many(handles)`: the two calls, for many
      regions at once. `ranges` is a list of `(address, nbytes)`, in order and with no overlap, all
      of one type and device. Return a handle for each, or raise and leave none registered: the
      registry then asks for them one by one. They are not used with `on_register` or `on_drop`.
    - `copied_bytes`: a count of the bytes of mapped files that its registrations have copied.
    - `keys(handle) -> (lkey, rkey, address)`: what a caller in C needs for a work request.
    """

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access, /) -> Handle: ...

    def deregister(self, handle: Any, /) -> None: ...
