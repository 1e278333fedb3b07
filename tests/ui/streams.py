"""A finished local job's streams, whose files the tests then write themselves."""

from pathlib import Path

from airflow_torchx.backends import scheduler_client_type
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.spec import JobParams, build_spec
from airflow_torchx.ui.logs import Stream


def finished_stream(root, name):
    """Return the stream and the path of its file."""
    cluster = Cluster("local", scheduler_client_type("local").options_type(), index_root=str(root))
    client = client_for(cluster)
    job = build_spec(JobParams(entrypoint="true"), cluster, folder=None, default_name="page")
    app_id = client.start(job, new_key("page")).app_id
    folder = JobFolder(Job(client, client.handle(app_id)).wait(120).job_dir)
    return Stream(client, app_id, "worker/0", name), Path(folder.stream("worker/0", name))
