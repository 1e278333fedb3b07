"""Leads one element of an array."""

from __future__ import annotations

import contextlib
import json
import os
import sys

from airflow_torchx.runtime import atomic_files, record, secret_files
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.array.files import ElementFolder, all_indices
from airflow_torchx.runtime.job_root import TaskFolder
from airflow_torchx.runtime.leader import claim, lead
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder


def lead_element(allocation: type[Allocation], array: JobFolder, array_id: str, index: int, scheduler_id: str) -> int:
    """Run the element, if its array has the key. Return the exit code for the scheduler."""
    plan, folder = record.read_plan(array), ElementFolder(array, index)
    if not claim(array, array_id):
        return 1
    earlier = folder.read_record()
    if (earlier and "ran_in" in earlier) or index not in all_indices(array):
        return 0  # It is here only because the scheduler takes neither an empty list of indices nor a long one.
    plan["checkpoint_dir"], plan["leader_port"] = f"{plan['checkpoint_dir']}/{index}", 0
    success = f"{TaskFolder(os.path.dirname(plan['private_dir'])).elements}/{index}"
    with contextlib.suppress(FileNotFoundError):  # A script that requeues itself may first exit with 0.
        os.unlink(success)
    _make_folder(array, folder, plan, index)
    code = lead(allocation(folder, plan, scheduler_id))
    if code == 0:
        _note_success(folder, plan, success)
    secret_files.remove_secrets(folder)  # After a requeue, the plan is copied again.
    with contextlib.suppress(OSError):
        os.rmdir(os.path.expanduser(plan["checkpoint_dir"]))
    return code


def _make_folder(array: JobFolder, folder: ElementFolder, plan: Plan, index: int) -> None:
    """Write the element's plan, and show its one replica as the array's replica of that index."""
    role = plan["roles"][0]["name"]
    own, shown = folder.replica(record.replica_name(role, 0)), array.replica(record.replica_name(role, index))
    for path in (folder.path, os.path.dirname(shown)):
        os.makedirs(path, mode=0o700, exist_ok=True)
    with contextlib.suppress(FileExistsError):
        os.symlink(os.path.relpath(own, os.path.dirname(shown)), shown)
    atomic_files.write(folder.plan, json.dumps(plan).encode())


def _note_success(folder: ElementFolder, plan: Plan, path: str) -> None:
    """If the element has succeeded, leave its record where the task's next job looks."""
    try:
        outcome = folder.read_record()
        if outcome and outcome["ended"] and not outcome["error"]:
            os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
            atomic_files.write(path, json.dumps({**outcome, "events": [], "ran_in": plan["app_id"]}).encode())
    except OSError as error:
        print(f"The element's success cannot be noted, so a retry would run it again: {error}", file=sys.stderr)
