"""Events from RMM, by wrapping the memory resource of the current device.

Wrapping the resource starts CUDA. The source does not see other devices, buffers allocated before
it started, or resources that the program sets or passes later.
"""

from typing import Any

from memtype._errors import UnavailableError
from memtype._vendors.cuda.allocator_events import Adapter
from memtype.sources import Events

# C++ code may free through a resource that it does not own, so our wrappers are kept for ever.
_wrappers: list[object] = []


class _Rmm(Adapter):
    name = "rmm"
    _wrapper: Any = None

    def start(self, events: Events) -> None:
        try:
            from rmm import mr

            upstream = mr.get_current_device_resource()
        except ImportError as error:
            raise UnavailableError(
                f"RMM cannot be imported ({error}). Install it, or drop the rmm source."
            ) from None
        except RuntimeError as error:
            raise UnavailableError(f"RMM finds no GPU ({error}). Check nvidia-smi.") from None

        def allocate(nbytes: int, *stream: object) -> int:
            address: int = upstream.allocate(nbytes, *stream)
            self._allocated(address, nbytes)
            return address

        def deallocate(address: int, nbytes: int, *stream: object) -> None:
            self._freed(address, nbytes)  # report it before another thread can get the block
            upstream.deallocate(address, nbytes, *stream)

        self._events, self._mr, self._upstream = events, mr, upstream
        self._wrapper = mr.CallbackMemoryResource(allocate, deallocate)
        _wrappers.append(self._wrapper)
        mr.set_current_device_resource(self._wrapper)

    def stop(self) -> None:
        """Puts the old resource back, unless the application has set another since."""
        wrapper, self._wrapper, self._events = self._wrapper, None, None
        if wrapper is not None and self._mr.get_current_device_resource() is wrapper:
            self._mr.set_current_device_resource(self._upstream)


def load() -> _Rmm:
    """The source named "rmm"."""
    return _Rmm()
