"""A task's ``fallbacks``: where its job goes, and at what size, if it does not start where it went first."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.options import plain_key
from airflow_torchx.models.validation import AnyDict, Text, validate
from airflow_torchx.spec.params import JobParams
from airflow_torchx.spec.roles import SIZES

MAX_FALLBACKS = 20
_SIZE_FIELDS = ("num_replicas", "min_replicas", *SIZES, "resource")
_FIELDS = ("torchx_conn_id", "scheduler", "cfg", *_SIZE_FIELDS)
_EXAMPLE = '[{"cfg": {"partition": "other"}}, {"torchx_conn_id": "other"}]'


@dataclass(frozen=True)
class Fallback:
    """What one item of ``fallbacks`` changes of the task's own arguments. By default it changes nothing."""

    torchx_conn_id: str | None = None
    scheduler: str | None = None
    cfg: Mapping[str, Any] = field(default_factory=dict, repr=False)
    size: Mapping[str, Any] = field(default_factory=dict)

    def cluster_arguments(self, conn_id: str | None, scheduler: str | None, cfg: Any) -> tuple[Any, Any, Any]:
        """Return the task's connection, scheduler and ``cfg`` with this fallback's laid over them."""
        cfg = self.laid_over(cfg)
        if self.torchx_conn_id:  # The task's scheduler is that of the task's own connection.
            return self.torchx_conn_id, self.scheduler, cfg
        return conn_id, self.scheduler or scheduler, cfg

    def laid_over(self, cfg: Any) -> Any:
        """Return a task's ``cfg`` with this fallback's keys in place of its own."""
        if not self.cfg:
            return cfg
        changed = set(map(plain_key, self.cfg))
        own = validate(AnyDict, cfg, "cfg")
        return {key: value for key, value in own.items() if plain_key(key) not in changed} | dict(self.cfg)

    def resized(self, params: JobParams) -> JobParams:
        """Return the job's arguments with this fallback's size. A named resource replaces the task's three sizes."""
        changes = {**dict.fromkeys(SIZES if self.size.get("resource") else ()), **self.size}
        return replace(params, **changes, defaulted=params.defaulted - changes.keys())


def read_fallbacks(value: object) -> tuple[Fallback, ...]:
    """Validate the form of a task's rendered ``fallbacks``. Their values are checked as the task's own are."""
    items = [] if parsers.is_blank(value) else collection_parsers.sequence(value)
    if items is None:
        raise InvalidJob(f"fallbacks is {parsers.kind_of(value)}; write a list of dicts, such as {_EXAMPLE}")
    if len(items) > MAX_FALLBACKS:
        raise InvalidJob(f"fallbacks has {len(items)} items; keep it to {MAX_FALLBACKS}")
    return tuple(_fallback(f"fallbacks[{index}]", item) for index, item in enumerate(items))


def _fallback(name: str, item: object) -> Fallback:
    if not isinstance(item, Mapping):
        raise InvalidJob(f"{name} is {parsers.kind_of(item)}; write a list of dicts, such as {_EXAMPLE}")
    for key in item.keys() - set(_FIELDS):
        raise InvalidJob(f"{name} has the unknown field {parsers.shown(key)}; {parsers.suggestion(str(key), _FIELDS)}")
    names = {key: validate(Text, item[key], f'{name}["{key}"]') for key in _FIELDS[:2] if key in item}
    for key in filter(lambda key: parsers.is_blank(names[key]), names):
        raise InvalidJob(f'{name}["{key}"] is empty; name one, or leave the field out')
    cfg = validate(AnyDict, item.get("cfg"), f'{name}["cfg"]')
    fallback = Fallback(**names, cfg=cfg, size={key: item[key] for key in _SIZE_FIELDS if key in item})
    if fallback == Fallback():
        raise InvalidJob(f"{name} changes nothing; give it a torchx_conn_id, a cfg or a size")
    return fallback
