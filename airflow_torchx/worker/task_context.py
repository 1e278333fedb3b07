"""What a job takes from its task's context: the task instance's identity, labels and variables."""

import json
import time
from dataclasses import replace
from hashlib import sha256
from uuid import uuid4

from airflow.sdk import Context, Variable, conf
from airflow.sdk.log import mask_secret

from airflow_torchx._compat.openlineage import parent_run_variables
from airflow_torchx._compat.task import context_variables, loop_index
from airflow_torchx.hooks.masking import with_airflow_secrets
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec

_ID_PREFIX = "torchx_airflow_id_"
_LABELS = ("dag_id", "task_id", "run_id", "map_index", "try_number")


def task_identity(context: Context, store_key: str) -> str:
    """Return the name under which a cluster finds a task instance's jobs. Several Airflows may share that cluster."""
    ti = context["ti"]
    # The address tells apart two Airflows of which one has imported the other's Variables.
    airflow = _airflow_id(), conf.get("api", "base_url", fallback=None)
    # A run that was deleted and made again under the same id is another run.
    run = ti.dag_id, ti.run_id, context["dag_run"].run_after.timestamp()
    parts = *airflow, *run, ti.task_id, ti.map_index, loop_index(context), store_key
    return f"{ti.task_id}/{sha256(json.dumps(parts).encode()).hexdigest()[:32]}"


def _airflow_id() -> str:
    """Return a random id that belongs to this Airflow's database, and create it at first use.

    The id is a Variable's name, and the oldest wins if there are several. A value could be overwritten by tasks that
    start at once, or after a failed read, which Airflow reports as a missing Variable.
    """
    if not (keys := list(Variable.keys(_ID_PREFIX))):
        description = "Tells this Airflow's TorchX jobs from those of others. Do not delete it or copy it."
        Variable.set(f"{_ID_PREFIX}{time.time_ns()}_{uuid4().hex}", "unused", description)
        keys = list(Variable.keys(_ID_PREFIX))
    return min(keys)


def with_task_context(spec: JobSpec, context: Context, cluster: Cluster) -> JobSpec:
    """Return the job with the task's labels, its ``AIRFLOW_CTX_*`` variables, and the values that Airflow masks."""
    variables = {**context_variables(context), **parent_run_variables(context["ti"])}
    escaped = {name: value.replace("$", "$$") for name, value in variables.items()}
    roles = [replace(role, env={**escaped, **role.env}) for role in spec.app.roles]
    labels = {name: str(getattr(context["ti"], name)) for name in _LABELS}
    spec = with_airflow_secrets(replace(spec, app=replace(spec.app, roles=roles), labels=labels), cluster)
    for secret in spec.all_secrets:
        mask_secret(secret)
    return spec
