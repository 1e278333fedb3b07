"""Real Ray, with its nodes, its head and its dashboard taken away."""

import os

import pytest
from torchx.specs import AppState

from airflow_torchx.backends.ray.request import DRIVER_CONFIG
from airflow_torchx.client.job import Job
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models import verdict
from airflow_torchx.models.handle import new_key
from airflow_torchx.models.job_spec import RESTART_POLICY
from tests.backends.ray.harness import app_id, events, shell, wait_for_line
from tests.labs import wait_until

HOLD = "echo holding; sleep 600"


def hosts(status):
    return [replica["host"] for replica in status.replicas]


def test_a_dead_node_is_a_node_failure_unless_a_spare_takes_over(ray, tmp_path):
    plain = ray.submit(shell(HOLD, gpu=1))
    # Both nodes have a slot. The replica leaves the head's at once, so it is on the worker when that dies.
    line = f"if [ `hostname` = ray-worker ]; then {HOLD}; else [ -e {ray.lab.state}/crashed ]; fi"
    spares = {"min_replicas": 1, "max_retries": 2, "metadata": {RESTART_POLICY: "HOT_SPARE"}}
    spared = ray.submit(shell(line, num_replicas=2, **spares), cfg={"exclusive": True})
    for job in (plain, spared):
        wait_for_line(job, "holding")
    os.mkfifo(tmp_path / "never-written")  # Reading it holds up every later job on the node, so this one comes last.
    starting = ray.submit(shell("true", gpu=1), cfg={"requirements": [f"-r {tmp_path}/never-written"]})
    wait_until(lambda: "installing the requirements" in starting.status().reason, "the installation")
    (ray.lab.state / "crashed").touch()
    with ray.lab.stopped("worker"):
        failed, healed = plain.wait(timeout=300), spared.wait(timeout=300)
        early = starting.wait(timeout=300).error
        assert (early["kind"], early["host"]) == ("node_failure", "ray-worker")
        assert next(Job(ray.client(), plain.handle).logs()) == "holding"
    assert (failed.error["kind"], failed.error["replica"], failed.error["host"]) == ("node_failure", 0, "ray-worker")
    assert "ray-worker had not sent yet is missing" in events(failed)
    assert (healed.state, hosts(healed)) == (AppState.SUCCEEDED, ["ray-head"])
    assert "The spare on ray-head takes over worker/0" in events(healed)


def test_a_failed_host_is_avoided_unless_the_job_needs_it(ray):
    kept_off = ray.submit(shell("true", num_replicas=2), avoid_hosts=("ray-head", "ray-worker", "ray-retired"))
    needed = ray.submit(shell("true", gpu=1), avoid_hosts=("ray-worker",))
    status = kept_off.wait(timeout=300)
    assert hosts(status) == ["ray-worker", "ray-worker"]
    assert "Keeping off ray-head" in events(status)
    # An autoscaler adds a node only if one that it has never seen would match.
    groups = ray.lab.api("/api/v0/placement_groups?detail=1&limit=10000").json()["data"]["result"]["result"]
    (group,) = (group for group in groups if group["name"] == app_id(kept_off))
    assert [bundle["label_selector"]["ray.io/node-id"][:4] for bundle in group["bundles"]] == ["!in("] * 2
    assert hosts(needed.wait(timeout=300)) == ["ray-worker"]


def test_a_killed_driver_leaves_a_lost_job_and_no_survivor(ray, monkeypatch):
    cfg = {"grace_period": 1, "setup": "true", "job_root": ray.lab.state / "killed"}
    job = ray.submit(shell("echo holding; exec sleep 654", gpu=1), cfg=cfg, secret_env={"TOKEN": "hunter2"})
    wait_for_line(job, "holding")
    ray.lab.run("head", "kill", "-KILL", ray.lab.api(f"/api/jobs/{app_id(job)}").json()["driver_info"]["pid"])
    assert job.wait(timeout=300).error["kind"] == "lost"
    wait_until(lambda: "sleep 654" not in ray.lab.run("worker", "ps", "-eo", "args"), "the program to end")
    assert list(Job(ray.client(), job.handle).logs()) == ["holding"]
    search = ["grep", "-rl", "hunter2", cfg["job_root"]]
    wait_until(lambda: not ray.lab.run("client", *search, check=False), "the secret to leave the disk")
    config_uri = ray.lab.api(f"/api/jobs/{app_id(job)}").json()["metadata"][DRIVER_CONFIG]
    read = f"import ray._raylet as r; print(r.GcsClient('10.213.0.2:6379').internal_kv_get(b'{config_uri}', None))"
    assert ray.lab.run("head", "python3", "-c", read).split()[-1] in ("b''", "None")
    # A new process doubts the ending for the grace period, unless that is long past.
    assert Job(ray.client(), job.handle).status().state == AppState.UNKNOWN
    monkeypatch.setattr("airflow_torchx.backends.ray.client.ABANDONED", -60)
    assert Job(ray.client(), job.handle).status().error["kind"] == "lost"


def test_an_outage_is_no_outcome_a_drain_preempts_and_a_restarted_head_loses_the_job(ray, tmp_path, monkeypatch):
    monkeypatch.setattr(verdict, "CONFIRM_SECONDS", 2.0)
    monkeypatch.setattr("airflow_torchx.backends.ray.client._CUT_OFF", 2)
    key, role = new_key("test"), shell(f"echo run >> {tmp_path}/runs; {HOLD}", devices={"node:__internal_head__": 0.01})
    job, drained = ray.submit(role, key=key), ray.submit(shell(HOLD, gpu=1))
    for each in (job, drained):
        wait_for_line(each, "holding")

    with ray.lab.stopped("dashboard"), pytest.raises(ClusterUnreachable, match="cannot be reached"):
        job.status()
    wait_until(lambda: ray.lab._serves("ray-head"), "the dashboard")
    assert job.status().state == AppState.RUNNING

    nodes = ray.lab.api("/api/v0/nodes").json()["data"]["result"]["result"]
    (worker,) = (node["node_id"] for node in nodes if node["state"] == "ALIVE" and not node["is_head_node"])
    reason = ["--reason=DRAIN_NODE_REASON_PREEMPTION", "--reason-message=spot", "--deadline-remaining-seconds=600"]
    ray.lab.run("head", "ray", "drain-node", "--address=10.213.0.2:6379", f"--node-id={worker}", *reason)
    error = drained.wait(timeout=300).error
    assert (error["kind"], error["host"]) == ("preempted", "ray-worker")

    with ray.lab.stopped("head"):
        pass
    updates = list(follow(job._client, Watch(app_id(job), {"offsets": {"worker/0": 8}}), timeout=300))
    assert updates[0].status.state == AppState.UNKNOWN
    assert updates[-1].status.error["kind"] == "lost"
    assert any("output is missing" in line for update in updates for line in update.lines)

    # Ray has forgotten the id, but the job's folder has not.
    again = ray.submit(role, key=key)
    assert again.wait(timeout=300).error["kind"] == "lost"
    assert (list(again.logs()), (tmp_path / "runs").read_text()) == (["holding"], "run\n")
