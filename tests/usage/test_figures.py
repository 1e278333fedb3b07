"""The arithmetic of usage, its line in the log, and the decisions about idle GPUs."""

from types import SimpleNamespace

import pytest

from airflow_torchx.models.usage import never_started, total, unmeasured, usage_of
from airflow_torchx.models.usage_summary import usage_summary, usage_summary_of
from airflow_torchx.runtime.slurm.allocated import parse
from airflow_torchx.runtime.usage import process_tree, tracker
from airflow_torchx.runtime.usage.meter import Allocated, Meter
from tests.usage.stored import attempt, run

TOTALS = {"cpu_seconds": 1.0, "peak_memory_mb": 10.0}


@pytest.mark.parametrize(
    ("runs", "kind", "lost"), [(1, None, 0), (1, "application", 0), (1, "preempted", 900), (3, None, 1800)]
)
def test_only_an_interruption_or_a_requeue_loses_work(runs, kind, lost):
    assert usage_of([run() for _ in range(runs)], kind, {})["lost_seconds"] == lost


def test_hours_add_up_peaks_do_not_and_utilization_is_weighted():
    short = run(seconds=1200, cpu_seconds=4800, gpu_utilization=0, peak_memory_mb=9000)
    usage = total([usage_of([each], None, {"cpu_hour": 0.75, "gpu_hour": 3}) for each in (run(), short)] + [None])
    assert usage == pytest.approx(
        {
            "queued_seconds": 2400,
            "run_seconds": 4800,
            "lost_seconds": 0,
            "cpu_hours": 16 / 3,
            "gpu_hours": 8 / 3,
            "peak_memory_mb": 9000,
            "cpu_utilization": 0.625,
            "gpu_utilization": 0.6,
            "peak_gpu_memory_mb": 40960,
            "cost": 12,
        }
    )


def test_what_was_not_measured_is_none():
    assert total([None, unmeasured()]) == unmeasured()
    assert usage_summary(unmeasured()) is None
    blind = Meter(Allocated(4, 2, None, None), [2]).usage(60, 1000, None)
    measured = {key for key, value in usage_of([blind], None, {}).items() if value is not None}
    assert measured == {"run_seconds", "lost_seconds", "cpu_hours", "gpu_hours"}


def test_the_line():
    assert usage_summary(usage_of([run()], "preempted", {"gpu_hour": 2.5}), 65536) == (
        "Usage: queued 20 min 0 s, ran 1 h 0 min, lost 15 min 0 s; 4 CPU hours at 50%; 2 GPU hours at 80%; "
        "used 3 of 64 GB of memory; 40 GB of GPU memory; cost 5.00. Ask for less memory, and the job may start sooner"
    )
    assert usage_summary(never_started(5, {})) == "Usage: queued 5 s, ran 0 s"


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({}, ""),
        ({"peak_memory_mb": 8100}, "Ask for more memory"),
        ({"gpu_utilization": 0.1}, "The GPUs were mostly idle"),
        ({"gpu_utilization": 0.1, "seconds": 60}, ""),
        ({"cpu_seconds": 60}, ""),
        ({"cpu_seconds": 60, "gpus": 0}, "The CPUs were mostly idle"),
        ({"cpu_seconds": 60, "gpus": 0, "cpus": 1}, ""),
        ({"unsaved_seconds": 3000}, "Save checkpoints more often"),
    ],
)
def test_advice_is_given_only_where_it_is_plain(changes, advice):
    given = usage_summary(usage_of([run(**changes)], "preempted", {}), 8192).partition(". ")[2]
    assert given.startswith(advice) if advice else not given


@pytest.mark.parametrize(("kind", "advised"), [("application", True), ("out_of_memory", False)])
def test_a_job_that_ran_out_of_memory_between_samples_is_not_told_to_ask_for_less(kind, advised):
    failed = attempt("a", kind)
    line = usage_summary_of({"state": "FAILED", "attempts": [failed], "usage": failed["usage"]})
    assert "used 3 of 64 GB" in line
    assert ("Ask for less memory" in line) == advised


def test_slurms_own_figures_win_over_what_was_asked_for():
    listing = "100|160|cpu=8,mem=1.5G,node=1,gres/gpu=2,gres/gpu:a100=2\n100|160|cpu=4,mem=1G\n"
    asked = Allocated(1, 1, None, None)
    assert parse(listing, asked, 165, is_script=True) == Allocated(12, 2, 1536, 60, 4.5)
    assert parse("slurm_load_jobs error", asked, 165, is_script=True) == asked


