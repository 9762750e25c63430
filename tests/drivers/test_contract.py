"""What every GPU driver must do, for every kind of memory that its rig can make."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype import Cache, MemType, Origin
from memtype._vendors import VENDORS
from tests.drivers import rigs
from tests.drivers.walk import host_buffer, walk
from tests.standins.cuda import has_real_gpu

RIGS = rigs.discover()
every_rig = pytest.mark.parametrize("rig", RIGS, ids=lambda rig: rig.BACKEND)
every_kind = pytest.mark.parametrize(
    ("rig", "kind"),
    [pytest.param(rig, kind, id=f"{rig.BACKEND}-{kind}") for rig in RIGS for kind in rig.KINDS],
)


@pytest.fixture
def session(rig):
    with rig.session() as made:
        yield made


@pytest.fixture
def driver(rig, session):
    return VENDORS[rig.BACKEND].load("driver").load()


@pytest.fixture
def cache(rig, session):
    with Cache(drivers=[rig.BACKEND, "host"], sources=[]) as made:
        yield made


@pytest.fixture
def buffer(session, kind):
    made = session.allocate(kind, 5000)
    yield made
    made.free()


@every_kind
@pytest.mark.parametrize("nbytes", [1000, 2 << 20, (3 << 20) + 8, 32 << 20, 80 << 20])
def test_a_query_describes_one_allocation(rig, kind, session, driver, nbytes):
    expected = rig.KINDS[kind]
    address, nbytes, free = session.allocate(kind, nbytes)
    answers = [driver.query(at) for at in (address, address + nbytes // 2, address + nbytes - 1)]
    truth = session.truth(address)
    free()
    for info in answers:
        assert (info.type, info.device) == truth
        assert (info.type, info.backend) == (expected.type, rig.BACKEND)
        assert (info.base, info.size) == (address, nbytes)
        assert info.origin == expected.origin
        assert info.capabilities & (expected.has | expected.lacks) == expected.has
        assert info.imported in (expected.imported, None)


@every_kind
def test_a_stamp_lasts_as_long_as_its_allocation(kind, session, driver):
    seen = set()
    for _ in range(3):
        address, nbytes, free = session.allocate(kind, 5000)
        stamp = driver.stamp(address)
        assert stamp and stamp not in seen
        assert driver.stamp(address + nbytes - 1) == stamp
        seen.add(stamp)
        free()
        assert driver.stamp(address) == 0
        assert driver.query(address) is None


@every_rig
def test_other_memory_is_not_claimed(driver):
    host = host_buffer(4096)
    for address in (host.address, 0, 1, 1 << 63, (1 << 64) - 1):
        assert driver.query(address) is None
        assert driver.stamp(address) == 0


@every_kind
def test_every_route_gives_the_same_answer(rig, buffer, driver, cache):
    """`cache` is made before the buffer. `late` is made after, and asked with no GPU context."""
    direct = driver.query(buffer.address)
    with Cache(drivers=[rig.BACKEND], sources=[]) as late, ThreadPoolExecutor(1) as thread:
        answers = [thread.submit(late.detect, buffer.address, buffer.nbytes).result()]
    answers += [cache.detect(buffer.address, buffer.nbytes) for _ in range(2)]
    assert answers == [direct] * 3
    stats = cache.stats()
    assert (stats.misses, stats.hits) == (1, 1)
    assert stats.checks >= 1


@every_kind
def test_freed_memory_is_not_answered_from_the_table(rig, kind, session, cache):
    address, nbytes, free = session.allocate(kind, 5000)
    assert cache.detect(address, nbytes).type is rig.KINDS[kind].type
    free()
    assert cache.detect(address, nbytes).type in (MemType.UNKNOWN, MemType.HOST)


@every_kind
def test_a_guard_ends_with_the_allocation(rig, kind, session, cache):
    first = session.allocate(kind, 5000)
    guard = cache.guard(first.address, first.nbytes)
    if rig.KINDS[kind].origin is Origin.REGISTERED:
        first.free()
        assert guard is None  # the pages can be replaced under the same stamp
        return
    assert guard.valid
    first.free()
    second = session.allocate(kind, 5000)  # as a rule, at the same address
    try:
        assert not guard.valid
        assert cache.guard(second.address, second.nbytes).valid
        assert not guard.valid
    finally:
        second.free()


@every_rig
def test_pinning_a_part_of_a_known_host_buffer(session, cache):
    start, nbytes, _ = host = host_buffer(1 << 16)
    assert cache.detect(start, nbytes).type is MemType.HOST
    pin = session.pin(start + 100, 5000)
    assert cache.detect(start + 100, 5000).type is MemType.PINNED
    assert cache.detect(start + 5099, 1).type is MemType.PINNED
    for address, size in [(start + 99, 1), (start + 5100, 1), (start + 100, 5001), (start, nbytes)]:
        assert cache.detect(address, size).type is MemType.HOST
    pin.free()
    assert cache.detect(start + 100, 5000).type is MemType.HOST
    host.free()


@every_rig
@pytest.mark.slow
@pytest.mark.parametrize("threads", [1, 8])
def test_random_steps_agree_with_the_driver(rig, cache, threads):
    real = rig.BACKEND == "cuda" and has_real_gpu()
    counts = walk(cache, rig, 100_000 if real else 10_000, threads)
    stats = cache.stats()
    print(counts, stats)
    assert stats.hits > stats.misses
    assert stats.stale
