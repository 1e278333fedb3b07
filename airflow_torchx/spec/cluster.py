"""Chooses the scheduler, and merges its options: the task's win over the connection's and ``.torchxconfig``'s."""

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from airflow_torchx.backends import NATIVE_SCHEDULERS, canonical_name, scheduler_client_type
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.cluster import DEFAULT_JOB_ROOT, Cluster
from airflow_torchx.models.options import Options, plain_key
from airflow_torchx.models.validation import AnyDict, Text, validate
from airflow_torchx.spec import implicit_local
from airflow_torchx.spec.connection import ConnectionFields, ConnectionSettings, read_connection
from airflow_torchx.spec.params import ROLE_FIELDS
from airflow_torchx.spec.torchxconfig import TorchXConfig

log = logging.getLogger(__name__)

_OVER_SSH = {"local", "slurm", "lsf"}
#: Keys that people put in ``cfg``, and the task's argument that they mean.
_TASK_ARGUMENTS = {
    **{name.lower(): name for name in (*ROLE_FIELDS, "env", "workspace", "workdir")},
    "cpus": "cpu",
    "cpus_per_task": "cpu",
    "gpus": "gpu",
    "gres": "gpu",
    "nodes": "num_replicas",
    "mem": "memMB",
    "memory": "memMB",
}


def resolve_cluster(
    connection: ConnectionFields | None, *, scheduler: object = None, cfg: object = None, folder: Path | None = None
) -> Cluster:
    """Return the cluster that a task's job goes to, or raise ``InvalidJob``. ``folder`` is the DAG file's."""
    config = TorchXConfig.find(folder)
    source = f"connection {connection.conn_id!r}" if connection else ""
    with _errors_from(source):
        settings = read_connection(connection or ConnectionFields())
    name = _scheduler(scheduler, settings, config, source)
    kind = _options_type(name)

    merged: dict[str, Any] = {}
    for path, sections in config.files.items():
        with _errors_from(f"{path}, [{name}]"):
            merged |= _checked(kind, _known_keys(kind, sections.get(name, {}), path), name)
    with _errors_from(source):
        # A connection's URI has no nesting, so its options stand beside its other extras.
        flat = {key: value for key, value in settings.endpoint.extra.items() if kind.key_for(key)}
        filled = {key: value for key, value in settings.cfg.items() if not parsers.is_blank(value)}
        connection_cfg = _checked(kind, flat, name) | _checked(kind, filled, name)
    task_cfg = validate(AnyDict, cfg, "cfg")
    is_implicitly_local = not connection and parsers.is_blank(scheduler) and not config.run_default("scheduler")
    if is_implicitly_local:
        _refuse_cluster_options(task_cfg, config)
    merged |= connection_cfg | _checked(kind, {key: each for key, each in task_cfg.items() if each is not None}, name)
    return Cluster(
        scheduler=name,
        options=kind.parse(merged),
        endpoint=settings.endpoint,
        index_root=kind.parse(connection_cfg).job_root or DEFAULT_JOB_ROOT,
        env=settings.env,
        default_resource=settings.default_resource.model_dump(exclude_unset=True),
        prices=settings.prices,
        failure_rules=settings.failure_rules,
        is_implicitly_local=is_implicitly_local,
    )


def _refuse_cluster_options(cfg: Mapping[str, Any], config: TorchXConfig) -> None:
    """Refuse an implicitly local job with an option that only means something on a cluster."""
    for key, value in cfg.items():
        if plain_key(key) in ("gpu_type", "exclusive"):  # Every scheduler takes these, but only a cluster honours them.
            for_cluster = getattr(Options.parse({key: value}), plain_key(key))
        else:
            for_cluster = not parsers.is_blank(value) and _scheduler_with(key) not in (None, "local")
        if for_cluster:
            raise implicit_local.needs_a_cluster(f'cfg["{key}"] is an option for a cluster')
    sections = {name: path for path, file in config.files.items() for name in file if name in NATIVE_SCHEDULERS}
    if sections and "local" not in sections:
        name, path = sections.popitem()
        raise implicit_local.needs_a_cluster(f"{path} has options for [{name}] and none for [local]")


def _scheduler(asked: object, settings: ConnectionSettings, config: TorchXConfig, source: str) -> str:
    own = settings.scheduler and canonical_name(settings.scheduler)
    if parsers.is_blank(asked):
        name = own or config.run_default("scheduler")
        # Defaulting to local would run a cluster's job on the worker, or on a login node.
        if not name and (settings.endpoint.remote_host or not all(map(_options_type("local").key_for, settings.cfg))):
            what = "a host" if settings.endpoint.remote_host else "a cluster's options"
            raise InvalidJob(f'{source} has {what} but no scheduler; add one to its extra: {{"scheduler": "slurm"}}')
        return canonical_name(name or "local")
    name = canonical_name(validate(Text, asked, "scheduler"))
    if own and own != name and settings.endpoint.remote_host and not {own, name} <= _OVER_SSH:
        raise InvalidJob(f"scheduler={asked!r}, but {source} is a {own} cluster; leave it out, or use another one")
    return name


def _options_type(scheduler: str) -> type[Options]:
    if scheduler in NATIVE_SCHEDULERS:
        return scheduler_client_type(scheduler).options_type
    from airflow_torchx.backends import torchx

    return torchx.options_type(scheduler)


def _checked(kind: type[Options], cfg: Mapping[str, Any], scheduler: str) -> dict[str, Any]:
    """Validate one source's options, and return them under their field names, so that sources merge key by key."""
    ours = {key: value for key, value in cfg.items() if kind.key_for(key)}
    for key in [key for key in cfg if key not in ours]:
        if argument := _TASK_ARGUMENTS.get(plain_key(key)):
            raise InvalidJob(f'cfg["{key}"] is not an option; pass {argument}= to the task')
        owner = None if plain_key(key) in kind.unsupported else _scheduler_with(key)
        if owner is None:
            raise InvalidJob(kind.unknown_key_message(key))
        log.info('Skipping cfg["%s"]: it is an option of %s, and this job goes to %s', key, owner, scheduler)
    kind.parse(ours)
    # Of two spellings, one with a value wins.
    ordered = sorted(ours.items(), key=lambda item: not parsers.is_blank(item[1]))
    return {kind.key_for(key) or key: value for key, value in ordered}


def _known_keys(kind: type[Options], section: Mapping[str, str], path: Path) -> dict[str, str]:
    """Return a section's known keys. The others only get a warning, as with ``torchx run``, which shares the file."""
    for key, value in section.items():
        if not kind.key_for(key) and not parsers.is_blank(value):
            if plain_key(key) in kind.unsupported:
                raise InvalidJob(kind.unknown_key_message(key))
            log.warning("Skipping a line of %s: %s", path, kind.unknown_key_message(key))
    return {key: value for key, value in section.items() if kind.key_for(key)}


def _scheduler_with(key: str) -> str | None:
    """Return a scheduler that has this option."""
    for name in NATIVE_SCHEDULERS:
        if _options_type(name).key_for(key):
            return name
    from airflow_torchx.backends import torchx

    return torchx.owner_of(key)


@contextmanager
def _errors_from(source: str) -> Iterator[None]:
    """Put the name of a connection or a file in front of an ``InvalidJob``'s message."""
    try:
        yield
    except InvalidJob as error:
        raise InvalidJob(f"{source}: {error}") from None
