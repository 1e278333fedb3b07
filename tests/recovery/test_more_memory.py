"""How much more memory a job gets. The labs have no cgroups, so the programs only say that they ran out."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_torchx.backends.lsf import memory as lsf
from airflow_torchx.backends.slurm import memory as slurm
from airflow_torchx.client.factory import client_for
from airflow_torchx.client.memory import NoMoreMemory, largest_allowed, more_memory, with_memory
from airflow_torchx.hooks import TorchXHook
from airflow_torchx.models.job_spec import MoreMemory
from tests import bare
from tests.labs.dagtest import connection_env
from tests.labs.slurm import start_slurm

TWICE = MoreMemory(2)


@given(st.floats(1, 3))
def test_growth_is_twofold_or_close_below_the_sites_limit(limit):
    growth = largest_allowed(lambda factor: factor <= limit, 1, 2)
    assert min(limit, 2) - 0.04 < growth <= min(limit, 2)


def test_a_cluster_that_refuses_what_it_has_just_run_is_asked_for_twice_as_much():
    assert largest_allowed(lambda _: False, 1, 2) == 2


@pytest.mark.parametrize(
    ("options", "is_within"),
    [
        ("--mem=900M", True),
        ("--mem-per-cpu=300M", False),
        ("--mem=1G hetjob --mem=100M", False),
        ("--mem-per-gpu=1G", True),  # Slurm starts such a job.
    ],
)
def test_which_jobs_of_4_cpus_a_partitions_limit_holds_back(options, is_within):
    script = "".join(f"#SBATCH {option}\n" for option in options.split())
    assert slurm.is_within_limit(script, 4, "PartitionName=main MaxMemPerNode=900") is is_within


def test_memory_in_a_schedulers_own_options_is_raised():
    given = ["--mem=4G", "--mem-per-cpu=500", "--mem-per-gpu=1gb", "--mem=0", "--mem-bind=local", "--time=10"]
    assert slurm.raised(given, TWICE) == ["--mem=8192M", "--mem-per-cpu=1000M", "--mem-per-gpu=2048M", *given[3:]]
    given = [("-M", "4000"), ("-M", "1.5GB"), ("-R", "select[mem>9] rusage[tmp=5:mem=4G/host]"), ("-n", "4")]
    wanted = ["8000", "3072MB", "select[mem>9] rusage[tmp=5:mem=8192MB/host]", "4"]
    assert [value for _, value in lsf.raised(given, TWICE)] == wanted


def grown(client, megabytes, had=None, **more):
    job = bare.spec(bare.role("true", memMB=megabytes, **more))
    return with_memory(job, more_memory(client, job, had or MoreMemory(), None)).app.roles[0].resource.memMB


def assert_grows_up_to(client, limit):
    assert (grown(client, 10), grown(client, 10, TWICE)) == (20, 40)
    assert 0.96 * limit < grown(client, int(limit * 0.7)) <= limit
    with pytest.raises(NoMoreMemory, match="allows it no more"):
        grown(client, int(limit * 0.95))
    with pytest.raises(NoMoreMemory, match="set memMB"):
        grown(client, -1)


def client_of(lab, monkeypatch):
    for name, value in connection_env({"memory": lab.connection}).items():
        monkeypatch.setenv(name, value)
    return client_for(TorchXHook("memory").cluster)


def test_on_lsf_it_grows_up_to_the_largest_host(lsf_lab, monkeypatch):
    assert_grows_up_to(client_of(lsf_lab, monkeypatch), 256_000)


def test_on_ray_it_grows_up_to_the_largest_node(ray_lab, monkeypatch):
    client = client_of(ray_lab, monkeypatch)
    nodes = client.store.dashboard.node_resources().values()
    assert_grows_up_to(client, max(node["memory"] for node in nodes if node.get("CPU")) / 2**20)


DAG = """
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

def needs(megabytes):
    return f'python3 -c "if ${{SLURM_MEM_PER_NODE:-$SLURM_MEM_PER_CPU}} < {megabytes}: raise MemoryError"'

def task(name, **job):
    TorchXOperator(task_id=name, torchx_conn_id="cluster", poll_interval=0.5, recovery=Recovery(out_of_memory=3), **job)

with DAG("memory"):
    task("greedy", entrypoint="bash", args=["-c", needs(9999)], memMB=300, deferrable=True, cfg={"partition": "urgent"})
    task("script", script=f"#!/bin/bash\\n#SBATCH --mem=1G\\n{needs(2048)}\\n")
    task("default", script=f"#!/bin/bash\\n#SBATCH -n 1\\n{needs(200)}\\n")
"""


@pytest.mark.slurm
def test_on_slurm_it_grows_up_to_the_partitions_limit_also_for_scripts_and_the_sites_default(dag_test):
    with start_slurm(accounting=False) as lab:
        lab.run("scontrol", "update", "PartitionName=urgent", "MaxMemPerNode=1000")
        run = dag_test(DAG, connections={"cluster": lab.connection}, env=lab.env)
        greedy = run["greedy"]
        details = [lab.run("scontrol", "show", "job", each["scheduler_id"]) for each in greedy.xcom["attempts"]]
    first, second, last = (int(re.search(r"MinMemoryNode=(\d+)M", each)[1]) for each in details)
    assert (first, second) == (300, 600)
    assert 970 < last <= 1000
    assert "MemoryError. It is not resubmitted, as the cluster allows it no more memory" in greedy.error
    for name in ("script", "default"):
        assert [each["kind"] for each in run[name].xcom["attempts"]] == ["out_of_memory", None]
