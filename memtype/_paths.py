"""How a transport should move a buffer over a link."""

from __future__ import annotations

import operator
from typing import Any, Literal

from memtype import _buffers
from memtype._cache import Cache, default_cache
from memtype._types import Capability, MemInfo, MemType, Origin

_Kind = Literal["copy", "register", "share", "pack", "stage"]
_Choice = tuple[_Kind, str]
_NOTHING = Capability(0)


class _Frozen:
    """Acts like a frozen dataclass. Importing `dataclasses` would double our import time."""

    def __setattr__(self, name: str, value: object) -> None:
        raise AttributeError(f"a {type(self).__name__} cannot be changed: make a new one")

    def __delattr__(self, name: str) -> None:
        self.__setattr__(name, None)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash(tuple(vars(self).values()))

    def __repr__(self) -> str:
        fields = ", ".join(f"{name}={value!r}" for name, value in vars(self).items())
        return f"{type(self).__name__}({fields})"


class Link(_Frozen):
    """What a connection to one peer can do.

    - `same_host`: the peer can map memory that is sent with `memtype.heap.send`.
    - `can_register`: the link sends straight out of registered host memory. False for plain TCP.
    - `gpu_direct`: the link registers device memory by address, if the memory has
      `Capability.RDMA`.
    - `dma_buf`: the link registers device memory through a dma-buf, if the memory has
      `Capability.DMA_BUF`.
    - `register_from`, `share_from`: the smallest sizes of buffer to register, and to share.

    Where the memory's capabilities are not known, as with a `MemType` hint, the link's flags alone
    decide.
    """

    same_host: bool
    can_register: bool
    gpu_direct: bool
    dma_buf: bool
    register_from: int
    share_from: int

    def __init__(
        self,
        *,
        same_host: bool = False,
        can_register: bool = True,
        gpu_direct: bool = False,
        dma_buf: bool = False,
        register_from: int = 16 << 10,
        share_from: int = 64 << 10,
    ) -> None:
        fields = vars(self)
        fields.update(same_host=same_host, can_register=can_register)
        fields.update(gpu_direct=gpu_direct, dma_buf=dma_buf)
        for name, value in fields.items():
            if not isinstance(value, bool):
                raise TypeError(f"{name} must be True or False, not {value!r}")
        for name, value in (("register_from", register_from), ("share_from", share_from)):
            if not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be a whole number of bytes, not {value!r}")
            if operator.index(value) < 0:
                raise ValueError(f"{name} must be 0 or more bytes, not {value}")
            fields[name] = value
        if (gpu_direct or dma_buf) and not can_register:
            raise ValueError("gpu_direct and dma_buf are ways to register: they need can_register")


class Path(_Frozen):
    """What `choose_path` chose: a `kind`, a `reason` for logs, and `info`, the `MemInfo` used."""

    kind: _Kind
    reason: str
    info: MemInfo

    def __init__(self, kind: _Kind, reason: str, info: MemInfo) -> None:
        vars(self).update(kind=kind, reason=reason, info=info)

    def __str__(self) -> str:
        return f"{self.kind}: {self.reason}"


def choose_path(
    buffer: Any,
    link: Link,
    *,
    nbytes: int | None = None,
    hint: MemType | MemInfo | None = None,
    cache: Cache | None = None,
) -> Path:
    """Chooses how to move `buffer`, or the `nbytes` at that address, over `link`.

    Only memory that the CPU is known to reach is given "copy". After "pack", ask again about the
    packed buffer.

    `hint` is as in `detect`, and the call counts as one `detect`.
    """
    if not isinstance(link, Link):
        raise TypeError(f"link must be a memtype.Link, not {type(link).__name__}")
    detect = (default_cache() if cache is None else cache).detect
    if nbytes is not None:
        info = detect(buffer, nbytes, hint=hint)
        view, caveat = _buffers.View(0, operator.index(nbytes)), None
    elif isinstance(buffer, int):
        raise TypeError("an address needs its size: choose_path(address, link, nbytes=...)")
    else:
        info, found = detect(buffer, hint=hint), _buffers.describe(buffer)
        view, caveat = _buffers.as_view(found), _buffers.caveat_of(found)
    return Path(*_choose(info, view, caveat, link), info)


def _choose(info: MemInfo, view: _buffers.View, caveat: str | None, link: Link) -> _Choice:
    if info.type is MemType.UNKNOWN:
        # This comes before "pack", because packing may read the memory with the CPU.
        why = f" ({info.reason})" if info.reason else ""
        return "stage", f"the memory is unknown{why}: only its own driver may copy it"
    if caveat:
        return "pack", caveat
    if link.same_host and view.nbytes >= max(link.share_from, 1) and _shareable(info, view):
        return "share", "the peer is on this host and can map this memory"
    obstacle = _obstacle(info, view.nbytes, link)
    if obstacle is None:
        return "register", f"the link can send from {info.type.name.lower()} memory in place"
    if _host_side(info):
        return "copy", obstacle
    if info.type is MemType.MANAGED:
        return "stage", f"{obstacle}, and a CPU copy would pull the pages off the device"
    return "stage", f"{obstacle}, and the CPU is not known to reach this memory"


def _shareable(info: MemInfo, view: _buffers.View) -> bool:
    # Read-only memory is not shared, because a peer that maps it could write to it. Imported memory
    # cannot be exported again.
    if view.readonly or info.imported:
        return False
    able = info.capabilities or _NOTHING
    return Capability.SHARE_FD in able or (
        Capability.LEGACY_IPC in able and info.type is MemType.DEVICE
    )


def _host_side(info: MemInfo) -> bool:
    """Whether this is host memory that the CPU can access.

    The type PINNED is not enough: VMM memory on a host NUMA node may have no CPU access.
    """
    return info.type is MemType.HOST or (
        info.type is MemType.PINNED and Capability.CPU_ACCESS in (info.capabilities or _NOTHING)
    )


def _obstacle(info: MemInfo, nbytes: int, link: Link) -> str | None:
    """The reason not to register the buffer, if there is one."""
    if not link.can_register:
        return "the link cannot register memory"
    if nbytes < max(link.register_from, 1):
        return f"{nbytes} bytes are too few to register"
    if info.type is MemType.MANAGED:
        return "managed pages migrate, so they cannot be registered"
    able = info.capabilities
    if _host_side(info) or (info.type is MemType.PINNED and able is None):
        return None
    # The remaining kinds have no CPU mapping that the kernel could pin, so the NIC needs the GPU
    # driver's help.
    if not (link.gpu_direct or link.dma_buf):
        return "the link has neither GPU-direct nor dma-buf"
    if able is None:
        return None
    if info.origin is Origin.VMM and Capability.RDMA not in able:
        return "this VMM memory was made without the RDMA flag"
    if (link.gpu_direct and Capability.RDMA in able) or (
        link.dma_buf and Capability.DMA_BUF in able
    ):
        return None
    return "the driver does not offer this memory to the link"
