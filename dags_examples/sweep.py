"""
### A sweep that picks the best result

One job for each learning rate. The workspace is sent once, and the deferred tasks share one poll of the scheduler.
"""

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator

with DAG("torchx_sweep", doc_md=__doc__):
    train = TorchXOperator.partial(task_id="train", entrypoint="python3", workspace="trainer", deferrable=True).expand(
        args=[["train.py", "--rate", rate] for rate in (0.0003, 0.03, 3)]
    )

    @task
    def pick_best(jobs):
        best = max(jobs, key=lambda job: job["result"]["accuracy"])
        return {**best["result"], "checkpoint_dir": best["checkpoint_dir"]}

    pick_best(train.output)
