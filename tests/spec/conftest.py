import pytest

from airflow_torchx.spec import ConnectionFields, JobParams, build_spec, resolve_cluster


@pytest.fixture
def home(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(folder))
    return folder


@pytest.fixture
def build(tmp_path):
    """Build the job of a task whose DAG file is in ``tmp_path``. ``extra`` is its connection's."""

    def build(extra=None, **params):
        cluster = resolve_cluster(ConnectionFields("gpu", extra=extra), folder=tmp_path)
        return build_spec(JobParams(**params), cluster, folder=tmp_path, default_name="task")

    return build
