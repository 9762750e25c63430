"""torch's tensors and storages.

A tensor's `data_ptr()` is its storage's address plus an offset, even where the storage has no
memory or has shrunk. So every tensor is checked against its storage.
"""

import math
import operator
import sys
from typing import Any

from memtype import _core
from memtype._buffers import devices
from memtype._buffers.description import (
    NOWHERE,
    ON_HOST,
    Bounds,
    Description,
    Flag,
    Handler,
    Place,
    Work,
    lies_in,
    loaded_class,
)
from memtype._types import MemType

_ELEMENTS_IN_A_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}


def handler(kind: Any) -> Handler | None:
    tensor: Any = loaded_class("torch", "Tensor")
    if issubclass(kind, tensor):
        # A subclass with its own __torch_dispatch__ may be a FakeTensor, whose data_ptr() warns.
        plain = kind.__torch_dispatch__ is tensor.__torch_dispatch__
        storage = operator.methodcaller("untyped_storage")
        return Handler("torch" if plain else "python", _describe_tensor, storage)
    if issubclass(kind, loaded_class("torch", "UntypedStorage")):
        # resize_() and share_memory_() move a storage's memory, even while we hold the storage.
        # torch cannot resize a storage whose memory it has borrowed or mapped.
        resizable = operator.methodcaller("resizable")
        return Handler("python", _describe_storage, None, _bounds, "always", resizable)
    return None


def _bounds(storage: Any) -> Bounds:
    start = storage.data_ptr()
    return start, start + storage.nbytes()


def _place(buffer: Any) -> Place:
    device = buffer.device
    if device.type == "cuda":
        return MemType.DEVICE, devices.gpu_backend(buffer), device.index
    return ON_HOST if device.type == "cpu" else NOWHERE


def _on_its_device(found: Description, buffer: Any) -> Description:
    """Adds the device of a tensor or a storage, and the stream to wait for."""
    device, found = buffer.device, found._replace(flags=Flag.CAN_MOVE, place=_place(buffer))
    if device.type == "cuda":
        return found._replace(flags=found.flags | Flag.ON_TORCH_STREAM, device=device.index)
    return found if device.type == "cpu" else found._replace(work=lambda *_: _work_on(device))


def _work_on(device: Any) -> Work:
    """Records an event through torch, for a device whose driver memtype does not call itself."""
    done: Work = sys.modules["torch"].accelerator.current_stream(device).record_event().query
    return done


def _describe_storage(storage: Any) -> Description:
    start, end = _memory(storage, storage) if storage.nbytes() else (0, 0)
    return _on_its_device(Description(start, 1, (end - start,), owner=storage), storage)


def _memory(buffer: Any, storage: Any) -> Bounds:
    if storage.device.type == "meta":
        raise ValueError(
            "a meta or fake tensor has a shape but no memory: make it on a real device, as "
            "to_empty() does"
        )
    try:
        return _bounds(storage)
    except RuntimeError as error:
        raise _no_memory(buffer) from error


def _no_memory(tensor: Any) -> ValueError:
    if hasattr(tensor, "to_local"):
        way_out = "Pass this rank's shard, tensor.to_local()"
    elif hasattr(tensor, "__tensor_flatten__"):
        way_out = "Pass the plain tensors inside it, which __tensor_flatten__() names"
    else:
        way_out = "Pass a plain, initialised tensor, from outside any torch.func transform"
    return ValueError(f"this {type(tensor).__name__} has no memory of its own. {way_out}.")


def _check_layout(tensor: Any) -> None:
    if tensor.is_nested:
        raise TypeError(
            "a nested tensor is not one strided array: pass tensor.values(), or each tensor of "
            "tensor.unbind()"
        )
    if tensor.layout is not sys.modules["torch"].strided:
        parts = "" if tensor.is_mkldnn else ", or its values and its indices one by one"
        raise TypeError(
            f"a tensor of layout {tensor.layout} is not one strided array: pass "
            f"tensor.to_dense(){parts}"
        )


def _describe_tensor(tensor: Any) -> Description:
    _check_layout(tensor)
    try:
        storage, shape = tensor.untyped_storage(), tuple(tensor.shape)
    except (RuntimeError, ValueError) as error:
        raise _no_memory(tensor) from error
    # An empty tensor is still marked CAN_MOVE, because it may be given elements later.
    if 0 in shape:
        found = Description(tensor.data_ptr(), 0, shape, dtype=tensor.dtype, place=_place(tensor))
        return found._replace(owner=(storage, tensor), flags=Flag.CAN_MOVE)
    start, end = _memory(tensor, storage)
    if not start:
        raise ValueError(
            "the tensor has no memory: its storage was freed, as FSDP and "
            "untyped_storage().resize_(0) do. Gather or allocate it again first."
        )
    if in_a_byte := _ELEMENTS_IN_A_BYTE.get(str(tensor.dtype)):
        found = Description(start, 1, (_packed_size(tensor, in_a_byte, end - start),))
    else:
        itemsize = tensor.element_size()
        strides = tuple(stride * itemsize for stride in tensor.stride())
        found = Description(start + tensor.storage_offset() * itemsize, itemsize, shape, strides)
    if not lies_in(found, (start, end)):
        needed = sum(_core.measure(found)[:2]) - start
        raise ValueError(
            f"the tensor reaches {needed} bytes into a storage that has shrunk to {end - start}. "
            "Resize the storage back first."
        )
    found = found._replace(owner=(storage, tensor), dtype=tensor.dtype, caveat=_caveat(tensor))
    return _on_its_device(found, tensor)


def _packed_size(tensor: Any, in_a_byte: int, stored: int) -> int:
    """The size in bytes of a tensor whose elements are smaller than a byte.

    torch packs each row into whole bytes, but counts offsets and strides as if the elements were
    not packed. So a view cannot be located, and is refused.
    """
    *outer, row = tensor.shape or (1,)
    nbytes: int = math.prod(outer) * -(-row // in_a_byte)
    if tensor.storage_offset() or not tensor.is_contiguous() or nbytes != stored:
        raise ValueError(
            f"a view of a {tensor.dtype} tensor has no bytes of its own, because {in_a_byte} "
            "elements share each byte: pass the whole tensor"
        )
    return nbytes


def _caveat(tensor: Any) -> str | None:
    if str(tensor.dtype).startswith("torch.q"):
        return (
            "it is quantized, and its scale lies elsewhere. Pass tensor.int_repr(), or dequantize()"
        )
    if tensor.is_conj():
        return "its conjugate bit is set, so 1-2j is stored as 1+2j. Pass tensor.resolve_conj()"
    if tensor.is_neg():
        return "its negative bit is set, so -1 is stored as 1. Pass tensor.resolve_neg()"
    return None
