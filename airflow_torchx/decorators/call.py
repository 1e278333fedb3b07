"""Turns a function and its arguments into the files and the command of a job."""

import base64
import inspect
import json
import numbers
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from decimal import Decimal
from enum import Enum
from pathlib import Path, PurePath
from typing import Any, ClassVar
from uuid import UUID

from torchx.specs import Role

from airflow_torchx import launchers
from airflow_torchx.decorators.source import source_of
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.base import Launcher, Site
from airflow_torchx.models import limits
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.runtime import macros
from airflow_torchx.spec.each import check_item_macros

MAX_BYTES = 4 * limits.MIB

#: The types that JSON lacks, each with the tag by which ``runtime/launchers/torchx_call.py`` rebuilds it.
_AS_TEXT: dict[type, tuple[str, Callable[[Any], str]]] = {
    bytes: ("bytes", lambda value: base64.b64encode(value).decode()),
    datetime: ("datetime", datetime.isoformat),
    date: ("date", date.isoformat),
    timedelta: ("timedelta", lambda value: repr(value.total_seconds())),
    PurePath: ("path", str),
    Decimal: ("decimal", str),
    UUID: ("uuid", str),
}


@dataclass
class Call(Launcher):
    """A launcher that makes the role's Python call the function. The task's own launcher, if any, wraps it."""

    _spans_replicas: ClassVar[bool] = False

    function: Callable[..., Any]
    args: Collection[Any]
    keywords: Mapping[str, Any]
    launcher: object = None
    #: Every string among the arguments, collected as they are encoded, to be searched for secrets.
    strings: list[str] = field(default_factory=list, init=False, repr=False)
    _has_items: bool = field(default=False, init=False, repr=False)

    def apply(self, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
        self._has_items = job.each is not None
        job = super().apply(job, cluster, folder)
        check_item_macros(job.each, self.strings)
        return launchers.apply(self.launcher, job, cluster, folder)

    def launch(self, role: Role, site: Site) -> Role:
        site.files["torchx_call.json"] = self._to_json()
        return replace(role, args=site.python("torchx_call.py")[1:])

    def _to_json(self) -> str:
        source = source_of(self.function)
        name, signature = self.function.__name__, inspect.signature(self.function)
        try:
            signature.bind(*self.args, **self.keywords)
        except TypeError as error:
            raise InvalidJob(f"{name}() cannot be called with the task's arguments: {error}") from None
        # The defaults are sent as values, since their expressions may use the module's names.
        defaults = {key: each.default for key, each in signature.parameters.items() if each.default is not each.empty}
        document = {
            "source": source,
            "args": [self._encode(f"argument {number}", value) for number, value in enumerate(self.args, 1)],
            "keywords": {key: self._encode(f"argument {key!r}", value) for key, value in self.keywords.items()},
            "defaults": {key: self._encode(f"default for {key!r}", value) for key, value in defaults.items()},
        }
        text = json.dumps(document)
        if len(text) > MAX_BYTES:
            raise InvalidJob(f"{name}()'s arguments are over {limits.size_text(MAX_BYTES)}; pass the path of a file")
        return text

    def _encode(self, what: str, value: object) -> object:
        budget = MAX_BYTES  # A few lists that refer to each other many times can expand without bound.

        def encode(value: object, depth: int) -> object:
            nonlocal budget
            budget -= 1
            if depth > limits.NESTING or budget < 0:
                raise ValueError(f"is nested deeper than {limits.NESTING} levels, or is too large")
            if isinstance(value, Enum):
                raise ValueError(f"holds a {type(value).__name__}, which cannot be sent; pass its value")
            if isinstance(value, str):
                self.strings.append(value)
                if self._has_items and macros.ITEM.search(value):
                    return {"item": value}
            if value is None or isinstance(value, str | bool | float):
                return value
            if isinstance(value, numbers.Integral):
                return int(value)
            for kind, (tag, write) in _AS_TEXT.items():
                if isinstance(value, kind):
                    return {tag: write(value)}
            if isinstance(value, Mapping):
                return {"dict": [[encode(key, depth + 1), encode(item, depth + 1)] for key, item in value.items()]}
            if isinstance(value, Sequence | set | frozenset):
                items = [encode(item, depth + 1) for item in value]
                tagged = ({kind.__name__: items} for kind in (tuple, set, frozenset) if isinstance(value, kind))
                return next(tagged, items)
            raise ValueError(f"holds a {type(value).__name__}, which cannot be sent; pass plain data, or a path")

        try:
            return encode(value, 0)
        except ValueError as error:
            raise InvalidJob(f"{self.function.__name__}()'s {what} {error}") from None
