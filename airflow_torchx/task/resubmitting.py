"""What a task's next job takes from the ones before it, and when another would only fail in the same way."""

from collections.abc import Callable
from dataclasses import replace

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.memory import NoMoreMemory, more_memory, with_allowed_memory
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.recovery import hosts_to_avoid
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.quarantine import Quarantine
from airflow_torchx.task.state import TaskState

#: Builds the job as the task's arguments describe it, with the client that would submit it.
NextJob = Callable[[], tuple[ClusterClient, JobSpec]]

_MOST_JOBS_WITHOUT_PROGRESS = 2


class ResubmitWouldNotHelp(Exception):
    """A resubmit that the task's ``Recovery`` allows would not help. The message says why."""


def prepare_resubmit(state: TaskState, ended: JobStatus, next_job: NextJob | None) -> TaskState:
    """Return the state from which the job is resubmitted, or raise ``ResubmitWouldNotHelp``."""
    if state.jobs_without_progress >= _MOST_JOBS_WITHOUT_PROGRESS:
        raise ResubmitWouldNotHelp(
            f"{state.jobs_without_progress} jobs in a row met their time limit and changed nothing in "
            f'{ended.checkpoint_dir}; save checkpoints more often, or raise cfg["time"]'
        )
    if not (ended.error and ended.error["kind"] == "out_of_memory" and next_job):
        return state
    if ended.error.get("memory") != "host":
        raise ResubmitWouldNotHelp("more host memory would not help")
    try:
        return state.updated(more_memory=more_memory(*next_job(), state.more_memory, ended.scheduler_id))
    except NoMoreMemory as why:
        raise ResubmitWouldNotHelp(str(why)) from None


def with_reason(ended: JobStatus, why: ResubmitWouldNotHelp) -> JobStatus:
    """Return the status with the reason in its error's first line, which is where people look."""
    assert ended.error
    error = ended.error.copy()
    first, newline, rest = error["message"].partition("\n")
    error["message"] = f"{first.rstrip('.')}. It is not resubmitted, as {why}{newline}{rest}"
    return replace(ended, error=error)


def adjusted_for_failures(client: ClusterClient, job: JobSpec, state: TaskState, quarantine: Quarantine) -> JobSpec:
    """Return the job with the hosts to keep off, and with more memory if an earlier one ran out."""
    if job.recovery and job.recovery.out_of_memory:
        job = with_allowed_memory(client, job, state.more_memory)
    own = hosts_to_avoid(job.recovery, state.attempts, state.failed_hosts)
    return replace(job, avoid_hosts=own, quarantined_hosts=quarantine.hosts())
