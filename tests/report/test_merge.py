import sys

from memtype._report.analysis.causes import by_cause
from memtype._report.analysis.merge import merge
from memtype._report.analysis.outliers import findings
from memtype._report.dump import reader
from memtype._report.dump.schema import Cost, Held, Lookups, Reuse, Site
from memtype._report.render import page
from memtype._report.render.text import job_report
from tests.report.samples import HOSTILE, VERSION_1, WITH_CAUSES, WITH_CHECKS, cache, dump, registry


def test_counters_add_up_by_name_and_limits_do_not():
    def rank(number, **fields):
        by_type = {"host": Lookups(hits=3, misses=1)}
        reuse = [Reuse(regions=32, bytes=4096, count=5)]
        return dump(number, [cache(by_type=by_type)], [registry(reuse=reuse, **fields)])

    job = merge([rank(0), rank(1, max_regions=20), rank(2, name="other")])
    assert [(c.name, c.hits, c.by_type) for c in job.caches] == [
        ("default", 3000, {"host": Lookups(hits=9, misses=3)})
    ]
    nic, other = job.registries
    assert (nic.hits, nic.max_regions, other.hits) == (2000, 16, 1000)
    assert nic.reuse == [Reuse(regions=32, bytes=4096, count=10)]


def test_advice_for_the_job_is_about_the_limit_that_was_too_small():
    small = registry(max_regions=8, misses=60, reuse=[Reuse(regions=40, bytes=1, count=50)])
    job = merge([dump(0, registries=[registry(max_regions=64)]), dump(1, registries=[small])])
    assert "max_regions=40 (now 8)" in job_report(job).partition("Advice")[2]


def test_warming_up_on_many_ranks_is_no_cause_for_advice():
    warm = cache(sites={"train.py:1": Site(misses=4)})
    assert "Nothing to change" in job_report(merge([dump(rank, [warm]) for rank in range(64)]))


def test_only_the_newest_dump_of_a_process_counts():
    job = merge([dump(0, [cache(hits=9)], time=2.0), dump(0, [cache(hits=5)], time=1.0)])
    assert (job.caches[0].hits, job.superseded) == (9, 1)
    assert "1 earlier dump" in job_report(job)


def test_a_rank_includes_its_workers():
    job = merge([dump(0), dump(0, pid=7), dump(1)])
    assert [(r.label, r.caches[0].hits) for r in job.ranks] == [("rank 0", 2000), ("rank 1", 1000)]


def test_missing_ranks():
    assert merge([dump(r, world_size=8) for r in (1, 2, 5)]).missing == [(0, 0), (3, 4), (6, 7)]
    assert merge([dump(0), dump(2)]).missing == [(1, 1)]
    assert merge([dump(0, world_size=2**60)]).missing == [(1, 2**60 - 1)]
    assert merge([dump(), dump(pid=1)]).missing == []
    assert "Missing ranks: 1, 3-4" in job_report(merge([dump(0, world_size=5), dump(2)]))


def test_jitter_makes_no_outlier():
    dumps = [dump(r, registries=[registry(registrar_seconds=0.001 * (r + 1))]) for r in range(16)]
    assert findings(merge(dumps)).outliers == []


def test_outliers_come_by_seconds_lost_each_with_its_own_cause():
    shared = [cache(misses=40, slow_seconds=0.9, uncached={"driver 'x' has no stamp": 40})]
    dumps = [dump(r, shared) for r in range(8)]
    blocked = {"userfaultfd is refused": 800}
    dumps[2].registries = [registry(misses=800, registrar_seconds=0.5, uncached_reasons=blocked)]
    dumps[5].registries = [registry(registrar_seconds=30.0)]
    dumps[6].registries = [registry(misses=900, registrar_seconds=0.1)]
    slow, unguarded, fresh = findings(merge(dumps)).outliers
    assert [o.rank.number for o in (slow, unguarded, fresh)] == [5, 2, 6]
    assert "registrations are slow" in slow.cause
    assert "userfaultfd is refused" in unguarded.cause
    assert "had 940 misses, where the median rank had 48" in fresh.cause
    assert "'first use'" in fresh.cause
    advice = findings(merge(dumps)).advice
    for outlier in (slow, unguarded, fresh):
        assert advice[outlier.advice - 1].ranks == (outlier.rank.label,)
        assert outlier.cause in advice[outlier.advice - 1].problem


