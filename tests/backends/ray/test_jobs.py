"""What a job gets on real Ray, beyond what the conformance suite asks of every scheduler."""

from types import SimpleNamespace

import pytest
from torchx.specs import AppState

from airflow_torchx.backends.cluster_client import LogRange
from airflow_torchx.backends.ray.request import DRIVER_CONFIG
from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.job import Job
from airflow_torchx.client.watcher import Watch, follow, poll
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.models.workspace import snapshot
from tests.backends.ray.harness import PROGRAMS, app_id, events, recorded, shell, spec, wait_for_line
from tests.labs import wait_until
from tests.requirements.wheels import wheel

SECRET, PLAIN = "s3cret-of-the-job", "plain-value-of-the-job"


def holds_secret(path):
    return SECRET.encode() in path.read_bytes()


def leaks(lab):
    listings = ("/api/jobs/", "/api/v0/runtime_envs", "/api/v0/actors?detail=1", "/api/v0/jobs?detail=1")
    texts = [lab.api(path).raise_for_status().text for path in listings]
    texts += [lab.run(node, "ps", "-eww", "-o", "args") for node in ("head", "worker")]
    found = [value for value in (SECRET, PLAIN) if any(value in text for text in texts)]
    open_to_others = ["!", "-perm", "-o=r", "-prune", "-o", "-type", "f", "-size", "-9M"]
    search = ["find", lab.state / "head", lab.state / "worker", *open_to_others]
    return found + lab.run("client", *search, "-exec", "grep", "-lF", SECRET, "{}", "+", check=False).split()


@pytest.fixture(scope="module")
def group(ray, tmp_path_factory):
    """Two roles of two replicas, on nodes that share no disk. The replicas wait until the test has looked around."""
    folder = tmp_path_factory.mktemp("image")
    (folder / "kept").touch()
    line = f"""./tool.sh; echo same; echo same; echo "$TOKEN gpus=$CUDA_VISIBLE_DEVICES"; hostname
        echo '{{"loss": 1}}' >> "$TORCHX_METRICS_FILE"; until [ -e {folder}/go ]; do sleep 0.2; done"""
    common = {"num_replicas": 2, "image": str(folder), "env": {"PLAIN": PLAIN}}
    job = ray.submit(
        shell(line, name="trainer", gpu=1, devices={"widget": 1}, memMB=256, **common),
        shell(line, name="reader", cpu=2, **common),
        cfg={"job_root": ray.lab.own_disk / "root", "setup": "true"},
        workspace=snapshot(PROGRAMS),
        secret_env={"TOKEN": SECRET},
    )
    wait_for_line(job, "gpus=")
    groups = ray.lab.api("/api/v0/placement_groups?detail=1").json()["data"]["result"]["result"]
    client = ray.client()
    seen = SimpleNamespace(leaks=leaks(ray.lab), request=client.request(app_id(job)))
    (folder / "go").touch()
    status = job.wait(timeout=300)
    assert status.state == AppState.SUCCEEDED, status
    (group,) = (group for group in groups if group["name"] == app_id(job))
    return SimpleNamespace(job=Job(ray.client(), job.handle), status=status, image=folder, group=group, **vars(seen))


def test_every_replica_runs_and_keeps_its_own_lines_even_like_ones(group):
    assert len(group.status.replicas) == 4
    for each in group.status.replicas:
        lines = list(group.job.logs(each["role"], each["replica"]))
        assert (lines[1:3], lines[4:]) == (["same", "same"], [each["host"]])


def test_the_workspace_keeps_its_execute_permission(group):
    assert next(group.job.logs("reader", 1)) == "the tool ran"


def test_an_image_that_is_a_folder_is_untouched(group):
    assert (group.image / "kept").exists()


def test_memory_gpus_and_devices_are_reserved(group):
    bundles = [bundle["unit_resources"] for bundle in group.group["bundles"]]
    assert bundles.count({"CPU": 1, "GPU": 1, "widget": 1, "memory": 256 * 2**20}) == 2
    assert {list(group.job.logs("trainer", replica))[3] for replica in (0, 1)} == {"*** gpus=0", "*** gpus=1"}


