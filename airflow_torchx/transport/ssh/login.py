"""Logs in with the built-in SSH client: passes jump hosts, checks host keys, and explains failures."""

from __future__ import annotations

import asyncio
import base64
import getpass
import os
import re
from typing import Any

import asyncssh

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.transport.errors import LoginRefused
from airflow_torchx.transport.ssh.credentials import PasswordClient, key_options
from airflow_torchx.transport.ssh.settings import Host, with_proxy_jump

_KNOWN_HOSTS = {"UserKnownHostsFile": ["~/.ssh/known_hosts"], "GlobalKnownHostsFile": ["/etc/ssh/ssh_known_hosts"]}
# Offered after the types of the known keys, so that a host with none of those presents a key and does not just hang up.
_OTHER_KEY_TYPES = "+ssh-ed25519,ecdsa-sha2-nistp???,rsa-sha2-???"
#: Offered first, unless ~/.ssh/config names ciphers. In Python they are much quicker than ChaCha20, the usual choice.
_FAST_CIPHERS = "^aes256-gcm@openssh.com,aes128-gcm@openssh.com"


async def log_in(host: Host, behind: tuple[str, ...] = ()) -> list[asyncssh.SSHClientConnection]:
    """Return a connection for each jump host, and last the host's own.

    :param behind: The hosts whose ``ProxyJump`` has led to this one.
    """
    configured = _configured(host)
    # asyncssh would pass these itself, but could not report at which host it had failed.
    if not host.via and isinstance(configured.tunnel, str):
        if host.name in behind:
            raise LoginRefused(f"ProxyJump in ~/.ssh/config leads from {host} back to itself; give it `ProxyJump none`")
        host, behind = with_proxy_jump(host, configured.tunnel), (*behind, host.name)
    hops = await log_in(host.via, behind) if host.via else []
    try:
        return [*hops, await _connect(host, _HostKeyClient(host, configured), hops[-1] if hops else None)]
    except BaseException:
        for hop in reversed(hops):
            hop.abort()
        raise


def _configured(host: Host) -> asyncssh.SSHClientConnectionOptions:
    """Return the host's options from the worker's ~/.ssh/config."""
    try:
        return asyncssh.SSHClientConnectionOptions(
            host=host.name, port=host.port or (), username=host.login or (), config=(), client_keys=None
        )
    except (OSError, ValueError) as error:
        raise _bad_setup(host, error) from None


async def _connect(
    host: Host, client: _HostKeyClient, tunnel: asyncssh.SSHClientConnection | None
) -> asyncssh.SSHClientConnection:
    try:
        return await asyncssh.connect(
            host.name,
            host.port or (),
            username=host.login or (),
            tunnel=tunnel or (),
            client_factory=lambda: client,
            known_hosts=None if host.no_host_key_check else client.trusted_keys,
            server_host_key_algs=_OTHER_KEY_TYPES,
            encryption_algs=client.ciphers or _FAST_CIPHERS,
            compression_algs=["zlib@openssh.com", "none"] if host.compress else ["none", "zlib@openssh.com"],
            connect_timeout=host.conn_timeout,
            keepalive_interval=host.keepalive_interval,
            keepalive_count_max=3,
            agent_forwarding=False,
            **key_options(host),
        )
    except asyncssh.HostKeyNotVerifiable as error:
        raise LoginRefused(client.host_key_error(error)) from None
    except asyncssh.PermissionDenied:
        raise client.refusal() from None
    except asyncssh.ChannelOpenError as error:
        if error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
            remedy = "ask the site to allow TCP forwarding there, or use the extra ssh_command"
            raise LoginRefused(f"{host.via} does not forward connections to {host}; {remedy}") from None
        raise ClusterUnreachable(f"{host.via} cannot reach {host}: {error}") from None
    except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
        if "Too many authentication failures" in str(error):
            raise client.refusal() from None
        if "No matching host key" in str(error):  # Since 2.25, asyncssh asks only for the types that we know.
            raise LoginRefused(client.host_key_error(error)) from None
        why = str(error) or f"no answer in {host.conn_timeout:g} s"
        raise ClusterUnreachable(f"SSH to {host}{f' through {host.via}' if host.via else ''} failed: {why}") from None
    except ValueError as error:
        raise _bad_setup(host, error) from None


