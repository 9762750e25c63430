"""What a lease and a send must do behind a busy stream. Each scenario takes a gpus.Framework.

python -m tests.buffers.stream_scenarios torch|cupy ROUNDS      (on a real GPU)
"""

import contextlib
import itertools
import signal
import sys
import threading
import time
import types

import pytest

from memtype import extent, segments
from memtype.heap import send
from registry import Access, Registry
from tests.buffers import gpus
from tests.buffers.sending import Accepting
from tests.heap.peer import Peer

SCENARIOS = []
WAYS = {
    "object": lambda reg, array, **how: reg.acquire(array, **how),
    "address": lambda reg, array, **how: reg.acquire(*extent(array), **how),
    "objects": lambda reg, array, **how: reg.acquire_many([array, array], **how),
    "addresses": lambda reg, array, **how: reg.acquire_many([extent(array)], **how),
    "segments": lambda reg, array, **how: reg.acquire_many(segments(array), **how),
    "publish": lambda reg, array, **how: reg.publish(array, access=Access.REMOTE_READ, **how),
    "publish_many": lambda reg, array, **how: reg.publish_many(
        {"name": array}, access=Access.REMOTE_READ, **how
    ),
}


def scenario(function):
    SCENARIOS.append(function)
    return function


@contextlib.contextmanager
def soon(function, seconds=0.001):
    """Calls it on another thread. That needs the GIL, so a wait that kept the GIL would hang."""
    timer = threading.Timer(seconds, function)
    timer.start()
    try:
        yield
    finally:
        timer.join()


def both_streams(work):
    yield "default"
    with work.side_stream():
        yield "side"


def values(rounds):
    """Each differs from the one before, and none is 0."""
    return itertools.islice(itertools.cycle(range(1, 256)), rounds)


def settle(work, reg, array):
    """Registers the array, and leaves it holding 0."""
    reg.acquire(array).release()
    work.gpu.poke(extent(array)[0], 0)
    return extent(array)[0]


@scenario
def a_send_carries_the_new_bytes(work, reg, rounds):
    array, old = work.empty(), {}
    for stream, (way, lease) in ((s, w) for s in both_streams(work) for w in WAYS.items()):
        address, old[stream, way] = settle(work, reg, array), 0
        for value in values(rounds):
            with soon(work.fill_later(array, value)), lease(reg, array):
                old[stream, way] += work.gpu.peek(address) != value
    assert old == dict.fromkeys(old, 0)
    return f"{len(old) * rounds} sends, {reg.stats().waits} waits"


@scenario
def queued_work_does_not_overwrite_a_receive(work, reg, rounds):
    array, lost = work.empty(), {}
    for stream, way in ((s, w) for s in both_streams(work) for w in ("object", "address")):
        address, lost[stream, way] = settle(work, reg, array), 0
        for value in values(rounds):
            with soon(work.fill_later(array, value ^ 255 or 1)), WAYS[way](reg, array):
                work.gpu.poke(address, value)
            reg.acquire(array, wait=work.stream()).release()
            lost[stream, way] += work.gpu.peek(address) != value
    assert lost == dict.fromkeys(lost, 0)
    return f"{len(lost) * rounds} receives"


@scenario
def a_peer_maps_the_new_bytes(work, reg, rounds):
    array, old = work.empty(), 0
    settle(work, reg, array)
    with Peer(work.gpu.name) as peer:
        peer("pass")
        for _ in both_streams(work):
            for value in values(rounds):
                peer.start("with receive(sock) as got: seen = rig.read(got.address, 1)[0]\nseen")
                with soon(work.fill_later(array, value), 0.003):
                    send(peer.sock, array)
                    old += work.gpu.peek(extent(array)[0]) != value
                    old += peer.result() != value
        with soon(work.fill_later(array, 0), 0.2), pytest.raises(TimeoutError):
            send(peer.sock, array, timeout=0.01)
    assert old == 0
    return f"{2 * rounds} sends"


@scenario
def wait_false_and_try_acquire_do_not_wait(work, reg, rounds):
    array = work.empty()
    for _ in both_streams(work):
        address, go = settle(work, reg, array), work.fill_later(array, 1)
        for lease in WAYS.values():
            with lease(reg, array, wait=False):
                assert work.gpu.peek(address) == 0
        reg.acquire(array, wait=False).release()
        assert reg.try_acquire(array) is reg.try_acquire(address, 8) is None
        assert reg.try_acquire(array, wait=work.events()[0]) is None
        reg.try_acquire(array, wait=False).release()
        go()
        while not (lease := reg.try_acquire(array)):
            time.sleep(0.001)
        with lease:
            assert work.gpu.peek(address) == 1
    assert reg.stats().waits == 0


@scenario
def an_event_does_not_wait_for_later_work(work, reg, rounds):
    array, other = work.empty(), work.empty()
    for _ in both_streams(work):
        for which in range(len(work.events()) + 1):
            address, other_address = settle(work, reg, array), settle(work, reg, other)
            first = work.fill_later(array, 1)
            event = [*work.events(), work.gpu.record(work.handle())][which]
            later = work.fill_later(other, 2)
            with soon(first), reg.acquire(array, wait=event):
                assert (work.gpu.peek(address), work.gpu.peek(other_address)) == (1, 0)
            later()


