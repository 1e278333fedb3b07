"""The ``cfg`` keys that every scheduler takes. Each backend adds its own in a subclass."""

from collections.abc import Mapping
from datetime import timedelta
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.validation import Boolean, Count, Names, Seconds, Text, parsed_by, secret, validate

_Options = TypeVar("_Options", bound="Options")

_TimeLimit = Annotated[timedelta, parsed_by(parsers.time_limit)]
_ShellLines = Annotated[str, parsed_by(secret(collection_parsers.lines))]
_ContainerRuntime = Annotated[str, parsed_by(parsers.choice("docker", "podman", "apptainer", "pyxis"))]


class Options(BaseModel):
    """A validated ``cfg``. A field takes input as people type it if it has a type from ``models.validation``."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: The keys that it takes to find and follow a job, as opposed to submitting one. They hold no secret.
    lookup_keys: ClassVar[frozenset[str]] = frozenset({"job_root", "python", "outage_limit", "quarantine"})
    #: Other names for keys. A subclass's add to these.
    aliases: ClassVar[Mapping[str, str]] = dict.fromkeys(("log_dir", "job_dir", "jobdir"), "job_root")
    #: Keys of TorchX's own scheduler that ours does not take, each with what to do instead.
    unsupported: ClassVar[Mapping[str, str]] = {}

    job_root: Text | None = Field(None, description="Folder on the cluster for job records, logs and checkpoints")
    time: _TimeLimit | None = Field(None, description="The job's time limit")
    setup: _ShellLines | None = Field(None, description="Bash lines to run before each replica, such as `module load`")
    node_check: _ShellLines | None = Field(
        None, description="Bash lines that each host must pass before the job starts"
    )
    quarantine: Seconds = Field(86400, description="Seconds for which tasks keep off a host that failed; 0 is off")
    python: Text | None = Field(None, description="The Python 3.8+ that runs the supervisor")
    build_in_job: Boolean | None = Field(None, description="Build `requirements` in the job, not on the login node")
    inherit_env: Names = Field((), description="More of the worker's variables for the job to inherit")
    container_runtime: _ContainerRuntime | None = Field(None, description="What runs a role's `image`")
    exclusive: Boolean = Field(False, description="Give each replica a host of its own")
    gpu_type: Text | None = Field(None, description="The kind of GPU, as the site names it")
    grace_period: Seconds = Field(30, description="Seconds between our SIGTERM and our SIGKILL")
    outage_limit: Seconds = Field(1800, description="Seconds for which an unreachable cluster is waited for")
    leader_port: Count = Field(0, le=65535, description="TCP port on which the supervisors meet; by default a free one")

    @classmethod
    def key_for(cls, spelling: str) -> str | None:
        """Return the option that a key means, whatever its case, dashes or alias, or None if there is none."""
        key = plain_key(spelling)
        if key in cls.model_fields:
            return key
        return next((each[key] for base in cls.__mro__ if key in (each := vars(base).get("aliases", ()))), None)

    @classmethod
    def parse(cls: type[_Options], cfg: Mapping[str, Any]) -> _Options:
        """Validate ``cfg`` as people type it, or raise ``InvalidJob``."""
        spellings: dict[str, str] = {}
        for spelling, value in cfg.items():
            key = cls.key_for(spelling)
            if key is None:
                raise InvalidJob(cls.unknown_key_message(spelling))
            if parsers.is_blank(value):
                continue
            first = spellings.setdefault(key, spelling)
            if first != spelling and cls.parse({first: cfg[first]}) != cls.parse({spelling: value}):
                raise InvalidJob(f'cfg["{first}"] and cfg["{spelling}"] are one option, and differ; keep one')
        options: _Options = validate(cls, {key: cfg[first] for key, first in spellings.items()}, "cfg", spellings)
        return options

    @classmethod
    def unknown_key_message(cls, spelling: str) -> str:
        """Return the error message for a key that is no option."""
        key = plain_key(spelling)
        if key in cls.unsupported:
            return f'cfg["{spelling}"] cannot be honoured; {cls.unsupported[key]}'
        return f'cfg["{spelling}"] is not an option; {parsers.suggestion(key, cls.model_fields)}'

    def updated(self: _Options, cfg: Mapping[str, Any]) -> _Options:
        """Return these options with ``cfg`` laid over them, key by key."""
        changes = self.parse(cfg)
        return self.model_copy(update={key: getattr(changes, key) for key in changes.model_fields_set})

    def lookup_cfg(self) -> dict[str, Any]:
        """Return the ``cfg`` with which another process finds the same jobs, as JSON."""
        return self.model_dump(mode="json", include=set(self.lookup_keys), exclude_defaults=True)


def plain_key(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_")
