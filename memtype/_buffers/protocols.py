"""Reads the objects that have no framework's file, by buffer protocol, DLPack or array interface.

Such an object may be pointed at other memory at any time. So its Description's `owner` includes the
object itself, which lets a lease check where the object points now. Nothing here waits for a GPU,
unless a DLPack producer refuses `stream=-1`.
"""

import functools
import gc
import io
import operator
import sys
import types
from typing import Any, NamedTuple

from memtype import _core
from memtype._arguments import whole_number
from memtype._buffers import devices, waiting
from memtype._buffers.description import (
    GONE,
    HOLDS_OBJECTS,
    ON_HOST,
    Bounds,
    Description,
    FindWork,
    Flag,
    Handle,
    Handler,
    Work,
    lies_in,
    loaded_class,
    located_bounds,
)
from memtype._types import MemType

_NUMPY = "__array_interface__"
_CUDA = "__cuda_array_interface__"
_SYCL = "__sycl_usm_array_interface__"
_DLPACK_HANDLES = 3  # the type code of elements that are opaque pointers
_MASKED = "its array interface has a mask, which is stored elsewhere. Send the mask too"


def handler(kind: type) -> Handler:
    if _is_scalar(kind):
        return Handler(None, _refuse)
    if (kind.__module__, kind.__name__) == ("memtype._core", "Segments"):
        return Handler(None, _refuse_segments)
    if hasattr(kind, _SYCL):
        return Handler(None, describe)
    if hasattr(kind, _CUDA) or hasattr(kind, "svm_ptr") or _exports_in_python(kind):
        return Handler("python", describe)
    mapping, array = loaded_class("mmap", "mmap"), loaded_class("array", "array")
    if kind is bytes or issubclass(kind, (bytearray, mapping, array)):
        # A view can lose this memory, because np.ndarray(buffer=...) and np.memmap do not hold the
        # buffer export that would prevent a resize or a close. An unpickled array can lose bytes.
        return Handler(
            "fixed export", from_buffer, None, _bounds_until_closed, "always", _is_no_map
        )
    if kind.__name__ == "_BytesIOBuffer":  # it crashes if it is read once its BytesIO is closed
        return Handler(None, from_buffer, parent=lambda each: gc.get_referents(each)[-1])
    if issubclass(kind, io.BytesIO):
        return Handler(None, describe, bounds=_bytes_io_bounds, moves="always")
    if kind is memoryview:
        return Handler("export", from_buffer, parent=operator.attrgetter("obj"))
    if kind is type(_core.API):  # a capsule, such as the base that numpy.from_dlpack gives
        return Handler("export", describe, bounds=_capsule_bounds, moves="always")
    if hasattr(kind, "_b_base_"):  # ctypes.resize moves the memory, even while it is exported
        route, read = (None, _from_objects) if _has_py_object(kind) else ("export", from_buffer)
        return Handler(route, read, _ctypes_parent, _ctypes_bounds, moves="always")
    return Handler("export", describe, bounds=located_bounds)


def _is_no_map(buffer: object) -> bool:
    return not isinstance(buffer, loaded_class("mmap", "mmap"))


def _exports_in_python(kind: type) -> bool:
    """Whether `__buffer__` is written in Python, and so may give other memory at the next call."""
    return isinstance(getattr(kind, "__buffer__", None), types.FunctionType)


def _is_scalar(kind: type) -> bool:
    """Whether it is a number or a pointer.

    Some of these export their own few bytes as a buffer, which is never what the caller means.
    """
    kinds: list[type] = [int, float, complex, str]
    if numpy := sys.modules.get("numpy"):
        kinds += [numpy.number, numpy.bool_]
    if ctypes := sys.modules.get("ctypes"):
        kinds += [ctypes.c_void_p, ctypes.c_char_p, ctypes.c_wchar_p, ctypes._Pointer]
        kinds.append(ctypes._CFuncPtr)
    return issubclass(kind, tuple(kinds))


def _bounds_until_closed(buffer: object) -> Bounds:
    return located_bounds(buffer) or GONE


def _bytes_io_bounds(file: io.BytesIO) -> Bounds | None:
    return GONE if file.closed else located_bounds(file.getbuffer())


def _capsule_bounds(capsule: object) -> Bounds | None:
    return GONE if _core.exported_tensor_has_moved(capsule) else None


@_core.provide
def sample_torch_export(versioned: bool) -> tuple[object, int | None] | None:
    """A sample DLPack capsule and its tensor's handle, so that C can check torch's struct layout.

    Before 2.10, torch may export a new view, whose handle Python never sees. Those releases are
    known to have the layout that C expects, so this returns None as the handle.
    """
    if (torch := sys.modules.get("torch")) is None:
        return None
    tensor = torch.empty(2, device="cpu")
    capsule = tensor.__dlpack__(max_version=(1, 0)) if versioned else tensor.__dlpack__()
    return capsule, tensor._cdata if torch.__version__ >= (2, 10) else None


