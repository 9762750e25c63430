"""Buffer: the user's handle on a block, and the protocols that export it to other libraries."""

from typing import Any, NoReturn, Self

from memtype import Capability, MemType
from memtype.heap._backends import GPUS
from memtype.heap._core import Block, Handle, Ref, dlpack
from memtype.heap._errors import INHERITED, HeapError
from memtype.heap._lifetime import queues
from memtype.heap._lifetime.holds import Hold
from memtype.support import View

_CPU = (1, 0)  # kDLCPU
_OTHER_DEVICE = 12  # kDLExtDev
_NO_STREAM = -1


class Buffer(Handle):
    """Bytes from a heap, from `alloc`, or from another process.

    numpy, torch, CuPy and JAX take it without a copy. Its memory is reused once it has been freed
    or dropped, and its views, leases, queues and importers are done.

    After `numpy.ndarray(buffer=...)` or `__cuda_array_interface__`, the memory lasts as long as
    this object.
    """

    __module__ = "memtype.heap"
    __slots__ = ("__weakref__", "_lasting")

    @property
    def address(self) -> int:
        return self._block.address

    @property
    def nbytes(self) -> int:
        return self._block.nbytes

    def bind(self, queue: object) -> Hold:
        """Keeps the memory from being reused until `queue` has finished its work on it.

        `queue` is a cuda-python, hip-python, torch or CuPy stream, a stream's handle, an object
        with `__cuda_stream__`, or a PyOpenCL command queue. Any other object will do if its
        `mark()` returns a marker with `done()`, such as a Future. Neither call may block.

        Binds are counted, and releasing the returned `Hold` undoes one bind. Releasing the last
        `Hold`, or freeing the buffer, puts a marker such as a GPU event in the queue. The memory is
        not reused until that marker is done. During a stream capture, the marker is added after the
        capture ends. A per-thread default stream can be reached only from its own thread. Any other
        thread puts the marker in the legacy default stream, which waits for the per-thread one.
        """
        ref = self._ref()
        block = ref.block
        return Hold(block, *queues.adapt(queue, block.info.backend, _device(block)))

    def free(self) -> None:
        """Frees the buffer without waiting. Existing views stay valid, and delay its reuse."""
        release(self._block)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._block.usable:
            self.free()

    def __repr__(self) -> str:
        block = self._block
        state = "" if block.usable else ", inherited" if block.inherited else ", freed"
        return (
            f"<Buffer of {block.nbytes} {block.info.type.name} bytes at {block.address:#x}{state}>"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("A Buffer cannot be pickled or copied. Share it with memtype.heap.send.")

    def __memtype_view__(self) -> View:
        ref, info = self._ref(), self._block.info
        return View(
            self.address, self.nbytes, True, False, ref, info.type, info.backend, info.device, None
        )

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        """Lets the user see why the buffer protocol failed.

        numpy hides that error and calls this method next, so we try the protocol again here.
        """
        import numpy

        return numpy.array(memoryview(self), dtype=dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        info = self._block.info
        vendor = GPUS.get(info.backend or "")
        if vendor is None or info.type in (MemType.HOST, MemType.PINNED):
            return _CPU
        return vendor.dlpack_device or _OTHER_DEVICE, _device(self._block) or 0

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        if copy:
            raise BufferError("A Buffer is never copied. Import it, then copy the array.")
        own = self.__dlpack_device__()
        device = own if dl_device is None else (int(dl_device[0]), int(dl_device[1]))
        if device == _CPU:
            ref = self._ref_for_cpu()
        elif device == own:
            ref = self._ref()
            if stream != _NO_STREAM:
                self.bind(queues.named_stream(stream or 0, device[1]))
        else:
            raise BufferError(f"{self!r} is on DLPack device {own}, not {device}")
        return dlpack(ref, *device, max_version is not None and max_version[0] >= 1)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        kind, device = self.__dlpack_device__()
        vendor = GPUS.get(self._block.info.backend or "")
        if (kind, device) == _CPU or not (vendor and vendor.cuda_array_interface):
            raise AttributeError("Only device and managed buffers have __cuda_array_interface__")
        # This protocol tells us neither the consumer's stream nor when the consumer is done. The
        # consumer holds only this Buffer, so the block must live as long as the Buffer does, even
        # after free().
        self._lasting = self._ref()
        for stream in (0, *queues.current_streams(device)):  # Numba uses the default stream, 0
            self.bind(stream)
        data = (self.address if self.nbytes else 0, False)
        return {"version": 3, "shape": (self.nbytes,), "typestr": "|u1", "data": data}

    def _ref(self) -> Ref:
        block = self._block
        ref = block.ref()
        if ref is None or not block.usable:
            raise _refusal(block)
        return ref

    def _ref_for_cpu(self, lasting: bool = False) -> Ref:
        """A Ref for use by the CPU.

        Pass `lasting` if the consumer keeps only this Buffer. The memory then stays valid after
        free(), for as long as the Buffer lives.
        """
        info = self._block.info
        if self._block.usable and not (
            info.type is not MemType.DEVICE
            if info.capabilities is None
            else Capability.CPU_ACCESS in info.capabilities
        ):
            raise BufferError(
                f"The CPU cannot read {self!r}. Use torch.from_dlpack or cupy.from_dlpack."
            )
        ref = self._ref()
        if lasting:
            self._lasting = ref
        device = ref.block.reclaimer.device
        if info.type is MemType.PINNED and device is not None:
            # The program may drop an array over a heap's pinned memory while a GPU is still copying
            # from it. Bind the current streams, so that the memory is not reused too soon.
            for stream in [*queues.current_streams(device)] or [0]:
                self.bind(stream)
        return ref


def block_of(buffer: Buffer) -> Block:
    return buffer._block


def ref_to(buffer: Buffer) -> Ref:
    """A new reference to a buffer's block. Raises HeapError if the buffer has been freed."""
    return buffer._ref()


def release(block: Block) -> None:
    if not block.give_up():
        raise _refusal(block)
    if block.holders or block.reclaimer.eager:
        block.reclaimer.poll()


def _device(block: Block) -> int | None:
    """The GPU whose kernels use a block.

    For imported memory, this is the GPU that was given access to the mapping. The memory itself may
    lie on a different GPU, whose kernels cannot use this mapping.
    """
    return block.reclaimer.device if block.device is None else block.device


def _refusal(block: Block) -> HeapError:
    if block.inherited:
        return HeapError(INHERITED)
    return HeapError(
        f"The buffer at {block.address:#x} was already freed, or its heap was closed. "
        "Allocate a new one."
    )
