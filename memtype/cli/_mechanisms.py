"""Tries each kind of memory, and reports how a cache learns that it has been freed."""

import contextlib
import mmap
import time
from collections.abc import Iterator

import memtype
from memtype import Cache, MemInfo, MemtypeError, _vendors
from memtype._cache import plugins


def describe(cache: Cache) -> Iterator[tuple[str, str]]:
    """Yields each kind of memory, with a few sentences about it. Starts the cache's host source."""
    yield "host", _host(cache)
    for path in cache.stats().unheard_libraries:
        yield "library", _unheard(cache, path)
    yield "shared", _shared(cache)
    for row in cache.status():
        if row.kind == "driver" and row.active and row.name in _vendors.VENDORS:
            yield row.name, _gpu(cache, _vendors.VENDORS[row.name])


def _sources(cache: Cache) -> list[plugins.Status]:
    return [row for row in cache.status() if row.kind == "source"]


def _introduce(name: str) -> str:
    built_in = name in plugins.BUILT_IN["source"]
    note = getattr(plugins.load("source", name), "note", None) if built_in else None
    return f"The {name} source: {note}." if note else f"The {name} source."


def _account_for(sources: list[plugins.Status]) -> list[str]:
    """A sentence for each active source, then the reason why each of the others is inactive."""
    return [_introduce(row.name) for row in sources if row.active] + [
        f"Not {row.name}: {str(row.reason).rstrip('.')}." for row in sources if not row.active
    ]


def _host(cache: Cache) -> str:
    with mmap.mmap(-1, mmap.PAGESIZE, flags=mmap.MAP_PRIVATE) as page:
        # Ask for a guard on the bare address too. That may start a second source, which the report
        # should list.
        cache._vouch(*memtype.extent(page))
        guard = cache._vouch(*memtype.extent(page), page)
    of_vendors = {name for vendor in _vendors.VENDORS.values() for name in vendor.sources}
    sentences = _account_for([row for row in _sources(cache) if row.name not in of_vendors])
    if isinstance(guard, str):
        sentences = ["No source, so registrations are not cached.", *(sentences or [f"{guard}."])]
    return " ".join(sentences)


def _unheard(cache: Cache, path: str) -> str:
    watched = any(row.active and row.name == "userfaultfd" for row in _sources(cache))
    return (
        f"{path} makes its own memory system calls, which the hooks cannot hear. Arrays that own "
        "their memory are cached as usual, unless this is the process's malloc. Other host memory "
        f"is {'watched by userfaultfd' if watched else 'cached only under Registry.keep'}."
    )


class _NoDevice:
    """A registrar that does nothing. It lets us test which memory a registry would cache."""

    def register(self, address: int, nbytes: int, info: MemInfo, access: object) -> None: ...

    def deregister(self, handle: None) -> None: ...


def _shared(cache: Cache) -> str:
    from memtype.heap._fd import memfd
    from registry import Registry

    with open(memfd("memtype-trial"), "r+b") as file:
        file.truncate(mmap.PAGESIZE)
        # Let the clock tick. Before Linux 6.13, ctimes are too coarse to show a second change
        # within one tick, so a file that has only just changed is not cached.
        time.sleep(0.02)
        with (
            mmap.mmap(file.fileno(), 0) as page,
            Registry(_NoDevice(), cache=cache, name="trial") as registry,
        ):
            for _ in range(2):
                with contextlib.suppress(MemtypeError):  # the host driver may be turned off
                    registry.acquire(page).release()
            stats = registry.stats()
    if stats.hits:
        return "Shared memory and mapped files are cached; a hit checks the file with one fstat."
    return "Shared memory and mapped files are cached only under Registry.keep."


def _gpu(cache: Cache, vendor: _vendors.Vendor) -> str:
    sources = [row for row in _sources(cache) if row.name in vendor.sources]
    sentences = _account_for(sources)
    if not any(row.active for row in sources):
        sentences.insert(0, "No source, so the driver is asked each time.")
    return " ".join(sentences)
