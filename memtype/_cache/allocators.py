"""Tells which arrays get their memory from libc, so that the hooks are sure to see its free.

This matters only if the process has a library that makes its own system calls. An array that merely
wraps memory, as from `np.frombuffer` or `torch.from_dlpack`, could wrap memory that such a library
will free.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

from memtype import _buffers
from memtype._buffers.description import Bounds, loaded_class


def libc_memory(owner: object) -> Bounds | None:
    """The `(start, end)` of the allocation that holds a buffer, or None unless it came from libc.

    `owner` is the `owner` field of the buffer's View.
    """
    root, bounds = _buffers.allocation(owner)
    kind: Any = type(root)
    if f"{kind.__module__}.".startswith("memtype.heap."):
        return _heap_block(root)
    return bounds if bounds and _test_for(kind)(root) else None


def _heap_block(holder: Any) -> Bounds:
    """The bounds of a block from memtype.heap.

    `holder` is the heap's Buffer, or a Ref, which keeps the block alive for an exported view.
    """
    block = holder.block if hasattr(holder, "block") else holder._block
    return block.address, block.address + block.nbytes


@functools.lru_cache(maxsize=256)
def _test_for(kind: type) -> Callable[[Any], bool]:
    if issubclass(kind, loaded_class("numpy", "ndarray")):
        return _is_numpys
    if issubclass(kind, loaded_class("torch", "UntypedStorage")):
        return _is_torchs
    pythons = (bytes, bytearray, loaded_class("mmap", "mmap"), loaded_class("array", "array"))
    # `_b_needsfree_` identifies a ctypes object. One that wraps foreign memory has no bounds, so
    # `libc_memory` has already rejected it.
    known = issubclass(kind, pythons) or hasattr(kind, "_b_needsfree_")
    return lambda _: known


def _is_numpys(array: object) -> bool:
    """Whether the array uses numpy's default allocator, which an extension can replace."""
    core = sys.modules.get("numpy._core.multiarray") or sys.modules["numpy.core.multiarray"]
    return bool(core.get_handler_name(array) == "default_allocator")


def _is_torchs(storage: Any) -> bool:
    """Whether torch allocated the storage. A storage over foreign memory is never resizable.

    torch's own storages also stop being resizable after `Tensor.numpy` or `torch.load`. No call
    tells such storages from foreign ones, so they count as foreign too.
    """
    return bool(storage.resizable() or storage.is_shared())
