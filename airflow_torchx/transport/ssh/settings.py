"""Reads the hosts to log in to from a connection, whose fields and extras are named as in Airflow's SSH connection."""

from __future__ import annotations

import difflib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.cluster import Endpoint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Host:
    name: str
    #: A port or login of None is taken from ``~/.ssh/config``.
    port: int | None = None
    login: str | None = None
    password: str | None = field(default=None, repr=False)
    key_file: str | None = None
    private_key: str | None = field(default=None, repr=False)
    certificate: str | None = field(default=None, repr=False)
    #: The passphrases to try on a key: ``private_key_passphrase``, then the password. They stay on the worker.
    passphrases: tuple[str, ...] = field(default=(), repr=False)
    look_for_keys: bool = True
    host_key: str | None = None
    known_hosts: str | None = None
    no_host_key_check: bool = False
    compress: bool = False
    conn_timeout: float = 30
    #: None is no limit.
    cmd_timeout: float | None = 180
    keepalive_interval: float = 15
    #: The jump host through which this one is reached.
    via: Host | None = None
    is_jump_host: bool = False
    #: The client that takes the place of the built-in one, with its arguments. They may hold a secret.
    ssh_command: tuple[str, ...] = field(default=(), repr=False)

    def __str__(self) -> str:
        name = f"[{self.name}]" if ":" in self.name else self.name
        address = f"{self.login + '@' if self.login else ''}{name}{f':{self.port}' if self.port else ''}"
        return f"the jump host {address}" if self.is_jump_host else address


_TEXTS = ("key_file", "private_key", "certificate", "private_key_passphrase", "host_key", "known_hosts")
_PARSERS: dict[str, Callable[[object], object]] = {
    **dict.fromkeys(_TEXTS, str),
    **dict.fromkeys(("look_for_keys", "no_host_key_check", "compress"), parsers.boolean),
    "conn_timeout": parsers.seconds,
    # As in Airflow's SSH connection, 0 turns these off.
    "cmd_timeout": lambda value: parsers.number(value) or None,
    "keepalive_interval": parsers.number,
}


def login_node(endpoint: Endpoint) -> Host:
    """Read a connection, or raise ``InvalidJob``."""
    if endpoint.extra.get("ssh_command"):
        return _behind_command(endpoint)
    extra = dict(endpoint.extra)
    jumps = extra.pop("jump_hosts", None) or []
    fields = {"host": endpoint.host, "port": endpoint.port, "login": endpoint.login, "password": endpoint.password}
    target = _read({**extra, **fields}, Host(""))
    # The login node's password is sent to no other host, and its pinned key fits no other.
    return _through(target, jumps, replace(target, port=None, password=None, host_key=None))


def with_proxy_jump(host: Host, jumps: str) -> Host:
    """Return the host behind its ``ProxyJump``. As under OpenSSH, those hosts' settings come from ~/.ssh/config."""
    return _through(host, jumps, Host("", passphrases=host.passphrases, conn_timeout=host.conn_timeout))


def _behind_command(endpoint: Endpoint) -> Host:
    extra = {key: value for key, value in endpoint.extra.items() if value not in (None, "")}
    command = parsers.parse(
        "the connection's ssh_command", extra.pop("ssh_command"), collection_parsers.words, secret=True
    )
    if not command or any("\0" in word for word in command):
        raise InvalidJob('the connection\'s ssh_command is no command; write, say, "ssh login.example.org"')
    limit = extra.pop("cmd_timeout", Host.cmd_timeout)
    fields = {"port": endpoint.port, "login": endpoint.login, "password": endpoint.password}
    if unused := [*extra, *(name for name, value in fields.items() if value)]:
        log.warning("With ssh_command, SSH does not use the connection's %s", ", ".join(unused))
    host = _read({"host": endpoint.host or "unnamed", "cmd_timeout": limit}, Host("", ssh_command=command))
    return host if endpoint.host else replace(host, name="the host of ssh_command")


def _through(target: Host, jumps: object, defaults: Host) -> Host:
    via = None
    for jump in jumps.split(",") if isinstance(jumps, str) else jumps if isinstance(jumps, list) else [jumps]:
        fields = jump if isinstance(jump, Mapping) else {"host": jump}
        via = replace(_read(fields, defaults), via=via, is_jump_host=True)
    return replace(target, via=via)


def _read(fields: Mapping[str, Any], defaults: Host) -> Host:
    given = {key: value for key, value in fields.items() if value not in (None, "")}  # A form sends its empty fields.
    name, port, login = parsers.parse("the SSH host", given.pop("host", ""), _address)
    values: dict[str, Any] = {"name": name, "login": str(given.pop("login", login or defaults.login or "")) or None}
    values["port"] = parsers.parse("the SSH port", given.pop("port"), _port) if "port" in given else port
    values["password"] = str(given.pop("password", "")) or None
    for key, value in given.items():
        if key in _PARSERS:
            values[key] = parsers.parse(f"the connection's {key}", value, _PARSERS[key])
        else:
            guesses = difflib.get_close_matches(key, [*_PARSERS, "jump_hosts", "ssh_command"], n=1)
            log.warning("SSH does not use the extra %r%s", key, f"; did you mean {guesses[0]!r}?" if guesses else "")
    passphrases = (values.pop("private_key_passphrase", None), values["password"], *defaults.passphrases)
    values["passphrases"] = tuple(filter(None, passphrases))
    if "private_key" in values:
        values.setdefault("certificate", None)  # The login node's certificate fits no jump host's own key.
    elif "certificate" in values:
        raise InvalidJob("the connection has a certificate but no private_key; beside a key_file, use NAME-cert.pub")
    if values.get("no_host_key_check") and "host_key" in values:
        raise InvalidJob("the connection has both host_key and no_host_key_check; remove one of them")
    return replace(defaults, **values)


def _address(value: object) -> tuple[str, int | None, str | None]:
    text = str(value).strip().removeprefix("ssh://")
    if text.count(":") > 1 and "[" not in text and "@" not in text:  # A bare IPv6 address.
        return text, None, None
    wrong = ValueError("is not a host; write `host`, or `user@host:port`")
    try:
        parts = urlsplit(f"//{text}")
        port = parts.port
    except ValueError:
        raise wrong from None
    if parts.password:
        raise InvalidJob("the SSH host holds a password; put that in the connection's own field")
    if not isinstance(value, str) or not parts.hostname or parts.netloc != text or len(text.split()) > 1:
        raise wrong
    # urlsplit lowers the name, and an alias in ~/.ssh/config is matched as it is written.
    start = text.lower().rindex(parts.hostname, 0, text.rindex(":") if port else None)
    return text[start : start + len(parts.hostname)], port, parts.username


def _port(value: object) -> int:
    if not (str(value).isdecimal() and 0 < int(str(value)) < 1 << 16):
        raise ValueError("is not a port; write a number from 1 to 65535")
    return int(str(value))
