"""One connection and the Python behind it, from the login until either ends. All of it runs in one event loop."""

from __future__ import annotations

import asyncio
import errno
import itertools
import shlex
import time
import zlib
from pathlib import Path
from typing import Any

import asyncssh

from airflow_torchx.exceptions import ClusterUnreachable, TorchXError
from airflow_torchx.node.text import readable
from airflow_torchx.transport.refusal import LoginRefused
from airflow_torchx.transport.runtime import runtime
from airflow_torchx.transport.ssh import on_node_wire as wire
from airflow_torchx.transport.ssh.login import log_in
from airflow_torchx.transport.ssh.on_node import HEARTBEAT, SSHD_PATH
from airflow_torchx.transport.ssh.settings import Host

# sshd gives a command no login shell, and so often no scheduler on its PATH. csh takes -l only if it has no other
# argument, so the shell is told what to do on its input. These lines mean the same to sh, csh and fish.
_LOGIN_SHELL = f'exec /usr/bin/env {SSHD_PATH}="$PATH" "$SHELL" -l'
_START = (
    "\n\n\nexec /usr/bin/env {python} -IS -c '{code}' airflow-torchx\n"  # The blank lines are for a profile that asks.
)
_CODE = 'import os,sys;os.write(1,b"<torchx "+b"listens>");exec(sys.stdin.buffer.read({size}))'
_LISTENS = b"<torchx listens>"
_READY = 0
_IDLE_SECONDS = 600
#: Bytes that may be on their way to us. With SSH's usual 2 MiB, a large poll would wait for us in mid-answer.
_WINDOW = 64 << 20
#: A call gets more time for what it sends, at this many bytes a second.
_SLOWEST_LINK = 100_000


class Session(asyncssh.SSHClientSession[bytes]):
    def __init__(self, host: Host, python: str) -> None:
        self._host, self._python = host, python
        self.closed = False
        self._hops: list[asyncssh.SSHClientConnection] = []
        self._boot = Path(__file__).with_name("on_node_boot.py").read_bytes()
        self._decoder = wire.Decoder()
        self._numbers = itertools.count(_READY + 1)
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._listening = self._ready = False
        self._stdout = self._stderr = b""
        self._last_call = time.monotonic()

    @property
    def descriptor(self) -> int | None:
        """The socket's, while it is open."""
        socket = self._hops[0].get_extra_info("socket") if self._hops and not self.closed else None
        return socket.fileno() if socket and socket.fileno() >= 0 else None

    async def open(self) -> None:
        self._hops = await log_in(self._host)
        try:
            await asyncio.wait_for(self._start(), self._host.cmd_timeout)
        except asyncio.TimeoutError:
            remedy = "see that the login's profile waits for no input"
            raise self.close(
                f"the login shell did not start Python in {self._host.cmd_timeout:g} s; {remedy}"
            ) from None
        except (asyncssh.Error, OSError) as error:
            raise self.close(f"no session could be opened: {error}") from None
        self._ready = True
        self._beat()

    async def call(self, module: str, name: str, args: object, kwargs: object) -> Any:
        number = next(self._numbers)
        frame = wire.encode([number, module, name, args, kwargs])
        limit = self._host.cmd_timeout + len(frame) / _SLOWEST_LINK
        answer = self._waiting[number] = asyncio.get_running_loop().create_future()
        self._last_call = time.monotonic()
        self._write(frame)
        try:
            await asyncio.wait([answer], timeout=limit)
            if not answer.done():  # The other end may be wedged, and may hold locks. The next call gets a new one.
                self.close(f"{name} gave no answer in {limit:.0f} s")
            return answer.result()
        finally:
            del self._waiting[number]

    def close(self, why: str, error: TorchXError | None = None) -> TorchXError:
        """End the session, and every call that waits for it. Return their error."""
        error = error or ClusterUnreachable(f"SSH to {self._host}: {why}")
        self.closed = True
        for answer in self._waiting.values():
            if not answer.done():
                answer.set_exception(error)
        for hop in reversed(self._hops):
            hop.abort()
        return error

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype == asyncssh.EXTENDED_DATA_STDERR:
            self._stderr = (self._stderr + data)[-2000:]
        elif self._listening:
            self._receive(data)
        elif _LISTENS in self._stdout + data:  # Only now can the shell no longer read ahead into what is for Python.
            self._listening = True
            packed = zlib.compress(runtime().data)
            self._write(b"%b%d\n%b" % (self._boot, len(packed), packed))
        else:
            self._stdout = (self._stdout + data)[-2000:]

    def connection_lost(self, exc: Exception | None) -> None:
        status = self._channel.get_exit_status()
        if self._ready or status is None or status < 0:
            self.close(f"the connection ended ({exc or 'by the other side'})")
        else:
            self.close("", LoginRefused(self._why_no_python(status)))

    async def _start(self) -> None:
        ready = self._waiting[_READY] = asyncio.get_running_loop().create_future()
        try:
            await self._hops[-1].create_session(
                lambda: self, _LOGIN_SHELL, encoding=None, request_pty=False, window=_WINDOW
            )
            home = "~/" if self._python.startswith("~/") else ""
            # csh reads a ! even in quotes.
            python = home + shlex.quote(self._python.removeprefix(home)).replace("!", "'\\!'")
            self._write(_START.format(python=python, code=_CODE.format(size=len(self._boot))).encode())
            await ready
        finally:
            del self._waiting[_READY]

    def _write(self, data: bytes) -> None:
        if self.closed:
            self.close("the connection ended")
        elif not self._channel.is_closing():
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

    def _beat(self) -> None:
        if not self._waiting and time.monotonic() - self._last_call > _IDLE_SECONDS:
            self.close("the connection was idle")
        if not self.closed:
            asyncio.get_running_loop().call_later(HEARTBEAT, self._beat_again)

    def _beat_again(self) -> None:
        self._write(wire.encode(None))
        self._beat()

    def _why_no_python(self, status: int) -> str:
        said = "; ".join(readable(self._stderr or self._stdout).strip().splitlines()[-3:])[-400:] or "it said nothing"
        remedy = 'name a Python 3.8+ in cfg["python"]'
        if status in (126, 127):
            return f"{self._python} was not found on {self._host} ({said}); {remedy}"
        if self._listening:
            return f"{self._python} on {self._host} cannot run our code ({said}); {remedy}"
        return f"the login on {self._host} exited with code {status} ({said}); see that it gives a shell, and {remedy}"