def test_names_cannot_steer_the_terminal():
    record = cache(name=HOSTILE, misses=50, uncached={HOSTILE: 50})
    for dumps in (
        [dump(0, [record], host=HOSTILE)],
        [dump(0, [record]), dump(host=HOSTILE, pid=1)],
    ):
        report = job_report(merge(dumps))
        assert "\x1b" not in report
        assert r"&amp;\n\x1b[31m" in report


def test_a_dump_without_causes_merges_with_one_that_has_them():
    old, new = reader.read(VERSION_1, 1 << 20), reader.read(WITH_CAUSES, 1 << 20)
    new.registries[0].name = old.registries[0].name
    job = merge([old, new])
    causes = by_cause(job.caches, job.registries)
    assert sum(c.misses for c in causes) == sum(r.misses for r in job.caches + job.registries)
    assert abs(sum(c.seconds for c in causes) - old.seconds_lost - new.seconds_lost) < 1e-9
    assert old.registries[0].miss_seconds == old.registries[0].registrar_seconds > 0
    assert "were not released" in job_report(job)


def test_the_work_of_a_report_is_linear_in_the_dumps():
    def calls(ranks):
        def rank(n):
            causes = {"freed": Cost(count=900, seconds=9.0)} if n % 3 == 0 else {}
            callers = {"freed": {f"send.py:1 <- job.py:{n}": Cost(count=900)}}
            return dump(n, registries=[registry(causes=causes, callers=callers)])

        dumps, events = [rank(n) for n in range(ranks)], []
        sys.setprofile(lambda *_: events.append(None))
        try:
            job = merge(dumps)
            length = len(job_report(job) + page.render(job))
        finally:
            sys.setprofile(None)
        return len(events), length

    (few, short), (many, long) = calls(100), calls(1000)
    assert many < 11 * few
    assert long < 1.2 * short


def test_one_long_name_does_not_widen_every_row():
    caches = [cache(name=str(n)) for n in range(2000)] + [cache(name="x" * 100_000)]
    assert len(job_report(merge([dump(0, caches)]))) < 1 << 20


def test_a_rank_that_holds_far_more_than_the_others_is_named_though_it_has_stopped_growing():
    def job(*holding):
        held = {"a.py:7": Held(leases=40, bytes=160 << 20, oldest_seconds=50, periods=1)}
        return merge(
            [dump(r, [], [registry(holders=held if r in holding else {})]) for r in range(4)]
        )

    [advice], [outlier] = findings(job(1)).advice, findings(job(1)).outliers
    assert (advice.ranks, advice.site, outlier.rank.number) == (("rank 1",), "a.py:7", 1)
    assert findings(job(0, 1, 2, 3)).advice == []


def test_libraries_that_make_their_own_system_calls_are_named():
    reason = "libgo.so makes its own memory system calls, and userfaultfd is refused"
    uncached = registry(misses=500, uncached_reasons={reason: 500})
    dumps = [dump(n, [cache(unheard_libraries=["/lib/libgo.so"] * bool(n))]) for n in range(3)]
    dumps[1].registries = [uncached]
    report = " ".join(job_report(merge(dumps)).split())
    assert "library libgo.so unheard 2 /lib/libgo.so makes its own" in report
    assert "Pass a numpy array or a tensor itself" in report


def test_findings_merge_across_ranks_and_with_dumps_that_have_none():
    first, second = (reader.read(WITH_CHECKS, 1 << 20) for _ in range(2))
    first.process.rank, second.process.rank = 0, 1
    job = merge([first, second, reader.read(VERSION_1, 1 << 20), reader.read(WITH_CAUSES, 1 << 20)])
    [check] = job.checks
    assert (check.registrations, [finding.count for finding in check.findings]) == (4, [18])
    for report in (job_report(job), page.render(job)):
        assert report.count("a transfer used a stale registration (NIXL, ranks 0-1, 18 times)") == 1
        assert "sync.py:12" in report
        assert "were not released" in report
    for report in (job_report(merge([first, second])), page.render(merge([first]))):
        assert "stale registration" in report
        assert "Nothing to change" not in report and "hit rate" not in report
