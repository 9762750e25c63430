"""Lazy imports that are safe with fork.

A child that is forked while another thread imports a module waits for ever on that module's lock.
memtype imports many modules on first use, to keep `import memtype` quick. So a fork first waits for
those imports to finish.
"""

import contextlib
import importlib
import os
import time
from _thread import get_ident
from collections.abc import Iterator
from typing import Any

from memtype._locks import RLock

# A fork waits at most this long for imports, since an import may be waiting for the forking thread.
_PATIENCE_SECONDS = 10

_gate = RLock()
_importers: set[int] = set()


@contextlib.contextmanager
def importing() -> Iterator[None]:
    me = get_ident()
    if me in _importers:
        yield
        return
    try:
        with _gate:
            _importers.add(me)
        yield
    finally:
        _importers.discard(me)


def late(module: str) -> Any:
    with importing():
        return importlib.import_module(module)


def _before_fork() -> None:
    _gate.acquire()
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while _importers - {get_ident()} and time.monotonic() < deadline:
        time.sleep(0.001)


def _in_child() -> None:
    _importers.intersection_update({get_ident()})
    _gate.release()


os.register_at_fork(before=_before_fork, after_in_parent=_gate.release, after_in_child=_in_child)
