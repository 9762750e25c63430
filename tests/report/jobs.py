"""Four-rank jobs on real memory. Each runs with one planted problem, or with the advised fix.

Every send goes through one wrapper. `python -m tests.report.jobs` runs them all with the io_uring
registrar, and compares the reported seconds lost with a stopwatch.
"""

import contextlib
import inspect
import mmap
import os
import sys
import tempfile
import time
import traceback
from pathlib import Path

from memtype._report.analysis.merge import merge
from memtype._report.dump import collect, reader, writer
from registry import Access, Registry
from registry.registrars import IoUring
from tests.report.workloads import Registrar

RANKS = 4


class Rank:
    def __init__(self, registrar, nbytes, steps, **limits):
        self.registry = Registry(registrar, name="nic", **limits)
        self.nbytes, self.steps = nbytes, steps
        self.stopwatch = 0.0
        self.history = []

    def buffer(self, times=1, flags=mmap.MAP_PRIVATE):
        pages = mmap.mmap(-1, times * self.nbytes, flags=flags)
        pages.write(bytes(len(pages)))
        return pages

    @contextlib.contextmanager
    def timed(self):
        began = time.perf_counter()
        yield
        self.stopwatch += time.perf_counter() - began

    def send(self, buffer, access=None, release=True):
        with self.timed():
            lease = self.registry.acquire(buffer, access=access)
            if release:
                lease.release()
        return lease

    def run(self):
        """The steps of a healthy job: a few buffers that are sent again and again."""
        weights = [self.buffer() for _ in range(4)]
        for step in range(self.steps):
            self.send(weights[step % 4])
            yield step
            if step % (self.steps // 10) == 0:
                self.history.append(collect.sample(collect.snapshot()))


def healthy(rank, planted):
    for step in rank.run():
        if step % 100 == 0:
            rank.send(rank.buffer())  # a checkpoint


def temporaries(rank, planted):
    reused = rank.buffer()
    for _ in rank.run():
        rank.send(rank.buffer() if planted else reused)  # planted


def leak(rank, planted):
    sent = []
    for _ in rank.run():
        buffer = rank.buffer() if planted or not sent else sent[0][0]
        sent.append((buffer, rank.send(buffer, release=not planted)))  # planted
        time.sleep(0.002)


def small_registry(rank, planted):
    layers = [rank.buffer() for _ in range(10)]
    for step in rank.run():
        for layer in layers[step % 2 :: 2]:
            rank.send(layer)  # planted


def flush_in_the_loop(rank, planted):
    gradients = [rank.buffer() for _ in range(2)]
    for _ in rank.run():
        for gradient in gradients:
            rank.send(gradient)  # planted
        if planted:
            with rank.timed():
                rank.registry.flush()


def unpublished_pool(rank, planted):
    pool = memoryview(rank.buffer(8))
    publish = rank.registry.publish
    with contextlib.nullcontext() if planted else publish(pool, access=Access.REMOTE_READ):
        for step in rank.run():
            block = pool[step % 8 * rank.nbytes :][: rank.nbytes]
            rank.send(block, Access.REMOTE_READ)  # planted


def shared_memory(rank, planted):
    batch = rank.buffer(flags=mmap.MAP_SHARED)
    with contextlib.nullcontext() if planted else rank.registry.keep(batch):
        for _ in rank.run():
            rank.send(batch)  # planted


PROBLEMS = [temporaries, leak, small_registry, flush_in_the_loop, unpublished_pool, shared_memory]


def planted_line(problem):
    lines, first = inspect.getsourcelines(problem)
    return f"{__file__}:{first + next(n for n, line in enumerate(lines) if '# planted' in line)}"


def _run_rank(problem, planted, folder, registrar, nbytes, steps):
    limits = {"max_regions": 8} if problem is small_registry and planted else {}
    rank = Rank(registrar(), nbytes, steps, **limits)
    problem(rank, planted)
    dump = collect.snapshot(thorough=True)
    dump.history = [*rank.history, collect.sample(dump)]
    writer.write(dump, f"{folder}/{os.environ['RANK']}.json")
    Path(folder, f"{os.environ['RANK']}.stopwatch").write_text(str(rank.stopwatch))


def launch(problem, bad_ranks, folder, registrar=Registrar, nbytes=1 << 16, steps=200, only=None):
    """Forks the ranks one after the other, so that they do not slow each other."""
    for number in only or range(RANKS):
        if not os.fork():
            try:
                os.environ.update(RANK=str(number), WORLD_SIZE=str(RANKS), MEMTYPE_ADVICE="1")
                _run_rank(problem, number in bad_ranks, folder, registrar, nbytes, steps)
                os._exit(0)
            finally:
                traceback.print_exc()
                os._exit(1)
        assert os.wait()[1] == 0


def read(folder):
    return merge([reader.read(path, 1 << 24) for path in Path(folder).glob("*.json")])


def main():
    def lost(problem, bad_ranks):
        with tempfile.TemporaryDirectory() as folder:
            launch(
                problem, bad_ranks, folder, IoUring, int(sys.argv[1]) if sys.argv[1:] else 2 << 20
            )
            [rank] = (rank for rank in read(folder).ranks if rank.number == 2)
            return rank.seconds_lost, float(Path(folder, "2.stopwatch").read_text())

    print(
        "| problem | reported, ms | stopwatch, ms | ratio | as advised, ms |\n|---|---|---|---|---|"
    )
    for problem in PROBLEMS:
        (reported, stopwatch), (_, after) = lost(problem, [2]), lost(problem, [])
        cells = f"{reported * 1e3:.0f} | {stopwatch * 1e3:.0f} | {reported / stopwatch:.2f}"
        print(f"| {problem.__name__} | {cells} | {after * 1e3:.0f} |", flush=True)


if __name__ == "__main__":
    main()
