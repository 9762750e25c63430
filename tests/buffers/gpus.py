"""GPUs whose streams a test can hold back, and the frameworks that queue work on them.

On a real GPU the frameworks are torch and CuPy themselves. Over a stand-in driver they are
imitations that have only the attributes which memtype reads.
"""

import contextlib
import ctypes
import sys
import threading
import types

import numpy as np
import pytest

from memtype import extent
from memtype._vendors.cuda import api as cuda
from memtype._vendors.hip import api as hip
from tests.standins import cuda as cuda_standin
from tests.standins import hip as hip_standin
from tests.vendors.hip import helpers as hip_helpers

NBYTES = 2 << 20
BLOCKING, _NON_BLOCKING = 0, 1
PER_THREAD = 2


class CudaStandin:
    name = "cuda"

    def __init__(self, stack):
        self.stack = stack
        stack.enter_context(cuda.primary_context(0))
        self.outside = self.new_stream()

    def on_device(self, device):
        return cuda.primary_context(device)

    def allocate(self):
        address = int(cuda.call("cuMemAlloc", NBYTES))
        self.stack.callback(cuda.call, "cuMemFree", address)
        return address

    def new_stream(self, flags=_NON_BLOCKING):
        stream = cuda.call("cuStreamCreate", flags)
        self.stack.callback(cuda.call, "cuStreamDestroy", stream)
        return stream

    def hold(self, handle):
        """Stops a stream. Returns the function that lets it go on."""
        return cuda_standin.hold(handle)

    def record(self, handle):
        event = cuda.call("cuEventCreate", 0)
        self.stack.callback(cuda.call, "cuEventDestroy", event)
        cuda.call("cuEventRecord", event, handle)
        return event

    def order(self, handle, event):
        cuda.call("cuStreamWaitEvent", handle, event, 0)

    def peek(self, address):
        """Reads a byte as a NIC would, without waiting for any stream of the program's."""
        byte = ctypes.c_uint8()
        self.copy(ctypes.addressof(byte), address)
        return byte.value

    def poke(self, address, value):
        byte = ctypes.c_uint8(value)
        self.copy(address, ctypes.addressof(byte))

    def copy(self, target, source):
        with cuda.active(0):
            cuda.call("cuMemcpyAsync", target, source, 1, self.outside)
            cuda.call("cuStreamSynchronize", self.outside)

    @contextlib.contextmanager
    def capturing(self, handle):
        """Raises at its end if the capture was broken."""
        mode = cuda.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        cuda.call("cuStreamBeginCapture", handle, mode)
        try:
            yield
        finally:
            cuda.call("cuStreamEndCapture", handle)


class Cuda(CudaStandin):
    """A real GPU. A stream is held by making it wait for a flag in pinned memory."""

    def __init__(self, stack):
        super().__init__(stack)
        self.pinned = int(cuda.call("cuMemHostAlloc", 1 << 20, 0))
        ctypes.memset(self.pinned, 0, 1 << 20)
        self.flags = iter(range(self.pinned + 4, self.pinned + (1 << 20), 4))

    def hold(self, handle):
        flag = next(self.flags)
        cuda.call("cuStreamWaitValue32", handle, flag, 1, 0)
        return lambda: ctypes.memset(flag, 1, 1)

    def peek(self, address):
        self.copy(self.pinned, address)
        return ctypes.string_at(self.pinned, 1)[0]

    def poke(self, address, value):
        ctypes.memset(self.pinned, value, 1)
        self.copy(address, self.pinned)


class HipStandin(CudaStandin):
    name = "hip"

    def __init__(self, stack):
        self.stack = stack
        hip.start()
        stack.callback(self.check_nothing_is_left)

    def check_nothing_is_left(self):
        assert hip_standin.take_violation() == ""
        assert hip.driver().hipGetLastError()[0] == 0

    def on_device(self, device):
        return hip.primary_context(device)

    def allocate(self):
        return self.stack.enter_context(hip_helpers.allocated("hipMalloc", NBYTES))

    def new_stream(self, flags=_NON_BLOCKING):
        stream = hip.call("hipStreamCreateWithFlags", flags)
        self.stack.callback(hip.call, "hipStreamDestroy", stream)
        return stream

    def hold(self, handle):
        return hip_helpers.hold(handle)

    def record(self, handle):
        event = hip.call("hipEventCreateWithFlags", 0)
        self.stack.callback(hip.call, "hipEventDestroy", event)
        hip.call("hipEventRecord", event, handle)
        return event

    def order(self, handle, event):
        hip.call("hipStreamWaitEvent", handle, event, 0)

    def copy(self, target, source):
        hip_helpers.copy(target, source, 1)

    @contextlib.contextmanager
    def capturing(self, handle):
        hip.call("hipStreamBeginCapture", handle, hip.driver().hipStreamCaptureMode(0))
        try:
            yield
        finally:
            hip.call("hipStreamEndCapture", handle)


