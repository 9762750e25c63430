"""Models on a real NVIDIA GPU. test_transports.py runs each function in a process of its own."""

import multiprocessing
import os
import sys
import time

import numpy as np
from nixl_cu13._api import nixl_thread_sync_t

import memtype
from memtype._vendors.cuda import api
from memtype._vendors.cuda.api import call
from registry import Registry
from tests.registrars.agents import READ, Reader, Side, move, new_agent
from tests.registrars.gpu import CHUNK, Chunks, allocated

CHUNKS, ROWS = 64, 339
ROW = CHUNKS * CHUNK // ROWS // 512 * 512


def is_expandable():
    return "True" in os.environ["PYTORCH_CUDA_ALLOC_CONF"]


def regions():
    from bench.harness import DmaBufExport
    from bench.weights import new_model

    model = new_model("cuda")
    allocations = len({memtype.detect(tensor).base for tensor in model.values()})
    with Registry(DmaBufExport()) as reg, reg.publish_many(model, access=READ) as weights:
        print(f"{len(model)} tensors, {allocations} allocations, {len(weights.regions)} regions")
        assert len(model) == ROWS and len(weights.regions) <= (
            4 if is_expandable() else allocations
        )


def empty_cache():
    """A dma-buf keeps freed memory from the driver, so ours must close with no call to us."""
    import torch

    from bench.harness import DmaBufExport

    most = 2000 << 20

    def returned_after_freeing(register, patience):
        tensor = torch.empty(2 << 30, dtype=torch.uint8, device="cuda")
        # A dma-buf holds all of a plain allocation, but only its own chunks of a segment.
        made = register(tensor if is_expandable() else tensor[: 1 << 20])
        taken = torch.cuda.mem_get_info()[0]
        del tensor
        torch.cuda.empty_cache()
        began = time.monotonic()
        while (returned := torch.cuda.mem_get_info()[0] - taken) < most:
            if time.monotonic() > began + patience:
                break
            time.sleep(0.01)
        print(f"{returned >> 20} MiB came back in {time.monotonic() - began:.2f} s")
        return returned, made

    registrar = DmaBufExport()
    returned, fd = returned_after_freeing(
        lambda view: registrar.register(*memtype.extent(view), memtype.detect(view), None), 0.3
    )
    assert returned < 100 << 20
    registrar.deregister(fd)
    with Registry(registrar) as reg:
        assert returned_after_freeing(lambda view: reg.acquire(view).release(), 10)[0] >= most


def rows_at(address):
    return {f"weight.{number}": (address + number * ROW, ROW) for number in range(ROWS)}


def version(number):
    return np.random.default_rng(number).integers(0, 256, ROWS * ROW, np.uint8)


def read_versions(pipe):
    with api.primary_context(0), allocated(ROWS * ROW) as address:
        reader, arrived = Reader(new_agent()), np.zeros(ROWS * ROW, np.uint8)
        with reader.reg, reader.peer:
            for number in (1, 2):
                with reader.reg.acquire_many(dict(reversed(rows_at(address).items()))) as inbox:
                    remote = reader.peer.apply(pipe.recv(), into=inbox)
                    local = reader.nixl.transfer_list(inbox)
                    move(reader.agent, "READ", local, remote, reader.peer.name)
                call("cuMemcpyDtoH", arrived.ctypes.data, address, arrived.nbytes)
                pipe.send(np.array_equal(arrived, version(number)))


def sleep_and_wake():
    """As an engine does it: the memory is unmapped, and later other memory is mapped there."""
    context = multiprocessing.get_context("spawn")
    pipe, far = context.Pipe()
    peer = context.Process(target=read_versions, args=(far,), daemon=True)
    peer.start()
    far.close()

    def load(number):
        values = version(number)
        call("cuMemcpyHtoD", memory.address, values.ctypes.data, values.nbytes)
        call("cuCtxSynchronize")

    def arrives():
        pipe.send(owner.nixl.update(None, weights))
        while not pipe.poll():
            owner.agent.get_new_notifs()
        return pipe.recv()

    with api.primary_context(0):
        mode = nixl_thread_sync_t.NIXL_THREAD_SYNC_STRICT  # so that memtype's thread may deregister
        memory, owner = Chunks(CHUNKS), Side(new_agent(sync_mode=mode), sync_mode=mode)
        load(1)
        with owner.reg, owner.reg.publish_many(rows_at(memory.address), access=READ) as weights:
            assert arrives()
            awake = call("cuMemGetInfo")[0]
            for index in range(CHUNKS):
                memory.unmap(index)
            deadline = time.monotonic() + 5
            while (returned := call("cuMemGetInfo")[0] - awake) < 0.9 * memory.nbytes:
                assert time.monotonic() < deadline, f"only {returned} bytes came back"
                time.sleep(0.05)
            assert not weights.valid
            for index in range(CHUNKS):
                memory.map(index)
            load(2)
            assert weights.refresh()
            assert arrives()
            print(f"{returned >> 20} MiB came back, and the peer read the new weights")
            peer.join()


if __name__ == "__main__":
    globals()[sys.argv[1]]()
