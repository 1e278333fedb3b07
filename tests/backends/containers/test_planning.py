"""Which container settings are refused, which get a warning, and what the plan holds."""

import logging
from dataclasses import replace

import pytest
from torchx.specs import BindMount, DeviceMount, Resource, VolumeMount, named_resources

from airflow_torchx.backends.containers import ContainerOptions, plan_container
from airflow_torchx.exceptions import InvalidJob
from tests.bare import client, role, spec


def planned(runtime, scheduler="slurm", cfg=None, workdir=None, **fields):
    worker = replace(role("train"), **{"image": "trainer:1", **fields})
    options = ContainerOptions.parse({"container_runtime": runtime, **(cfg or {})})
    return plan_container(worker, spec(worker, workdir=workdir), scheduler, options)


@pytest.mark.parametrize("runtime", ["docker", "podman", "apptainer", "pyxis"])
def test_a_named_resource_gives_its_efa_and_neuron_devices(runtime):
    mounts = planned(runtime, resource=named_resources["aws_trn1.32xlarge"])["mounts"]
    expected = [f"/dev/infiniband/uverbs{n}" for n in range(8)] + [f"/dev/neuron{n}" for n in range(16)]
    assert [(each["kind"], each["source"], each["target"]) for each in mounts] == [("device", x, x) for x in expected]


@pytest.mark.parametrize(
    ("runtime", "arguments", "message"),
    [
        (None, {"mounts": [BindMount("/data", "/mnt")]}, "there is no container"),
        (None, {"mounts": [BindMount("/data", "/data", read_only=True)]}, "there is no container"),
        ("docker", {"image": "", "mounts": [VolumeMount("data", "/data")]}, "there is no container"),
        ("apptainer", {"mounts": [VolumeMount("data", "/data")]}, "apptainer has no volumes"),
        ("pyxis", {"mounts": [VolumeMount("data", "/data")]}, "pyxis has no volumes"),
        ("pyxis", {"mounts": [BindMount("/a,b", "/data")]}, "no comma or colon"),
        ("apptainer", {"mounts": [DeviceMount("/dev/x", "/dev/x", "r")]}, "cannot restrict a device"),
        ("docker", {"mounts": [DeviceMount("/dev/x", "/dev/x", "rx")]}, "some of r, w and m"),
        ("docker", {"mounts": [DeviceMount("/dev/a:b", "/dev/x")]}, "no colon"),
        ("docker", {"mounts": [BindMount("/a", "data")]}, "absolute path"),
        ("docker", {"mounts": [BindMount("/a\n", "/a")]}, "line break"),
        ("docker", {"mounts": [BindMount("/a", "/data"), BindMount("/b", "/data/")]}, "same destination"),
        ("docker", {"image": "--privileged"}, "is not an image"),
        ("docker", {"image": "/images/trainer.sif"}, "not one that docker can run"),
        ("pyxis", {"image": "/images/trainer.sif"}, "is Apptainer's"),
        ("pyxis", {"scheduler": "lsf"}, "a part of Slurm"),
        ("docker", {"env": {"a.b": "1"}}, "cannot be set in a container"),
        ("docker", {"port_map": {"board": 0}}, "is not a port"),
        ("docker", {"cfg": {"host_network": "false"}, "num_replicas": 2}, "could not reach each other"),
        ("apptainer", {"cfg": {"host_network": False}}, "cannot be honoured by apptainer"),
        ("apptainer", {"cfg": {"shm_size": "1g"}}, "shares the host's /dev/shm"),
        ("docker", {"cfg": {"shm_size": "lots"}}, "is not a size"),
        ("docker", {"cfg": {"container_workdir": "app"}}, "not an absolute path"),
        ("docker", {"cfg": {"container_workdir": "/app"}, "workdir": "/other"}, "different folders"),
        ("docker", {"resource": Resource(1, 0, 1, devices={"vpc.amazonaws.com/efa": 10**9})}, "over the limit"),
    ],
)
def test_what_cannot_be_honoured_is_refused(runtime, arguments, message):
    with pytest.raises(InvalidJob, match=message):
        planned(runtime, **arguments)


def test_without_a_container_what_the_host_gives_anyway_is_no_error():
    assert planned(None, mounts=[BindMount("/data", "/data")], resource=named_resources["aws_trn1.32xlarge"]) is None


@pytest.mark.parametrize("scheduler", ["local", "slurm", "lsf"])
def test_a_job_is_bare_by_default_and_says_what_has_no_effect(scheduler, caplog):
    worker = replace(role("train"), image="trainer:1", resource=Resource(1, 0, 100, devices={"example.com/fpga": 2}))
    with caplog.at_level(logging.WARNING):
        assert '"container": null' in client(scheduler, shm_size="1g").preview(spec(worker), "key")
    assert [message.partition(",")[0] for message in caplog.messages] == [
        "image='trainer:1' is not used",
        "The device 'example.com/fpga' of the role 'worker' is unknown",
        'cfg["shm_size"] is not used',
    ]


@pytest.mark.parametrize("scheduler", ["local", "slurm", "lsf"])
def test_a_dry_run_shows_the_container(scheduler, caplog):
    worker = replace(role("train"), image="trainer:1", resource=named_resources["aws_trn1.32xlarge"])
    shown = client(scheduler, container_runtime="podman", shm_size="8 GiB").preview(spec(worker), "key")
    assert all(text in shown for text in ('"runtime": "podman"', '"shm_size": "8g"', "/dev/neuron15"))
    assert "not used" not in caplog.text
