"""Each script runs under plain sbatch and through the operator, on one cluster, and must see and leave the same."""

import os
import re
import subprocess
from fnmatch import fnmatchcase
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from tests.labs import ROOT, wait_until

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.each_slurm]

#: Every difference that may be, by its row in the docs, with the patterns of "case: observation" that it covers.
ALLOWED = {
    "The worker's other variables": ["*: $WORKER_PASSWORD", "*: $AIRFLOW__*"],
    "Our own variables": ["*: $TORCHX_*", "*: $AIRFLOW_CTX_*", "*: $PYTHONUNBUFFERED", "*: $LC_CTYPE"],
    "`BASH_ENV`": ["*: $BASH_ENV"],
    "The job in the queue": ["process: in-the-queue"],
    "`$0`": ["process: own-path"],
    "Standard output and error": ["process: descriptor-[12]"],
    "`slurm-JOBID.out`": ["*: slurm-JOB.out"],
    "Processes that are left over": ["leftovers: filtered", "leftovers: uploaded"],
    "Exit code 0 after SIGTERM, SIGINT or SIGHUP": ["signal_term: succeeded", "signal_hup: succeeded"],
}
#: These differ between any two jobs.
OF_ONE_JOB = re.compile(r"SLURM_(TASK_PID|JOB_(START|END)_TIME|\w*_PORTS?|(JOB_)?SLUID)$")

SCRIPTS = {path.stem: path.read_bytes() for path in Path(__file__).with_name("scripts").iterdir()}
ODD_BYTES = b"caf\xe9 \x93\xfa\x96\x7b\x8c\xea 50%\r100%\n  \n\t\n"
CASES = {
    **{name: (text, ["two words", "$HOME", ""]) for name, text in SCRIPTS.items() if name != "signals"},
    **{f"signal_{name.lower()}": (SCRIPTS["signals"], [name]) for name in ("USR1", "TERM", "HUP")},
    "bytes": (b"#!/bin/sh\n#SBATCH --comment=caf\xe9\ncat >bytes <<'END'\n" + ODD_BYTES + b"END\n", []),
}
WORKER = {
    "BASH_FUNC_greet%%": '() { echo "hello, $1"\n}',
    "WORKER_PASSWORD": "hunter2",
    "AIRFLOW__SMTP__SMTP_PASSWORD": "hunter3",
    "TZ": "UTC",
    "BASH_ENV": "/dev/null",
}
DAG = """
from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator

with DAG("differential", default_args={{"torchx_conn_id": "lab"}}):
    for name, args in {arguments!r}.items():
        TorchXOperator(task_id=name, script=f"{root}/{{name}}.sh", args=args, workdir=f"{root}/task/{{name}}")
"""


def observations(folder, job, exit_code, succeeded):
    """Return the outcome, and each file that a script left. A file of variables gives one entry for each."""

    def general(text):
        return text.replace(str(folder), "FOLDER")

    seen = {"exit code": exit_code, "succeeded": succeeded}
    for file in filter(Path.is_file, folder.iterdir()):
        text = general(os.fsdecode(file.read_bytes()))
        if file.suffix == ".env":
            for name, _, value in (each.partition("=") for each in text.split("\0")[:-1]):
                if not OF_ONE_JOB.match(name):
                    seen[f"{file.name}: ${name}"] = value == job if re.search("JOB_?ID", name) else value
        else:
            seen[file.name.replace(f"-{job}.", "-JOB.")] = text
    return seen


def sbatch(root, name):
    folder = root / "sbatch" / name
    command = ["sbatch", "--parsable", root / f"{name}.sh", *CASES[name][1]]
    return subprocess.check_output(command, cwd=folder, env={**os.environ, "PWD": str(folder)}, text=True).strip()


def ending(lab, job):
    """Wait for a plain job. Return its exit code as a shell would give it, and whether it succeeded."""
    wait_until(lambda: job not in lab.queue(), f"job {job} to end")
    shown = os.fsdecode(subprocess.check_output(["scontrol", "show", "job", job]))
    code, signal = map(int, re.search(r" ExitCode=(\d+):(\d+)", shown).groups())
    return 128 + signal if signal else code, "JobState=COMPLETED" in shown


