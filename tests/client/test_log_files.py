"""Reading a job's log files, whatever has become of them or of the cluster."""

import os
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import Handle
from airflow_torchx.runtime import remote_ops
from tests.bare import client, finish, shell


@pytest.mark.parametrize("make", [lambda path: path.symlink_to("other"), os.mkfifo, Path.mkdir])
def test_a_log_that_is_no_plain_file_is_empty_and_spoils_no_other(tmp_path, make):
    log, other = tmp_path / "log", tmp_path / "other"
    other.write_text("text")
    make(log)
    slices = [(str(path), 0, 100, False) for path in (log, log / "below", other)]
    assert remote_ops.read(slices) == [(0, b"", 0), (0, b"", 0), (0, b"text", 4)]


def test_following_outlasts_an_outage_and_seldom_asks_the_scheduler(monkeypatch):
    local = client("local")
    job, ended = finish(local, shell("echo first"))
    app_id, slept, polls = Handle.parse(job.handle).app_id, [], []

    def running_for_300_seconds(app_ids):
        polls.append(sum(slept))
        if len(polls) == 2:
            raise ClusterUnreachable("no route")
        return {app_id: ended if sum(slept) >= 300 else replace(ended, state=AppState.RUNNING)}

    clock = SimpleNamespace(sleep=slept.append, monotonic=lambda: sum(slept))
    monkeypatch.setattr("airflow_torchx.backends.cluster_client.time", clock)
    monkeypatch.setattr(local, "statuses", running_for_300_seconds)
    assert list(local.lines(app_id, "worker/0", follow=True)) == ["first\n"]
    assert 300 <= polls[-1] <= 310
    assert len(polls) < 50
