"""The ``cfg`` keys that every scheduler takes. Each adapter adds its own in a subclass, as plain pydantic fields."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import structured, typed

_Options = TypeVar("_Options", bound="Options")

_PARSERS: Mapping[object, Callable[[object], object]] = {
    str: typed.text,
    bool: typed.boolean,
    int: typed.count,
    float: typed.number,
    tuple[str, ...]: structured.names,
}


class Options(BaseModel):
    """A field's type chooses its parser. One named ``*_args`` is split as a shell would split it."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    #: The keys that it takes to find and follow a job, as opposed to submitting one. They hold no secret.
    lookup_keys: ClassVar[frozenset[str]] = frozenset({"job_root", "python", "outage_limit"})
    #: Other names for keys. A subclass's add to these.
    aliases: ClassVar[Mapping[str, str]] = dict.fromkeys(("log_dir", "job_dir", "jobdir"), "job_root")
    #: Keys of TorchX's own scheduler that ours does not take, each with what to do instead.
    retired: ClassVar[Mapping[str, str]] = {}
    #: The scheduler's name, if its users read a time of ``1:30`` as hours and minutes. Such a time is then refused.
    time_is_ambiguous_on: ClassVar[str | None] = None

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
    leader_port: int = Field(0, le=65535, description="TCP port on which the supervisors meet; by default a free one")

    @classmethod
    def key_for(cls, spelling: str) -> str | None:
        """Return the option that a key means, whatever its case, dashes or alias, or None if there is none."""
        key = plain_key(spelling)
        if key in cls.model_fields:
            return key
        return next((each[key] for base in cls.__mro__ if key in (each := vars(base).get("aliases", ()))), None)

    @classmethod
    def parse(cls: type[_Options], cfg: Mapping[str, Any]) -> _Options:
        """Read ``cfg`` as people type it, or raise ``InvalidJob``."""
        values: dict[str, object] = {}
        spellings: dict[str, str] = {}
        for spelling, value in cfg.items():
            key = cls.key_for(spelling)
            if key is None:
                raise InvalidJob(cls.refusal(spelling))
            if typed.is_blank(value):
                continue
            parsed = typed.parse(f'cfg["{spelling}"]', value, cls._parser(key), secret=key == "setup")
            if values.setdefault(key, parsed) != parsed:
                raise InvalidJob(f'cfg["{spellings[key]}"] and cfg["{spelling}"] are one option, and differ; keep one')
            spellings[key] = spelling
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            problem = error.errors()[0]
            culprit = str(problem["loc"][0]) if problem["loc"] else ""
            field = f'cfg["{spellings[culprit]}"]={typed.shown(values[culprit])}' if culprit in values else "cfg"
            if problem["type"] == "value_error":  # A validator's own words follow the value, as a parser's do.
                raise InvalidJob(f"{field} {problem['ctx']['error']}") from None
            raise InvalidJob(f"{field} is not valid: {problem['msg']}") from None

    @classmethod
    def refusal(cls, spelling: str) -> str:
        """Say what to write in place of a key that is no option."""
        key = plain_key(spelling)
        if key in cls.retired:
            return f'cfg["{spelling}"] cannot be honoured; {cls.retired[key]}'
        return f'cfg["{spelling}"] is not an option; {typed.suggestion(key, cls.model_fields)}'

    def updated(self: _Options, cfg: Mapping[str, Any]) -> _Options:
        """Return these options with ``cfg`` laid over them, key by key."""
        changes = self.parse(cfg)
        return self.model_copy(update={key: getattr(changes, key) for key in changes.model_fields_set})

    def lookup_cfg(self) -> dict[str, Any]:
        """Return the ``cfg`` with which another process finds the same jobs, as JSON."""
        return self.model_dump(mode="json", include=set(self.lookup_keys), exclude_defaults=True)

    @classmethod
    def _parser(cls, key: str) -> Callable[[object], object]:
        kind: Any = cls.model_fields[key].annotation
        if get_origin(kind) in (Union, UnionType):
            kinds = [each for each in get_args(kind) if each is not NoneType]
            kind = kinds[0] if len(kinds) == 1 else object
        if key == "setup":
            return structured.lines
        if key.endswith("_args"):
            return structured.flags
        if key == "time":
            return partial(typed.time_limit, ambiguous_on=cls.time_is_ambiguous_on)
        if get_origin(kind) is Literal:
            return typed.choice(*get_args(kind))
        return _PARSERS.get(kind, lambda value: value)


def plain_key(spelling: str) -> str:
    return spelling.strip().lstrip("-").lower().replace("-", "_")
