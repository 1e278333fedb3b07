"""Real Apptainer, run by an ordinary user who logs in over SSH, on an image that has no Python."""

import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from torchx.specs import AppState, BindMount, DeviceMount

from airflow_torchx.client.factory import client_for
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.job_spec import Sweep
from airflow_torchx.models.staging import Output
from airflow_torchx.models.workspace import snapshot
from airflow_torchx.runtime.macros import escape
from airflow_torchx.staging.inputs import list_input
from airflow_torchx.staging.locations import open_with_fsspec
from tests.bare import cluster, finish, role, shell, submit, wait_for_line
from tests.labs import run
from tests.labs.lsf import LsfLab
from tests.labs.sshd import NOBODY, start_sshd

pytestmark = [pytest.mark.apptainer, pytest.mark.ssh, pytest.mark.slow]

ODD = "a,b=c 'single' \"double\" $(touch evaluated) `touch evaluated` $HOME \\n\nsecond line: ü; *\n"
TRAINER = {"trainer.sh": Path(__file__).with_name("trainer.sh").read_text()}


@pytest.fixture(scope="module")
def site():
    with start_sshd() as sshd:
        image = sshd.state / "image"
        for name in ("sh", "bash", "cat", "sleep", "touch", "id", "mkdir", "rmdir"):
            program = shutil.which(name, path="/bin")
            for path in (program, *re.findall(r"/\S+", run("ldd", program))):
                (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, image / path[1:])
        for name in ("app", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
            (image / name).mkdir(parents=True)
        (image / "etc/image").write_text("the image")
        (sshd.home("bash") / ".profile").write_text(
            f"export PATH=$PATH:{Path(shutil.which('apptainer')).resolve().parent}"
        )
        yield sshd


@pytest.fixture(scope="module")
def lsf(site):
    """The LSF stand-in, whose commands only the login has."""
    with LsfLab.running(NOBODY) as lab:
        (site.state / "bin").symlink_to(lab.bin)
        yield lab


def apptainer(site, scheduler="local", **cfg):
    return client_for(replace(cluster(scheduler, container_runtime="apptainer", **cfg), endpoint=site.endpoint()))


def inside(site, worker):
    return replace(worker, image=str(site.state / "image"))


def test_two_replicas_with_a_read_only_mount_and_odd_values(site, tmp_path):
    data = site.state / 'odd, "data": set'
    data.mkdir()
    (data / "rows").write_text("rows")
    os.chown(data, NOBODY, NOBODY)
    (tmp_path / "train").write_text(
        """#!/bin/sh
        echo "$(id -u) in $(cat /etc/image), $(cat /data/rows), setup in $FROM_SETUP, GPUs '$CUDA_VISIBLE_DEVICES'"
        command -v python3 || echo no python
        touch /data/new 2>/dev/null || echo read-only
        [ -c /efa ] && echo device
        printf '%s|' "$ODD" "$SECRET" "$1" >"$TORCHX_CHECKPOINT_DIR/$TORCHX_REPLICA_ID"
        echo '{"done": true}' >"$TORCHX_RESULT_FILE"
        """
    )
    (tmp_path / "train").chmod(0o755)
    mounts = [BindMount(str(data), "/data", read_only=True), DeviceMount("/dev/zero", "/efa")]
    worker = inside(site, role("train", ODD, replicas=2, env={"ODD": escape(ODD)}, mounts=mounts))
    client = apptainer(site, setup="export FROM_SETUP=$(cat /etc/image) ODD=overridden")
    job, status = finish(client, worker, workspace=snapshot(tmp_path), secret_env={"SECRET": f"s{ODD}"})
    assert (status.state, status.result) == (AppState.SUCCEEDED, {"done": True}), status.error
    for replica in (0, 1):
        assert list(job.logs("worker", replica, stream="stdout")) == [
            f"{NOBODY} in the image, rows, setup in the image, GPUs ''",
            *("no python", "read-only", "device"),
        ]
        assert Path(status.checkpoint_dir, str(replica)).read_text() == f"{ODD}|s{ODD}|{ODD}|"
    assert not list(site.state.rglob("evaluated"))


def test_each_item_of_a_sweep_has_its_value_and_its_own_files(site):
    script = """echo "$1"; echo "$TORCHX_ITEM" >"$TORCHX_CHECKPOINT_DIR/item"; echo "\\"$(cat /etc/image)\\"" >"$2" """
    worker = inside(site, role("sh", "-c", script, "-", "${item}", "${result_file}", replicas=2))
    job, status = finish(apptainer(site), worker, each=Sweep(("1", json.dumps(ODD), "3")))
    assert (status.state, status.result) == (AppState.SUCCEEDED, ["the image"] * 3), status.error
    assert Path(status.checkpoint_dir, "1/item").read_text().startswith(ODD[:40])
    assert list(job.logs(item=2))[-1] == "3"


def test_an_input_is_read_only_and_an_outputs_folder_can_be_replaced(site, tmp_path):
    (data := tmp_path / "12:00").mkdir()
    (data / "rows").write_text("rows")
    script = """
        touch "$TORCHX_INPUT_DATA/cache" 2>/dev/null || echo read-only
        rmdir ${outputs.model}; mkdir ${outputs.model}; cat ${inputs.data}/rows >${outputs.model}/weights
    """
    staged = {"inputs": {"data": list_input("data", open_with_fsspec(str(data)))}, "outputs": {"model": Output("/m/")}}
    job, status = finish(apptainer(site), inside(site, role("sh", "-ec", script)), **staged)
    assert (status.state, list(job.logs(stream="stdout"))) == (AppState.SUCCEEDED, ["read-only"]), status.error
    job.download("${outputs.model}/weights", tmp_path / "weights")
    assert (tmp_path / "weights").read_text() == "rows"


def test_signals_reach_a_trainer_behind_a_shell_and_a_cancelled_job_leaves_nothing(site):
    worker = inside(site, shell("sh ${TRAINER}; echo not reached", env={"TRAINER": "${torchx_files}/trainer.sh"}))
    worker.env["PRIVATE"] = "on-no-command-line"
    job = submit(apptainer(site), worker, files=TRAINER)
    wait_for_line(job, "training as")
    trainer = psutil.Process(int(next(job.logs(regex="training as")).split()[-1]))
    lineage = [trainer, *(each for each in trainer.parents() if each.uids().real == NOBODY)]
    assert not any("on-no-command-line" in " ".join(each.cmdline()) for each in lineage)
    job.cancel()
    assert job.status().state == AppState.CANCELLED
    assert list(job.logs(stream="stdout"))[1:] == ["saved after SIGTERM"]
    psutil.wait_procs(lineage, timeout=60)
    assert not [each for each in lineage if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.lsf
def test_at_lsfs_run_limit_the_trainers_on_every_host_get_sigterm_and_can_save(site, lsf):
    script = 'echo "$PET_SIGNALS_TO_HANDLE"; sh ${TRAINER}; echo not reached'
    worker = inside(site, shell(script, replicas=2, cpu=2, env={"TRAINER": "${torchx_files}/trainer.sh"}))
    job = submit(apptainer(site, "lsf", grace_period=120), worker, files=TRAINER)
    for replica in (0, 1):
        wait_for_line(job, "training as", replica=replica)
    (queued,) = lsf.jobs(Handle.parse(job.handle).app_id)
    with lsf.site(terminate_interval=120):
        lsf.terminate(queued["id"], "TERM_RUNLIMIT")
        assert job.wait(180).error["kind"] == "time_limit"
    for replica in (0, 1):
        for_torchrun, _, *ending = job.logs("worker", replica, stream="stdout")
        assert (for_torchrun, ending) == ("SIGTERM,SIGHUP,SIGQUIT", ["saved after SIGTERM"])


@pytest.mark.lsf
def test_a_task_with_an_image_and_mounts_runs_on_lsf_over_ssh(site, lsf, dag_test):
    (site.state / "rows").write_text("rows")
    dag = f"""
        from airflow.sdk import DAG
        from airflow_torchx.operators import TorchXOperator

        with DAG("contained"):
            TorchXOperator(
                task_id="train",
                image="{site.state}/image",
                mounts=["type=bind,src={site.state}/rows,dst=/data/rows,readonly"],
                entrypoint="sh",
                args=["train.sh", "{{{{ task.task_id }}}}"],
                workspace="trainer",
                num_replicas=2,
                cpu=2,
            )
    """
    script = 'echo "$1 in $(cat /etc/image): $(cat /data/rows)"; touch /data/rows 2>/dev/null || echo read-only'
    login = site.endpoint()
    connection = {"conn_type": "torchx", "host": login.host, "port": login.port, "login": login.login}
    connection["extra"] = {**login.extra, "scheduler": "lsf", "cfg": {"container_runtime": "apptainer"}}
    task = dag_test(dag, files={"trainer/train.sh": script}, connections={"torchx_default": connection})["train"]
    assert task.state == "success", task.error
    assert [replica["host"] for replica in task.xcom["replicas"]] == ["lsf1", "lsf2"]
    for name in ("worker/0", "worker/1"):
        assert "train in the image: rows\nread-only" in task.xcom["logs"][name]


def test_a_missing_entrypoint_and_a_missing_workdir_are_named(site):
    _, status = finish(apptainer(site), inside(site, role("python3")), workdir="/app")
    assert "'python3' was not found in the image" in status.error["message"]
    _, status = finish(apptainer(site), inside(site, role("id")), workdir="/nowhere")
    assert "workdir='/nowhere' is not a folder in the container" in status.error["message"]
