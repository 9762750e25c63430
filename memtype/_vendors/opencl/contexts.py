"""OpenCL's shared virtual memory (SVM), and its command queues."""

import ctypes
from collections.abc import Hashable
from typing import Any

import pyopencl as cl

from memtype._errors import UnavailableError
from memtype._types import Capability, MemInfo, MemType, Origin
from memtype._vendors import protocols


class Contexts(protocols.Contexts):
    def allocate_in(
        self, context: Any, nbytes: int, type: MemType, undo: protocols.Steps
    ) -> tuple[MemInfo, Any]:
        """DEVICE is coarse-grained SVM, which the CPU may touch only while it is mapped.

        MANAGED is fine-grained SVM.
        """
        queue = None
        if isinstance(context, cl.CommandQueue):
            queue, context = context, context.context
        elif not isinstance(context, cl.Context):
            raise TypeError(f"OpenCL memory needs a Context or a CommandQueue, not {context!r}")
        if type not in (MemType.DEVICE, MemType.MANAGED):
            raise ValueError(
                f"OpenCL has no {type.name} memory. Ask for MemType.DEVICE (coarse-grained SVM) or "
                "MemType.MANAGED (fine-grained)."
            )
        fine = type is MemType.MANAGED
        for device in context.devices:
            _require_svm(device, fine)

        flags = cl.svm_mem_flags.READ_WRITE | (
            cl.svm_mem_flags.SVM_FINE_GRAIN_BUFFER if fine else 0
        )
        limit = min(device.max_mem_alloc_size for device in context.devices)
        try:
            allocation = cl.SVMAllocation(context, nbytes, 0, flags) if nbytes <= limit else None
        except cl.Error:  # clSVMAlloc gives no reason
            allocation = None
        if allocation is None:
            raise MemoryError(
                f"OpenCL cannot allocate {nbytes} bytes of SVM; one allocation may have {limit}. "
                "Free some buffers, or ask for less."
            )
        undo.append(allocation.release)
        info = MemInfo(
            type,
            allocation.svm_ptr,
            nbytes,
            backend="opencl",
            device=_ordinal(queue.device if queue else context.devices[0]),
            origin=Origin.PLAIN,
            capabilities=Capability.CPU_ACCESS if fine else Capability(0),
        )
        return info, queue

    def queue(self, obj: object) -> tuple[Hashable, protocols.Queue] | None:
        return (("opencl", obj.int_ptr), _Queue(obj)) if isinstance(obj, cl.CommandQueue) else None


class _Queue:
    def __init__(self, queue: Any) -> None:
        # Take our own reference, because PyOpenCL releases the caller's reference at the end of a
        # `with` block.
        self._queue = cl.CommandQueue.from_int_ptr(queue.int_ptr, retain=True)

    def mark(self) -> "_Marker":
        return _Marker(self._queue)


class _Marker:
    """A marker that follows all work queued before it, even on an out-of-order queue."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._place()

    def _place(self) -> None:
        self._event = cl.enqueue_marker(self._queue)
        self._queue.flush()  # without a flush or a wait, the queue may never start its work

    def done(self) -> bool:
        status = self._event.command_execution_status
        if status < 0:  # a failed command fails the marker too, even while other commands still run
            self._place()
        return bool(status == cl.command_execution_status.COMPLETE)


def pointer(address: int, nbytes: int, owner: object) -> Any:
    """A `pyopencl.SVM` over a range, which holds `owner`. It does not touch the bytes."""
    window: Any = (ctypes.c_ubyte * nbytes).from_address(address)
    window.owner = owner
    return cl.SVM(window)


def _require_svm(device: Any, fine: bool) -> None:
    kinds = cl.device_svm_capabilities
    try:
        supported = device.svm_capabilities
    except cl.Error:  # the query itself needs OpenCL 2.0
        supported = 0
    if not supported & kinds.COARSE_GRAIN_BUFFER:
        raise UnavailableError(f"{device.name} has no SVM. Use a device that has, or a cl.Buffer.")
    if fine and not supported & kinds.FINE_GRAIN_BUFFER:
        raise UnavailableError(f"{device.name} has no fine-grained SVM. Ask for MemType.DEVICE.")


def _ordinal(device: Any) -> int | None:
    """The device's place in its platform. A sub-device has none."""
    devices = device.platform.get_devices()
    return int(devices.index(device)) if device in devices else None
