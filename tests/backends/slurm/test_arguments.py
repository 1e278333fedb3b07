"""sbatch's options as people write them, in a script or in ``sbatch_args``."""

import pytest

from airflow_torchx.backends.slurm import directives, parsing
from airflow_torchx.backends.slurm.arguments import overlay, read_sbatch_args
from airflow_torchx.backends.slurm.options import SlurmOptions
from airflow_torchx.exceptions import InvalidJob


def in_script(text):
    return directives.parse(f"#!/bin/bash\n#SBATCH {text}\n", "job.sh", SlurmOptions()).options


def in_sbatch_args(text):
    return read_sbatch_args(SlurmOptions.parse({"sbatch_args": text}).sbatch_args)


@pytest.mark.parametrize("read", [in_script, in_sbatch_args])
@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("--cluster=x", "--clusters=x"),
        ("-HMx", "--clusters=x"),
        ("--wr=true", "--wrap=true"),
        ("--test", "--test-only"),
        ("--export-f=x", "--export-file=x"),
        ("--dep=singleton", "--dependency=singleton"),
    ],
)
def test_a_refused_option_is_refused_in_any_spelling(read, text, named):
    with pytest.raises(InvalidJob, match=named):
        read(text)


@pytest.mark.parametrize("text", ["--j=x", "-Jx", "--out x", "--ch=/", "--export=NONE"])
def test_sbatch_args_cannot_set_what_the_provider_does(text):
    with pytest.raises(InvalidJob, match="the provider must set itself"):
        in_sbatch_args(text)


@pytest.mark.parametrize("read", [in_script, in_sbatch_args])
def test_options_get_their_full_names(read):
    assert read("-N 2 --sig USR1@60 --extra=a --cluster-c=b --mem 1G --nice=5 --sites-own -W") == [
        *("--nodes=2", "--signal=USR1@60", "--extra=a", "--cluster-constraint=b"),
        *("--mem=1G", "--nice=5", "--sites-own"),
    ]


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        ("--mem=1G --nodes=2", "--mem-per-gpu=2G", "--nodes=2 --mem-per-gpu=2G"),
        ("--mem=1G", "--mem-bind=local", "--mem=1G --mem-bind=local"),
        ("--cpus-per-task=2", "--tres-per-task=cpu=4", "--tres-per-task=cpu=4"),
        ("--gpus-per-task=1", "--ntasks-per-gpu=2", "--ntasks-per-gpu=2"),
        ("--gpus-per-task=1", "--gpus-per-node=2", "--gpus-per-task=1 --gpus-per-node=2"),
        ("--exclusive", "--oversubscribe", "--oversubscribe"),
        ("--gres=gpu:1", "--gres=disk:9,gpu:2", "--gres=disk:9,gpu:2"),
        ("--gres=gpu:a100:1", "--gres=disk:9", "--gres=gpu:a100:1 --gres=disk:9 --gres=gpu:a100:1,disk:9"),
    ],
)
def test_later_options_overrule_only_their_rivals(earlier, later, expected):
    assert overlay(earlier.split(), later.split()) == expected.split()


@pytest.mark.parametrize(("hosts", "count"), [("n1", 1), ("n[1-2]", 2), ("gpu-a[08-10,17],cpu1,b[1,3]-ib", 7)])
def test_the_hosts_of_a_trial_are_counted(hosts, count):
    output = f"sbatch: Job 7 to start at 2026-01-01T00:00:00 using 72 processors on nodes {hosts} in partition main"
    assert parsing.placement(output) == (72, count)
