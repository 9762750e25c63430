"""Finds the GPU work to wait for: a framework's current stream, or the value of `wait=`.

This file only identifies the work. gpu_work.c asks the driver about it, and blocks.
"""

from __future__ import annotations

import functools
import operator
import os
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from memtype import _core, _vendors
from memtype._buffers.description import Handle, Work, loaded_class
from memtype._errors import DriverError, UnavailableError
from memtype._types import MemInfo

_Reader = Callable[[Any, str | None, int], Work]

_WITH_STREAMS = _vendors.having("streams")
_calls: dict[str, object] = {}  # the wait calls of each vendor whose runtime has started
os.register_at_fork(after_in_child=_calls.clear)


def wait_for(
    buffer: object, info: MemInfo, how: object = True, timeout: float | None = None
) -> float:
    """Waits as `wait=how` asks, for a buffer whose memory is `info`. Returns the seconds waited."""
    deadline = 0 if timeout is None else time.monotonic_ns() + int(min(timeout, 1e9) * 1e9)
    return _core.wait(buffer, info, how, deadline)


@_core.provide
def raise_wait_error(vendor: str, code: int) -> NoReturn:
    raise DriverError(
        f"waiting for the GPU failed with {vendor.upper()} error {code}. Either a kernel has "
        "failed, or the stream or event no longer exists."
    )


def _vendor(backend: str | None) -> _vendors.Vendor:
    """The vendor whose streams to wait for.

    That is the memory's own vendor, if it has streams. Otherwise it is the vendor whose GPUs the
    program uses.
    """
    if named := _WITH_STREAMS.get(backend or ""):
        return named
    vendors = list(_WITH_STREAMS.values())
    return next((each for each in vendors if _calls_of(each)), vendors[0])


def _calls_of(vendor: _vendors.Vendor) -> object:
    """The vendor's wait calls. None if its runtime has not started, and so can have no work."""
    if calls := _calls.get(vendor.name):
        return calls
    calls = vendor.streams.wait_calls()
    if isinstance(calls, str):
        raise UnavailableError(
            f"The {vendor.name.upper()} driver lacks {calls}, so memtype cannot wait for its "
            "streams. Update it, or wait yourself and pass wait=False."
        )
    return calls and _calls.setdefault(vendor.name, calls)


@_core.provide
def running_calls(backend: str | None) -> object:
    """The wait calls for memory of this back end.

    The result is None if no vendor that could own the memory has started, and False if none is even
    installed.
    """
    vendors = [each for each in _WITH_STREAMS.values() if backend in (None, each.name)]
    if calls := next(filter(None, map(_calls_of, vendors)), None):
        return calls
    return None if any(_is_installed(each.name) for each in vendors) else False


@functools.cache
def _is_installed(vendor: str) -> bool:
    return _WITH_STREAMS[vendor].streams.is_installed()


@_core.provide
def current_streams(framework: str, has_array: int) -> object:
    """Tells C how to find the current stream of "torch" or "cupy", which is already imported.

    Returns a tuple: the vendor's wait calls, the DLPack exchange table if any, and a function that
    gives a device's current stream.

    There is no tuple until the framework has started to use a GPU, because asking for a stream
    would make it start. Until then the result is None, or a function that C can call to learn
    whether it has started. `has_array` means that the caller has seen one of the framework's arrays
    on a GPU, so it must have started.
    """
    module = sys.modules[framework]
    cuda = getattr(module, "cuda", None)  # missing while another thread imports the framework
    current = getattr(
        cuda, "current_stream" if framework == "torch" else "get_current_stream", None
    )
    if cuda is None or current is None:
        return None
    if framework == "torch" and not (has_array or cuda.is_initialized()):
        return cuda.is_initialized
    vendor = _vendors.of_package(framework)
    calls = vendor and _calls_of(vendor)
    table = getattr(getattr(module, "Tensor", None), "__dlpack_c_exchange_api__", None)
    return calls and (calls, table, current)


def checked_handle(handle: Any) -> int:
    number = operator.index(handle)
    if not 0 <= number < 1 << 64:
        raise ValueError(f"{number} is not a stream's handle")
    return number


