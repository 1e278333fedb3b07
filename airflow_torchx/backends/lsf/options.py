"""LSF's ``cfg`` keys."""

from collections.abc import Mapping
from datetime import timedelta
from functools import partial
from typing import Annotated, ClassVar

from pydantic import Field

from airflow_torchx.backends.containers import ContainerOptions
from airflow_torchx.models import parsers
from airflow_torchx.models.validation import Count, Flags, Text, parsed_by

# LSF's users read 1:30 as hours and minutes, and Slurm's as minutes and seconds.
_TimeLimit = Annotated[timedelta, parsed_by(partial(parsers.time_limit, ambiguous_on="LSF"))]
_MemoryUnit = Annotated[str, parsed_by(parsers.choice("KB", "MB", "GB", "TB"))]
_MemoryScope = Annotated[str, parsed_by(parsers.choice("host", "task"))]


class LsfOptions(ContainerOptions):
    aliases: ClassVar[Mapping[str, str]] = {"queue": "lsf_queue"}

    time: _TimeLimit | None = Field(None, description="The job's time limit")
    lsf_queue: Text | None = Field(None, description="bsub's `-q`")
    project: Text | None = Field(None, description="bsub's `-P`")
    bsub_args: Flags = Field((), description="More options for bsub, such as `-G research`")
    replicas_per_host: Count | None = Field(None, ge=1, description="How many replicas share a host")
    memory_unit: _MemoryUnit = Field("MB", description="The site's `LSF_UNIT_FOR_LIMITS`")
    memory_scope: _MemoryScope | None = Field(
        None, description="Before Fix Pack 9: `task` where the site sets `RESOURCE_RESERVE_PER_TASK`"
    )
