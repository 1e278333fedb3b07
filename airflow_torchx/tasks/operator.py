"""An operator whose arguments are rendered by ``templating``, mapped or not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

import jinja2
from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial
from airflow.sdk.log import mask_secret

from airflow_torchx.tasks.instance import InvalidJob
from airflow_torchx.tasks.templating import TooDeep, references, rendered
from airflow_torchx.tasks.veil import veiled

if TYPE_CHECKING:
    from airflow.sdk import Context

#: Airflow calls a function in a template field to get the value. Here the function is the value.
_TAKE_FUNCTIONS = ("app", "component", "op_args", "op_kwargs")


class _Partial(OperatorPartial):
    def _expand(self, expand_input: Any, *, strict: bool) -> MappedOperator:
        mapped = super()._expand(expand_input, strict=strict)
        # The operator's __init__ only runs on the worker, and that is also when Airflow applies its default_args.
        scope = mapped.task_group
        given = {**getattr(mapped.dag, "default_args", {}), **getattr(scope, "default_args", {}), **self.kwargs}
        fields = [given.get(name) for name in mapped.template_fields]
        XComArg.apply_upstream_relationship(mapped, references([fields, expand_input.value]))
        return mapped


class TemplatedOperator(BaseOperator):
    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        plain = super().partial(**kwargs)
        plain._expand_called = True  # Or it warns that it was never mapped.
        return _Partial(operator_class=cls, kwargs=plain.kwargs, params=plain.params)

    def _set_xcomargs_dependencies(self) -> None:
        for name in self.template_fields:
            self._set_xcomargs_dependency(name, getattr(self, name, None))

    def _set_xcomargs_dependency(self, field: str, newvalue: Any) -> None:
        super()._set_xcomargs_dependency(field, references(newvalue))

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        """Airflow's one step that mapped and unmapped tasks share. ``seen_oids`` are values that came from XCom."""
        for name in template_fields:
            value = getattr(parent, name)
            try:
                if isinstance(value, FunctionType) and name not in _TAKE_FUNCTIONS:
                    value = value(context=context, jinja_env=jinja_env)
                elif id(value) not in seen_oids:
                    value = rendered(value, context, jinja_env)
            except TooDeep as error:
                raise InvalidJob(f"{name} {error}") from None
            except jinja2.TemplateError as error:
                remedy = "Fix the template, or wrap text that is not one in airflow.sdk.literal()"
                raise InvalidJob(f"{name} holds a template that cannot be rendered: {error}. {remedy}") from None
            if name == "secret_env" and isinstance(value, Mapping):
                # Now, as the same value may be in another field, and Airflow stores them all before `execute`.
                mask_secret([str(secret) for secret in value.values()])
            setattr(parent, name, veiled(name, value))
