"""The launchers' examples, unchanged, through real Airflow on Slurm."""

from pathlib import Path

import pytest

from tests.labs import ROOT

EXAMPLES = ROOT / "dags_examples"


@pytest.mark.torch
@pytest.mark.ft
@pytest.mark.nsys
@pytest.mark.ray
def test_each_launcher_runs_its_task(dag_test, slurm_lab):
    run = dag_test(EXAMPLES / "launchers.py", connections={"slurm": slurm_lab.connection}, env=slurm_lab.env)
    assert run.state == "success", run.tasks

    reports = Path(run["torchrun"].xcom["job_dir"], "nsys_profile")
    assert "Rank 1 of 2" in run["torchrun"].log
    assert f"Nsight Systems writes its reports to {reports} " in run["torchrun"].log
    assert [report.stat().st_size > 1000 for report in reports.glob("profile_*")] == [True, True]

    assert "Experiment manual__" in run["template"].log.replace("'", "")
    assert all(run[name].xcom["result"]["accuracy"] > 0.9 for name in ("template", "script"))
    assert run["fault_tolerant"].xcom["return_value"] == 10
    assert run["on_ray"].xcom["return_value"] == {"nodes": 2, "squares": [1, 4, 9]}


@pytest.mark.ssh
def test_a_mapped_function_sweeps_on_slurm_over_ssh(dag_test, slurm_lab):
    run = dag_test(EXAMPLES / "launchers_function.py", connections={"torchx_default": slurm_lab.ssh_connection})
    assert run.state == "success", run.tasks
    assert len({trial.xcom["handle"] for trial in run.mapped("descend")}) == 3
    best = run["pick_best"].xcom["return_value"]
    assert (best["rate"], best["host"] in ("n1", "n2", "n3")) == (0.1, True)
