"""One stream of one replica."""

from __future__ import annotations

from typing import NamedTuple

from airflow_torchx.schedulers.backend import Backend, Chunk, Slice


class Stream(NamedTuple):
    backend: Backend
    app_id: str
    replica: str
    name: str

    def read(self, offset: int, limit: int, *, newest: bool = False) -> Chunk:
        (chunk,) = self.backend.read([Slice(self.app_id, self.replica, offset, limit, self.name, newest)])
        return chunk
