"""A pin is remade only when no other thread can copy, and never outlasts pages that can go."""

import _thread
import contextlib
import ctypes
import itertools
import mmap
import os
import resource
import threading
import time
from concurrent.futures import wait

import numpy as np
import pytest

import memtype
from memtype._vendors.cuda import api
from memtype._vendors.cuda.api import call
from memtype.heap import Heap
from registry import Access, RegistrationError, Registry, _owners
from registry.registrars import GpuHost, _gpu_host, _threads
from registry.registrars._locking import locked
from tests.fakes import FakeRegistrar
from tests.helpers import PAGE, libc, run_python
from tests.registrars.gpu import allocated, identity, is_pinned, through_the_gpu
from tests.standins import cuda as standin

pytestmark = pytest.mark.usefixtures("context", "alone")


@pytest.fixture
def reg(cache):
    with Registry(GpuHost(), cache=cache) as reg:
        yield reg


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_gpu_host, "PATIENCE", 0.05)


@contextlib.contextmanager
def unlisted_thread(work, stop):
    """Runs `work` on a thread that `threading` does not list, as a C library's thread is."""
    ended, numbers = threading.Event(), []

    def run():
        numbers.append(threading.get_native_id())
        try:
            work()
        finally:
            ended.set()

    _thread.start_new_thread(run, ())
    while not numbers:
        time.sleep(0.001)
    time.sleep(0.02)  # lets it reach its wait
    try:
        yield
    finally:
        stop()
        assert ended.wait(30)
        while numbers[0] in _threads._numbers():
            time.sleep(0.001)


@contextlib.contextmanager
def waiting_for(cause):
    lock, (source, sink) = threading.Lock(), os.pipe()
    lock.acquire()
    work = {
        "a lock": lock.acquire,
        "a timer": lambda: lock.acquire(timeout=60),
        "a pipe": lambda: os.read(source, 1),
    }[cause]
    with unlisted_thread(work, lambda: (lock.release(), os.close(sink))):
        yield
    os.close(source)


@contextlib.contextmanager
def spinning():
    """A thread that runs in C, without the GIL. Yields the function that makes it park."""
    spin, lock = ctypes.c_int(), threading.Lock()
    libc.pthread_spin_init(ctypes.byref(spin), 0)
    libc.pthread_spin_lock(ctypes.byref(spin))
    lock.acquire()

    def park():
        libc.pthread_spin_unlock(ctypes.byref(spin))

    with unlisted_thread(
        lambda: (libc.pthread_spin_lock(ctypes.byref(spin)), lock.acquire()),
        lambda: (park(), lock.release()),
    ):
        yield park


# Which threads count


@pytest.mark.parametrize("cause", ["a timer", "a pipe"])
def test_a_thread_that_can_wake_by_itself_stops_every_remake(reg, impatient, cause):
    pool = np.ones(40_000, np.uint8)
    with waiting_for(cause), reg.acquire(pool[10_000:20_000]) as held:
        before = identity(held)
        reg.acquire(pool[:10_000]).release()
        with pytest.raises(RegistrationError, match=r"reg\.keep"):
            reg.acquire(pool[15_000:])
        assert identity(held) == before


@pytest.mark.parametrize("name", [b"memtype_demo.py", b"cuda0_worker"])
def test_a_thread_counts_whatever_name_it_inherits_from_its_program(other_thread, name):
    def name_this_thread():
        libc.prctl(15, ctypes.c_char_p(name), 0, 0, 0)  # PR_SET_NAME
        return threading.get_native_id()

    assert _threads._read(other_thread.submit(name_this_thread).result())


def test_a_thread_that_only_we_could_wake_stops_no_remake(reg):
    pool = np.ones(40_000, np.uint8)
    with waiting_for("a lock"), reg.acquire(pool[:20_000]), reg.acquire(pool[20_000:]):
        assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()


def test_a_running_thread_has_one_grace_in_which_to_park(monkeypatch):
    naps, real_sleep = [], time.sleep
    with spinning() as park, monkeypatch.context() as patch:
        patch.setattr(_threads, "GRACE", 0.05)
        patch.setattr(time, "sleep", lambda seconds: naps.append(real_sleep(seconds)))
        assert not _threads.is_alone(int)
        naps.clear()
        assert not _threads.is_alone(int) and not naps
    with spinning() as park, monkeypatch.context() as patch:
        patch.setattr(_threads, "GRACE", 30)
        patch.setattr(time, "sleep", lambda seconds: (park(), real_sleep(0.05)))
        assert _threads.is_alone(int)


