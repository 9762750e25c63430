"""Registers memory with Mooncake's transfer engine."""

import errno
import glob
from typing import Any, NamedTuple

from memtype import MemInfo, MemType
from registry import Access, RegistrationError
from registry.registrars._shared import CPU_TYPES

OVERLAPPED = -7  # Mooncake's ERR_ADDRESS_OVERLAPPED


class Registration(NamedTuple):
    """A range that is registered with the engine. Transfers take plain addresses, not handles."""

    address: int
    nbytes: int


class Mooncake:
    """Registers memory with an initialised `mooncake.engine.TransferEngine`.

    The engine's peers can read and write all registered memory, whatever access was requested.
    """

    types = CPU_TYPES | {MemType.DEVICE}
    alignment = 1
    overlaps = False

    def __init__(self, engine: Any) -> None:
        if not hasattr(engine, "batch_register_memory"):
            raise TypeError(f"engine must be a TransferEngine, not {type(engine).__name__}")
        self._engine = engine
        self.locks_pages = self.hides_pages_from_fork = bool(glob.glob("/dev/infiniband/uverbs*"))

    def register(self, address: int, nbytes: int, info: MemInfo, access: Access) -> Registration:
        return self.register_many([(address, nbytes)], info, access)[0]

    def deregister(self, handle: Registration) -> None:
        self.deregister_many([handle])

    def register_many(
        self, ranges: list[tuple[int, int]], info: MemInfo, access: Access
    ) -> list[Registration]:
        handles = [Registration(*span) for span in ranges]
        try:
            status = self._register(handles)
        except BaseException:  # from a signal handler, probably just after the engine returned
            self._unregister(handles)
            raise
        if not status:
            return handles
        if status == OVERLAPPED:
            raise RegistrationError(
                "The engine has another registration there, and Mooncake allows no overlap. "
                "Register this memory only through one Registry."
            )
        # Mooncake's error codes do not distinguish the memlock limit from other causes. So raise
        # ENOMEM, which makes the registry evict and retry.
        raise OSError(
            errno.ENOMEM,
            f"Mooncake failed with code {status}. Its log has the cause, which may be the "
            "memlock limit (ulimit -l).",
        )

    def deregister_many(self, handles: list[Registration]) -> None:
        try:
            status = self._unregister(handles)
        except BaseException:  # from a signal handler, perhaps before the engine was called
            self._unregister(handles)
            raise
        if status:
            raise RegistrationError(f"Mooncake failed with code {status}. Its log has the cause.")

    def _register(self, handles: list[Registration]) -> Any:
        if len(handles) == 1:  # avoid the batch calls, which start threads
            return self._engine.register_memory(*handles[0])
        return self._engine.batch_register_memory(*zip(*handles, strict=True))

    def _unregister(self, handles: list[Registration]) -> Any:
        if len(handles) == 1:
            return self._engine.unregister_memory(handles[0].address)
        return self._engine.batch_unregister_memory([handle.address for handle in handles])
