"""What the modules in a vendor's folder hold.

    driver.py     `load()`, which makes a `memtype.drivers.Driver`
    memory.py     a subclass of `Memory`; the vendor must also have driver.py
    ipc.py        a subclass of `Ipc`; the vendor must also have memory.py
    streams.py    a subclass of `Streams`; the vendor must also have memory.py
    contexts.py   a subclass of `Contexts`, in place of the three above
    pinning.py    the members of `Pinning` as functions, because `support.vendor` returns the module

A subclass must have the same name as its base. It must define the abstract methods, and inherits a
default for the others. A failed call raises DriverError, or MemoryError if memory ran out. A handle
is opaque outside its vendor.
"""

import contextlib
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

from memtype._errors import UnavailableError
from memtype._types import MemInfo, MemType

Steps = list[Callable[[], object]]
"""Undo steps. A method appends one for each thing it sets up. The caller runs them in reverse."""


class Layout(NamedTuple):
    properties: Any
    """What `Memory.create` needs to make a chunk."""
    granularity: int
    """Chunks start and end at multiples of this."""


class Memory(Protocol):
    """Device memory: plain allocations, and chunks that are mapped into reserved addresses.

    The methods from `synchronize` on are called inside `active(device)`.
    """

    @abstractmethod
    def device_count(self) -> int:
        """The number of devices. Starts the vendor's runtime, or raises UnavailableError."""

    def current_device(self) -> int:
        """The calling thread's device, or 0 if it has none."""
        return 0

    def can_access(self, device: int, peer: int) -> bool:
        """Whether `device` can read and write the memory of `peer`."""
        return False

    def uniform_chunks(self) -> bool:
        """Whether all the chunks in a reservation must have one size."""
        return False

    def unmap_frees_memory(self) -> bool:
        """False if a chunk's memory stays in use until its whole reservation is freed."""
        return True

    def pins_in_place(self, device: int) -> bool:
        """Whether GPU kernels can use the host address of memory that `Pinning.pin` has pinned."""
        return False

    def pci_bus_id(self, device: int) -> str | None:
        """The device's PCI address, spelled as in /sys/bus/pci/devices."""
        return None

    def active(self, device: int) -> AbstractContextManager[None]:
        """Makes a device current for a block of code, and then restores the caller's."""
        return contextlib.nullcontext()

    def synchronize(self) -> None:
        """Waits for all the work on the device."""
        return None

    @abstractmethod
    def allocate(self, nbytes: int, type: MemType) -> tuple[int, Callable[[], object]]:
        """A plain PINNED, DEVICE or MANAGED allocation: its address, and the call that frees it."""

    @abstractmethod
    def layout(self, device: int, numa_node: int | None) -> Layout:
        """How chunks are made on the device or, with `numa_node`, in pinned host memory."""

    @abstractmethod
    def reserve(self, nbytes: int, align: int, preferred: int) -> int:
        """Reserves addresses. `preferred` is an address or 0. It and `align` may be ignored."""

    @abstractmethod
    def unreserve(self, address: int, nbytes: int) -> None:
        """Called last, once every chunk in the reservation is unmapped and released."""

    @abstractmethod
    def create(self, nbytes: int, properties: Any) -> Any:
        """The handle of a new chunk."""

    @abstractmethod
    def release(self, handle: Any) -> None: ...

    @abstractmethod
    def map_handle(self, address: int, nbytes: int, handle: Any) -> None: ...

    @abstractmethod
    def unmap(self, address: int, nbytes: int) -> None: ...

    def set_access(
        self, address: int, nbytes: int, devices: Sequence[int], numa_node: int | None
    ) -> None:
        """Lets `devices` access a mapped chunk. A chunk in host memory also gets CPU access."""
        return None


class Ipc(Protocol):
    """Shares memory between processes.

    Every method except `device_uuid` is called inside `Memory.active`.
    """

    @abstractmethod
    def device_uuid(self, device: int) -> bytes:
        """16 bytes that name the device in every process."""

    @abstractmethod
    def export_fd(self, handle: Any) -> int:
        """A new fd for a chunk, which the caller closes."""

    @abstractmethod
    def import_fd(self, fd: int) -> Any:
        """A handle for `Memory.map_handle`. The caller closes the fd after `set_access`."""

    def retain(self, address: int) -> Any:
        """A handle on a chunk that memtype did not map.

        The caller passes it to `export_fd`, and then to `Memory.release`.
        """
        raise _lacks("send chunks that it did not map")

    def export_legacy(self, base: int, nbytes: int) -> tuple[bytes, list[int]]:
        """Exports a plain device allocation for `open_legacy`, as some bytes and new fds."""
        raise _lacks("send plain allocations")

    def open_legacy(self, name: bytes, fds: list[int], nbytes: int, undo: Steps) -> int:
        """Maps what `export_legacy` exported. A second call may return the same address."""
        raise _lacks("receive plain allocations")

    def import_external(self, fd: int, nbytes: int, undo: Steps) -> int:
        """Maps memory that another API exported. The fd stays the caller's."""
        raise _lacks("import another API's memory")


