"""Asking a SYCL context about unified shared memory (USM), through dpctl."""

import importlib.util
import sys
from types import SimpleNamespace
from typing import Any

from memtype._errors import UnavailableError
from memtype._types import Capability, MemInfo, MemType

_TYPES = {"host": MemType.PINNED, "shared": MemType.MANAGED, "device": MemType.DEVICE}
_INSTALL = "For SYCL or Level Zero memory, run: pip install 'memtype[sycl]'"


def require() -> None:
    """Raises unless dpctl is installed. Avoids importing dpctl, which loads the SYCL runtime."""
    if not sys.modules.get("dpctl") and importlib.util.find_spec("dpctl") is None:
        raise UnavailableError(f"dpctl is not installed. {_INSTALL}")


def _dpctl() -> Any:
    try:
        import dpctl.memory
    except ImportError as error:
        raise UnavailableError(f"dpctl cannot be imported ({error}). {_INSTALL}") from None
    return dpctl


def queue_in(context: Any) -> Any:
    """A queue in the given context, which may be in any form that `syclobj` allows."""
    dpctl = _dpctl()
    if isinstance(context, dpctl.SyclQueue):
        return context
    if isinstance(context, str):
        try:
            return dpctl.SyclQueue(context)
        except dpctl.SyclQueueCreationError:
            raise UnavailableError(
                f"No SYCL device matches {context!r}. List them with: python -m dpctl -f"
            ) from None
    if not isinstance(context, dpctl.SyclContext):
        capsule = context._get_capsule() if hasattr(context, "_get_capsule") else context
        if _is_capsule(capsule, b"SyclQueueRef"):
            return dpctl.SyclQueue(capsule)
        if not _is_capsule(capsule, b"SyclContextRef"):
            raise TypeError(
                "A context is a dpctl.SyclContext, a dpctl.SyclQueue, the capsule of either, or a "
                f"filter string such as 'level_zero:gpu', not {type(context).__name__}"
            )
        context = dpctl.SyclContext(capsule)
    return dpctl.SyclQueue(context, context.get_devices()[0])


def describe(queue: Any, address: int) -> MemInfo | None:
    """The kind of USM at `address` in a queue's context. SYCL does not give its bounds.

    None does not prove that the address is host memory. USM from another context also gives None.
    """
    if not any(getattr(queue.sycl_device, f"has_aspect_usm_{kind}_allocations") for kind in _TYPES):
        return None
    # Ask through a queue first, because dpctl aborts if given a context and a pointer that is not
    # USM.
    memory = _wrap(queue, address)
    type = _TYPES.get(memory.get_usm_type()) if memory is not None else None
    if type is None:
        return None
    if queue.sycl_context.device_count > 1:  # the memory may be on another device than the queue
        memory = _wrap(queue.sycl_context, address)
    try:
        device = memory.sycl_device.get_device_id()
    except (TypeError, ValueError):  # a partition of a device has no number
        device = None
    return MemInfo(
        type,
        backend="level_zero",
        device=device,
        capabilities=None if type is MemType.DEVICE else Capability.CPU_ACCESS,
    )


def _wrap(context: object, address: int) -> Any:
    """dpctl's view of the byte at `address`, or None if the address is not USM in this context."""
    probe = SimpleNamespace()
    probe.__sycl_usm_array_interface__ = {
        "version": 1,
        "data": (address, False),
        "shape": (1,),
        "strides": None,
        "typestr": "|u1",
        "syclobj": context,
    }
    try:
        return _dpctl().memory.as_usm_memory(probe)
    except ValueError:
        return None


def _is_capsule(obj: object, name: bytes) -> bool:
    import ctypes

    return bool(ctypes.pythonapi.PyCapsule_IsValid(ctypes.py_object(obj), name))
