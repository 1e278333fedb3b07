"""Running a scheduler's command."""

import subprocess

import pytest

from airflow_torchx.runtime import remote_ops
from airflow_torchx.task.sigterm import Killed


def test_a_task_that_is_killed_does_not_wait_for_a_command_that_hangs(monkeypatch):
    started = []

    def killed(process, *_):
        started.append(process)
        raise Killed

    monkeypatch.setattr(subprocess.Popen, "communicate", killed)
    with pytest.raises(Killed):
        remote_ops.run(["sleep", "30"], "", 60, {})
    assert started[0].returncode == -9
