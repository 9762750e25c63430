"""A driver for SYCL and Level Zero memory, which only its own context can recognise."""

from memtype._types import MemInfo
from memtype._vendors.level_zero import usm

__all__ = ["ContextDriver"]


class ContextDriver:
    """Looks up every address in one context, given as a dpctl context, queue or filter string.

    SYCL has no allocation ids, so a cache with this driver asks it on every call.

    Host, shared and device USM are PINNED, MANAGED and DEVICE.
    """

    name = "level_zero"

    def __init__(self, context: object) -> None:
        self._queue = usm.queue_in(context)

    def query(self, address: int) -> MemInfo | None:
        return usm.describe(self._queue, address)
