"""Asks HIP, and the HSA layer under it, about an address. This starts neither of them."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_uint32, c_uint64, c_void_p

from memtype._errors import DriverError
from memtype._types import Capability, MemInfo, MemType, Origin
from memtype._vendors.hip import _stamp, agents, loaded, own

_FOREIGN = 1 << 63  # set in the stamp of memory that HSA knows and HIP does not
_GONE = (1, 17, 500)  # HIP's statuses for an address that was freed after we read its stamp
_RANGE_START = 11  # hipPointer_attribute
_ALLOCATED, _GRAPHICS, _IPC, _VMEM = 1, 3, 4, 6  # hsa_amd_pointer_type_t

# hipMemoryType was renumbered in ROCm 6.
_TYPES_5 = {0: MemType.PINNED, 1: MemType.DEVICE, 4: MemType.MANAGED}
_TYPES_6 = {1: MemType.PINNED, 2: MemType.DEVICE, 3: MemType.MANAGED}


class _Attributes(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("device", c_int),
        ("device_pointer", c_uint64),
        ("host_pointer", c_uint64),
        ("is_managed", c_int),
        ("flags", c_uint32),
    )


class _HsaInfo(ctypes.Structure):
    _fields_ = (
        ("size", c_uint32),
        ("type", c_uint32),
        ("agent_base", c_uint64),
        ("host_base", c_uint64),
        ("nbytes", c_uint64),
        ("user_data", c_uint64),
        ("owner", c_uint64),
    )


def _failure(name: str, address: int, code: int) -> DriverError:
    return DriverError(
        f"{name} failed for {address:#x} with ROCm error {code}. An earlier fault on the GPU "
        "makes every call fail: look for it in the program's log and in dmesg."
    )


def stamp(address: int) -> int:
    """A number that changes with the allocation at `address`; 0 if ROCm has none there."""
    code, value = _stamp.stamp(address)
    if code:
        raise _failure("Reading the buffer id", address, code)
    return value


def describe(address: int) -> MemInfo | None:
    """The allocation or mapped chunk at `address`, or None if it is not ROCm's."""
    value = stamp(address)
    libraries = loaded.libraries()
    if not value or libraries is None:
        return None
    if libraries.hip and libraries.hip.hipPeekAtLastError():
        # This thread has an error that the program has not read yet. Our calls could overwrite it,
        # so make them on another thread.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(_describe, libraries, address, value).result()
    return _describe(libraries, address, value)


def _describe(libraries: loaded.Libraries, address: int, value: int) -> MemInfo | None:
    # Do not ask HIP about another HSA client's memory. Doing so is reported to hang HIP at exit.
    if value & _FOREIGN or libraries.hip is None:
        return _describe_foreign(libraries, _ask_hsa(libraries.hsa, address))
    return _describe_hips(libraries.hip, libraries.hsa, address)


def _ask_hsa(hsa: ctypes.CDLL, address: int) -> _HsaInfo:
    below = _HsaInfo(ctypes.sizeof(_HsaInfo))
    if code := hsa.hsa_amd_pointer_info(c_uint64(address), byref(below), *[None] * 3):
        raise _failure("hsa_amd_pointer_info", address, code)
    return below


def _describe_hips(hip: ctypes.CDLL, hsa: ctypes.CDLL, address: int) -> MemInfo | None:
    def ask(name: str, *outputs: object) -> bool:
        if code := getattr(hip, name)(*outputs, c_uint64(address)):
            hip.hipGetLastError()
            if code not in _GONE:
                raise _failure(name, address, code)
        return not code

    attributes, start, nbytes = _Attributes(), c_uint64(), c_uint64()
    # Get the size from hipMemGetAddressRange, because HIP cuts the size attribute to 32 bits.
    if not (
        ask("hipPointerGetAttributes", byref(attributes))
        and ask("hipMemGetAddressRange", byref(start), byref(nbytes))
    ):
        return None
    type = (_TYPES_5 if _version(hip) < (6, 0) else _TYPES_6).get(attributes.type)
    if attributes.is_managed:
        type = MemType.MANAGED
    if type is None:
        return None

    # hipMemGetAddressRange gives no base for registered or external memory.
    base, size = start.value or _range_start(hip, address), nbytes.value
    # If the address is the device's alias for registered memory, it lies outside these bounds. In
    # that case, describe just the one byte.
    if not base <= address < base + size:
        base, size = address, 1
    device: int | None = attributes.device
    # Do not ask HSA about a chunk that we mapped. It may be imported, and some releases crash on
    # those.
    if base in own.chunks:
        origin, exportable = Origin.VMM, True
    else:
        below = _ask_hsa(hsa, address)
        origin = _origin(type, below, base, size)
        # Before ROCm 7.1, HSA does not know mapped chunks, so `_origin` gives VMM for pool memory
        # too. So VMM memory counts as exportable only if HSA confirms that it is a chunk.
        exportable = below.type == _VMEM if origin is Origin.VMM else _can_export(hip, hsa, below)
        if origin is Origin.EXTERNAL:  # HIP reports device 0 for all external memory
            device = own.external_devices.get(base)
            if device is None and (place := _place(hsa, below)):
                device = agents.device_at(hip, place)
    return MemInfo(
        type,
        base,
        size,
        backend="hip",
        device=device,
        imported=None if origin is Origin.VMM else origin in (Origin.IPC, Origin.EXTERNAL),
        origin=origin,
        capabilities=_capabilities(type, origin, exportable),
        pci_bus_id=None if device is None else agents.device_pci_bus_id(hip, device),
    )


