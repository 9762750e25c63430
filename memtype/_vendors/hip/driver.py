"""The driver for AMD GPUs: memory from HIP, and from other clients of HSA."""

import os

from memtype._errors import UnavailableError
from memtype._types import MemInfo
from memtype._vendors.hip import _stamp


class _HipDriver:
    """Claims no address until the program starts ROCm, which may be long after `load`."""

    name = "hip"
    note = "this back end has not run on AMD hardware, only against a stand-in"
    native_stamp = _stamp.STAMP

    def __init__(self) -> None:
        from memtype._vendors.hip import pointers

        self._pointers = pointers

    def query(self, address: int) -> MemInfo | None:
        return self._pointers.describe(address)

    def stamp(self, address: int) -> int:
        return self._pointers.stamp(address)

    def vouches(self, info: MemInfo) -> bool:
        """False for memory that only HSA knows: a new allocation there can have the same stamp."""
        return info.origin is not None


def _root() -> str:
    return os.environ.get("ROCM_PATH") or os.environ.get("ROCM_HOME") or "/opt/rocm"


def is_installed() -> bool:
    """Whether ROCm is in use or could be used later. Loads no ROCm library."""
    files = "/dev/kfd", f"{_root()}/lib/libamdhip64.so"
    return any(map(os.path.exists, files)) or _stamp.loaded()


def load() -> _HipDriver:
    if not is_installed():
        raise UnavailableError(
            f"There is no /dev/kfd, and no ROCm in {_root()} or in this process. For AMD GPUs, "
            "install ROCm, or set ROCM_PATH to it."
        )
    return _HipDriver()
