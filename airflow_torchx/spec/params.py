"""The operator's arguments that describe a job, and their validation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Annotated, Any

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.failure_rules import FailureRules
from airflow_torchx.models.validation import Count, Megabytes, Names, Positive, Text, UnquotedError, parsed_by, validate
from airflow_torchx.spec.roles import SIZES, AnyResource, Arguments, Environment, Mounts, Policy

#: The arguments that describe the one role of an ``entrypoint``.
ROLE_FIELDS = ("image", "num_replicas", "min_replicas", "cpu", "gpu", "memMB", "resource", "mounts", "launcher")
#: The four ways to say what to run, each with the arguments that go with it.
_FORMS = {
    "entrypoint": ("args", "each", *ROLE_FIELDS),
    "component": ("component_args", "helper_roles"),
    "app": ("helper_roles",),
    "script": ("args",),
}


def _entrypoint(value: object) -> str:
    if collection_parsers.sequence(value) is not None:
        raise UnquotedError("is a list; give its first item as entrypoint, and the rest as args")
    return parsers.text(value)


@dataclass(frozen=True, repr=False)
class JobParams:
    """The operator's arguments of the same names, after rendering. None means that one is left out.

    It is made from whatever the user typed. Only the copy that ``validated`` returns has the declared types.
    """

    entrypoint: Annotated[str, parsed_by(_entrypoint)] | None = None
    args: Arguments | None = None
    component: Text | None = None
    component_args: Any = None
    #: Already called, if it was a function.
    app: Any = None
    script: Any = None
    each: Any = None
    allow_failures: Count | None = None

    image: Text | None = None
    num_replicas: Positive | None = None
    min_replicas: Positive | None = None
    cpu: Positive | None = None
    gpu: Count | None = None
    memMB: Megabytes | None = None
    resource: AnyResource | None = None
    mounts: Mounts | None = None
    launcher: Any = None

    name: Text | None = None
    env: Environment | None = None
    secret_env: Environment | None = None
    workspace: Text | None = None
    requirements: Any = None
    workdir: Text | None = None
    checkpoint_dir: Text | None = None
    inputs: Any = None
    outputs: Any = None
    metrics_dir: Text | None = None
    helper_roles: Names | None = None
    max_restarts: Count | None = None
    restart_policy: Policy | None = None
    recovery: Any = None
    failure_rules: FailureRules | None = None

    #: The names of the arguments that came from ``default_args``.
    defaulted: frozenset[str] = frozenset()

    def has(self, name: str) -> bool:
        value = getattr(self, name)
        if name == "each":  # An empty list says that there is nothing to do.
            return value is not None
        return not parsers.is_blank(value) and not (isinstance(value, (list, tuple)) and not value)

    def set_explicitly(self, name: str) -> bool:
        """Return whether the task itself gave this argument, and not ``default_args``."""
        return self.has(name) and name not in self.defaulted

    def validated(self, default_component: str | None = None) -> JobParams:
        """Return a copy with parsed values, of which exactly one says what to run. Raise ``InvalidJob`` for bad ones.

        Blank arguments are dropped, and so are those of ``default_args`` that do not go with the task's own.
        """
        form = self._run_argument(default_component)
        dropped = {name for other, names in _FORMS.items() for name in (other, *names)} - {form, *_FORMS[form]}
        if self.set_explicitly("resource"):
            dropped |= self.defaulted.intersection(SIZES)
        # A program's argument may well be a space, or the word None.
        values = {name: value for name, value in vars(self).items() if self.has(name) or name.endswith("args")}
        values = {"component": default_component, **values}
        params: JobParams = validate(JobParams, {name: values[name] for name in values if name not in dropped})
        return params

    def _run_argument(self, default_component: str | None) -> str:
        """Return the name of the argument that says what to run."""
        given = list(filter(self.set_explicitly, _FORMS)) or list(filter(self.has, _FORMS))
        if len(given) > 1:
            raise InvalidJob(f"{' and '.join(given)} each say what to run; give one of them")
        # One that is there but empty came from a template or a task that gave nothing.
        empty = [form for form in _FORMS if getattr(self, form) is not None]
        if not given and empty:
            raise InvalidJob(f"{empty[0]}={getattr(self, empty[0])!r} is empty; say what to run")
        if not given and not default_component:
            raise InvalidJob("there is nothing to run; give one of entrypoint, component, app and script")
        form = given[0] if given else "component"
        if self.set_explicitly("helper_roles") and "helper_roles" not in _FORMS[form]:
            raise InvalidJob(f"helper_roles needs several roles, and {form} makes one; describe the job with app")
        instead = {"component": "component_args", "app": "the app's roles", "script": "the script"}.get(form, "args")
        for other, names in _FORMS.items():
            for name in names:
                if name not in _FORMS[form] and self.set_explicitly(name):
                    remedy = "name the program as entrypoint" if name == "each" else f"say it in {instead}"
                    raise InvalidJob(f"{name} goes with {other}, not with {form}; {remedy}")
        return form
