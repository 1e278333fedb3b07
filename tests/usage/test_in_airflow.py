"""Usage through real Airflow: its XCom, the log's line, StatsD and the report."""

import json
import socket
from contextlib import suppress
from types import SimpleNamespace

import pytest
from airflow.sdk._shared.observability.metrics.otel_logger import SafeOtelLogger
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader

from airflow_torchx.models.usage import unmeasured, usage_of
from airflow_torchx.worker.job_metrics import JobMetrics
from tests.usage import stored

DAG = """
from datetime import timedelta

from airflow.sdk import DAG
from airflow.sdk.observability import stats
from airflow.sdk.observability.metrics.stats_utils import get_stats_factory

from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator as Job, TorchXSensor

stats.initialize(factory=get_stats_factory(), export_legacy_names=False)  # A worker does this, and dag.test() does not.
STALL_ONCE = 'cd "$TORCHX_CHECKPOINT_DIR"; test -e mark || { touch mark; exec sleep 300; }'

with DAG("costs", default_args={"entrypoint": "sh", "cpu": 2, "memMB": 4096, "poll_interval": 0.5}):
    Job(task_id="stalls", args=["-c", STALL_ONCE], recovery=Recovery(stalled=1, stall_timeout=6))
    failing = Job(task_id="fails", args=["-c", "exit 3"], retries=1, retry_delay=timedelta(0))
    Job(task_id="refused", args=["-c", "true"], num_replicas=0)
    for name, waits in ("detached", False), ("watched", True):
        job = Job(task_id=name, args=["-c", "sleep 1"], wait_for_completion=waits)
        TorchXSensor(task_id=f"{name}_sensor", handle=job.output["handle"])
"""


@pytest.fixture(scope="module")
def run_and_metrics(dag_test):
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        settings = {"ON": "True", "HOST": "127.0.0.1", "PORT": listener.getsockname()[1], "INFLUXDB_ENABLED": "True"}
        env = {f"AIRFLOW__METRICS__STATSD_{name}": str(value) for name, value in settings.items()}
        env["AIRFLOW__METRICS__METRICS_ALLOW_LIST"] = r"^torchx\."
        env["AIRFLOW__STATE_STORE__CLEAR_ON_SUCCESS"] = "True"  # The report then has only these tasks' XComs.
        extra = {"scheduler": "local", "prices": {"cpu_hour": "3600"}}
        run = dag_test(DAG, connections={"torchx_default": {"conn_type": "torchx", "extra": extra}}, env=env)
        listener.setblocking(False)
        lines = []
        with suppress(BlockingIOError):
            while True:
                lines.append(listener.recv(4096).decode())
    return run, lines


@pytest.fixture
def run(run_and_metrics):
    return run_and_metrics[0]


@pytest.mark.parametrize(("task", "state"), [("stalls", "success"), ("fails", "failed")])
def test_the_xcom_covers_resubmits_and_retries_and_the_log_tells_it(run, task, state):
    usage, (first, second) = run[task].xcom["usage"], (each["usage"] for each in run[task].xcom["attempts"])
    assert run[task].state == state
    assert usage["run_seconds"] == pytest.approx(first["run_seconds"] + second["run_seconds"])
    assert usage["cost"] == pytest.approx(2 * usage["run_seconds"], abs=0.01)
    assert (usage["lost_seconds"] > 0) == (task == "stalls")
    assert (usage["gpu_hours"], usage["gpu_utilization"]) == (0, None)
    assert run[task].log.count("Usage: queued ") == run[task].tries
    assert " of 4 GB of memory; cost " in run[task].log


def test_a_task_without_a_job_has_measured_nothing(run):
    assert run["refused"].xcom["usage"] == unmeasured()
    assert "Usage:" not in run["refused"].log


def test_statsd_hears_of_each_job_once(run_and_metrics):
    run, lines = run_and_metrics
    tags = "dag_id=costs,task_id={},conn_id=torchx_default"
    counted = [
        ("jobs_ended.stalled", "stalls"),
        ("resubmits.stalled", "stalls"),
        ("jobs_ended.succeeded", "stalls"),
        ("jobs_ended.application", "fails"),
        ("jobs_ended.application", "fails"),
        ("jobs_ended.succeeded", "detached_sensor"),
        ("jobs_ended.succeeded", "watched"),
    ]
    expected = [f"airflow.torchx.{name},{tags.format(task)}:1|c" for name, task in counted]
    assert sorted(line for line in lines if line.endswith("|c")) == sorted(expected)
    for name, key in ("queue_time", "queued_seconds"), ("run_time", "run_seconds"):
        (line,) = [line for line in lines if line.startswith(f"airflow.torchx.{name},{tags.format('watched')}:")]
        assert float(line.partition(":")[2].removesuffix("|ms")) == pytest.approx(
            run["watched"].xcom["usage"][key] * 1000
        )


def test_gpu_hours_reach_opentelemetry_as_a_fraction(monkeypatch):
    reader = InMemoryMetricReader()
    backend = SafeOtelLogger(MeterProvider([reader]))
    monkeypatch.setattr("airflow.sdk._shared.observability.metrics.stats._backend", backend)
    JobMetrics(SimpleNamespace(dag_id="d", task_id="t"), "my cluster").job_ended(
        {**stored.attempt("a"), "usage": usage_of([stored.run(seconds=900)], None, {})}
    )
    points = {
        metric.name: metric.data.data_points[0]
        for metric in reader.get_metrics_data().resource_metrics[0].scope_metrics[0].metrics
    }
    assert {name.rpartition("torchx.")[2] for name in points} == {
        "jobs_ended.succeeded",
        "queue_time",
        "run_time",
        "gpu_hours",
    }
    hours = points["airflow.torchx.gpu_hours"]
    assert (hours.value, hours.attributes) == (0.5, {"dag_id": "d", "task_id": "t", "conn_id": "my_cluster"})


def test_the_report_agrees_with_the_xcoms(run, use_database, report):
    use_database(run.folder.parent / "airflow.db")
    found = json.loads(report("-o", "json").out)
    cost = sum(run[task].xcom["usage"]["cost"] for task in ("stalls", "fails", "detached_sensor", "watched"))
    assert (found["total"]["jobs"], found["total"]["cost"]) == (6, pytest.approx(cost))
    assert found["total"]["failures_by_kind"] == {"application": 2, "stalled": 1}
    assert {row["task_id"] for row in found["tasks"]} == {"stalls", "fails", "detached", "watched"}
