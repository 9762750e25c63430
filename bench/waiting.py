"""What waiting for an idle stream adds to a hit, beside the framework's own synchronize().

python -m bench.waiting [--quick]      (needs an NVIDIA GPU, and torch or CuPy)

Most of the cost is the driver's cuStreamQuery. With driver 580, that call and synchronize() both
take over a microsecond longer from a memset until the next device synchronisation. A sum makes one,
so the last rows, which follow a sum, show that cost.
"""

import argparse
import contextlib
import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np

import memtype
from bench.harness import NullRegistrar, header, race, row
from registry import Registry

ROWS, ROW_BYTES = 256, 4096
CALLS = {
    "an array": "reg.acquire(array, wait={})",
    "an address": "reg.acquire(address, 4096, wait={})",
    f"a table of {ROWS} rows": "reg.acquire_many(table, wait={})",
}


def frameworks() -> Iterator[tuple[str, Any, Any, dict[str, Any]]]:
    """Each name, an array, a function that gives the current stream, and side streams to enter.

    They are imported in turn, so an address waits for torch alone and then for both.
    """
    if importlib.util.find_spec("torch"):
        import torch

        if torch.cuda.is_available():
            array = torch.empty(ROWS * ROW_BYTES, dtype=torch.uint8, device="cuda")
            side = torch.cuda.stream(torch.cuda.Stream())
            yield "torch", array, torch.cuda.current_stream, {"side": side}
    if importlib.util.find_spec("cupy"):
        import cupy

        array = cupy.empty(ROWS * ROW_BYTES, np.uint8)
        sides = {"side": cupy.cuda.Stream(non_blocking=True), "blocking": cupy.cuda.Stream()}
        yield "CuPy", array, cupy.cuda.get_current_stream, sides


def measure(label: str, array: Any, current_stream: Any, calls: int) -> None:
    address = memtype.extent(array)[0]
    table = np.array([(address + i * ROW_BYTES, ROW_BYTES) for i in range(ROWS)], np.uint64)
    with Registry(NullRegistrar()) as reg:
        reg.acquire(array).release()
        names = {"reg": reg, "array": array, "address": address, "table": table}
        for what, call in CALLS.items():
            statements = {
                "no wait": f"{call.format(False)}.release()",
                "ours": f"{call.format(True)}.release()",
                "theirs": f"current().synchronize(); {call.format(False)}.release()",
            }
            base, ours, theirs = race(
                statements, names | {"current": current_stream}, calls
            ).values()
            ours, theirs = ours - base, theirs - base
            row(label, what, f"{base:.0f}", f"{ours:.0f}", f"{theirs:.0f} ({theirs / ours:.1f}x)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--quick", action="store_true", help="a smoke run: its times mean nothing")
    calls = 100 if parser.parse_args().quick else 3000
    columns = "Hit, `wait=False`", "Waiting adds", "`synchronize()` adds"
    header("An idle stream: ns a call", "Stream", "Lease on", *columns)
    used = []
    for name, array, current_stream, sides in frameworks():
        used.append((name, array, current_stream))
        for stream, entered in {"default": contextlib.nullcontext(), **sides}.items():
            with entered:
                measure(f"{name}, {stream}", array, current_stream, calls)
    for name, array, current_stream in used:
        array.sum().item()
        measure(f"{name}, default, after a sum", array, current_stream, calls)


if __name__ == "__main__":
    main()
