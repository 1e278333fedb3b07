"""``gc``."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

from airflow_torchx.backends.ray.gc import RayGarbage
from airflow_torchx.cli.common import backend_of, print_json, print_table, span
from airflow_torchx.cli.owners import owners_of
from airflow_torchx.client.garbage import Garbage, collector_for
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models import typed
from airflow_torchx.models.limits import size_text
from airflow_torchx.runtime.record import Manifest


def collect(args: Namespace) -> None:
    if args.older_than.strip().replace(".", "").isdecimal():
        raise InvalidJob(f"--older-than={args.older_than!r} has no unit; write, say, 12h or 30d")
    if re.search(r"\d\s*m\b", args.older_than, re.IGNORECASE):
        raise InvalidJob(f"--older-than={args.older_than!r} could mean minutes or months; write, say, 6min or 180d")
    age = typed.parse("--older-than", args.older_than, typed.seconds)
    collector: Any = collector_for(backend_of(args))  # It deletes the kind of garbage that it finds.
    garbage = collector.find(age, checkpoints=args.checkpoints, needed=_needed)
    if args.output == "table" and garbage:
        print_table([{"kind": g.kind, "unused": span(g.idle), "size": _size([g]), "path": g.path} for g in garbage])
    deleted, faults = collector.delete(garbage if args.delete else [], age)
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


def _needed(manifests: list[Manifest]) -> set[str]:
    """Return the jobs that a task may still ask for. A retry that found no trace of its job would run it again."""
    return {app_id for app_id, owner in owners_of(manifests).items() if owner.needs_job}


def _as_json(garbage: Garbage | RayGarbage, *, deleted: bool) -> dict[str, object]:
    usage = {"bytes": garbage.size, "unused_seconds": int(garbage.idle)}
    return {"kind": garbage.kind, "path": garbage.path, **usage, "deleted": deleted}


def _size(garbage: Sequence[Garbage | RayGarbage]) -> str:
    return size_text(sum(each.size for each in garbage))
