"""CUDA streams and events, by handle."""

import contextlib
import ctypes
from collections.abc import Iterator
from typing import Any

from memtype._vendors import protocols
from memtype._vendors.cuda import _waiting, api

_NON_BLOCKING = 1
_CAPTURE_IMPLICIT = 906


class Streams(protocols.Streams):
    DEFAULT = 1  # CU_STREAM_LEGACY: it waits for every blocking stream, per-thread ones included
    PER_THREAD = 2  # CU_STREAM_PER_THREAD

    def normal(self, handle: int) -> int:
        """Maps the default stream's two handles to one. Frameworks use 0, and DLPack uses 1."""
        return handle or self.DEFAULT

    def is_installed(self) -> bool:
        try:
            return bool(ctypes.CDLL(api.LIBRARY))
        except OSError:
            return False

    def wait_calls(self) -> object | str | None:
        return _waiting.calls()

    def context_of(self, handle: int, device: int) -> int:
        api.start()
        if handle not in (self.DEFAULT, self.PER_THREAD):
            return int(api.call("cuStreamGetCtx", handle))
        current = int(api.call("cuCtxGetCurrent"))
        if current and api.current_device() == device:
            return current
        with api.primary_context(device) as context:
            return int(context)

    @contextlib.contextmanager
    def inside(self, context: int) -> Iterator[None]:
        api.call("cuCtxPushCurrent", context)
        try:
            with api.relaxed():
                yield
        finally:
            api.call("cuCtxPopCurrent")

    def is_empty(self, handle: int) -> bool:
        return not _capturing(handle) and int(api.driver().cuStreamQuery(handle)[0]) == 0

    def is_blocking(self, handle: int) -> bool:
        return not int(api.call("cuStreamGetFlags", handle)) & _NON_BLOCKING

    def record(self, handle: int, context: int) -> Any:
        cu = api.driver()
        with self.inside(context):
            if _capturing(handle):
                return None
            event = api.call("cuEventCreate", int(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                api.call("cuEventRecord", event, handle)
            except BaseException:
                cu.cuEventDestroy(event)
                raise
            return event

    def passed(self, event: Any, context: int) -> bool:
        with self.inside(context):
            code = int(api.driver().cuEventQuery(event)[0])
        if code not in (0, api.NOT_READY):
            raise api.error("cuEventQuery", code)
        return code == 0

    def destroy(self, event: Any, context: int) -> None:
        with self.inside(context):
            api.call("cuEventDestroy", event)


def _capturing(handle: int) -> bool:
    status, capture = api.driver().cuStreamIsCapturing(handle)
    if int(status) not in (0, _CAPTURE_IMPLICIT):
        raise api.error("cuStreamIsCapturing", int(status))
    return bool(int(status) or int(capture))
