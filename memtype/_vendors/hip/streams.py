"""HIP streams and events, by handle. Each `context` argument here is a device's number."""

from contextlib import AbstractContextManager
from typing import Any

from memtype._vendors import protocols
from memtype._vendors.hip import _stamp, _waiting, api, driver

_LEGACY = 1
_NON_BLOCKING = 1
_DISABLE_TIMING = 2
_CAPTURE_IMPLICIT = 906


class Streams(protocols.Streams):
    DEFAULT = 0  # the null stream: it waits for every blocking stream, the per-thread ones included
    PER_THREAD = 2  # hipStreamPerThread

    def normal(self, handle: int) -> int:
        """Maps hipStreamLegacy to the null stream: older releases mistake it for a pointer."""
        return self.DEFAULT if handle == _LEGACY else handle

    def is_installed(self) -> bool:
        return driver.is_installed()

    def wait_calls(self) -> object | str | None:
        libraries = _stamp.started()
        return _waiting.calls(libraries[0]) if libraries else None

    def context_of(self, handle: int, device: int) -> int:
        api.start()
        if handle in (self.DEFAULT, self.PER_THREAD) or not api.driver().has_symbol(
            "hipStreamGetDevice"
        ):
            return device
        return int(api.call("hipStreamGetDevice", handle))

    def inside(self, context: int) -> AbstractContextManager[object]:
        return api.active(context)

    def is_empty(self, handle: int) -> bool:
        return not _capturing(handle) and _is_done("hipStreamQuery", handle)

    def is_blocking(self, handle: int) -> bool:
        return not int(api.call("hipStreamGetFlags", handle)) & _NON_BLOCKING

    def record(self, handle: int, context: int) -> Any:
        with api.active(context):
            if _capturing(handle):
                return None
            event = api.call("hipEventCreateWithFlags", _DISABLE_TIMING)
            try:
                api.call("hipEventRecord", event, handle)
            except BaseException:
                api.driver().hipEventDestroy(event)
                raise
            return event

    def passed(self, event: Any, context: int) -> bool:
        with api.active(context):
            return _is_done("hipEventQuery", event)

    def destroy(self, event: Any, context: int) -> None:
        with api.active(context):
            api.call("hipEventDestroy", event)


def _capturing(handle: int) -> bool:
    try:
        return bool(int(api.call("hipStreamIsCapturing", handle)))
    except api.HipError as error:
        if error.code == _CAPTURE_IMPLICIT:
            return True
        raise


def _is_done(query: str, subject: object) -> bool:
    code = int(getattr(api.driver(), query)(subject)[0])
    if code not in (0, api.NOT_READY):
        raise api.error(query, code)
    return code == 0
