"""What a step of a NIXL connector costs its owner, beside plain NIXL. No bytes are moved.

    UCX_TLS=self,sm,tcp UCX_NET_DEVICES=lo UCX_MODULES=cma python -m bench.connector

A step runs from the buffers to the message for the peer, and includes the clean-up after the
transfer. Every contender in a row starts from the same input. Plain NIXL registers either once,
which is wrong as soon as the memory is re-allocated, or per transfer: all buffers in one call, or
one call for each. On an NVIDIA GPU the table is given for device memory too; add
cuda_copy and cuda_ipc to UCX_TLS, and cuda to UCX_MODULES. With all of its modules loaded, NIXL's
wheel can crash in libnl when the process exits, with or without memtype.

Where UCX has a device, such as a NIC or a GPU, each of our registrations is also taken out of UCX's
own cache. Plain NIXL's stay in it, open to peers, and serve its next ones. So on a machine with
such a device the row of re-allocated weights costs us more than it does with the command above.
"""

import argparse
import ctypes
import logging
import random
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from bench.harness import build, header, race, row, take_turns
from registry import Access, Registry
from registry.registrars import Nixl, NixlPeer

try:
    from nixl._api import nixl_agent, nixl_agent_config
except ImportError:
    from nixl_cu13._api import nixl_agent, nixl_agent_config

BLOCKS, BLOCK_BYTES, WEIGHTS, WEIGHT_BYTES = 2000, 32 << 10, 100, 1 << 20
READ = Access.REMOTE_READ


def new_agent(name: str) -> Any:
    return nixl_agent(name, nixl_agent_config(enable_prog_thread=False))


class Owners:
    """The three ways to offer buffers, each with an agent of its own."""

    def __init__(self, device: str) -> None:
        self.device, self.mem_type = device, "VRAM" if device == "cuda" else "DRAM"
        self.once, self.each = new_agent("once"), new_agent("each")
        self.nixl = Nixl(new_agent("memtype"))
        self.reg = Registry(self.nixl)
        self.peer = NixlPeer(new_agent("peer"))
        self.heard = self.peer.heard

    def registered_once(self, buffers: Any) -> bytes:
        return self.once.get_serialized_descs(self.once.get_xfer_descs(buffers, self.mem_type))

    def per_transfer(self, buffers: Any) -> bytes:
        agent = self.each
        registered = agent.register_memory(buffers, self.mem_type)
        keys = agent.get_partial_agent_metadata(registered, True)
        message = keys + agent.get_serialized_descs(registered.trim())
        agent.deregister_memory(registered)
        return message

    def one_by_one(self, tensors: list[torch.Tensor]) -> list[bytes]:
        agent = self.each
        registered = [agent.register_memory(tensor) for tensor in tensors]
        message = [agent.get_partial_agent_metadata(each) for each in registered]
        message.append(
            agent.get_serialized_descs(
                agent.get_xfer_descs([each[0][:3] for each in registered], self.mem_type)
            )
        )
        for each in registered:
            agent.deregister_memory(each)
        return message

    def with_memtype(self, buffers: Any) -> bytes:
        with self.reg.acquire_many(buffers, access=READ) as batch:
            return self.nixl.update(self.heard, batch)

    def let_the_peer_hear(self) -> None:
        self.peer.apply(self.nixl.update(self.peer.heard))
        self.heard = self.peer.heard


def timed(step: Callable[[], object], before: Callable[[], object], calls: int) -> Any:
    def microseconds() -> float:
        total = 0.0
        for _ in range(calls):
            before()
            started = time.perf_counter()
            step()
            total += time.perf_counter() - started
        return total / calls * 1e6

    return microseconds


def compare(
    label: str,
    quick: bool,
    before: Callable[[], object] = lambda: None,
    **steps: Callable[[], object],
) -> None:
    contenders = {name: timed(step, before, 1 if quick else 5) for name, step in steps.items()}
    times = take_turns(contenders, 1 if quick else 61)
    ours, others = times["ours"], map(times.get, ("once", "together", "one_by_one"))
    row(label, f"{ours:,.0f}", *(f"{us:,.0f} ({ours / us:.2f})" if us else "" for us in others))


