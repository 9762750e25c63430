"""One answer for a query that lies over several touching ranges."""

import functools
import operator
from typing import Any

from memtype._types import Capability, MemInfo, MemType


def _shared(values: set[Any]) -> Any:
    return next(iter(values)) if len(values) == 1 else None


def _is_host_like(info: MemInfo) -> bool:
    readable = info.capabilities is not None and Capability.CPU_ACCESS in info.capabilities
    return info.type is MemType.HOST or (info.type is MemType.PINNED and readable)


def merge(parts: list[MemInfo]) -> MemInfo | None:
    """What the parts have in common, or None if they differ in kind. They come in address order."""
    if len(parts) == 1:
        return parts[0]
    kinds = {(part.type, part.backend, part.device) for part in parts}
    if len(kinds) == 1:
        memory, backend, device = kinds.pop()
    elif any(part.type is MemType.HOST for part in parts) and all(map(_is_host_like, parts)):
        memory, backend, device = MemType.HOST, None, None
    else:
        return None
    capabilities: set[Any] = {part.capabilities for part in parts}
    base = parts[0].base
    return MemInfo(
        memory,
        base,
        min(parts[-1].base + parts[-1].size - base, (1 << 64) - 1),
        backend=backend,
        device=device,
        imported=_shared({part.imported for part in parts}),
        origin=_shared({part.origin for part in parts}),
        capabilities=None
        if None in capabilities
        else functools.reduce(operator.and_, capabilities),
        pci_bus_id=_shared({part.pci_bus_id for part in parts}),
    )


def describe_mix(parts: list[MemInfo]) -> str:
    def name(part: MemInfo) -> str:
        owner = [str(field) for field in (part.backend, part.device) if field is not None]
        return f"{part.type.name} ({' '.join(owner)})" if owner else part.type.name

    kinds = " and ".join(dict.fromkeys(map(name, parts)))
    return f"the range spans {kinds} memory: ask about each part"
