"""Lets hits skip their check for as long as the CUDA driver makes no call into the kernel.

A GPU mapping cannot change unless libcuda calls `ioctl`, and libcuda reserves new addresses with
`mmap`. This source counts those calls. The count does not say what changed: when the count has
moved, the cache checks each entry's stamp once more.

The count moves with each allocation, free or reservation that reaches the kernel, and with
cuMemGetInfo. While the count is unchanged, hits need no check on: plain and pinned allocations of 2
MiB or more, managed and registered memory, VMM chunks once their access is set, and host memory.

Shared /dev/zero mappings are always checked, because the driver keeps small pinned blocks in them.
All hits are checked if a test call of cuDeviceGetAttribute does not move the count, or if another
library replaces our hook. Before CUDA starts, a hit on host memory at most asks whether CUDA has
started.
"""

import mmap

from memtype import _mappings, _settings
from memtype._errors import UnavailableError
from memtype._types import MemInfo, MemType, Origin
from memtype._vendors.cuda import _ioctl, api, pointers
from memtype.sources import Events

# Smaller allocations share blocks of this size, and libcuda can make and free them without calling
# the kernel.
_BLOCK = 2 << 20
_CHECKED = "so each hit is checked with the driver"
_NOTES = {
    "waiting": "libcuda's ioctl and mmap imports are hooked, and are tested once CUDA has started",
    "counting": "libcuda's kernel calls are counted; hits skip the driver until the count moves",
    "bypassed": f"this libcuda does not enter the kernel through its ioctl slot, {_CHECKED}",
    "taken": f"another library has taken libcuda's slot for ioctl or mmap, {_CHECKED}",
}


class _CudaIoctl:
    name = "cuda_ioctl"
    driver = "cuda"
    activity = _ioctl.ACTIVITY

    @property
    def note(self) -> str:
        return _NOTES[_ioctl.state()]

    def start(self, events: Events) -> None:
        """There are no events to report: the cache reads `activity`."""

    def stop(self) -> None:
        """The hook stays, since other caches and other libraries may rely on it."""

    def counts_free(self, address: int, info: MemInfo) -> bool:
        """Whether libcuda always calls the kernel when it frees this allocation.

        The cache's C code reuses this answer for allocations whose sizes lie between the same two
        powers of two, so any size limit here must be a power of two.
        """
        if info.origin is Origin.PLAIN:
            return info.type is MemType.MANAGED or info.size >= _BLOCK
        if info.origin is Origin.REGISTERED:
            return info.size >= _BLOCK or _has_its_mapping_to_itself(address, info)
        if info.origin is Origin.VMM:
            return _ioctl.has_access(address, info.device or 0)
        return False


def _has_its_mapping_to_itself(address: int, info: MemInfo) -> bool:
    """Whether REGISTERED memory fills its mapping.

    We label pinned memory REGISTERED when in doubt. Memory that does not fill its mapping may
    really be part of a block that the driver shares among allocations, and be freed with no call
    into the kernel.
    """
    pages = -(-(info.base % mmap.PAGESIZE + info.size) // mmap.PAGESIZE)
    return pointers.describe(address).mapping_size == pages * mmap.PAGESIZE != _BLOCK


def _install() -> None:
    functions = api.entry_point("cuDeviceGetAttribute"), api.entry_point("cuMemGetAccess")
    slots = {name: _ioctl.find_slots(api.LIBRARY, name) for name in ("ioctl", "mmap", "mmap64")}
    counts = {name: len(found) for name, found in slots.items()}
    if max(counts.values()) > 1 or not (slots["ioctl"] and (slots["mmap"] or slots["mmap64"])):
        raise UnavailableError(
            f"{api.LIBRARY} does not import ioctl and mmap through one slot each ({counts}), "
            f"{_CHECKED}."
        )
    try:
        for name, found in slots.items():
            for slot in found:
                if (mapping := _mappings.find(slot)) is None:
                    raise OSError("their mapping cannot be found")
                _ioctl.hook(name, slot, mapping.writable)
        _ioctl.begin(*functions)
    except OSError as error:
        raise UnavailableError(
            f"libcuda's import slots cannot be written ({error}), {_CHECKED}."
        ) from None


def load() -> _CudaIoctl:
    """The source named "cuda_ioctl". It hooks libcuda, and does not start CUDA."""
    if not _settings.get("HOOKS"):
        raise UnavailableError(f"MEMTYPE_HOOKS=0 forbids hooking libcuda, {_CHECKED}.")
    if _ioctl.state() == "absent":
        _install()
    if (state := _ioctl.state()) == "bypassed":
        raise UnavailableError(f"{_NOTES[state]}.")
    return _CudaIoctl()
