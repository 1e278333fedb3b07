"""LSF's limit on pending jobs, on the stand-in."""

import pytest

from airflow_torchx.client import room
from airflow_torchx.exceptions import QueueFull
from airflow_torchx.models.handle import app_id_of, new_key
from tests.backends.lsf.harness import spec


def test_a_job_over_the_pending_limit_waits_until_another_has_started(lsf):
    client, key = lsf.client(), new_key("test")
    with lsf.lab.site(max_pending=1):
        with lsf.lab.site(dispatch=False):
            first = lsf.submit()
            with pytest.raises(QueueFull, match="Pending job threshold reached"):
                client.start(spec(), key)
            assert client.counted_jobs()[first.id] is True
        assert room.start_when_there_is_room(client, spec(), key, interval=0.1).scheduler_id
    assert client.counted_jobs()[first.id] is False
    assert len(lsf.lab.jobs(app_id_of(key))) == 1
