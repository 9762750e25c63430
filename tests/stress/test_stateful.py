"""A cache, its sources, a registry and a heap, against a model of which pages are where.

The model gives every page a number, and a new one whenever the page is replaced. The registrar
notes the numbers that it pins, as a NIC holds the pages themselves. A second thread makes hits
all the while.
"""

import contextlib
import ctypes
import dataclasses
import itertools
import mmap
import socket
import threading
import time
import weakref

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from memtype import Cache, MemType, Origin
from memtype.heap import Heap, receive, send
from registry import Access, RegistrationError, Registry
from tests.fakes import FAR, FakeRegistrar, FakeSource, MiB, StampedDriver
from tests.helpers import FULL, PAGE, libc, map_pages, unmap

PAGES, CHUNK = 8, 2
PAGE_NUMBER = st.integers(0, PAGES - 1)
AREA = st.sampled_from(["host", "device", "recorded"])
SPAN = st.tuples(AREA, PAGE_NUMBER, st.integers(1, PAGES))
ELSEWHERE = FAR + 128 * MiB
ANY = st.integers(0, 99)
TYPES = {"host": MemType.HOST, "device": MemType.DEVICE, "recorded": MemType.MANAGED}


@dataclasses.dataclass
class Held:
    """A lease or a guard, and the pages that were under it."""

    thing: object
    address: int
    nbytes: int
    pages: dict
    vouched: bool = True
    remote: bool = False
    invalidated: bool = False


