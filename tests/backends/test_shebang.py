"""The script that starts a job's leader hands the whole environment on, and runs none of it."""

import json
import sys

import pytest

from tests.bare import client, finish, python, role, spec

# The job's BASH_ENV names a wrapper, so the user's file shows only in what it does to a shell.
REPORT = """
import json, os, subprocess
print(json.dumps([os.environ.get("BASH_FUNC_greet%%"), subprocess.call(["bash", "-c", "true"])]))
"""


@pytest.mark.parametrize(
    ("scheduler", "lab"),
    [
        pytest.param("slurm", "slurm", marks=pytest.mark.slurm),
        pytest.param("lsf", "lsf_standin", marks=pytest.mark.lsf),
    ],
)
def test_exported_functions_and_bash_env_reach_the_job(scheduler, lab, request, monkeypatch, tmp_path):
    request.getfixturevalue(lab)
    startup = tmp_path / "startup.sh"
    startup.write_text("exit 9\n")
    variables = {"BASH_FUNC_greet%%": "() {  echo hello\n}", "BASH_ENV": str(startup)}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    job, _ = finish(client(scheduler, inherit_env=["BASH_*"], python=sys.executable), python(REPORT))
    assert json.loads(next(job.logs())) == [variables["BASH_FUNC_greet%%"], 9]


@pytest.mark.parametrize("scheduler", ["slurm", "lsf"])
def test_a_system_without_bash_gets_sh(scheduler, monkeypatch, tmp_path):
    (tmp_path / "test").symlink_to("/bin/false")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "#!/bin/sh" in client(scheduler).preview(spec(role("true")), "key").splitlines()