def blocks(owners: Owners, quick: bool) -> None:
    pool = torch.ones(2 * BLOCKS, BLOCK_BYTES, dtype=torch.uint8, device=owners.device)
    base, ids = pool.data_ptr(), random.Random(0).sample(range(2 * BLOCKS), BLOCKS)
    views, id_array = [pool[i] for i in ids], np.array(ids, np.uint64)

    def table(columns: int) -> Any:
        rows = np.zeros((BLOCKS, columns), np.uint64)
        rows[:, 0], rows[:, 1] = base + id_array * BLOCK_BYTES, BLOCK_BYTES
        return rows

    registered, before = owners.once.register_memory(pool), owners.reg.stats().registrations
    with owners.reg.publish(pool, access=READ):
        owners.let_the_peer_hear()
        compare(
            f"{BLOCKS:,} blocks, as tensors",
            quick,
            ours=lambda: owners.with_memtype(views),
            once=lambda: owners.registered_once(views),
            together=lambda: owners.per_transfer(views),
        )
        compare(
            f"{BLOCKS:,} blocks, as tuples",
            quick,
            ours=lambda: owners.with_memtype([(base + i * BLOCK_BYTES, BLOCK_BYTES) for i in ids]),
            once=lambda: owners.registered_once(
                [(base + i * BLOCK_BYTES, BLOCK_BYTES, 0) for i in ids]
            ),
            together=lambda: owners.per_transfer(
                [(base + i * BLOCK_BYTES, BLOCK_BYTES, 0, "") for i in ids]
            ),
        )
        compare(
            f"{BLOCKS:,} blocks, as a numpy array",
            quick,
            ours=lambda: owners.with_memtype(table(2)),
            once=lambda: owners.registered_once(table(3)),
            together=lambda: owners.per_transfer(table(3)),
        )
    owners.once.deregister_memory(registered)
    assert owners.reg.stats().registrations == before + 1


def weights(owners: Owners, quick: bool) -> None:
    state: dict[str, torch.Tensor] = {}

    def allocate() -> None:
        for number in range(WEIGHTS):
            state[f"layer.{number}"] = torch.empty(
                WEIGHT_BYTES // 2, dtype=torch.bfloat16, device=owners.device
            )

    steps = {
        "ours": lambda: owners.with_memtype(state),
        "together": lambda: owners.per_transfer(list(state.values())),
        "one_by_one": lambda: owners.one_by_one(list(state.values())),
    }
    allocate()
    registered = owners.once.register_memory(list(state.values()))
    published = [owners.reg.publish(weight, access=READ) for weight in state.values()]
    owners.let_the_peer_hear()
    once = {"once": lambda: owners.registered_once(list(state.values()))}
    compare(f"{WEIGHTS} stable weights", quick, **steps, **once)
    owners.once.deregister_memory(registered)
    for lease in published:
        lease.release()
    compare(f"{WEIGHTS} weights, re-allocated each step", quick, allocate, **steps)


def hits(reg: Registry, quick: bool) -> None:
    function = build("empty_call.c")[0].empty_function
    function.restype = ctypes.py_object
    pool = np.ones((BLOCKS, 4096), np.uint8)
    rows = np.array([(block.ctypes.data, block.nbytes) for block in pool], np.uint64)
    np.random.default_rng(0).shuffle(rows)
    names = {"empty": function(), "reg": reg, "rows": rows, "READ": READ}
    statements = {
        "empty": "; ".join(["empty()"] * BLOCKS),
        "batch": "reg.acquire_many(rows, access=READ).release()",
    }
    with reg.publish(pool, access=READ):
        times = race(statements, names, calls=2 if quick else 200, unroll=1)
    header("A batch of hits and its release", "Rows", "ns a row", "ns an empty call", "Ratio")
    batch, empty = times["batch"] / BLOCKS, times["empty"] / BLOCKS
    row(f"{BLOCKS:,}", f"{batch:.1f}", f"{empty:.1f}", f"{batch / empty:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few repeats: not for figures")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: both that work")
    options = parser.parse_args()
    logging.getLogger("nixl").setLevel(logging.WARNING)
    devices = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
    columns = "Step", "memtype", "Registered once", "Per transfer", "Per transfer, a call each"
    for device in [options.device] if options.device else devices:
        owners = Owners(device)
        header(f"The owner's microseconds a step (and memtype's ratio), on {device}", *columns)
        with owners.reg, owners.peer:
            weights(owners, options.quick)
            blocks(owners, options.quick)
            if device == "cpu":
                hits(owners.reg, options.quick)


if __name__ == "__main__":
    main()
