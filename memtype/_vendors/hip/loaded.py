"""The ROCm libraries that the program itself has loaded and started.

Pointer queries call these libraries directly, for three reasons. hip-python may open a different
copy of ROCm from the one that torch loaded. hip-python does not cover HSA. And its
hipDrvPointerGetAttributes has no way to pass the attributes in.
"""

import ctypes
import functools
import os
from typing import NamedTuple

from memtype import _mappings
from memtype._errors import UnavailableError
from memtype._vendors.hip import _stamp

# A forked child must not call a runtime that its parent started. In the child, _stamp.c disables
# each started runtime that it knows of. So make it look for loaded runtimes before each fork.
os.register_at_fork(before=_stamp.loaded)


class Libraries(NamedTuple):
    hip: ctypes.CDLL | None  # None in a program that uses HSA alone, as OpenMP offload does
    hsa: ctypes.CDLL


@functools.cache
def _wrap(hip: int, hsa: int) -> Libraries:
    return Libraries(
        ctypes.CDLL("hip", handle=hip) if hip else None, ctypes.CDLL("hsa", handle=hsa)
    )


def libraries() -> Libraries | None:
    """The running libraries, or None until they start. Loads and starts nothing."""
    handles = _stamp.started()
    return _wrap(*handles) if handles else None


def running_hip() -> ctypes.CDLL:
    """The HIP library. The caller must already have started HIP."""
    found = libraries()
    if found is None or found.hip is None:
        raise UnavailableError("HIP is not running in this process. After a fork it cannot be.")
    return found.hip


def path() -> str | None:
    """The file of a HIP library in this process, started or not."""
    names = (mapping.name for mapping in _mappings.every())
    return next((n for n in names if os.path.basename(n).startswith("libamdhip64")), None)


def is_loaded(name: str) -> bool:
    """Whether the name `name` resolves to a library that this process has already loaded."""
    try:
        ctypes.CDLL(name, mode=os.RTLD_NOLOAD | os.RTLD_LAZY)
    except OSError:
        return False
    return True


def split_version(number: int) -> tuple[int, int]:
    """The major and minor parts of what hipRuntimeGetVersion gives."""
    return number // 10_000_000, number // 100_000 % 100
