"""A finished local job's streams, whose files the tests then write themselves."""

from pathlib import Path

from airflow_torchx.core.cluster import Cluster
from airflow_torchx.core.handle import new_key
from airflow_torchx.definition import JobParams, build_job
from airflow_torchx.jobs.job import Job
from airflow_torchx.node.record import JobFolder
from airflow_torchx.schedulers import adapter_type, backend_for
from airflow_torchx.ui.stream import Stream


def finished_stream(root, name):
    """Return the stream and the path of its file."""
    cluster = Cluster("local", adapter_type("local").options_type(), index_root=str(root))
    backend = backend_for(cluster)
    job = build_job(JobParams(entrypoint="true"), cluster, folder=None, default_name="page")
    app_id = backend.start(job, new_key("page")).app_id
    folder = JobFolder(Job(backend, backend.handle(app_id)).wait(120).job_dir)
    return Stream(backend, app_id, "worker/0", name), Path(folder.stream("worker/0", name))
