"""What it costs to hand a buffer to another process, beside torch.multiprocessing.

Each time is a round trip: send, map on the other side, let go there, and answer with one byte.
Run: python -m bench.share [--backend host|cuda] [--quick]
"""

import importlib.util
import multiprocessing
import socket
import statistics
import time

from bench.harness import heap_options
from memtype.heap import Heap, receive, send

MiB = 1 << 20
SIZES = (MiB, 256 * MiB)
ROUNDS = 5
TORCH = "torch.multiprocessing"


def importer(orders, sock):
    kept = []
    for order in iter(orders.recv, None):
        route, keep, count = order
        if route == TORCH:
            import torch.multiprocessing  # noqa: F401
        for _ in range(count):
            thing = orders.recv() if route == TORCH else receive(sock)
            if keep:
                kept.append(thing)
            elif route != TORCH:
                thing.free()
            del thing
            sock.send(b".")


class Exporter:
    def __init__(self, orders, sock, count):
        self.orders, self.sock, self.count = orders, sock, count

    def trips(self, route, thing, count, keep=False):
        self.orders.send((route, keep, count))
        times = []
        for _ in range(count):
            start = time.perf_counter()
            self.orders.send(thing) if route == TORCH else send(self.sock, thing)
            self.sock.recv(1)
            times.append(time.perf_counter() - start)
        return statistics.median(times) * 1e6

    def medians(self, cases):
        """Microseconds per trip for each case. The cases take turns."""
        turns = [[self.trips(*case, self.count) for case in cases] for _ in range(ROUNDS)]
        return [statistics.median(times) for times in zip(*turns, strict=True)]


def main():
    options = heap_options(__doc__)
    backend = options.backend
    context = multiprocessing.get_context("spawn")
    (orders, their_orders), (sock, their_sock) = context.Pipe(), socket.socketpair()
    child = context.Process(target=importer, args=(their_orders, their_sock), daemon=True)
    child.start()
    their_sock.close()
    heaps = {size: Heap(backend) for size in SIZES}
    cases = [("memtype.heap", heap.alloc(size)) for size, heap in heaps.items()]
    if importlib.util.find_spec("torch"):
        import torch.multiprocessing

        device = "cuda" if backend == "cuda" else "cpu"
        for size in SIZES:
            tensor = torch.zeros(size, dtype=torch.uint8, device=device)
            cases.append((TORCH, tensor.share_memory_()))
    exporter = Exporter(orders, sock, 1 if options.quick else 60)
    unmapped = exporter.medians(cases)
    for case in cases:
        exporter.trips(*case, 1, keep=True)
    mapped = exporter.medians(cases)
    orders.send(None)
    child.join()
    print(f"Back end {backend}; median round trip in us\n")
    print("| route | MiB | already mapped | mapped and unmapped each time |\n|---|---|---|---|")
    for (route, thing), kept, anew in zip(cases, mapped, unmapped, strict=True):
        print(f"| {route} | {thing.nbytes // MiB} | {kept:.0f} | {anew:.0f} |")


if __name__ == "__main__":
    main()
