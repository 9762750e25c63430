"""Host memory pinned for fast copies to and from a GPU."""

import os
import time
from collections.abc import Callable
from functools import partial

from memtype import Cache, MemInfo, UnavailableError
from memtype.support import GpuName, Pinning, pinning_vendors, readonly, vendor
from registry import Access, RegistrationError, Registry
from registry.registrars._copies import watch_for_copies
from registry.registrars._locking import locked, locked_or_postponed, postpone
from registry.registrars._pins import Pin, Pins, Run
from registry.registrars._shared import CPU_TYPES

BACKENDS = pinning_vendors()
PATIENCE = 2.0
"""How many seconds to wait for a pin to end, or for a moment when it can be resized."""


class GpuHost:
    """Pins host memory with cuMemHostRegister or hipHostRegister. Creating a GpuHost starts the GPU
    runtime.

    `backend` is "cuda" or "hip" (default: the first that works). Pins serve every GPU, but belong
    to the primary context of `device` (default: this thread's device, or else 0).

    Pinning changes how every library in the process copies those bytes. So a range is never
    widened, and is unpinned at its last release unless it is under `Registry.keep`. Memory that
    someone else has pinned, even in part, is left as it is.

    Ranges that overlap share one pin, as do touching parts of an array that an allocator owns. A
    pin cannot be resized while another thread may run. A call that has to resize one then waits up
    to two seconds, and raises `RegistrationError` if it still cannot.
    """

    types = CPU_TYPES
    alignment = 1
    exact = True
    holds_owner = True
    _caches: tuple[Cache, ...] = ()

    def __init__(self, backend: GpuName | None = None, *, device: int | None = None) -> None:
        if backend is not None and backend not in BACKENDS:
            raise ValueError(f"backend must be one of {BACKENDS} or None, not {backend!r}")
        if device is not None and device < 0:
            raise ValueError(f"device must not be negative, not {device}")
        reasons = []
        for name in [backend] if backend else BACKENDS:
            try:
                calls: Pinning = vendor(f"{name}.pinning")
                current = calls.current_device()
            except UnavailableError as error:
                reasons.append(f"{name}: {error}")
                continue
            self._pins = _by_backend.setdefault(name, Pins(calls))
            self._device: int = current if device is None else device
            self.copied_bytes = 0
            return
        raise UnavailableError("GpuHost needs a GPU. " + " ".join(reasons))

    def _serve(self, registry: Registry) -> None:
        """Called by each Registry that is created with this registrar."""
        self._caches = tuple(c for c in {*self._caches, registry._cache} if not c._closed)

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Pin:
        writes = bool(access & (Access.WRITE | Access.REMOTE_WRITE))
        read_only = not writes and readonly(address, nbytes)
        start, size = (info.base, info.size) if info.size else (address, nbytes)
        handle = Pin(address, nbytes, writes, read_only, (start, start + size), self._caches)
        copied = watch_for_copies(address, nbytes)
        try:
            if run := self._retry(partial(self._pins.add, handle, self._device)):
                raise RegistrationError(
                    f"The {nbytes} bytes at {address:#x} overlap a pin of {run.end - run.start} "
                    f"bytes at {run.start:#x} that is in use. The driver cannot remake a pin while "
                    "other threads may be copying from it. Release its leases first, or hold "
                    "`reg.keep(array)` on the whole array round them all."
                )
            self.copied_bytes += copied() if copied else 0
        except BaseException:  # for example from a signal handler, after the pin was made
            if handle in self._pins.live:
                self.deregister(handle)
            raise
        return handle

    def deregister_many(self, handles: list[Pin]) -> None:
        """Ends the handles together, so that none of them waits for another."""
        self.deregister(*handles)

    def deregister(self, *handles: Pin) -> None:
        pins = self._pins
        try:
            if postpone(self.deregister, *handles):  # all of it, so that it still waits or warns
                return
            untrimmed = locked(pins.lock, pins.remove, handles)
        finally:
            # Finish the removal if a signal handler interrupted it. If a pin stayed and its address
            # were reused, copies would read the old pages.
            if not pins.live.isdisjoint(handles):
                locked_or_postponed(pins.lock, pins.finish_removing, handles)
        for run in untrimmed:
            if self._retry(partial(pins.trim, run)):
                raise RegistrationError(
                    f"The {run.end - run.start} bytes at {run.start:#x} stay pinned until the "
                    "other leases on them end, because the driver cannot shrink a pin while other "
                    "threads may be copying from it. Do not unmap or discard any of those bytes "
                    "before then. Release the inner leases first to avoid this error."
                )

    def _retry(self, attempt: Callable[[], Run | None]) -> Run | None:
        """Repeats `attempt` while it returns a run that is in its way. Returns that run if our
        patience runs out.
        """
        deadline = time.monotonic() + PATIENCE
        while (run := locked(self._pins.lock, attempt)) and time.monotonic() < deadline:
            run.wait_for_end(0.02)  # only briefly, because the other threads may go idle instead
        return run


def _forget_the_parent() -> None:
    for pins in _by_backend.values():
        pins.reset()


_by_backend: dict[str, Pins] = {}
os.register_at_fork(after_in_child=_forget_the_parent)
