"""How an array's indices are read and written, and how its elements' endings make its own."""

import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torchx.specs import AppState

from airflow_torchx.backends.lsf import directives as lsf
from airflow_torchx.backends.planning import new_manifest
from airflow_torchx.backends.slurm import directives as slurm
from airflow_torchx.backends.slurm import parsing
from airflow_torchx.backends.slurm.options import SlurmOptions
from airflow_torchx.models.array import Array, indices_in, spell
from airflow_torchx.models.array_verdict import add_rows, judge_array
from airflow_torchx.models.handle import app_id_of, new_key
from airflow_torchx.models.verdict import Observation
from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.slurm.leader import SlurmAllocation
from airflow_torchx.spec.build import build_spec
from airflow_torchx.spec.params import JobParams
from tests import bare


@pytest.mark.parametrize(
    "option", ["--array=0-4:2%3", "--array 0,2,4%3", "-a0-5:2%3", "--arr=[4,0,2]%3", "-Ha 0,2-4:2%3"]
)
def test_slurms_spellings(option):
    header = slurm.parse(f"#!/bin/sh\n#SBATCH -a 9\n#SBATCH {option}\n", "job.sh", SlurmOptions())
    assert (header.array.indices, header.array.throttle) == ((0, 2, 4), "%3")
    assert not [each for each in header.options if "array" in each]


def test_an_array_in_sbatch_args_wins():
    options = SlurmOptions.parse({"sbatch_args": "-a 5-6"})
    assert slurm.parse("#!/bin/sh\n#SBATCH -a 9\n", "job.sh", options).array.indices == (5, 6)


def test_lsfs_spelling():
    header = lsf.parse('#BSUB -J "fit[1-5:2, 8]%2"\n', "job.sh", None)
    assert (header.array, header.scheduler_env["LSB_JOBNAME"]) == (Array((1, 3, 5, 8), 2, "%2"), "fit")


@given(st.sets(st.integers(0, 3000), min_size=1, max_size=300).map(sorted))
def test_indices_are_written_exactly_or_within_a_length(indices):
    assert list(Array.parse(spell(indices)).indices) == indices_in(f"7_[{spell(indices)}%4]") == indices
    assert len(spell(indices, 60)) <= 60
    assert set(Array.parse(spell(indices, 60)).indices) >= set(indices)


def test_scattered_indices_stay_within_the_length_that_slurm_takes(tmp_path):
    client = bare.client("slurm", job_root=str(tmp_path))
    params = JobParams(script="#!/bin/sh\n#SBATCH --array=0-3999:3,1-3999:7%10\ntrue")
    spec = build_spec(params, client.cluster, folder=None, default_name="a")
    sent = re.search(r"--array=(\S+)", client.preview(spec, new_key("test")))[1]
    assert len(sent) <= 4096 < len(spell(spec.array.indices))
    assert set(Array.parse(sent).indices) >= set(spec.array.indices)


@pytest.mark.parametrize(
    ("preempted", "resumed", "expected"),
    [("N/A", "None", False), (90, "None", False), (110, "None", True), (110, 120, False), (130, 120, True)],
    ids=["never", "before a requeue", "in its grace time", "only suspended", "after a suspension"],
)
def test_whether_an_element_that_started_at_100_is_being_preempted(monkeypatch, preempted, resumed, expected):
    answers = {"squeue": f"100    {preempted}    \n", "scontrol": f"   SuspendTime={resumed} SecsPreSuspend=0\n"}
    monkeypatch.setattr(remote_ops, "run", lambda command, *_: {"code": 0, "stdout": answers[command[0]]})
    assert SlurmAllocation(None, {"scheduler": {"steps": []}}, "7_1").is_being_preempted() is expected


def test_an_element_that_renamed_itself_is_still_found():
    app_id = app_id_of(new_key("test"))
    ((name, _),) = parsing.squeue(f"7_2|RUNNING|n1|None@1|other|/root/jobs/{app_id}/elements/%a.log")
    assert name == app_id


@pytest.mark.parametrize(
    ("endings", "allowed", "resumes", "cause"),
    [
        ("COMPLETED FAILED FAILED", 1, False, ("application", 1)),
        ("COMPLETED FAILED OUT_OF_MEMORY", 2, False, None),
        ("FAILED PREEMPTED COMPLETED", 2, False, ("preempted", 1)),
        ("PREEMPTED FAILED COMPLETED", 0, False, ("application", 1)),
        ("FAILED FAILED CANCELLED", 0, False, ("cancelled", 2)),
        ("TIMEOUT COMPLETED COMPLETED", 1, False, None),
        ("TIMEOUT COMPLETED COMPLETED", 1, True, ("time_limit", 0)),
        ("COMPLETED COMPLETED", 1, False, ("lost", 2)),
    ],
)
def test_the_cause_of_an_array(endings, allowed, resumes, cause):
    manifest = new_manifest("a", "slurm", "a", {}, {"worker": 1})
    manifest["array"] = {"indices": [0, 1, 2], "allow_failures": allowed, "resumes_at_time_limit": resumes}
    job = Observation(manifest=manifest, elements={index: Observation() for index in range(3)})
    listing = "\n".join(f"7_{index}|{state}|n1|0:0|a|/" for index, state in enumerate(endings.split()))
    add_rows(job, [row for _, row in parsing.sacct(listing)])
    status = judge_array("slurm://airflow/a", job, {}).status
    if cause:
        assert (status.error["kind"], status.error["message"].partition(":")[0]) == (cause[0], f"item {cause[1]}")
    else:
        assert status.state == AppState.SUCCEEDED
