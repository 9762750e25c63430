"""Tells apart the runs whose dumps share a folder.

A run's id comes from torchrun, Open MPI, PMIx or a Slurm step. Otherwise memtype makes up an id,
and child processes inherit it. Dumps with different made-up ids still count as one run if they are
different ranks of the same world size, or if they have no rank and ran at the same time. Dumps with
no id join a run that lacks their ranks.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from memtype._report.dump.launcher import OWN
from memtype._report.dump.schema import Dump


class Run:
    def __init__(self, first: Dump) -> None:
        self.id = first.process.run
        self.dumps: list[Dump] = []
        self.ranks: set[int] = set()
        self.world_size = first.process.world_size
        self.start = self.end = first.process.time
        self.add([first])

    def add(self, dumps: Iterable[Dump]) -> None:
        for dump in dumps:
            self.dumps.append(dump)
            self.start = min(self.start, _start(dump))
            self.end = max(self.end, dump.process.time)
            if dump.process.rank is not None:
                self.ranks.add(dump.process.rank)


def _start(dump: Dump) -> float:
    return dump.process.time - dump.process.uptime


def split(dumps: Iterable[Dump]) -> list[Run]:
    """The runs, in the order in which they ended."""
    by_id = defaultdict(list)
    for dump in sorted(dumps, key=_start):
        by_id[dump.process.run].append(dump)
    parts = [part for group in by_id.values() for part in _attempts(group)]
    runs: list[Run] = []
    for part in sorted(parts, key=lambda part: part.end, reverse=True):
        if runs and _are_one_run(runs[-1], part):
            runs[-1].add(part.dumps)
            runs[-1].id = runs[-1].id or part.id
        else:
            runs.append(part)
    return runs[::-1]


def _attempts(dumps: list[Dump]) -> Iterator[Run]:
    """Splits dumps that share an id into runs. A new run begins when a rank starts again.

    That happens when torchrun restarts, or when a shell runs two jobs inside one Slurm step.
    """
    run = Run(dumps[0])
    for dump in dumps[1:]:
        if dump.process.rank in run.ranks and _start(dump) > run.end:
            yield run
            run = Run(dump)
        else:
            run.add([dump])
    yield run


def _are_one_run(later: Run, earlier: Run) -> bool:
    """Whether two sets of dumps with different ids are parts of one job."""
    if not later.ranks.isdisjoint(earlier.ranks):
        return False
    if not (later.id and earlier.id):  # written by a release that had no ids
        return True
    if not (later.id.startswith(OWN) and earlier.id.startswith(OWN)):
        return False
    # No launcher gave an id, so memtype made up both. The processes may still be one job: ranks
    # that were started one by one, or a server and its client.
    if later.ranks and earlier.ranks:
        return later.world_size == earlier.world_size
    return earlier.end >= later.start
