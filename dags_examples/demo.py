"""
### Three jobs in a row, with nothing to install

Prepare the data, train an ensemble on two replicas, evaluate it. Each job hands the next a path through XCom.
`pipeline.py` has the same shape, with PyTorch.

Trigger it, and open a task's **TorchX** tab. `train` takes a minute and a half, so that you can watch its curves.
Beside it, `sweep` tries four learning rates: choose **Compare sweep** in the tab of any. The last one fails on purpose.

`make demo` sets `quick`, which leaves out the pauses and the sweep.
"""

import json

from airflow.sdk import DAG, task

from airflow_torchx.operators import TorchXOperator

defaults = {"entrypoint": "python3", "workspace": "trainer"}

with DAG("torchx_demo", default_args=defaults, params={"quick": False}, doc_md=__doc__):
    prepare = TorchXOperator(task_id="prepare", args=["prepare.py"])
    data = prepare.output["result"]
    train = TorchXOperator(
        task_id="train",
        args=["train.py", "--data", data, "--epochs", 300, "--seconds", "{{ 0 if params.quick else 90 }}"],
        num_replicas=2,
    )
    evaluate = TorchXOperator(
        task_id="evaluate", args=["evaluate.py", "--data", data, "--models", train.output["checkpoint_dir"]]
    )

    @task
    def report(stages):
        for name, job in stages:
            print(f"{name:<9} {job['state']}  {job['handle']}\n{'':<9} {json.dumps(job['result'])}")

    report([(stage.task_id, stage.output) for stage in (prepare, train, evaluate)])

    @task
    def trials(params):
        rates = [] if params["quick"] else [0.003, 0.03, 0.3, 3]
        return [["train.py", "--rate", rate, "--seconds", 30, "--max-loss", 1] for rate in rates]

    @task(trigger_rule="all_done")
    def pick_best(jobs):
        results = [job["result"] for job in jobs or [] if job["state"] == "SUCCEEDED"]
        return max(results, key=lambda result: result["accuracy"], default=None)

    pick_best(TorchXOperator.partial(task_id="sweep").expand(args=trials()).output)
