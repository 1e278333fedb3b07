"""Task states as tasks store them, and a database that holds them."""

import json
import time
from datetime import datetime, timezone

from airflow.models.task_state_store import TaskStateStoreModel
from sqlalchemy import insert

from airflow_torchx._compat.database import HAS_REGIONS
from airflow_torchx.models.status import Attempt
from airflow_torchx.models.usage import usage_of
from airflow_torchx.runtime.record import RunUsage
from airflow_torchx.task.state import ClusterRef, SubmittedJob, TaskState, TryInfo, encode


def run(**changes):
    """An hour on 4 CPUs and 2 GPUs, after 20 minutes in the queue, with a checkpoint 15 minutes before its end."""
    times = {"queued_seconds": 1200, "seconds": 3600, "unsaved_seconds": 900, "until": time.time()}
    used = {"cpu_seconds": 7200, "peak_memory_mb": 3072, "gpu_utilization": 0.8, "peak_gpu_memory_mb": 40960}
    return RunUsage(**{**times, "cpus": 4, "gpus": 2, "memory_mb": 65536, **used, **changes})


def attempt(name, kind=None, host=None, days_ago=0):
    return Attempt(
        handle=f"slurm://airflow/{name}",
        scheduler_id="1",
        state="FAILED" if kind else "SUCCEEDED",
        kind=kind,
        message=kind,
        host=host,
        usage=usage_of([run()], kind, {"gpu_hour": 2.5}),
        allocated_memory_mb=65536,
        ended_at=time.time() - days_ago * 86400,
    )


def state(*attempts, cleared=(), handle=None, is_sensor=False):
    job = SubmittedJob(
        key=None if is_sensor else "train/key",
        cluster=ClusterRef(conn_id="cluster", scheduler="slurm", cfg={"job_root": "/shared/jobs"}),
        lineage="train/lineage",
        try_number=1,
        handle=handle or attempts[-1]["handle"],
        submitted=True,
    )
    try_info = TryInfo(try_number=1, max_tries=0, retries=0)
    return encode(
        TaskState(try_info=try_info, started=0, lineage=job.lineage, job=job, attempts=attempts, cleared=cleared)
    )


def store(engine, states):
    """Store task states, which are given by DAG, task and the number of their run."""
    rows = [
        {
            "dag_id": dag_id,
            "task_id": task_id,
            "run_id": f"run_{number}",
            "dag_run_id": hash((dag_id, number)) % 2**31,
            "region_index" if HAS_REGIONS else "map_index": -1,
            "key": "torchx",
            "value": json.dumps(value),
            "updated_at": datetime.now(timezone.utc),
        }
        for (dag_id, task_id, number), value in states.items()
    ]
    with engine.begin() as connection:
        connection.execute(insert(TaskStateStoreModel), rows)
