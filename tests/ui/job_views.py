"""A task instance as the tab finds it, without Airflow's database."""

from airflow_torchx.task.state import ClusterRef, SubmittedJob, TaskState, TryInfo
from airflow_torchx.ui.job_view import JobView
from airflow_torchx.worker.lookup import TaskKey, TaskRow


def running_task(handle, **place):
    job = SubmittedJob(
        key="key", place=ClusterRef(**place), lineage="line", try_number=1, handle=handle, submitted=True
    )
    ledger = TaskState(turn=TryInfo(try_number=1, max_tries=0, retries=0), started=0, lineage="line", job=job)
    return JobView.of(TaskKey("dag", "run", "task", -1), TaskRow("running", ledger))
