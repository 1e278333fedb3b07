"""
### Prepare, train with DDP, evaluate, and go on only if the model is good

The nodes need PyTorch, and the connection's `job_root` must be on storage that they share, since the stages pass files.
To move to another cluster, change the connection `torchx_default`; `"cfg": {"exclusive": true}` there gives each
replica a node of its own.
"""

from airflow.sdk import DAG, task

from airflow_torchx.launchers import Torchrun
from airflow_torchx.operators import TorchXOperator

with DAG("torchx_pipeline", params={"min_accuracy": 0.9}, default_args={"workspace": "trainer"}, doc_md=__doc__):
    prepare = TorchXOperator(task_id="prepare", entrypoint="python3", args=["prepare.py", "--seed", 7])
    train = TorchXOperator(
        task_id="train",
        entrypoint="train_ddp.py",
        args=["--data", prepare.output["result"]],
        launcher=Torchrun(nproc_per_node=1),
        num_replicas=2,
        cpu=1,
        memMB="1G",
    )
    evaluate = TorchXOperator(
        task_id="evaluate",
        entrypoint="python3",
        args=["evaluate.py", "--data", prepare.output["result"], "--models", train.output["checkpoint_dir"]],
    )

    @task.short_circuit
    def good_enough(scores, params):
        return scores["accuracy"] >= params["min_accuracy"]

    @task
    def publish(folder):
        print(f"The model to serve is in {folder}")

    good_enough(evaluate.output["result"]) >> publish(train.output["checkpoint_dir"])
