"""
### Fine-tune a language model from S3 to S3, and start a second DAG when it is there

Hugging Face's Trainer runs unchanged on two nodes. The cluster needs no cloud credentials and none of the packages, but
its nodes must be able to load the base model. The loss is plotted in the task's TorchX tab.

It needs `apache-airflow-providers-amazon[s3fs]`, the connection `aws_default`, and text files under `corpus/` in the
bucket. To move to another cluster, change the connection `torchx_default`.
"""

from airflow.sdk import DAG, Asset, ObjectStoragePath, task

from airflow_torchx import Recovery
from airflow_torchx.operators import TorchXOperator

language_model = Asset("language_model")

with DAG("torchx_fine_tune", params={"bucket": "my-bucket", "steps": 200}, doc_md=__doc__):
    TorchXOperator(
        task_id="train",
        entrypoint="fine_tune.py",
        args=["--data", "${inputs.data}", "--save", "${outputs.model}", "--steps", "{{ params.steps }}"],
        launcher="torchrun",
        num_replicas=2,
        cpu=1,
        memMB="4G",
        workspace="language_model",
        requirements="requirements.txt",
        inputs={"data": "s3://aws_default@{{ params.bucket }}/corpus/"},
        outputs={"model": "s3://aws_default@{{ params.bucket }}/models/{{ run_id }}/"},
        outlets=[language_model],
        recovery=Recovery(),
    )

with DAG("torchx_release", schedule=language_model, doc_md=__doc__):

    @task
    def release(triggering_asset_events):
        trained = triggering_asset_events[language_model][-1].extra
        files = sorted(file.name for file in ObjectStoragePath(trained["outputs"]["model"]).iterdir())
        print(f"The model at {trained['outputs']['model']} has a loss of {trained['result']['loss']:.2f}")
        return files

    release()
