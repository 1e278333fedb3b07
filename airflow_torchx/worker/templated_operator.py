"""An operator whose arguments are rendered by ``templating``, mapped or not."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

import jinja2
from airflow.sdk.log import mask_secret

from airflow_torchx._compat.operator import SelfRenderingOperator
from airflow_torchx.worker.airflow_task import InvalidJob
from airflow_torchx.worker.masked_value import masked
from airflow_torchx.worker.templating import TooDeep, references, rendered

if TYPE_CHECKING:
    from airflow.sdk import Context

#: Airflow calls a function in a template field to get the value. Here the function is the value.
_TAKE_FUNCTIONS = ("app", "component", "op_args", "op_kwargs")


class TemplatedOperator(SelfRenderingOperator):
    _references = staticmethod(references)

    def _render_fields(
        self, parent: Any, names: Iterable[str], context: Context, jinja_env: jinja2.Environment, resolved: set[int]
    ) -> None:
        for name in names:
            value = getattr(parent, name)
            try:
                if isinstance(value, FunctionType) and name not in _TAKE_FUNCTIONS:
                    value = value(context=context, jinja_env=jinja_env)
                elif id(value) not in resolved:
                    value = rendered(value, context, jinja_env)
            except TooDeep as error:
                raise InvalidJob(f"{name} {error}") from None
            except jinja2.TemplateError as error:
                remedy = "Fix the template, or wrap text that is not one in airflow.sdk.literal()"
                raise InvalidJob(f"{name} holds a template that cannot be rendered: {error}. {remedy}") from None
            if name == "secret_env" and isinstance(value, Mapping):
                # Now, as the same value may be in another field, and Airflow stores them all before `execute`.
                mask_secret([str(secret) for secret in value.values()])
            setattr(parent, name, masked(name, value))