def stream_handle(obj: Any) -> int | None:
    """The handle of a framework's or a binding's stream. None for any other object."""
    if isinstance(obj, type):
        return None
    if protocol := getattr(obj, "__cuda_stream__", None):
        return checked_handle((protocol() if callable(protocol) else protocol)[1])
    if hasattr(obj, "cuda_stream") or _is_a_vendors(type(obj), "stream"):
        handle = _handle(obj, "cuda_stream", "native_handle", "ptr")
        return handle and checked_handle(handle)
    return None


def _is_a_vendors(kind: type, word: str) -> bool:
    named = any(word in cls.__name__.lower() for cls in kind.__mro__)
    return named and _vendors.of_class(kind) is not None


def stream(backend: str | None, handle: int, device: int) -> tuple[object, int, int, int] | None:
    vendor = _vendor(backend)
    calls = _calls_of(vendor)
    return (calls, vendor.streams.normal(handle), device, Handle.STREAM) if calls else None


def opencl_events(events: Sequence[Any]) -> Callable[[], bool]:
    for event in events:
        if queue := event.command_queue:  # polling alone may never start the queued work
            queue.flush()

    def done() -> bool:
        statuses = [event.command_execution_status for event in events]
        if min(statuses) < 0:
            raise DriverError(f"the OpenCL work on the buffer failed with error {min(statuses)}")
        return not any(statuses)

    return done


def is_sycl_queue(context: object) -> bool:
    return isinstance(context, loaded_class("dpctl", "SyclQueue"))


def sycl_queue(queue: Any) -> Callable[[], bool]:
    barrier = queue.submit_barrier()
    return lambda: bool(barrier.execution_status.name == "complete")


@_core.provide
def chosen_work(how: Any, backend: str | None, device: int) -> Work:
    """The work to wait for when `wait=` is neither True nor False.

    The other arguments describe the buffer's memory.
    """
    return _reader(type(how))(how, backend, device)


def _find_reader(kind: type) -> _Reader:
    if issubclass(kind, loaded_class("pyopencl", "Event")):
        return lambda event, *_: opencl_events([event])
    if issubclass(kind, loaded_class("pyopencl", "CommandQueue")):
        return lambda queue, *_: opencl_events([sys.modules["pyopencl"].enqueue_marker(queue)])
    vendor = _vendors.of_class(kind)
    if vendor and _is_a_vendors(kind, "event"):
        return functools.partial(_read_event, vendor)
    return functools.partial(_read_stream, vendor.name if vendor else None)


_reader: Callable[[type], _Reader] = functools.lru_cache(maxsize=64)(_find_reader)


def _read_stream(vendor: str | None, how: Any, backend: str | None, device: int) -> Work:
    if (handle := stream_handle(how)) is None:
        _refuse(how)
    if _is_on_another_accelerator(how):
        done: Work = how.record_event().query
        return done
    # torch's and CuPy's streams know their device. CuPy's default streams give -1.
    own = getattr(how, "device_index", getattr(how, "device_id", -1))
    return stream(vendor or backend, handle, own if own >= 0 else device)


def _read_event(vendor: _vendors.Vendor, how: Any, *_: object) -> Work:
    handle = _handle(how, "cuda_event", "event_id", "ptr", "handle")
    if handle is None:
        _refuse(how)
    if not handle:
        raise ValueError("wait= was given an event that has not been recorded: call its record()")
    if _is_on_another_accelerator(how):
        done: Work = how.query
        return done
    calls = _calls_of(vendor)
    # Querying an event that was recorded in a graph capture would end the capture. Such an event
    # cannot be told from others, so no event is queried during a capture.
    return (calls, handle, -1, Handle.EVENT) if calls and not _core.capturing() else None


def _refuse(how: object) -> NoReturn:
    hint = " A number could be a handle or a flag, so it is not taken." * isinstance(how, int)
    raise TypeError(
        f"wait must be True, False, or a GPU's event or stream, not {type(how).__name__}.{hint}"
    )


def _is_on_another_accelerator(how: Any) -> bool:
    """Whether `how` is a torch stream or event on a device whose driver memtype does not call."""
    return hasattr(how, "query") and getattr(getattr(how, "device", None), "type", "cuda") != "cuda"


def _handle(how: Any, *attributes: str) -> int | None:
    """The value of the first of these attributes that the object has.

    An object of cuda-python or hip-python is itself the handle.
    """
    for attribute in attributes:
        if (handle := getattr(how, attribute, None)) is not None:
            how = handle
            break
    return int(how) if hasattr(how, "__int__") else None
