"""A task instance as the tab finds it, without Airflow's database."""

from airflow_torchx.tasks.ledger import Entry, Ledger, Place, Turn
from airflow_torchx.tasks.lookup import TaskKey, TaskRow
from airflow_torchx.ui.sighting import Sighting


def running_task(handle, **place):
    job = Entry(key="key", place=Place(**place), lineage="line", try_number=1, handle=handle, submitted=True)
    ledger = Ledger(turn=Turn(try_number=1, max_tries=0, retries=0), started=0, lineage="line", job=job)
    return Sighting.of(TaskKey("dag", "run", "task", -1), TaskRow("running", ledger))
