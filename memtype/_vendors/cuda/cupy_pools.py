"""Events from CuPy's memory pools. CuPy's hooks see only the thread that installed them.

Allocators that are not a MemoryPool are not seen either.
"""

import threading
from typing import Any

from memtype._errors import UnavailableError
from memtype._vendors.cuda.allocator_events import Adapter
from memtype.sources import Events


class _Cupy(Adapter):
    name = "cupy"
    _hook: Any = None

    def start(self, events: Events) -> None:
        try:
            from cupy.cuda import MemoryHook
        except ImportError as error:
            raise UnavailableError(
                f"CuPy cannot be imported ({error}). Install it, or drop the cupy source."
            ) from None
        source = self

        class Hook(MemoryHook):  # type: ignore[misc]
            name = f"memtype-{id(source):x}"  # CuPy needs a unique name for each hook

            def malloc_postprocess(self, *, mem_ptr: int, mem_size: int, **_: object) -> None:
                source._allocated(mem_ptr, mem_size)

            def free_preprocess(self, *, mem_ptr: int, mem_size: int, **_: object) -> None:
                source._freed(mem_ptr, mem_size)

        self._events, self._hook, self._thread = events, Hook(), threading.current_thread()
        self._hook.__enter__()

    def stop(self) -> None:
        """Only the thread that installed the hook can remove it. Other threads just silence it."""
        hook, self._hook, self._events = self._hook, None, None
        if hook is not None and self._thread is threading.current_thread():
            hook.__exit__(None, None, None)


def load() -> _Cupy:
    """The source named "cupy"."""
    return _Cupy()
