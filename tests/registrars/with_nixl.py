"""The `Nixl` registrar, with real agents. test_nixl.py runs this file in a process of its own."""

import ctypes
import itertools
import multiprocessing
import random
from pathlib import Path

import nixl_cu13
import numpy as np
import pytest
from nixl_cu13._api import nixl_thread_sync_t
from nixl_cu13._bindings import nixlBackendError

from memtype import Cache, MemInfo, MemType
from memtype._vendors.cuda import api
from registry import Access, RegistrationError, Registry
from registry.registrars import Nixl
from registry.registrars._nixl import cuda_ipc, ucx
from tests.helpers import PAGE
from tests.registrars.agents import READ, Spy, mock_agent, move, new_agent, noise
from tests.registrars.contract import Contract, contents, interrupted
from tests.registrars.gpu import CHUNK, Chunks, is_pinned
from tests.standins import cuda as standin

HOST = MemInfo(MemType.HOST)


def transfer(agent, operation, lease, remote, peer):
    local = lease.address, lease.nbytes, lease.handle.device
    move(agent, operation, *(agent.get_xfer_descs([row], "DRAM") for row in (local, remote)), peer)


class AgentWire:
    def __init__(self, agent):
        self.agent = Spy(agent)
        self.registrar = Nixl(self.agent)
        self.inbox = ctypes.create_string_buffer(16 * PAGE)
        self.address = ctypes.addressof(self.inbox)
        self.listed = agent.register_memory([(self.address, len(self.inbox), 0, "")], "DRAM")

    def send(self, lease):
        transfer(self.agent, "WRITE", lease, (self.address, lease.nbytes, 0), self.agent.name)
        return self.inbox.raw[: lease.nbytes]

    def holds(self, address, nbytes):
        rows = self.agent.registered()
        return any(start < address + nbytes and address < start + size for start, size, _ in rows)


@pytest.fixture(scope="module")
def agent():
    return new_agent()


@pytest.fixture
def wire(agent):
    wire = AgentWire(agent)
    yield wire
    agent.deregister_memory(wire.listed)


class TestContract(Contract):
    pass


@pytest.mark.usefixtures("watched")
@pytest.mark.parametrize("part", [(2, 3), (0, 6), (5, 8)])
def test_a_lease_on_dead_pages_is_in_nobodys_way(wire, cache, pages, part):
    with Registry(wire.registrar, cache=cache) as reg, reg.acquire(*pages.part(0, 6)) as dead:
        pages.map_over()
        with reg.acquire(*pages.part(*part)) as lease:
            assert lease.handle.device != dead.handle.device
            assert wire.send(lease) == contents(lease)


def test_each_registration_is_found_by_its_own_number_whatever_the_overlaps(wire, pages):
    rng, live = random.Random(0), {}

    def prepares(row):
        try:
            return not wire.agent.prep_xfer_dlist("NIXL_INIT_AGENT", [row], "DRAM").release()
        except Exception:
            return False

    for _ in range(200):
        if len(live) > rng.randrange(8):
            handle = rng.choice(list(live))
            wire.registrar.deregister(handle)
            assert not prepares((*live.pop(handle), handle.device))
        else:
            first, last = sorted(rng.sample(range(17), 2))
            span = pages.address + 64 * first, 64 * (last - first)
            handle = wire.registrar.register(*span, HOST, Access.READ)
            live[handle] = span
            assert not prepares((span[0], span[1] + 1, handle.device))
        for handle, (start, nbytes) in live.items():
            assert prepares((start + nbytes - 1, 1, handle.device))
            assert tuple(handle.descriptors[0])[:3] == (start, nbytes, handle.device)
    wire.registrar.deregister_many(list(live))
    assert wire.agent.registered() == []


