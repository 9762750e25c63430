"""`memtype demo`: shows a cache and a registry on each kind of buffer that this machine has."""

import argparse
import contextlib
import mmap
import os
import socket
import time
import timeit
from collections.abc import Iterator
from typing import Any, cast

import memtype
from memtype import Cache, MemInfo, MemType, MemtypeError, _vendors, support
from memtype._report.units import duration, size
from memtype._vendors import GpuName
from memtype.cli import _mechanisms, _registrars, _ring

HELP = "detect and register real buffers, time each step, and catch a stale registration"

_BYTES = 1 << 20
_CALLS = 2000
_ROUNDS = 5
_GPU_NODES = {name: row.device_node for name, row in _vendors.VENDORS.items() if row.device_node}


def configure(parser: argparse.ArgumentParser) -> None:
    """It takes no options."""


def execute(options: argparse.Namespace) -> int:
    _registrars.require_our_registry()
    with memtype.measure() as counted:
        _detection()
        _unmapping()
        registry = _registration()
        _staleness()
    _say("\n5. What was counted\n")
    cache = counted.caches[memtype.default_cache().name]
    _say(
        f"cache: {cache.hits:,} hits, {cache.misses:,} misses, {cache.unknown} unknown, "
        f"{cache.driver_calls} driver calls, {duration(cache.slow_seconds)} in the slow path",
        "   ",
    )
    if stats := counted.registries.get(registry):
        _say(
            f"registry: {stats.hits:,} hits, {stats.misses} misses, {stats.registrations} "
            f"registrations, {stats.deregistrations} deregistrations",
            "   ",
        )
    _say("\n6. How frees are seen here\n")
    for memory, text in _mechanisms.describe(memtype.default_cache()):
        _say(text, f"   {memory:<8}")
    print("\n`memtype doctor` says what else works here.")
    print("`memtype run --check job.py` finds stale registrations in your program, unchanged.")
    return 0


def _say(text: str, indent: str = "") -> None:
    from memtype._report.render.text import wrap

    print(wrap(text, indent) if indent else text, flush=True)


def _each(statement: str, **names: object) -> float:
    """The seconds that one run of a statement takes."""
    return min(timeit.repeat(statement, globals=names, number=_CALLS, repeat=_ROUNDS)) / _CALLS


def _describe(info: MemInfo | None) -> str:
    if info is None:
        return "None"
    place = info.backend if info.device is None else f"{info.backend}:{info.device}"
    words = [info.type.name, place if info.type is not MemType.HOST else None]
    if info.origin and info.origin.name != "PLAIN" and info.type is not MemType.HOST:
        words.append(info.origin.name)
    return " ".join(filter(None, [*words, "imported" if info.imported else None]))


def _anonymous() -> mmap.mmap:
    return mmap.mmap(-1, _BYTES, flags=mmap.MAP_PRIVATE)


def _host_buffers(stack: contextlib.ExitStack) -> Iterator[tuple[str, Any]]:
    from memtype import heap

    yield "bytes", b"memtype"
    yield "anonymous mmap", stack.enter_context(_anonymous())
    with open(memtype.__file__, "rb") as file:
        mapped = stack.enter_context(mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ))
    yield "read-only file mapping", mapped
    with contextlib.suppress(ImportError):
        import numpy

        yield "numpy array, strided", numpy.zeros((2048, 2048))[::-2, ::3]
    # A small reservation, which fits under `ulimit -v`.
    own = stack.enter_context(heap.Heap("host", reserve=64 << 20, name="demo")).alloc(_BYTES)
    yield "shareable heap buffer", own
    left, right = socket.socketpair()
    with left, right:
        heap.send(left, own)
        yield "the same, over a socket", stack.enter_context(heap.receive(right))


def _gpu_buffers(stack: contextlib.ExitStack, name: str) -> Iterator[tuple[str, Any]]:
    from memtype import heap

    backend = cast(GpuName, name)  # it comes from the table of vendors
    # Record these buffers in a separate cache, so that the default cache has to ask the driver.
    aside = stack.enter_context(Cache(drivers=[], sources=[], name="aside"))
    for kind in (MemType.PINNED, MemType.DEVICE, MemType.MANAGED):
        buffer = stack.enter_context(heap.alloc(_BYTES, kind, backend=backend, cache=aside))
        yield f"{backend} {kind.name.lower()} memory", buffer
    gpu_heap = stack.enter_context(heap.Heap(backend, reserve=1 << 30, cache=aside, name=backend))
    yield f"{backend} heap buffer", gpu_heap.alloc(_BYTES)


