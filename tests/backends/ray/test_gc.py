"""Deleting ended jobs' files from Ray's nodes."""

import pytest
from torchx.specs import AppState

from airflow_torchx.backends.ray.gc import choose
from airflow_torchx.client.job import Job
from airflow_torchx.models.handle import app_id_of, new_key
from tests.backends.ray.harness import app_id, shell, wait_for_line

TASK = f"/root/tasks/{app_id_of('task')}"
VENV = "/root/store/a.venv"


def test_gc_deletes_an_ended_jobs_files_on_every_node_and_nothing_that_is_in_use(ray):
    cfg, key = {"job_root": ray.lab.own_disk / "gc"}, new_key("test")
    role = shell("seq 1000; touch output $TORCHX_CHECKPOINT_DIR/model", gpu=1)
    ended, needed = ray.submit(role, cfg=cfg, key=key), ray.submit(role, cfg=cfg)
    live = ray.submit(shell("echo holding; sleep 600"), cfg=cfg)
    wait_for_line(live, "holding")
    assert [job.wait(timeout=300).error for job in (ended, needed)] == [None, None]

    def files_of(job):
        return {path for node in ("head", "worker") for path in (ray.lab.state / node).rglob(f"*{app_id(job)}*")}

    before = {job.handle: files_of(job) for job in (needed, live)}
    collector = ray.client().store.collector()  # It learns of this job root from the jobs.
    others = lambda manifests: {each["app_id"] for each in manifests} - {app_id(ended), app_id(live)}  # noqa: E731
    garbage = collector.find(0.001, checkpoints=False, needed=others)
    assert sorted((each.kind, each.path.partition(":")[0]) for each in garbage) == [
        ("job", "ray-head"),
        ("job", "ray-head"),
        ("job", "ray-worker"),
        ("working folder", "ray-head"),
        ("working folder", "ray-worker"),
    ]
    assert collector.delete(garbage, 0.001) == (garbage, [])

    left = ray.lab.state / "worker/gc/tasks" / app_id(ended)
    assert files_of(ended) == {left}
    assert [path.name for path in left.rglob("*")] == ["checkpoints", "model"]
    assert all(files_of(job) >= {p for p in before[job.handle] if "@" not in p.name} for job in (needed, live))
    assert not Job(ray.client(), ended.handle).status().exists
    assert live.status().state == AppState.RUNNING
    assert ray.run(shell("true"), cfg=cfg, key=key).state == AppState.SUCCEEDED


def entry(path, idle=100):
    shared = "/tasks/" in path or "/store/" in path
    return {"path": path, "owner": path.split("/")[3], "shared": shared, "identity": path, "size": 1, "idle": idle}


def manifest(checkpoint_dir=f"{TASK}/checkpoints", uses=(TASK,)):
    return {"checkpoint_dir": checkpoint_dir, "uses": list(uses)}


@pytest.mark.parametrize(
    ("other", "extra", "checkpoints", "going"),
    [
        (None, [], False, ["a", "work"]),
        (None, [], True, ["a", "work", "checkpoints"]),
        (None, [entry("/logs/torchx/a", idle=1)], True, []),
        (None, [entry("/root/jobs/of-slurm")], True, ["a"]),
        (manifest(), [], True, ["a"]),
        (manifest(uses=[TASK, VENV]), [entry(VENV), entry("/root/store/b.venv")], True, ["a", "b.venv"]),
        (manifest("/data", uses=()), [], True, ["a"]),
        (manifest(f"{TASK}/work/saved", uses=["/root/tasks/other"]), [], False, ["a"]),
        (manifest("/root/jobs/a", uses=["/root/tasks/other"]), [], True, []),
    ],
    ids=["plain", "checkpoints", "new log", "stranger", "same task", "venv", "unknown", "in task", "in job"],
)
def test_what_a_job_that_stays_may_use_is_kept(other, extra, checkpoints, going):
    entries = [*map(entry, ["/root/jobs/a", f"{TASK}/work", f"{TASK}/checkpoints", f"{TASK}/mine"]), *extra]
    manifests = {"a": manifest(), **({"b": other} if other else {})}
    real_paths = {each["checkpoint_dir"]: each["checkpoint_dir"] for each in manifests.values()}
    inventories = {node: {"host": node, "entries": entries, "real_paths": real_paths} for node in ("share", "a disk")}
    garbage = choose(inventories, manifests, {"a"}, 10, checkpoints=checkpoints)
    assert [each.path.rpartition("/")[2] for each in garbage] == going
