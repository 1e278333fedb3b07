"""What a task tells others about its data: Airflow's asset events, and OpenLineage."""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from airflow.sdk import Asset, BaseOperator, Context

from airflow_torchx._compat.openlineage import operator_lineage
from airflow_torchx.models import limits
from airflow_torchx.models.staging import is_local

#: An event is kept in Airflow's database, and is sent to every task of the runs that it starts.
_LARGEST_RESULT = 4 * limits.KIB


def fill_asset_events(outlets: Iterable[object], context: Context, values: Mapping[str, Any]) -> None:
    """Put the handle, the outputs and a small result in the event of each outlet. What the user has set stays."""
    extra = {key: values[key] for key in ("handle", "outputs", "result")}
    if len(json.dumps(extra["result"])) > _LARGEST_RESULT:
        del extra["result"]
    for outlet in outlets:
        if isinstance(outlet, Asset):
            event = context["outlet_events"][outlet]
            event.extra = {**extra, **event.extra}


def datasets_of(operator: BaseOperator, inputs: Iterable[str], outputs: Iterable[str]) -> Any:
    """Return what the OpenLineage provider is to report for a task with these addresses."""
    return operator_lineage(operator, map(_dataset_name, inputs), map(_dataset_name, outputs))


def _dataset_name(address: str) -> tuple[str, str]:
    """Return the namespace and the name, by OpenLineage's conventions. The connection is no part of either."""
    if is_local(address):
        return "file", address.removeprefix("file://").rstrip("/")
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket.rpartition('@')[2]}", key.rstrip("/") or "/"
