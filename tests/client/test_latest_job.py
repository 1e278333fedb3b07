"""Finding a task's newest job on the cluster."""

from dataclasses import replace

from airflow_torchx.backends.cluster_client import TASK_LABEL
from airflow_torchx.client.factory import client_for
from tests.bare import cluster, finish, role


def test_a_tasks_job_is_found_after_its_job_root_has_changed(tmp_path):
    def client_with(root):
        return client_for(replace(cluster("local", job_root=str(tmp_path / root)), index_root=str(tmp_path / "own")))

    for before, after in ("a", "b"), ("b", "a"):
        job, _ = finish(client_with(before), role("true"), labels={TASK_LABEL: "train/1"})
        assert job.handle.endswith(client_with(after).latest_job("train/1")["app_id"])