@pytest.mark.parametrize(("count", "has_devices"), [(8, False), (8, True), (34_000, True)])
def test_a_batch_is_one_call_each_way_even_if_its_leases_were_used(
    agent, monkeypatch, count, has_devices
):
    if has_devices:
        monkeypatch.setattr(ucx, "COPYING", ucx.COPYING - {b"tcp"})
    elif ucx._has_devices():
        pytest.skip("UCX has a device here")
    spy, rows = Spy(agent), list(noise(count, 24)[:, :8])
    with Registry(Nixl(spy)) as reg:
        with reg.acquire_many(rows, access=READ) as batch:
            assert all(lease.valid for lease in batch)
        assert reg.stats().deregistrations == count
    # The other deregistration is of the page that makes UCX read its queue.
    assert (spy.calls["register_memory"], spy.calls["deregister_memory"]) == (1, 1 + has_devices)
    spy.rows = set(random.Random(0).sample(sorted(spy.rows), 8))
    assert spy.registered() == []


def test_a_row_that_is_released_early_ends_alone(agent):
    spy, arrays = Spy(agent), [noise(1000) for _ in range(8)]
    with Registry(Nixl(spy)) as reg, reg.acquire_many(arrays, access=READ) as batch:
        batch[3].release()
        left = {row[0] for row in spy.registered()}
        assert left == {array.ctypes.data for array in arrays} - {arrays[3].ctypes.data}


class Refusing(Spy):
    """Its `backend` fails as NIXL's do, whenever `refuses()`."""

    def __init__(self, agent, backend, refuses):
        super().__init__(agent)
        self.backend, self.refuses = backend, refuses

    def register_memory(self, listed, mem_type, backends):
        if self.backend in backends and listed[0][1] > 1 and self.refuses():
            backends = [name for name in backends if name != self.backend]
            if not backends:
                raise nixlBackendError("NIXL_ERR_BACKEND")
        return super().register_memory(listed, mem_type, backends)


@pytest.mark.parametrize("backend", ["UCX", "POSIX"])
def test_two_back_ends_register_both_or_neither(backend, pages):
    refuses = [True]
    agent = Refusing(new_agent(backends=["UCX", "POSIX"]), backend, lambda: refuses[0])
    nixl = Nixl(agent)
    assert not nixl.overlaps
    with Registry(nixl) as reg:
        with pytest.raises(RegistrationError, match=f"{backend} back end refused"):
            reg.acquire(*pages.range)
        assert agent.registered("POSIX") == agent.registered() == []
        refuses[0] = False
        with reg.acquire(*pages.range) as lease:
            assert lease.handle.device == 0  # it may mean something to the other back end
            assert len(agent.registered("POSIX")) == len(agent.registered()) == 1
    assert agent.registered("POSIX") == agent.registered() == []


@pytest.mark.usefixtures("watched")
def test_a_refusal_evicts_idle_regions(agent, cache, pages):
    full = Refusing(agent, "UCX", lambda: bool(full.registered()))
    with Registry(Nixl(full), cache=cache) as reg:
        reg.acquire(*pages.part(0, 1)).release()
        reg.acquire(*pages.part(6, 7), access=READ).release()
        assert reg.stats().evictions == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_interrupt_anywhere_leaves_nothing_registered(agent, monkeypatch, pages, error):
    monkeypatch.setattr(ucx, "_has_devices", lambda: True)
    spy = Spy(agent)
    nixl, ranges = Nixl(spy), [pages.part(0, 1), pages.part(2, 3)]

    def work():
        nixl.deregister_many(nixl.register_many(ranges, HOST, READ))

    leaks = []
    for number in itertools.count():
        if not interrupted(number, error, work):
            break
        leaks += spy.registered()
        spy.rows.clear()
    assert number > 30
    # Only as `deregister_many` begins can nothing be done. A registry holds signals back there.
    assert sorted(row[:2] for row in leaks) == ranges
    agent.deregister_memory(agent.get_reg_descs([(*row, "") for row in leaks], "DRAM"))


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        (MemType.HOST, ("DRAM", 0)),
        (MemType.PINNED, ("DRAM", 0)),
        (MemType.DEVICE, ("VRAM", 3)),
        (MemType.MANAGED, ("VRAM", 3)),
    ],
)
@pytest.mark.parametrize("backend", ["UCX", "LIBFABRIC", "GPUNETIO"])
@pytest.mark.usefixtures("agent")
def test_the_memory_type_and_device_are_filled_in(cache, kind, expected, backend):
    cache.record(1 << 60, PAGE, MemInfo(kind, backend="cuda", device=3))
    nixl = Nixl(mock_agent(backend))
    assert nixl.overlaps == (backend == "UCX")
    with Registry(nixl, cache=cache) as reg, reg.acquire(1 << 60, PAGE) as lease:
        number, gpu = divmod(lease.handle.device, 1 << 32)
        assert (lease.handle.mem_type, gpu) == expected
        assert bool(number) == (backend != "GPUNETIO")


