"""Threads, finalizers, KeyboardInterrupt and fork."""

import contextlib
import gc
import itertools
import random
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from memtype.heap import Heap, HeapError, alloc, receive, send
from tests.heap.rigs import ManualQueue, MiB
from tests.helpers import run_python


@contextlib.contextmanager
def at_step(number, action):
    """Runs `action` at step `number` of the heap's code. Yields a list that is filled if it ran.

    The steps are where Python runs signal handlers: on entering a function, and after a C call.
    """
    count, fired = itertools.count(), []

    def profile(frame, event, argument):
        name = frame.f_code.co_filename
        ours = "memtype/heap" in name or "sortedcontainers" in name
        if ours and event in ("call", "c_return") and next(count) == number:
            fired.append(True)
            action()

    sys.setprofile(profile)
    try:
        yield fired
    finally:
        sys.setprofile(None)


def workload(heap):
    first, second = heap.alloc(1000), heap.alloc(3 * MiB, align=4096)
    second.bind(ManualQueue())
    first.free()
    del second
    heap.alloc(500)
    heap.alloc(400)
    heap.trim()


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "rig", ["host", pytest.param("cuda", marks=pytest.mark.standin)], indirect=True
)
def test_an_interrupt_at_any_step_leaves_the_heap_whole(rig, cache):
    for number in itertools.count():
        with Heap(rig.name, reserve=8 * MiB, cache=cache) as heap:
            kept = heap.alloc(256)
            rig.write(kept.address, b"kept")
            with at_step(number, interrupt) as fired, contextlib.suppress(KeyboardInterrupt):
                workload(heap)
            rest = heap.alloc(8 * MiB - 256)
            assert rest.address == kept.address + 256, number
            assert heap.stats().used_bytes == 8 * MiB
            for offset in range(0, rest.nbytes, MiB):
                rig.write(rest.address + offset, b"mapped")
            assert rig.read(kept.address, 4) == b"kept"
        assert cache.ranges() == [], number
        if not fired:
            break
    assert number > 300


def test_finalizers_may_free_at_any_step(cache):
    for number in itertools.count():
        with Heap("host", reserve=8 * MiB, cache=cache) as heap:
            victims = [heap.alloc(256) for _ in range(3)]
            victims[0].bind(ManualQueue())

            def finalize(heap=heap, victims=victims):
                victims[0].free()
                victims[1].free()
                victims.clear()
                heap.stats()
                with contextlib.suppress(HeapError):
                    heap.alloc(8)

            with at_step(number, finalize) as fired:
                workload(heap)
            victims.clear()
            assert heap.alloc(8 * MiB).nbytes == 8 * MiB, number
        if not fired:
            break
    assert number > 300


@pytest.fixture
def restless():
    interval, thresholds = sys.getswitchinterval(), gc.get_threshold()
    sys.setswitchinterval(1e-5)
    gc.set_threshold(20, 10, 1 << 30)
    yield
    sys.setswitchinterval(interval)
    gc.set_threshold(*thresholds)


def test_threads_never_share_a_block(heap, rig, restless):
    def work(seed):
        generator, held, queue = random.Random(seed), [], ManualQueue()
        for step in range(300):
            buffer, tag = heap.alloc(int(2 ** generator.uniform(3, 21))), generator.randbytes(8)
            rig.write(buffer.address, tag)
            held.append((buffer, tag))
            if step % 3 == 0:
                buffer.bind(queue)
            if step % 50 == 0:
                heap.trim()
            if len(held) > 5:
                buffer, tag = held.pop(generator.randrange(5))
                assert rig.read(buffer.address, 8) == tag
                cycle = [buffer]
                cycle.append(cycle)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    gc.collect()
    stats = heap.stats()
    assert (stats.allocations, stats.frees, stats.used_bytes) == (1200, 1200, 0)
    assert heap.trim() == stats.mapped_bytes


def test_close_shares_its_work_with_no_other_thread(cache, monkeypatch):
    """If it did, it could return while the other thread was still unmapping a chunk."""
    forget, callers = type(cache).forget, []

    def forget_while_another_thread_calls(self, *args, **options):
        if self is cache:
            callers.append(threading.current_thread())
            if len(callers) == 1:
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(alloc, 1).result()
        forget(self, *args, **options)

    monkeypatch.setattr(type(cache), "forget", forget_while_another_thread_calls)
    with Heap(chunk_size=2 * MiB, cache=cache) as heap:
        heap.alloc(6 * MiB)
    assert callers == [threading.current_thread()] * 3


def test_trim_waits_for_what_the_background_thread_is_giving_back(host, cache, monkeypatch):
    forget, begun = type(cache).forget, threading.Event()

    def forget_slowly(self, *args, **options):
        if self is cache:
            begun.set()
            time.sleep(0.1)
        forget(self, *args, **options)

    monkeypatch.setattr(type(cache), "forget", forget_slowly)
    alloc(64 * MiB, cache=cache)
    assert begun.wait(10)
    host.trim()
    assert cache.ranges() == []


def test_threads_import_the_same_chunks(host, cache, restless):
    buffers = [host.alloc(3 * MiB) for _ in range(3)]
    for index, buffer in enumerate(buffers):
        memoryview(buffer)[-1] = index

    def work(seed):
        generator = random.Random(seed)
        left, right = socket.socketpair()
        with left, right:
            for index in generator.choices(range(3), k=100):
                send(left, buffers[index], cache=cache)
                assert memoryview(receive(right, cache=cache))[-1] == index

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    host.close()
    assert cache.ranges() == []


def test_a_forked_child_can_use_nothing_inherited_and_harms_nothing():
    code = """
import gc, os, socket, threading, warnings
from memtype.heap import *
warnings.simplefilter("ignore", DeprecationWarning)

class Idle:
    def mark(self): return self
    def done(self): return True

heap = Heap("host")
buffer, plain = heap.alloc(100), alloc(100)
hold, view = buffer.bind(Idle()), memoryview(buffer)
view[:2] = b"ok"
left, right = socket.socketpair()
inside, leave = threading.Event(), threading.Event()

def linger():
    with heap._arena._lock:
        inside.set()
        leave.wait()

threading.Thread(target=linger).start()
inside.wait()
if (pid := os.fork()) == 0:
    uses = [lambda: heap.alloc(8), heap.stats, heap.trim, heap.close, buffer.free, plain.free]
    uses += [lambda: memoryview(buffer), buffer.__dlpack__, lambda: buffer.bind(Idle())]
    uses += [hold.release, lambda: send(left, buffer), lambda: free(plain)]
    for use in uses:
        try:
            use()
            print("allowed", use, flush=True)
        except HeapError as error:
            assert "fork" in str(error), error
    assert bytes(view[:2]) == b"ok"
    del heap, buffer, plain, hold, view, uses, use
    gc.collect()
    with Heap("host") as own:
        memoryview(own.alloc(100))[:2] = b"no"
        send(left, own.alloc(8))
    os._exit(0)
leave.set()
print(os.waitpid(pid, 0)[1], bytes(view[:2]), heap.stats().used_bytes, receive(right).nbytes)
"""
    assert run_python(code).split() == ["0", "b'ok'", "256", "8"]
