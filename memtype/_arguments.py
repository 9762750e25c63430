"""Validates the numbers that callers pass."""

import operator
import sys
from typing import Any

TOP = 1 << 64


def whole_number(value: Any, name: str, below: int = TOP) -> int:
    """Returns `value` as an int that is at least 0 and less than `below`."""
    if isinstance(value, bool) or not hasattr(type(value), "__index__"):
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
    number = int(operator.index(value))
    if not 0 <= number < below:
        shown = number if number.bit_length() <= 128 else f"a number of {number.bit_length()} bits"
        raise ValueError(f"{name} must be from 0 to {below - 1:#x}, not {shown}")
    return number


def _pointer_value(address: Any) -> Any:
    ctypes, numpy = sys.modules.get("ctypes"), sys.modules.get("numpy")
    if isinstance(address, getattr(numpy, "integer", ())):
        return address  # not an array, though since numpy 2.6 it has __dlpack__
    if ctypes and isinstance(address, ctypes.c_void_p | ctypes._Pointer):
        return ctypes.cast(address, ctypes.c_void_p).value or 0
    if type(address).__name__ in ("CUdeviceptr", "CUdeviceptr_v2", "Pointer"):
        return int(address)  # the pointer objects of cuda-python and hip-python have no __index__
    if getattr(address, "shape", ()) != () or hasattr(address, "__dlpack__"):
        raise TypeError("with nbytes, the first argument is an address: pass an array alone")
    return address


def checked_range(address: Any, nbytes: Any) -> tuple[int, int]:
    """An address and a length as ints that describe a range inside 64 bits."""
    if not (type(address) is type(nbytes) is int and 0 <= address < TOP and 0 <= nbytes < TOP):
        address = whole_number(_pointer_value(address), "the address")
        nbytes = whole_number(nbytes, "nbytes")
    if address + nbytes > TOP:
        raise ValueError(f"{nbytes} bytes at {address:#x} wrap past the end of the address space")
    return address, nbytes
