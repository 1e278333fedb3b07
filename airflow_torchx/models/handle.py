"""Keys, app ids and handles."""

from __future__ import annotations

import re
from hashlib import sha256
from typing import NamedTuple
from uuid import uuid4

from airflow_torchx.exceptions import InvalidJob

SESSION = "airflow"

_HANDLE = re.compile(r"(?P<scheduler>[\w.+-]+)://(?P<session>\S*)/(?P<app_id>[^/\s]+)")
_OUR_APP_ID = re.compile(r"[a-z0-9][a-z0-9-]*-tx[0-9a-f]{20}")


class Handle(NamedTuple):
    scheduler: str
    session: str
    app_id: str

    def __str__(self) -> str:
        return f"{self.scheduler}://{self.session}/{self.app_id}"

    @classmethod
    def parse(cls, text: object) -> Handle:
        match = _HANDLE.fullmatch(text.strip()) if isinstance(text, str) else None
        if not match:
            raise InvalidJob(f"handle={text!r} is not a job handle; it looks like 'slurm://airflow/APP_ID'")
        return cls(match["scheduler"].lower(), match["session"], match["app_id"])


def handle_of(scheduler: str, app_id: str) -> str:
    return str(Handle(scheduler, SESSION, app_id))


def new_key(name: str) -> str:
    """Return a key that no job has yet. Its ``name`` shows in the scheduler's listings."""
    return f"{name}/{uuid4().hex}"


def app_id_of(key: str) -> str:
    """Return the app id, which is also the job's name in the scheduler. Released keys must keep their ids."""
    slug = re.sub(r"[^a-z0-9]+", "-", key.partition("/")[0].lower())[:32].strip("-") or "job"
    return f"{slug}-tx{sha256(key.encode(errors='surrogatepass')).hexdigest()[:20]}"


def is_ours(app_id: str) -> bool:
    """Return whether this provider made the app id. A job that others submitted goes by the scheduler's own id."""
    return _OUR_APP_ID.fullmatch(app_id) is not None


def app_ids_in(listing: str) -> set[str]:
    return set(_OUR_APP_ID.findall(listing))
