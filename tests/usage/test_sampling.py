"""Real programs on `local`, whose use is known. Their GPUs are the stand-in's."""

import json
import os

import pytest

from airflow_torchx import Recovery
from airflow_torchx.backends.cluster_client import LogRange
from airflow_torchx.models.handle import Handle
from tests.bare import client, python, submit
from tests.labs import wait_until
from tests.labs.gpus import FakeGpus

pytestmark = pytest.mark.slow

WORK = """
    import os, sys, time
    held = b"x" * (100 << 20)
    for _ in range(3):  # Workers that share the memory, as a data loader's do.
        if not os.fork():
            while time.process_time() < 0.2: pass
            break
    while not os.path.exists(os.environ["DONE"]): time.sleep(0.1)
"""


@pytest.fixture
def gpus(tmp_path, monkeypatch):
    fake = FakeGpus(tmp_path / "gpus", count=2)
    monkeypatch.setenv("PATH", f"{fake.bin}:{os.environ['PATH']}")
    return fake


@pytest.fixture
def done(tmp_path):
    """The file that ends the program, also if the test fails."""
    yield tmp_path / "done"
    (tmp_path / "done").touch()


def samples(cluster, job, replica="worker/0"):
    (chunk,) = cluster.read([LogRange(Handle.parse(job.handle).app_id, replica, 0, 1 << 20, stream="usage")])
    return [json.loads(line) for line in chunk.data.splitlines()]


def test_each_replica_is_sampled_with_its_children_and_shared_memory_counts_once(gpus, done):
    gpus.set(0, {"utilization.gpu": 90, "memory.used": 30000})
    gpus.set(1, {"utilization.gpu": 30, "memory.used": 1000})
    cluster = client("local", auto_set_cuda_visible_devices=True)
    job = submit(cluster, python(WORK, replicas=2, gpu=1, env={"DONE": str(done)}))

    def has_settled(replica):
        return any(
            "gpu" in each and each["memory_mb"] > 100 and each["cpu"] < 0.05 for each in samples(cluster, job, replica)
        )

    wait_until(lambda: has_settled("worker/0") and has_settled("worker/1"), "samples of both replicas")
    done.touch()
    status = job.wait(60)
    assert [samples(cluster, job, f"worker/{n}")[-1]["gpu"] for n in range(2)] == [90, 30]
    assert 100 < status.usage["peak_memory_mb"] < 200
    assert 1.2 <= status.runs[0]["cpu_seconds"] < 5
    assert 0.3 < status.usage["gpu_utilization"] < 0.9
    assert status.usage["peak_gpu_memory_mb"] == 30000
    assert status.usage["gpu_hours"] == pytest.approx(2 * status.usage["run_seconds"] / 3600, rel=0.01)


def test_idle_gpus_end_a_job_that_still_prints(gpus):
    chatty = python("import time\nwhile True: print('waiting', flush=True); time.sleep(0.5)", gpu=2)
    error = submit(client("local"), chatty, recovery=Recovery(idle_gpu_timeout=2)).wait(90).error
    assert (error["kind"], error["message"]) == ("stalled", "the job's GPUs were idle for 2 s")


def test_a_hung_nvidia_smi_holds_nothing_up_and_leaves_the_gpus_unmeasured(gpus, done):
    gpus.hang()
    cluster = client("local")
    job = submit(cluster, python(WORK, gpu=2, env={"DONE": str(done)}), recovery=Recovery(idle_gpu_timeout=1))
    wait_until(lambda: len(samples(cluster, job)) >= 2, "two samples")
    done.touch()
    status = job.wait(60)
    assert (status.error, status.usage["gpu_utilization"], status.usage["peak_gpu_memory_mb"]) == (None, None, None)
