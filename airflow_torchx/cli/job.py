"""The commands that take a handle: ``status``, ``logs`` and ``cancel``."""

import sys
from argparse import Namespace

from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.cli.cluster import get_client
from airflow_torchx.cli.output import plain, print_json, print_table
from airflow_torchx.client.job import Job, with_logs
from airflow_torchx.client.watcher import known_status
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.status import JobStatus, headline
from airflow_torchx.runtime.each.report import describe
from airflow_torchx.task.decisions import may_still_run

#: Seconds for which a command waits for an unreachable cluster, or for a cancelled job to end.
_OUTAGE_LIMIT = 120
#: Seconds for which ``status`` waits for an unknown state to become known.
_UNKNOWN_TIMEOUT = 70
_FAILED_ITEMS_SHOWN = 20


def status(args: Namespace) -> None:
    client, job, found = _find(args)
    if found.state == AppState.UNKNOWN and not found.unreadable:
        # An end state that is in doubt is confirmed only by a process that keeps polling.
        print(f"Waiting, as the state is unknown: {plain(found.reason)}", file=sys.stderr)
        if known := known_status(client, Handle.parse(job.handle).app_id, interval=2, timeout=_UNKNOWN_TIMEOUT):
            found = with_logs(client, job.handle, known)
    if args.output == "json":
        print_json(
            {
                **found.to_dict(),
                "reason": found.reason,
                "restarts": found.restarts,
                "progress": found.progress,
                "events": found.events,
            }
        )
        return
    facts = {
        "Handle": found.handle,
        "State": found.state.name,
        "Reason": found.reason,
        "Cause": found.error and f"{headline(found.error)} ({found.error['kind']})",
        "Items": found.progress and describe(found.progress),
        "Scheduler id": found.scheduler_id,
        "Restarts": found.restarts,
        "Job folder": found.job_dir,
        "Checkpoints": found.checkpoint_dir,
    }
    print(*(f"{name + ':':<14}{plain(value)}" for name, value in facts.items() if value), sep="\n")
    if found.replicas:
        print()
        print_table(found.replicas)
    if found.progress and found.progress["failed"]:
        print()
        failed = [each for each in job.items() if each.state == "FAILED"][:_FAILED_ITEMS_SHOWN]
        print_table([{"item": each.index, "exit_code": each.exit_code, "message": each.message} for each in failed])
    if found.error and found.error["traceback"]:
        print(f"\n{plain(found.error['traceback']).rstrip()}")


def logs(args: Namespace) -> None:
    _, job, _ = _find(args)
    lines = job.logs(args.role, args.replica, item=args.item, stream=args.stream, regex=args.regex, follow=args.follow)
    for line in lines:
        print(line, flush=args.follow)


def cancel(args: Namespace) -> None:
    client, job, found = _find(args)
    if found.ended:
        if may_still_run(found):
            client.stop(Handle.parse(job.handle).app_id, ended=True)
        print(f"{job.handle} had already ended: {found.state.name}")
        return
    job.cancel()
    print(f"{job.handle} has ended: {job.status().state.name}")


def _find(args: Namespace) -> tuple[ClusterClient, Job, JobStatus]:
    client = get_client(args, outage_limit=_OUTAGE_LIMIT)
    job = Job(client, args.handle.strip())
    found = job.status()
    if not found.exists:
        where = client.cluster.endpoint.remote_host or "this host"
        unknown = f"{job.handle} is not known to {client.cluster.scheduler} on {where}"
        # Without an end state, the reason may be a folder that cannot be read, which is not the same as no job.
        why = f" ({found.reason})" if found.reason and not found.ended else ""
        raise InvalidJob(f"{unknown}{why}; check it and --conn-id")
    return client, job, found