def test_host_and_gpu_registrations_in_any_order_end_in_one_call_each():
    agent, ended = mock_agent("LIBFABRIC"), []
    nixl, infos = Nixl(agent), [HOST, MemInfo(MemType.DEVICE, backend="cuda", device=0)] * 3
    handles = [nixl.register(PAGE * n, PAGE, info, READ) for n, info in enumerate(infos, 1)]

    def refuse(rows, _):
        ended.append(len(rows))
        raise nixlBackendError("refused")

    agent.deregister_memory = refuse
    with pytest.raises(nixlBackendError):
        nixl.deregister_many(handles)
    assert ended == [3, 3]


def test_ucxs_cache_does_not_grow_with_each_new_range(agent):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * PAGE

    pool, nixl = np.zeros((100, 1000, 4096), np.uint8), Nixl(agent)
    before = resident()
    for rows in pool:
        ranges = [(rows.ctypes.data + 4096 * n, 1000) for n in range(len(rows))]
        nixl.deregister_many(nixl.register_many(ranges, HOST, READ))
    assert resident() - before < 20 << 20


def test_host_memory_is_not_pinned_for_the_gpu(agent, pages):
    """UCX would pin it if the thread had a CUDA context, and other code's copies would use that."""
    pytest.importorskip("cuda.bindings")
    standin.install()
    seen = []
    watching = Refusing(agent, "UCX", lambda: seen.append(int(api.call("cuCtxGetCurrent"))))
    with api.primary_context(0), api.primary_context(0), Registry(Nixl(watching)) as reg:
        context = int(api.call("cuCtxGetCurrent"))
        with reg.acquire(*pages.range):
            assert not is_pinned(pages.address)
        assert (seen, int(api.call("cuCtxGetCurrent"))) == ([0], context) and context


WITH_PIDFD = b"uct_cuda_ipc_open_memhandle_posix_fd"


@pytest.mark.skipif(standin.has_real_gpu(), reason="most GPUs have no fabric handles")
@pytest.mark.parametrize(
    ("handle_types", "added_code", "transports", "unsafe"),
    [
        (cuda_ipc.FABRIC, b"", "all", True),
        (cuda_ipc.FABRIC, b"", "rc,cuda", True),
        (cuda_ipc.FABRIC, b"", "^tcp", True),
        (cuda_ipc.FABRIC, b"", "^cuda_ipc", False),
        (cuda_ipc.FABRIC, b"", "rc,cuda_copy", False),
        (cuda_ipc.POSIX_FD, b"", "all", False),
        (cuda_ipc.POSIX_FD, WITH_PIDFD, "all", True),
        (0, WITH_PIDFD, "all", False),
    ],
)
@pytest.mark.usefixtures("agent")
def test_no_key_spans_chunks_that_cuda_ipc_would_take(
    monkeypatch, tmp_path, handle_types, added_code, transports, unsafe
):
    pytest.importorskip("cuda.bindings")
    standin.install()
    wheels = Path(nixl_cu13.__file__).parents[1] / "nixl_cu13.libs" / "ucx" / "libuct_cuda.so.0.0.0"
    (library := tmp_path / wheels.name).write_bytes(wheels.read_bytes() + added_code)
    copies_of = ucx._copies_of
    monkeypatch.setattr(ucx, "_copies_of", lambda n: {library} if "cuda" in n else copies_of(n))
    monkeypatch.setenv("UCX_TLS", transports)
    with api.primary_context(0), Cache() as cache, Registry(Nixl(mock_agent()), cache) as reg:
        chunks = Chunks(2, handle_types=handle_types)
        seam = chunks.address + CHUNK
        touching = [(seam - PAGE, PAGE), (seam, PAGE)]
        with reg.publish_many(touching, access=READ) as published:
            assert len(published.regions) == (2 if unsafe else 1)
        with reg.acquire_many(touching) as batch:
            assert len(batch.regions) == 2 or not unsafe
        for access in (None, READ):
            if unsafe:
                with pytest.raises(RegistrationError, match=f"{seam:#x}.*UCX_TLS"):
                    reg.acquire(seam - 8, 16, access=access)
            else:
                reg.acquire(seam - 8, 16, access=access).release()
        chunks.close()


