"""Host memory that is pinned for a GPU, through torch, CuPy or cuda-python.

A pin belongs to the whole process, so one library may unpin what another pinned. The checker does
not see when a pin is used, because any GPU copy may use one and copies are not wrapped.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from memtype._check import calls, ledger, pages
from memtype._check.calls import Call
from memtype._check.owners import Owner, Row


class _Driver:
    """Represents the GPU driver, which is the owner of all pins."""


_DRIVER = _Driver()


def wrap_torch(module: ModuleType) -> None:
    runtime = getattr(module, "_cudart", None)  # a CPU-only build of torch has no _cudart
    _wrap(runtime, "cudaHostRegister", "cudaHostUnregister", "", "", lambda code: not int(code))


def wrap_cupy(module: ModuleType) -> None:
    _wrap(module, "hostRegister", "hostUnregister", "ptr", "size", lambda _: True)


def wrap_driver(module: ModuleType) -> None:
    _wrap(module, "cuMemHostRegister", "cuMemHostUnregister", "p", "bytesize", _is_success)


def wrap_runtime(module: ModuleType) -> None:
    _wrap(module, "cudaHostRegister", "cudaHostUnregister", "ptr", "size", _is_success)


def _is_success(result: Any) -> bool:
    return not int(result[0])


def _wrap(
    module: Any, pin: str, unpin: str, pointer: str, size: str, succeeded: Callable[[Any], bool]
) -> None:
    def address(call: Call) -> int:
        return pages.address_of(call.get(0, pointer))

    def rows(call: Call) -> list[Row]:
        return [(address(call), address(call), int(call.get(1, size)))]

    calls.registers(module, pin, _owner, rows, succeeded)
    calls.deregisters(module, unpin, lambda _: ledger.known(_DRIVER), lambda call: [address(call)])


def _owner(call: Call) -> Owner:
    owner = ledger.owner("host pins", _DRIVER)
    # C code or a device reset may unpin memory without our seeing it
    owner.stands = pages.may_be_pinned
    return owner
