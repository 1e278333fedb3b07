"""How the leader of a Slurm job learns why it was signalled."""

import os

from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.slurm.leader import SlurmAllocation


def test_a_scancel_is_seen_although_its_signal_also_kills_the_leaders_squeue(tmp_path, monkeypatch):
    squeue = tmp_path / "squeue"
    squeue.write_text(f"#!/bin/sh\nmkdir {tmp_path}/asked 2>/dev/null && kill -TERM $$\necho CANCELLED\n")
    squeue.chmod(0o700)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    assert SlurmAllocation(JobFolder(str(tmp_path)), {"scheduler": {"steps": []}}, "7").state() == "cancelled"
