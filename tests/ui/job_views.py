"""A task instance as the tab finds it, without Airflow's database."""

from contextlib import contextmanager
from unittest.mock import Mock, patch

from fastapi.testclient import TestClient

from airflow_torchx._compat.auth import Viewer
from airflow_torchx._compat.database import TaskKey, TaskRow
from airflow_torchx.task.state import ClusterRef, SubmittedJob, TaskState, TryInfo
from airflow_torchx.ui import access, job_view
from airflow_torchx.ui.app import app, get_user
from airflow_torchx.ui.job_view import JobView


def running_task(handle, **cluster):
    job = SubmittedJob(
        key="key", cluster=ClusterRef(**cluster), lineage="line", try_number=1, handle=handle, submitted=True
    )
    state = TaskState(try_info=TryInfo(try_number=1, max_tries=0, retries=0), started=0, lineage="line", job=job)
    return JobView.of(TaskKey("dag", "run", "task", -1), TaskRow("running", state))


@contextmanager
def tab_client(view):
    """Yield an HTTP client of the tab's routes, which show this task instance and ask for no login."""
    overrides = {get_user: lambda: None, Viewer: lambda: Mock(), access.requested_view: lambda: view}
    job_view._cluster.cache_clear()  # Tests give the same connection id to different clusters.
    no_xcoms = patch("airflow_torchx.ui.overview.read_xcoms", lambda *_: {})
    with patch.dict(app.dependency_overrides, overrides), no_xcoms, TestClient(app) as client:
        yield client
