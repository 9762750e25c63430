"""Handing CUDA memory to other processes, and taking it from them."""

import ctypes
import os
from typing import Any

from memtype._vendors import protocols
from memtype._vendors.cuda import api

_HANDLE_BYTES = 64


class Ipc(protocols.Ipc):
    def device_uuid(self, device: int) -> bytes:
        # In cuda-python 12, cuDeviceGetUuid gives one UUID to all the MIG instances of a GPU, so
        # cuDeviceGetUuid_v2 is needed. In cuda-python 13, the plain name is that second version.
        name = "cuDeviceGetUuid" + "_v2" * hasattr(api.driver(), "cuDeviceGetUuid_v2")
        uuid = api.call(name, api.call("cuDeviceGet", device))
        return ctypes.string_at(uuid.getPtr(), 16)

    def export_fd(self, handle: Any) -> int:
        return int(api.call("cuMemExportToShareableHandle", handle, _fd_type(), 0))

    def import_fd(self, fd: int) -> Any:
        return api.call("cuMemImportFromShareableHandle", fd, _fd_type())

    def retain(self, address: int) -> Any:
        return api.call("cuMemRetainAllocationHandle", address)

    def export_legacy(self, base: int, nbytes: int) -> tuple[bytes, list[int]]:
        handle = api.call("cuIpcGetMemHandle", base)
        return ctypes.string_at(handle.getPtr(), _HANDLE_BYTES), []

    def open_legacy(self, name: bytes, fds: list[int], nbytes: int, undo: protocols.Steps) -> int:
        if len(name) != _HANDLE_BYTES or fds:
            raise ValueError(f"an IPC handle has {_HANDLE_BYTES} bytes and no fd")
        cu = api.driver()
        handle = cu.CUipcMemHandle()
        ctypes.memmove(handle.getPtr(), name, _HANDLE_BYTES)
        flags = int(cu.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        address = int(api.call("cuIpcOpenMemHandle", handle, flags))
        undo.append(lambda: api.call("cuIpcCloseMemHandle", address))
        return address

    def import_external(self, fd: int, nbytes: int, undo: protocols.Steps) -> int:
        cu = api.driver()
        source = cu.CUDA_EXTERNAL_MEMORY_HANDLE_DESC()
        source.type = cu.CUexternalMemoryHandleType.CU_EXTERNAL_MEMORY_HANDLE_TYPE_OPAQUE_FD
        source.size = nbytes
        source.handle.fd = copy = os.dup(fd)  # a successful import owns the fd that it was given
        try:
            external = api.call("cuImportExternalMemory", source)
        except api.CudaError:
            os.close(copy)
            raise
        undo.append(lambda: api.call("cuDestroyExternalMemory", external))
        window = cu.CUDA_EXTERNAL_MEMORY_BUFFER_DESC()
        window.size = nbytes
        address = int(api.call("cuExternalMemoryGetMappedBuffer", external, window))
        undo.append(lambda: api.call("cuMemFree", address))
        return address


def _fd_type() -> Any:
    return api.driver().CUmemAllocationHandleType.CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR
