"""Array scripts through real Airflow, on real Slurm."""

TASKS = """
from datetime import timedelta
from airflow.sdk import DAG
from airflow_torchx.operators import TorchXOperator

SCRIPT = '''#!/bin/bash
#SBATCH --array=0-2 --mem=50M
I=$SLURM_ARRAY_TASK_ID
echo $I >>ran; echo "element $I"; cp $TORCHX_INPUT_SEED $TORCHX_OUTPUT_ALL/$I
[ $I != 1 ] || [ -e failed ] || { touch failed; exit 1; }
echo $((I * SLURM_ARRAY_TASK_COUNT)) >$TORCHX_RESULT_FILE
'''

with DAG("arrays"):
    TorchXOperator(
        task_id="retried", scheduler="slurm", script=SCRIPT, workdir="FOLDER", inputs={"seed": "FOLDER/seed"},
        outputs={"all": "FOLDER/copied/"}, deferrable=True, retries=1, retry_delay=timedelta(0),
    )
    TorchXOperator(
        task_id="late", scheduler="slurm", script="#!/bin/sh\\ntrue", cfg={"sbatch_args": "--hold -a 1-4"},
        queue_timeout=timedelta(seconds=2),
    )
"""


def test_a_retry_runs_only_the_failed_element_and_a_late_array_is_withdrawn(slurm, dag_test, tmp_path):
    (tmp_path / "seed").write_text("7")
    run = dag_test(TASKS.replace("FOLDER", str(tmp_path)), env=slurm.env)
    assert run["retried"].xcom["result"] == [0, 3, 6]
    assert sorted((tmp_path / "ran").read_text().split()) == ["0", "1", "1", "2"]
    assert {path.name: path.read_text() for path in tmp_path.glob("copied/?")} == dict.fromkeys("012", "7")
    assert run["late"].xcom["error"]["kind"] == "queue_timeout"
    assert run["late"].xcom["attempts"][0]["scheduler_id"] not in slurm.queue(fields="%F")
