from pathlib import Path

import pytest

from airflow_torchx.backends import scheduler_client_type
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.job import Job
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import new_key
from airflow_torchx.spec import JobParams, build_spec


class Site:
    """A cluster, and a folder on the worker in which relative addresses start."""

    def __init__(self, client, folder):
        self.client, self.folder = client, folder

    def write(self, files):
        for name, data in files.items():
            (self.folder / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).write_bytes(data)

    def read(self, name):
        folder = self.folder / name
        return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    def spec(self, script, **params):
        params = JobParams(entrypoint="sh", args=["-ec", script], **params)
        return build_spec(params, self.client.cluster, folder=self.folder, default_name="job")

    def submit(self, spec):
        return Job(self.client, self.client.handle(self.client.start(spec, new_key("job")).app_id))

    def run(self, script, **params):
        job = self.submit(self.spec(script, **params))
        assert job.wait(300).error is None
        return job


@pytest.fixture
def site_of(tmp_path):
    (tmp_path / "worker").mkdir()
    return lambda client: Site(client, Path(tmp_path, "worker"))


@pytest.fixture
def site(site_of, tmp_path):
    options = scheduler_client_type("local").options_type.parse({})
    return site_of(client_for(Cluster("local", options, index_root=str(tmp_path / "root"))))
