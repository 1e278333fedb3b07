"""The same jobs through this provider and through stock TorchX. Both retry all but a job's failure and a timeout."""

import json
import os
from datetime import timedelta
from pathlib import Path

from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule
from airflow.sdk.exceptions import AirflowTaskTimeout
from torchx.specs import AppDef, AppState, Resource, Role

from airflow_torchx.exceptions import ApplicationFailed
from airflow_torchx.operators import TorchXOperator

PLAN = json.loads(Path(__file__).with_suffix(".json").read_text())
FOLDER = Path(PLAN["folder"])
FINAL = RetryRule(exception=[ApplicationFailed, AirflowTaskTimeout], action=RetryAction.FAIL)
RETRIES = {"retries": 10, "retry_delay": timedelta(seconds=2), "retry_policy": ExceptionRetryPolicy(rules=[FINAL])}


def run_with_stock_torchx(name, args, num_replicas, **_):
    from torchx.runner import get_runner

    os.chdir(FOLDER)  # Its logs go to the current folder.
    size = Resource(cpu=1, gpu=0, memMB=100)
    role = Role(name, "", entrypoint="sh", args=args, num_replicas=num_replicas, resource=size)
    runner = get_runner()
    handle = runner.run(AppDef(name, [role]), "slurm")
    status = None
    try:
        status = runner.wait(handle, wait_interval=2)
    finally:
        # Its `log_lines` waits for a running job, and raises on a cancelled one.
        for log in FOLDER.glob(f"slurm-{handle.rpartition('/')[2]}-*.out"):
            print(log.read_text())
        if not status:
            runner.cancel(handle)
    if status.state != AppState.SUCCEEDED:
        raise ApplicationFailed(str(status))


def jobs(rival, group):
    for job in PLAN["groups"][group]:
        args = [FOLDER / "chaos_job.sh", FOLDER / rival / job["name"], job["seconds"], job["code"], "${replica_id}"]
        cfg = {"sbatch_args": f"--nodes={job['replicas']}"}
        more = {"num_replicas": job["replicas"], "cfg": cfg}
        if job["items"]:
            args, more["each"] = [FOLDER / "chaos_item.sh", args[1], "${item}"], list(range(job["items"]))
        if job["held_for"]:
            more["fallbacks"] = [{"torchx_conn_id": "other", "cfg": dict(cfg)}]
            more["queue_timeout"] = PLAN["queue_timeout"]
            cfg["sbatch_args"] += f" --begin=now+{job['held_for']}"
        yield {"name": job["name"], "args": [str(arg) for arg in args], **more}


def limit(group):
    return timedelta(seconds=PLAN["timeout"]) if "endless" in group else None


with DAG("ours", default_args=RETRIES):
    for group in PLAN["groups"]:
        TorchXOperator.partial(
            task_id=group,
            torchx_conn_id="cluster",
            entrypoint="sh",
            poll_interval=2,
            deferrable="deferred" in group,
            execution_timeout=limit(group),
            retry_policy=ExceptionRetryPolicy(rules=[] if "sweep" in group else [FINAL]),
        ).expand_kwargs(list(jobs("ours", group)))

with DAG("stock", default_args=RETRIES):
    for group in (group for group in PLAN["groups"] if not group.startswith(tuple(PLAN["ours_only"]))):
        PythonOperator.partial(
            task_id=group, python_callable=run_with_stock_torchx, execution_timeout=limit(group)
        ).expand(op_kwargs=list(jobs("stock", group)))
