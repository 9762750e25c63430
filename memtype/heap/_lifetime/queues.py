"""Queues: streams and other objects that run work on a buffer asynchronously."""

import contextlib
import os
import sys
import threading
from collections.abc import Hashable, Iterator
from typing import Any

from memtype import DriverError, _vendors
from memtype._buffers.waiting import checked_handle, stream_handle
from memtype._vendors import Vendor
from memtype._vendors.protocols import Marker, Queue, Streams
from memtype.heap._backends import GPUS, default_gpu

_thread = threading.local()
_spent: list[tuple[Streams, Any, int]] = []  # events of dropped markers, for `destroy_spent`
os.register_at_fork(after_in_child=_spent.clear)


class _Passed:
    def done(self) -> bool:
        return True


class _Event:
    def __init__(self, streams: Streams, event: Any, context: int) -> None:
        self._parts = streams, event, context
        self._pid = os.getpid()

    def done(self) -> bool:
        streams, event, context = self._parts
        return streams.passed(event, context)

    def __del__(self, spent: list[Any] = _spent, getpid: Any = os.getpid) -> None:
        if self._pid == getpid():
            spent.append(self._parts)


class Stream:
    """A GPU stream. `owner` is the object that keeps the handle valid, where there is one."""

    def __init__(self, vendor: Vendor, handle: int, device: int | None, owner: object) -> None:
        self._streams = streams = vendor.streams
        if device is None:
            device = vendor.memory.current_device()
        self._handle = streams.normal(handle)
        self._context = streams.context_of(self._handle, device)
        self._thread = _this_thread() if self._handle == streams.PER_THREAD else None
        self._owner = owner
        self.key = (vendor.name, self._context, self._handle, self._thread)

    def mark(self) -> Marker | None:
        handle = self._handle
        if self._thread not in (None, _this_thread()):
            # We cannot name another thread's per-thread stream, but DEFAULT waits for it.
            handle = self._streams.DEFAULT
        elif self._streams.idle(handle, self._context):
            return _Passed()  # skip the event, which takes time to complete even on an idle stream
        event = self._streams.record(handle, self._context)
        return None if event is None else _Event(self._streams, event, self._context)


def adapt(obj: Any, backend: str | None, device: int | None) -> tuple[Hashable, Queue]:
    """Wraps `obj` as a Queue. Also returns a key that is equal for the same queue.

    If a stream does not name its vendor or its GPU, `backend` and `device` are assumed.
    """
    if callable(getattr(obj, "mark", None)):
        return id(obj), obj
    vendor = _vendors.of_object(obj)
    if vendor and "contexts" in vendor.parts:
        if found := vendor.contexts.queue(obj):
            return found
    elif (handle := _handle_of(obj)) is not None:
        vendor = vendor or GPUS.get(backend or "") or GPUS[default_gpu()]
        stream = Stream(vendor, handle, getattr(obj, "device_index", device), obj)
        return stream.key, stream
    raise TypeError(
        f"{type(obj).__name__} is not a queue. Pass a cuda-python, torch or CuPy stream, a "
        "stream's handle, a PyOpenCL command queue, or an object with a mark() method."
    )


def current_streams(device: int) -> Iterator[Any]:
    """The streams that CuPy and torch, where they are in use, would launch work on now."""
    if cupy := sys.modules.get("cupy"):
        yield cupy.cuda.get_current_stream(device)
    if (torch := sys.modules.get("torch")) and torch.cuda.is_initialized():
        yield torch.cuda.current_stream(device)


def named_stream(handle: int, device: int) -> object:
    """The stream that a DLPack consumer named.

    If `handle` is CuPy's current stream, this returns the stream object, for the caller to hold.
    CuPy would destroy the stream if that object were dropped.
    """
    if cupy := sys.modules.get("cupy"):
        stream = cupy.cuda.get_current_stream(device)
        if stream.ptr == handle:
            return stream
    return handle


def destroy_spent() -> None:
    while _spent:
        # IndexError: another thread took the last event. DriverError: the context is gone already.
        with contextlib.suppress(IndexError, DriverError):
            streams, event, context = _spent.pop()
            streams.destroy(event, context)


def _handle_of(obj: Any) -> int | None:
    if isinstance(obj, bool):
        return None
    if isinstance(obj, int):
        return checked_handle(obj)
    return stream_handle(obj)


def _this_thread() -> object:
    """An identity for this thread that, unlike a thread's id, is never reused."""
    return _thread.__dict__.setdefault("token", object())
