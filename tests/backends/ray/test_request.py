"""What Ray is asked for, and whether that fits."""

import pytest
from torchx.specs import BindMount

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.job_spec import RESTART_POLICY
from airflow_torchx.runtime.ray.placement import Node, avoidable, shortfall
from tests.backends.ray.harness import scheduler, shell, spec

NODES = [Node("1", "a", {"CPU": 4, "GPU": 2, "memory": 2**30}), Node("2", "b", {"CPU": 4, "memory": 2**30})]


def group(role, **cfg):
    return scheduler(None, **cfg).scheduler._request(spec(role), "key").driver_config["plan"]["scheduler"]


@pytest.mark.parametrize(
    ("size", "cfg", "bundle"),
    [
        ({"cpu": -1, "gpu": -1, "memMB": -1}, {}, {"CPU": 1}),
        ({"cpu": 0, "memMB": -1}, {"gpu_type": "H100"}, {"CPU": 0.001}),
        ({"gpu": 8, "memMB": -1}, {"gpu_type": "H100"}, {"CPU": 1, "GPU": 8, "accelerator_type:H100": 0.001}),
        ({"memMB": 1}, {"resources": "TPU=4"}, {"CPU": 1, "memory": 2**20, "TPU": 4}),
    ],
)
def test_a_size_becomes_a_bundle(size, cfg, bundle):
    assert group(shell("true", **size), **cfg)["bundles"] == [bundle]


def test_spares_are_spread_over_the_nodes():
    role = shell("true", num_replicas=3, min_replicas=2, metadata={RESTART_POLICY: "HOT_SPARE"})
    assert (group(role)["strategy"], len(group(role)["bundles"])) == ("SPREAD", 3)


@pytest.mark.parametrize(
    ("job", "cfg", "words"),
    [
        (spec(shell("true")), {"resources": {"GPU": 1}}, "no custom resource"),
        (spec(shell("true")), {"resources": {"TPU": -1}}, "0 or more"),
        (spec(shell("true")), {"requirements": "/absent/requirements.txt"}, "cannot be read"),
        (spec(shell("true")), {"working_dir": "."}, "workspace"),
        (spec(shell("true", image="trainer:1")), {"container_runtime": "docker"}, "container"),
        (spec(shell("true", mounts=[BindMount("/data", "/mnt")])), {}, "mounts"),
        (spec(shell("true"), directives=()), {}, "sbatch and bsub"),
    ],
)
def test_what_ray_cannot_honour_is_refused(job, cfg, words):
    with pytest.raises(InvalidJob, match=words):
        scheduler(None, **cfg).preview(job, "key")


@pytest.mark.parametrize(
    ("bundles", "apart", "words"),
    [
        ([{"CPU": 4}, {"CPU": 1, "GPU": 1}], True, ""),
        ([{"TPU": 1}], False, "the job needs 1 TPU, and the cluster has 0 TPU"),
        ([{"memory": 3 * 2**29}], False, "a replica needs 1,536 MiB of memory, and the largest node has 1,024 MiB"),
        ([{"CPU": 1}] * 3, True, "a node for each of its 3 replicas"),
        ([{"CPU": 3}, {"CPU": 3}, {"CPU": 2}], False, "cannot be packed"),
    ],
)
def test_the_shortfall_is_named(bundles, apart, words):
    found = shortfall(bundles, NODES, apart)
    assert words in found if words else found is None


@pytest.mark.parametrize(
    ("bundles", "avoided"), [([{"CPU": 1}], ["a"]), ([{"GPU": 1}], ["b"]), ([{"CPU": 4}, {"CPU": 4}], [])]
)
def test_only_hosts_that_the_job_can_do_without_are_avoided(bundles, avoided):
    assert avoidable(["gone", "a", "b"], bundles, NODES, apart=False) == avoided
