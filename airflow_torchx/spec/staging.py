"""Adds a task's inputs and outputs to its job."""

from dataclasses import replace
from pathlib import Path

from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.staging import check_macros, read_inputs, read_outputs, split_job_path
from airflow_torchx.spec.params import JobParams
from airflow_torchx.staging.inputs import list_input
from airflow_torchx.staging.locations import OpenAddress


def with_inputs_and_outputs(
    spec: JobSpec, params: JobParams, cluster: Cluster, folder: Path | None, open_address: OpenAddress
) -> JobSpec:
    """Return the job with its inputs listed. Refuse a missing input, and a macro that names nothing."""
    inputs, outputs = read_inputs(params.inputs, folder), read_outputs(params.outputs, folder)
    if (inputs or outputs) and cluster.scheduler not in NATIVE_SCHEDULERS:
        raise InvalidJob(
            f"{'inputs' if inputs else 'outputs'} cannot be honoured on {cluster.scheduler}, which is TorchX's own "
            f"scheduler; have the program use the storage itself, or run on one of {', '.join(NATIVE_SCHEDULERS)}"
        )
    texts = [text for role in spec.app.roles for text in (role.entrypoint, *role.args, *role.env.values())]
    texts += [output.path for output in outputs.values() if output.path]
    if spec.metrics_dir and "${" in spec.metrics_dir:
        split_job_path(spec.metrics_dir, "metrics_dir")
        texts.append(spec.metrics_dir)
    check_macros(texts, inputs, outputs)
    listed = {name: list_input(name, open_address(address)) for name, address in inputs.items()}
    return replace(spec, inputs=listed, outputs=outputs)
