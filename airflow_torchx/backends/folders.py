"""What the job folders of one cluster say, remembered so that a job with no news costs next to nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.models.handle import is_ours
from airflow_torchx.models.verdict import ABANDONED, Observation
from airflow_torchx.runtime import record, remote_ops
from airflow_torchx.runtime.record import JobFolder, Manifest, Record

#: ``clerk.survey``, on the cluster and with its roots.
Survey = Callable[[dict[str, str | None], dict[str, str], list[str]], dict[str, remote_ops.Files]]

_MOST_OTHERS = 1024


@dataclass(slots=True)
class Known:
    folder: JobFolder
    manifest: Manifest
    #: The record as it was last read, if the job had not ended, and its ``clerk.Files.stamp``.
    record: Record | None = None
    stamp: str | None = None


class Folders:
    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._known: dict[str, Known] = {}

    def find(self, app_ids: Sequence[str], *, skip_unreadable: bool = False) -> dict[str, Known]:
        """Return those of the jobs that were submitted. A folder that cannot be read is an outage."""
        unknown = [app_id for app_id in app_ids if app_id not in self._known]
        for app_id, seen in self.read(unknown).items():
            if seen.fault and seen.job_dir and app_id not in self._known and not skip_unreadable:
                raise ClusterUnreachable(seen.fault)
        return {app_id: self._known[app_id] for app_id in app_ids if app_id in self._known}

    def forget(self, app_id: str) -> None:
        self._known.pop(app_id, None)

    def make_room(self, needed: Sequence[str]) -> None:
        """Forget the other jobs once they are many. A triggerer or an API server keeps one adapter for months."""
        if len(self._known) > len(needed) + _MOST_OTHERS:
            self._known = {app_id: known for app_id in needed if (known := self._known.get(app_id))}

    def read(
        self, app_ids: Sequence[str], live: Iterable[str] = (), waiting: Iterable[str] = ()
    ) -> dict[str, Observation]:
        """Look at the jobs in one batch. Of one that its scheduler calls ``live``, only a new record is news."""
        known = {app_id: each for app_id in app_ids if (each := self._known.get(app_id))}
        paths = {each: known[each].folder.path if each in known else None for each in app_ids if is_ours(each)}
        stamps = {each: stamp for each in live if each in known and (stamp := known[each].stamp) is not None}
        found = self._survey(paths, stamps, list(waiting)) if paths else {}

        def observe(app_id: str) -> Observation:
            if app_id in found:
                return self._parse(app_id, found[app_id])
            return _remembered(known[app_id]) if app_id in known else Observation(foreign=True)

        return {app_id: observe(app_id) for app_id in app_ids}

    def _parse(self, app_id: str, files: remote_ops.Files) -> Observation:
        seen = Observation(job_dir=files["path"], withdrawn=files["withdrawn"], fault=files["fault"])
        seen.certain, seen.has_plan = files["idle"] > ABANDONED, files["has_plan"]
        if not files["path"]:  # It was deleted, if it was ever there.
            self.forget(app_id)
        try:
            if files["path"] and files["manifest"]:
                self._known[app_id] = Known(JobFolder(files["path"]), record.decode(files["manifest"]))
            seen.record = record.decode(files["record"]) if files["record"] else None
        except ValueError as error:
            seen.fault = f"the record in {files['path']} cannot be read: {error}"
        seen.claimed_by = seen.record["scheduler_id"] if seen.record else files["claim"]
        seen.scheduler_id = seen.claimed_by or files["receipt"]
        if known := self._known.get(app_id):
            seen.manifest = known.manifest
            lasts = not seen.fault and (not seen.record["ended"] if seen.record else not files["claim"])
            known.record, known.stamp = (seen.record, files["stamp"]) if lasts else (None, None)
        return seen


def _remembered(known: Known) -> Observation:
    claimed_by = known.record["scheduler_id"] if known.record else None
    return Observation(
        manifest=known.manifest,
        record=known.record,
        scheduler_id=claimed_by,
        claimed_by=claimed_by,
        job_dir=known.folder.path,
    )
