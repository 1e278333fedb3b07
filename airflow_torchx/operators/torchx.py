"""The operator that runs one job."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from datetime import timedelta
from functools import partial
from os import PathLike
from typing import Any, TypeAlias

from airflow.sdk import Context, XComArg
from torchx.specs import AppDef

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.hooks.storage import open_address
from airflow_torchx.hooks.torchx import JOB_ARGUMENTS
from airflow_torchx.launchers.base import Launcher
from airflow_torchx.models import parsers
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.recovery import Recovery, read_recovery
from airflow_torchx.models.staging import read_inputs, read_outputs
from airflow_torchx.spec import JobParams, build_spec
from airflow_torchx.spec.fallbacks import Fallback, read_fallbacks
from airflow_torchx.task.interface import Settings
from airflow_torchx.worker.base_operator import POLL_INTERVAL, TorchXBaseOperator
from airflow_torchx.worker.lineage import datasets_of
from airflow_torchx.worker.masked_value import unmasked
from airflow_torchx.worker.task_context import with_task_context

#: What any argument may also be: a template, or another task's output.
Late: TypeAlias = str | XComArg | None

_RESOURCES = "Airflow's resources= does not size a TorchX job; use cpu, gpu and memMB, or a named resource="


class TorchXOperator(TorchXBaseOperator):
    """Run one job on a cluster, exactly once, and report how it ended.

    Give one of ``entrypoint``, ``component``, ``app`` and ``script``. All that describes the job is templated.

    :param torchx_conn_id: The cluster. By default ``torchx_default``, else as ``.torchxconfig`` says, else this host.
    :param scheduler: ``local``, ``slurm``, ``lsf``, ``ray``, or one of TorchX's own. By default the connection's.
    :param cfg: Scheduler options, laid over the connection's.
    :param entrypoint: The program that each replica runs, with no shell in between.
    :param args: The arguments of ``entrypoint`` or ``script``.
    :param component: A TorchX component, such as ``"dist.ddp"`` or ``"file.py:function"``.
    :param component_args: A list as for ``torchx run``, or a dict of keywords.
    :param app: An ``AppDef``, the same as plain dicts, or a function of the context that returns one.
    :param script: An existing batch script.
    :param each: A list of JSON values. The command runs once for each, as ``${item}``, on the next free replica.
    :param allow_failures: How many items, or elements of an array, may fail without failing the task. By default none.
    :param image: The container image of ``entrypoint``.
    :param num_replicas: How many times ``entrypoint`` runs side by side.
    :param min_replicas: The fewest with which the job goes on; with ``HOT_SPARE``, the number that run.
    :param cpu: Per replica.
    :param gpu: Per replica.
    :param memMB: Per replica: ``4096``, or ``"16G"``.
    :param resource: A named resource, in place of those three.
    :param mounts: What the container sees of the host.
    :param launcher: What starts ``entrypoint``, such as ``Torchrun(nproc_per_node=8)`` or ``"torchrun"``.
    :param name: The job's name in the scheduler. By default the task id.
    :param env: Variables, laid over the connection's.
    :param secret_env: Variables whose values are redacted from every log.
    :param workspace: A folder of which the job gets a snapshot to start in.
    :param requirements: Packages to install: a list, or a requirements.txt, pyproject.toml or uv.lock.
    :param workdir: A folder on the cluster to start in.
    :param checkpoint_dir: By default a folder that is kept across resubmits and retries, and new after a clear.
    :param metrics_dir: Where the job writes TensorBoard files, if not in its checkpoint or working folder.
    :param helper_roles: Roles that serve the others, and are stopped when those have ended.
    :param inputs: Files or folders to bring to the cluster, as ``{name: address}``. Each is at ``${inputs.NAME}``.
    :param outputs: Where to copy each ``${outputs.NAME}`` after success, as ``{name: address}``.
    :param max_restarts: Restarts within the allocation.
    :param restart_policy: ``APPLICATION``, ``REPLICA`` or ``HOT_SPARE``.
    :param recovery: Which of the cluster's faults lead to a new job within the same try.
    :param failure_rules: Dicts that give a ``kind`` to an ``exit_code`` or to a ``pattern`` in the last output.
    :param queue_timeout: Withdraw a job that has not started after this long, and go to the next of ``fallbacks``.
    :param fallbacks: Dicts that each override the connection, ``cfg`` or size, for a job that is late to start or
        whose cluster cannot be reached.
    :param deferrable: Wait in the triggerer. By default Airflow's ``default_deferrable``.
    :param wait_for_completion: If False, succeed as soon as the job is queued.
    :param poll_interval: The longest pause between polls; they start quicker.
    :param xcom_log_lines: How many of each replica's last lines go into ``logs``.
    :param dryrun: Log and return the request, and submit nothing.
    """

    template_fields: Sequence[str] = (
        *JOB_ARGUMENTS,
        *TorchXBaseOperator.template_fields,
        "queue_timeout",
        "fallbacks",
        "dryrun",
    )

    recovery: Recovery | Mapping[str, Any] | Late
    inputs: Mapping[str, Any] | Late
    outputs: Mapping[str, Any] | Late

    _given: frozenset[str]

    def __new__(cls, *args: Any, **kwargs: Any) -> TorchXOperator:
        """Record which arguments the task itself gives, as Airflow adds ``default_args`` before ``__init__``."""
        operator = super().__new__(cls)
        object.__setattr__(operator, "_given", frozenset(kwargs))
        return operator

    def __init__(
        self,
        *,
        torchx_conn_id: str | None = None,
        scheduler: str | None = None,
        cfg: Mapping[str, Any] | None = None,
        entrypoint: PathLike[str] | Late = None,
        args: Sequence[Any] | Late = None,
        component: Late = None,
        component_args: Sequence[Any] | Mapping[str, Any] | Late = None,
        app: AppDef | Mapping[str, Any] | Callable[[Context], Any] | Late = None,
        script: PathLike[str] | Late = None,
        each: Sequence[Any] | Late = None,
        allow_failures: int | Late = None,
        image: Late = None,
        num_replicas: int | Late = None,
        min_replicas: int | Late = None,
        cpu: int | Late = None,
        gpu: int | Late = None,
        memMB: int | Late = None,
        resource: Late = None,
        mounts: Sequence[Any] | Late = None,
        launcher: Launcher | Late = None,
        name: Late = None,
        env: Mapping[str, Any] | Late = None,
        secret_env: Mapping[str, Any] | Late = None,
        workspace: PathLike[str] | Late = None,
        requirements: Sequence[Any] | PathLike[str] | Late = None,
        workdir: PathLike[str] | Late = None,
        checkpoint_dir: PathLike[str] | Late = None,
        metrics_dir: PathLike[str] | Late = None,
        helper_roles: Sequence[str] | Late = None,
        inputs: Mapping[str, Any] | Late = None,
        outputs: Mapping[str, Any] | Late = None,
        max_restarts: int | Late = None,
        restart_policy: Late = None,
        recovery: Recovery | Mapping[str, Any] | Late = None,
        failure_rules: Sequence[Mapping[str, Any]] | Late = None,
        queue_timeout: float | timedelta | Late = None,
        fallbacks: Sequence[Mapping[str, Any]] | Late = None,
        deferrable: bool | None = None,
        wait_for_completion: bool = True,
        poll_interval: float | timedelta = POLL_INTERVAL,
        xcom_log_lines: int = 100,
        dryrun: bool | Late = False,
        multiple_outputs: bool = True,
        **kwargs: Any,
    ) -> None:
        given = locals()
        if kwargs.get("resources"):
            warnings.warn(_RESOURCES, UserWarning, stacklevel=2)
        super().__init__(multiple_outputs=multiple_outputs, **kwargs)
        for field in JOB_ARGUMENTS:
            setattr(self, field, given[field])
        self._has_each = each is not None
        defaults = kwargs.get("default_args") or {}
        self._defaulted = frozenset(name for name in JOB_ARGUMENTS if defaults.get(name) is given[name]) - self._given
        self.torchx_conn_id, self.scheduler, self.cfg = torchx_conn_id, scheduler, cfg
        self.deferrable, self.wait_for_completion, self.poll_interval = deferrable, wait_for_completion, poll_interval
        self.queue_timeout, self.fallbacks = queue_timeout, fallbacks
        self.xcom_log_lines, self.dryrun = xcom_log_lines, dryrun

    def execute(self, context: Context) -> Any:
        if self.resources:
            self.log.warning(_RESOURCES)
        return self._run(context)

    def get_openlineage_facets_on_start(self) -> Any:
        """Return the inputs and the outputs as datasets. The OpenLineage provider calls this, also at the end."""
        inputs = read_inputs(unmasked(self.inputs), self._folder).values()
        outputs = read_outputs(unmasked(self.outputs), self._folder).values()
        return datasets_of(self, inputs, [output.address for output in outputs])

    def _run(self, context: Context, event: Mapping[str, Any] | None = None) -> Any:
        return self._runner(context, event).run(partial(self._build, context))

    def _build(self, context: Context, cluster: Cluster, fallback: Fallback) -> JobSpec:
        spec = build_spec(
            fallback.resized(self._job_params(context)),
            cluster,
            folder=self._folder,
            default_name=self.task_id,
            open_address=open_address,
        )
        return with_task_context(spec, context, cluster)

    def _job_params(self, context: Context) -> JobParams:
        """Return what to run. A subclass that makes its own command overrides this."""
        values = {field: unmasked(getattr(self, field)) for field in JOB_ARGUMENTS}
        if self._has_each and values["each"] is None:
            raise InvalidJob("each is None; have the task that it comes from return a list, or [] for no items")
        if callable(values["app"]):
            values["app"] = values["app"](context)
        return JobParams(**values, defaulted=self._defaulted)

    def _settings(self) -> Settings:
        settings = super()._settings()
        settings = settings._replace(
            dryrun=parsers.parse("dryrun", self.dryrun, parsers.boolean),
            wait_for_completion=parsers.parse("wait_for_completion", self.wait_for_completion, parsers.boolean),
            recovery=read_recovery(self.recovery),
            outputs=read_outputs(unmasked(self.outputs), self._folder),
            fallbacks=read_fallbacks(unmasked(self.fallbacks)),
        )
        if parsers.is_blank(self.queue_timeout):
            return settings
        if not settings.wait_for_completion:
            raise InvalidJob("queue_timeout needs a task that watches its job; drop it, or wait_for_completion=False")
        return settings._replace(queue_timeout=parsers.parse("queue_timeout", self.queue_timeout, parsers.seconds))
