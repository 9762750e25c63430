"""Matches HSA's agents (its word for CPUs and GPUs) with HIP's devices."""

import ctypes
from ctypes import byref, c_int, c_uint32, c_uint64
from typing import Any

from memtype._errors import DriverError

_NAME, _KIND, _BDF, _DOMAIN = 0, 17, 0xA006, 0xA00F  # hsa_agent_info_t
_CPU = 0


def _read(hsa: ctypes.CDLL, agent: int, attribute: int, value: Any) -> Any:
    if code := hsa.hsa_agent_get_info(c_uint64(agent), attribute, byref(value)):
        raise DriverError(f"hsa_agent_get_info failed with {code:#x}. Check rocminfo.")
    return value.value


def name(hsa: ctypes.CDLL, agent: int) -> str:
    """For a GPU, its instruction set, such as "gfx942"."""
    return str(_read(hsa, agent, _NAME, ctypes.create_string_buffer(64)), "ascii", "replace")


def pci_bus_id(hsa: ctypes.CDLL, agent: int) -> str | None:
    """An agent's PCI address, spelled as in /sys/bus/pci/devices. None for a CPU."""
    if _read(hsa, agent, _KIND, c_uint32()) == _CPU:
        return None
    domain, bdf = (_read(hsa, agent, attribute, c_uint32()) for attribute in (_DOMAIN, _BDF))
    return f"{domain:04x}:{bdf >> 8 & 0xFF:02x}:{bdf >> 3 & 0x1F:02x}.{bdf & 7}"


def device_pci_bus_id(hip: ctypes.CDLL, device: int) -> str | None:
    text = ctypes.create_string_buffer(32)
    if hip.hipDeviceGetPCIBusId(text, len(text), device):
        hip.hipGetLastError()
        return None
    return text.value.decode().lower()


def device_at(hip: ctypes.CDLL, place: str) -> int | None:
    """The HIP device with this PCI address, or None unless exactly one device has it."""
    count = c_int()
    hip.hipGetDeviceCount(byref(count))
    found = [n for n in range(count.value) if device_pci_bus_id(hip, n) == place]
    return found[0] if len(found) == 1 else None
