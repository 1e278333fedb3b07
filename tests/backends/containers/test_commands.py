"""Each runtime's exact command, written from its manual."""

import pytest

from airflow_torchx.runtime.containers.command import Container, Instance, Mount, command_line

DATA = Mount(kind="bind", source="/my data", target="/data", access="r")
JOB = Mount(kind="bind", source="/job", target="/job", access="rw")
EFA = Mount(kind="device", source="/dev/efa0", target="/dev/efa", access="rwm")
CACHE = Mount(kind="volume", source="cache", target="/cache", access="rw")


def command(runtime, *mounts, gpus=(), **changes):
    plain = {"workdir": None, "host_network": True, "ports": [6006], "shm_size": None, "cpu": 4, "memory": 2048}
    fields = {"runtime": runtime, "image": "nvcr.io/nvidia/pytorch:25.01", "mounts": list(mounts), "inherit": []}
    instance = Instance("torchx-a-1", 1000, [100, 200], list(gpus), ["--nodelist=n2"], ["HOME"])
    return command_line(Container(**{**plain, **fields, **changes}), instance, ["start.sh", "train"])


def test_docker():
    assert command("docker", DATA, EFA, CACHE, gpus=["GPU-a", "GPU-b"]) == [
        *("docker", "run", "--rm", "--init", "--interactive", "--name=torchx-a-1", "--log-driver=none"),
        *("--user=1000:100", "--group-add=200", "--cpus=4", "--memory=2048m", '--gpus="device=GPU-a,GPU-b"'),
        *("--network=host", "--ipc=host", "--mount=type=bind,source=/my data,destination=/data,readonly"),
        *("--device=/dev/efa0:/dev/efa:rwm", "--mount=type=volume,source=cache,destination=/cache"),
        *("--entrypoint=/bin/sh", "nvcr.io/nvidia/pytorch:25.01", "start.sh", "train"),
    ]


def test_podman():
    assert command("podman", JOB, gpus=["GPU-a", "GPU-b"]) == [
        *("podman", "run", "--rm", "--init", "--interactive", "--name=torchx-a-1", "--log-driver=none"),
        *("--userns=keep-id", "--group-add=keep-groups", "--user=1000:100", "--security-opt=label=disable"),
        *("--device=nvidia.com/gpu=GPU-a", "--device=nvidia.com/gpu=GPU-b", "--network=host", "--ipc=host"),
        *("--mount=type=bind,source=/job,destination=/job", "--entrypoint=/bin/sh", "nvcr.io/nvidia/pytorch:25.01"),
        *("start.sh", "train"),
    ]


def test_apptainer():
    assert command("apptainer", DATA, EFA, gpus=["GPU-a"]) == [
        *("apptainer", "exec", "--no-eval", "--cleanenv", "--pwd=/", "--nv"),
        "--mount=type=bind,source=/my data,destination=/data,readonly",
        "--mount=type=bind,source=/dev/efa0,destination=/dev/efa",
        *("docker://nvcr.io/nvidia/pytorch:25.01", "/bin/sh", "start.sh", "train"),
    ]


def test_pyxis():
    assert command("pyxis", DATA, JOB, EFA) == [
        *(
            "srun",
            "--overlap",
            "--nodes=1",
            "--ntasks=1",
            "--nodelist=n2",
            "--cpu-bind=none",
            "--export=HOME,NVIDIA_VISIBLE_DEVICES,NVIDIA_DRIVER_CAPABILITIES",
            "--quiet",
        ),
        "--container-image=nvcr.io#nvidia/pytorch:25.01",
        "--container-mounts=/my data:/data:ro,/job:/job,/dev/efa0:/dev/efa",
        "--container-env=NVIDIA_VISIBLE_DEVICES,NVIDIA_DRIVER_CAPABILITIES",
        *("--no-container-entrypoint", "/bin/sh", "start.sh", "train"),
    ]


@pytest.mark.parametrize("runtime", ["docker", "podman"])
def test_an_engine_with_its_own_network_and_shared_memory_and_no_gpu(runtime):
    words = set(command(runtime, host_network=False, shm_size="8g"))
    assert {"--publish=6006:6006", "--shm-size=8g", "--env=NVIDIA_VISIBLE_DEVICES=void"} <= words
    assert not {"--network=host", "--ipc=host"} & words


def test_a_comma_in_a_path_starts_no_option():
    odd = Mount(kind="bind", source='/a,readonly=false,"b', target="/c", access="r")
    assert '--mount=type=bind,"source=/a,readonly=false,""b",destination=/c,readonly' in command("docker", odd)


@pytest.mark.parametrize(
    ("runtime", "image", "word"),
    [
        ("docker", "docker://ubuntu:24.04", "ubuntu:24.04"),
        ("apptainer", "/images/a.sif", "/images/a.sif"),
        ("apptainer", "oras://registry.example/a:1", "oras://registry.example/a:1"),
        ("pyxis", "pytorch/pytorch:2", "--container-image=pytorch/pytorch:2"),
        ("pyxis", "registry.example:5000/a/b", "--container-image=registry.example:5000#a/b"),
        ("pyxis", "/images.d/a.sqsh", "--container-image=/images.d/a.sqsh"),
    ],
)
def test_an_image_is_spelt_as_its_runtime_wants(runtime, image, word):
    assert word in command(runtime, image=image)
