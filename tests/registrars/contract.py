"""What every registrar must do. A test module subclasses `Contract` and gives it a `wire`.

A wire has a `registrar`, `send(lease)`, which returns the bytes that went through the lease's
registration, and `holds(address, nbytes)`: whether the back end itself still has anything there.
"""

import contextlib
import ctypes
import itertools
import mmap
import os
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import MemInfo, MemType
from registry import Access, RegistrationError, Registry
from tests.helpers import PAGE, libc, map_pages, memfd_create
from tests.registrars.memory import REPLACEMENTS, Pages


def contents(lease):
    return ctypes.string_at(lease.address, lease.nbytes)


def scramble(pages):
    ctypes.memmove(pages.address, random.Random(0).randbytes(pages.nbytes), pages.nbytes)


@contextlib.contextmanager
def at_line(number, interruption):
    """Runs `interruption` before line `number` of those that the registrars execute.

    A finalizer or signal handler could do the same. A line that runs again is not counted again.
    Yields a list that is filled once `interruption` has run.
    """
    lines, reached = set(), []

    def trace(frame, event, _):
        if "registry/registrars" not in frame.f_code.co_filename:
            return None
        lines.add((frame.f_code, frame.f_lineno))
        if len(lines) > number and not reached:
            reached.append(True)
            interruption()
        return trace

    sys.settrace(trace)
    try:
        yield reached
    finally:
        sys.settrace(None)


def interrupted(number, error, work):
    """Raises `error` at the nth point in the registrar where a signal handler can: as a function
    begins, or a C call returns. False if there were fewer."""
    points = itertools.count()

    def profile(frame, event, _):
        inside = "registry/registrars" in frame.f_code.co_filename
        if inside and event in ("call", "c_return") and next(points) == number:
            raise error

    sys.setprofile(profile)
    try:
        work()
    except error:
        return True
    finally:
        sys.setprofile(None)
    return next(points) > number


