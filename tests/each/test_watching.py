"""When a sweep is polled, on a clock of the test's own."""

from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx.client import watcher
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.each import report


@pytest.fixture
def poll_times(monkeypatch):
    def run(seconds, seconds_left):
        clock = SimpleNamespace(now=0.0, monotonic=lambda: clock.now, time=lambda: clock.now)
        monkeypatch.setattr(watcher, "time", clock)
        watch, times = watcher.Watch("app", logs=False), []
        while clock.now < seconds:
            progress = report.count({"RUNNING": 1}, seconds_left(clock.now))
            watch.on_status(JobStatus(handle="handle", state=AppState.RUNNING, progress=progress), [], 0)
            clock.now += watch.pause
            times.append(clock.now)
        return times

    return run


@pytest.mark.parametrize("end", [51, 55, 59])
def test_a_sweep_is_polled_as_it_ends(poll_times, end):
    assert poll_times(end + 0.5, lambda now: max(end - now, 0))[-1] <= end + 1.5


def test_an_estimate_that_stays_wrong_costs_only_a_few_polls(poll_times):
    assert len(poll_times(3600, lambda now: max(100 - now, 0.5))) <= len(poll_times(3600, lambda _: None)) + 20
