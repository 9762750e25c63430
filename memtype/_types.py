"""`MemInfo` and the enums of its fields. The enums' values match those in memtype.h."""

from __future__ import annotations

import enum
from typing import TYPE_CHECKING, Any, Self

from memtype import _core
from memtype._arguments import checked_range, whole_number

if TYPE_CHECKING:
    from memtype._vendors import VendorDriverName


class MemType(enum.Enum):
    """Where memory lives. `PINNED` does not imply that the CPU can read it."""

    HOST = 1
    PINNED = 2
    DEVICE = 3
    MANAGED = 4
    UNKNOWN = 0

    def __repr__(self) -> str:
        return f"MemType.{self.name}"


class Origin(enum.Enum):
    """How memory was made.

    - PLAIN: one allocation by the driver, such as `cuMemAlloc`.
    - POOL: from a stream-ordered pool or a graph.
    - VMM: a chunk that was mapped into reserved addresses, as by `cuMemMap`.
    - IPC, EXTERNAL: imported from another process, or from another API. On CUDA, only the cupti
      source and memtype's own imports can identify these two.
    - REGISTERED: host memory that was pinned after it was allocated. If CUDA does not show how
      pinned memory was made, REGISTERED is assumed.
    """

    PLAIN = 1
    POOL = 2
    VMM = 3
    IPC = 4
    EXTERNAL = 5
    REGISTERED = 6

    def __repr__(self) -> str:
        return f"Origin.{self.name}"


class Capability(enum.Flag):
    """What can be done with memory. It is inferred, without trying an export.

    - CPU_ACCESS: the CPU can use the address. Host VMM memory lacks this before `cuMemSetAccess`.
    - RDMA: it is pinned host memory, or the driver marks it as fit for GPUDirect.
    - DMA_BUF: it is device memory of known origin, not imported, on a device that exports dma-bufs.
    - SHARE_FD: its chunk or pool can be exported as a file descriptor.
    - LEGACY_IPC: `cuIpcGetMemHandle` takes it.
    """

    CPU_ACCESS = 1
    RDMA = 2
    DMA_BUF = 4
    SHARE_FD = 8
    LEGACY_IPC = 16

    def __repr__(self) -> str:
        return " | ".join(f"Capability.{flag.name}" for flag in self) or "Capability(0)"


_CAPABILITIES_KNOWN = 1 << 30
_OPTIONAL = {
    "backend": str,
    "device": int,
    "imported": bool,
    "origin": Origin,
    "capabilities": Capability,
    "pci_bus_id": str,
    "reason": str,
}
_FIELDS = ("type", "base", "size", *_OPTIONAL)


class MemInfo(_core.Info):
    """What is known about a range of memory. `None`, or a `size` of 0, means not known.

    It is immutable, and `replace` makes a copy. On CUDA, `imported` is None for pool and VMM memory
    that cannot be exported, and `pci_bus_id` is None for PINNED memory.
    """

    __slots__ = ()
    __module__ = "memtype"

    def __new__(
        cls,
        type: MemType,
        base: int = 0,
        size: int = 0,
        *,
        backend: VendorDriverName | str | None = None,
        device: int | None = None,
        imported: bool | None = None,
        origin: Origin | None = None,
        capabilities: Capability | None = None,
        pci_bus_id: str | None = None,
        reason: str | None = None,
    ) -> Self:
        if not isinstance(type, MemType):
            raise TypeError(f"type must be a MemType, such as MemType.DEVICE, not {type!r}")
        base, size = checked_range(base, size)
        if device is not None:
            device = whole_number(device, "device", below=1 << 31)
        optional = (backend, device, imported, origin, capabilities, pci_bus_id, reason)
        for (name, kind), value in zip(_OPTIONAL.items(), optional, strict=True):
            if value is not None and not isinstance(value, kind):
                raise TypeError(f"{name} must be a {kind.__name__} or None, not {value!r}")
        return super().__new__(cls, type, base, size, *optional)

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _FIELDS}

    def replace(self, **fields: Any) -> MemInfo:
        """A copy with some fields changed."""
        return MemInfo(**(self._fields() | fields))

    def __eq__(self, other: object) -> bool:
        return self._fields() == other._fields() if isinstance(other, MemInfo) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._fields().values()))

    def __getnewargs_ex__(self) -> tuple[tuple[()], dict[str, Any]]:
        return (), self._fields()

    def __repr__(self) -> str:
        parts = [repr(self.type)]
        if self.base or self.size:
            parts.append(f"base={self.base:#x}, size={self.size}")
        known = ((name, getattr(self, name)) for name in _OPTIONAL)
        parts += [f"{name}={value!r}" for name, value in known if value is not None]
        return f"MemInfo({', '.join(parts)})"


@_core.provide
def from_codes(
    type: int,
    device: int,
    imported: int,
    origin: int,
    capabilities: int,
    backend: str | None,
    pci_bus_id: str | None,
) -> MemInfo:
    """The MemInfo for the fields of a C `memtype_info`."""
    known = capabilities & _CAPABILITIES_KNOWN
    return MemInfo(
        MemType(type),
        backend=backend,
        device=None if device < 0 else device,
        imported=None if imported < 0 else bool(imported),
        origin=Origin(origin) if origin else None,
        capabilities=Capability(capabilities - known) if known else None,
        pci_bus_id=pci_bus_id,
    )