class Model(RuleBasedStateMachine):
    def __init__(self, host_source):
        super().__init__()
        self.host_source, self.stack = host_source, contextlib.ExitStack()
        self.serials, self.pages, self.pinned = itertools.count(1), {}, {}
        self.leases, self.guards, self.buffers, self.keeps = [], [], [], []
        self.arrays, self.ended, self.done = {}, set(), threading.Event()

    @initialize(watched=st.booleans(), max_ranges=st.sampled_from([4, 1000]), limit=ANY)
    def start(self, watched, max_ranges, limit):
        self.driver, self.source, self.registrar = StampedDriver(), FakeSource(), FakeRegistrar()
        self.watched, self.limit = watched, limit % 8
        sources = [self.source] * watched + [self.host_source] * bool(self.host_source)
        enter = self.stack.enter_context
        fence = map_pages((PAGES + 2) * PAGE, prot=0)
        self.stack.callback(unmap, fence, (PAGES + 2) * PAGE)
        self.cache = enter(Cache([self.driver, "host"], sources, max_ranges))
        self.heap = enter(Heap("host", chunk_size=2 * MiB, reserve=64 * MiB, cache=self.cache))
        self.registry = enter(
            Registry(self.registrar, self.cache, max_regions=self.limit, on_register=self.note)
        )
        self.bases = {"host": fence + PAGE, "device": FAR, "recorded": FAR + 64 * MiB}
        for area, page in itertools.product(self.bases, range(0, PAGES, CHUNK)):
            self.replace(area, page)
        for page in range(1, PAGES, CHUNK):
            self.replace("host", page)
            self.replace("recorded", page)
        self.cache.record(ELSEWHERE, PAGE, MemType.HOST)
        self.other = enter(self.registry.acquire(ELSEWHERE, PAGE))
        self.registrar.before_deregister = self.deregister_slowly
        (thread := threading.Thread(target=self.make_hits)).start()
        self.stack.callback(thread.join)
        self.stack.callback(self.done.set)

    def make_hits(self):
        while not self.done.wait(1e-4):
            self.registry.acquire(ELSEWHERE, PAGE).release()

    def deregister_slowly(self, handle):
        time.sleep(0)  # lets the other thread run
        if handle in self.arrays and self.arrays[handle]() is None:
            self.registrar.faults.append("a key has outlived its buffer")
        self.ended.add(handle)

    def open_handles(self):
        """Those whose deregistration has not returned."""
        return set(range(1, len(self.registrar.log) + 1)) - self.ended

    def held_handles(self):
        return {self.other.handle, *(held.thing.handle for held in self.leases)}

    def idle_in(self, address, nbytes):
        ranges = {handle: self.registrar.log[handle - 1] for handle in self.open_handles()}
        return {
            handle
            for handle, (start, size, _) in ranges.items()
            if start < address + nbytes and address < start + size
        } - self.held_handles()

    def note(self, region):
        self.pinned[region.region_id] = self.under(region.address, region.nbytes)

    def under(self, address, nbytes):
        pages = range(address - address % PAGE, address + nbytes, PAGE)
        return {page: self.pages.get(page) for page in pages}

    def unguarded(self):
        """Uses the cache's stats: the registry's would drop dead regions before a hit does."""
        return sum(n for why, n in self.cache.stats().uncached.items() if "no guard" in why)

    def locate(self, span):
        area, page, count = span
        return self.bases[area] + page * PAGE + 8, min(count, PAGES - page) * PAGE - 16

    def extent_of(self, area, page):
        count = CHUNK if area == "device" else 1
        return self.bases[area] + (page - page % count) * PAGE, count * PAGE

    # Memory changes

    @rule(area=AREA, page=PAGE_NUMBER)
    def free(self, area, page):
        address, nbytes = self.extent_of(area, page)
        if self.pages.get(address) is None:
            return
        if area == "host":  # not munmap, or another mapping could take the address
            libc.madvise(address, nbytes, mmap.MADV_DONTNEED)
            self.pages[address] = next(self.serials)
        elif area == "device":
            self.driver.free(address)
            if self.watched and self.source.events.live:
                self.source.events.freed(address, nbytes)
        else:
            self.cache.forget(address, nbytes)
        if area != "host":
            self.pages.update(dict.fromkeys(range(address, address + nbytes, PAGE)))

    @rule(area=AREA, page=PAGE_NUMBER)
    def replace(self, area, page):
        address, nbytes = self.extent_of(area, page)
        if area == "host":
            map_pages(nbytes, at=address)
        else:
            self.free(area, page)
        if area == "device":
            self.driver.allocate(address, nbytes, origin=Origin.VMM)
        elif area == "recorded":
            self.cache.record(address, nbytes, MemType.MANAGED)
        self.pages.update({at: next(self.serials) for at in range(address, address + nbytes, PAGE)})

    @precondition(lambda self: self.watched and len(self.pinned) > 6)
    @rule()
    def source_fails(self):
        self.source.events.failed("the test says so")
        for held in self.leases:  # nobody can tell any more whether their pages have stayed
            held.invalidated |= self.bases["device"] <= held.address < self.bases["recorded"]

    # Queries

    @rule(span=SPAN)
    def detect(self, span):
        address, nbytes = self.locate(span)
        whole = all(self.under(address, nbytes).values())
        expected = TYPES[span[0]] if whole else MemType.UNKNOWN
        assert self.cache.detect(address, nbytes).type is expected

    @rule(span=SPAN)
    def guard(self, span):
        address, nbytes = self.locate(span)
        pages, guard = self.under(address, nbytes), self.cache.guard(address, nbytes)
        if not all(pages.values()) or (span[0] == "host" and not self.host_source):
            assert guard is None
        elif guard is not None:
            self.guards.append(Held(guard, address, nbytes, pages))
        else:
            assert span[0] == "device" and self.watched  # the entry was evicted at once

    @rule(span=SPAN, remote=st.booleans(), hold=st.booleans())
    def acquire(self, span, remote, hold):
        address, nbytes = self.locate(span)
        pages, access = self.under(address, nbytes), Access.REMOTE_READ if remote else None
        if not all(pages.values()):
            with pytest.raises(RegistrationError, match="UNKNOWN"):
                self.registry.acquire(address, nbytes, access=access)
            return
        unguarded = self.unguarded()
        lease = self.registry.acquire(address, nbytes, access=access)
        self.leases.append(
            Held(lease, address, nbytes, pages, self.unguarded() == unguarded, remote)
        )
        assert lease.info.type is TYPES[span[0]]
        assert pages.items() <= self.pinned[lease.region_id].items()
        assert self.registrar.live[lease.handle][0] + lease.offset == address
        if remote:
            assert self.pinned[lease.region_id] == pages
        if not hold:
            self.release(-1)

    @rule(area=AREA, page=PAGE_NUMBER, changed=PAGE_NUMBER)
    def acquire_on_both_sides_of_a_change(self, area, page, changed):
        self.acquire((area, page, PAGES), remote=False, hold=False)
        self.replace(area, changed)
        self.acquire((area, page, PAGES), remote=False, hold=False)

    @precondition(lambda self: self.leases)
    @rule(which=ANY)
    def release(self, which):
        held = self.leases.pop(which % len(self.leases))
        held.thing.release()
        if held.remote and not self.keeps and held.thing.handle not in self.held_handles():
            assert held.thing.handle not in self.open_handles()

    @rule(page=PAGE_NUMBER, count=st.integers(1, PAGES))
    def keep(self, page, count):
        self.keeps.append(self.registry.keep(*self.locate(("recorded", page, count))))

    @precondition(lambda self: self.keeps)
    @rule()
    def end_a_keep(self):
        self.keeps.pop(0).release()

    @rule(span=SPAN)
    def invalidate(self, span):
        address, nbytes = self.locate(span)
        before = self.idle_in(address, nbytes)
        self.registry.invalidate(address, nbytes)
        assert not before & self.open_handles()
        for held in self.leases:
            if held.address < address + nbytes and address < held.address + held.nbytes:
                assert not held.thing.valid
            held.invalidated |= not held.thing.valid

    @rule()
    def flush(self):
        self.registry.flush()
        assert self.open_handles() == self.held_handles()

    @rule(how=st.sampled_from(["acquire", "publish", "acquire_many"]), drop=st.booleans())
    def offer_an_array(self, how, drop):
        """The lease is the array's only holder, and is released or dropped."""
        array, method = np.zeros(64, np.uint8), getattr(self.registry, how)
        held = method([array] if how == "acquire_many" else array, access=Access.REMOTE_READ)
        handle = (held[0] if how == "acquire_many" else held).handle
        self.arrays[handle] = weakref.ref(array)
        del array
        if drop:
            with pytest.warns(ResourceWarning):
                del held
        else:
            held.release()
            assert handle not in self.open_handles()

    # The heap

    @rule(nbytes=st.sampled_from([8, 5000, 3 * MiB]), how=st.sampled_from(["own", "sent", "lent"]))
    def allocate(self, nbytes, how):
        """Keeps a buffer, an import of it, or only a lease on it: each must hold the bytes."""
        if len(self.buffers) >= 6:
            return
        buffer, mark = self.heap.alloc(nbytes), next(self.serials).to_bytes(8)
        memoryview(buffer)[:8] = mark
        address = buffer.address
        if how == "sent":
            here, there = socket.socketpair()
            with here, there:
                send(here, buffer, cache=self.cache)
                buffer = receive(there, cache=self.cache)
        assert self.cache.detect(buffer).imported is (how == "sent")
        with self.registry.acquire(buffer) as lease:
            assert lease.valid and lease.handle in self.registrar.live
        self.buffers.append((buffer, address, mark))
        if how == "lent":
            lease = self.registry.acquire(buffer)
            self.leases.append(Held(lease, address, 0, {}))
            self.buffers[-1] = (lease, address, mark)

    @precondition(lambda self: self.buffers)
    @rule(which=ANY)
    def drop_a_buffer(self, which):
        self.buffers.pop(which % len(self.buffers))

    @rule()
    def trim(self):
        self.heap.trim()

    # Invariants

    @invariant()
    def nothing_valid_has_lost_its_pages(self):
        for held in self.guards[-8:] + self.leases:
            if held.vouched and held.pages and held.pages != self.under(held.address, held.nbytes):
                assert not held.thing.valid

    @invariant()
    def no_lease_ends_while_its_pages_stay(self):
        for held in self.leases:
            if not held.invalidated and held.pages == self.under(held.address, held.nbytes):
                assert held.thing.valid

    @invariant()
    def held_regions_stay_registered_and_idle_ones_are_limited(self):
        assert self.held_handles() <= set(self.registrar.live) and not self.registrar.faults
        idle = set(self.registrar.live) - self.held_handles() - set(self.arrays)
        assert len(idle) <= self.limit or self.keeps

    @invariant()
    def buffers_keep_their_bytes(self):
        for holder, address, mark in self.buffers:
            if not hasattr(holder, "region_id") or any(holder is x.thing for x in self.leases):
                assert ctypes.string_at(address, 8) == mark

    def teardown(self):
        for held in self.leases:
            held.thing.release()
        self.buffers.clear()
        self.stack.close()
        if hasattr(self, "registrar"):
            assert (self.registrar.live, self.registrar.faults) == ({}, [])


@pytest.mark.parametrize("host_source", ["auto", "userfaultfd", None])
def test_against_a_model(host_source, request):
    if host_source == "userfaultfd":
        request.getfixturevalue("userfaultfd")
    steps = settings(max_examples=200 if FULL else 50, stateful_step_count=50)
    run_state_machine_as_test(lambda: Model(host_source), settings=steps)
