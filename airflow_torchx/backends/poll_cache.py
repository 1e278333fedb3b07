"""A cache of schedulers' answers for all processes of one host, as each blocking task is a process of its own."""

import fcntl
import json
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from hashlib import sha256
from typing import IO, Any, TypeVar, cast

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.cluster import Cluster

T = TypeVar("T")

#: Part of each file's name, so that two releases on one host never read each other's.
_VERSION = 2
#: Seconds to wait for another process that is asking the same. That process may have been stopped.
_MAX_WAIT = 90.0

_max_age: ContextVar[float] = ContextVar("max_age", default=0.0)


@contextmanager
def answers_up_to(max_age: float) -> Iterator[None]:
    """Let polls in this block use answers that other processes got, if they are at most this many seconds old."""
    token = _max_age.set(max_age)
    try:
        yield
    finally:
        _max_age.reset(token)


def is_on() -> bool:
    return _max_age.get() > 0


def shared(cluster: Cluster, question: str, ask: Callable[[], T], suits: Callable[[T], bool]) -> T:
    """Return ``ask()``, which gives JSON, or a recent answer that ``suits``. An outage is shared too.

    An older answer can lack a new job, so ``suits`` must refuse one that does not list the jobs in question.
    """
    file = _open(cluster, question) if is_on() else None
    if not file:
        return ask()
    with file:
        wanted_at = time.time()
        if not _lock(file):  # One asks, and the rest wait for its answer.
            return ask()
        with suppress(ValueError, LookupError):
            saved = json.load(file)
            if wanted_at - _max_age.get() <= saved["time"] <= time.time():
                if "outage" in saved:
                    raise ClusterUnreachable(saved["outage"])
                if suits(saved["answer"]):
                    return cast(T, saved["answer"])
        try:
            answer = ask()
        except ClusterUnreachable as outage:
            _save(file, outage=str(outage))
            raise
        _save(file, answer=answer)
        return answer


@contextmanager
def shared_state(cluster: Cluster, name: str) -> Iterator[dict[str, Any] | None]:
    """Yield a dict of JSON values that one process at a time may change, or None if this host can keep none."""
    with _open(cluster, name) or nullcontext() as file:
        if not (file and _lock(file)):
            yield None
            return
        state = {}
        with suppress(ValueError, LookupError):
            state = json.load(file)["answer"]
        yield state
        _save(file, answer=state)


def _lock(file: IO[bytes]) -> bool:
    deadline = time.monotonic() + _MAX_WAIT
    while time.monotonic() < deadline:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            time.sleep(0.02)
        except OSError:  # The disk has no locks.
            return False
        else:
            return True
    return False


def _save(file: IO[bytes], **content: object) -> None:
    with suppress(OSError):
        file.seek(0)
        file.truncate()
        file.write(json.dumps({"time": time.time(), **content}).encode())


def _open(cluster: Cluster, question: str) -> IO[bytes] | None:
    """Open the answer's file, unless the folder for them is not this user's alone."""
    where = cluster.endpoint
    # With no host, the variables say which cluster the commands reach.
    selectors = [os.environ.get(name) for name in ("PATH", "SLURM_CONF", "SLURM_CLUSTERS", "LSF_ENVDIR")]
    route = [where.host, where.port, where.login, where.extra]  # The extras name any jump hosts.
    key = repr([_VERSION, cluster.scheduler, route, selectors, question])
    with suppress(OSError):
        folder = os.path.join(tempfile.gettempdir(), f"airflow-torchx-{os.getuid()}")
        os.makedirs(folder, mode=0o700, exist_ok=True)
        status = os.lstat(folder)
        if status.st_uid == os.getuid() and not status.st_mode & 0o077:
            path = os.path.join(folder, sha256(key.encode()).hexdigest()[:32])
            return open(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), "r+b", buffering=0)
    return None
