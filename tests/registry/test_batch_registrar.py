"""A registrar that registers a batch's rows in one call, and deregisters them in one."""

import gc
import random
import threading
import weakref

import pytest

from memtype import MemType
from registry import Access, RegistrationError, Registry
from tests.fakes import FAR, FakeRegistrar, MiB
from tests.helpers import PAGE
from tests.registry.test_interruptions import (
    Signals,
    drop_interrupts_in_finalizers,  # noqa: F401
    interrupt,
)

READ = Access.REMOTE_READ
ROWS = [(FAR + 2 * number * PAGE, PAGE) for number in range(10)]


class Batching(FakeRegistrar):
    def __init__(self):
        super().__init__()
        self.calls, self.infos = [], []
        self.before_many = self.after_ending_many = lambda: None

    def register_many(self, ranges, info, access):
        self.before_many()
        self.calls.append(len(ranges))
        self.infos.append(info)
        return [self.register(*pair, info, access) for pair in ranges]

    def deregister_many(self, handles):
        self.calls.append(-len(handles))
        for handle in handles:
            self.deregister(handle)
        self.after_ending_many()


@pytest.fixture
def registrar():
    return Batching()


def spans(registrar, batch):
    return [registrar.live[lease.handle] for lease in batch]


def fail(error):
    def call(*_):
        raise error

    return call


def test_each_row_has_its_own_region_and_counts_as_a_miss(reg, registrar):
    rows = random.Random(0).sample(ROWS, len(ROWS))
    with reg.acquire_many(rows, access=READ) as batch:
        assert len(batch.regions) == 10
        assert [registrar.live[batch.regions[each].handle] for each in batch.region_ids] == rows
        assert {access for _, _, access in registrar.log} == {READ}
    assert registrar.calls == [10, -10] and not registrar.live
    stats = reg.stats()
    assert (stats.hits, stats.misses, stats.registrations, stats.peak_bytes) == (
        0,
        10,
        10,
        10 * PAGE,
    )
    assert stats.causes["remote"]["count"] == 10


def test_rows_that_hit_repeat_or_overlap_are_left_out(reg, registrar):
    wide = (ROWS[3][0], 2 * PAGE)
    with (
        reg.acquire(*ROWS[0], access=READ) as held,
        reg.acquire_many([*ROWS, ROWS[5], wide], access=READ) as batch,
    ):
        assert registrar.calls == [9]
        assert spans(registrar, batch) == [*ROWS, ROWS[5], wide]
        assert batch[0].region_id == held.region_id and batch[5].region_id == batch[10].region_id
    assert reg.stats().registrations == 11


def test_each_kind_of_memory_has_a_call_of_its_own(reg, cache, registrar):
    for address, nbytes in ROWS[2:5]:
        cache.record(address, nbytes, MemType.PINNED)
    with reg.acquire_many(ROWS, access=READ) as batch:
        assert registrar.calls == [7, 3] and spans(registrar, batch) == ROWS
        assert [info.type for info in registrar.infos] == [MemType.HOST, MemType.PINNED]


@pytest.mark.parametrize("options", [{}, {"access": READ, "hint": MemType.HOST}])
def test_local_and_hinted_rows_go_in_one_call_whatever_the_limits(make, registrar, options):
    with make(max_regions=0).acquire_many(ROWS, **options) as batch:
        assert all(lease.valid for lease in batch) and spans(registrar, batch) == ROWS
    assert registrar.calls == [10, -10]


@pytest.mark.parametrize("callback", ["on_register", "on_drop"])
def test_with_a_callback_the_rows_go_one_by_one(make, registrar, callback):
    with make(**{callback: id}).acquire_many(ROWS, access=READ) as batch:
        assert registrar.calls == [] and spans(registrar, batch) == ROWS


def test_whoever_overrides_a_single_call_sees_every_region(cache):
    class Subclass(Batching):
        def register(self, *arguments):
            return super().register(*arguments)

    class Wrapper:
        def __getattr__(self, name):
            return getattr(wrapped, name)

        def deregister(self, handle):
            wrapped.deregister(handle)

    subclass, wrapped = Subclass(), Batching()
    for registrar, inner in ((subclass, subclass), (Wrapper(), wrapped)):
        with Registry(registrar, cache) as reg:
            reg.acquire_many(ROWS, access=READ).release()
        assert inner.calls == [] and len(inner.log) == 10


