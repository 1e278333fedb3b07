"""LSF's ``cfg`` keys."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, Literal

from pydantic import Field

from airflow_torchx.backends.containers import ContainerOptions


class LsfOptions(ContainerOptions):
    aliases: ClassVar[Mapping[str, str]] = {"queue": "lsf_queue"}
    time_is_ambiguous_on: ClassVar[str | None] = "LSF"

    lsf_queue: str | None = Field(None, description="bsub's `-q`")
    project: str | None = Field(None, description="bsub's `-P`")
    bsub_args: tuple[str, ...] = Field((), description="More options for bsub, such as `-G research`")
    replicas_per_host: int | None = Field(None, ge=1, description="How many replicas share a host")
    memory_unit: Literal["KB", "MB", "GB", "TB"] = Field("MB", description="The site's `LSF_UNIT_FOR_LIMITS`")
    memory_scope: Literal["host", "task"] | None = Field(
        None, description="Before Fix Pack 9: `task` where the site sets `RESOURCE_RESERVE_PER_TASK`"
    )
