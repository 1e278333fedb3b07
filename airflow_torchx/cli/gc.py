"""``gc``."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence

from airflow_torchx.cli.common import backend_of, print_json, print_table, span
from airflow_torchx.cli.owners import owners_of
from airflow_torchx.core import typed
from airflow_torchx.core.cluster import Cluster
from airflow_torchx.core.limits import size_text
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.jobs.cleanup import Garbage, delete, find_garbage
from airflow_torchx.schedulers import OURS
from airflow_torchx.schedulers.batch import BatchAdapter


def collect(args: Namespace) -> None:
    if args.older_than.strip().replace(".", "").isdecimal():
        raise InvalidJob(f"--older-than={args.older_than!r} has no unit; write, say, 12h or 30d")
    if re.search(r"\d\s*m\b", args.older_than, re.IGNORECASE):
        raise InvalidJob(f"--older-than={args.older_than!r} could mean minutes or months; write, say, 6min or 180d")
    age = typed.parse("--older-than", args.older_than, typed.seconds)
    backend = backend_of(args)
    if not isinstance(backend, BatchAdapter):
        raise InvalidJob(f"gc works on local, slurm and lsf; {_why_not(backend.cluster)}")
    # A retry that finds no trace of its job would run the program again.
    needed = {app_id for app_id, owner in owners_of(backend.manifests()).items() if owner.needs_job}
    garbage = find_garbage(backend, age, checkpoints=args.checkpoints, needed=needed)
    if args.output == "table" and garbage:
        print_table([{"kind": g.kind, "unused": span(g.idle), "size": _size([g]), "path": g.path} for g in garbage])
    deleted, faults = _delete_all(backend, garbage if args.delete else [], age)
    if args.output == "json":
        gone = {each.path for each in deleted}
        print_json([_as_json(each, deleted=each.path in gone) for each in garbage])
    elif not garbage:
        print(f"Nothing has been unused for {args.older_than}.")
    elif args.delete:
        print(f"Deleted {len(deleted)} of these {len(garbage)}, and freed {_size(deleted)}.")
    else:
        print(f"Nothing was deleted. Add --delete to free these {_size(garbage)}.")
    if faults:
        raise ClusterUnreachable(f"{len(faults)} could not be deleted; the first: {faults[0]}")


def _why_not(cluster: Cluster) -> str:
    if cluster.scheduler not in OURS:
        return f"{cluster.scheduler} has no job folders of ours, so clean up with its own tools"
    return (
        f"it cannot reach the disks of {cluster.scheduler}. On the head node, delete {cluster.job_root}/jobs/APP_ID"
        " for each job that `airflow torchx list` shows as ended"
    )


def _delete_all(backend: BatchAdapter, garbage: list[Garbage], age: float) -> tuple[list[Garbage], list[OSError]]:
    deleted, faults = [], []
    for each in garbage:
        try:
            if delete(backend, each, age):
                deleted.append(each)
        except ClusterUnreachable as problem:
            if not isinstance(problem.__cause__, OSError):
                raise
            faults.append(problem.__cause__)  # One stubborn folder should not keep all the others.
    return deleted, faults


def _as_json(garbage: Garbage, *, deleted: bool) -> dict[str, object]:
    kind, path, _, size, idle = garbage
    return {"kind": kind, "path": path, "bytes": size, "unused_seconds": int(idle), "deleted": deleted}


def _size(garbage: Sequence[Garbage]) -> str:
    return size_text(sum(each.size for each in garbage))
