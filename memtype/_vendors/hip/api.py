"""Loading HIP through hip-python, checking its results, and borrowing a device."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from memtype._errors import UnavailableError
from memtype._vendors import calls
from memtype._vendors.hip import loaded

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_READY = 600
NOT_SUPPORTED = 801

_RELAXED = 2  # hipStreamCaptureMode


class HipError(calls.CallError):
    """A runtime call failed; `code` is its hipError_t."""


@functools.cache
def driver() -> Any:
    """The module `rocm.bindings.hip`. Loading it does not start HIP."""
    try:
        from rocm.bindings import hip
        from rocm.bindings.util.paths import get_library_path
    except ImportError as error:
        raise UnavailableError(
            f"hip-python cannot be imported ({error}). Run: pip install 'memtype[hip]'"
        ) from None
    wanted = os.fsdecode(get_library_path("amdhip64"))
    if (present := loaded.path()) and not loaded.is_loaded(wanted):
        raise UnavailableError(
            f"This process uses {present}, and hip-python would load a second runtime, {wanted}. "
            "Set ROCM_PATH to a folder whose lib/libamdhip64.so is the first."
        )
    if not hip.has_symbol("hipInit"):
        raise UnavailableError(
            f"{wanted} cannot be loaded. For AMD GPUs, install ROCm, or set ROCM_PATH to it."
        )
    return hip


def error(name: str, code: int) -> HipError:
    """The exception for `name` having returned `code`. It also clears HIP's last error."""
    hip = driver()
    # otherwise the program's next check of a kernel launch would see this error
    hip.hipGetLastError()
    return HipError(calls.failure(name, code, hip.hipError_t), code)


def call(name: str, *args: object) -> Any:
    """Calls a runtime function. Returns None, its one output, or a tuple of several."""
    hip = driver()
    try:
        status, *outputs = getattr(hip, name)(*args)
    except RuntimeError:
        if hip.has_symbol(name):
            raise
        raise HipError(f"This ROCm release lacks {name}. Update it.", NOT_SUPPORTED) from None
    if code := int(status):
        raise error(name, code)
    return calls.result(outputs)


def started() -> bool:
    """Whether anyone in this process has started ROCm. Asking does not start it."""
    libraries = loaded.libraries()
    return libraries is not None and libraries.hip is not None


def start() -> None:
    """Starts HIP. Call this only when the user has asked for something that needs a GPU."""
    driver()
    try:
        call("hipInit", 0)
        call("hipGetDeviceCount")
    except HipError as failure:
        raise UnavailableError(
            f"HIP has no device: {failure}. Check rocminfo, HIP_VISIBLE_DEVICES and access "
            "to /dev/kfd."
        ) from None
    if not started():
        raise UnavailableError(
            "A process forked after HIP started cannot use it. Start it with 'spawn' instead."
        )


def version() -> tuple[int, int]:
    """The runtime's major and minor version. Starts HIP."""
    return loaded.split_version(call("hipRuntimeGetVersion"))


@contextlib.contextmanager
def primary_context(device: int) -> Iterator[None]:
    """Makes a device current, then restores the caller's device. Starts HIP.

    HIP has no contexts, so the device takes the place of CUDA's primary context.
    """
    start()
    previous = call("hipGetDevice")
    if previous == device:
        yield
        return
    call("hipSetDevice", device)
    try:
        yield
    finally:
        call("hipSetDevice", previous)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate, free and poll without breaking anyone's stream capture."""
    # hip-python's wrapper has no way to pass the mode in.
    exchange = loaded.running_hip().hipThreadExchangeStreamCaptureMode
    mode = ctypes.byref(ctypes.c_int(_RELAXED))
    if code := exchange(mode):
        raise error("hipThreadExchangeStreamCaptureMode", code)
    try:
        yield
    finally:
        exchange(mode)


@contextlib.contextmanager
def active(device: int) -> Iterator[None]:
    """Makes the device current for a block of code, and then restores the caller's device."""
    with primary_context(device), relaxed():
        yield
