"""Finding one of TorchX's schedulers, and reading its ``cfg`` as people type it."""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, ClassVar, get_origin

from pydantic import create_model
from torchx.schedulers import get_scheduler_factories
from torchx.schedulers.api import Scheduler

from airflow_torchx.backends import NATIVE_SCHEDULERS, canonical_name
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.handle import SESSION
from airflow_torchx.models.options import Options, plain_key
from airflow_torchx.models.validation import Boolean, Names, Text, parsed_by

#: Of our common keys, those that need no supervisor.
_HONOURED = ("job_root", "outage_limit")
# A field's name gets this in front, so that no scheduler's key can clash with one of ours or of pydantic's.
_THEIRS = "their_"
_ONLY_IN_THE_RELEASE = ("aws_batch", "aws_sagemaker", "gcp_batch", "kubernetes_mcad")


class TorchXOptions(Options):
    """The base of one class per scheduler, which has a field for each of its ``runopts``."""

    scheduler: ClassVar[str]
    #: By field, the key as the scheduler spells it.
    spellings: ClassVar[Mapping[str, str]] = {}
    unsupported: ClassVar[Mapping[str, str]] = dict.fromkeys(
        Options.model_fields,
        f"it only works on {', '.join(NATIVE_SCHEDULERS)}, so move it to such a cluster's connection",
    )

    @classmethod
    def key_for(cls, spelling: str) -> str | None:
        key = _field_name(spelling)
        if key in cls.spellings:
            return key
        key = super().key_for(spelling) or ""
        return key if key in _HONOURED or key in cls.spellings else None

    @classmethod
    def unknown_key_message(cls, spelling: str) -> str:
        if plain_key(spelling) in cls.unsupported:
            return super().unknown_key_message(spelling)
        known = [*cls.spellings.values(), *_HONOURED]
        return f'cfg["{spelling}"] is not an option; {parsers.suggestion(spelling, known)}'

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle by the scheduler's name, as the class is made at run time and cannot be imported."""
        return _unpickled, (self.scheduler, self.model_dump(exclude_unset=True))

    def for_torchx(self) -> dict[str, Any]:
        values = {spelling: getattr(self, field) for field, spelling in self.spellings.items()}
        return {
            key: list(each) if isinstance(each, tuple) else each for key, each in values.items() if each is not None
        }


@cache
def get_scheduler(name: str) -> Scheduler[Any]:
    """Return the process's one instance: some schedulers remember their jobs nowhere else."""
    factories = _factories()
    if name not in factories and name in _ONLY_IN_THE_RELEASE:
        raise InvalidJob(
            f"scheduler={name!r} is in torchx 0.7.0, but not in the installed TorchX; to get it, run "
            "`pip uninstall --yes torchx torchx-nightly` and `pip install torchx==0.7.0`"
        )
    if name not in factories:
        raise InvalidJob(
            f"scheduler={name!r} is not known; {parsers.suggestion(name, [*NATIVE_SCHEDULERS, *factories])}"
        )
    try:
        return factories[name](SESSION)
    except ImportError as error:
        raise InvalidJob(f"scheduler={name!r} needs a package that is missing ({error}); install it") from error


@cache
def options_type(scheduler: str) -> type[TorchXOptions]:
    runopts = list(get_scheduler(scheduler).run_opts())
    fields: dict[str, Any] = {_field_name(key): (_field_type(opt.opt_type) | None, None) for key, opt in runopts}
    kind = create_model("TorchXOptions", __base__=TorchXOptions, **fields)
    kind.scheduler = scheduler
    kind.spellings = {_field_name(key): key for key, _ in runopts}
    return kind


def owner_of(key: str) -> str | None:
    """Return one of TorchX's schedulers that has this option."""
    for name in _factories():
        with suppress(Exception):  # A plugin that cannot start here is no reason to fail another scheduler's job.
            if _field_name(key) in options_type(name).spellings:
                return name
    return None


def _unpickled(scheduler: str, values: dict[str, Any]) -> TorchXOptions:
    return options_type(scheduler).model_validate(values)


def _factories() -> dict[str, Callable[[str], Scheduler[Any]]]:
    factories = {canonical_name(name): factory for name, factory in get_scheduler_factories().items()}
    return {name: factory for name, factory in factories.items() if name not in NATIVE_SCHEDULERS}


def _field_name(key: str) -> str:
    return _THEIRS + plain_key(key)


def _field_type(declared: Any) -> Any:
    # Their numbers, such as a priority, may be negative. Pydantic reads those well enough.
    types = {list: Names, dict: Annotated[dict[str, str], parsed_by(_pairs)], bool: Boolean, int: int, float: float}
    return types.get(get_origin(declared) or declared, Text)


def _pairs(value: object) -> dict[str, str]:
    """Read a dict, also from ``A:1,B:2`` as TorchX writes one."""
    if isinstance(value, str) and re.match(r"\s*[\w./-]+:", value):
        return {key.strip(): item for key, _, item in (pair.partition(":") for pair in collection_parsers.names(value))}
    return {key: collection_parsers.argument(item) for key, item in collection_parsers.mapping(value).items()}
