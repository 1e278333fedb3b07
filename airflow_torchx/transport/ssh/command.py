"""A channel through the connection's ``ssh_command``, such as OpenSSH's client on a control socket."""

import asyncio
import os
import re
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO

from airflow_torchx.runtime.processes import inheritable
from airflow_torchx.runtime.text import readable
from airflow_torchx.transport.errors import LoginRefused
from airflow_torchx.transport.ssh.channel import TAIL, Channel, ChannelExit

# With its control socket gone, ssh would log in anew and give empty answers to the prompts, which can lock the account.
# A terminal would alter our bytes.
_OPENSSH_OPTIONS = ("-T", "-oBatchMode=yes")
#: The exit code with which ssh reports a failure of its own, and its messages for a refused login.
_CLIENT_FAILED = 255
_REFUSAL = re.compile(r"Permission denied \(|Host key verification failed|Too many authentication failures")


class CommandChannel(Channel, asyncio.Protocol):
    """Runs the client as a child process. Before Python 3.12, asyncio's own subprocesses fail under uvloop."""

    def __init__(
        self, client: Sequence[str], on_output: Callable[[bytes], None], on_end: Callable[[ChannelExit], None]
    ) -> None:
        super().__init__(on_output, on_end)
        self._client = client
        self._process: subprocess.Popen[bytes] | None = None
        self._transport: asyncio.Transport | None = None

    @property
    def descriptor(self) -> int | None:
        return self._socket.fileno() if self._transport and not self._transport.is_closing() else None

    async def open(self, command: str) -> None:
        program, *arguments = map(os.path.expanduser, self._client)
        options = _OPENSSH_OPTIONS if os.path.basename(program) == "ssh" else ()
        loop = asyncio.get_running_loop()
        stderr = tempfile.TemporaryFile()  # noqa: SIM115 - the thread that waits for the client closes it.
        self._socket, theirs = socket.socketpair()
        try:
            with theirs:
                self._process = subprocess.Popen(
                    [program, *options, *arguments, command],
                    stdin=theirs.fileno(),
                    stdout=theirs.fileno(),
                    stderr=stderr,
                    env=inheritable(),
                    # It has no terminal to prompt on, and outlasts a signal to a task that has a job to cancel.
                    start_new_session=True,
                )
        except OSError as error:
            self._socket.close()
            stderr.close()
            remedy = "name a program that workers, triggerers and the API server all have"
            raise LoginRefused(f"ssh_command cannot run {program!r} ({error.strerror}); {remedy}") from None
        self._transport, _ = await loop.create_unix_connection(lambda: self, sock=self._socket)
        threading.Thread(target=self._wait, args=(self._process, stderr, loop), name="ssh_command", daemon=True).start()

    def write(self, data: bytes) -> None:
        if self._transport and not self._transport.is_closing():
            self._transport.write(data)

    def abort(self) -> None:
        if self._transport:
            self._transport.abort()
        if self._process and self._process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def data_received(self, data: bytes) -> None:
        self._on_output(data)

    def _wait(self, process: subprocess.Popen[bytes], stderr: IO[bytes], loop: asyncio.AbstractEventLoop) -> None:
        status = process.wait()
        with stderr:
            stderr.seek(max(0, stderr.seek(0, os.SEEK_END) - TAIL))
            output = stderr.read()
        outcome = ChannelExit(status, output)
        if status < 0 or status == _CLIENT_FAILED:
            last = "; ".join(readable(output).strip().splitlines()[-2:])
            why = f"ssh_command exited with code {status}{f': {last}' if last else ''}"
            outcome = ChannelExit(None, output, why, refused=bool(_REFUSAL.search(last)))
        # Output that came before the exit is read in the loop's next iteration, so report the exit in the one after.
        loop.call_soon_threadsafe(loop.call_soon, self._on_end, outcome)
