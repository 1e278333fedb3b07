import json

from tests.ui.job_views import running_task


def test_a_tasks_stored_state_chooses_its_job_root_but_not_the_connections_python(monkeypatch, tmp_path):
    connection = {"conn_type": "torchx", "extra": {"scheduler": "local", "cfg": {"python": "python3"}}}
    monkeypatch.setenv("AIRFLOW_CONN_VIEWED", json.dumps(connection))
    cfg = {"python": "edited", "job_root": str(tmp_path)}
    view = running_task("local://airflow/job", conn_id="viewed", scheduler="local", cfg=cfg)
    cluster = view.locate(0)[0].client.cluster
    assert (cluster.options.python, cluster.job_root) == ("python3", str(tmp_path))
