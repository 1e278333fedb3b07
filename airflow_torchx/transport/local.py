"""The transport for a worker that is on the cluster itself."""

from __future__ import annotations

from collections.abc import Callable

from airflow_torchx.transport.base import P, R, Transport


class LocalTransport(Transport):
    remote = False
    location = "the Airflow worker"

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)
