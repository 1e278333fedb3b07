"""A task's arguments that describe its job."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from airflow_torchx.models import typed

T = TypeVar("T")

#: The arguments that describe the one role of an ``entrypoint``.
ROLE_FIELDS = ("image", "num_replicas", "min_replicas", "cpu", "gpu", "memMB", "resource", "mounts", "launcher")


@dataclass(frozen=True, repr=False)
class JobParams:
    """The operator's arguments of these names, rendered but not yet parsed. None means left out."""

    entrypoint: Any = None
    args: Any = None
    component: Any = None
    component_args: Any = None
    #: Already called, if it was a function.
    app: Any = None
    script: Any = None

    image: Any = None
    num_replicas: Any = None
    min_replicas: Any = None
    cpu: Any = None
    gpu: Any = None
    memMB: Any = None
    resource: Any = None
    mounts: Any = None
    launcher: Any = None

    name: Any = None
    env: Any = None
    secret_env: Any = None
    workspace: Any = None
    workdir: Any = None
    checkpoint_dir: Any = None
    max_restarts: Any = None
    restart_policy: Any = None
    recovery: Any = None

    #: The names of the arguments that came from ``default_args``.
    defaulted: frozenset[str] = frozenset()

    def has(self, name: str) -> bool:
        value = getattr(self, name)
        return not typed.is_blank(value) and not (isinstance(value, (list, tuple)) and not value)

    def insists_on(self, name: str) -> bool:
        """Tell whether the task itself gave this argument."""
        return self.has(name) and name not in self.defaulted

    def read(self, name: str, parser: Callable[[object], T]) -> T | None:
        return typed.parse(name, getattr(self, name), parser) if self.has(name) else None
