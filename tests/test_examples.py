"""Every example, unchanged, through real Airflow."""

from pathlib import Path

import pytest

from tests.labs import ROOT

EXAMPLES = ROOT / "dags_examples"


@pytest.fixture
def example(dag_test):
    def run_example(name, expected="success", **options):
        run = dag_test(EXAMPLES / f"{name}.py", **options)
        assert run.state == expected, run.tasks
        return run

    return run_example


def test_the_demo_shows_each_replicas_log_and_each_stages_result(example):
    run = example("demo", conf={"quick": True})
    assert all(f"[worker/{replica}] step=300 loss=" in run["train"].log for replica in (0, 1))
    assert run["evaluate"].xcom["result"]["models"] == 2
    assert run["evaluate"].xcom["result"]["accuracy"] > 0.9
    assert all(run[stage].xcom["handle"] in run["report"].log for stage in ("prepare", "train", "evaluate"))


def test_the_single_task_trains(example):
    assert example("single_task")["train"].xcom["result"]["accuracy"] > 0.9


def test_the_sensor_collects_the_job_that_was_submitted(example):
    run = example("submit_then_sense")
    assert run["wait"].xcom["handle"] == run["submit"].xcom["handle"]
    assert run["wait"].xcom["result"]["accuracy"] > 0.9


def test_the_sweep_picks_the_rate_that_learns(example):
    run = example("sweep")
    best = run["pick_best"].xcom["return_value"]
    assert (best["rate"], best["checkpoint_dir"]) == (0.03, f"{run['train'].xcom['checkpoint_dir']}/1")
    assert list(Path(best["checkpoint_dir"]).glob("model-*.json"))


def test_the_nightly_run_trains(example):
    assert example("nightly")["train"].xcom["result"]["accuracy"] > 0.9


def test_the_nightly_run_does_not_retry_a_bug(example):
    broken = {"conn_type": "torchx", "extra": {"scheduler": "local", "cfg": {"setup": "echo 1/0 > spirals.py"}}}
    train = example("nightly", "failed", connections={"torchx_default": broken})["train"]
    assert (train.tries, len(train.xcom["attempts"])) == (1, 1)
    assert "ZeroDivisionError" in train.error.splitlines()[0]


@pytest.mark.torch
def test_the_pipelines_gate_holds_back_a_model_that_is_not_good_enough(example):
    run = example("pipeline", conf={"min_accuracy": 1.1})
    assert (run["good_enough"].state, run["publish"].state) == ("success", "skipped")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("lab_name", "deferrable"),
    [pytest.param("slurm_lab", False, marks=pytest.mark.slurm), pytest.param("ray_lab", True, marks=pytest.mark.ray)],
)
def test_the_pipeline_trains_across_two_nodes_with_only_the_connection_changed(example, request, lab_name, deferrable):
    lab = request.getfixturevalue(lab_name)
    extra = lab.connection["extra"]
    connection = {**lab.connection, "extra": {**extra, "cfg": {**extra.get("cfg", {}), "exclusive": True}}}
    env = {**getattr(lab, "env", {}), "AIRFLOW__OPERATORS__DEFAULT_DEFERRABLE": str(deferrable)}
    run = example("pipeline", connections={"torchx_default": connection}, env=env)
    train = run["train"]
    assert train.xcom["handle"].startswith(f"{extra['scheduler']}://")
    assert len(set(train.xcom["result"]["hosts"])) == 2
    assert "[worker/1] Rank 1 of 2 has 200 points" in train.log
    assert ("running trigger in line" in train.log) == deferrable
    assert run["publish"].state == "success"
