"""Checks that `registry` can be imported, and tries the registrars that need no arguments."""

import contextlib
import importlib.machinery
import importlib.util
import mmap
import os
from collections.abc import Iterator
from typing import Any

import memtype
from memtype import Cache, MemType, UnavailableError

HOST = ("io_uring", "mlock")


def _hidden_by(spec: importlib.machinery.ModuleSpec | None) -> str | None:
    """A sentence for the user if `spec` is a module named `registry` other than ours."""
    if spec is None or spec.origin is None:  # a folder with no __init__.py hides nothing
        return None
    folder = os.path.dirname(spec.origin)
    is_package = spec.submodule_search_locations is not None
    if is_package and os.path.exists(os.path.join(folder, "registrars", "_io_uring.py")):
        return None
    culprit = folder if is_package else spec.origin
    return f"{culprit} hides memtype's `registry` package, so rename it or move it elsewhere."


def require_our_registry() -> None:
    """Raises UnavailableError if `import registry` would find another module. Imports nothing."""
    if sentence := _hidden_by(importlib.util.find_spec("registry")):
        raise UnavailableError(sentence)


def hidden_in(folder: str) -> str | None:
    """A sentence for the user if a script in `folder` could not import our `registry`."""
    return _hidden_by(importlib.machinery.PathFinder.find_spec("registry", [folder]))


@contextlib.contextmanager
def working(name: str) -> Iterator[Any]:
    """The named registrar, once it has registered a page. Raises MemtypeError if it cannot."""
    from registry import Registry
    from registry.registrars import GpuHost, IoUring, Mlock

    with contextlib.ExitStack() as stack:
        try:
            registrar: Any = {"io_uring": IoUring, "mlock": Mlock, "gpu_host": GpuHost}[name]()
        except OSError as error:
            raise UnavailableError(str(error)) from None
        if hasattr(registrar, "close"):
            stack.callback(registrar.close)
        with (
            mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page,
            Cache(drivers=[], sources=[], name="trial") as cache,
            Registry(registrar, cache=cache, name="trial") as registry,
        ):
            cache.record(*memtype.extent(page), MemType.HOST)
            registry.acquire(*memtype.extent(page)).release()
        yield registrar
