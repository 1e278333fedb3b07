"""The keys and the password with which the built-in SSH client authenticates."""

import os
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import asyncssh

from airflow_torchx.transport.errors import LoginRefused, NotAuthenticated
from airflow_torchx.transport.ssh.settings import Host

T = TypeVar("T")

_ASKS_FOR_PASSWORD = re.compile("passw|passphrase|mot de passe|contraseña|senha|wachtwoord|пароль|密码|パスワード")
#: For the text above a prompt, which may be a banner that only mentions a second factor.
_ANNOUNCES_CODE = re.compile(r"one.?time|\botp\b|passcode")
_ASKS_FOR_CODE = re.compile(r"code\b|otp\b|\bpin\b|one.?time|token|factor|verification|yubikey|\b(2fa|mfa|duo)\b")


def key_options(host: Host) -> dict[str, Any]:
    """Return asyncssh's options for the host's keys, or raise ``LoginRefused``."""
    keys: list[asyncssh.SSHKeyPair] = []
    try:
        if path := host.key_file:
            source = f"key_file={path!r}"
            keys += _unlock(lambda each: asyncssh.load_keypairs(os.path.expanduser(path), each), host.passphrases)
        if text := host.private_key:
            source = "private_key"
            key = _unlock(lambda each: asyncssh.import_private_key(text.replace("\\n", "\n"), each), host.passphrases)
            keys += _with_certificate(key, host.certificate)
    except (OSError, ValueError) as error:
        remedy = "give a private key that this host can read, and private_key_passphrase if it has one"
        raise LoginRefused(f"the connection's {source} cannot be used ({error}); {remedy}") from None
    if keys or not host.look_for_keys:  # Each key of an agent would use up one of the few tries that a server gives.
        return {"client_keys": keys or None, "agent_path": None}
    # Try prompts first: with the password method, the server may pass the password to a prompt that we never see.
    order = ("keyboard-interactive", "password", "publickey") if host.password else ()
    return {"passphrase": _passphrase_of_default_keys(host), "preferred_auth": order}


class PasswordClient(asyncssh.SSHClient):
    """Sends the password at most once, and never to a host that has asked for anything else."""

    def __init__(self, host: Host) -> None:
        self._host, self._password = host, host.password
        self._prompted = False
        #: What the host asked for in place of a password.
        self._other_request: str | None = None

    def password_auth_requested(self) -> str | None:
        password, self._password = self._password, None
        return password

    def kbdint_auth_requested(self) -> str | None:
        first, self._prompted = not self._prompted, True
        return "" if first and self._password else None

    def kbdint_challenge_received(
        self, name: str, instructions: str, lang: str, prompts: Sequence[tuple[str, bool]]
    ) -> list[str] | None:
        heading, prompt = f"{name} {instructions}".strip(), " ".join(text.strip() for text, _ in prompts)
        words = re.sub(r"\S+@\S+", "", prompt.lower())  # A login or a host may have any name.
        if _ANNOUNCES_CODE.search(heading.lower()) or _ASKS_FOR_CODE.search(words):
            self._other_request = f"a one-time code ({f'{heading} {prompt}'.strip()[-100:]!r})"
        elif prompts and (len(prompts) > 1 or not _ASKS_FOR_PASSWORD.search(words)):
            self._other_request = f"something other than a password ({prompt[-100:]!r})"
        if self._other_request:  # With the password method, PAM would hand the password to this same prompt.
            self._password = None
        if not prompts:  # It is only a message.
            return []
        password = self.password_auth_requested()
        return [password] if password else None

    def refusal(self) -> NotAuthenticated:
        """Return the error for a login that the host refused."""
        host = self._host
        if self._other_request:
            remedy = "log in by hand with a control socket, and name it in the extra ssh_command"
            return NotAuthenticated(f"{host} asks for {self._other_request}; {remedy}")
        given = {"password": host.password, "key_file": host.key_file, "private_key": host.private_key}
        if tried := " and ".join(name for name, value in given.items() if value):
            return NotAuthenticated(f"{host} refused the connection's {tried}; check that, and the login")
        remedy = "give the connection a password, key_file or private_key"
        return NotAuthenticated(f"{host} took no key from an agent or from ~/.ssh; {remedy}")


def _unlock(load: Callable[[str | None], T], passphrases: Sequence[str]) -> T:
    """Load a key with the first passphrase that opens it."""
    for passphrase in passphrases[:-1]:
        with suppress(ValueError):
            return load(passphrase)
    return load(passphrases[-1] if passphrases else None)


def _passphrase_of_default_keys(host: Host) -> str | None:
    """Return a passphrase that opens the keys in ~/.ssh. With none, asyncssh skips those that are encrypted."""
    for passphrase in host.passphrases:
        with suppress(ValueError):
            asyncssh.SSHClientConnectionOptions(
                host=host.name, username=host.login or (), config=(), passphrase=passphrase
            )
            return passphrase
    return None


def _with_certificate(key: asyncssh.SSHKey, certificate: str | None) -> Sequence[asyncssh.SSHKeyPair]:
    try:
        return asyncssh.load_keypairs([(key, asyncssh.import_certificate(certificate)) if certificate else key])
    except ValueError as error:
        remedy = "paste the line of the private key's own NAME-cert.pub"
        raise LoginRefused(f"the connection's certificate cannot be used ({error}); {remedy}") from None