def test_a_thread_that_the_gpus_work_wakes_is_noticed():
    first, second = threading.Lock(), threading.Lock()
    first.acquire(), second.acquire()

    def drain():
        first.release()
        time.sleep(0.02)

    with unlisted_thread(lambda: (first.acquire(), second.acquire(timeout=60)), second.release):
        assert not _threads.is_alone(drain)


def test_a_thread_that_the_driver_has_parked_may_be_copying(monkeypatch):
    semaphore = (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)
    with unlisted_thread(lambda: libc.sem_wait(semaphore), lambda: libc.sem_post(semaphore)):
        assert _threads.is_alone(int)
        monkeypatch.setattr(_threads, "_DRIVER", rb"(?:libffi|_ctypes)")  # sem_wait's caller
        assert not _threads.is_alone(int)


def test_a_thread_that_the_kernel_does_not_describe_may_be_copying(monkeypatch):
    monkeypatch.setattr(_threads, "GRACE", 0.01)
    monkeypatch.setattr(_threads, "_numbers", lambda: {1 << 30})
    assert not _threads.is_alone(int)


def test_new_pages_under_a_held_pin_are_refused_while_a_thread_may_copy(reg, impatient, pages):
    with waiting_for("a pipe"):
        with reg.acquire(*pages.range):
            pages.map_over()
            pages.fill(b"n")
            with pytest.raises(RegistrationError, match="in use"):
                reg.acquire(*pages.part(1, 3))
        with reg.acquire(*pages.part(1, 3)) as new:
            assert through_the_gpu(new.address, new.nbytes) == b"n" * new.nbytes


@pytest.mark.parametrize("framework", ["numpy", "torch"])
def test_touching_leases_join_beside_a_frameworks_own_workers(framework):
    pytest.importorskip(framework)
    out = run_python(
        f"""
import os
import {framework}
from memtype import extent
from memtype._vendors.cuda import api
from registry import Registry
from registry.registrars import GpuHost
from tests.registrars.gpu import through_the_gpu
from tests.standins import cuda

cuda.install()
with api.primary_context(0), Registry(GpuHost()) as reg:
    square = {framework}.ones((512, 512))
    pool = square @ square  # the workers spin for a while after this
    with reg.acquire(pool[:256]), reg.acquire(pool[256:]):
        print(len(through_the_gpu(*extent(pool))) == pool.nbytes)
        print(len(os.listdir("/proc/self/task")) > 1)
""",
        env={"OPENBLAS_NUM_THREADS": "2", "OMP_NUM_THREADS": "2"},
    )
    assert out.split() == ["True", "True"]


# Pages that the program can replace


def mapped_pool(kind):
    """A mapping of eight pages, and a function that gives `acquire`'s arguments for some pages."""
    memory = mmap.mmap(-1, 8 * PAGE, flags=mmap.MAP_PRIVATE)
    memory[:] = b"o" * len(memory)
    if kind == "address":
        start = memtype.extent(memory)[0]
        return memory, lambda low, high: (start + low * PAGE, (high - low) * PAGE)
    if kind == "torch":
        torch = pytest.importorskip("torch")
        array = torch.frombuffer(memory, dtype=torch.uint8)
    else:
        array = np.frombuffer(memory, np.uint8)
    return memory, lambda low, high: (array[low * PAGE : high * PAGE],)


def sends_new_pages(memory):
    """Replaces the second half, and copies it without a lease. Only a real GPU can answer False."""
    memory.madvise(mmap.MADV_DONTNEED, 4 * PAGE, 4 * PAGE)
    memory[4 * PAGE :] = b"n" * 4 * PAGE
    return through_the_gpu(memtype.extent(memory)[0] + 4 * PAGE, 4 * PAGE) == b"n" * 4 * PAGE


KINDS = pytest.mark.parametrize("kind", ["address", "numpy", "torch"])


