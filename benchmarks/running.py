"""Two cores cannot run a thousand jobs. Queued ones can be given the files of running ones, as after a requeue."""

from __future__ import annotations

import json
from collections.abc import Iterable
from pathlib import Path

from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.record import JobFolder, Record


def give_files(jobs: Iterable[JobStatus]) -> None:
    for job in jobs:
        folder = JobFolder(job.job_dir)
        running = Record(
            version=record.VERSION,
            scheduler_id=job.scheduler_id,
            host="n1",
            ended=False,
            error=None,
            has_result=False,
            result=None,
            replicas=[{**replica, "host": "n1", "state": "RUNNING"} for replica in job.replicas],
            restarts=0,
            events=[],
        )
        Path(folder.replica("worker/0")).mkdir(parents=True, exist_ok=True)
        Path(folder.stream("worker/0", "combined")).touch()
        atomic_files.write(folder.claim, job.scheduler_id.encode())
        atomic_files.write(folder.record, json.dumps(running).encode())
