"""The OpenLineage provider, which is optional, and is only imported when it is used."""

from collections.abc import Iterable
from importlib.util import find_spec
from typing import Any


def parent_run_variables(ti: Any) -> dict[str, str]:
    """Return the variables in which OpenLineage's integrations look for their parent run, if the provider is on."""
    if not find_spec("airflow.providers.openlineage"):
        return {}
    from airflow.providers.openlineage.conf import is_disabled

    if is_disabled():
        return {}
    from airflow.providers.openlineage.plugins.macros import lineage_parent_id, lineage_root_parent_id

    return {"OPENLINEAGE_PARENT_ID": lineage_parent_id(ti), "OPENLINEAGE_ROOT_PARENT_ID": lineage_root_parent_id(ti)}


def operator_lineage(operator: Any, inputs: Iterable[tuple[str, str]], outputs: Iterable[tuple[str, str]]) -> Any:
    """Return these (namespace, name) as datasets. Given any, the provider leaves the inlets and outlets to us."""
    from airflow.providers.openlineage.extractors import ExtractorManager, OperatorLineage
    from openlineage.client.event_v2 import Dataset

    lineage = OperatorLineage([Dataset(*each) for each in inputs], [Dataset(*each) for each in outputs])
    if lineage.inputs or lineage.outputs:
        ExtractorManager().extract_inlets_and_outlets(lineage, operator)
        for datasets in (lineage.inputs, lineage.outputs):
            datasets[:] = {(each.namespace, each.name): each for each in datasets}.values()
    return lineage
