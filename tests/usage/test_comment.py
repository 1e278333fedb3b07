"""The scheduler's comment names the task, unless the user has one."""

import re
import shlex

import pytest

from tests.bare import client, shell, spec

LABELS = {"dag_id": "llm", "task_id": "g.train", "run_id": "manual__2026-01-31T09:00+00:00", "map_index": "-1"}
OURS = "airflow dag_id=llm task_id=g.train run_id=manual__2026-01-31T09:00+00:00"


@pytest.mark.parametrize(
    ("cfg", "directives", "comment"),
    [
        ({}, None, OURS),
        ({"comment": "mine"}, None, "mine"),
        ({"sbatch_args": "--comment mine"}, None, "mine"),
        ({}, ("--comment=mine",), "mine"),
    ],
)
def test_on_slurm(slurm, cfg, directives, comment):
    script = client("slurm", **cfg).preview(spec(shell("true"), labels=LABELS, directives=directives), "key")
    assert re.findall(r'--comment=([^"\n]*)', script) == [comment]


@pytest.mark.parametrize(("cfg", "comment"), [({}, OURS), ({"bsub_args": "-Jd mine"}, "mine")])
def test_on_lsf(cfg, comment):
    words = shlex.split(client("lsf", **cfg).preview(spec(shell("true"), labels=LABELS), "key").partition(" <<")[0])
    assert words[words.index("-Jd") + 1] == comment


def test_a_run_id_cannot_break_the_line_or_sacct_s_columns():
    labels = {**LABELS, "run_id": 'a|b\n#SBATCH "c"', "map_index": "3"}
    assert spec(labels=labels).comment.endswith(" run_id=a_b__SBATCH__c_ map_index=3")
    assert spec().comment is None
