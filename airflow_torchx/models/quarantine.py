"""The hosts that have failed on one connection. Its tasks share the list, which is kept in an Airflow Variable."""

import re
from collections.abc import Mapping
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter

DESCRIPTION = "The hosts that TorchX tasks keep off. See and change it with `airflow torchx nodes`."
#: Seconds for which a host's count outlasts its quarantine, so that one that keeps failing comes first.
_REMEMBER = 30 * 86400
_MAX_HOSTS, _MAX_CAUSE = 500, 300
_END_OF_TIME = 1e11

_Time = Annotated[float, Field(ge=0, le=_END_OF_TIME)]
_NAME = r"^[A-Za-z0-9_.:-]+$"
_Name = Annotated[str, Field(pattern=_NAME)]


class BadHost(BaseModel):
    """How often a host has failed, and how it did so last. Times are in seconds since the epoch."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    count: int
    cause: str
    handle: str
    failed_at: _Time
    until: _Time


BadHosts = dict[_Name, BadHost]


def variable_name(conn_id: str | None, scheduler: str) -> str:
    return f"torchx_nodes.{conn_id or scheduler}"


def decode(text: str | None) -> BadHosts:
    """Read the Variable's value, or raise ``ValueError``."""
    return TypeAdapter(BadHosts).validate_json(text or "{}")


def encode(hosts: BadHosts) -> str:
    return TypeAdapter(BadHosts).dump_json(hosts, indent=2).decode()


def with_failures(hosts: BadHosts, causes: Mapping[str, str], handle: str, now: float, seconds: float) -> BadHosts:
    """Return the list with one job's failed hosts in quarantine for so long. Adding that job again changes nothing."""
    hosts = {name: host for name, host in hosts.items() if now < host.until + _REMEMBER}
    for name, cause in causes.items():
        before = hosts.get(name)
        if re.fullmatch(_NAME, name) and not (before and before.handle == handle):
            hosts[name] = BadHost(
                count=before.count + 1 if before else 1,
                cause=cause.partition("\n")[0][:_MAX_CAUSE],
                handle=handle,
                failed_at=now,
                until=min(max(now + seconds, before.until if before else 0), _END_OF_TIME),
            )
    return dict(sorted(hosts.items(), key=lambda pair: -pair[1].failed_at)[:_MAX_HOSTS])


def in_quarantine(hosts: BadHosts, now: float, seconds: float = _END_OF_TIME) -> BadHosts:
    """Return the hosts that are still held and failed within ``seconds``: the most failures first, then the latest."""
    held = [(name, host) for name, host in hosts.items() if now < min(host.until, host.failed_at + seconds)]
    return dict(sorted(held, key=lambda pair: (-pair[1].count, -pair[1].failed_at)))
