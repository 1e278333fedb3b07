"""Keeping env values out of the rendered fields, which Airflow stores and shows by each value's ``serialize``."""

import dataclasses
from collections import UserDict
from collections.abc import Mapping
from typing import Any

from airflow_torchx.runtime.text import MASK

_ENV_NAMES = ("env", "secret_env", "env_vars")


class MaskedDict(UserDict[str, Any]):
    """A dict whose env values are masked when Airflow serializes or prints it."""

    def __init__(self, value: Mapping[str, Any] | None = None, name: str = "env") -> None:
        super().__init__(value)
        self._name = name

    def serialize(self) -> object:
        return _shown(self._name, self.data)

    def __repr__(self) -> str:
        return repr(self.serialize())


@dataclasses.dataclass(frozen=True, repr=False)
class MaskedValue:
    value: object
    name: str

    def serialize(self) -> object:
        return _shown(self.name, self.value)

    def __repr__(self) -> str:
        return repr(self.serialize())


def masked(name: str, value: object) -> object:
    """Wrap a rendered argument if it holds env values."""
    if _shown(name, value) == _shown(name, value, mask=False):
        return value
    return MaskedDict(value, name) if isinstance(value, Mapping) else MaskedValue(value, name)


def unmasked(value: object) -> Any:
    if isinstance(value, MaskedDict):
        return value.data
    return value.value if isinstance(value, MaskedValue) else value


def _shown(name: object, value: Any, mask: bool = True) -> object:
    if mask and name in _ENV_NAMES and value:
        return dict.fromkeys(value, MASK) if isinstance(value, Mapping) else MASK
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {key: _shown(key, item, mask) for key, item in value.items()}
    if isinstance(value, list | tuple):
        # A component takes its env as `--env A=1,B=2`.
        names = [None, *("env" if isinstance(item, str) and item == "--env" else None for item in value)]
        return [_shown(name, item, mask) for name, item in zip(names, value, strict=False)]
    if mask and isinstance(value, str) and (value.startswith("--env=") or _is_printed_with_env(name, value)):
        return MASK
    return value


def _is_printed_with_env(name: object, text: str) -> bool:
    """Return whether the text may hold env values, as a template for a whole dict or list renders as its text."""
    return name in ("app", "component_args") and "env" in text