def test_a_large_jobs_memory_is_seldom_walked_and_its_forks_still_count_once(monkeypatch):
    walked = []
    monkeypatch.setattr(process_tree, "_shared_mb", lambda process: walked.append(process) or 0)
    ranks = [process_tree._Stat(pid, 0, 1, 0, 20_000, is_fork=False) for pid in range(2)]
    workers = [process_tree._Stat(pid, 0, 1, 0, 19_000, is_fork=True) for pid in range(2, 18)]
    assert (process_tree._Memory().megabytes(ranks + workers), walked) == (40_000, [])


def test_what_a_pools_workers_allocate_counts_without_a_walk():
    parent = process_tree._Stat(10, 0, 1, 0, 200, is_fork=False)
    workers = [process_tree._Stat(pid, 0, 10, 0, 10_200, is_fork=True) for pid in range(11, 27)]
    assert process_tree._Memory().megabytes([parent, *workers]) == 160_200


class TwoGpus:
    """A leader's tracker for two replicas with a GPU each, and its clock."""

    def __init__(self, monkeypatch, timeout=None):
        self.now = 0.0
        monkeypatch.setattr(tracker, "time", SimpleNamespace(monotonic=lambda: self.now, time=lambda: self.now))
        monkeypatch.setattr(tracker, "slot_roles", lambda plan: [{"gpus": 1}] * 2)
        plan = {"idle_gpu_timeout": timeout, "grace": 1}
        replicas = [SimpleNamespace(slot=SimpleNamespace(number=n), state="RUNNING") for n in range(2)]
        self.group = group = SimpleNamespace(replicas=replicas, notes=[], winding_down=False, ended=False)
        group.interrupt = lambda *args, **kwargs: setattr(group, "winding_down", True)
        self.usage = tracker.UsageTracker(SimpleNamespace(plan=plan, allocated=lambda: Allocated(2, 2, None, 0)), group)

    def watch(self, readings):
        """Pass a minute for each reading of the replicas' GPUs, and return the notes."""
        for percents in readings:
            for _ in range(2):
                self.now += 30
                for slot, percent in enumerate(percents):
                    sample = {"cpu": 1} if percent is None else {"gpu": percent, "gpu_memory_mb": 1}
                    self.usage.add(slot, TOTALS, sample)
                self.usage.check_gpus()
        return self.group.notes


@pytest.fixture
def watch_gpus(monkeypatch):
    return lambda readings, timeout=None: TwoGpus(monkeypatch, timeout).watch(readings)


def test_a_gpu_whose_replica_has_finished_counts_as_unused(monkeypatch):
    job = TwoGpus(monkeypatch)
    job.watch([(100, 100)] * 10)
    job.group.replicas[1].state = "SUCCEEDED"
    job.watch([(100,)] * 30)
    assert job.usage.runs(None)[0]["gpu_utilization"] == 50 / 80


def test_a_slow_start_is_run_time_and_a_suspension_is_not(monkeypatch):
    job = TwoGpus(monkeypatch)
    job.now += 300
    assert job.usage.runs(None)[0]["seconds"] == 300
    job.now += 3600
    assert job.usage.runs(None)[0]["seconds"] <= 330


def test_half_an_hour_of_idle_gpus_gets_one_warning(watch_gpus):
    assert watch_gpus([(0, 0)] * 29) == []
    assert watch_gpus([(0, 0)] * 90) == [
        "Warning: the job has held its GPUs at 0% for 30 minutes. Recovery(idle_gpu_timeout=...) ends such a job"
    ]


@pytest.mark.parametrize("readings", [[(0, 3)] * 60, ([(0, 0)] * 9 + [(1, 0)]) * 6, [(0, None)] * 60])
def test_a_gpu_that_works_now_and_then_or_cannot_be_read_is_not_idle(watch_gpus, readings):
    assert watch_gpus(readings, timeout=600) == []


def test_a_timeout_that_cannot_work_says_so(watch_gpus):
    (note,) = watch_gpus([(None, None)] * 60, timeout=600)
    assert note.startswith("Warning: idle_gpu_timeout cannot end this job")