@KINDS
def test_a_release_unpins_what_an_inner_lease_does_not_need(reg, kind):
    memory, part = mapped_pool(kind)
    outer = reg.acquire(*part(0, 8))
    with reg.acquire(*part(0, 2)) as inner:
        outer.release()
        assert is_pinned(inner.address) and not is_pinned(inner.address + inner.nbytes)
        assert sends_new_pages(memory)


@KINDS
@pytest.mark.parametrize("in_a_batch", [False, True])
def test_touching_parts_of_a_mapping_end_separately(reg, other_thread, kind, in_a_batch):
    memory, part = mapped_pool(kind)
    halves = [part(0, 4), part(4, 8)]
    if in_a_batch:
        first, second = reg.acquire_many([half if half[1:] else half[0] for half in halves])
    else:
        first, second = (reg.acquire(*half) for half in halves)
    with first:
        second.release()
        assert not is_pinned(second.address) and sends_new_pages(memory)


@KINDS
def test_a_release_waits_for_another_threads_inner_lease(reg, other_thread, monkeypatch, kind):
    monkeypatch.setattr(_gpu_host, "PATIENCE", 60)
    memory, part = mapped_pool(kind)
    outer, one, two = reg.acquire(*part(0, 8)), reg.acquire(*part(0, 2)), reg.acquire(*part(2, 3))
    before = identity(one)
    releasing = other_thread.submit(outer.release)
    while not any(run.leaving for run in reg._registrar._pins._runs):
        assert not wait([releasing], 0.01).done
    two.release()  # does not wait for `one`, since the outer release still answers for its pages
    assert not releasing.done() and identity(one) == before
    one.release()
    releasing.result()
    assert not is_pinned(one.address) and sends_new_pages(memory)


@KINDS
def test_a_release_that_cannot_unpin_its_pages_says_so(reg, impatient, kind):
    memory, part = mapped_pool(kind)
    with waiting_for("a pipe"):
        outer = reg.acquire(*part(0, 8))
        with reg.acquire(*part(0, 2)) as inner:
            before = identity(inner)
            with pytest.raises(RegistrationError, match="inner leases first"):
                outer.release()
            assert identity(inner) == before
        assert not is_pinned(inner.address) and sends_new_pages(memory)


def test_a_release_that_has_raised_does_not_answer_for_later_leases(reg, other_thread, impatient):
    _memory, part = mapped_pool("address")
    outer = reg.acquire(*part(0, 8))
    with reg.acquire(*part(0, 2)), reg.acquire(*part(2, 3)):
        with pytest.raises(RegistrationError, match="stay pinned"):
            outer.release()
        reg.acquire(*part(0, 1)).release()  # another lease covers these bytes
        later = reg.acquire(*part(4, 6))
        with pytest.raises(RegistrationError, match="stay pinned"):
            later.release()


def test_a_postponed_release_that_cannot_unpin_warns(reg, other_thread, impatient, caplog):
    _memory, part = mapped_pool("address")
    outer = reg.acquire(*part(0, 8))
    with reg.acquire(*part(0, 2)):
        locked(threading.Lock(), outer.release)  # as a finalizer does inside another registrar
        assert "stay pinned" in caplog.text


def test_a_kept_pin_answers_for_all_its_bytes(reg, other_thread, impatient):
    memory, part = mapped_pool("numpy")
    keep = reg.keep(memory)
    with reg.acquire(*part(0, 1)):
        one, two = (reg.acquire(*part(i, i + 1), access=Access.REMOTE_READ) for i in (2, 4))
    with one, two, pytest.raises(RegistrationError, match="stay pinned"):
        keep.release()


@pytest.mark.standin
def test_a_driver_that_cannot_pin_a_spare_page_fails_no_release(reg):
    pool = np.ones(40_000, np.uint8)
    first, second = reg.acquire(pool[:20_000]), reg.acquire(pool[20_000:])
    with waiting_for("a lock"), first, standin.failing("cuMemHostRegister", api.OUT_OF_MEMORY):
        second.release()
        assert is_pinned(first.address)


@pytest.mark.standin
def test_running_out_of_file_descriptors_fails_no_release(reg):
    pool = np.ones(40_000, np.uint8)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with reg.acquire(pool[:20_000]):
        second = reg.acquire(pool[20_000:])
        resource.setrlimit(resource.RLIMIT_NOFILE, (0, limits[1]))
        try:
            second.release()
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert not is_pinned(second.address) and not reg._registrar._pins.live


