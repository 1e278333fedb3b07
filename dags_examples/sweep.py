"""
### A sweep that picks the best result

One job tries every learning rate. Each of its two replicas takes the next rate when it is free.
"""

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator

with DAG("torchx_sweep", doc_md=__doc__):
    train = TorchXOperator(
        task_id="train",
        entrypoint="python3",
        args=["train.py", "--rate", "${item}"],
        each=[0.0003, 0.03, 3],
        num_replicas=2,
        workspace="trainer",
        deferrable=True,
    )

    @task
    def pick_best(results, checkpoint_dir):
        best = max(range(len(results)), key=lambda index: results[index]["accuracy"])
        return {**results[best], "checkpoint_dir": f"{checkpoint_dir}/{best}"}

    pick_best(train.output["result"], train.output["checkpoint_dir"])
