"""Containers whose processes are not the supervisor's: a daemon's, as with Docker, or a step's, as with Pyxis."""

import os
import sys
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from torchx.specs import AppState, BindMount

from airflow_torchx.models.recovery import Recovery
from tests.backends.containers import engine as standin
from tests.bare import client, finish, role, shell, submit, wait_for_line
from tests.labs import state_dir, wait_until

pytestmark = pytest.mark.slow

TRAINER = {"trainer.py": Path(__file__).with_name("trainer.py").read_text()}


@pytest.fixture
def tools(monkeypatch):
    """Put shell scripts on PATH."""
    with state_dir("tools") as folder:
        monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

        def add(name, script):
            (folder / name).write_text(f"#!/bin/bash\n{script}\n")
            (folder / name).chmod(0o755)

        add.folder = folder
        yield add


@pytest.fixture
def engine(tools):
    engine = standin.Engine(str(tools.folder / "socket"))
    tools("docker", f'exec {sys.executable} -IS {standin.__file__} {tools.folder}/socket "$@"')
    yield engine
    engine.close()


@pytest.fixture
def docker(engine, node_python):
    return lambda **cfg: client("local", container_runtime="docker", python=node_python, **cfg)


def contained(worker):
    return replace(worker, image="trainer:1")


def trainer(first="true", **more):
    script = f"{first}; {sys.executable} -IS -u $TRAINER; echo not reached"
    return contained(shell(script, env={"TRAINER": "${torchx_files}/trainer.py"}, **more))


def test_a_container_gets_its_own_gpus_and_folders_and_no_value_on_its_command_line(docker, engine, tools, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3,0")
    tools("nvidia-smi", "for n in 0 1 2 3; do echo $n, GPU-$n$n; done")
    script = 'echo "$DOCKER_HOST|${CUDA_VISIBLE_DEVICES-unset}|$PWD" >"$TORCHX_CHECKPOINT_DIR/seen"'
    mounts = [BindMount("~/data", "/data", read_only=True)]
    worker = contained(shell(script, gpu=1, replicas=2, env={"DOCKER_HOST": "private"}, mounts=mounts))
    _, status = finish(docker(auto_set_cuda_visible_devices=True), worker, dag_folder=str(tools.folder))
    assert status.state == AppState.SUCCEEDED, status.error
    assert Path(status.checkpoint_dir, "seen").read_text() == f"private|unset|{tools.folder}\n"
    gpus = [word for words in engine.commands for word in words if word.startswith("--gpus")]
    assert sorted(gpus) == ['--gpus="device=GPU-22"', '--gpus="device=GPU-33"']
    own = [f"source={path},destination={path}" for path in (status.job_dir, status.checkpoint_dir, tools.folder)]
    mounted = {word.removeprefix("--mount=type=bind,") for word in engine.commands[0] if word.startswith("--mount")}
    assert mounted == {f"source={Path.home()}/data,destination=/data,readonly", *own}
    assert "private" not in str(engine.commands)


def test_the_checkpoint_signal_and_sigterm_reach_the_trainer_inside(docker, engine):
    recovery = Recovery(time_limit=1, checkpoint_lead=3600 - 12)
    job = submit(docker(time="01:00:00"), trainer(), files=TRAINER, recovery=recovery)
    wait_for_line(job, "asked to save")
    job.cancel()
    assert list(job.logs(stream="stdout"))[1:] == ["asked to save", "saved after SIGTERM"]
    assert not engine.running


def test_a_program_that_ignores_sigterm_is_killed_with_its_container(docker, engine):
    job = submit(docker(grace_period=1), contained(shell("trap '' TERM; echo deaf; sleep 600")))
    wait_for_line(job, "deaf")
    job.cancel()
    assert not engine.running
    started, removed = engine.commands
    assert removed[:2] == ["rm", "--force"]
    assert f"--name={removed[2]}" in started


def test_a_container_does_not_outlive_a_supervisor_that_is_killed(docker, engine):
    job = submit(docker(), trainer(), files=TRAINER)
    wait_for_line(job, "training as")
    for process in psutil.Process(int(job.status().scheduler_id)).children(recursive=True):
        process.kill()
    wait_until(lambda: not engine.running, "the container's end")


def test_a_runtime_that_is_not_installed_is_named(tools, monkeypatch):
    monkeypatch.setenv("PATH", str(tools.folder))
    _, status = finish(client("local", container_runtime="podman"), contained(role("true")))
    assert "podman was not found on this host" in status.error["message"]


def test_pyxis_steps_run_beside_their_supervisors_on_real_slurm(slurm, tools, monkeypatch):
    """Pyxis is not installed, so its options are taken off before the real srun sees them."""
    tools(
        "srun",
        f"""for word; do [[ $word == --*container-* ]] || words+=("$word"); done
        exec {slurm.bin}/srun "${{words[@]}}" """,
    )
    # The container's first process has the step's own GPUs, of which the replica's must be some.
    step = "$(grep -z ^CUDA_VISIBLE_DEVICES= /proc/$PPID/environ | tr -dc 0-9,)"
    report = f'echo "$SLURM_PROCID $NVIDIA_VISIBLE_DEVICES {step}"'
    # Pyxis gives a container all of its step's variables, and enroot reads the GPU libraries from them.
    monkeypatch.setenv("PYTHONPATH", "/of/the/host")
    report += '; echo "$NVIDIA_DRIVER_CAPABILITIES ${PYTHONPATH-unset} ${SLURM_NTASKS:+counted}"'
    roles = [trainer(report, replicas=2, cpu=2, gpu=2), trainer(report, name="helper", cpu=1)]
    job = submit(client("slurm", container_runtime="pyxis"), *roles, files=TRAINER)
    replicas = [("worker", 0), ("worker", 1), ("helper", 0)]
    try:
        for name, number in replicas:
            wait_for_line(job, "training as", role=name, replica=number)
    finally:
        job.cancel()
    logs = [list(job.logs(*replica, stream="stdout")) for replica in replicas]
    assert [log[-1] for log in logs] == ["saved after SIGTERM"] * 3
    assert logs[2][0] == "0 void "
    libraries = "all" if os.path.exists("/dev/nvidia-modeset") else "compute,compat32,graphics,utility,video"
    assert [log[1] for log in logs] == [f"{libraries} unset counted"] * 3
    for number, log in enumerate(logs[:2]):
        task, own, of_step = (set(word.split(",")) for word in log[0].split())
        assert (task, len(own), own - of_step) == ({str(number)}, 2, set())
