"""Reads which vendor and device an array claims to be on."""

from typing import Any

from memtype import _vendors
from memtype._buffers.description import ON_HOST, Place
from memtype._types import MemType

_DLPACK_CPU = 1
DLPACK_WITH_STREAMS = (2, 10, 13)  # CUDA, ROCm and CUDA's managed memory


def gpu_backend(buffer: object) -> str | None:
    """The real vendor of an array that claims to be on CUDA.

    The claim is not enough, because the ROCm builds of torch and CuPy make it too.
    """
    vendor = _vendors.of_package("torch" if hasattr(buffer, "data_ptr") else "cupy")
    return vendor.name if vendor else None


def dlpack_place(buffer: object, device_type: int, device: int) -> Place:
    if device_type == _DLPACK_CPU:
        return ON_HOST
    memory, backend = _vendors.DLPACK_TYPES.get(device_type, (None, None))
    backend = gpu_backend(buffer) if backend == "cuda" else backend
    return memory, backend, device if memory is MemType.DEVICE else None


def declared_place(buffer: Any, otherwise: Place) -> Place:
    if hasattr(buffer, "__dlpack_device__"):
        return dlpack_place(buffer, *map(int, buffer.__dlpack_device__()))
    return otherwise