@pytest.mark.parametrize("mode", [None, *nixl_thread_sync_t])
def test_it_is_thread_safe_only_if_the_agent_locks(agent, mode):
    locks = mode is not None and mode.name.endswith(("STRICT", "RW"))
    assert Nixl(agent, sync_mode=mode).thread_safe == locks


def test_bad_arguments(agent):
    with pytest.raises(TypeError, match="nixl_agent"):
        Nixl("agent")
    with pytest.raises(ValueError, match=r"UCX.*NOWHERE"):
        Nixl(agent, backends=["NOWHERE"])
    with pytest.raises(TypeError, match="nixl_thread_sync_t"):
        Nixl(agent, sync_mode=True)
    with pytest.raises(RegistrationError, match="takes VRAM"):
        on_gpu = MemInfo(MemType.DEVICE, backend="cuda", device=0)
        Nixl(new_agent(backends=["POSIX"])).register(1 << 60, PAGE, on_gpu, Access.READ)


def pattern(seed, nbytes):
    return np.frombuffer(np.random.default_rng(seed).bytes(nbytes), np.uint8)


def target(pipe):
    """Offers a new buffer each round; the other side reads it and then overwrites it."""
    agent = new_agent(progress=True)
    with Registry(Nixl(agent)) as reg:
        while message := pipe.recv():
            seed, nbytes = message
            buffer = pattern(seed, nbytes).copy()
            with reg.acquire(buffer, access=Access.REMOTE_READ | Access.REMOTE_WRITE) as lease:
                keys = agent.get_partial_agent_metadata(lease.handle.descriptors, True)
                pipe.send((keys, (lease.address, nbytes, lease.handle.device)))
                pipe.recv()
                pipe.send(buffer.tobytes())


def test_two_processes_move_buffers(agent):
    context = multiprocessing.get_context("spawn")
    pipe, far_end = context.Pipe()
    child = context.Process(target=target, args=(far_end,), daemon=True)
    child.start()
    far_end.close()
    with Registry(Nixl(agent)) as reg:
        for seed, nbytes in enumerate([100, 1 << 20, 1 << 20, 5000, 3 << 20, 1 << 20]):
            pipe.send((seed, nbytes))
            keys, remote = pipe.recv()
            peer = agent.add_remote_agent(keys)
            incoming, outgoing = np.zeros(nbytes, np.uint8), pattern(seed + 100, nbytes).copy()
            for operation, buffer in (("READ", incoming), ("WRITE", outgoing)):
                with reg.acquire(buffer) as lease:
                    transfer(agent, operation, lease, remote, peer)
            agent.remove_remote_agent(peer)
            pipe.send("done")
            assert np.array_equal(incoming, pattern(seed, nbytes))
            assert pipe.recv() == outgoing.tobytes()
    pipe.send(None)
    child.join()
    assert child.exitcode == 0
