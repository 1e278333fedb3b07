"""An SSH connection and the Python server at its far end. All of it runs in one event loop."""

import asyncio
import errno
import itertools
import shlex
import time
import zlib
from importlib import resources
from typing import Any

from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.runtime.ssh import wire
from airflow_torchx.runtime.ssh.server import HEARTBEAT, SSHD_PATH
from airflow_torchx.runtime.text import readable
from airflow_torchx.transport.errors import LoginRefused, NotAuthenticated
from airflow_torchx.transport.runtime_zip import runtime
from airflow_torchx.transport.ssh.asyncssh_channel import BuiltInChannel
from airflow_torchx.transport.ssh.channel import TAIL, Channel, ChannelExit
from airflow_torchx.transport.ssh.command import CommandChannel
from airflow_torchx.transport.ssh.settings import Host

# sshd gives a command no login shell, and so often no scheduler on its PATH. csh takes -l only if it has no other
# argument, so the shell is told what to do on its input. These lines mean the same to sh, csh and fish.
# No other shell may come after the login's: dash drops exported functions, such as `module`, which jobs inherit.
_LOGIN_SHELL = f'exec /usr/bin/env {SSHD_PATH}="$PATH" "$SHELL" -l'
# The blank lines answer a profile that prompts for input.
_START = "\n\n\nexec /usr/bin/env {python} -IS -c '{code}' airflow-torchx\n"
_CODE = 'import os,sys;os.write(1,b"<torchx "+b"listens>");exec(sys.stdin.buffer.read({size}))'
_LISTENS = b"<torchx listens>"
_READY = 0
_IDLE_SECONDS = 600
#: A call gets more time for what it sends, at this many bytes a second.
_SLOWEST_LINK = 100_000


class Session:
    def __init__(self, host: Host, python: str) -> None:
        self._host, self._python = host, python
        self._closed_by: TorchXError | None = None
        self._channel: Channel = (
            CommandChannel(host.ssh_command, self._on_output, self._on_end)
            if host.ssh_command
            else BuiltInChannel(host, self._on_output, self._on_end)
        )
        self._boot = (resources.files("airflow_torchx.runtime.ssh") / "bootstrap.py").read_bytes()
        self._decoder = wire.Decoder()
        self._numbers = itertools.count(_READY + 1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._listening = self._ready = False
        self._stdout = b""
        self._last_call = time.monotonic()

    @property
    def closed(self) -> bool:
        return self._closed_by is not None

    @property
    def descriptor(self) -> int | None:
        """The descriptor of the socket, while it is open."""
        return None if self.closed else self._channel.descriptor

    async def open(self) -> None:
        """Log in and start the server."""
        await self._channel.open(_LOGIN_SHELL)
        home = "~/" if self._python.startswith("~/") else ""
        # csh reads a ! even in quotes.
        python = home + shlex.quote(self._python.removeprefix(home)).replace("!", "'\\!'")
        command = _START.format(python=python, code=_CODE.format(size=len(self._boot)))
        on_timeout = "the login shell did not start Python in {:g} s; see that the login's profile waits for no input"
        await self._request(_READY, command.encode(), self._host.cmd_timeout, on_timeout)
        self._ready = True
        asyncio.get_running_loop().call_later(HEARTBEAT, self._heartbeat)

    async def call(self, module: str, name: str, args: object, kwargs: object) -> Any:
        number = next(self._numbers)
        frame = wire.encode([number, module, name, args, kwargs])
        limit = self._host.cmd_timeout and self._host.cmd_timeout + len(frame) / _SLOWEST_LINK
        return await self._request(number, frame, limit, f"{name} gave no answer in {{:.0f}} s")

    async def _request(self, number: int, data: bytes, limit: float | None, on_timeout: str) -> Any:
        """Send data and return the answer with this number. ``on_timeout`` is a message with a field for the limit."""
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._last_call = time.monotonic()
        self._write(data)
        try:
            await asyncio.wait([answer], timeout=limit)
            if not answer.done():  # The other end may be stuck, and may hold locks. The next call gets a new one.
                self.close(on_timeout.format(limit))
            return answer.result()
        finally:
            del self._waiting[number]

    def close(self, why: str, error: TorchXError | None = None) -> None:
        """End the session, and fail every call that is waiting for an answer."""
        error = self._closed_by = self._closed_by or error or ClusterUnreachable(f"SSH to {self._host}: {why}")
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(error)
        self._channel.abort()

    def _on_output(self, data: bytes) -> None:
        if self._listening:
            self._receive(data)
        elif _LISTENS in self._stdout + data:  # Only now can the shell no longer read ahead into what is for Python.
            self._listening = True
            packed = zlib.compress(runtime().data)
            self._write(b"%b%d\n%b" % (self._boot, len(packed), packed))
        else:
            self._stdout = (self._stdout + data)[-TAIL:]

    def _on_end(self, outcome: ChannelExit) -> None:
        error: TorchXError
        if self._ready or (outcome.status is None and not outcome.refused):
            error = ClusterUnreachable(f"SSH to {self._host}: the connection ended ({outcome.why})")
        elif outcome.status is None:
            remedy = "see that it logs in with no prompt, and open its control socket again if it has one"
            error = NotAuthenticated(f"{outcome.why}; {remedy}")
        else:
            error = LoginRefused(self._why_no_python(outcome.status, outcome.stderr))
        self.close("", error)

    def _write(self, data: bytes) -> None:
        if self.closed:
            self.close("the connection ended")
        else:
            self._channel.write(data)

    def _receive(self, data: bytes) -> None:
        try:
            for number, outcome, value in self._decoder.feed(data):
                answer = self._waiting.get(number)
                if not answer or answer.done():
                    continue
                if outcome == "returned":
                    answer.set_result(value)
                else:
                    answer.set_exception(self._error(outcome, value))
        except (ValueError, TypeError) as error:
            self.close(f"the answer makes no sense: {error}")

    def _error(self, outcome: str, value: Any) -> Exception:
        if outcome != "os_error":
            return ClusterUnreachable(f"on {self._host}, {value}")
        name, text, filename = value
        return OSError(getattr(errno, name), text, filename) if name in errno.errorcode.values() else OSError(text)

    def _heartbeat(self) -> None:
        if not self._waiting and time.monotonic() - self._last_call > _IDLE_SECONDS:
            self.close("the connection was idle")
        if not self.closed:
            self._write(wire.encode(None))
            asyncio.get_running_loop().call_later(HEARTBEAT, self._heartbeat)

    def _why_no_python(self, status: int, stderr: bytes) -> str:
        text = "; ".join(readable(stderr or self._stdout).strip().splitlines()[-3:])[-400:] or "it said nothing"
        remedy = 'name a Python 3.8+ in cfg["python"]'
        if status in (126, 127):
            return f"{self._python} was not found on {self._host} ({text}); {remedy}"
        if self._listening:
            return f"{self._python} on {self._host} cannot run our code ({text}); {remedy}"
        if self._host.ssh_command:
            return f"ssh_command exited with code {status} ({text}); see that it logs in and runs its last argument"
        return f"the login on {self._host} exited with code {status} ({text}); see that it gives a shell, and {remedy}"
