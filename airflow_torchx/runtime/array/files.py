"""The files of an array's elements, and the operations on them that a transport runs."""

from __future__ import annotations

import contextlib
import os
import time
from typing import TypedDict

from airflow_torchx.runtime import atomic_files, record, uncached
from airflow_torchx.runtime.each.files import RESULTS, SHOWN_RESULT, as_json
from airflow_torchx.runtime.record import JobFolder, Record
from airflow_torchx.runtime.replica.result import MAX_BYTES


class ElementFolder(JobFolder):
    """An element's folder. The element stops if its own key is withdrawn, or the array's."""

    def __init__(self, array: JobFolder, index: int) -> None:
        super().__init__(f"{array.elements}/{index}")
        self._array = array
        self.manifest, self.scheduler_log = array.manifest, array.element_log(str(index))

    def is_withdrawn(self) -> bool:
        return self._array.is_withdrawn() or super().is_withdrawn()

    def stop_reason(self, run: int) -> str | None:
        return super().stop_reason(run) or self._array.stop_reason(run)

    def read_record(self) -> Record | None:
        text = atomic_files.read(self.record)
        return record.decode(text) if text else None


class Element(TypedDict):
    index: int
    record: Record | None
    result_omitted: bool
    withdrawn: str | None
    #: The seconds since its leader was last known to be alive.
    idle: float


class Survey(TypedDict):
    #: Those that have started.
    elements: list[Element]
    #: Where the results are, if the array has ended and they are too large for XCom.
    results_file: str | None


def all_indices(array: JobFolder) -> list[int]:
    """Return the indices that the script asks for, also those that succeeded in earlier jobs."""
    return list(record.decode(atomic_files.read(array.manifest) or "")["array"]["indices"])


def carry_over(job: str, successes: str, indices: list[int]) -> list[int]:
    """Give a new job the records of the elements that succeeded in earlier ones. Return the indices of the others.

    :param successes: The folder in which the task's elements leave those records.
    """
    folder = JobFolder(job)
    os.makedirs(folder.elements, mode=0o700, exist_ok=True)
    done = set(_indices(successes) if uncached.exists(successes) else ()).intersection(indices)
    for index in done:
        element, text = ElementFolder(folder, index), atomic_files.read(f"{successes}/{index}") or ""
        os.makedirs(element.path, mode=0o700, exist_ok=True)
        atomic_files.write(element.record, text.encode(), replace=False)
    return [index for index in indices if index not in done]


def survey(folder: JobFolder, known: list[int] | None) -> Survey:
    """Read the elements' records, but for those that are ``known``. With None, the array is over, and all are read."""
    elements, size = [], 0
    for index in set(_indices(folder.elements)).difference(known or ()):
        element = _read(ElementFolder(folder, index), index)
        elements.append(element)
        size += len(as_json(_result(element["record"]))) + 1
        if known is not None or size > MAX_BYTES:
            _omit_large_result(element)
    return Survey(
        elements=elements, results_file=_write_results(folder) if known is None and size > MAX_BYTES else None
    )


def _indices(folder: str) -> list[int]:
    return [int(name) for name in uncached.names(folder) if name.isdecimal()]


def _read(folder: ElementFolder, index: int) -> Element:
    current = folder.read_record()
    element = Element(index=index, record=current, result_omitted=False, withdrawn=None, idle=0)
    if current and not current["ended"]:
        element["idle"] = time.time() - os.stat(folder.record).st_mtime
        element["withdrawn"] = atomic_files.read(folder.withdrawn)
    return element


def _result(current: Record | None) -> object:
    return current["result"] if current and not current["error"] else None


def _omit_large_result(element: Element) -> None:
    current = element["record"]
    if current and len(as_json(current["result"])) > SHOWN_RESULT:
        current["result"], element["result_omitted"] = None, True


def _write_results(folder: JobFolder) -> str:
    """Write the list of all results, unless it is newer than every record. Return where the results are."""
    path, elements = f"{folder.items}/{RESULTS}", [ElementFolder(folder, index) for index in all_indices(folder)]
    changed = max(os.path.getmtime(each.record) for each in elements if os.path.exists(each.record))
    if uncached.exists(path) and os.path.getmtime(path) > changed:
        return path
    draft = f"{path}.{os.urandom(6).hex()}.tmp"
    try:
        os.makedirs(folder.items, mode=0o700, exist_ok=True)
        with open(draft, "w") as file:
            for place, element in enumerate(elements):
                file.write(f"{',' if place else '['}\n{as_json(_result(element.read_record()))}")
            file.write("\n]\n")
        os.replace(draft, path)
    except OSError:  # A full disk must not hide the outcome.
        with contextlib.suppress(OSError):
            os.unlink(draft)
        return f"{folder.elements}/INDEX/{record.RECORD}"
    return path
