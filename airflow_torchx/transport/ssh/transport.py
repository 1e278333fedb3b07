"""Blocking calls over SSH. A process's threads share one session for each login, and its forks open their own."""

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

#: Seconds before refused credentials are tried again: at first, and at most.
_FIRST_PAUSE, _LONGEST_PAUSE = 2.0, 300.0


class SshTransport(Transport):
    """The transport to a cluster's login node. It logs in at the first call."""

    remote = True

    def __init__(self, cluster: Cluster) -> None:
        host = login_node(cluster.endpoint)
        self._target, self.location = (host, cluster.options.python or "python3"), str(host)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        pool = _SessionPool.of_this_process()
        call = pool.call(self._target, function.__module__, function.__name__, args, kwargs)
        # In a context of its own, or the connection would keep that of the task which came first.
        future = contextvars.Context().run(asyncio.run_coroutine_threadsafe, call, pool.loop)
        try:
            return cast(R, future.result())
        except LoginRefused as error:
            # Directory services and home disks fail too, and then look like a wrong password or a missing Python.
            raise (ClusterUnreachable if self._target in _working_logins else LoginRefused)(str(error)) from None


class _Reconnector:
    """Keeps the session to one login node, and opens a new one when needed, with a backoff after a refusal."""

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
        _working_logins.add(self._target)
        self.session, self._pause = session, _FIRST_PAUSE
        return session


class _SessionPool:
    """A process's sessions, and the event loop that runs them in a background thread."""

    def __init__(self) -> None:
        # Unlike epoll, poll keeps nothing in the kernel that a fork would share.
        self.loop = asyncio.SelectorEventLoop(selectors.PollSelector())
        self._reconnectors: dict[tuple[Host, str], _Reconnector] = {}

    @classmethod
    def of_this_process(cls) -> _SessionPool:
        if os.getpid() not in _pools:
            new = cls()
            if _pools.setdefault(os.getpid(), new) is new:
                threading.Thread(target=new.loop.run_forever, name="torchx-ssh", daemon=True).start()
            else:
                new.loop.close()
        return _pools[os.getpid()]

    async def call(self, target: tuple[Host, str], module: str, name: str, args: object, kwargs: object) -> Any:
        if target not in self._reconnectors:
            self._reconnectors[target] = _Reconnector(*target)
        return await (await self._reconnectors[target].get()).call(module, name, args, kwargs)

    def close_in_fork(self) -> None:
        """Release the parent's sockets without writing to them, so that they still close when the parent dies."""
        with open(os.devnull) as null:
            for each in self._reconnectors.values():
                if each.session and (descriptor := each.session.descriptor) is not None:
                    os.dup2(null.fileno(), descriptor, inheritable=False)


def _after_fork() -> None:
    for pool in _pools.values():
        pool.close_in_fork()
        _inherited.append(pool)  # Collecting it would close connections that are not ours.
    _pools.clear()


_pools: dict[int, _SessionPool] = {}
_inherited: list[_SessionPool] = []
_working_logins: set[tuple[Host, str]] = set()
os.register_at_fork(after_in_child=_after_fork)