def test_deregister_many_may_be_given_alone(cache):
    class Ending(FakeRegistrar):
        def deregister_many(self, handles):
            counts.append(len(handles))

    counts = []
    with Registry(Ending(), cache) as reg:
        reg.acquire_many(ROWS, access=READ).release()
    assert counts == [10]


def test_if_it_raises_each_row_is_tried_alone(reg, registrar):
    registrar.before_many = fail(OSError("not all at once"))
    with reg.acquire_many(ROWS, access=READ) as batch:
        assert spans(registrar, batch) == ROWS
    assert reg.stats().misses == 10
    registrar.before_register = fail(OSError("none at all"))
    with pytest.raises(RegistrationError, match=r"row 0: .*none at all"):
        reg.acquire_many(ROWS, access=READ)


def test_an_interrupt_fails_the_batch(reg, registrar):
    registrar.before_many = interrupt
    with pytest.raises(KeyboardInterrupt):
        reg.acquire_many(ROWS, access=READ)
    assert registrar.log == []


def test_too_few_handles_are_an_error(make, registrar):
    registrar.register_many = lambda *_: [1]
    with pytest.raises(TypeError, match="one handle for each"):
        make().acquire_many(ROWS, access=READ)


def test_an_unknown_row_fails_the_batch(reg, registrar):
    with pytest.raises(RegistrationError, match="UNKNOWN"):
        reg.acquire_many([*ROWS, (FAR + 128 * MiB, PAGE)], access=READ)
    assert not registrar.live and reg.stats().causes["failed"]["count"] == 1


@pytest.mark.parametrize("during", [False, True])
def test_a_free_ends_only_its_own_row(reg, cache, registrar, during):
    if during:
        registrar.before_many = lambda: cache.forget(*ROWS[4])
    with reg.acquire_many(ROWS, access=READ) as batch:
        if not during:
            cache.forget(*ROWS[4])
        assert [lease.valid for lease in batch] == [row != ROWS[4] for row in ROWS]


def test_a_close_during_the_call_ends_every_row(reg, registrar):
    registrar.before_many = reg.close
    with pytest.raises(RegistrationError, match="closed"):
        reg.acquire_many(ROWS, access=READ)
    assert len(registrar.log) == 10 and not registrar.live


def test_a_close_leaves_held_rows_their_handles(reg, registrar):
    with reg.acquire_many(ROWS, access=READ) as batch:
        reg.close()
        assert not registrar.live
        assert [(lease.handle, lease.valid) for lease in batch] == [
            (n + 1, False) for n in range(10)
        ]


def test_a_failure_to_deregister_is_raised_once(reg, registrar):
    registrar.after_ending_many = fail(OSError("stuck"))
    with pytest.raises(RegistrationError, match="stuck"):
        reg.acquire_many(ROWS, access=READ).release()
    assert reg.stats().regions == 0 and registrar.calls == [10, -10]


@pytest.mark.parametrize("background", [False, True])
def test_threads_with_overlapping_batches(make, registrar, background):
    reg, wrong = make(background=background), []

    def work(seed):
        rng = random.Random(seed)
        for _ in range(500):
            rows = rng.sample(ROWS, 7)
            with reg.acquire_many(rows, access=READ) as batch:
                found = [
                    registrar.live.get(batch.regions[each].handle) for each in batch.region_ids
                ]
                wrong.extend([rows] * (found != rows))

    registrar.before_many = lambda: threading.Event().wait(1e-5)  # lets the others run
    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and max(registrar.calls) == 7


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.timeout(240, method="thread")  # the test uses SIGALRM itself
def test_interrupts_leave_no_handle_behind(cache):
    class Handle:
        pass

    def new_handles(count):
        made = [Handle() for _ in range(count)]
        handles.update(made)
        return made

    class Registrar:
        def register(self, *_):
            return new_handles(1)[0]

        def deregister(self, _):
            pass

        def register_many(self, ranges, *_):
            return new_handles(len(ranges))

        deregister_many = deregister

    handles, signals = weakref.WeakSet(), Signals(interrupt, latest_us=600)
    with Registry(Registrar(), cache) as reg:
        while signals.count < 2000 or reg.stats().registrations < 2000:
            signals.during(lambda: reg.acquire_many(ROWS, access=READ).release())
        gc.collect()
        stats = reg.stats()
        assert (stats.regions, stats.leases, list(handles)) == (0, 0, [])
