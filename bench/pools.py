"""How long a large pool takes to allocate and pin, beside what programs do today.

Each time is taken in a new process. The GPU tables need CUDA and torch, and the others io_uring and
root, or a large enough ulimit -l.
Run: python -m bench.pools [--backend host|cuda] [--quick]
"""

import mmap
import multiprocessing
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from statistics import median

import memtype
from bench.harness import header, heap_options, row
from memtype.heap import Heap, alloc
from registry import Access, Registry
from registry.registrars import GpuHost, IoUring

MiB, GiB = 1 << 20, 1 << 30


def plain_mapping(nbytes):
    return mmap.mmap(-1, nbytes, mmap.MAP_PRIVATE)


def warm_up(nbytes):
    """Touches the pages that the timed call will get.

    A virtual machine may give free pages back to its host, and then faults twice on each. Linux
    does that every two seconds, so it can still spoil a round: the tables show the range.
    """
    alloc(nbytes + nbytes // 4).free()


def with_io_uring(way, nbytes):
    import numpy

    make = {"numpy.empty": lambda n: numpy.empty(n, "u1"), "alloc": alloc, "Heap": Heap().alloc}
    registrar = IoUring()
    registry = Registry(registrar)
    registry.acquire(bytearray(1)).release()  # starts the hooks
    warm_up(nbytes)
    start = time.perf_counter()
    pool = make.get(way, plain_mapping)(nbytes)
    address = memtype.extent(pool)[0]
    for at in range(address, address + nbytes, GiB):  # the most that older kernels take
        size = min(GiB, address + nbytes - at)
        if way == "mmap, through a Registry":
            registry.acquire(at, size).release()
        else:
            registrar.register(at, size, memtype.detect(at, size), Access.READ | Access.WRITE)
    return (time.perf_counter() - start,)


def with_cuda(way, nbytes):
    """The seconds to pin, the longest that another thread's GPU call took, and the copy's GB/s."""
    import torch

    def pin_a_new_tensor():
        tensor = torch.empty(nbytes, dtype=torch.uint8)
        if way == "GpuHost":
            return tensor, registry.acquire(tensor)
        assert not int(torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), nbytes, 1))
        return tensor, None

    ways = {
        "torch's pin_memory": lambda: [torch.empty(nbytes, dtype=torch.uint8, pin_memory=True)],
        "alloc": lambda: [torch.from_dlpack(alloc(nbytes, memtype.MemType.PINNED))],
    }
    target = torch.zeros(min(nbytes, GiB), dtype=torch.uint8, device="cuda")
    registry, calls, stop = Registry(GpuHost()), [], threading.Event()
    registry.acquire(bytearray(1)).release()
    alloc(1, memtype.MemType.PINNED).free()

    def use_the_gpu():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.wait(0.001):
                target[:64].zero_()
                torch.cuda.current_stream().synchronize()
                calls.append(time.perf_counter())

    (thread := threading.Thread(target=use_the_gpu)).start()
    while len(calls) < 20:
        time.sleep(0.01)
    warm_up(nbytes)
    first, start = len(calls) - 1, time.perf_counter()
    pool = ways.get(way, pin_a_new_tensor)()
    seconds = time.perf_counter() - start
    time.sleep(0.02)
    stop.set()
    thread.join()
    held = max(b - a for a, b in zip(calls[first:], calls[first + 1 :], strict=False))
    assert pool[0].is_pinned()
    for _ in range(2):
        start = time.perf_counter()
        target.copy_(pool[0][-len(target) :])
        torch.cuda.synchronize()
    return seconds, held, len(target) / (time.perf_counter() - start) / 1e9


def measure(function, cases, rounds):
    """For each case, a sorted list of each of its figures. The cases take turns."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as pool:
        turns = [[pool.submit(function, *case).result() for case in cases] for _ in range(rounds)]
    return [
        [sorted(figures) for figures in zip(*results, strict=True)]
        for results in zip(*turns, strict=True)
    ]


def compare(title, function, ways, nbytes, rounds, *columns):
    header(f"{title}: {nbytes // MiB} MiB", "way", "seconds", "range", "times as fast", *columns)
    results = measure(function, [(way, nbytes) for way in ways], rounds)
    peer = median(results[0][0])
    for way, (times, *more) in zip(ways, results, strict=True):
        seconds, spread = median(times), f"{times[0]:.3f} to {times[-1]:.3f}"
        others = [f"{median(figures):.3g}" for figures in more]
        row(way, f"{seconds:.3f}", spread, f"{peer / seconds:.1f}", *others)


def main():
    options = heap_options(__doc__)
    rounds, scale = (1, 8) if options.quick else (3, 1)
    if options.backend == "cuda":
        function, nbytes = with_cuda, 8 * GiB // scale
        columns = "another thread's GPU call waits, s", "copy, GB/s"
        for title, ways in [
            ("A pinned pool", ["torch's pin_memory", "alloc"]),
            ("Pinning a new tensor", ["cudaHostRegister", "GpuHost"]),
        ]:
            compare(title, function, ways, nbytes, rounds, *columns)
    else:
        function, nbytes = with_io_uring, 2 * GiB // scale
        ways = ["mmap", "mmap, through a Registry", "numpy.empty", "alloc", "Heap"]
        for size in (nbytes, nbytes // 8):
            compare("Allocate, and register with io_uring", function, ways, size, rounds)
    small, large = measure(function, [("alloc", nbytes // 10), ("alloc", nbytes)], rounds)
    growth = median(large[0]) / median(small[0])
    print(f"\nWith alloc, ten times the pool takes {growth:.1f} times as long.")


if __name__ == "__main__":
    main()
