"""The ``cfg`` keys that every scheduler takes. Each adapter adds its own in a subclass."""

from __future__ import annotations

from collections.abc import Mapping
from datetime import timedelta
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from airflow_torchx.exceptions import InvalidJob

_Options = TypeVar("_Options", bound="Options")


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: The keys that it takes to find and follow a job, as opposed to submitting one. They hold no secret.
    locating: ClassVar[frozenset[str]] = frozenset({"job_root", "python", "outage_limit"})

    job_root: str | None = Field(None, description="Folder on the cluster for job records, logs and checkpoints")
    time: timedelta | None = Field(None, description="The job's time limit")
    setup: str | None = Field(None, description="Bash lines that run before each replica, such as `module load`")
    python: str | None = Field(None, description="The Python 3.8+ that runs the supervisor")
    inherit_env: tuple[str, ...] = Field((), description="More of the worker's variables for the job to inherit")
    container_runtime: Literal["docker", "podman", "apptainer", "pyxis"] | None = Field(
        None, description="What runs a role's `image`"
    )
    exclusive: bool = Field(False, description="Give each replica a host of its own")
    gpu_type: str | None = Field(None, description="The kind of GPU, as the site names it")
    grace_period: float = Field(30, description="Seconds between our SIGTERM and our SIGKILL")
    outage_limit: float = Field(1800, description="Seconds for which an unreachable cluster is waited for")
    leader_port: int = Field(0, description="TCP port on which the replicas' supervisors meet; by default a free one")

    @classmethod
    def parse(cls: type[_Options], cfg: Mapping[str, Any]) -> _Options:
        """Read ``cfg`` as people type it, or raise ``InvalidJob``."""
        try:
            return cls.model_validate({key: value for key, value in cfg.items() if value is not None})
        except ValidationError as error:
            raise InvalidJob(str(error)) from None

    def updated(self: _Options, cfg: Mapping[str, Any]) -> _Options:
        """Return these options with ``cfg`` laid over them, key by key."""
        changes = self.parse(cfg)
        return self.model_copy(update={key: getattr(changes, key) for key in changes.model_fields_set})

    def whereabouts(self) -> dict[str, Any]:
        """Return the ``cfg`` with which another process finds the same jobs, as JSON."""
        return self.model_dump(mode="json", include=set(self.locating), exclude_defaults=True)
