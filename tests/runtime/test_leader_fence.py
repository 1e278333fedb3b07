"""A leader that can reach neither the shared disk nor the scheduler kills its programs. One outage alone does not."""

import threading
from types import SimpleNamespace

import pytest

from airflow_torchx.runtime import fence
from airflow_torchx.runtime.record import JobFolder


@pytest.mark.parametrize(
    ("disk", "scheduler", "is_killed"),
    [("answers", "fails", False), ("hangs", "answers", False), ("hangs", "fails", True), ("hangs", "hangs", True)],
)
def test_the_programs_are_killed_only_when_both_are_silent(monkeypatch, tmp_path, disk, scheduler, is_killed):
    kills, polls, over = [], [], threading.Event()

    def sleep(seconds):
        polls.append(seconds)
        if sum(polls) > 400:
            raise TimeoutError
        if disk == "answers":
            watchdog.check_markers()

    def confirms_running():
        if scheduler == "hangs":
            over.wait()
        return scheduler == "answers"

    monkeypatch.setattr(fence, "time", SimpleNamespace(sleep=sleep))
    if scheduler == "hangs":
        monkeypatch.setattr(fence, "_SCHEDULER_TIMEOUT", 0)
    allocation = SimpleNamespace(confirms_running=confirms_running, kill_programs=lambda: kills.append(sum(polls)))
    allocation.folder = JobFolder(str(tmp_path))
    watchdog = fence.Fence(allocation)
    with pytest.raises(TimeoutError):
        watchdog._watch_disk(300)
    over.set()
    assert kills == [310] * is_killed
