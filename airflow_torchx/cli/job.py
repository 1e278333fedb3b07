"""``status``, ``logs`` and ``cancel``: the commands that take a handle."""

from __future__ import annotations

import sys
from argparse import Namespace

from torchx.specs import AppState

from airflow_torchx.cli.common import backend_of, plain, print_json, print_table
from airflow_torchx.client.job import Job, with_logs
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.task.decisions import may_turn_up

#: Seconds for which a person at a terminal waits for a cluster that has stopped answering, or a job that will not end.
_PATIENCE = 120
_LONGEST_DOUBT = 70


def status(args: Namespace) -> None:
    found = _past_doubt(*_find(args))
    if args.output == "json":
        print_json({**found.to_dict(), "reason": found.reason, "restarts": found.restarts, "events": found.events})
        return
    facts = {
        "Handle": found.handle,
        "State": found.state.name,
        "Reason": found.reason,
        "Cause": found.error and f"{headline(found.error)} ({found.error['kind']})",
        "Scheduler id": found.scheduler_id,
        "Restarts": found.restarts,
        "Job folder": found.job_dir,
        "Checkpoints": found.checkpoint_dir,
    }
    print(*(f"{name + ':':<14}{plain(value)}" for name, value in facts.items() if value), sep="\n")
    if found.replicas:
        print()
        print_table(found.replicas)
    if found.error and found.error["traceback"]:
        print(f"\n{plain(found.error['traceback']).rstrip()}")


def logs(args: Namespace) -> None:
    job, _ = _find(args)
    for line in job.logs(args.role, args.replica, stream=args.stream, regex=args.regex, follow=args.follow):
        print(line, flush=args.follow)


def cancel(args: Namespace) -> None:
    job, found = _find(args)
    if found.ended:
        if may_turn_up(found):
            job._client.stop(job._app_id, ended=True)
        print(f"{job.handle} had already ended: {found.state.name}")
        return
    job.cancel()
    print(f"{job.handle} has ended: {job.status().state.name}")


def _past_doubt(job: Job, found: JobStatus) -> JobStatus:
    """An ending that is in doubt is believed only by a process that keeps looking."""
    if found.state != AppState.UNKNOWN or found.unreadable:
        return found
    print(f"Waiting, as the state is unknown: {plain(found.reason)}", file=sys.stderr)
    for update in follow(job._client, Watch(job._app_id, logs=False, interval=2), _LONGEST_DOUBT):
        if update.status and update.status.state != AppState.UNKNOWN:
            return with_logs(job._client, job.handle, update.status)
    return found


def _find(args: Namespace) -> tuple[Job, JobStatus]:
    client = backend_of(args, outage_limit=_PATIENCE)
    job = Job(client, args.handle.strip())
    found = job.status()
    if not found.exists:
        where = client.cluster.endpoint.place or "this host"
        unknown = f"{job.handle} is not known to {client.cluster.scheduler} on {where}"
        # With no ending, the reason may be a folder that cannot be read, which is not the same as no job.
        why = f" ({found.reason})" if found.reason and not found.ended else ""
        raise InvalidJob(f"{unknown}{why}; check it and --conn-id")
    return job, found
