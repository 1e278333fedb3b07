"""The server on the login node. It runs each call in its own thread, until the worker disconnects."""

from __future__ import annotations

import contextlib
import errno
import importlib
import os
import select
import threading
import time
from typing import Any

from airflow_torchx.runtime.ssh import wire

#: Seconds between the worker's heartbeats. A cut connection may never be closed, so silence counts as its end.
HEARTBEAT = 30
_SILENCE_LIMIT = 4 * HEARTBEAT
#: Seconds that running calls get to finish after the worker has disconnected.
_DRAIN_SECONDS = 180
#: The variable that holds PATH as it was before the login's profile ran.
SSHD_PATH = "TORCHX_SSHD_PATH"

_writing = threading.Lock()


def serve() -> None:
    """Answer ``[number, module, function, args, kwargs]`` with ``[number, outcome, value]``. Number 0 means "ready"."""
    os.environ["PATH"] = _merge_paths(os.environ.get("PATH", os.defpath), os.environ.pop(SSHD_PATH, ""))
    # `exec` has undone the login shell's level. A `bash -c` would take itself for sshd's own, and skip BASH_ENV.
    os.environ["SHLVL"] = "1"
    decoder = wire.Decoder()
    _send(wire.encode([0, "returned", None]))
    try:
        while select.select([0], [], [], _SILENCE_LIMIT)[0] and (data := os.read(0, 1 << 20)):
            for call in filter(None, decoder.feed(data)):
                try:
                    threading.Thread(target=_answer, args=call).start()
                except RuntimeError:  # Login nodes limit a user's threads.
                    _answer(*call)
    finally:
        # An sbatch may be under way. Its key stays locked until it is done, so the worker's next try finds its job.
        deadline = time.monotonic() + _DRAIN_SECONDS
        for thread in set(threading.enumerate()) - {threading.current_thread()}:
            thread.join(max(0.0, deadline - time.monotonic()))
    os._exit(0)  # A thread may hang on a dead disk.


def _merge_paths(after: str, before: str) -> str:
    """Return PATH with sshd's folders put back ahead of the system's, because Debian's /etc/profile drops them."""
    folders, earlier = after.split(":"), before.split(":")
    for index, folder in enumerate(folders):
        if folder in earlier:
            return ":".join([*folders[:index], *(each for each in earlier if each not in folders), *folders[index:]])
    return after


def _answer(number: int, module: str, name: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    try:
        frame = wire.encode([number, "returned", getattr(importlib.import_module(module), name)(*args, **kwargs)])
    except OSError as error:
        # By name, because the numbers differ between systems.
        fault = [errno.errorcode.get(error.errno or 0), error.strerror or str(error), error.filename]
        frame = wire.encode([number, "os_error", fault])
    except Exception as error:
        frame = wire.encode([number, "raised", f"{name} raised {error!r}"])
    _send(frame)


def _send(frame: bytes) -> None:
    rest = memoryview(frame)
    with _writing, contextlib.suppress(OSError):
        while rest:
            rest = rest[os.write(1, rest) :]
