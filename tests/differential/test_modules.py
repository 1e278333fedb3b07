"""``module load`` selects the software, however the worker or the login came by ``module``. It is the real Lmod."""

import os
import subprocess
from unittest.mock import patch

import pytest

from airflow_torchx.launchers import SlurmTemplate
from tests.launchers.harness import outcome, submit

pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.lmod]

LMOD = "/usr/share/lmod/lmod"
JOBS = {
    "script": lambda line: {"script": f"#!/bin/bash\n{line}\ntool\nenv\n"},
    "setup": lambda line: {"cfg": {"setup": line}, "entrypoint": "sh", "args": ["-c", "tool; env"]},
    "template": lambda line: {
        "launcher": SlurmTemplate(template_inline=f"{line}\n{{{{ command }}}}\nenv"),
        "entrypoint": "tool",
    },
}
SWAP, LOAD = "module swap tool/old tool/new", "module load tool/new"


@pytest.fixture(scope="module")
def jobs(lab, tmp_path_factory):
    site = tmp_path_factory.mktemp("site")
    (site / "modules/tool").mkdir(parents=True)
    for version in ("old", "new"):
        (site / version).mkdir()
        (site / version / "tool").write_text(f"#!/bin/sh\necho the {version} tool\n")
        (site / version / "tool").chmod(0o755)
        (site / f"modules/tool/{version}.lua").write_text(
            f'depends_on("nccl") prepend_path("PATH", "{site / version}")'
        )
    (site / "modules/nccl.lua").write_text('setenv("NCCL_NET", "OFI")')
    profile = f". {LMOD}/init/bash; module use {site}/modules; module load nccl tool/old; export AIRFLOW__A__B=hunter2"
    shown = subprocess.check_output(["bash", "-c", f"{profile}; export PASSWORD=hunter2; env -0"], text=True)
    login = dict(each.split("=", 1) for each in shown.split("\0")[:-1])
    no_functions = {name: value for name, value in login.items() if not name.startswith("BASH_FUNC_")}
    paths = {name: login[name] for name in ("HOME", "PATH", "MODULEPATH")}
    workers = {
        "function": ({**login, "BASH_ENV": "", "MODULESHOME": ""}, SWAP),
        "BASH_ENV": ({**no_functions, "BASH_ENV": f"{LMOD}/init/bash", "MODULESHOME": ""}, SWAP),
        "MODULESHOME": ({**paths, "MODULESHOME": LMOD}, LOAD),
    }
    submitted = {}
    for source, (env, line) in workers.items():
        with patch.dict(os.environ, env, clear=True):
            submitted |= {(source, form): submit(lab.connection, **job(line)) for form, job in JOBS.items()}
    with (lab.state / "disk/.profile").open("a") as file:
        file.write(f"{profile}; unset BASH_ENV MODULESHOME\n")
    return submitted | {("ssh", form): submit(lab.ssh_connection, **job(SWAP)) for form, job in JOBS.items()}


@pytest.mark.parametrize("form", JOBS)
@pytest.mark.parametrize("source", ["function", "BASH_ENV", "MODULESHOME", "ssh"])
def test_the_loaded_software_runs_and_credentials_stay_out(jobs, source, form):
    log = outcome(jobs[source, form])["log"]
    assert "the new tool" in log
    assert "NCCL_NET=OFI" in log
    assert "hunter2" not in log
