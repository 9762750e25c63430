"""What `memtype stats` adds to a job's report: the list of runs, and the whole as JSON."""

import json
import time
from collections.abc import Sequence
from typing import Any

from memtype._report.analysis.causes import by_cause
from memtype._report.analysis.merge import Job, Rank
from memtype._report.analysis.outliers import Findings, findings
from memtype._report.dump.runs import Run
from memtype._report.units import count, duration, plain

_LISTED = 10
_LAST_DATE = 253402128000  # 9999-12-30


def run_list(runs: Sequence[Run], chosen: Sequence[Run]) -> str:
    """The list of runs, as text. It is empty if there is only one run."""
    if len(runs) < 2:
        return ""
    if len(chosen) > 1:
        return f"These dumps are of {len(runs):,} runs, which are added up.\n\n"
    lines = [
        f"These dumps are of {len(runs):,} runs. The report is on the one marked *.",
        "--run N picks another, and --run all adds them up.",
    ]
    for number, run in enumerate(runs, 1):
        if run in chosen or number > len(runs) - _LISTED:
            started = time.localtime(min(max(run.start, 0), _LAST_DATE))
            lines.append(
                f"{'*' if run in chosen else ' '}{number:3}. {time.strftime('%F %T', started)}  "
                f"{plain(run.dumps[0].process.command[:200])}, "
                f"{count(len(run.dumps), 'dump')}, {duration(run.end - run.start)}"
            )
    return "\n".join(lines) + "\n\n"


def _rank(rank: Rank, outlier: bool) -> dict[str, Any]:
    return {
        "rank": rank.number,
        "label": rank.label,
        "processes": [{"host": d.process.host, "pid": d.process.pid} for d in rank.dumps],
        "seconds_lost": rank.seconds_lost,
        "pinned_bytes": sum(registry.bytes for registry in rank.registries),
        "held_bytes": sum(registry.held_bytes for registry in rank.registries),
        "causes": [cause._asdict() for cause in by_cause(rank.caches, rank.registries)],
        "outlier": outlier,
    }


def as_json(job: Job, runs: Sequence[Run], chosen: Sequence[Run], errors: Sequence[str]) -> str:
    """The report of `memtype stats --json`. Later releases may add keys.

    - `format`, `version`: "memtype-report" and 1.
    - `runs`: each run that was found. `start` and `end` are Unix times.
    - `processes`, `seconds_lost`: how many processes, and their time in misses.
    - `caches`, `registries`, `heaps`, `checks`: as in a dump, added up by name.
    - `ranks`: the one that lost most time comes first. Each cause has `name`, `misses`, `seconds`.
    - `missing_ranks`: the first and last rank of each gap.
    - `advice`: each has `kind`, `subject`, `ranks` (labels), `site`, `count`, `seconds`, `bytes`,
      `problem` and `remedy`. The costliest comes first.
    - `errors`: a message for each file that could not be read.
    """
    found = findings(job) if job.dumps else Findings([], [])
    outliers = {id(outlier.rank) for outlier in found.outliers}
    reported = set(chosen)
    report = {
        "format": "memtype-report",
        "version": 1,
        "runs": [
            {
                "number": number,
                "id": run.id,
                "command": run.dumps[0].process.command,
                "start": run.start,
                "end": run.end,
                "dumps": len(run.dumps),
                "reported": run in reported,
            }
            for number, run in enumerate(runs, 1)
        ],
        "processes": len(job.dumps),
        "seconds_lost": sum(rank.seconds_lost for rank in job.ranks),
        "caches": job.caches,
        "registries": job.registries,
        "heaps": job.heaps,
        "checks": job.checks,
        "ranks": [_rank(rank, id(rank) in outliers) for rank in job.ranks],
        "missing_ranks": job.missing,
        "advice": found.advice,
        "errors": errors,
    }
    return json.dumps(report, default=vars, indent=1) + "\n"
