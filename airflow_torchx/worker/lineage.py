"""What a task tells others about its data: Airflow's asset events, and OpenLineage."""

import json
from collections.abc import Iterable, Mapping
from importlib.util import find_spec
from typing import Any

from airflow.sdk import Asset, Context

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


def parent_run_variables(context: Context) -> dict[str, str]:
    """Return the variables in which OpenLineage's integrations look for their parent run, if the provider is on."""
    if not find_spec("airflow.providers.openlineage"):
        return {}
    from airflow.providers.openlineage import conf

    if conf.is_disabled():
        return {}
    from airflow.providers.openlineage.plugins import macros

    return {
        "OPENLINEAGE_PARENT_ID": macros.lineage_parent_id(context["ti"]),
        "OPENLINEAGE_ROOT_PARENT_ID": macros.lineage_root_parent_id(context["ti"]),
    }


def operator_lineage(operator: Any, inputs: Iterable[str], outputs: Iterable[str]) -> Any:
    """Return these addresses as datasets. The provider then leaves the inlets and outlets to us, so they are added."""
    from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage
    from openlineage.client.event_v2 import Dataset

    lineage = OperatorLineage(
        inputs=[Dataset(*_dataset_name(address)) for address in inputs],
        outputs=[Dataset(*_dataset_name(address)) for address in outputs],
    )
    if lineage.inputs or lineage.outputs:
        ExtractorManager().extract_inlets_and_outlets(lineage, operator)
        for datasets in (lineage.inputs, lineage.outputs):
            datasets[:] = {(each.namespace, each.name): each for each in datasets}.values()
    return lineage


def _dataset_name(address: str) -> tuple[str, str]:
    """Return the namespace and the name, by OpenLineage's conventions. The connection is no part of either."""
    if is_local(address):
        return "file", address.removeprefix("file://").rstrip("/")
    scheme, _, rest = address.partition("://")
    bucket, _, key = rest.partition("/")
    return f"{scheme}://{bucket.rpartition('@')[2]}", key.rstrip("/") or "/"
