"""A job that Ray forgot when its head restarted."""

from airflow_torchx.models.handle import app_id_of
from airflow_torchx.models.verdict import Observation, judge
from tests.bare import client


def test_it_is_lost_only_once_replicas_that_were_cut_off_are_dead():
    observed = Observation()
    client("ray").scheduler.add_states({app_id_of("key"): observed}, {})
    status, wait = judge("h", observed)
    assert status.error["kind"] == "lost"
    assert wait > 65
