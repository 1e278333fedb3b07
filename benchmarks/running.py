"""Two cores cannot run a thousand jobs. Queued ones can be given the files of running ones, as after a requeue."""

from __future__ import annotations

import json
from collections.abc import Iterable

from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime import atomic_files, record
from airflow_torchx.runtime.record import JobFolder, Record
from airflow_torchx.runtime.replica.output import LogFiles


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
        LogFiles(folder, "worker/0").write("stdout", b"")
        atomic_files.write(folder.claim, job.scheduler_id.encode())
        atomic_files.write(folder.record, json.dumps(running).encode())
