"""Ray's ``cfg`` keys."""

from collections.abc import Mapping
from typing import ClassVar

from pydantic import Field, field_validator

from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.options import Options
from airflow_torchx.models.validation import Seconds, Text

_BUILT_IN = ("CPU", "GPU", "memory", "object_store_memory", "bundle")


class RayOptions(Options):
    lookup_keys = frozenset({"dashboard_address", "outage_limit", "quarantine"})
    unsupported: ClassVar[Mapping[str, str]] = {
        "cluster_config_file": "give the dashboard's URL as the connection's host",
        "cluster_name": "give the dashboard's URL as the connection's host",
        "working_dir": "pass the folder as workspace",
    }

    dashboard_address: Text | None = Field(None, description="The dashboard's URL, in place of the connection's host")
    requirements: list[str] = Field([], description="The `requirements` of a task that gives none")
    resources: dict[str, float] = Field({}, description="Ray's custom resources that each replica reserves")
    placement_timeout: Seconds = Field(
        1800, description="Seconds for which a job waits for too small a cluster to grow"
    )
    ray_python: Text = Field("python3", description="The Python on the head node that Ray is installed in")

    @field_validator("requirements", mode="before")
    @classmethod
    def _as_lines(cls, value: object) -> list[str]:
        return collection_parsers.lines(value).splitlines()

    @field_validator("resources", mode="before")
    @classmethod
    def _as_amounts(cls, value: object) -> dict[str, float]:
        amounts = collection_parsers.mapping(value)
        for name in amounts.keys() & {*_BUILT_IN, ""}:
            raise ValueError(f"names {name!r}, which is no custom resource; size a replica with cpu, gpu and memMB")
        return {name: parsers.number(amount) for name, amount in amounts.items()}
