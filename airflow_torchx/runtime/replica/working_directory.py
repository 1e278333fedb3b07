"""The folder in which a job starts."""

from __future__ import annotations

import os

from airflow_torchx.runtime.plan import Plan, WorkspacePlan


def starting_folder(plan: Plan) -> tuple[str, str]:
    """Prepare the folder on this host. Return its path, and a description for the task log."""
    workspace = plan["workspace"]
    if workspace:
        unpack(workspace)
    if plan["workdir"]:
        return os.path.expanduser(plan["workdir"]), "workdir"
    if workspace:
        return workspace["copy"], "the task's copy of the workspace"
    if plan["dag_folder"] and os.access(plan["dag_folder"], os.R_OK | os.X_OK):
        return plan["dag_folder"], "the DAG file's folder"
    os.makedirs(plan["private_dir"], mode=0o700, exist_ok=True)
    return plan["private_dir"], "a private folder"


def unpack(workspace: WorkspacePlan) -> None:
    """Make the copy of the workspace, unless it is there."""
    copy = workspace["copy"]
    if os.path.isdir(copy):
        return
    import shutil
    import tarfile

    draft = f"{copy}.{os.urandom(6).hex()}.tmp"
    os.makedirs(draft, mode=0o700)
    try:
        with tarfile.open(workspace["archive"]) as archive:
            # We packed it ourselves, and its links may point anywhere that the user's did.
            archive.extraction_filter = lambda member, _: member
            archive.extractall(draft)
        os.rename(draft, copy)
    except OSError:
        if not os.path.isdir(copy):  # Otherwise another replica on this disk was quicker.
            raise
    finally:
        shutil.rmtree(draft, ignore_errors=True)
