"""A table of rows can take one step for all. It must give what single acquires give."""

import gc
import random

import numpy as np
import pytest

from registry import Access, RegistrationError
from tests.fakes import FAR, MiB
from tests.helpers import PAGE
from tests.registry.test_regions import GPU

POOL = FAR + 8 * PAGE, 8 * PAGE
READ = Access.REMOTE_READ


def random_rows(rng):
    """Mostly inside the pool, and now and then empty or one byte outside it."""
    start, end = POOL[0], sum(POOL)
    odd = [(start - 1, 9), (end - 8, 9), (start, 0), (0, 0), (FAR, PAGE)]
    inside = [(start, 1), (end - 1, 1), POOL, (start + PAGE, PAGE), (start + 3, 2 * PAGE)]
    return [rng.choice(odd if rng.random() < 0.15 else inside) for _ in range(rng.randrange(7))]


@pytest.mark.parametrize("form", [list, lambda rows: np.array(rows, np.uint64).reshape(-1, 2)])
@pytest.mark.parametrize("way", ["local", "published", "remote"])
def test_each_row_gets_a_region_that_may_serve_it_and_one_pin(reg, registrar, way, form):
    rng, access = random.Random(way), Access.READ if way == "local" else READ
    with (reg.publish if way == "published" else reg.acquire)(*POOL, access=access):
        for _ in range(400):
            rows, before = random_rows(rng), reg.stats()
            batch = reg.acquire_many(form(rows), access=access)
            after, filled = reg.stats(), sum(nbytes > 0 for _, nbytes in rows)
            assert after.hits + after.misses - before.hits - before.misses == filled
            assert after.leases == 1 + filled
            for (address, nbytes), number in zip(rows, batch.region_ids, strict=True):
                assert bool(number) == bool(nbytes)
                if nbytes:
                    region = batch.regions[number]
                    before_it = address - region.address
                    after_it = region.nbytes - before_it - nbytes
                    assert min(before_it, after_it) >= 0
                    assert way != "remote" or max(before_it, after_it) < PAGE
            for index in rng.sample(range(len(rows)), rng.randrange(len(rows) + 1)):
                lease = batch[index]
                assert (lease.address, lease.nbytes) == rows[index]
                assert lease.region_id == batch.region_ids[index]
                if rng.random() < 0.5:
                    lease.release()
            batch.release()
            assert reg.stats().leases == 1


@pytest.mark.parametrize("bad", [(FAR, -1), (2**64 - 4, 8), (FAR, 8, 0), (FAR, 8.0)])
def test_a_bad_pair_after_good_ones_is_named(reg, bad):
    with pytest.raises((ValueError, TypeError, OverflowError)) as caught:
        reg.acquire_many([POOL, POOL, bad])
    assert "row 2" in "".join([str(caught.value), *getattr(caught.value, "__notes__", ())])
    assert reg.stats().leases == 0


def test_a_region_on_two_allocations_is_checked_for_each_row(reg, driver):
    for chunk in range(2):
        driver.allocate(GPU + chunk * MiB, MiB)
    with reg.acquire(GPU, 2 * MiB) as both:
        driver.allocate(GPU + MiB, MiB)
        with reg.acquire_many(np.array([(GPU, 9), (GPU + MiB, 9)], np.uint64)) as batch:
            assert batch.region_ids[1] != both.region_id


def test_a_row_that_ends_near_the_top_of_memory_is_not_taken_to_lie_inside(reg):
    with reg.acquire(*POOL), pytest.raises(RegistrationError):
        reg.acquire_many(np.array([POOL, (2**63 - 1, 2**63 - 1)], np.uint64))


def test_a_dropped_batch_names_its_first_row_that_is_still_held(reg):
    rows = np.array([(FAR + number * PAGE, 10 + number) for number in range(4)], np.uint64)
    reg.acquire(FAR, 4 * PAGE).release()
    batch = reg.acquire_many(rows)
    with batch[0], batch[3]:
        with pytest.warns(ResourceWarning, match=f"11 bytes at {FAR + PAGE:#x}"):
            del batch
            gc.collect()
        assert reg.stats().leases == 2
