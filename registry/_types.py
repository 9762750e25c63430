"""What a registry and its registrar agree on."""

import dataclasses
import enum
from typing import TYPE_CHECKING, Any, Generic, Protocol, TypeVar

from memtype import MemInfo, MemtypeError

# The type that a registrar's `register` returns. The default lets users write a bare `Registry` or
# `Lease`. Only type checkers need the default, and `typing.TypeVar` accepts no default before
# Python 3.13.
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

    - `alignment`: regions start and end on multiples of this size (default: the page).
    - `max_size`: the size of the largest region that the registrar accepts.
    - `types`: the `MemType`s that the registrar accepts.
    - `exact`: regions are never aligned, widened or merged. Idle regions that overlap a new region
      are deregistered first.
    - `overlaps = False`: the registrar is never given a range that overlaps a live registration. A
      view's whole array is then registered, with all the access that the memory allows, so that
      other views of that array hit.
    - `holds_owner`: a region lasts only while a lease or a `keep` holds its buffer. Set this if a
      registration affects other code: for example, mlock makes madvise fail. If `exact` is set too,
      the `info.base` and `info.size` that `register` receives describe the whole array, provided
      that an allocator owns it. For other memory they describe the region, and outside a keep that
      region serves no request for a part of it, unless `overlaps` is False.
    - `thread_safe = False`: memtype's own thread must not call the registrar, unless
      `background=True`. Nothing then releases freed memory until the next call, so by default idle
      regions hold at most 64 MiB.
    - `single_thread`: like `thread_safe = False`, and only the thread that registers may call the
      registrar.
    - `locks_pages`: its registrations count against RLIMIT_MEMLOCK.
    - `hides_pages_from_fork`: registered pages are missing in a forked child, so idle regions are
      deregistered before `os.fork`.
    - `register_many(ranges, info, access)`, `deregister_many(handles)`: the two calls, for many
      regions at once. `ranges` is a list of `(address, nbytes)`, in order and with no overlap, all
      of one type and device. Return a handle for each, or raise and leave none registered: the
      registry then registers the ranges one by one. `deregister_many` may be given alone. Neither
      is used with `on_register` or `on_drop`.
    - `copied_bytes`: a count of the bytes of mapped files that its registrations have copied.
    - `keys(handle) -> (lkey, rkey, address)`: what a caller in C needs for a work request.
    """

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access, /) -> Handle: ...

    def deregister(self, handle: Any, /) -> None: ...