def test_no_env_value_shows_in_a_listing_and_the_plan_does_not_outlive_the_job(ray, group):
    assert group.leaks == []
    assert "tool.sh" in group.request
    assert PLAIN not in group.request
    config_uri = ray.lab.api(f"/api/jobs/{app_id(group.job)}").json()["metadata"][DRIVER_CONFIG]
    assert not ray.client().store.dashboard.pin_package(config_uri)
    roots = [ray.lab.state / node / "root" for node in ("head", "worker")]
    assert [path for root in roots for path in root.rglob("*") if path.is_file() and holds_secret(path)] == []


def test_a_checkpoint_folder_on_a_nodes_own_disk_is_called_that(group):
    assert f"{group.status.checkpoint_dir} on ray-worker is not shared with ray-head" in events(group.status)


def test_metrics_and_the_manifest_come_back_with_no_shared_disk(ray, group):
    client = ray.client()
    (chunk,) = client.read([LogRange(app_id(group.job), "trainer/1", 0, 1000, "metrics")])
    assert chunk.data == b'{"loss": 1}\n'
    assert [len(each["replicas"]) for each in client.manifests() if each["app_id"] == app_id(group.job)] == [4]


def test_ray_address_in_the_environment_is_ignored(ray, group, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "not an address")
    assert Job(ray.client(), group.job.handle).status().state == AppState.SUCCEEDED


def test_a_job_that_cannot_fit_waits_with_the_shortfall_named_and_then_fails(ray):
    patient = ray.submit(shell("true", cpu=5))
    status = ray.run(shell("true", cpu=3, num_replicas=3), cfg={"placement_timeout": 1})
    assert status.state == AppState.FAILED
    assert (status.error["kind"], status.error["host"]) == ("node_failure", None)
    assert status.error["message"].startswith("the cluster did not grow in 1 s")
    assert "the job needs 9 CPU, and the cluster has 8 CPU" in status.error["message"]
    wait_until(lambda: "a replica needs 5 CPU, and the largest node has 4 CPU" in patient.status().reason, "the reason")
    assert patient.status().state == AppState.PENDING
    patient.cancel()
    assert patient.status().state == AppState.CANCELLED


def test_a_submission_that_lands_after_its_stop_never_runs(ray, tmp_path):
    key, client = new_key("late"), ray.client()
    assert cancel(client, app_id_of(key)).state == AppState.CANCELLED
    job = spec(shell(f"touch {tmp_path}/ran"))
    client.scheduler.submit(job, key)
    assert client.start(job, key).scheduler_id is None
    assert ray.lab.api(f"/api/jobs/{app_id_of(key)}").json()["entrypoint"] == "true"
    assert Job(ray.client(), client.handle(app_id_of(key))).status().state == AppState.CANCELLED


def test_a_followed_log_is_moved_once_and_a_quiet_poll_takes_two_requests(ray, group, tmp_path):
    hold = f"until [ -e {tmp_path}/%s ]; do sleep 0.2; done"
    talk = 'for n in `seq 40`; do seq -f "$n %0100g" 100; sleep 0.1; done'
    job = ray.submit(shell(f"echo ready; {hold % 'talk'}; {talk}; exit 42"))
    client, watch = ray.client(), Watch(app_id(job), interval=1)
    # The line can be in the log before the record says that its replica runs, and until then a watch does not read it.
    wait_until(lambda: "[worker/0] ready" in poll(client, [watch])[0].lines, "'ready'", timeout=300, interval=0.5)
    responses, watches = recorded(client), [watch, Watch(app_id(group.job))]

    def polls_quietly():
        responses.clear()
        poll(client, watches)
        return {response.url.path for response in responses} == {"/api/jobs/", "/api/v0/logs"}

    wait_until(polls_quietly, "a poll that fetches no file")  # The record may still change after the first line.
    assert len(responses) <= 3

    (tmp_path / "talk").touch()
    updates = list(follow(client, watch, timeout=300))
    expected = [f"{n} {number:0100}" for n in range(1, 41) for number in range(1, 101)]
    assert [line[11:] for each in updates for line in each.lines if line.startswith("[worker/0]")] == expected
    moved = sum(len(each.content) for each in responses if "combined" in each.url.params.get("filename", ""))
    assert 1 <= moved / sum(len(line) + 1 for line in expected) <= 1.1
    error = updates[-1].status.error
    assert (error["exit_code"], error["replica"], error["host"][:4]) == (42, 0, "ray-")


