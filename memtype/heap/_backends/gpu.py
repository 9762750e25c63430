"""GPU memory, from any vendor that has a `Memory`."""

import contextlib
import functools
import operator
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from memtype import DriverError, MemInfo, MemType, Origin, UnavailableError
from memtype._vendors import VENDORS
from memtype._vendors.protocols import Ipc, Layout
from memtype.drivers import Driver
from memtype.heap._backends import pages
from memtype.heap._backends.base import BASE_ALIGN, Backend
from memtype.heap._backends.host import Host
from memtype.heap._undo import Repeatable, Undo


@dataclass
class _Mapping:
    address: int
    nbytes: int
    # Whether the chunk is certainly mapped. False around the map and unmap calls, where an
    # interrupt could leave it either way.
    certain: bool = False


class Gpu(Backend):
    device: int

    def __init__(
        self, name: str, device: int | None, peers: tuple[int, ...], numa_node: int | None
    ) -> None:
        self.name = name
        self.vendor = VENDORS[name]
        self.memory = self.vendor.memory
        count = self.memory.device_count()
        self.device = self.memory.current_device() if device is None else operator.index(device)
        self._devices = tuple(dict.fromkeys([self.device, *map(operator.index, peers)]))
        for ordinal in self._devices:
            if not 0 <= ordinal < count:
                raise ValueError(f"There is no {name} device {ordinal}: this process sees {count}")
        if numa_node is None:
            for peer in self._devices[1:]:
                self.check_reach(peer, self.device)
        elif operator.index(numa_node) < 0:
            raise ValueError(f"numa_node must not be negative, and is {numa_node}")
        self.numa_node = numa_node
        self.uniform = self.memory.uniform_chunks()
        self.unmap_frees_memory = self.memory.unmap_frees_memory()

    @functools.cached_property
    def ipc(self) -> Ipc:
        return self.vendor.ipc

    @functools.cached_property
    def _layout(self) -> Layout:
        with self.active():
            return self.memory.layout(self.device, self.numa_node)

    @functools.cached_property
    def granularity(self) -> int:
        return self._layout.granularity

    @property
    def uuid(self) -> bytes:
        return device_uuid(self.name, self.device)

    def check_reach(self, device: int, owner: int) -> None:
        if device != owner and not self.memory.can_access(device, owner):
            raise UnavailableError(
                f"{self.name} device {device} has no peer access to device {owner}. "
                "Stage the data through pinned memory, or use devices that are linked."
            )

    def active(self) -> AbstractContextManager[None]:
        return self.memory.active(self.device)

    def synchronize(self) -> None:
        for device in self._devices:
            with self.memory.active(device):
                self._call(self.memory.synchronize)

    def _later(self, undo: Undo, function: Callable[..., Any], *args: object) -> None:
        undo.append(lambda: self._call(function, *args))

    def reserve(self, nbytes: int, undo: Undo, preferred: int = 0) -> int:
        align = max(BASE_ALIGN, self.granularity)
        preferred += -preferred % align
        address: int = self._call(self.memory.reserve, nbytes, align, preferred)
        self._later(undo, self.memory.unreserve, address, nbytes)
        if address % align:  # a vendor may ignore the alignment
            undo.pop()()
            address = self._call(self.memory.reserve, nbytes + align, align, 0)
            self._later(undo, self.memory.unreserve, address, nbytes + align)
        return address + -address % align

    def create(self, nbytes: int, undo: Undo) -> Any:
        handle = self._call(self.memory.create, nbytes, self._layout.properties)
        self._later(undo, self.memory.release, handle)
        return handle

    def export(self, handle: Any) -> int:
        """A new fd for a chunk. Runs inside `active()`."""
        return int(self._call(self.ipc.export_fd, handle))

    def adopt(self, fd: int, nbytes: int, undo: Undo) -> Any:
        handle = self._call(self.ipc.import_fd, fd)
        self._later(undo, self.memory.release, handle)
        return handle

    def map(self, address: int, nbytes: int, handle: Any, undo: Undo) -> None:
        mapping = _Mapping(address, nbytes)
        undo.append(Repeatable(self._unmap, mapping))
        try:
            self._call(self.memory.map_handle, address, nbytes, handle)
        except Exception:
            undo.pop()
            raise
        mapping.certain = True
        self._call(self.memory.set_access, address, nbytes, self._devices, self.numa_node)

    def describe_chunk(self, address: int, nbytes: int) -> MemInfo:
        return self.query(address).replace(base=address, size=nbytes, origin=Origin.VMM)

    def _unmap(self, mapping: _Mapping) -> None:
        """Unmaps a chunk.

        After an interrupt we may not know whether the chunk is mapped. In that case a driver error
        is ignored.
        """
        certain, mapping.certain = mapping.certain, False
        try:
            self._call(self.memory.unmap, mapping.address, mapping.nbytes)
        except DriverError:
            if certain:
                mapping.certain = True
                raise

    def allocate(self, nbytes: int, type: MemType, undo: Undo) -> MemInfo:
        large = type is MemType.PINNED and nbytes >= pages.LARGE
        if large:
            pages.check_room(nbytes)
        if not (large and (address := self._map_and_pin(nbytes, undo))):
            address, release = self.memory.allocate(nbytes, type)
            undo.append(release)
        return self.query(address).replace(base=address, size=nbytes)

    def _map_and_pin(self, nbytes: int, undo: Undo) -> int:
        """Makes pinned memory without the driver's allocator: maps, faults in and pins pages.

        Returns their address, or 0 if the driver cannot pin them.
        """
        if not self.memory.pins_in_place(self.device):
            return 0
        node = _numa_node(self.memory.pci_bus_id(self.device))
        address = Host().allocate(nbytes, MemType.HOST, undo, node).base
        # otherwise each fork would copy every pinned page
        pages.advise(address, nbytes, pages.DONT_FORK)
        pinning = self.vendor.load("pinning")
        undo.append(Repeatable(pinning.unpin, address, self.device))
        with contextlib.suppress(MemoryError, DriverError):  # some kernels cap the size of one pin
            if pinning.pin(address, nbytes, self.device):
                return address
        undo.pop()
        undo.run()
        return 0

    def map_external(self, fd: int, nbytes: int, undo: Undo) -> MemInfo:
        address = self.ipc.import_external(fd, nbytes, undo)
        return self.query(address).replace(base=address, size=nbytes, origin=Origin.EXTERNAL)

    def query(self, address: int) -> MemInfo:
        """Asks the driver, so that what we record is what `detect` would have said."""
        info: MemInfo | None = self._call(_driver(self.name).query, address)
        if info is None:
            raise DriverError(f"The {self.name} driver does not know the address {address:#x}")
        return info


def _numa_node(pci_bus_id: str | None) -> int:
    """The NUMA node nearest to a device. If that is unknown, -1, which means the caller's node."""
    try:
        return int(Path(f"/sys/bus/pci/devices/{pci_bus_id}/numa_node").read_text())
    except OSError:
        return pages.CALLERS_NODE


@functools.cache
def _driver(name: str) -> Driver:
    driver: Driver = VENDORS[name].load("driver").load()
    return driver


@functools.cache
def device_uuid(name: str, device: int) -> bytes:
    return VENDORS[name].ipc.device_uuid(device)
