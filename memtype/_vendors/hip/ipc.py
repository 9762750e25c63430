"""Handing HIP memory to other processes, and taking it from them."""

import ctypes
import os
from typing import Any

from memtype._errors import UnavailableError
from memtype._vendors import protocols
from memtype._vendors.hip import api, dma_buf, memory, own, pointers

_OFFSET_BYTES = 8
_OPAQUE_FD = 1  # hipExternalMemoryHandleType


class Ipc(protocols.Ipc):
    def device_uuid(self, device: int) -> bytes:
        """16 bytes that identify the device in every process.

        They hold the PCI address, because many devices lack a UUID.
        """
        return str(api.call("hipDeviceGetPCIBusId", 32, device)).lower().encode().ljust(16)[:16]

    def export_fd(self, handle: Any) -> int:
        if isinstance(handle, memory.Borrowed):
            return _export(handle.address).fd
        return dma_buf.of_handle(handle)

    def import_fd(self, fd: int) -> Any:
        version = api.version()
        if version == (7, 0):
            raise UnavailableError(
                "Receiving heap memory needs hipMemImportFromShareableHandle, which crashes on "
                "ROCm 7.0. Use ROCm 7.1 or later, or send memory from memtype.heap.alloc."
            )
        if version < memory.FIRST_VMM_RELEASE:
            raise UnavailableError("Receiving heap memory needs ROCm 6.2 or later. Update it.")
        # From ROCm 7.1 the call takes the fd itself, and before that a pointer to the fd. We cannot
        # try both, because the wrong one would crash.
        cell, nbytes = ctypes.c_int(fd), os.fstat(fd).st_size
        argument = fd if version >= (7, 1) else ctypes.addressof(cell)
        handle = api.call("hipMemImportFromShareableHandle", argument, dma_buf.fd_type())
        return memory.Imported(handle, nbytes)

    def retain(self, address: int) -> Any:
        """A substitute for a mapped chunk's handle, for `export_fd` and `memory.release`.

        hipMemRetainAllocationHandle takes no reference in some releases, so releasing the handle
        that it returns could free the memory while the owner still uses it.
        """
        return memory.Borrowed(address)

    def export_legacy(self, base: int, nbytes: int) -> tuple[bytes, list[int]]:
        """Exports a plain device allocation, as a new dma-buf and the allocation's offset in it."""
        fd, offset = _export(base)
        return offset.to_bytes(_OFFSET_BYTES, "little"), [fd]

    def open_legacy(self, name: bytes, fds: list[int], nbytes: int, undo: protocols.Steps) -> int:
        """Maps another process's allocation as external memory.

        HIP can also map the dma-buf as a VMM chunk, but the memory would then be inaccessible.
        """
        offset = int.from_bytes(name, "little")
        if len(name) != _OFFSET_BYTES or len(fds) != 1:
            raise ValueError(
                f"a HIP allocation comes as one fd and an offset of {_OFFSET_BYTES} bytes"
            )
        return self.import_external(fds[0], offset + nbytes, undo) + offset

    def import_external(self, fd: int, nbytes: int, undo: protocols.Steps) -> int:
        """Maps a dma-buf. The caller still owns `fd`, and runs the steps in `undo` in reverse."""
        memory.check_size(os.fstat(fd).st_size, nbytes)
        hip = api.driver()
        source = hip.hipExternalMemoryHandleDesc()
        source.type = hip.hipExternalMemoryHandleType(_OPAQUE_FD)
        source.size = nbytes
        source.handle.fd = fd
        external = api.call("hipImportExternalMemory", source)
        undo.append(lambda: api.call("hipDestroyExternalMemory", external))
        window = hip.hipExternalMemoryBufferDesc()
        window.size = nbytes
        address = int(api.call("hipExternalMemoryGetMappedBuffer", external, window))
        undo.append(lambda: api.call("hipFree", address))
        undo.append(lambda: own.external_devices.pop(address, None))
        own.external_devices[address] = int(api.call("hipGetDevice"))
        return address


def _export(address: int) -> dma_buf.DmaBuf:
    """The dma-buf of the allocation or chunk that starts at an address."""
    info = pointers.describe(address)
    if not (exported := info and dma_buf.export(info)):
        raise UnavailableError(
            f"ROCm exports no dma-buf for {address:#x}. That needs ROCm 5.6 (7.1 for memory mapped "
            "by others) and a kernel driver to match, and is refused on the MI350 series from 7.2, "
            "where it can crash. Copy it into a Heap('hip')."
        )
    return exported
