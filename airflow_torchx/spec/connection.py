"""Validates a connection, as people write it and as Airflow's form saves it."""

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.cluster import Endpoint
from airflow_torchx.models.failure_rules import FailureRules
from airflow_torchx.models.options import plain_key
from airflow_torchx.models.validation import AnyDict, Count, Text, parsed_by, secret, validate
from airflow_torchx.spec.roles import Environment, Sizes

#: The extras that describe the cluster. The others belong to the transport.
_SETTINGS = ("scheduler", "cfg", "env", "default_resource", "prices", "failure_rules")
_PRICES = ("cpu_hour", "gpu_hour")


@dataclass(frozen=True)
class ConnectionFields:
    """The fields of an Airflow connection, for the layers that do not import Airflow."""

    conn_id: str | None = None
    host: str | None = None
    port: int | str | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    schema: str | None = None
    extra: str | Mapping[str, Any] | None = field(default=None, repr=False)


def _without_nulls(value: object) -> dict[str, Any]:
    return {name: item for name, item in collection_parsers.mapping(value).items() if item is not None}


def _prices(value: object) -> dict[str, float]:
    prices = {plain_key(name): price for name, price in _without_nulls(value).items()}
    for name in prices.keys() - set(_PRICES):
        raise ValueError(f"has the unknown key {name!r}; {parsers.suggestion(name, _PRICES)}")
    return {name: parsers.parse(f'prices["{name}"]', price, parsers.number) for name, price in prices.items()}


class ConnectionSettings(BaseModel, defer_build=True):
    """A connection's validated content."""

    endpoint: Endpoint
    scheduler: Text | None = None
    cfg: AnyDict = Field({}, repr=False)
    env: Annotated[Environment, BeforeValidator(secret(_without_nulls))] = Field({}, repr=False)
    default_resource: Sizes = Field(default_factory=Sizes)
    prices: Annotated[dict[str, float], parsed_by(_prices)] = {}
    failure_rules: FailureRules = ()


def read_connection(connection: ConnectionFields) -> ConnectionSettings:
    """Validate a connection, or raise ``InvalidJob``."""
    extra = _extras(connection.extra)
    values = {key: extra.pop(key) for key in _SETTINGS if key in extra}
    texts = (connection.host, connection.login, connection.schema)
    host, login, schema = ((text or "").strip() or None for text in texts)
    port = None if parsers.is_blank(connection.port) else validate(Count, connection.port, "port")
    values["endpoint"] = Endpoint(host, port or None, login, schema, connection.password or None, extra)
    settings: ConnectionSettings = validate(ConnectionSettings, values)
    return settings


def _extras(text: object) -> dict[str, Any]:
    extras = {}
    for spelling, value in validate(AnyDict, text, "extra").items():
        key = spelling.strip().removeprefix("extra__torchx__")
        if parsers.is_blank(value):  # The form saves every field, filled in or not.
            continue
        if plain_key(key) in _SETTINGS:
            key = plain_key(key)
        elif near := difflib.get_close_matches(plain_key(key), _SETTINGS, n=1, cutoff=0.66):
            # Only a near miss can be told from one of the transport's extras.
            raise InvalidJob(f'extra["{spelling}"] is not known; did you mean {near[0]!r}?')
        extras[key] = value
    return extras