def _ctypes_bounds(data: Any) -> Bounds | None:
    return located_bounds(data) if data._b_needsfree_ else None


def _ctypes_parent(data: Any) -> object:
    """The ctypes array or structure that contains `data`, or None.

    For a pointer's target, `_b_base_` is the pointer, which does not contain the target.
    """
    outer = data._b_base_
    return None if _is_scalar(type(outer)) else outer


def _has_py_object(kind: Any) -> bool:
    """Whether a ctypes type contains a `py_object`.

    The buffer's format string cannot tell us, because it leaves out inherited fields and the fields
    of a union or a packed structure.
    """
    ctypes = sys.modules["_ctypes"]
    if issubclass(kind, ctypes.Array):
        return _has_py_object(kind._type_)
    if issubclass(kind, (ctypes.Structure, ctypes.Union)):
        fields = (field for base in kind.__mro__ for field in vars(base).get("_fields_", ()))
        return any(_has_py_object(field[1]) for field in fields)
    return getattr(kind, "_type_", None) == "O"


def _from_objects(buffer: object) -> Description:
    return from_buffer(buffer)._replace(caveat=HOLDS_OBJECTS)


def _refuse(buffer: object) -> Description:
    raise TypeError(
        f"{type(buffer).__name__} is not a buffer: pass an object with the buffer protocol, DLPack "
        "or __cuda_array_interface__, or an address together with nbytes"
    )


def _refuse_segments(_: object) -> Description:
    raise TypeError(
        "segments are a table of addresses, not the buffer's bytes: pass them alone to acquire_many"
    )


def describe(buffer: Any) -> Description:
    """Describes an object through the first protocol that it offers."""
    for name in (_CUDA, _SYCL):
        if (interface := getattr(buffer, name, None)) is not None:
            return _from_interface(buffer, interface, name)
    if "pyopencl" in sys.modules and hasattr(getattr(buffer, "base_data", buffer), "svm_ptr"):
        return _from_opencl(buffer)
    try:
        found = from_buffer(buffer)
        return followed(found, buffer) if _exports_in_python(type(buffer)) else found
    except (BufferError, TypeError, ValueError) as error:
        if hasattr(buffer, "__dlpack__"):
            return _from_dlpack(buffer)
        if (interface := getattr(buffer, _NUMPY, None)) is not None:
            return _from_interface(buffer, interface, _NUMPY)
        if not isinstance(error, TypeError):
            raise
    return _refuse(buffer)


def from_buffer(buffer: object) -> Description:
    layout, readonly, export, dtype, has_objects = _core.export_buffer(buffer)
    caveat = HOLDS_OBJECTS if has_objects else None
    return Description(
        *layout, readonly, export, Flag.CAN_MOVE, dtype=dtype, caveat=caveat, place=ON_HOST
    )


def followed(found: Description, buffer: object) -> Description:
    """Makes a lease describe `buffer` again to test its validity, and at each `refresh`."""
    flags = found.flags | Flag.CAN_MOVE | Flag.MAY_NAME_WORK
    return found._replace(owner=(found.owner, buffer), flags=flags)


def _export_dlpack(buffer: Any, **stream: int) -> object:
    try:
        return buffer.__dlpack__(max_version=(1, 0), copy=False, **stream)
    except TypeError:  # a producer from before DLPack 1.0
        return buffer.__dlpack__(**stream)


def _from_dlpack(buffer: Any) -> Description:
    locate = getattr(buffer, "__dlpack_device__", None)
    on_gpu = locate is not None and locate()[0] in devices.DLPACK_WITH_STREAMS
    try:
        capsule = _export_dlpack(buffer, stream=-1) if on_gpu else _export_dlpack(buffer)
    except RuntimeError:
        if not on_gpu:
            raise
        capsule = _export_dlpack(buffer)  # JAX mistakes -1 for a stream's handle
    layout, readonly, dtype, device_type, device = _core.export_dlpack(capsule)
    found = Description(
        *layout,
        readonly,
        capsule,
        dtype=dtype,
        caveat=HOLDS_OBJECTS if dtype[0] == _DLPACK_HANDLES else None,
        work=functools.partial(_dlpack_work, buffer) if on_gpu else None,
        place=devices.dlpack_place(buffer, device_type, device),
    )
    return followed(found, buffer)


def _dlpack_work(buffer: Any, backend: str | None, device: int) -> Work:
    """The stream to wait for. A DLPack producer does not name its own stream.

    Instead, the producer makes a stream of our choice wait for the queued work. We choose the
    default stream.
    """
    default = waiting.stream(backend, 0, device)
    if default is None or _core.capturing():
        return None
    _export_dlpack(buffer, stream=default[1])
    return *default[:3], Handle.EXTENDED_STREAM


