"""Says whether a buffer is host, pinned, device or managed memory, and caches the answer."""

import os as _os
from typing import TYPE_CHECKING as _TYPE_CHECKING

try:
    from memtype._core import Guard, detect, segments
except ImportError as _error:
    raise ImportError(
        f"memtype's C extension is not built in {_os.path.dirname(__file__)}. Run "
        "`pip install -e .` there, or start Python outside the source tree."
    ) from _error

from memtype import _settings
from memtype._buffers import extent
from memtype._cache import Cache, default_cache
from memtype._errors import DriverError, HintError, MemtypeError, UnavailableError
from memtype._fork import late as _late
from memtype._guard import guard
from memtype._paths import Link, Path, choose_path
from memtype._types import Capability, MemInfo, MemType, Origin

__version__ = "0.2.0"

__all__ = [
    "Cache",
    "Capability",
    "DriverError",
    "Guard",
    "HintError",
    "Link",
    "MemInfo",
    "MemType",
    "MemtypeError",
    "Origin",
    "Path",
    "UnavailableError",
    "choose_path",
    "default_cache",
    "detect",
    "extent",
    "get_include",
    "guard",
    "measure",
    "segments",
]

if _TYPE_CHECKING:
    from memtype._report.measure import Measurement


# This is a function, not a lazy attribute: a module __getattr__ would slow down `memtype.detect`.
def measure() -> "Measurement":
    """After `with memtype.measure() as m:`, `m` holds what was counted during the block."""
    measurement: Measurement = _late("memtype._report.measure").Measurement()
    return measurement


def get_include() -> str:
    """The directory of memtype.h and memtype_registry.h, for a compiler's include path."""
    return _os.path.join(_os.path.dirname(__file__), "include")


if _settings.reporting():
    _late("memtype._report.dump.triggers").install()
