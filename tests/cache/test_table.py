"""The table alone: record, forget, lookup and ranges."""

import ctypes
import pickle
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sortedcontainers import SortedDict

from memtype import Cache, Capability, MemInfo, MemType, MemtypeError, Origin

HOST, PINNED, DEVICE = MemType.HOST, MemType.PINNED, MemType.DEVICE
TOP = 1 << 64


def bounds(cache):
    return [(info.base, info.base + info.size) for info in cache.ranges()]


class Model(SortedDict):
    """start -> (end, device)"""

    def forget(self, start, end):
        before = self.bisect_right(start)
        for key in list(self.irange(self.keys()[before - 1] if before else start, end - 1)):
            old_end, device = self[key]
            if old_end > start:
                del self[key]
                if key < start:
                    self[key] = (start, device)
                if old_end > end:
                    self[end] = (old_end, device)

    def lookup(self, start, end):
        before = self.bisect_right(start)
        if not before:
            return None
        base, (reach, device) = self.peekitem(before - 1)
        while start < reach < end and self.get(reach, (0, None))[1] == device:
            reach = self[reach][0]
        return (base, reach - base, device) if end <= reach else None


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(
    ("base", "room", "longest"),
    [(0, 2000, 40), (1 << 40, 1 << 24, 2000), (1 << 44, 1 << 36, 1 << 22), (TOP - 5000, 5000, 30)],
)
def test_against_a_model(bare, seed, base, room, longest):
    """The table grows to several levels, shrinks to nothing, and grows again."""
    rng, model = random.Random(seed), Model()
    for step in range(12_000):
        growing = step // 4000 != 1
        start = base + rng.randrange(room)
        length = rng.randint(1, longest if growing or step % 4 else max(room // 200, 1))
        end = min(start + length, base + room)
        if rng.random() < (0.8 if growing else 0.05):
            device = rng.randrange(2)
            bare.record(start, end - start, DEVICE, device=device)
            model.forget(start, end)
            model[start] = (end, device)
        else:
            bare.forget(start, end - start)
            model.forget(start, end)
        near = model.keys()[rng.randrange(len(model))] if model and step % 2 else start
        start = min(max(near + rng.randint(-2, longest // 4), 0), TOP - 1)
        end = min(start + rng.randint(1, longest // 8), TOP)
        found, detected = bare.lookup(start, end - start), bare.detect(start, end - start)
        assert (found and (found.base, found.size, found.device)) == model.lookup(start, end)
        assert detected == found if found else detected.type is MemType.UNKNOWN
        if step % 500 == 0:
            assert bounds(bare) == [(key, value[0]) for key, value in model.items()]
    bare.forget(0, TOP - 1)
    bare.forget(TOP - 1, 1)
    assert bare.ranges() == [] and bare.stats().ranges == 0


@pytest.mark.parametrize("order", [1, -1])
def test_rising_and_falling_addresses(bare, order):
    starts = list(range(0, 200_000, 10))[::order]
    for start in starts:
        bare.record(start, 5, HOST)
    assert all(bare.detect(start + 4, 1).base == start for start in starts)
    assert not any(bare.lookup(start + 5) for start in starts)
    for start in starts[:-1]:
        bare.forget(start, 5)
    assert bounds(bare) == [(starts[-1], starts[-1] + 5)]


def test_record_replaces_and_neighbours_stay_apart(bare):
    #  [==========)  then  [==)  gives  [==)[==)[====)
    bare.record(100, 100, DEVICE, device=0)
    bare.record(120, 20, PINNED, imported=True)
    bare.record(200, 10, DEVICE, device=0)
    assert bounds(bare) == [(100, 120), (120, 140), (140, 200), (200, 210)]
    assert bare.detect(120, 20) == MemInfo(PINNED, 120, 20, imported=True)
    assert bare.detect(199, 2) == MemInfo(DEVICE, 140, 70, device=0, imported=False)
    assert bare.lookup(119, 2) is None
    assert "DEVICE (0) and PINNED" in bare.detect(119, 2).reason


def test_a_merged_answer_keeps_only_what_its_parts_share(bare):
    both, one = Capability.RDMA | Capability.DMA_BUF, Capability.RDMA
    bare.record(10, 10, MemInfo(DEVICE, origin=Origin.VMM, capabilities=both, imported=True))
    bare.record(20, 10, MemInfo(DEVICE, origin=Origin.VMM, capabilities=one, imported=False))
    assert bare.detect(15, 10) == MemInfo(DEVICE, 10, 20, origin=Origin.VMM, capabilities=one)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [(Capability.CPU_ACCESS, HOST), (Capability(0), MemType.UNKNOWN), (None, MemType.UNKNOWN)],
)
def test_host_beside_pinned(bare, capabilities, expected):
    bare.record(10, 10, HOST)
    bare.record(20, 10, MemInfo(PINNED, backend="cuda", capabilities=capabilities))
    assert bare.detect(15, 10).type is expected


def test_nothing_is_recorded_or_forgotten_in_0_bytes(bare):
    bare.record(10, 10, HOST)
    bare.record(15, 0, DEVICE)
    bare.forget(15, 0)
    assert bounds(bare) == [(10, 20)]


class ExportedInteger(np.uint64):
    """An integer that offers DLPack, as every scalar does since numpy 2.6."""

    def __dlpack__(self, **options):
        return np.array(self).__dlpack__(**options)


def test_the_forms_of_an_address(bare):
    bare.record(ctypes.c_void_p(4096), np.int64(1), DEVICE)
    for address in (4096, ctypes.c_void_p(4096), np.uint64(4096), ExportedInteger(4096)):
        assert bare.detect(address, nbytes=1).type is DEVICE
    with pytest.raises(TypeError, match="pass an array alone"):
        bare.detect(np.array(4096), nbytes=1)
    assert bare.detect(4096).type is DEVICE
    cuda = pytest.importorskip("cuda.bindings.driver")
    assert bare.detect(cuda.CUdeviceptr(4096), 1).type is DEVICE


@pytest.mark.parametrize(
    ("address", "nbytes", "error"),
    [
        (-1, 1, ValueError),
        (10, -1, ValueError),
        (TOP, 1, ValueError),
        (TOP - 1, 2, ValueError),
        (10, TOP, ValueError),
        pytest.param(10**5000, 1, ValueError, id="huge"),
        (10.0, 1, TypeError),
        (10, 1.0, TypeError),
        ("10", 1, TypeError),
        (True, 1, TypeError),
        (None, 1, TypeError),
        (np.array(10), 1, TypeError),
    ],
)
def test_bad_ranges_change_nothing(bare, address, nbytes, error):
    bare.record(0, 100, HOST)
    before = bare.stats(), bare.ranges()
    for call in (bare.detect, bare.lookup, bare.forget, bare.guard):
        with pytest.raises(error):
            call(address, nbytes)
    with pytest.raises(error):
        bare.record(address, nbytes, DEVICE)
    with pytest.raises(error):
        bare.detect(address, nbytes, hint=DEVICE)
    assert (bare.stats(), bare.ranges()) == before


@pytest.mark.parametrize(
    "fields", [{"type": "DEVICE"}, {"type": 3}, {"device": -1}, {"device": 1.0}, {"imported": "no"}]
)
def test_bad_fields(bare, fields):
    with pytest.raises((TypeError, ValueError), match=next(iter(fields))):
        bare.record(10, 10, **{"type": DEVICE} | fields)
    assert bare.ranges() == []


def test_meminfo_is_a_value():
    info = MemInfo(DEVICE, 4096, 16, backend="cuda", device=1, capabilities=Capability.RDMA)
    assert eval(repr(info)) == pickle.loads(pickle.dumps(info)) == info != info.replace(device=2)
    assert len({info, info.replace()}) == 1
    with pytest.raises(AttributeError):
        info.type = HOST


def test_a_closed_cache(bare):
    bare.record(10, 10, HOST)
    bare.detect(10, 1)
    guard = bare.guard(10, 10)
    bare.close()
    bare.close()
    for call in (bare.detect, bare.lookup, bare.guard, lambda *at: bare.detect(*at, hint=HOST)):
        with pytest.raises(MemtypeError, match="closed"):
            call(10, 1)
    assert not guard.valid and bare.stats().hits == 1


def test_a_hit_runs_no_python_and_leaks_no_reference(bare):
    bare.record(1 << 40, 10, DEVICE)
    frames = []
    sys.setprofile(lambda frame, event, _: frames.append(frame) if event == "call" else None)
    info = bare.detect(1 << 40, 10)
    sys.setprofile(None)
    before = sys.getrefcount(info)
    for _ in range(100):
        assert bare.detect(1 << 40, 10) is info
    assert frames == [] and sys.getrefcount(info) == before


def test_threads_get_right_answers_and_exact_counts():
    cache = Cache(drivers=[], sources=[])

    def work(thread):
        for i in range(3000):
            address = (thread << 30) + i % 50 * 4096
            cache.record(address, 100, DEVICE, device=thread)
            assert cache.detect(address, 100).device == thread
            assert cache.detect(address, 100, hint=HOST).type is HOST
            cache.forget(address, 100)
            assert cache.detect(address, 100).type is MemType.UNKNOWN

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    counts = cache.stats().as_dict()
    names = ("hits", "misses", "hints", "unknown", "allocations", "frees")
    assert {counts[name] for name in names} == {24_000}
