"""A connection's extras, as people write them and as Airflow's form saves them."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import structured, typed
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.models.options import plain_key
from airflow_torchx.spec import roles

_OURS = ("scheduler", "cfg", "env", "default_resource")


@dataclass(frozen=True)
class ConnectionFields:
    """An Airflow connection, for the layers that do not import Airflow."""

    conn_id: str | None = None
    host: str | None = None
    port: int | str | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    schema: str | None = None
    extra: str | Mapping[str, Any] | None = field(default=None, repr=False)


@dataclass(frozen=True)
class Settings:
    """What a connection says, parsed."""

    scheduler: str | None = None
    endpoint: Endpoint = Endpoint()  # noqa: RUF009 - it is frozen.
    cfg: Mapping[str, Any] = field(default_factory=dict, repr=False)
    env: Mapping[str, str] = field(default_factory=dict, repr=False)
    default_resource: Mapping[str, int] = field(default_factory=dict)


def read_connection(connection: ConnectionFields) -> Settings:
    extra = _extras(connection.extra)
    scheduler = extra.pop("scheduler", None)
    cfg, env, sizes = (
        typed.parse(key, extra.pop(key, None), structured.mapping, secret=True)
        for key in ("cfg", "env", "default_resource")
    )
    host, login, schema = (
        (text or "").strip() or None for text in (connection.host, connection.login, connection.schema)
    )
    port = None if typed.is_blank(connection.port) else typed.parse("port", connection.port, typed.count)
    return Settings(
        scheduler=None if scheduler is None else typed.parse("scheduler", scheduler, typed.text),
        endpoint=Endpoint(host, port or None, login, schema, connection.password or None, extra),
        cfg=cfg,
        env=roles.environment("env", {name: value for name, value in env.items() if value is not None}),
        default_resource=roles.sizes("default_resource", sizes),
    )


def _extras(text: object) -> dict[str, Any]:
    extras = {}
    for spelling, value in typed.parse("extra", text, structured.mapping, secret=True).items():
        key = spelling.strip().removeprefix("extra__torchx__")
        if typed.is_blank(value):  # The form saves every field, filled in or not.
            continue
        if plain_key(key) in _OURS:
            key = plain_key(key)
        elif near := difflib.get_close_matches(plain_key(key), _OURS, n=1, cutoff=0.66):
            # Other extras belong to the transport, so only a near miss can be told from one of those.
            raise InvalidJob(f'extra["{spelling}"] is not known; did you mean {near[0]!r}?')
        extras[key] = value
    return extras