class Contract:
    replacements = REPLACEMENTS

    @pytest.fixture
    def reg(self, wire, cache, pages):
        with Registry(wire.registrar, cache=cache) as reg:
            yield reg
        stats = reg.stats()
        assert stats.deregistrations == stats.registrations
        assert not wire.holds(*pages.range)

    def test_register_and_deregister_reach_the_back_end(self, wire, pages):
        assert not wire.holds(*pages.range)
        info = MemInfo(MemType.HOST)
        handle = wire.registrar.register(*pages.range, info, Access.READ | Access.WRITE)
        assert wire.holds(*pages.range)
        wire.registrar.deregister(handle)
        assert not wire.holds(*pages.range)

    def test_an_unaligned_range_carries_its_own_bytes(self, wire, reg, pages):
        scramble(pages)
        with reg.acquire(pages.address + 1001, 2 * PAGE + 7) as lease:
            assert wire.send(lease) == pages.read()[1001 : 1008 + 2 * PAGE]

    @pytest.mark.usefixtures("watched")
    def test_a_buffer_is_registered_once(self, wire, reg):
        buffer = bytearray(3 * PAGE)
        needs_a_keep = getattr(wire.registrar, "holds_owner", False)
        with reg.keep(buffer) if needs_a_keep else contextlib.nullcontext():
            for byte in range(20):
                buffer[:] = bytes([byte]) * len(buffer)
                with reg.acquire(buffer) as lease:
                    assert wire.send(lease) == buffer
        assert reg.stats().registrations == 1

    @pytest.mark.parametrize("order", [(0, 1, 2, 3), (3, 2, 1, 0), (2, 0, 3, 1)])
    def test_the_same_again_a_slice_and_a_range_over_the_end(self, wire, reg, pages, order):
        scramble(pages)
        parts = [pages.part(0, 5), pages.part(0, 5), pages.part(1, 2), pages.part(4, 8)]
        leases = [reg.acquire(*parts[index]) for index in order]
        while leases:
            for lease in leases:
                assert wire.send(lease) == contents(lease)
            leases.pop(0).release()

    def test_a_remote_region_inside_a_local_one(self, wire, reg, pages):
        scramble(pages)
        with reg.acquire(*pages.range):
            with (
                reg.acquire(*pages.part(1, 2), access=Access.REMOTE_READ),
                reg.acquire(*pages.part(5, 6)) as beyond,
            ):
                assert wire.send(beyond) == contents(beyond)
            assert wire.holds(*pages.part(1, 2))

    @pytest.mark.parametrize("replace", REPLACEMENTS)
    def test_new_pages_at_an_old_address_send_the_new_bytes(self, wire, reg, pages, replace):
        if replace not in self.replacements:
            pytest.skip("the kernel refuses this on locked pages")
        for byte in (b"x", b"y", b"z"):
            pages.fill(byte)
            with reg.acquire(*pages.range) as lease:
                assert wire.send(lease) == byte * pages.nbytes
            getattr(pages, replace)()
        assert reg.stats().registrations == 3

    def test_a_range_with_a_hole_is_refused(self, reg, pages):
        map_pages(PAGE, at=pages.address + PAGE, prot=0)
        with pytest.raises(RegistrationError):
            reg.acquire(*pages.range)
        assert reg.stats().regions == 0

    def test_shared_memory_is_registered_once_while_kept(self, wire, reg):
        shared = mmap.mmap(-1, 2 * PAGE)
        shared.write(b"s" * len(shared))
        with reg.keep(shared):
            for _ in range(5):
                with reg.acquire(shared) as lease:
                    assert wire.send(lease) == shared[:]
        assert reg.stats().registrations == 1

    def test_a_hole_punched_in_shared_memory_sends_the_new_bytes(self, wire, reg):
        file = memfd_create("shared")
        os.write(file, b"s" * 2 * PAGE)
        shared = mmap.mmap(file, 0)
        time.sleep(0.02)  # a file that has only just changed is not cached
        with reg.acquire(shared) as held:
            assert wire.send(held) == b"s" * 2 * PAGE
            os.ftruncate(file, 0)
            os.pwrite(file, b"n" * 2 * PAGE, 0)
            with reg.acquire(shared) as lease:
                assert lease.region_id != held.region_id
                assert wire.send(lease) == b"n" * 2 * PAGE
        os.close(file)

    def test_a_finalizer_may_deregister_at_any_line_of_another_call(self, wire, pages):
        registrar, info, access = wire.registrar, MemInfo(MemType.HOST), Access.READ
        for line in itertools.count():
            other = registrar.register(*pages.part(2, 6), info, access)
            with at_line(line, lambda handle=other: registrar.deregister(handle)) as reached:
                registrar.deregister(registrar.register(*pages.part(0, 4), info, access))
            if not reached:
                registrar.deregister(other)
                break
            assert not wire.holds(*pages.range)
        assert line > 5

    def test_threads_register_overlapping_ranges(self, wire, reg, pages):
        def work(seed):
            choose = random.Random(seed).randrange
            for _ in range(40):
                first = choose(7)
                reg.acquire(*pages.part(first, choose(first + 1, 9))).release()
                reg.flush()

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(work, range(4)))
        assert reg.stats().registrations > 4

    def test_eviction_reaches_the_back_end(self, wire, cache):
        buffers = [Pages(1) for _ in range(6)]
        with Registry(wire.registrar, cache=cache, max_regions=2) as reg:
            for buffer in buffers:
                with reg.acquire(*buffer.range) as lease:
                    assert wire.send(lease) == buffer.read()
            assert reg.stats().regions <= 2
        for buffer in buffers:
            assert not wire.holds(*buffer.range)
            libc.munmap(*buffer.range)

    def test_close_ends_a_live_lease(self, wire, reg, pages):
        lease = reg.acquire(*pages.range)
        reg.close()
        assert not lease.valid
        assert not wire.holds(*pages.range)
        lease.release()
