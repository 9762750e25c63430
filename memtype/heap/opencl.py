"""Buffers as PyOpenCL sees them."""

from typing import Any

from memtype._vendors import VENDORS
from memtype.heap._buffer import Buffer

__all__ = ["svm"]


def svm(buffer: Buffer, *queues: object) -> Any:
    """A `pyopencl.SVM` over the buffer, for `pyopencl.array.Array(data=...)` or a kernel.

    Each of `queues` is bound to the buffer, as by `Buffer.bind`. The memory is freed once the
    buffer and every such view are gone, and each queue has finished the work that was queued up to
    that point.
    """
    if not isinstance(buffer, Buffer):
        raise TypeError(f"svm takes a Buffer from memtype.heap.alloc, not {type(buffer).__name__}")
    view = buffer.__memtype_view__()
    if view.backend != "opencl":
        raise ValueError(
            f"{buffer!r} is not OpenCL memory. Allocate it with alloc(..., context=queue)."
        )
    for queue in queues:
        buffer.bind(queue)
    return VENDORS["opencl"].load("contexts").pointer(view.address, view.nbytes, view.owner)