def _bad_setup(host: Host, error: Exception) -> LoginRefused:
    return LoginRefused(f"SSH to {host} cannot be set up: {error}; check the worker's ~/.ssh")


class _HostKeyClient(PasswordClient):
    """Checks a host's key against the trusted ones, and keeps an unknown key for the error message."""

    def __init__(self, host: Host, configured: asyncssh.SSHClientConnectionOptions) -> None:
        super().__init__(host)
        self.ciphers: Any = configured.config.get("Ciphers")
        self._source, self._known_hosts = _trusted(host, configured)
        self._host_is_known = False
        self._unknown_key: asyncssh.SSHKey | None = None

    def trusted_keys(self, name: str, address: str, port: int | None) -> Any:
        keys, authorities, revoked, *_ = self._known_hosts.match(name, address, port)
        self._host_is_known = bool(keys)
        return keys, authorities, revoked

    def validate_host_public_key(self, host: str, addr: str, port: int, key: asyncssh.SSHKey) -> bool:
        self._unknown_key = key
        return False

    def host_key_error(self, error: Exception) -> str:
        unknown = self._unknown_key
        key = f"{unknown.get_algorithm()} {unknown.get_fingerprint()}" if unknown else "its type"
        if self._host_is_known and (unknown or isinstance(error, asyncssh.KeyExchangeFailed)):
            remedy = "someone may be posing as the host, so ask the site before you replace it"
            return f"the host key of {self._host} has changed: {key} is not the one in {self._source}; {remedy}"
        if not unknown:
            return f"the host key of {self._host} cannot be trusted ({error}); check {self._source}"
        line = " ".join(unknown.export_public_key().decode().split()[:2])
        remedy = f'if the site confirms it, add it there, or set the extra host_key to "{line}"'
        return f"the host key of {self._host} is unknown: {key} is not in {self._source}; {remedy}"


def _trusted(host: Host, configured: asyncssh.SSHClientConnectionOptions) -> tuple[str, asyncssh.SSHKnownHosts]:
    """Return where the trusted keys come from, for messages, and those keys."""
    if host.no_host_key_check:
        return "known_hosts", asyncssh.SSHKnownHosts()
    if host.host_key:
        return "the connection's host_key", asyncssh.import_known_hosts(f"* {_public_key(host.host_key)}\n")
    given = host.known_hosts
    try:
        if given and " AAAA" in given:
            return "the connection's known_hosts", asyncssh.import_known_hosts(given.replace("\\n", "\n"))
        if given:
            return given, asyncssh.read_known_hosts(os.path.expanduser(given))
        paths = _known_hosts_files(host, configured)
        readable = [path for path in map(os.path.expanduser, paths) if os.access(path, os.R_OK)]
        return next(iter(paths), "known_hosts"), asyncssh.read_known_hosts(readable)
    except (OSError, ValueError) as error:
        raise LoginRefused(f"known_hosts cannot be read ({error}); give a file's path, or its lines") from None


def _known_hosts_files(host: Host, configured: asyncssh.SSHClientConnectionOptions) -> list[str]:
    """Return the files in which OpenSSH would look. asyncssh leaves the %-tokens in their names as they are."""
    tokens = {
        "%%": "%",
        "%d": os.path.expanduser("~"),
        "%h": configured.host,
        "%k": configured.host_key_alias or host.name,
        "%n": host.name,
        "%p": str(configured.port),
        "%r": configured.username,
        "%u": getpass.getuser(),
    }
    files: list[Any] = [configured.config.get(option, default) for option, default in _KNOWN_HOSTS.items()]
    return [re.sub("%.", lambda token: tokens.get(token[0], token[0]), path) for paths in files for path in paths]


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