@pytest.mark.standin
def test_an_unpin_that_fails_does_not_keep_a_batchs_other_pins(reg, monkeypatch):
    _memory, part = mapped_pool("address")
    rows, calls = [part(0, 1), part(2, 3), part(4, 5)], reg._registrar._pins._calls
    batch, unpin = reg.acquire_many(rows), calls.unpin

    def unpin_but_the_first(address, device):
        if address == rows[0][0]:
            raise memtype.DriverError("refused")
        unpin(address, device)

    with monkeypatch.context() as patch, pytest.raises(RegistrationError):
        patch.setattr(calls, "unpin", unpin_but_the_first)
        batch.release()
    pinned = [is_pinned(address) for address, _ in rows]
    reg.acquire_many(rows).release()  # ends the pin that stayed
    assert pinned == [True, False, False]


def test_a_release_shrinks_the_pin_once_the_other_threads_go_idle(reg, monkeypatch):
    answers = itertools.chain([False] * 3, itertools.repeat(True))
    monkeypatch.setattr(_threads, "is_alone", lambda _: next(answers))
    memory, part = mapped_pool("address")
    outer = reg.acquire(*part(0, 8))
    with reg.acquire(*part(0, 2)) as inner:
        outer.release()
        assert not is_pinned(inner.address + inner.nbytes) and sends_new_pages(memory)


@pytest.mark.parametrize("on_drop", [None, id])
@pytest.mark.parametrize("ending", ["batch", "close"])
def test_nested_leases_that_end_together_do_not_wait(
    cache, other_thread, impatient, ending, on_drop
):
    _memory, part = mapped_pool("address")
    with Registry(GpuHost(), cache=cache, on_drop=on_drop) as reg:
        batch = reg.acquire_many([part(0, 8), part(1, 2), part(3, 5)])
        assert len(set(batch.region_ids)) == 3
        with batch:
            if ending == "close":
                reg.close()
        assert not is_pinned(part(0, 8)[0])


@pytest.mark.parametrize("dropped", [0, 1])
def test_a_release_does_not_wait_for_a_garbage_collected_lease(
    reg, other_thread, impatient, caplog, dropped
):
    _memory, part = mapped_pool("address")
    leases = [reg.acquire(*part(0, 8)), reg.acquire(*part(0, 2))]
    with pytest.warns(ResourceWarning):
        del leases[dropped]
    leases[0].release()
    assert not is_pinned(part(0, 8)[0]) and not caplog.text


def test_a_batch_may_list_a_row_before_the_row_that_contains_it(reg, other_thread, impatient):
    _memory, part = mapped_pool("numpy")
    with reg.acquire_many([*part(0, 2), *part(0, 8)]) as (inner, outer):
        assert identity(inner) == identity(outer) and is_pinned(outer.address + 7 * PAGE)


def test_an_inner_lease_hits_where_it_cannot_have_a_region_of_its_own(cache):
    _memory, part = mapped_pool("numpy")
    registrar = FakeRegistrar(exact=True, holds_owner=True, overlaps=False)
    with Registry(registrar, cache) as reg, reg.acquire(*part(0, 8)), reg.acquire(*part(1, 2)):
        assert len(registrar.log) == 1


@pytest.mark.parametrize("access", ["local", "remote"])
def test_leases_on_an_allocators_array_end_in_any_order(reg, other_thread, impatient, access):
    pool = np.ones(40_000, np.uint8)
    outer = reg.acquire(pool)
    with reg.acquire(pool[:100], access=Access.REMOTE_READ if access == "remote" else None) as row:
        assert (row.region_id == outer.region_id) == (access == "local")
        outer.release()
        assert is_pinned(row.address)
    assert not is_pinned(row.address)


def test_a_bare_address_inside_one_part_does_not_stop_two_parts_joining(reg):
    pool = np.ones(40_000, np.uint8)
    bare = reg.acquire(pool.ctypes.data + 10, 10)
    with bare, reg.acquire(pool[:20_000]), reg.acquire(pool[20_000:]):
        assert through_the_gpu(pool.ctypes.data, pool.nbytes) == pool.tobytes()


