"""The operator behind ``@task.torchx``."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jinja2
from airflow.sdk import Context, literal

from airflow_torchx._compat.decorators import DecoratedOperator, TaskDecorator, task_decorator_factory
from airflow_torchx.decorators.call import Call
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks.masking import with_airflow_secrets
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.staging import check_macros
from airflow_torchx.operators import TorchXOperator
from airflow_torchx.spec import JobParams
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.worker.masked_value import unmasked

_PROGRAM_ARGUMENTS = ("entrypoint", "args", "component", "component_args", "app", "script")
#: What ``**kwargs`` gets of the context. Most of the rest only works inside Airflow.
_CONTEXT = ("ds", "ds_nodash", "ts", "run_id", "logical_date", "data_interval_start", "data_interval_end", "params")


class TorchXDecoratedOperator(DecoratedOperator, TorchXOperator):
    """Run a function as the job, on every replica, and return what it returns.

    :param python: The interpreter on the node. With ``requirements``, the environment is made from it.
    """

    custom_operator_name = "@task.torchx"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, "python", *TorchXOperator.template_fields)
    _returns_outputs = False

    def __init__(self, *, python: str = "python3", **kwargs: Any) -> None:
        if kwargs.get("each") is not None:
            kwargs["op_kwargs"] = _with_item(kwargs["python_callable"], kwargs.get("op_args"), kwargs.get("op_kwargs"))
        super().__init__(**kwargs)
        self.python = python

    def execute(self, context: Context) -> Any:
        # Airflow's decorator iterates over the arguments, which are wrapped if one of them holds env values.
        wrapped, self.op_args = self.op_args, unmasked(self.op_args)
        try:
            return super().execute(context)
        finally:
            self.op_args = wrapped

    def _job_params(self, context: Context) -> JobParams:
        params = super()._job_params(context)
        for name in _PROGRAM_ARGUMENTS:
            if params.set_explicitly(name):
                raise InvalidJob(f"{name} does not go with @task.torchx, whose function is what runs; remove it")
        self._call = Call(self.python_callable, unmasked(self.op_args), self._keywords(context), params.launcher)
        unset: dict[str, Any] = dict.fromkeys(_PROGRAM_ARGUMENTS)
        python = "python3" if params.has("requirements") else self.python
        return replace(params, **{**unset, "entrypoint": python, "launcher": self._call})

    def _build(self, context: Context, cluster: Cluster, fallback: Fallback) -> JobSpec:
        spec = super()._build(context, cluster, fallback)
        if spec.requirements and self.python != "python3":
            spec = replace(spec, requirements=replace(spec.requirements, python=str(self.python)))
        check_macros(self._call.strings, spec.inputs, spec.outputs)
        # In the job's files the arguments are JSON, where a secret that holds a quote would pass unseen.
        as_given = replace(spec, files={"arguments": "\n".join(self._call.strings)})
        return replace(spec, secrets=with_airflow_secrets(as_given).secrets)

    def _keywords(self, context: Context) -> dict[str, Any]:
        """Return the keyword arguments. As with ``@task``, a parameter named after a context key gets its value."""
        signature = inspect.signature(self.python_callable)
        by_position = signature.bind_partial(*unmasked(self.op_args)).arguments
        kinds = {parameter.kind for parameter in signature.parameters.values()}
        wanted = [*signature.parameters, *(_CONTEXT if inspect.Parameter.VAR_KEYWORD in kinds else ())]
        known: dict[str, Any] = dict(context)
        return {**{key: known[key] for key in wanted if key in known and key not in by_position}, **self.op_kwargs}

    def _run(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        outputs = super()._run(context, event)
        return outputs.get("request", outputs["result"])

    def _render_fields(
        self, parent: Any, names: Iterable[str], context: Context, jinja_env: jinja2.Environment, resolved: set[int]
    ) -> None:
        # A mapped task's arguments arrive resolved. What came from an XCom is never taken for a template.
        self.op_kwargs = {key: literal(item) if id(item) in resolved else item for key, item in self.op_kwargs.items()}
        super()._render_fields(parent, names, context, jinja_env, resolved)


def _with_item(
    function: Callable[..., Any], args: Sequence[Any] | None, keywords: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the keyword arguments. A parameter named ``item`` that the call leaves out gets the item."""
    signature = inspect.signature(function)
    wants_item = "item" in signature.parameters and "item" not in signature.bind_partial(*args or ()).arguments
    return {**({"item": "${item}"} if wants_item else {}), **(keywords or {})}


def torchx_task(
    python_callable: Callable[..., Any] | None = None, multiple_outputs: bool | None = None, **kwargs: Any
) -> TaskDecorator:
    """Run the function as a TorchX job. It takes ``TorchXOperator``'s arguments, but for those that say what runs."""
    return task_decorator_factory(
        python_callable, multiple_outputs=multiple_outputs, decorated_operator_class=TorchXDecoratedOperator, **kwargs
    )
