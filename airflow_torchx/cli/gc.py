"""The ``gc`` command."""

from argparse import Namespace
from typing import Any

from airflow_torchx.cli.cluster import get_client
from airflow_torchx.cli.output import format_age, print_json, print_table
from airflow_torchx.cli.submitting_tasks import owners_of
from airflow_torchx.client.garbage import collector_for
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models import parsers
from airflow_torchx.models.limits import size_text
from airflow_torchx.runtime.record import Manifest


def collect(args: Namespace) -> None:
    age = parsers.parse("--older-than", args.older_than, parsers.age)
    collector: Any = collector_for(get_client(args))  # It deletes the kind of garbage that it finds.
    garbage = collector.find(age, checkpoints=args.checkpoints, needed=_needed)
    if args.output == "table" and garbage:
        print_table([_as_row(each) for each in garbage])
    deleted, errors = collector.delete(garbage if args.delete else [], age)
    if args.output == "json":
        gone = {each.path for each in deleted}
        print_json([{**_as_json(each), "deleted": each.path in gone} for each in garbage])
    elif not garbage:
        print(f"Nothing has been unused for {args.older_than}.")
    elif args.delete:
        print(f"Deleted {len(deleted)} of these {len(garbage)}, and freed {size_text(sum(g.size for g in deleted))}.")
    else:
        print(f"Nothing was deleted. Add --delete to free these {size_text(sum(g.size for g in garbage))}.")
    if errors:
        raise ClusterUnreachable(f"{len(errors)} could not be deleted; the first: {errors[0]}")


def _needed(manifests: list[Manifest]) -> set[str]:
    """Return the jobs that a task may still ask for. A retry that found no trace of its job would run it again."""
    return {app_id for app_id, owner in owners_of(manifests).items() if owner.needs_job}


def _as_row(item: Any) -> dict[str, object]:
    return {"kind": item.kind, "unused": format_age(item.idle), "size": size_text(item.size), "path": item.path}


def _as_json(item: Any) -> dict[str, object]:
    return {"kind": item.kind, "path": item.path, "bytes": item.size, "unused_seconds": int(item.idle)}
