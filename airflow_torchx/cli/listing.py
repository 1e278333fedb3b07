"""The ``list`` command."""

import time
from argparse import Namespace
from datetime import datetime, timezone
from typing import Any

from airflow_torchx.cli.cluster import get_client
from airflow_torchx.cli.output import format_age, print_json, print_table, task_name
from airflow_torchx.cli.submitting_tasks import Owner, owners_of
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import Manifest


def list_jobs(args: Namespace) -> None:
    client = get_client(args)
    manifests = sorted(client.manifests(), key=lambda manifest: manifest["created"])
    # The tasks are read first. In the other order, a job that ends along with its task could pass for an orphan.
    owners = owners_of(manifests)
    statuses = client.statuses([manifest["app_id"] for manifest in manifests])
    jobs = [_as_json(each, statuses[each["app_id"]], owners.get(each["app_id"])) for each in manifests]
    jobs = [job for job in jobs if job["orphan"] or not args.orphans]
    if args.output == "json":
        print_json(jobs)
    elif jobs:
        print_table([_as_row(job) for job in jobs])
    else:
        print("No orphans." if args.orphans else "No jobs.")


def _as_json(manifest: Manifest, status: JobStatus, owner: Owner | None) -> dict[str, Any]:
    return {
        "handle": status.handle,
        "state": "UNSUBMITTED" if owner and owner.waits_for_room else status.state.name,
        "scheduler_id": status.scheduler_id,
        "submitted": datetime.fromtimestamp(manifest["created"], timezone.utc).isoformat(timespec="seconds"),
        **{key: getattr(owner and owner.task, key, None) for key in ("dag_id", "task_id", "run_id", "map_index")},
        "orphan": owner.orphan_reason if owner and not status.ended else None,
    }


def _as_row(job: dict[str, Any]) -> dict[str, object]:
    return {
        "handle": job["handle"],
        "state": job["state"],
        "id": job["scheduler_id"],
        "age": format_age(time.time() - datetime.fromisoformat(job["submitted"]).timestamp()),
        "dag": job["dag_id"],
        "task": job["task_id"] and task_name(job["task_id"], job["map_index"]),
        "run": job["run_id"],
        "orphan": job["orphan"],
    }
