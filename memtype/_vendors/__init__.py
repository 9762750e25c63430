"""The table of vendors. A vendor is one folder here, which holds every call into its libraries,
and one row of `VENDORS`, which says what is in the folder.

Reading the table imports no GPU package. Each module in a vendor's folder, called a part, is
imported on first use.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from memtype._errors import UnavailableError
from memtype._fork import late
from memtype._types import MemType
from memtype._vendors import hip

if TYPE_CHECKING:
    from memtype._vendors import protocols

Part = Literal["driver", "memory", "ipc", "streams", "pinning", "contexts"]
"""A module in a vendor's folder. `protocols` says what each must hold."""


class Vendor(NamedTuple):
    """One row of `VENDORS`.

    `name` is the name of the vendor's folder and driver, and the `MemInfo.backend` of its memory.
    """

    name: str
    parts: tuple[Part, ...]
    extra: str | None = None
    """Its Python bindings come with `pip install 'memtype[EXTRA]'`."""
    sources: Mapping[str, str] = {}
    """Maps a source's name to a module in the vendor's folder, whose `load()` makes the source."""
    automatic_sources: tuple[str, ...] = ()
    """The sources that start by default, without the user asking for them."""
    dlpack_types: Mapping[int, MemType] = {}
    """The memory type for each of the vendor's DLPack device types."""
    packages: tuple[str, ...] = ()
    """The Python packages whose streams, contexts and pointers are this vendor's."""
    has_build_of: Callable[[str], bool] | None = None
    """Whether the loaded torch or CuPy was built for this vendor, though it reports CUDA."""
    cuda_array_interface: bool = False
    """Whether frameworks take its device memory through `__cuda_array_interface__`."""
    device_node: str | None = None
    """A file that exists where its kernel driver is loaded."""
    visible_devices: str | None = None
    """The environment variable that hides devices from a process."""
    caveat: str | None = None
    """A sentence for `memtype doctor`."""

    @property
    def memory(self) -> protocols.Memory:
        part: protocols.Memory = _instance(self.name, "memory")
        return part

    @property
    def ipc(self) -> protocols.Ipc:
        part: protocols.Ipc = _instance(self.name, "ipc")
        return part

    @property
    def streams(self) -> protocols.Streams:
        part: protocols.Streams = _instance(self.name, "streams")
        return part

    @property
    def contexts(self) -> protocols.Contexts:
        part: protocols.Contexts = _instance(self.name, "contexts")
        return part

    @property
    def dlpack_device(self) -> int | None:
        """The DLPack device type of its device memory."""
        return next((n for n, type in self.dlpack_types.items() if type is MemType.DEVICE), None)

    def module_name(self, module: str) -> str:
        return f"{__name__}.{self.name}.{module}"

    def load(self, part: Part) -> Any:
        """A part's module. Raises UnavailableError if the vendor or its bindings lack it."""
        if part not in self.parts:
            raise UnavailableError(f"The {self.name!r} back end has no support for {part}")
        try:
            return late(self.module_name(part))
        except ModuleNotFoundError as error:
            if not self.extra:
                raise
            raise UnavailableError(f"{error}. Run: pip install 'memtype[{self.extra}]'") from None


_ROWS = (
    Vendor(
        "cuda",
        ("driver", "memory", "ipc", "streams", "pinning"),
        extra="cuda",
        sources={
            "cuda_ioctl": "ioctl",
            "cupti": "cupti",
            "cupy": "cupy_pools",
            "rmm": "rmm_resource",
        },
        automatic_sources=("cuda_ioctl",),
        dlpack_types={2: MemType.DEVICE, 3: MemType.PINNED, 13: MemType.MANAGED},
        packages=("cuda", "torch", "cupy"),
        cuda_array_interface=True,
        device_node="/dev/nvidiactl",
        visible_devices="CUDA_VISIBLE_DEVICES",
    ),
    Vendor(
        "hip",
        ("driver", "memory", "ipc", "streams", "pinning"),
        extra="hip",
        dlpack_types={10: MemType.DEVICE, 11: MemType.PINNED},
        packages=("hip", "rocm"),
        has_build_of=hip.has_build_of,
        cuda_array_interface=True,
        device_node="/dev/kfd",
        visible_devices="HIP_VISIBLE_DEVICES",
        caveat="This back end has not run on AMD hardware.",
    ),
    Vendor("level_zero", ("driver",), extra="sycl", dlpack_types={14: MemType.DEVICE}),
    Vendor(
        "opencl",
        ("contexts",),
        extra="opencl",
        dlpack_types={4: MemType.DEVICE},
        packages=("pyopencl",),
    ),
)
VENDORS: Mapping[str, Vendor] = {row.name: row for row in _ROWS}
"""When a vendor must be chosen, the first one here that works is taken."""

# For type checkers only. At run time a name is looked up in the table.
GpuName = Literal["cuda", "hip"]
HeapName = Literal["host", GpuName]
BackendName = Literal[HeapName, "opencl"]
VendorDriverName = Literal[GpuName, "level_zero"]
VendorSourceName = Literal["cuda_ioctl", "cupti", "cupy", "rmm"]

DLPACK_TYPES: Mapping[int, tuple[MemType, str]] = {
    number: (type, row.name) for row in _ROWS for number, type in row.dlpack_types.items()
}
"""For each DLPack device type, the kind of memory and the vendor's name."""


def having(part: Part) -> dict[str, Vendor]:
    """The vendors that have a part, by name, in the table's order."""
    return {row.name: row for row in _ROWS if part in row.parts}


def of_package(package: str) -> Vendor | None:
    """The vendor whose objects a top-level Python package makes, such as "torch"."""
    for row in _ROWS:
        if row.has_build_of and row.has_build_of(package):
            return row
    return next((row for row in _ROWS if package in row.packages), None)


def of_object(obj: object) -> Vendor | None:
    """The vendor whose Python package defines the object's class, or a base of it."""
    return of_class(type(obj))


def of_class(kind: type) -> Vendor | None:
    for cls in kind.__mro__:
        if row := of_package(cls.__module__.partition(".")[0]):
            return row
    return None


@functools.cache
def _instance(name: str, part: Part) -> Any:
    """An instance of the class that is named after its module, such as `Memory` in `memory`."""
    return getattr(VENDORS[name].load(part), part.title())()
