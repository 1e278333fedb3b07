"""The leader's side of a sweep: it stores how each item ended, so that no later run of the task repeats a success."""

from __future__ import annotations

import contextlib
import math
import os
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from airflow_torchx.runtime import atomic_files, record, uncached
from airflow_torchx.runtime.each import files, report
from airflow_torchx.runtime.each.files import Entry, Journal, LastEntries
from airflow_torchx.runtime.each.group import ItemGroup
from airflow_torchx.runtime.job_root import TaskFolder
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder, Record, UnfinishedItem, failure
from airflow_torchx.runtime.replica.result import MAX_BYTES
from airflow_torchx.runtime.text import Redactor, to_bytes

if TYPE_CHECKING:
    from airflow_torchx.runtime.slots import NodeChecks

#: Each change of the record is a write to the shared disk. So the counts are renewed after the first of these seconds
#: if they have changed, and after the second for the time left.
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0
#: Tries to store the last entries, a second apart.
_LAST_TRIES = 30


class Sweep:
    """Keeps two journals: the task's, which all its jobs add to, and the job's own, which is for readers.

    :param on_progress: Is called when an item has succeeded.
    """

    def __init__(self, folder: JobFolder, plan: Plan, checks: NodeChecks, on_progress: Callable[[], None]) -> None:
        assert plan["each"]
        self._folder, self._plan, self._on_progress = folder, plan, on_progress
        items = plan["each"]["items"].split("\n")
        self.group = ItemGroup(plan["roles"][0], plan["grace"], checks, items, plan["each"]["allow_failures"])
        self._journal = Journal(TaskFolder(os.path.dirname(plan["private_dir"])).items)
        self._states = Journal(f"{folder.items}/{files.STATES}")
        #: The file of arguments, until it is written.
        self._arguments = b""
        self._total = len(items)
        self._succeeded: set[int] = set()
        #: The results by index while XCom can hold them all, and the size of their list as JSON.
        self._results: dict[int, Any] | None = {}
        self._results_size = len("null,") * self._total + 1
        self._unfinished: list[UnfinishedItem] | None = None
        self._progress, self._renewed_at = self.group.progress(), -math.inf
        self._next_flush = 0.0
        self._tenths_told = 0
        self._is_open = False
        self._fault: OSError | None = None

    def open(self) -> None:
        """Read what earlier runs have done. Call it once none of them can still be alive."""
        assert self._plan["each"]
        for path in (self._folder.items, os.path.dirname(self._journal.path)):
            os.makedirs(path, mode=0o700, exist_ok=True)
        if uncached.exists(self._journal.path):
            with open(self._journal.path, "rb", opener=uncached.open_current) as file:
                self._resume(LastEntries(file))
        self._arguments = to_bytes(Redactor(self._plan["secrets"]).text(self._plan["each"]["items"])) + b"\n"
        self._tenths_told, self._renewed_at = 10 * len(self._succeeded) // self._total, -math.inf
        self._is_open = True

    def save(self) -> None:
        """Store the items' new states. Call it before the orders that follow from them are sent."""
        for entry in self.group.entries:
            entry["app_id"] = self._plan["app_id"]
            self._journal.add(entry)
            self._show(entry)
            if entry["state"] == "SUCCEEDED":
                self._on_progress()
        is_due = time.monotonic() >= self._next_flush or self.group.ended
        if is_due or not self._fault:
            self._flush_journal()
        self.group.entries.clear()
        if is_due:
            self._next_flush = time.monotonic() + _SHORTEST_PAUSE
            with contextlib.suppress(OSError):
                self._journal.sync()
            self._flush_for_readers()
            self._tell_progress()

    def write_relayed(self, index: int, stream: str, data: bytes) -> None:
        """Write an item's output, which a supervisor on a host with another disk has sent."""
        with contextlib.suppress(OSError):
            files.append(self._folder.stream(record.ITEMS, files.stream_file(index, stream)), data)

    def close(self) -> None:
        """Store what is left once the group has ended, and gather the results."""
        group = self.group
        if not self._is_open:
            return
        self.save()
        for _ in range(_LAST_TRIES):
            if self._fault:
                time.sleep(1)
                self.save()
        group.notes.append(f"Items: {report.describe(group.progress())}")
        unfinished = group.unfinished()
        self._unfinished = report.unfinished(unfinished)
        if len(self._unfinished) < len(unfinished):
            where = f"{self._states.path} has them all"
            group.notes.append(f"XCom has room for only {len(self._unfinished):,} of the unfinished items; {where}")
        if self._results is None:
            self._write_results()

    def add_to(self, current: Record) -> None:
        """Put the counts in the record, and at the end also the results and the items that did not succeed."""
        if not self._is_open:
            return
        latest, age = self.group.progress(), time.monotonic() - self._renewed_at
        has_changed = {**latest, "seconds_left": None} != {**self._progress, "seconds_left": None}
        if current["ended"] or age >= (_SHORTEST_PAUSE if has_changed else _LONGEST_PAUSE):
            self._progress, self._renewed_at = latest, time.monotonic()
        current["progress"] = self._progress
        if current["ended"]:
            current["items"] = self._unfinished
            if self._results is not None:
                current["has_result"], current["result"] = True, list(map(self._results.get, range(self._total)))

    def _resume(self, earlier: LastEntries) -> None:
        for index in self.group.resume(earlier[index] for index in earlier):
            self._show(earlier[index])
        for index in earlier:  # After a requeue, the job's own file has their old states.
            if index not in self._succeeded:
                self._states.add(Entry(index=index, state="PENDING"))

    def _show(self, entry: Entry) -> None:
        shown = entry.copy()
        del shown["digest"]
        if entry["app_id"] == self._plan["app_id"]:
            del shown["app_id"]
        if entry["state"] == "SUCCEEDED":
            self._succeeded.add(entry["index"])
        if "result" in entry:
            size = len(files.as_json(entry["result"]))
            self._results_size += size - len("null")
            if self._results is not None and self._results_size <= MAX_BYTES:
                self._results[entry["index"]] = entry["result"]
            else:
                self._results = None
            if size > files.SHOWN_RESULT:
                shown["result"], shown["result_omitted"] = None, True
        self._states.add(shown)

    def _flush_journal(self) -> None:
        try:
            self._journal.flush()
        except OSError as error:
            if not self._fault:
                risk = "If the job ends before it can, the items that succeed from now on will run again"
                self.group.notes.append(f"{self._journal.path} cannot be written ({error.strerror}). {risk}")
            self._fault = error
        else:
            self._fault = None

    def _flush_for_readers(self) -> None:
        with contextlib.suppress(OSError):  # A full disk must not end the sweep.
            if self._arguments:
                atomic_files.write(f"{self._folder.items}/{files.ARGUMENTS}", self._arguments)
                self._arguments = b""
            self._states.flush()

    def _tell_progress(self) -> None:
        progress = self.group.progress()
        tenths = 10 * (progress["done"] + progress["failed"]) // self._total
        if self._tenths_told < tenths < 10 and not self.group.winding_down:
            self._tenths_told = tenths
            self.group.notes.append(f"Items: {report.describe(progress)}")

    def _write_results(self) -> None:
        group, path = self.group, f"{self._folder.items}/{files.RESULTS}"
        try:
            if self._fault:
                raise self._fault
            self._copy_results(path)
        except OSError as error:
            group.error = group.error or failure("application", f"the items' results could not be stored: {error}")
        else:
            group.notes.append(f"The results are over XCom's limit of 1 MiB, so result is None. They are in {path}")

    def _copy_results(self, path: str) -> None:
        with open(self._journal.path, "rb") as source, open(f"{path}.tmp", "w") as target:
            stored = LastEntries(source)
            for index in range(self._total):
                result = stored[index].get("result") if index in self._succeeded else None
                target.write(f"{',' if index else '['}\n{files.as_json(result)}")
            target.write("\n]\n")
        os.replace(f"{path}.tmp", path)
