"""
### Three jobs in a row, with nothing to install

What `make demo` runs: prepare the data, train an ensemble on two replicas, evaluate it. Each job hands the next a path
through XCom. `pipeline.py` has the same shape, with PyTorch.
"""

import json

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator

with DAG("torchx_demo", default_args={"entrypoint": "python3", "workspace": "trainer"}, doc_md=__doc__):
    prepare = TorchXOperator(task_id="prepare", args=["prepare.py"])
    data = prepare.output["result"]
    train = TorchXOperator(task_id="train", args=["train.py", "--data", data, "--epochs", 300], num_replicas=2)
    evaluate = TorchXOperator(
        task_id="evaluate", args=["evaluate.py", "--data", data, "--models", train.output["checkpoint_dir"]]
    )

    @task
    def report(stages):
        for name, job in stages:
            print(f"{name:<9} {job['state']}  {job['handle']}\n{'':<9} {json.dumps(job['result'])}")

    report([(stage.task_id, stage.output) for stage in (prepare, train, evaluate)])
