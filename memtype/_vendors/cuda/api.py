"""Loading the CUDA driver, checking its results, and borrowing a context."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from typing import Any

from memtype._errors import UnavailableError
from memtype._vendors import calls

LIBRARY = "libcuda.so.1"

INVALID_VALUE = 1
OUT_OF_MEMORY = 2
NOT_READY = 600
NOT_SUPPORTED = 801

_retained: dict[int, object] = {}  # the devices whose primary context we keep alive
os.register_at_fork(after_in_child=_retained.clear)


class CudaError(calls.CallError):
    """A driver call failed; `code` is its CUresult."""


@functools.cache
def driver() -> Any:
    """The module `cuda.bindings.driver`. Loading it does not initialise CUDA."""
    try:
        ctypes.CDLL(LIBRARY)  # try this first, because cuda-python takes 0.2 s to import
    except OSError as error:
        raise UnavailableError(
            f"{LIBRARY} cannot be loaded ({error}). For NVIDIA GPUs, install their driver."
        ) from None
    try:
        from cuda.bindings import driver as module
    except ImportError as error:
        raise UnavailableError(
            f"cuda-python cannot be imported ({error}). Run: pip install 'memtype[cuda]'"
        ) from None
    try:
        code = int(module.cuDriverGetVersion()[0])
    except (RuntimeError, OSError) as error:
        raise UnavailableError(
            f"cuda-python cannot use {LIBRARY} ({error}). Update the NVIDIA driver."
        ) from None
    if code:
        raise UnavailableError(
            f"{LIBRARY} is not a working driver (error {code}). "
            "Take CUDA's stubs folder off the library path, or reinstall the NVIDIA driver."
        )
    return module


def error(name: str, code: int) -> CudaError:
    """The exception for the driver function `name` having returned `code`."""
    return CudaError(calls.failure(name, code, driver().CUresult), code)


def call(name: str, *args: object) -> Any:
    """Calls a driver function. Returns None, its one output, or a tuple of several."""
    status, *outputs = getattr(driver(), name)(*args)
    if code := int(status):
        raise error(name, code)
    return calls.result(outputs)


def entry_point(name: str) -> int:
    """The address of a driver function, as CUDA 12.0 defines it. Works before `cuInit`."""
    address = int(call("cuGetProcAddress", name.encode(), 12000, 0)[0] or 0)
    if not address:
        raise UnavailableError(f"The NVIDIA driver lacks {name}. Update it.")
    return address


def started() -> bool:
    """Whether anyone in this process has initialised CUDA. Asking does not initialise it."""
    return int(driver().cuDeviceGetCount()[0]) == 0


def start() -> None:
    """Initialises CUDA. Call this only when the user has asked for something that needs a GPU."""
    if code := int(driver().cuInit(0)[0]):
        raise UnavailableError(
            f"{error('cuInit', code)}. Check nvidia-smi and CUDA_VISIBLE_DEVICES; "
            "a process forked after CUDA started cannot use it."
        )


def current_device() -> int:
    """The device of this thread's context, or 0 if it has none."""
    status, device = driver().cuCtxGetDevice()
    return 0 if int(status) else int(device)


@contextlib.contextmanager
def primary_context(device: int) -> Iterator[Any]:
    """Makes a device's primary context current, then restores the caller's. Starts CUDA.

    The reference that the first call takes is never released. Releasing the last reference would
    destroy the context, and everything that was allocated in it.
    """
    start()
    handle = call("cuDeviceGet", device)
    # Retain on every use, because that revives the context after a device reset.
    context = call("cuDevicePrimaryCtxRetain", handle)
    token = object()
    keep = _retained.setdefault(device, token) is token
    try:
        call("cuCtxPushCurrent", context)
        try:
            yield context
        finally:
            call("cuCtxPopCurrent")
    finally:
        if not keep:
            call("cuDevicePrimaryCtxRelease", handle)


@contextlib.contextmanager
def relaxed() -> Iterator[None]:
    """Lets this thread allocate, free and poll without breaking anyone's stream capture."""
    mode = driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
    before = call("cuThreadExchangeStreamCaptureMode", mode)
    try:
        yield
    finally:
        call("cuThreadExchangeStreamCaptureMode", before)


@contextlib.contextmanager
def active(device: int) -> Iterator[None]:
    """Makes the device current for a block of code, and leaves the caller's context as it was."""
    with primary_context(device), relaxed():
        yield
