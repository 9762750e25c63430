"""Dumps, advice and metrics of every cache, registry and heap in this process."""

import os

from memtype._report.analysis.advice import advise
from memtype._report.dump import collect, triggers, writer
from memtype._report.dump.exporter import Collector

__all__ = ["Collector", "advice", "dump"]


def dump(destination: str | os.PathLike[str] = "stdout") -> None:
    """Writes a dump now. `destination` works like MEMTYPE_STATS, but a failure raises.

    - "stdout", "stderr" and *.txt get a table, *.html a page, and any other file JSON.
    - A folder, or a name that ends in "/", gets memtype-{host}-{pid}.json.
    - A new name with no suffix is a file. Only in MEMTYPE_STATS, with several ranks, does such a
      name mean a folder.

    {pid}, {host} and {rank} are filled in, and missing folders are made. The rank comes from
    torchrun, Open MPI, PMI, PMIx or Slurm, in that order, or is 0. A process replaces its own dump
    atomically, and never another process's dump. If the parent or another running process already
    uses the file name, this process adds its pid to the name. A dump of an earlier process is
    renamed.
    """
    target = writer.expand(writer.anchor(os.fspath(destination)))
    snapshot = triggers.snapshot(thorough=True)
    snapshot.history = [collect.sample(snapshot)]
    writer.write(snapshot, target)


def advice() -> list[str]:
    """Advice for this process, costliest first. Names source lines only with MEMTYPE_ADVICE=1."""
    snapshot = collect.snapshot()
    return [
        f"{a.problem} {a.remedy}"
        for a in advise(snapshot.caches, snapshot.registries, uptime=snapshot.process.uptime)
    ]