def _from_opencl(buffer: Any) -> Description:
    """A PyOpenCL array over SVM, or an SVM pointer itself."""
    memory = getattr(buffer, "base_data", buffer)
    if memory is buffer:
        return Description(memory.svm_ptr, 1, (memory.size or 0,), owner=memory)
    layout = memory.svm_ptr + buffer.offset, buffer.dtype.itemsize, buffer.shape, buffer.strides
    events = list(buffer.events)
    work = (lambda *_: waiting.opencl_events(events)) if events else None
    return followed(Description(*layout, owner=memory, dtype=buffer.dtype, work=work), buffer)


def _from_interface(buffer: object, interface: Any, name: str) -> Description:
    """The array interfaces of numpy, CUDA and SYCL."""
    try:
        found = _parse(buffer, interface, name)
        is_empty = not _core.measure(found)[1]
        if name == _CUDA:
            found = found._replace(work=named_work(interface))
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{type(buffer).__name__}.{name} is malformed: {error!r}") from error
    if name == _SYCL:
        # Ignore the interface's read-only flag. dpctl documents the flag as "read-only", but sets
        # it to mean "writable".
        place = (MemType.DEVICE, "level_zero", None)
        context = interface.get("syclobj")
        work = (lambda *_: waiting.sycl_queue(context)) if waiting.is_sycl_queue(context) else None
        return found._replace(readonly=False, work=work, context=context, place=place)
    if not is_empty:
        return found
    if name == _NUMPY:
        return found._replace(place=ON_HOST)
    on_gpu = (MemType.DEVICE, devices.gpu_backend(buffer), None)
    return found._replace(place=devices.declared_place(buffer, on_gpu))


def named_work(interface: Any) -> FindWork:
    """The work queued on an array that has this CUDA array interface.

    The protocol says that an array with no stream needs no wait. That cannot be trusted: Numba
    names none for the default stream, and versions before 3 have no such field.
    """
    if interface.get("stream") is None:
        return lambda *_: True
    handle = waiting.checked_handle(interface["stream"])
    return lambda vendor, at: waiting.stream(vendor, handle, at)


def _parse(buffer: object, interface: Any, name: str) -> Description:
    typestr, strides = interface["typestr"], interface.get("strides")
    itemsize, shape = _itemsize(typestr), tuple(interface["shape"])
    unit = itemsize if name == _SYCL else 1  # SYCL's strides and offset count elements
    if strides is not None:
        strides = tuple(operator.index(stride) * unit for stride in strides)
    caveat = None
    if _has_objects(typestr) or (typestr[1] == "V" and _has_objects(interface.get("descr", []))):
        caveat = HOLDS_OBJECTS
    elif interface.get("mask") is not None:
        caveat = _MASKED
    data, offset = interface.get("data"), interface.get("offset") or 0
    if name != _NUMPY or isinstance(data, tuple | list):
        address, readonly = data
        address = whole_number((address or 0) + offset * unit * (name == _SYCL), "the address")
        layout = address, itemsize, shape, strides
        found = Description(*layout, bool(readonly), buffer, dtype=typestr, caveat=caveat)
        return followed(found, buffer)
    # numpy's interface may give a buffer in place of an address, as Pillow's does.
    inner = from_buffer(buffer if data is None else data)
    start, nbytes, flags = _core.measure(inner)
    address = start + whole_number(offset, "the offset")
    found = inner._replace(address=address, itemsize=itemsize, shape=shape, strides=strides)
    if flags & Flag.NOT_DENSE or not lies_in(found, (start, start + nbytes)):
        raise ValueError(f"its elements lie outside the {nbytes} bytes of its data")
    found = found._replace(dtype=typestr, caveat=caveat or inner.caveat)
    return followed(found, _Copied(buffer, data) if isinstance(data, bytes) else buffer)


class _Copied(NamedTuple):
    """Stands for an object that copies its data at each access, as a Pillow image does.

    Such an object would always seem to have moved. This one moves only when the data changes.
    """

    source: Any
    data: bytes

    @property
    def __array_interface__(self) -> Any:
        now = getattr(self.source, _NUMPY)
        return {**now, "data": self.data} if now.get("data") == self.data else now


def _itemsize(typestr: str) -> int:
    """The item size for a type string such as "<f4", "<U3", "<M8[s]" or "|O"."""
    if typestr[1:] == "O":
        return 8
    count = whole_number(int(typestr.partition("[")[0][2:]), "an item's size")
    return count * 4 if typestr[1] == "U" else count


def _has_objects(dtype: Any) -> bool:
    """Whether a type string, or a list of (name, type) fields, includes Python objects."""
    if isinstance(dtype, list):
        return any(_has_objects(field[1]) for field in dtype)
    return isinstance(dtype, str) and dtype[1:2] == "O"
