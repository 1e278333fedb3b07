"""The ``cfg`` keys for containers."""

from __future__ import annotations

import re

from pydantic import Field, field_validator

from airflow_torchx.models.options import Options
from airflow_torchx.models.validation import Boolean, Text


class ContainerOptions(Options):
    container_workdir: Text | None = Field(None, description="The folder in the image in which a replica starts")
    host_network: Boolean = Field(True, description="Whether a container shares the host's network")
    shm_size: Text | None = Field(
        None, description="The size of a container's own /dev/shm; by default, it has the host's"
    )

    @field_validator("shm_size")
    @classmethod
    def _as_size(cls, value: str) -> str:
        size = re.fullmatch(r"([1-9]\d*) ?(?:([kmg])(?:i?b)?|b)?", value.strip().lower())
        if not size:
            raise ValueError('is not a size; write "64m" or "8g"')
        return size[1] + (size[2] or "")

    @field_validator("container_workdir")
    @classmethod
    def _as_path(cls, value: str) -> str:
        if not value.startswith("/"):
            raise ValueError("is not an absolute path; start it with /")
        return value
