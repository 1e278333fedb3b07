"""
### Submit now, wait later

The operator returns as soon as the job is queued, so other work can go on. The sensor finds the job by its handle,
follows its logs from the triggerer, and pushes the same XComs as an operator that waits.
"""

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator, TorchXSensor

with DAG("torchx_submit_then_sense", doc_md=__doc__):
    submit = TorchXOperator(
        task_id="submit", entrypoint="python3", args=["train.py"], workspace="trainer", wait_for_completion=False
    )

    @task
    def announce(handle):
        print(f"Follow the training with: airflow torchx logs --follow {handle}")

    wait = TorchXSensor(task_id="wait", handle=submit.output["handle"], deferrable=True, cancel_on_kill=True)
    announce(submit.output["handle"]) >> wait
