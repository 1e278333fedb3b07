"""Parses the output of Slurm's commands. Text formats are used, as ``--json`` is slow and changes shape."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from torchx.specs import AppState

from airflow_torchx.models.handle import is_ours
from airflow_torchx.models.verdict import SchedulerState
from airflow_torchx.runtime.record import JobFolder

# The name and the path come last, as they may hold anything. Only squeue's --Format can show the output file.
SQUEUE_FIELDS = "JobArrayID:|,State:|,BatchHost:|,Reason:@,StartTime:|,Name:|,StdOut:"
SACCT_FORMAT = "JobID,State,NodeList,ExitCode,JobName,WorkDir"

_ELEMENT_LOG = re.compile(JobFolder("").element_log("[^/]+") + "$")

_RUNNING = {"RUNNING", "COMPLETING", "STAGE_OUT", "SIGNALING", "RESIZING", "UPDATE_DB"}
_WAITING = {"PENDING", "CONFIGURING", "POWER_UP_NODE", "REQUEUED", "REQUEUE_FED", "EXPEDITING", "SUSPENDED", "STOPPED"}
_HELD = {"REQUEUE_HOLD", "RESV_DEL_HOLD", "SPECIAL_EXIT"}
# TIMEOUT, CANCELLED and NODE_FAIL report exit code 0:0, so only the state tells.
_ENDED_BY_SLURM = {
    "CANCELLED": ("cancelled", "the job was cancelled"),
    "TIMEOUT": ("time_limit", "the job reached its time limit"),
    "DEADLINE": ("time_limit", "the job could not end before its deadline"),
    "OUT_OF_MEMORY": ("out_of_memory", "the job used more memory than it asked for"),
    "PREEMPTED": ("preempted", "the job was preempted"),
    "NODE_FAIL": ("node_failure", "a node of the job failed"),
    "BOOT_FAIL": ("node_failure", "a node of the job did not boot"),
    "LAUNCH_FAILED": ("node_failure", "a node could not launch the job"),
    "RECONFIG_FAIL": ("node_failure", "a node of the job could not be reconfigured"),
}


class Placement(NamedTuple):
    """What Slurm would give a job."""

    cpus: int
    hosts: int


def squeue(text: str) -> Iterator[tuple[str, SchedulerState]]:
    """Yield each job's name and state. Of a federation's copies of a job, a revoked one counts only if it is alone."""
    jobs: dict[str, list[str]] = {}
    # Its working folder is no proof that a job is ours, as a user may submit another job from there.
    for row in _rows(text, JobFolder("").scheduler_log):
        if row[0] not in jobs or row[1] != "REVOKED":
            jobs[row[0]] = row
    for job_id, state, host, reason_and_start, name in jobs.values():
        reason, _, start = reason_and_start.rpartition("@") if "@" in reason_and_start else (reason_and_start, "", "")
        listed = _scheduler_state(job_id, state, reason, host if host != "n/a" else None, None)
        yield (
            name,
            listed._replace(estimated_start=float(start)) if state == "PENDING" and start.isdecimal() else listed,
        )


def sacct(text: str) -> Iterator[tuple[str, SchedulerState]]:
    """Yield each job's name and state. The controller has dropped these jobs, so no requeue can follow."""
    for job_id, state, _hosts, exit_code, name in _rows(text):
        yield name, _scheduler_state(job_id, state, "", None, _exit_code(exit_code))._replace(settle=0.0)


def job_id(text: str) -> str | None:
    """Find the id in the output of ``sbatch --parsable``, where a site's own notices may come first."""
    match = re.search(r"^(?:Submitted batch job )?(\d+)(?:;\S+)?\s*$", text, re.MULTILINE)
    return match[1] if match else None


def placement(text: str) -> Placement | None:
    """Read the output of ``sbatch --test-only``. Its hosts are written as in ``gpu[01-03,07],cpu1``."""
    match = re.search(r"using (\d+) processors on (?:nodes )?(\S+)", text)
    if not match:
        return None
    hosts = 0
    for numbers in re.findall(r"[^,\[]+(?:\[([^\]]*)\][^,]*)?", match[2]):
        spans = [span.split("-") for span in (numbers or "1").split(",")]
        hosts += sum(int(span[-1]) - int(span[0]) + 1 for span in spans)
    return Placement(int(match[1]), hosts)


def partition_hosts(text: str, partitions: str | None = None) -> set[str]:
    """Read sinfo's ``%N %P``: the hosts of these partitions, or else of all."""
    rows = re.findall(r"^(\S+) ([^\s*]+)", text, re.MULTILINE)
    return {host for host, name in rows if not partitions or name in partitions.split(",")}


def _rows(text: str, suffix: str = "") -> Iterator[list[str]]:
    for line in text.splitlines():
        row = line.strip().split("|", 4)
        # The first part of a heterogeneous job, 21+0, stands for the whole.
        if len(row) == 5 and row[0][:1].isdecimal() and row[0].partition("+")[2] in ("", "0"):
            row[0] = row[0].partition("+")[0]
            row[4] = _submitted_name(row[4], suffix)
            yield row


def _submitted_name(name_and_path: str, suffix: str) -> str:
    """Return a job's name. If one of ours was renamed, its path still ends in the app id and ``suffix``."""
    name_and_path = _ELEMENT_LOG.sub(suffix, name_and_path) if suffix else name_and_path
    name, folder = name_and_path.partition("|")[0], name_and_path.removesuffix(suffix).rpartition("/")[2]
    return folder if name_and_path.endswith(suffix) and not is_ours(name) and is_ours(folder) else name


def _exit_code(text: str) -> int | None:
    """Read ``code:signal`` as a shell would report it. ``0:0`` says nothing."""
    match = re.fullmatch(r"(\d+):(\d+)", text)
    code, signal = map(int, match.groups()) if match else (0, 0)
    return code or (128 + signal if signal else None)


@lru_cache(maxsize=4096)
def _scheduler_state(job_id: str, state: str, reason: str, host: str | None, exit_code: int | None) -> SchedulerState:
    name = state.partition(" ")[0]  # CANCELLED by 1000
    if name in _RUNNING:
        return SchedulerState(job_id, AppState.RUNNING)
    if name in _WAITING or name in _HELD:
        why = [name if name != "PENDING" else "", reason if reason != "None" else ""]
        if name in _HELD or "held" in reason.lower():
            why.append(f"waiting for a person to run `scontrol release {job_id}`")
        return SchedulerState(job_id, AppState.PENDING, ", ".join(filter(None, why)))
    if name == "COMPLETED":
        return SchedulerState(job_id, AppState.SUCCEEDED, "Slurm says COMPLETED")
    if name == "FAILED":
        how = f" with exit code {exit_code}" if exit_code else f" ({reason})" if reason not in ("", "None") else ""
        return SchedulerState(job_id, AppState.FAILED, f"Slurm says FAILED{how}", exit_code=exit_code, host=host)
    if name in _ENDED_BY_SLURM:
        kind, cause = _ENDED_BY_SLURM[name]
        ending = AppState.CANCELLED if kind == "cancelled" else AppState.FAILED
        settle = 1.0 if kind in ("preempted", "node_failure") else 0.0  # A requeue may follow these at once.
        return SchedulerState(job_id, ending, f"{cause} (Slurm says {state})", kind, exit_code, settle=settle)
    return SchedulerState(job_id, AppState.UNKNOWN, f"Slurm says {state}")
