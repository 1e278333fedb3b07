import json

from airflow_torchx.tasks.ledger import Entry, Ledger, Place, Turn
from airflow_torchx.tasks.lookup import TaskKey, TaskRow
from airflow_torchx.ui.sighting import Sighting


def test_a_tasks_stored_state_chooses_its_job_root_but_not_the_connections_python(monkeypatch, tmp_path):
    connection = {"conn_type": "torchx", "extra": {"scheduler": "local", "cfg": {"python": "python3"}}}
    monkeypatch.setenv("AIRFLOW_CONN_SIGHTED", json.dumps(connection))
    place = Place(conn_id="sighted", scheduler="local", cfg={"python": "edited", "job_root": str(tmp_path)})
    job = Entry(key="key", place=place, lineage="line", try_number=1, handle="local://airflow/job")
    ledger = Ledger(turn=Turn(try_number=1, max_tries=0, retries=0), started=0, lineage="line", job=job)
    cluster = Sighting.of(TaskKey("dag", "run", "task", -1), TaskRow("running", ledger)).board().backend.cluster
    assert (cluster.options.python, cluster.job_root) == ("python3", str(tmp_path))
