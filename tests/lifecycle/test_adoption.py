"""The submit-and-adopt rows on the other schedulers: real Airflow, with a worker that dies at a chosen step."""

from pathlib import Path

import pytest

from tests.lifecycle.scene import JOB, Program

DAG = """
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG

from airflow_torchx.operators import TorchXOperator
from airflow_torchx.worker.airflow_task import AirflowTask

FOLDER, JOB = Path(ARGUMENTS[0]), ARGUMENTS[1]
STEPS = {
    "key_stored": lambda job: job and not job["submitted"],
    "submitted": lambda job: job and job["submitted"],
    "recorded": lambda job: job and job["submitted"],
    "state_lost": lambda job: job and job["submitted"],
}


class Dying(TorchXOperator):
    # Like a process that got SIGKILL, it does nothing about its job.
    _owns_job = False

    def execute(self, context):
        if context["ti"].try_number > 1:
            (FOLDER / self.task_id / "exit").write_text("0")
            return super().execute(context)
        save = AirflowTask.save_state

        def save_and_die(task, state):
            dies = STEPS[self.task_id](state["job"])
            if not (dies and self.task_id == "submitted"):
                save(task, state)
            if dies and self.task_id == "state_lost":
                context["task_state_store"].clear()
            if dies:
                raise SystemExit

        AirflowTask.save_state = save_and_die
        try:
            return super().execute(context)
        finally:
            AirflowTask.save_state = save


with DAG("adoption", default_args={"retries": 1, "retry_delay": timedelta(0), "poll_interval": 1}):
    for step in STEPS:
        Dying(task_id=step, entrypoint=JOB, args=[FOLDER / step], deferrable=step == "recorded")
"""
CLUSTERS = [
    "local",
    pytest.param("lsf", marks=pytest.mark.lsf),
    pytest.param("ray", marks=[pytest.mark.ray, pytest.mark.xdist_group("ray")]),
]


@pytest.mark.parametrize("scheduler", CLUSTERS)
def test_a_retry_finds_the_one_job_wherever_the_worker_died(request, dag_test, tmp_path, scheduler):
    connections = (
        {} if scheduler == "local" else {"torchx_default": request.getfixturevalue(f"{scheduler}_lab").connection}
    )
    programs = {step: Program(tmp_path / step) for step in ("key_stored", "submitted", "recorded", "state_lost")}
    run = dag_test(DAG.replace("ARGUMENTS", repr([str(tmp_path), str(JOB)])), connections=connections)
    for step, program in programs.items():
        task = run[step]
        assert (task.state, task.tries, len(program.runs), len(task.xcom["attempts"])) == ("success", 2, 1, 1)
        assert (f"Adopted {scheduler} job" in task.log) == (step != "key_stored")
        assert Path(task.xcom["checkpoint_dir"]) == Path(program.runs[0])
