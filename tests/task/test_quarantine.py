"""The list of bad hosts that a connection's tasks share, with the Variables in memory."""

import json
import math
from dataclasses import replace
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.models import quarantine
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.bad_hosts import to_keep_off
from airflow_torchx.runtime.record import failure
from airflow_torchx.task.quarantine import Quarantine
from airflow_torchx.task.state import ClusterRef
from tests.task.memory import MemoryTask

DAY, NAME = 86400, "torchx_nodes.gpu"


@pytest.fixture
def task(tmp_path):
    return MemoryTask(tmp_path)


def shared(task, conn_id="gpu", scheduler="slurm", recovery=Recovery(), **cfg):  # noqa: B008
    cluster = task.cluster.cluster
    task.cluster.cluster = replace(cluster, options=cluster.options.parse(cfg))
    return Quarantine(task, ClusterRef(conn_id=conn_id, scheduler=scheduler, cfg={}), recovery)


def failed_on(host, handle="job-1", kind="node_failure"):
    return JobStatus(handle, AppState.FAILED, error=failure(kind, "GPU is lost", host=host))


def test_only_a_hosts_own_fault_counts_also_in_a_job_that_succeeded_on_a_spare(task):
    shared(task).add(failed_on("n1", kind="application"))
    shared(task).add(failed_on("n2", kind="transient"))
    shared(task).add(JobStatus("job-2", AppState.SUCCEEDED, failed_hosts={"n3": "link down"}))
    assert (shared(task).hosts(), shared(task, conn_id="other").hosts()) == (("n3",), ())


def test_the_host_that_failed_most_jobs_comes_first_and_a_job_counts_once(task):
    for host, handle in [("n1", "a"), ("n1", "b"), ("n2", "c"), ("n2", "c"), ("n2", "c")]:
        shared(task).add(failed_on(host, handle))
    assert shared(task).hosts() == ("n1", "n2")


@pytest.mark.parametrize(
    "how",
    [{"quarantine": 0}, {"recovery": None}, {"recovery": Recovery(avoid_failed_nodes=False)}, {"scheduler": "local"}],
)
def test_a_task_that_takes_no_part_neither_reads_nor_writes(task, how):
    task.get_variable = task.set_variable = Mock()
    shared(task, **how).add(failed_on("n1"))
    assert (shared(task, **how).hosts(), task.get_variable.call_count) == ((), 0)


def test_a_quarantine_ends_but_its_count_is_remembered_for_a_while():
    hosts = quarantine.with_failures({}, {"n1": "lost"}, "a", now=0, seconds=DAY)
    assert [list(quarantine.in_quarantine(hosts, now)) for now in (DAY - 1, DAY)] == [["n1"], []]
    assert quarantine.in_quarantine(hosts, now=7200, seconds=3600) == {}
    counts = [quarantine.with_failures(hosts, {"n1": "lost"}, "b", days * DAY, DAY)["n1"].count for days in (5, 50)]
    assert counts == [2, 1]


def entry(host, until):
    return json.dumps({host: {"count": 1, "cause": "", "handle": "a", "failed_at": 1e10, "until": until}})


@pytest.mark.parametrize(
    "text", ["{", "[]", "null", "[" * 9999, '{"n1": 3}', entry("n1", math.nan), entry("n1 -w", 1e10)]
)
def test_a_damaged_list_is_a_warning_and_the_next_failure_replaces_it(task, caplog, text):
    task.variables[NAME] = text
    assert shared(task).hosts() == ()
    assert f"{NAME} is damaged" in caplog.text
    shared(task).add(failed_on("n2"))
    assert shared(task).hosts() == ("n2",)


def test_a_name_that_is_no_hosts_does_not_damage_the_list(task):
    shared(task).add(failed_on("n1"))
    shared(task).add(failed_on("n2 --wrap=true", "job-2"))
    assert shared(task).hosts() == ("n1",)


def test_a_list_that_cannot_be_reached_stops_no_job(task, caplog):
    task.get_variable = Mock(side_effect=ConnectionError("the API server is down"))
    shared(task).add(failed_on("n1"))
    assert (shared(task).hosts(), caplog.text.count("the API server is down")) == ((), 2)


@given(st.integers(1, 300), st.lists(st.integers(0, 400).map(str), unique=True))
def test_the_quarantine_holds_a_tenth_of_a_cluster_at_most(size, quarantined):
    cluster = set(map(str, range(size)))
    own, *held = to_keep_off(["own"], quarantined, cluster)
    assert (own, len(held)) == ("own", min(max(size // 10, 1), len(cluster.intersection(quarantined))))
    assert cluster.issuperset(held)
