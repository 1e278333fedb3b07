"""Hosts that fail a check or report a faulty GPU, on real schedulers, and how later tasks keep off them."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_torchx.client.factory import client_for
from airflow_torchx.hooks import TorchXHook
from tests import bare
from tests.labs.dagtest import SETTINGS, connection_env
from tests.labs.gpus import FakeGpus

DAG = """
import os
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

def task(name, replicas, recovery=Recovery(), **job):
    job = {"entrypoint": "true", "cfg": {"exclusive": True, "grace_period": 3}, **job}
    return TorchXOperator(
        task_id=name, torchx_conn_id="cluster", poll_interval=0.5, num_replicas=replicas, recovery=recovery, **job
    )

ddp = dict(entrypoint="trainer.py", launcher="torchrun", workspace="code", deferrable=True)

with DAG("gpus"):
    (
        task("calm", 2, **ddp)
        >> task("broken", 2, env={"BAD_GPU_HOST": "n2"}, max_restarts=2, **ddp)
        >> task("next", 2)
        >> task("whole_cluster", 3)
        >> task("not_taking_part", 2, recovery=None)
    )
"""


def hosts(replicas):
    return sorted(replica["host"] for replica in replicas)


@pytest.mark.torch
@pytest.mark.timeout(900)
def test_ddp_resumes_on_other_hosts_after_an_ecc_error_and_the_next_task_keeps_off_that_host(dag_test, slurm_lab):
    files = {"code/trainer.py": Path(__file__).with_name("trainer.py").read_text()}
    connections = {"cluster": slurm_lab.connection}
    run = dag_test(DAG, files=files, connections=connections, env=slurm_lab.env)

    broken = run["broken"]
    assert (broken.state, broken.tries, broken.xcom["result"]) == ("success", 1, run["calm"].xcom["result"])
    assert [(each["kind"], each["host"]) for each in broken.xcom["attempts"]] == [("node_failure", "n2"), (None, None)]
    assert "resuming at step 20" in broken.log
    assert "Restarting" not in broken.log
    assert {task.task_id: hosts(task.xcom["replicas"]) for task in run.tasks} == {
        "calm": ["n1", "n2"],
        "broken": ["n1", "n3"],
        "next": ["n1", "n3"],
        "whole_cluster": ["n1", "n2", "n3"],
        "not_taking_part": ["n1", "n2"],
    }

    def nodes(*options):
        database = {"AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{run.folder.parent}/airflow.db"}
        command = [sys.executable, "-m", "airflow", "torchx", "nodes", "--conn-id", "cluster", *options]
        env = {**os.environ, **SETTINGS, **database, **connection_env(connections)}
        return subprocess.check_output(command, env=env, text=True)

    (held,) = json.loads(nodes("-o", "json"))
    assert (held["host"], held["count"], held["handle"]) == ("n2", 1, broken.xcom["attempts"][0]["handle"])
    assert "uncorrectable ECC error" in held["cause"]
    assert nodes("--release", "n2") == "Released n2.\n"
    assert nodes() == "No host is in quarantine.\n"


def client_of(lab, monkeypatch, **cfg):
    for name, value in connection_env({"hosts": lab.connection}).items():
        monkeypatch.setenv(name, value)
    return client_for(TorchXHook("hosts", cfg=cfg).cluster)


def a_spare_takes_over_and_a_quarantine_is_kept(lab, monkeypatch, tmp_path):
    """The check fails on whichever host gets to it first, which may be the spare's."""
    mark = tmp_path / "failed"
    client = client_of(lab, monkeypatch, exclusive=True, node_check=f"! mkdir {mark} || {{ echo link down; exit 1; }}")
    _, status = bare.finish(client, bare.role("true", replicas=2, min_replicas=1, policy="HOT_SPARE"))
    ((bad, cause),) = status.failed_hosts.items()
    assert (status.error, cause) == (None, 'cfg["node_check"] failed: link down')
    (good,) = hosts(status.replicas)
    assert good != bad

    _, status = bare.finish(client, bare.role("true"), quarantined_hosts=("elsewhere", good, bad))
    assert hosts(status.replicas) != [good]


def test_on_slurm(slurm, monkeypatch, tmp_path):
    a_spare_takes_over_and_a_quarantine_is_kept(slurm, monkeypatch, tmp_path)


def test_on_lsf(lsf_lab, monkeypatch, tmp_path):
    a_spare_takes_over_and_a_quarantine_is_kept(lsf_lab, monkeypatch, tmp_path)


def test_on_ray(ray_lab, monkeypatch, tmp_path):
    a_spare_takes_over_and_a_quarantine_is_kept(ray_lab, monkeypatch, tmp_path)


def test_the_quarantine_gives_way_when_slurms_other_hosts_are_drained(slurm):
    slurm.run("scontrol", "update", "NodeName=n[2-3]", "State=DRAIN", "Reason=test")
    try:
        _, status = bare.finish(bare.client("slurm"), bare.role("true"), quarantined_hosts=("n1",))
    finally:
        slurm.run("scontrol", "update", "NodeName=n[2-3]", "State=RESUME")
    assert hosts(status.replicas) == ["n1"]


def test_every_host_of_a_slurm_script_has_its_gpus_checked(slurm, monkeypatch, tmp_path):
    gpus = FakeGpus(tmp_path)
    gpus.fail("Unable to determine the device handle for GPU0000:3B:00.0: Unknown Error", 255, host="n2")
    monkeypatch.setenv("PATH", f"{gpus.bin}:{os.environ['PATH']}")
    directives = ("--nodes=2", "--nodelist=n1,n2", "--gpus-per-node=2")
    _, status = bare.finish(bare.client("slurm"), bare.role("touch", tmp_path / "ran"), directives=directives)
    assert (status.error["kind"], status.error["host"], (tmp_path / "ran").exists()) == ("node_failure", "n2", False)


def test_every_host_of_an_lsf_script_is_checked(lsf_lab, monkeypatch):
    client = client_of(lsf_lab, monkeypatch, node_check='[ "$TORCHX_HOST_NAME" = "${LSB_MCPU_HOSTS%% *}" ]')
    _, status = bare.finish(client, bare.role("true"), directives=("-n", "2", "-R", "span[ptile=1]"))
    assert status.error["kind"] == "node_failure"
    assert list(status.failed_hosts) == [status.error["host"]] != hosts(status.replicas)
