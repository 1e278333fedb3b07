"""The clusters that the suite runs on. A new scheduler is one more entry of CLUSTERS."""

import os
from unittest.mock import patch

import pytest

from tests.conformance.harness import Cluster, Marks
from tests.labs.dagtest import connection_env
from tests.labs.slurm import start_slurm


def local(lab):
    return {"conn_type": "torchx", "extra": {"scheduler": "local"}}, {}


def slurm(lab):
    return lab("slurm_lab").connection, lab("slurm_lab").env


def slurm_without_accounting(lab):
    return lab("bare_slurm_lab").connection, lab("bare_slurm_lab").env


def slurm_over_ssh(lab):
    return lab("slurm_lab").ssh_connection, {}


def slurm_with_cache(lab):
    cached = lab("cached_slurm_lab")
    return {"conn_type": "torchx", "extra": {"scheduler": "slurm", "cfg": {"job_root": str(cached.jobs)}}}, cached.env


def lsf(lab):
    return lab("lsf_lab").connection, {}


def ray(lab):
    return lab("ray_lab").connection, {}


#: Each gives an Airflow connection and the worker's variables; beside it, its markers.
CLUSTERS = {
    local: [],
    slurm: ["slurm"],
    slurm_without_accounting: ["slurm"],
    slurm_over_ssh: ["slurm", "ssh"],
    slurm_with_cache: ["slurm"],
    lsf: ["lsf"],
    ray: ["ray"],
}


def parameter(cluster):
    names = CLUSTERS[cluster] and [*CLUSTERS[cluster], "slow"]
    group = "ray" if cluster is ray else f"conformance.{cluster.__name__}"
    marks = [*(getattr(pytest.mark, name) for name in names), pytest.mark.xdist_group(group)]
    return pytest.param(cluster, id=cluster.__name__, marks=marks)


@pytest.fixture(scope="session")
def bare_slurm_lab():
    with start_slurm(accounting=False) as lab:
        yield lab


@pytest.fixture(scope="session")
def cached_slurm_lab():
    with start_slurm(accounting=False, cache_s=60) as lab:
        yield lab


@pytest.fixture(scope="module", params=[parameter(each) for each in CLUSTERS])
def cluster(request, node_python):
    connection, env = request.param(request.getfixturevalue)
    extra = connection["extra"]
    extra = {**extra, "cfg": {"python": node_python, "grace_period": 5, **extra.get("cfg", {})}}
    extra["env"] = {"FROM_CONNECTION": "connection", "OVERRIDDEN": "connection"}
    env = {**env, **connection_env({"conformance": {**connection, "extra": extra}})}
    with patch.dict(os.environ, env, AIRFLOW__CORE__FERNET_KEY="not for jobs"):
        cluster = Cluster(extra["scheduler"], node_python)
        yield cluster
        for job in cluster.jobs:
            job.cancel()


@pytest.fixture
def marks(tmp_path):
    return Marks(tmp_path)
