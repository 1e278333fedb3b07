"""The supervisor's side of a sweep: one item's macros, variables and files."""

from __future__ import annotations

import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any, TypedDict, cast

from airflow_torchx.runtime import macros, record
from airflow_torchx.runtime.each import files
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica import launch
from airflow_torchx.runtime.replica.output import BufferedLog
from airflow_torchx.runtime.replica.run import Exit

#: An item's exit is held back for this share of its run time, up to the longest wait. Below a millisecond, which is
#: the least that the event loop waits, it is not held back.
_SIGNAL_WAIT_SHARE, _SHORTEST_SIGNAL_WAIT, _LONGEST_SIGNAL_WAIT = 0.02, 0.001, 1.0


class AssignedItem(TypedDict):
    """The part of the leader's order that says which item to run."""

    index: int
    json: str
    #: Whether an earlier job had another item at this index.
    replaces: bool


class ItemExit(Exit):
    #: The program was sent a signal, so it may have stopped early whatever its exit code.
    signalled: bool


def as_text(value: Any) -> str:
    """Return what a program gets for a value: text as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


class ItemRunner:
    """Prepares the items that one slot runs, keeps their output apart, and tidies up after each.

    :param send: Sends a message to the leader.
    """

    def __init__(self, folder: JobFolder, plan: Plan, role: RolePlan, send: Callable[..., None]) -> None:
        self._folder, self._plan, self._role, self._send = folder, plan.copy(), role, send
        self._plan["each"] = None
        self._index, self._began = 0, 0.0
        #: The streams whose last line has not ended.
        self.open_lines: set[str] = set()
        self._launch: launch.Launch | None = None
        self._log: BufferedLog | None = None

    def prepare(self, assignment: launch.Assignment) -> launch.Launch:
        item: AssignedItem = cast("dict[str, Any]", assignment)["item"]
        index, value = item["index"], json.loads(item["json"])
        self._index, self._began, self.open_lines = index, time.monotonic(), set()
        replica_folder = self._folder.replica(record.replica_name(self._role["name"], assignment["replica"]))
        metrics_file = f"{replica_folder}/metrics.{index}.unsent"
        if not self._plan["relay"]:
            metrics_file, self._log = self._path("metrics"), BufferedLog(self._path("combined"))

        plan, role = self._plan.copy(), self._role.copy()
        plan["checkpoint_dir"] = checkpoints = f"{os.path.expanduser(plan['checkpoint_dir'])}/{index}"
        if item["replaces"] and os.path.isdir(checkpoints):
            os.rename(checkpoints, f"{checkpoints}.replaced-{os.urandom(4).hex()}")

        def fill_in(text: str) -> str:
            return macros.fill_in_item(text, lambda key: as_text(value if key is None else value[key]))

        own = {"TORCHX_ITEM": as_text(value), "TORCHX_ITEM_JSON": item["json"], "TORCHX_ITEM_INDEX": str(index)}
        role["command"] = list(map(fill_in, role["command"]))
        role["env"] = {name: fill_in(text) for name, text in role["env"].items()}
        paths = launch.OwnFiles(f"{replica_folder}/result.{index}.json", metrics_file, own)
        self._launch = launch.prepare(self._folder, plan, role, assignment, paths)
        self._plan["files"] = {}  # They are written, and stay for the next items.
        return self._launch

    def write(self, stream: str, data: bytes) -> bytes:
        """Add output to the item's own log or metrics. Return it as it goes into the replica's log."""
        if stream == "events":  # TensorBoard's are the job's.
            return data
        if self._log:
            self._log.add(data)
        else:
            self._send("item_output", data, index=self._index, stream="metrics" if stream == "metrics" else "combined")
        if stream == "metrics" or not data:
            return b""
        tag = b"[item %d] " % self._index
        tagged = tag * (stream not in self.open_lines) + data[:-1].replace(b"\n", b"\n" + tag) + data[-1:]
        (self.open_lines.discard if data.endswith(b"\n") else self.open_lines.add)(stream)
        return tagged

    def flush(self) -> None:
        if self._log:
            self._log.flush()

    def signal_wait(self) -> float:
        """Return how long to wait for a signal, now that the item has exited.

        A scheduler may signal an item before its supervisor. If it then exits with 0 at once, only the supervisor's
        own signal tells that from a success.
        """
        seconds = (time.monotonic() - self._began) * _SIGNAL_WAIT_SHARE
        return min(seconds, _LONGEST_SIGNAL_WAIT) if seconds >= _SHORTEST_SIGNAL_WAIT else 0

    def finish(self, ended: Exit, *, signalled: bool) -> ItemExit:
        """Close the item's log, and delete those of its files that are empty or have been read."""
        log, done, self._log, self._launch = self._log, self._launch, None, None
        if log:
            log.close()
            if log.lost:
                ended["notes"].append(f"{log.lost:,} bytes of its own log were lost: {log.problem}")
        if done:
            with contextlib.suppress(OSError):
                os.rmdir(done.checkpoint_dir)
            with contextlib.suppress(OSError):
                os.unlink(done.result_file)
            with contextlib.suppress(OSError):
                if self._plan["relay"] or not os.path.getsize(done.metrics_file):
                    os.unlink(done.metrics_file)
        return cast(ItemExit, {**ended, "signalled": signalled})

    def _path(self, stream: str) -> str:
        return self._folder.stream(record.ITEMS, files.stream_file(self._index, stream))
