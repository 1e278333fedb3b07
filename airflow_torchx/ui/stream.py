"""One stream of one replica."""

from __future__ import annotations

from typing import NamedTuple

from airflow_torchx.backends.client import ClusterClient, LogChunk, LogRange


class Stream(NamedTuple):
    client: ClusterClient
    app_id: str
    replica: str
    name: str

    def read(self, offset: int, limit: int, *, newest: bool = False) -> LogChunk:
        (chunk,) = self.client.read([LogRange(self.app_id, self.replica, offset, limit, self.name, newest)])
        return chunk
