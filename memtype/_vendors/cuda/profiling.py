"""CUPTI's callback interface. A process can have only one subscriber to it."""

import ctypes
import functools
import os
from collections.abc import Iterator

from memtype import _mappings
from memtype._errors import UnavailableError

DRIVER_API = 1  # CUpti_CallbackDomain
RESOURCE = 3
CONTEXT_DESTROY_STARTING = 2
_SLOT_TAKEN = 39


def _loaded_path() -> str | None:
    """The libcupti that is already loaded. A second copy would compete for the driver's hooks."""
    paths, names = (mapping.name for mapping in _mappings.every()), ("libcupti.so", "libcupti-")
    return next((path for path in paths if os.path.basename(path).startswith(names)), None)


def _found_path() -> str:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return str(load_nvidia_dynamic_lib("cupti").abs_path)


@functools.cache
def _library() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_loaded_path() or _found_path())
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise UnavailableError(
            f"libcupti cannot be loaded ({cause}). "
            "Run: pip install -U nvidia-cuda-cupti cuda-pathfinder"
        ) from None


def _call(name: str, *args: object) -> None:
    code = getattr(_library(), name)(*args)
    if code == _SLOT_TAKEN:
        raise UnavailableError(
            "a profiler (torch.profiler, Nsight) holds CUPTI's one subscriber slot, so hits stay "
            "checked. To use the cupti source, run without the profiler."
        )
    if code:
        raise UnavailableError(
            f"{name} failed with CUPTI error {code}. Check that libcupti matches the NVIDIA driver."
        )


def driver_functions(limit: int) -> Iterator[tuple[int, str]]:
    """The callback id and name of each driver function that this libcupti knows."""
    name = ctypes.c_char_p()
    for number in range(1, limit):
        if not _library().cuptiGetCallbackName(DRIVER_API, number, ctypes.byref(name)):
            yield number, (name.value or b"").decode()


def subscribe(callback: int) -> ctypes.c_void_p:
    subscriber = ctypes.c_void_p()
    _call("cuptiSubscribe", ctypes.byref(subscriber), ctypes.c_void_p(callback), None)
    return subscriber


def enable(subscriber: ctypes.c_void_p, domain: int, number: int) -> None:
    _call("cuptiEnableCallback", 1, subscriber, domain, number)


def unsubscribe(subscriber: ctypes.c_void_p) -> None:
    _library().cuptiUnsubscribe(subscriber)  # fails only if we are detached already
