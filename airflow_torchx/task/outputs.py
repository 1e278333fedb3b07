"""Copying a task's outputs. The job's success is saved before this, so a retry comes back here and submits nothing."""

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.download import Download
from airflow_torchx.exceptions import OutputMissing
from airflow_torchx.staging.destination import Destination
from airflow_torchx.staging.locations import store_errors
from airflow_torchx.task.interface import Task


def check_outputs(task: Task) -> None:
    """Raise if an output cannot be written, which is better known before the job than after it."""
    for name, output in () if task.settings.dryrun else task.settings.outputs.items():
        location = task.open_address(output.address)
        with store_errors(f'write to outputs["{name}"]={output.address!r}, so nothing was queued'):
            sizes = {} if output.address.endswith("/") or "/" not in location.path else {"": 0}
            Destination(location, sizes, f"{task.identity} check", "empty").check_writable()


def copy_outputs(task: Task, client: ClusterClient, app_id: str) -> dict[str, str]:
    """Copy each output of a job that has succeeded, and return their addresses. If one is missing, copy none."""
    outputs = task.settings.outputs
    downloads = {
        name: Download(client, app_id, output.path or f"${{outputs.{name}}}", f"Output {name!r}")
        for name, output in outputs.items()
    }
    if missing := [f"{name!r} ({download.path})" for name, download in downloads.items() if not download.exists]:
        raise OutputMissing(
            f"The job succeeded, but did not write the output {' or '.join(missing)}. "
            "Have the program write there, and clear the task"
        )
    return {
        name: download.copy_to(task.open_address(outputs[name].address), task.identity)
        for name, download in downloads.items()
    }
