"""Turns the files of arrays' elements into observations, and remembers those that need not be read again."""

from collections.abc import Mapping, Sequence
from copy import copy

from airflow_torchx.models.array import indices_in
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import ABANDONED, Observation, SchedulerState
from airflow_torchx.runtime.array.files import Element, Survey


class EndedElements:
    """The elements that have ended while their array runs on. A poll reads only the others."""

    def __init__(self) -> None:
        self._known: dict[int, Observation] = {}

    def to_skip(self, rows: Sequence[SchedulerState]) -> list[int]:
        for index in _live_indices(rows):  # It may have been requeued.
            self._known.pop(index, None)
        return list(self._known)

    def observe(self, job: Observation, indices: Sequence[int], found: Survey, rows: Sequence[SchedulerState]) -> None:
        """Set the array's ``elements``."""
        read, live = {each["index"]: _observation(each) for each in found["elements"]}, _live_indices(rows)
        every = {**self._known, **read}
        ended = {index: each for index, each in every.items() if each.record and each.record["ended"]}
        self._known = {index: each for index, each in ended.items() if index not in live} if live else {}
        job.results_file = found["results_file"]
        job.elements = {index: copy(every[index]) if index in every else Observation() for index in indices}
        for element in job.elements.values():
            element.withdrawn = job.withdrawn or element.withdrawn


def live_jobs(listed: Mapping[str, Sequence[SchedulerState]]) -> set[str]:
    return {app_id for app_id, rows in listed.items() if any(row.state not in ENDED for row in rows)}


def _live_indices(rows: Sequence[SchedulerState]) -> set[int]:
    return {index for row in rows if row.state not in ENDED for index in indices_in(row.scheduler_id)}


def _observation(element: Element) -> Observation:
    return Observation(
        record=element["record"],
        withdrawn=element["withdrawn"],
        certain=element["idle"] > ABANDONED,
        result_omitted=element["result_omitted"],
    )