@pytest.fixture(scope="module")
def runs(lab, dag_test, tmp_path_factory):
    root = tmp_path_factory.mktemp("differential")
    for name, (text, _) in CASES.items():
        (root / f"{name}.sh").write_bytes(text)
        for way in ("sbatch", "task"):
            (root / way / name).mkdir(parents=True)
    with (
        patch.dict(os.environ, {"HOME": os.environ["HOME"], "PATH": os.environ["PATH"], **WORKER}, clear=True),
        lab.wrapped("sbatch", 'umask 027; ulimit -Sn 700; exec "$REAL" "$@"'),
    ):
        jobs = {name: sbatch(root, name) for name in CASES}
        endings = {name: ending(lab, job) for name, job in jobs.items()}
        dag = DAG.format(root=root, arguments={name: args for name, (_, args) in CASES.items()})
        tasks = dag_test(dag, connections={"lab": lab.connection})
    plain, ours = {}, {}
    for name in CASES:
        pushed = tasks[name].xcom
        plain[name] = observations(root / "sbatch" / name, jobs[name], *endings[name])
        outcome = pushed["replicas"][0]["exit_code"], tasks[name].state == "success"
        ours[name] = observations(root / "task" / name, pushed["scheduler_id"], *outcome)
    return SimpleNamespace(plain=plain, ours=ours, tasks=tasks, root=root)


def differences(runs, name):
    plain, ours = runs.plain[name], runs.ours[name]
    return {
        f"{name}: {key}": (plain.get(key), ours.get(key)) for key in plain | ours if plain.get(key) != ours.get(key)
    }


def covers(patterns, difference):
    return any(fnmatchcase(difference, pattern) for pattern in patterns)


@pytest.mark.parametrize("name", CASES)
def test_a_script_sees_and_leaves_the_same(runs, name):
    allowed = [pattern for patterns in ALLOWED.values() for pattern in patterns]
    assert {key: pair for key, pair in differences(runs, name).items() if not covers(allowed, key)} == {}


def test_each_allowed_difference_is_real(runs):
    found = [key for name in CASES for key in differences(runs, name)]
    assert [row for row, patterns in ALLOWED.items() if not any(covers(patterns, key) for key in found)] == []


def test_the_docs_list_the_allowed_differences_each_with_its_reason():
    section = (ROOT / "docs/migrating.md").read_text().partition("## Differences from sbatch")[2].partition("\n#")[0]
    rows = [line.strip("|").split("|") for line in section.splitlines() if line.startswith("|")][2:]
    assert [what.strip() for what, here, why in rows if here.strip() and why.strip()] == list(ALLOWED)


def test_the_scripts_saw_what_they_were_given(runs):
    assert runs.ours["functions"]["greeted"] == "hello, script\nhello, step\n"
    assert runs.ours["process"]["umask"] == "0027\n"
    assert re.search(r"open files .* 700\n", runs.ours["process"]["soft-limits"])
    assert os.fsencode(runs.ours["bytes"]["bytes"]) == ODD_BYTES
    assert "hunter" in str(runs.plain["variables"])
    assert "hunter" not in str(runs.ours["variables"])


@pytest.mark.parametrize("name", ["signal_usr1", "signal_term", "signal_hup"])
def test_a_signal_for_the_shell_reaches_only_the_shell_and_its_trainers_save(runs, name):
    assert runs.ours[name]["received"] == "shell\n"
    assert {"child.saved", "step.saved"} <= runs.ours[name].keys()


def test_a_filter_finishes_and_then_what_is_left_gets_sigterm_and_time(runs):
    assert runs.ours["leftovers"]["filtered"] == "the last line\n"
    assert "the last line" in runs.tasks["leftovers"].log
    assert "uploaded" in runs.ours["leftovers"]


def test_a_failed_step_and_an_unwatched_job_are_named_in_the_task_log(runs):
    warnings = {name: " ".join(re.findall("Warning: the script.*", runs.tasks[name].log)) for name in CASES}
    assert "task 0: Exited with exit code 4" in warnings.pop("failed_step")
    assert f"submitted job {(runs.root / 'task/next').read_text().strip()}," in warnings.pop("resubmits")
    assert not any(warnings.values())