class Streams(Protocol):
    """Streams and events, by handle. A context is a number that says where to create an event."""

    DEFAULT: int = 0
    """The stream that waits for all others, the per-thread ones included."""
    PER_THREAD: int | None = None
    """The handle, if any, that means a different stream on each thread."""

    def normal(self, handle: int) -> int:
        """Maps each of the default stream's handles to `DEFAULT`, and leaves others unchanged."""
        return handle

    def is_installed(self) -> bool:
        """Whether the program could start the vendor's runtime. Asking starts nothing."""
        return False

    def wait_calls(self) -> object | str | None:
        """The functions that C code calls to wait for a stream, as an `mt_gpu_calls` capsule.

        If the driver lacks one of them, returns that function's name instead. Returns None until
        the program has started the vendor's runtime. Asking starts nothing.
        """
        return None

    def context_of(self, handle: int, device: int) -> int:
        """The context in which to create a stream's events. A default stream uses `device`'s."""
        return device

    def inside(self, context: int) -> AbstractContextManager[object]:
        """Makes a context current, for `is_empty` and `is_blocking`."""
        return contextlib.nullcontext()

    def is_empty(self, handle: int) -> bool:
        """Whether the driver says that the stream's own work is done. False during a capture."""
        return False

    def is_blocking(self, handle: int) -> bool:
        """Whether the stream's work waits for the earlier work of `DEFAULT`."""
        return True

    def idle(self, handle: int, context: int) -> bool:
        """Whether an event on the stream would have nothing to wait for, and so can be skipped."""
        with self.inside(context):
            return self.is_empty(handle) and (
                handle == self.DEFAULT
                or not self.is_blocking(handle)
                or self.is_empty(self.DEFAULT)
            )

    @abstractmethod
    def record(self, handle: int, context: int) -> Any:
        """A new event at the end of the stream, or None while the stream is being captured."""

    @abstractmethod
    def passed(self, event: Any, context: int) -> bool:
        """Whether the work before the event has ended. It must not block."""

    def destroy(self, event: Any, context: int) -> None:
        return None


class Marker(Protocol):
    def done(self) -> bool:
        """Whether all the work before the marker has ended. It must not block."""


class Queue(Protocol):
    """Anything that runs work on a buffer asynchronously, such as a GPU stream."""

    def mark(self) -> Marker | None:
        """Puts a marker after the work so far, without blocking. None means: ask again later."""


class Contexts(Protocol):
    """For a vendor, such as OpenCL, whose memory and queues belong to the user's contexts."""

    @abstractmethod
    def allocate_in(
        self, context: object, nbytes: int, type: MemType, undo: Steps
    ) -> tuple[MemInfo, object]:
        """Allocates in a context, or in the context of a queue.

        Returns the memory and a queue. The queue is `context` if that is a queue, and otherwise
        None.
        """

    @abstractmethod
    def queue(self, obj: object) -> tuple[Hashable, Queue] | None:
        """A key that is equal for the same queue, and the queue. None if `obj` is not one."""


class Pinning(Protocol):
    """Page-locking host memory for a GPU, and giving a NIC access to GPU memory."""

    def current_device(self) -> int:
        """The calling thread's device, or 0. Starts the runtime, or raises UnavailableError."""

    def is_pinned(self, address: int) -> bool:
        """Whether anyone has pinned the byte at a host address."""

    def pin(self, address: int, nbytes: int, device: int, read_only: bool = False) -> bool:
        """Pins a range for every device. False if someone has pinned a part of it already."""

    def unpin(self, address: int, device: int) -> None:
        """Ends the pin that starts at `address`, unless a device reset has ended it already."""

    def export_dma_buf(self, address: int, nbytes: int, device: int) -> tuple[int, int] | None:
        """A dma-buf for the caller to close and the offset of `address` in it, or None."""

    def shared_blocks(self, address: int, nbytes: int) -> tuple[int, int, Hashable] | None:
        """The physical blocks under a range, if other allocations can share them. Otherwise None.

        Gives their address, their size, and a key that is equal only for the same physical memory.
        """

    def sync_memops(self, address: int, nbytes: int, device: int) -> None:
        """Makes synchronous copies to a range finish before they return, so a NIC sees the data."""

    def rdma_advice(self, address: int, nbytes: int, info: MemInfo) -> str:
        """Advice for when a NIC has refused a range both as a dma-buf and as peer memory."""


def _lacks(what: str) -> UnavailableError:
    return UnavailableError(f"This back end cannot {what}. Use memory from a Heap.")
