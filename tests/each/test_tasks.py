"""Sweeps through real Airflow."""

from pathlib import Path

import pytest

from tests.labs.slurm import start_slurm

pytestmark = pytest.mark.slow

TASKS = """
from datetime import timedelta
from airflow.sdk import DAG, task
from airflow_torchx.operators import TorchXOperator

ONCE = '''echo $1 >>ran; echo $1 >"$2/$1"; [ $1 != 2 ] || [ -e failed ] || { touch failed; exit 1; }; echo $1 >$3'''

with DAG("sweeps"):
    @task
    def make(value):
        return value

    @task.torchx(each=make([{"lr": 0.5}, {"lr": 2}]), num_replicas=2)
    def function(item, lr, label):
        return [item, lr * 2, label]

    function(lr="${item.lr}", label="lr-${item.lr}")
    TorchXOperator(task_id="secret", entrypoint="echo", args=["${item.key}"], each=[{"key": "{{ var.value.api_key }}"}])
    TorchXOperator(task_id="empty", entrypoint="false", each=make([]))
    TorchXOperator(task_id="nothing", entrypoint="true", each=make(None))
    TorchXOperator(
        task_id="retried", entrypoint="sh", args=["-c", ONCE, "-", "${item}", "${outputs.all}", "${result_file}"],
        each=[1, 2, 3], workdir="FOLDER", outputs={"all": "FOLDER/copied/"}, deferrable=True,
        retries=1, retry_delay=timedelta(0),
    )
    TorchXOperator(task_id="failing", entrypoint="python3", args=["-c", "1 / ${item}"], each=[1, 0, 2])
"""


def test_tasks_with_each(dag_test, tmp_path):
    run = dag_test(TASKS.replace("FOLDER", str(tmp_path)), env={"AIRFLOW_VAR_API_KEY": 'hunter"2000'})
    assert run["function"].xcom["return_value"] == [[{"lr": 0.5}, 1.0, "lr-0.5"], [{"lr": 2}, 4, "lr-2"]]

    assert run["secret"].xcom["logs"] == {"worker/0": "[item 0] ***"}
    assert Path(run["secret"].xcom["job_dir"], "items/arguments.jsonl").read_text() == '{"key": "***"}\n'

    empty = run["empty"]
    assert (empty.state, empty.xcom["result"], empty.xcom["items"], empty.xcom["handle"]) == ("success", [], [], None)
    assert "each is None" in run["nothing"].error

    retried = run["retried"]
    assert (retried.state, retried.tries, retried.xcom["result"]) == ("success", 2, [1, 2, 3])
    assert (tmp_path / "ran").read_text().split() == ["1", "2", "3", "2"]
    assert {path.name for path in (tmp_path / "copied").iterdir()} == {"1", "2", "3", "_SUCCESS"}

    failing, cause = run["failing"], "ZeroDivisionError: division by zero"
    assert failing.error.splitlines()[0].endswith(f"item 1: {cause}")
    assert failing.xcom["items"] == [{"index": 1, "state": "FAILED", "exit_code": 1, "message": cause}]


INTERRUPTED = """
from airflow.sdk import DAG
from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

with DAG("interrupted"):
    TorchXOperator(
        task_id="sweep", torchx_conn_id="cluster", cfg={"partition": "scavenge", "time": "00:01:00"},
        entrypoint="bash", args=["ITEM", "${item}"], workdir="FOLDER", each=range(500),
        num_replicas=4, cpu=1, memMB=100,
        recovery=Recovery(time_limit=1, checkpoint_lead=48), poll_interval=1,
    )
"""


@pytest.mark.slurm
def test_500_items_outlast_two_preemptions_and_a_time_limit(dag_test, tmp_path):
    script = Path(__file__).with_name("interrupted_item.sh")
    dag = INTERRUPTED.replace("FOLDER", str(tmp_path)).replace("ITEM", str(script))
    # Only the first job keeps the short limit, so the later ones have time however slow the machine is.
    more_time = f'[ -e {tmp_path}/once.10 ] && set -- --time=60 "$@"; exec "$REAL" "$@"'
    with start_slurm(accounting=False, nodes=2) as lab, lab.wrapped("sbatch", more_time):
        task = dag_test(dag, connections={"cluster": lab.connection}, env=lab.env)["sweep"]
    attempts = task.xcom["attempts"]
    assert [each["kind"] for each in attempts] == ["time_limit", "preempted", "preempted", None], task.log
    assert [result["item"] for result in task.xcom["result"]] == list(range(500))

    starts = [tuple(map(int, line.split())) for line in (tmp_path / "starts").read_text().splitlines()]
    last_job = dict(starts)
    assert [result["job"] for result in task.xcom["result"]] == [last_job[item] for item in range(500)]
    # Only what was running at an interruption starts twice.
    for attempt in attempts:
        repeated = [item for item, job in starts if job == int(attempt["scheduler_id"]) != last_job[item]]
        assert 1 <= len(repeated) <= 4 if attempt["kind"] else not repeated