def _detection() -> None:
    _say("1. What memory is this?  memtype.detect(buffer)\n")
    detect = memtype.detect
    gpus, notes = [], []
    for status in memtype.default_cache().status():
        if status.name in _GPU_NODES and status.active:
            gpus.append(status.name)
        elif status.name in _GPU_NODES and os.path.exists(_GPU_NODES[status.name]):
            notes.append(f"There is a GPU, but the {status.name} driver is absent: {status.reason}")
    if not gpus and not notes:
        notes.append("No GPU driver here, so no pinned, device or managed memory to show.")
    _say(f"   {'buffer':<26}{'answer':<20}{'first call':>11}{'then':>10}{'by address':>12}")
    with contextlib.ExitStack() as stack:
        groups = {"host": _host_buffers(stack)} | {gpu: _gpu_buffers(stack, gpu) for gpu in gpus}
        for group, buffers in groups.items():
            try:
                for label, buffer in buffers:
                    _show(label, buffer)
            except (MemtypeError, MemoryError, OSError) as error:
                notes.append(f"Some {group} memory is left out: {error}")
    nothing = detect(0x1000, 8)
    _say(f"   {'address 0x1000':<26}{_describe(nothing)}\n")
    _say(f"A miss never means host: {nothing.reason}", "   ")
    for note in notes:
        _say(note, "   ")


def _show(label: str, buffer: Any) -> None:
    detect = memtype.detect
    address, nbytes = memtype.extent(buffer)
    start = time.perf_counter()
    info = detect(buffer)
    first = time.perf_counter() - start
    cells = [duration(first), "-", "-"]
    if info.type is not MemType.UNKNOWN:
        cells[1] = duration(_each("detect(buffer)", detect=detect, buffer=buffer))
        cells[2] = duration(_each("detect(a, n)", detect=detect, a=address, n=nbytes))
    _say(f"   {label:<26}{_describe(info):<20}{cells[0]:>11}{cells[1]:>10}{cells[2]:>12}")


def _unmapping() -> None:
    _say("\n2. A range leaves the table when it is unmapped\n")
    cache = memtype.default_cache()
    with _anonymous() as pages:
        address, nbytes = memtype.extent(pages)
        guard = support.vouch(cache, address, nbytes)
        if isinstance(guard, str):
            _say(f"Not here: {guard}", "   ")
            return
        cache.detect(pages)
        before = cache.lookup(address), guard.valid
    after = cache.lookup(address), guard.valid
    for step, (info, valid) in ((f"mmap {size(nbytes)}", before), ("munmap", after)):
        _say(f"   {step:<13}lookup({address:#x}) is {_describe(info)}, guard.valid is {valid}")


def _registration() -> str:
    """Demonstrates the first registrar that works. Returns its registry's name, or ""."""
    from registry import Registry

    _say("\n3. Is it registered already?  with registry.acquire(buffer) as lease:\n")
    with contextlib.ExitStack() as stack:
        for name in _registrars.HOST:
            try:
                registrar = stack.enter_context(_registrars.working(name))
                registry = stack.enter_context(Registry(registrar, name=name))
                _register(registry, name)
            except MemtypeError as error:
                _say(f"{name} does not work here: {error}", "   ")
            else:
                return registry.name
    return ""


def _register(registry: Any, name: str) -> None:
    def step(pages: mmap.mmap, label: str, repeat: bool = False) -> None:
        start = time.perf_counter()
        with registry.acquire(pages) as lease:
            seconds, region = time.perf_counter() - start, lease.region_id
        if repeat:
            seconds = _each("with acquire(pages): pass", acquire=registry.acquire, pages=pages)
        _say(f"   {label:<46}{f'region {region}':<11}{duration(seconds):>10}")

    with _anonymous() as pages, contextlib.ExitStack() as kept:
        span = memtype.extent(pages)
        # Mlock's regions are cached only under a keep. Otherwise their pages would stay locked, and
        # an allocator's madvise could not give them back.
        watched = name != "mlock" and memtype.default_cache().guard(*span) is not None
        if not watched:
            kept.callback(registry.keep(pages).release)
        step(pages, f"{size(_BYTES)} registered with {name}")
        step(pages, "again: a hit" if watched else "again, under keep(): a hit", repeat=True)
    with _anonymous() as pages:
        where = "same" if memtype.extent(pages) == span else "another"
        step(pages, f"{where} address, new pages: registered anew")


def _staleness() -> None:
    from registry import Access
    from registry.registrars import IoUring

    _say("\n4. A stale registration, caught  memtype.guard(buffer).valid\n")
    with contextlib.ExitStack() as stack:
        pages = stack.enter_context(_anonymous())
        address, nbytes = memtype.extent(pages)
        if isinstance(why := support.vouch(memtype.default_cache(), address, nbytes), str):
            _say(f"Not here: {why}", "   ")
            return
        pages[:3] = b"old"
        guard = memtype.guard(pages)
        try:
            fd, send = stack.enter_context(_ring.ring())
            registrar = stack.enter_context(IoUring(fd))
            index = registrar.register(address, nbytes, memtype.detect(pages), Access.READ)
        except (MemtypeError, OSError) as error:
            _say(f"With no io_uring ({error}), there is no transfer to show.", "   ")
            index = None

        def show(step: str) -> None:
            sent = "" if index is None else f"the kernel sends {send(index, address, 3)!r}, "
            _say(f"   {step:<20}it holds {pages[:3]!r}, {sent}valid is {guard.valid}")

        show("registered once")
        pages.madvise(mmap.MADV_DONTNEED)  # as an allocator does on a free
        pages[:3] = b"new"
        show("its pages replaced")
