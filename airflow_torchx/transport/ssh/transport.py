"""The blocking face of a session: shared by a process's threads, opened on demand, and left alone by its forks."""

from __future__ import annotations

import asyncio
import contextvars
import os
import selectors
import threading
import time
from collections.abc import Callable
from typing import Any, cast

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.transport.base import P, R, Transport
from airflow_torchx.transport.errors import LoginRefused, NotAuthenticated
from airflow_torchx.transport.ssh.session import Session
from airflow_torchx.transport.ssh.settings import Host, login_node

#: Seconds before refused credentials are shown again: at first, and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0


def connect(cluster: Cluster) -> Transport:
    """Return the transport to the cluster's login node. It logs in at the first call."""
    return SshTransport(login_node(cluster.endpoint), cluster.options.python or "python3")


class SshTransport(Transport):
    remote = True

    def __init__(self, host: Host, python: str) -> None:
        self._target = host, python
        self.place = str(host)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        switchboard = _Switchboard.of_this_process()
        call = switchboard.call(self._target, function.__module__, function.__name__, args, kwargs)
        # In a context of its own, or the connection would keep that of the task which came first.
        future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, call, switchboard.loop)
        try:
            result = future.result()
        except LoginRefused as error:
            # Directory services and home disks fail too, and then look like a wrong password or a missing Python.
            raise (ClusterUnreachable if self._target in _proven else LoginRefused)(str(error)) from None
        return cast(R, result)


class _Line:
    """The session to one login node, and the attempts to get one."""

    def __init__(self, host: Host, python: str) -> None:
        self._target = host, python
        self.session: Session | None = None
        self._attempt: asyncio.Task[Session] | None = None
        self._pause, self._not_before = _FIRST_PAUSE, 0.0

    async def get(self) -> Session:
        live = self.session and not self.session.closed
        if not self._attempt or (self._attempt.done() and not live and time.monotonic() >= self._not_before):
            self._attempt = asyncio.create_task(self._open())
        return await self._attempt

    async def _open(self) -> Session:
        session = Session(*self._target)
        try:
            await session.open()
        except NotAuthenticated:
            self._not_before, self._pause = time.monotonic() + self._pause, min(2 * self._pause, _LONGEST_PAUSE)
            raise
        _proven.add(self._target)
        self.session, self._pause = session, _FIRST_PAUSE
        return session


class _Switchboard:
    """A process's lines, and the thread in which they live."""

    def __init__(self) -> None:
        # Unlike epoll, poll keeps nothing in the kernel that a fork would share.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._lines: dict[tuple[Host, str], _Line] = {}

    @classmethod
    def of_this_process(cls) -> _Switchboard:
        if os.getpid() not in _switchboards:
            new = cls()
            if _switchboards.setdefault(os.getpid(), new) is new:
                threading.Thread(target=new.loop.run_forever, name="torchx-ssh", daemon=True).start()
            else:
                new.loop.close()
        return _switchboards[os.getpid()]

    async def call(self, target: tuple[Host, str], module: str, name: str, args: object, kwargs: object) -> Any:
        if target not in self._lines:
            self._lines[target] = _Line(*target)
        return await (await self._lines[target].get()).call(module, name, args, kwargs)

    def let_go(self) -> None:
        """In a fork, give up the parent's sockets without a word on them, so that they still close when it dies."""
        with open(os.devnull) as null:
            for line in self._lines.values():
                if line.session and (descriptor := line.session.descriptor) is not None:
                    os.dup2(null.fileno(), descriptor, inheritable=False)


def _after_fork() -> None:
    for switchboard in _switchboards.values():
        switchboard.let_go()
        _inherited.append(switchboard)  # Collecting it would close connections that are not ours.
    _switchboards.clear()


_switchboards: dict[int, _Switchboard] = {}
_inherited: list[_Switchboard] = []
#: The logins that have worked.
_proven: set[tuple[Host, str]] = set()
os.register_at_fork(after_in_child=_after_fork)