def test_which_arrays_an_allocator_owns(tmp_path):
    torch = pytest.importorskip("torch")
    memory = mmap.mmap(-1, PAGE)
    with Heap() as heap:
        owned = [np.ones(9)[3:], torch.ones(9)[3:], b"bytes", bytearray(9), heap.alloc(99)]
        owned.append(np.frombuffer(owned[3], np.uint8)[3:])
        assert all(_owners.bounds(array, True) for array in owned)
        owned[4].free()
    for other in (
        memory,
        np.frombuffer(memory, np.uint8),
        np.memmap(tmp_path / "file", mode="w+", shape=PAGE),
        torch.frombuffer(memory, dtype=torch.uint8),
        torch.from_numpy(np.frombuffer(memory, np.uint8)),
        (ctypes.c_char * 9).from_buffer(memory),
    ):
        assert _owners.bounds(other, True) is None


# On a GPU, where a remake during another thread's copy destroys the context


@contextlib.contextmanager
def copying(row, wait_to_start=int):
    """A thread that `threading` does not list copies `row` again and again."""
    context, stopped, copies, errors = call("cuCtxGetCurrent"), [], [], []

    def work():
        try:
            call("cuCtxSetCurrent", context)
            wait_to_start()
            while not (stopped and copies):
                call("cuMemcpyHtoDAsync", on_gpu, row.ctypes.data, row.nbytes, stream)
                copies.append(call("cuStreamSynchronize", stream))
        except api.CudaError as error:
            errors.append(error)

    stream = call("cuStreamCreate", 1)
    with allocated(row.nbytes) as on_gpu, unlisted_thread(work, lambda: stopped.append(True)):
        yield
    call("cuStreamDestroy", stream)
    assert copies and not errors


@pytest.mark.gpu
def test_an_unlisted_threads_copies_survive_their_neighbours_leases(reg):
    pool = np.ones((2, 1 << 20), np.uint8)
    with reg.acquire(pool[0]), copying(pool[0]):
        for _ in range(200):
            reg.acquire(pool[1]).release()


@pytest.mark.gpu
@pytest.mark.parametrize("waker", ["callback", "event"])
def test_copies_survive_if_the_gpu_wakes_their_thread(reg, waker):
    torch = pytest.importorskip("torch")
    pool, semaphore = np.ones((2, 1 << 20), np.uint8), (ctypes.c_long * 8)()
    libc.sem_init(semaphore, 0, 0)
    for _ in range(10):
        with reg.acquire(pool[0]) as held:
            before = identity(held)
            torch.cuda._sleep(200_000_000)
            if waker == "callback":
                post = ctypes.cast(libc.sem_post, ctypes.c_void_p)
                launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
                assert launch(None, post, semaphore) == 0
                start = lambda: libc.sem_wait(semaphore)  # noqa: E731
            else:
                event = torch.cuda.Event(blocking=True)
                event.record()
                start = event.synchronize
            with copying(pool[0], start):
                reg.acquire(pool[1]).release()
                assert identity(held) == before


@pytest.mark.gpu
def test_touching_leases_join_beside_torchs_idle_gpu_workers():
    pytest.importorskip("torch")
    out = run_python("""
import torch
from registry import Registry
from registry.registrars import GpuHost

weights = torch.ones(64, 64, device="cuda", requires_grad=True)
(weights @ weights).sum().backward()
pool = torch.arange(1 << 22)
with Registry(GpuHost()) as reg, reg.acquire(pool[:1000]), reg.acquire(pool[1000:]):
    print(pool.cuda().cpu().equal(pool))
""")
    assert out.strip() == "True"


@pytest.mark.gpu
def test_a_graph_capture_survives_a_remake(reg):
    pool, stream = np.ones((2, 1 << 20), np.uint8), call("cuStreamCreate", 1)
    mode = api.driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
    with waiting_for("a lock"), reg.acquire(pool[0]) as held:
        before = identity(held)
        call("cuStreamBeginCapture", stream, mode)
        with reg.acquire(pool[1]):
            call("cuGraphDestroy", call("cuStreamEndCapture", stream))  # raises if it was broken
            assert identity(held) != before
    call("cuStreamDestroy", stream)
