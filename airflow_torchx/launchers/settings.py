"""The base of launchers and ``Nsys``, whose options are parsed only after Airflow has rendered them."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import fields
from typing import ClassVar, TypeVar

from airflow_torchx.models import parsers

T = TypeVar("T")
S = TypeVar("S", bound="Settings")


class Settings:
    #: The attributes that Airflow renders in place, and searches for XComArgs.
    template_fields: ClassVar[Sequence[str]] = ()

    def _read(self, name: str, parser: Callable[[object], T]) -> T | None:
        """Return an option's value, or None if it is left out."""
        value = getattr(self, name)
        return None if parsers.is_blank(value) else parsers.parse(f"{type(self).__name__}.{name}", value, parser)


def templated(cls: type[S]) -> type[S]:
    """Make every field of a dataclass a template field."""
    cls.template_fields = tuple(field.name for field in fields(cls))  # type: ignore[arg-type]
    return cls


def port(value: object) -> int:
    with suppress(ValueError):
        if (number := parsers.count(value)) <= 65535:
            return number
    raise ValueError("is not a port; write a number up to 65535, or leave it out for a free one")