@scenario
def work_queued_during_the_wait_is_not_waited_for(work, reg, rounds):
    array, other, later = work.empty(), work.empty(), []
    address, other_address = settle(work, reg, array), settle(work, reg, other)
    first = work.fill_later(array, 1)

    def queue_more():
        with work.gpu.on_device(0):
            later.append(work.fill_later(other, 2))
        first()

    with soon(queue_more, 0.1), reg.acquire(array):
        assert (work.gpu.peek(address), work.gpu.peek(other_address)) == (1, 0)
    later[0]()


@scenario
def a_stream_is_waited_for_in_place_of_the_current_one(work, reg, rounds):
    array, other = work.empty(), work.empty()
    for which in range(2):
        address, other_address = settle(work, reg, array), settle(work, reg, other)
        with work.side_stream():
            handle, go = work.handle(), work.fill_later(array, 1)
            by_protocol = types.SimpleNamespace(__cuda_stream__=lambda at=handle: (0, at))
            stream, keep_alive = [work.stream(), by_protocol][which], work.stream()
        unrelated = work.fill_later(other, 2)
        with soon(go), reg.acquire(array, wait=stream):
            assert (work.gpu.peek(address), work.gpu.peek(other_address)) == (1, 0)
        unrelated()
        del keep_alive


@scenario
def an_interface_is_waited_for_on_the_stream_that_it_names(work, reg, rounds):
    array = work.empty()
    address = settle(work, reg, array)
    with work.side_stream():
        side, go = work.stream(), work.fill_later(array, 1)
        fields = {"data": (address, False), "shape": (8,), "typestr": "|u1", "version": 3}
        named = types.SimpleNamespace(__cuda_array_interface__=fields | {"stream": work.handle()})
    assert reg.try_acquire(named) is None
    with soon(go), reg.acquire(named):
        assert work.gpu.peek(address) == 1
    del side
    unnamed = types.SimpleNamespace(__cuda_array_interface__=fields)
    with soon(work.fill_later(array, 2)), reg.acquire(unnamed):
        assert work.gpu.peek(address) == 2


@scenario
def a_blocking_stream_waits_for_the_default_streams_work_and_no_others(work, reg, rounds):
    """The driver calls such a stream idle, though a copy on it would wait."""
    array = work.empty()
    own, unrelated = (int(work.gpu.new_stream(gpus.BLOCKING)) for _ in range(2))
    for handle in (own, gpus.PER_THREAD):
        address = settle(work, reg, array)
        stream = types.SimpleNamespace(__cuda_stream__=lambda at=handle: (0, at))
        for value in values(rounds):
            go = work.fill_later(array, value)
            assert reg.try_acquire(array, wait=stream) is None
            with soon(go), reg.acquire(array, wait=stream):
                assert work.gpu.peek(address) == value
        go = work.gpu.hold(unrelated)
        reg.acquire(array, wait=stream).release()
        leases = (reg.try_acquire(array, wait=stream) for _ in range(100))
        lease = next(filter(None, leases), None)
        go()
        assert lease, "another blocking stream starves try_acquire"
        lease.release()
        with work.gpu.capturing(unrelated):
            reg.acquire(array, wait=stream).release()


@scenario
def another_thread_waits_for_the_default_stream(work, reg, rounds):
    """A new thread has no GPU context of its own."""
    array, seen = work.empty(), []
    address = settle(work, reg, array)

    def read(way):
        with WAYS[way](reg, array):
            seen.append(work.gpu.peek(address))

    for value, way in enumerate(("object", "address"), 1):
        with soon(work.fill_later(array, value), 0.02), soon(lambda way=way: read(way), 0):
            pass
    assert seen == [1, 2]


@scenario
def a_graph_capture_survives(work, reg, rounds):
    array, done = work.empty(), []
    settle(work, reg, array)

    def lease_every_way():
        for lease in WAYS.values():
            lease(reg, array).release()
        done.append(1)

    side = work.side_stream()  # made first: making torch's streams waits for a stream that is held
    go = work.fill_later(array, 1)
    with side, work.gpu.capturing(work.handle()):
        work.fill(array, 2)
        lease_every_way()
        for how in (work.stream(), *work.events()):
            reg.acquire(array, wait=how).release()
        assert reg.stats().waits == 0
        with soon(go, 0.02), soon(lease_every_way, 0):  # that thread's stream is the default one
            pass
    assert done == [1, 1]


@scenario
def python_runs_during_a_wait_and_can_interrupt_it(work, reg, rounds):
    array, steps = work.empty(), []
    address, go = settle(work, reg, array), work.fill_later(array, 1)
    main = threading.get_ident()

    def work_and_interrupt():
        steps.extend(range(100_000))
        signal.pthread_kill(main, signal.SIGINT)

    for lease in (WAYS["object"], WAYS["addresses"]):
        with soon(work_and_interrupt, 0.05), pytest.raises(KeyboardInterrupt):
            lease(reg, array)
    assert (len(steps), work.gpu.peek(address)) == (200_000, 0)
    stats = reg.stats()
    assert stats.waits == 2 and stats.wait_seconds > 0
    go()
    reg.flush()
    assert reg.stats().regions == 0, "an interrupted call has left a lease behind"


def play(scenario, framework, gpu, rounds):
    with contextlib.ExitStack() as stack, Registry(Accepting()) as reg:
        return scenario(framework(gpu(stack)), reg, rounds)


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    framework = {"torch": gpus.Torch, "cupy": gpus.Cupy}[sys.argv[1]]
    for each in SCENARIOS:
        print(each.__name__, end=": ", flush=True)
        print(play(each, framework, gpus.Cuda, int(sys.argv[2])) or "passed", flush=True)
