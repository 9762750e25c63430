import pytest

from memtype._report.analysis.outliers import findings, held_bytes
from memtype._report.render.text import job_report
from tests.helpers import run_python
from tests.report import jobs

EXPECTED = {
    "temporaries": ("freed", "reuse the buffer"),
    "leak": ("held", "Release each lease"),
    "small_registry": ("evicted", "max_regions=14"),
    "flush_in_the_loop": ("dropped", "flush()"),
    "unpublished_pool": ("remote", "publish()"),
    "shared_memory": ("uncached", "keep()"),
}


@pytest.fixture(scope="module")
def dumps(tmp_path_factory):
    folder = tmp_path_factory.mktemp("jobs")
    run_python(f"""
        import contextlib, importlib.metadata, shutil  # once, and not in each of the forked ranks
        with contextlib.suppress(ImportError):
            import cuda.bindings.driver
        from tests.report import jobs

        folder = {str(folder)!r}
        for problem in jobs.PROBLEMS:
            planted = f"{{folder}}/{{problem.__name__}}"
            jobs.launch(problem, [2], planted)
            # The other ranks already did as advised, so only rank 2 runs again.
            shutil.copytree(planted, f"{{planted}}-advised", ignore=shutil.ignore_patterns("2.*"))
            jobs.launch(problem, [], f"{{planted}}-advised", only=[2])
        jobs.launch(jobs.healthy, [], f"{{folder}}/healthy")
        jobs.launch(jobs.temporaries, [0, 1, 3], f"{{folder}}/three")
    """)
    return folder


def rank_2(job):
    return next(rank for rank in job.ranks if rank.number == 2)


def counted(job):
    """Only the advice based on counts. Timings vary: a busy machine can slow any rank."""
    return [advice for advice in findings(job).advice if advice.kind != "slow"]


@pytest.mark.parametrize("problem", jobs.PROBLEMS, ids=lambda problem: problem.__name__)
def test_the_first_advice_names_the_rank_the_cause_and_the_line(dumps, problem):
    job = jobs.read(dumps / problem.__name__)
    kind, remedy = EXPECTED[problem.__name__]
    # If a busy machine stalls rank 2, that time has no cause, and is reported as "more misses".
    first = next(advice for advice in counted(job) if advice.kind != "more misses")
    assert (first.ranks, first.kind, first.site) == (("rank 2",), kind, jobs.planted_line(problem))
    assert first.problem.startswith("Rank 2: ")
    assert first.site in first.problem
    assert remedy in first.remedy
    assert 2 in [outlier.rank.number for outlier in findings(job).outliers]
    assert "Nothing to change" not in job_report(job)

    advised = jobs.read(dumps / f"{problem.__name__}-advised")
    assert counted(advised) == []
    [before], [after] = rank_2(job).registries, rank_2(advised).registries
    assert after.misses <= before.misses / 5
    assert held_bytes(rank_2(advised)) == 0
    for registry in (before, after):
        assert sum(cost.count for cost in registry.causes.values()) == registry.misses


def test_a_rank_is_an_outlier_even_if_its_lost_time_is_the_median(dumps):
    job = jobs.read(dumps / "flush_in_the_loop")
    for rank in job.ranks:
        rank.seconds_lost = (0.010, 0.007, 0.005, 0.002)[rank.number]
    assert [outlier.rank.number for outlier in findings(job).outliers] == [2]


def test_a_healthy_job_gets_no_advice(dumps):
    assert counted(jobs.read(dumps / "healthy")) == []


def test_ranks_that_share_a_cause_are_one_paragraph(dumps):
    [advice] = counted(jobs.read(dumps / "three"))
    assert advice.problem.startswith("Ranks 0-1, 3, ")
    assert advice.count == 3 * 199
