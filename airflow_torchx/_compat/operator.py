"""Overrides the private methods in which Airflow renders an operator's arguments and finds their XComArgs."""

from collections.abc import Iterable
from typing import Any

import jinja2
from airflow.sdk import BaseOperator, Context, XComArg
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions.mappedoperator import MappedOperator, OperatorPartial

__all__ = ["ResolveMixin", "SelfRenderingOperator"]


class _Partial(OperatorPartial):
    def _expand(self, expand_input: Any, *, strict: bool) -> MappedOperator:
        mapped = super()._expand(expand_input, strict=strict)
        # The operator's __init__ only runs on the worker, and that is also when Airflow applies its default_args.
        scope = mapped.task_group
        given = {**getattr(mapped.dag, "default_args", {}), **getattr(scope, "default_args", {}), **self.kwargs}
        fields = [given.get(name) for name in mapped.template_fields]
        operator: Any = self.operator_class
        XComArg.apply_upstream_relationship(mapped, operator._references([fields, expand_input.value]))
        return mapped


class SelfRenderingOperator(BaseOperator):
    """An operator that renders its template fields itself, mapped or not. A subclass defines the first two methods."""

    @staticmethod
    def _references(value: object) -> list[ResolveMixin]:
        """Return the XComArgs in a value. The tasks that produce them become upstream of this one."""
        raise NotImplementedError

    def _render_fields(
        self, parent: Any, names: Iterable[str], context: Context, jinja_env: jinja2.Environment, resolved: set[int]
    ) -> None:
        """Render the named attributes of ``parent``. ``resolved`` holds the ids of values that came from XCom."""
        raise NotImplementedError

    @classmethod
    def partial(cls, **kwargs: Any) -> OperatorPartial:
        plain = super().partial(**kwargs)
        plain._expand_called = True  # Otherwise Airflow warns that it was never mapped.
        return _Partial(operator_class=cls, kwargs=plain.kwargs, params=plain.params)

    def _set_xcomargs_dependencies(self) -> None:
        for name in self.template_fields:
            self._set_xcomargs_dependency(name, getattr(self, name, None))

    def _set_xcomargs_dependency(self, field: str, newvalue: Any) -> None:
        super()._set_xcomargs_dependency(field, self._references(newvalue))

    def _do_render_template_fields(
        self,
        parent: Any,
        template_fields: Iterable[str],
        context: Context,
        jinja_env: jinja2.Environment,
        seen_oids: set[int],
    ) -> None:
        self._render_fields(parent, template_fields, context, jinja_env, seen_oids)
