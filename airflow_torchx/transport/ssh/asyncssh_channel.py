"""A channel through the built-in SSH client."""

import asyncio
from collections.abc import Callable

import asyncssh

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.transport.ssh.channel import TAIL, Channel, ChannelExit
from airflow_torchx.transport.ssh.login import log_in
from airflow_torchx.transport.ssh.settings import Host

#: The receive window. With SSH's usual 2 MiB, the answer to a large poll would stall for a round trip.
_WINDOW = 64 << 20


class BuiltInChannel(Channel, asyncssh.SSHClientSession[bytes]):
    def __init__(self, host: Host, on_output: Callable[[bytes], None], on_end: Callable[[ChannelExit], None]) -> None:
        super().__init__(on_output, on_end)
        self._host = host
        self._hops: list[asyncssh.SSHClientConnection] = []
        self._stderr = b""

    @property
    def descriptor(self) -> int | None:
        socket = self._hops[0].get_extra_info("socket") if self._hops else None
        return socket.fileno() if socket and socket.fileno() >= 0 else None

    async def open(self, command: str) -> None:
        self._hops = await log_in(self._host)
        opening = self._hops[-1].create_session(lambda: self, command, encoding=None, request_pty=False, window=_WINDOW)
        try:
            await asyncio.wait_for(opening, self._host.cmd_timeout)
        except (asyncssh.Error, OSError, asyncio.TimeoutError) as error:
            self.abort()
            why = str(error) or "no answer"
            raise ClusterUnreachable(f"SSH to {self._host}: no session could be opened: {why}") from None

    def write(self, data: bytes) -> None:
        if not self._channel.is_closing():
            self._channel.write(data)

    def abort(self) -> None:
        for hop in reversed(self._hops):
            hop.abort()

    def connection_made(self, chan: asyncssh.SSHClientChannel[bytes]) -> None:
        self._channel = chan

    def data_received(self, data: bytes, datatype: int | None) -> None:
        if datatype == asyncssh.EXTENDED_DATA_STDERR:
            self._stderr = (self._stderr + data)[-TAIL:]
        else:
            self._on_output(data)

    def connection_lost(self, exc: Exception | None) -> None:
        status = self._channel.get_exit_status()
        outcome = ChannelExit(status if status is not None and status >= 0 else None, self._stderr)
        self._on_end(outcome._replace(why=str(exc)) if exc else outcome)