class Framework:
    """What the scenarios do with a framework. `gpu` is the driver under it."""

    def __init__(self, gpu):
        self.gpu = gpu

    def fill_later(self, array, value):
        """Queues a fill on the current stream, and holds it back. Returns what lets it run."""
        go = self.gpu.hold(self.handle())
        self.gpu.stack.callback(go)
        self.fill(array, value)
        return go


class Torch(Framework):
    def __init__(self, gpu):
        import torch

        super().__init__(gpu)
        self.torch = torch
        self.fill(self.empty(), 0)  # loading a kernel would wait for a stream that is held
        torch.cuda.synchronize()

    def empty(self):
        return self.torch.empty(NBYTES, dtype=self.torch.uint8, device="cuda")

    def fill(self, array, value):
        array.fill_(value)

    def stream(self):
        return self.torch.cuda.current_stream()

    def handle(self):
        return self.stream().cuda_stream

    def side_stream(self):
        return self.torch.cuda.stream(self.torch.cuda.Stream())

    def events(self):
        events = [self.torch.cuda.Event(), self.torch.Event("cuda")]
        for event in events:
            event.record()
        return events


class Cupy(Framework):
    def __init__(self, gpu):
        import cupy

        super().__init__(gpu)
        self.cupy = cupy
        self.fill(self.empty(), 1)
        cupy.cuda.Device().synchronize()

    def empty(self):
        return self.cupy.empty(NBYTES, "u1")

    def fill(self, array, value):
        array.fill(value)

    def stream(self):
        return self.cupy.cuda.get_current_stream()

    def handle(self):
        return self.stream().ptr

    def side_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def events(self):
        return [self.stream().record()]


class Imitation(Framework):
    """The stand-ins run no kernels, so a fill takes place just before its stream goes on."""

    def __init__(self, gpu):
        super().__init__(gpu)
        self.local, self.started = threading.local(), True
        # New classes each time, since a class is taken to belong to one vendor for good.
        self.Stream = type("Stream", (types.SimpleNamespace,), {"__module__": self.home})
        self.Event = type("Event", (types.SimpleNamespace,), {"__module__": self.home})
        patch = gpu.stack.enter_context(pytest.MonkeyPatch.context())
        for name, imitation in self.modules().items():
            patch.setitem(sys.modules, name, imitation)

    def fill(self, array, value):
        pass

    def fill_later(self, array, value):
        address, go, once = extent(array)[0], self.gpu.hold(self.handle()), iter([True])

        def fill_and_go():
            if next(once, False):
                self.gpu.poke(address, value)
                go()

        self.gpu.stack.callback(fill_and_go)
        return fill_and_go

    def handle(self):
        return getattr(self.local, "handle", 0)

    @contextlib.contextmanager
    def side_stream(self):
        before, self.local.handle = self.handle(), int(self.gpu.new_stream())
        try:
            yield
        finally:
            self.local.handle = before


def module(name, **members):
    made = types.ModuleType(name)
    vars(made).update(members)
    return made


class Storage:
    def __init__(self, address, device):
        self.data_ptr, self.nbytes = lambda: address, lambda: NBYTES
        self.device = types.SimpleNamespace(type="cuda", index=device)


class Tensor:
    __torch_dispatch__ = layout = dtype = None
    is_nested, shape = False, (NBYTES,)

    def __init__(self, storage):
        self.untyped_storage, self.device = lambda: storage, storage.device
        self.element_size, self.stride, self.storage_offset = lambda: 1, lambda: (1,), lambda: 0
        self.is_conj = self.is_neg = lambda: False


class ImitationTorch(Imitation):
    home = "torch.cuda.streams"

    def modules(self):
        calls = {"is_initialized": lambda: self.started, "current_stream": self.stream}
        version = module("version", hip=self.gpu.name == "hip")
        members = {"Tensor": Tensor, "UntypedStorage": Storage, "strided": None}
        return {"torch": module("torch", cuda=module("cuda", **calls), version=version, **members)}

    def empty(self, device=0):
        return Tensor(Storage(self.gpu.allocate(), device))

    def stream(self, device=0):
        assert self.started, "asking for a stream starts torch"
        return self.Stream(cuda_stream=self.handle(), device_index=device)

    def events(self):
        return [self.Event(cuda_event=int(self.gpu.record(self.handle())))]


class CupyArray:
    dtype, itemsize, size, shape, strides = np.dtype("u1"), 1, NBYTES, (NBYTES,), (1,)
    _c_contiguous = True

    def __init__(self, address, device):
        memory = types.SimpleNamespace(ptr=address, size=NBYTES)
        self.data = types.SimpleNamespace(ptr=address, mem=memory, device_id=device)


class ImitationCupy(Imitation):
    home = "cupy.cuda.stream"

    def modules(self):
        runtime = module("runtime", is_hip=self.gpu.name == "hip")
        calls = module("cuda", runtime=runtime, get_current_stream=self.stream)
        return {"cupy": module("cupy", cuda=calls, ndarray=CupyArray)}

    def empty(self, device=0):
        return CupyArray(self.gpu.allocate(), device)

    def stream(self, device=0):
        return self.Stream(ptr=self.handle(), device_id=-1)

    def events(self):
        return [self.Event(ptr=int(self.gpu.record(self.handle())))]
