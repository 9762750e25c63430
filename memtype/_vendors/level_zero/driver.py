"""The automatic driver for SYCL and Level Zero memory."""

from memtype._types import MemInfo
from memtype._vendors.level_zero import usm


class _CarriedContextDriver:
    """Looks up an object's memory in the context named by its `__sycl_usm_array_interface__`."""

    name = "level_zero"

    def query(self, address: int) -> MemInfo | None:
        return None  # a bare address names no context

    def query_in(self, context: object, address: int) -> MemInfo | None:
        return usm.describe(usm.queue_in(context), address)


def load() -> _CarriedContextDriver:
    """The driver, if dpctl is installed. dpctl is imported only when an object first needs it."""
    usm.require()
    return _CarriedContextDriver()
