"""Logging in: whom we trust, what we show, and what each failure means."""

from __future__ import annotations

import asyncio
import base64
import os
from typing import Any

import asyncssh

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.transport.refusal import LoginRefused
from airflow_torchx.transport.ssh.settings import Host

_KNOWN_HOSTS = ("~/.ssh/known_hosts", "/etc/ssh/ssh_known_hosts")
# After the types of the keys that we know. A host that has none of those then shows a key, and does not just hang up.
_OTHER_KEY_TYPES = "+ssh-ed25519,ecdsa-sha2-nistp???,rsa-sha2-???"


class NotAuthenticated(LoginRefused):
    """Too many of these get an account locked, or a worker banned."""


async def log_in(host: Host) -> list[asyncssh.SSHClientConnection]:
    """Return a connection for each jump host, and last the host's own."""
    hops = await log_in(host.via) if host.via else []
    try:
        return [*hops, await _connect(host, hops[-1] if hops else None)]
    except BaseException:
        for hop in reversed(hops):
            hop.abort()
        raise


async def _connect(host: Host, tunnel: asyncssh.SSHClientConnection | None) -> asyncssh.SSHClientConnection:
    doorman = _Doorman(host)
    try:
        return await asyncssh.connect(
            host.name,
            host.port or (),
            username=host.login or (),
            tunnel=tunnel or (),
            client_factory=lambda: doorman,
            known_hosts=None if host.no_host_key_check else doorman.look_up,
            server_host_key_algs=_OTHER_KEY_TYPES,
            compression_algs=["zlib@openssh.com", "none"] if host.compress else ["none", "zlib@openssh.com"],
            connect_timeout=host.conn_timeout,
            keepalive_interval=host.keepalive_interval,
            keepalive_count_max=3,
            agent_forwarding=False,
            **_credentials(host),
        )
    except asyncssh.HostKeyNotVerifiable as error:
        raise LoginRefused(doorman.objection(error)) from None
    except asyncssh.PermissionDenied:
        raise _not_authenticated(host) from None
    except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
        if "Too many authentication failures" in str(error):
            raise _not_authenticated(host) from None
        if "No matching host key" in str(error):  # Since 2.25, asyncssh asks only for the types that we know.
            raise LoginRefused(doorman.objection(error)) from None
        why = str(error) or f"no answer in {host.conn_timeout:g} s"
        raise ClusterUnreachable(f"SSH to {host} failed: {why}") from None
    except ValueError as error:
        raise LoginRefused(f"SSH to {host} cannot be set up: {error}; check the worker's ~/.ssh") from None


def _credentials(host: Host) -> dict[str, Any]:
    passphrase = host.private_key_passphrase
    keys: list[Any] = []
    try:
        if host.key_file:
            source = f"key_file={host.key_file!r}"
            keys += asyncssh.load_keypairs(os.path.expanduser(host.key_file), passphrase)
        if host.private_key:
            source = "private_key"
            keys.append(asyncssh.import_private_key(host.private_key.replace("\\n", "\n"), passphrase))
    except (OSError, ValueError) as error:
        remedy = "give a private key that this host can read, and private_key_passphrase if it has one"
        raise LoginRefused(f"the connection's {source} cannot be used ({error}); {remedy}") from None
    if keys or not host.look_for_keys:  # Each key of an agent would use up one of the few tries that a server gives.
        return {"password": host.password, "client_keys": keys or None, "agent_path": None}
    order = ("password", "keyboard-interactive", "publickey") if host.password else ()
    return {"password": host.password, "passphrase": passphrase, "preferred_auth": order}


def _not_authenticated(host: Host) -> NotAuthenticated:
    given = {"password": host.password, "key_file": host.key_file, "private_key": host.private_key}
    shown = " and ".join(name for name, value in given.items() if value)
    if shown:
        return NotAuthenticated(f"{host} refused the connection's {shown}; check that, and the login")
    remedy = "give the connection a password, key_file or private_key"
    return NotAuthenticated(f"{host} took no key from an agent or from ~/.ssh; {remedy}")


class _Doorman(asyncssh.SSHClient):
    """Knows which keys a host may have, and notes the one that it showed instead."""

    def __init__(self, host: Host) -> None:
        self._host = host
        self._source, self._known_hosts = (
            ("known_hosts", asyncssh.SSHKnownHosts()) if host.no_host_key_check else _trusted(host)
        )
        self._listed = False
        self._stranger: asyncssh.SSHKey | None = None

    def look_up(self, name: str, address: str, port: int | None) -> Any:
        keys, authorities, revoked, *_ = self._known_hosts.match(name, address, port)
        self._listed = bool(keys)
        return keys, authorities, revoked

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._stranger = key
        return False

    def objection(self, error: Exception) -> str:
        key = f"{self._stranger.get_algorithm()} {self._stranger.get_fingerprint()}" if self._stranger else "its type"
        if self._listed and (self._stranger or isinstance(error, asyncssh.KeyExchangeFailed)):
            remedy = "someone may be posing as the host, so ask the site before you replace it"
            return f"the host key of {self._host} has changed: {key} is not the one in {self._source}; {remedy}"
        if not self._stranger:
            return f"the host key of {self._host} cannot be trusted ({error}); check {self._source}"
        line = " ".join(self._stranger.export_public_key().decode().split()[:2])
        remedy = f'if the site confirms it, add it there, or set the extra host_key to "{line}"'
        return f"the host key of {self._host} is unknown: {key} is not in {self._source}; {remedy}"


def _trusted(host: Host) -> tuple[str, asyncssh.SSHKnownHosts]:
    """Return where the trusted keys come from, for messages, and those keys."""
    if host.host_key:
        return "the connection's host_key", asyncssh.import_known_hosts(f"* {_public_key(host.host_key)}\n")
    given = host.known_hosts
    try:
        if given and " AAAA" in given:
            return "the connection's known_hosts", asyncssh.import_known_hosts(given.replace("\\n", "\n"))
        paths = [path for path in map(os.path.expanduser, [given] if given else _KNOWN_HOSTS) if given or _there(path)]
        return given or _KNOWN_HOSTS[0], asyncssh.read_known_hosts(paths)
    except (OSError, ValueError) as error:
        raise LoginRefused(f"known_hosts cannot be read ({error}); give a file's path, or its lines") from None


def _there(path: str) -> bool:
    return os.access(path, os.R_OK)


def _public_key(text: str) -> str:
    """Read a key in base64, alone or as it stands in a .pub file or in known_hosts."""
    try:
        encoded = next(word for word in text.split() if word.startswith("AAAA"))
        blob = base64.b64decode(encoded)
        line = f"{blob[4 : 4 + blob[3]].decode()} {encoded}"  # The key starts with the name of its type.
        asyncssh.import_public_key(line)
    except (StopIteration, ValueError, IndexError):
        raise LoginRefused('the connection\'s host_key is not a public key; write "ssh-ed25519 AAAA..."') from None
    return line