def _describe_foreign(libraries: loaded.Libraries, below: _HsaInfo) -> MemInfo | None:
    """Describes memory from another client of HSA, such as an OpenMP offload runtime.

    The result's `origin` is None.
    """
    if below.type not in (_ALLOCATED, _GRAPHICS, _IPC, _VMEM):
        return None
    place = _place(libraries.hsa, below)
    type = MemType.PINNED if below.owner and not place else MemType.DEVICE
    return MemInfo(
        type,
        below.agent_base,
        below.nbytes,
        backend="hip",
        device=agents.device_at(libraries.hip, place) if libraries.hip and place else None,
        imported=None if below.type == _VMEM else below.type != _ALLOCATED,
        capabilities=_capabilities(type, None, _can_export(*libraries, below)),
        pci_bus_id=place,
    )


def _place(hsa: ctypes.CDLL, below: _HsaInfo) -> str | None:
    """The PCI address of the GPU that owns the memory.

    An import from a GPU that this process cannot see has no owner.
    """
    return agents.pci_bus_id(hsa, below.owner) if below.owner else None


def _origin(type: MemType, below: _HsaInfo, base: int, size: int) -> Origin:
    known = {_ALLOCATED: Origin.PLAIN, _GRAPHICS: Origin.EXTERNAL, _IPC: Origin.IPC}
    if type is MemType.MANAGED:
        return Origin.PLAIN
    if below.type in known:
        return known[below.type]
    if below.type == _VMEM:  # a pool maps chunks too, and cuts its allocations from them
        return Origin.VMM if (below.agent_base, below.nbytes) == (base, size) else Origin.POOL
    return Origin.VMM if type is MemType.DEVICE else Origin.REGISTERED


def _can_export(hip: ctypes.CDLL | None, hsa: ctypes.CDLL, below: _HsaInfo) -> bool:
    """Whether the memory can safely be exported as a dma-buf.

    HSA must have allocated it in this process, because exporting an import crashes ROCm 7.0.

    On the MI350 series, ROCm 7.2 is reported to crash some time after an export. No release is
    known to have fixed that. Without HIP we cannot read the release number, so we assume that the
    fault is present.
    """
    if below.type != _ALLOCATED or not hasattr(hsa, "hsa_amd_portable_export_dmabuf"):
        return False
    is_mi350 = below.owner and agents.name(hsa, below.owner) == "gfx950"
    return not (is_mi350 and (hip is None or _version(hip) >= (7, 2)))


def _capabilities(type: MemType, origin: Origin | None, exportable: bool) -> Capability:
    """Infers the capabilities from the kind of memory, because HIP cannot be asked for them."""
    if type is MemType.MANAGED:
        return Capability.CPU_ACCESS
    found = Capability.RDMA
    if type is MemType.PINNED:
        return found if origin in (Origin.VMM, Origin.POOL) else found | Capability.CPU_ACCESS
    if exportable:
        found |= Capability.DMA_BUF
    if exportable and origin is Origin.VMM:
        found |= Capability.SHARE_FD
    return found | Capability.LEGACY_IPC if origin is Origin.PLAIN else found


def _range_start(hip: ctypes.CDLL, address: int) -> int:
    """The start of the allocation at `address`.

    Unlike HIP's other queries, hipDrvPointerGetAttributes sets no error if the memory is gone.
    """
    value = c_uint64()
    hip.hipDrvPointerGetAttributes(
        1, byref(c_int(_RANGE_START)), byref(c_void_p(ctypes.addressof(value))), c_uint64(address)
    )
    return value.value


def _version(hip: ctypes.CDLL) -> tuple[int, int]:
    number = c_int()
    hip.hipRuntimeGetVersion(byref(number))
    return loaded.split_version(number.value)