def test_requirements_are_installed_for_the_job_and_its_actors_and_collected_and_a_missing_one_is_named(ray, tmp_path):
    wheel(tmp_path, "greeting")
    (tmp_path / "requirements.txt").write_text(f"# Offline\n--no-index\n--find-links {tmp_path}\ngreeting>=1,<2\n")
    task = "ray.remote(num_gpus=1)(lambda: __import__('greeting').VERSION)"  # Only the other node has GPUs.
    role = shell(f'greeting; python3 -c "import ray; print(ray.get({task}.remote()))" 2>/dev/null')
    cfg = {"job_root": ray.lab.own_disk / "venvs", "requirements": "requirements.txt"}
    good = ray.submit(role, cfg=cfg, dag_folder=str(tmp_path))
    bad = ray.run(role, cfg={"requirements": ["--no-index", "absent-package"]})
    assert "absent-package" in bad.error["message"]
    assert good.wait(timeout=300).to_dict()["logs"] == {"worker/0": "greeting 1.0\n1.0"}

    collector = ray.client().store.collector()
    garbage = collector.find(0.001, checkpoints=False, needed=lambda _: ())
    ours = [each for each in garbage if "/venvs/store/" in each.path]
    # uv's cache stays if any job that Ray still lists may use one, as those of other tests do.
    assert {each.kind for each in ours} - {"package cache"} == {"environment"}
    assert collector.delete(ours, 0.001) == (ours, [])
    assert not list(ray.lab.state.glob("*/venvs/store/*.venv"))


def test_a_programs_own_actors_get_its_env_and_workspace_and_end_with_it(ray):
    role = shell("python3 actors.py", env={"PLAIN": f"$HOME {PLAIN}"})
    cfg = {"job_root": ray.lab.own_disk / "root"}
    status = ray.run(role, workspace=snapshot(PROGRAMS), secret_env={"TOKEN": SECRET}, cfg=cfg)
    assert status.state == AppState.SUCCEEDED, status.to_dict()
    pid = status.result.pop("pid")
    assert status.result == {
        "host": "ray-worker",
        "slope": 3.0,
        "tool": "the tool ran",
        "PLAIN": f"$HOME {PLAIN}",
        "TOKEN": "***",
        "TORCHX_CHECKPOINT_DIR": status.checkpoint_dir,
    }
    wait_until(lambda: not ray.lab.run("worker", "ps", "-o", "pid=", pid, check=False), "the actor to end")
    assert leaks(ray.lab) == []


@pytest.mark.torch
def test_a_ray_train_script_runs_unchanged(ray):
    confirm_for = {"RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S": "600"}
    job = ray.submit(shell("python3 train.py ${checkpoint_dir}", env=confirm_for), workspace=snapshot(PROGRAMS))
    status = job.wait(timeout=600)
    log = "\n".join(job.logs())
    assert (status.state, status.result) == (AppState.SUCCEEDED, "trained"), log
    assert "of 2 learned 3.0" in log
    assert "is not shared" not in events(status)


def test_a_job_that_others_submitted_is_followed_to_its_end(ray, tmp_path):
    # Line by line, as Ray adds a line of its own to the same file at any moment.
    line = f"stdbuf -oL seq 2000; until [ -e {tmp_path}/go ]; do sleep 0.2; done; python3 -c 'raise KeyError(7)'"
    ray.lab.api("/api/jobs/", "POST", json={"entrypoint": line, "submission_id": "theirs"}).raise_for_status()
    client, lines = ray.client(), []
    responses = recorded(client)
    for update in follow(client, Watch("theirs", interval=1), timeout=300):
        if "[driver/0] 2000" in lines:
            (tmp_path / "go").touch()
        lines += update.lines
    assert [line for line in lines if line[11:].isdecimal()] == [f"[driver/0] {n}" for n in range(1, 2001)]
    assert sum(b"\n1000\n" in response.content for response in responses if response.url.params) <= 3
    pushed = Job(ray.client(), "ray://torchx/theirs").status().to_dict()
    assert (pushed["state"], pushed["error"]["message"], pushed["error"]["exit_code"]) == ("FAILED", "KeyError: 7", 1)
    assert pushed["logs"]["driver/0"].endswith("KeyError: 7")
