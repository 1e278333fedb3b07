"""Schedulers whose nodes share a disk: the job's folder lives there, and a transport reaches it."""

from __future__ import annotations

import json
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from errno import EACCES, EEXIST, ENOENT, ENOTDIR, EPERM, EROFS
from functools import cached_property, partial
from typing import ClassVar
from uuid import uuid4

from torchx.specs import AppState

from airflow_torchx.backends.adapter import Adapter
from airflow_torchx.backends.client import TASK_LABEL, LogChunk, LogRange
from airflow_torchx.backends.containers import announce, plan_container
from airflow_torchx.backends.folders import Folders
from airflow_torchx.backends.outage import OUTAGES, retry_during_outage
from airflow_torchx.backends.planning import JobRoot, make_manifest, make_plan, show
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of, is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import Observation, SchedulerState
from airflow_torchx.runtime import record, remote_ops, secret_files
from airflow_torchx.runtime.record import JobFolder, Manifest, Plan
from airflow_torchx.runtime.text import readable, to_bytes
from airflow_torchx.transport import transport_for
from airflow_torchx.transport.base import P, R, Transport
from airflow_torchx.transport.runtime_zip import runtime

_UNWRITABLE = (EACCES, EPERM, EROFS, ENOTDIR, EEXIST, ENOENT)
_LOCK_SECONDS = 300
_LONGEST_REQUEST = 8 << 20
#: Bytes of several jobs' logs in one answer. After an outage, a thousand may each have a megabyte waiting.
_MOST_IN_A_BATCH = 32 << 20


@dataclass(frozen=True)
class Staged:
    """A job with its place on the cluster."""

    job: JobSpec
    plan: Plan
    folder: JobFolder
    #: The command that the scheduler is to run, once, on the allocation's first host.
    leader: list[str]

    @property
    def app_id(self) -> str:
        return self.plan["app_id"]


class BatchAdapter(Adapter):
    #: The module whose ``main`` leads the job.
    leader_module: ClassVar[str]

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self._roots = [cluster.job_root, cluster.index_root]
        self._folders = Folders(lambda *wanted: self.call(remote_ops.survey, self._roots, *wanted))

    @abstractmethod
    def _script(self, staged: Staged) -> str:
        """Return what the scheduler is sent, or refuse the job. It may fill in the plan's ``scheduler`` part."""

    @abstractmethod
    def _send(self, staged: Staged, script: str) -> str:
        """Queue the job, and return the scheduler's id. It raises as ``_enqueue`` does."""

    @abstractmethod
    def _words(self, app_ids: Sequence[str]) -> Mapping[str, Sequence[SchedulerState]]:
        """Return what the scheduler says of its current jobs of each name. Others' jobs are named by their ids."""

    def _history(self, forgotten: Mapping[str, Observation]) -> Mapping[str, Sequence[SchedulerState]]:
        """Return what the scheduler's accounts say of jobs that it has dropped, and that left no outcome."""
        return {}

    @cached_property
    def transport(self) -> Transport:
        return transport_for(self.cluster)

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Call the transport. A fault of the disk is an outage like any other, but a full disk is not."""
        try:
            return self.transport.call(function, *args, **kwargs)
        except OSError as error:
            if error.errno in record.FULL:
                where = f"{self.cluster.job_root} on {self.transport.place}"
                remedy = 'free some with `airflow torchx gc`, or name another cfg["job_root"]'
                raise DiskFull(f"There is no room in {where} ({error}); {remedy}") from error
            raise ClusterUnreachable(f"on {self.transport.place}: {error}") from error

    def preview(self, job: JobSpec, key: str) -> str:
        announce(job.app.roles, self.cluster.options)
        staged = self._stage(job, key, self._root.job(app_id_of(key)))
        return show(self._script(staged), staged.plan)

    def read(self, slices: Sequence[LogRange]) -> list[LogChunk]:
        known = self._folders.find([each.app_id for each in slices])
        wanted = [
            (known[app_id].folder.stream(replica, stream) if app_id in known else "", offset, limit, newest)
            for app_id, replica, offset, limit, stream, newest in slices
        ]
        budget = _MOST_IN_A_BATCH if len(known) > 1 else sys.maxsize
        return [LogChunk(*chunk) for chunk in self.call(remote_ops.read, wanted, budget)] if wanted else []

    def manifests(self, app_ids: Sequence[str] | None = None) -> list[Manifest]:
        app_ids = self.call(remote_ops.list_jobs, self._roots) if app_ids is None else app_ids
        found = [known.manifest for known in self._folders.find(app_ids, skip_unreadable=True).values()]
        return [manifest for manifest in found if manifest["scheduler"] == self.cluster.scheduler]  # Roots are shared.

    def latest_job(self, task: str) -> Manifest | None:
        app_id = self.call(record.read, self._root.latest_job(task))
        if not (app_id and is_ours(app_id) and self._folders.find([app_id])):
            return None
        return next(iter(self.manifests([app_id])), None)

    def request(self, app_id: str) -> str | None:
        if not self.manifests([app_id]):
            return None
        path = self._folders.find([app_id])[app_id].folder.request
        ((_, data, _),) = self.call(remote_ops.read, [(path, 0, _LONGEST_REQUEST, False)])
        return data.decode(errors="replace")

    def killed(self, folders: Mapping[str, str]) -> set[str]:
        """Of jobs that left no ending in their folders, return those that are known to have ended all the same."""
        observations = self.observe(list(folders))
        return {app_id for app_id, seen in observations.items() if seen.word and seen.word.state in ENDED}

    @cached_property
    def _root(self) -> JobRoot:
        return JobRoot(self._expanded(self.cluster.job_root))

    @cached_property
    def _python(self) -> str:
        python = self.cluster.options.python or self._default_python()
        return self._expanded(python) if python.startswith("~") else python

    def _expanded(self, path: str) -> str:
        return retry_during_outage(
            partial(self.call, remote_ops.expand, path), self.cluster.options.outage_limit, first_contact=True
        )

    def _stage(self, job: JobSpec, key: str, path: str) -> Staged:
        root, options = JobRoot.of(path), self.cluster.options
        plan = make_plan(job, key, self.handle(app_id_of(key)), root, options)
        for role, planned in zip(job.app.roles, plan["roles"], strict=True):
            planned["container"] = plan_container(role, job, self.cluster.scheduler, options)
        leader = [self._python, "-IS", root.runtime, self.leader_module, path]
        return Staged(job, plan, JobFolder(path), leader)

    def _default_python(self) -> str:
        return "python3"

    def _open(self, app_id: str) -> JobFolder:
        try:
            return JobFolder(self.call(remote_ops.open_job, self._roots, app_id))
        except ClusterUnreachable as error:
            if getattr(error.__cause__, "errno", None) not in _UNWRITABLE:
                raise
            remedy = "name a folder that this user can write and all nodes share"
            raise InvalidJob(f'cfg["job_root"]={self.cluster.job_root!r} is not writable {error}; {remedy}') from None

    @contextmanager
    def _exclusively(self, app_id: str) -> Iterator[None]:
        path, owner, deadline = self._open(app_id).submitting, uuid4().hex, time.monotonic() + _LOCK_SECONDS
        try:
            while not self.call(remote_ops.lock, path, owner) and time.monotonic() < deadline:
                time.sleep(0.1)
            yield
        finally:
            with suppress(ClusterUnreachable):  # The lock ends with the connection.
                self.call(remote_ops.unlock, owner)

    def _look_up(self, app_id: str) -> Observation:
        self._folders.forget(app_id)
        seen = self._folders.read([app_id])[app_id]
        # The manifest is written before the job is queued. Without one, the scheduler need not be asked.
        return super()._look_up(app_id) if seen.manifest and not seen.scheduler_id else seen

    def _enqueue(self, job: JobSpec, key: str) -> str:
        staged = self._stage(job, key, self._open(app_id_of(key)).path)
        folder, plan, root = staged.folder, staged.plan, JobRoot.of(staged.folder.path)
        script = self._script(staged)
        shared: dict[str, Callable[[], bytes]] = {root.runtime: lambda: runtime().data}
        if job.workspace:
            shared[root.workspace(job.workspace.digest)] = job.workspace.archive
        files = {path: shared[path]() for path in self.call(remote_ops.absent, list(shared))}
        files[folder.request] = to_bytes(show(script, plan))
        files[folder.manifest] = json.dumps(make_manifest(job, plan, root)).encode()
        if TASK_LABEL in job.labels:
            files[root.latest_job(job.labels[TASK_LABEL])] = staged.app_id.encode()
        try:
            self.call(remote_ops.stage, folder.path, plan, files)
            scheduler_id = self._send(staged, script)
        except (InvalidJob, DiskFull):
            with suppress(ClusterUnreachable):
                self.call(remote_ops.unstage, folder.path)
            raise
        with suppress(ClusterUnreachable, DiskFull):  # The job can be found by its name too.
            self.call(remote_ops.write, {folder.receipt: scheduler_id.encode()})
        return scheduler_id

    def _remove_secrets(self, ended: Sequence[Observation]) -> None:
        paths = [seen.job_dir for seen in ended if seen.job_dir and seen.has_plan and self._cannot_run_again(seen)]
        if paths:
            with suppress(*OUTAGES):
                self.call(secret_files.remove_secrets_of, paths)

    def _cannot_run_again(self, seen: Observation) -> bool:
        """Tell whether an ended job is over for good. One that is only lost may be in another cluster's queue."""
        return bool(seen.word or seen.withdrawn or seen.settled)

    def _withdraw(self, app_id: str, why: str) -> None:
        folder = JobFolder(self.call(remote_ops.open_job, self._roots, app_id))
        self.call(remote_ops.write, {folder.withdrawn: why.encode()}, replace=False)

    def observe(self, app_ids: Sequence[str]) -> dict[str, Observation]:
        words = self._words(app_ids)
        self._folders.make_room(app_ids)
        live = [name for name, said in words.items() if _is_live(said)]
        waiting = [name for name in live if words[name][0].state == AppState.PENDING]
        observations = self._folders.read(app_ids, live, waiting)
        forgotten = {}
        for app_id, seen in observations.items():
            seen.word = seen.pick(words.get(app_id, ()))
            if not (seen.word or seen.fault or seen.settled):
                forgotten[app_id] = seen
        history = self._history(forgotten) if forgotten else {}
        for app_id, seen in forgotten.items():
            seen.word = seen.pick(history.get(app_id, ()))
        self._explain_false_starts(observations.values())
        return observations

    def _explain_false_starts(self, observations: Iterable[Observation]) -> None:
        """Quote the scheduler's log for jobs that failed before their leader could write a record."""
        failed = [
            (seen, seen.word, JobFolder(seen.job_dir).scheduler_log)
            for seen in observations
            if seen.word and seen.word.state == AppState.FAILED and seen.job_dir and not (seen.record or seen.word.kind)
        ]
        logs = self.call(remote_ops.read, [(path, 0, 2000, True) for _, _, path in failed]) if failed else []
        for (seen, word, _), (_, data, _) in zip(failed, logs, strict=True):
            said = readable(data).strip().rpartition("\n")[2]
            remedy = 'check that its nodes share cfg["job_root"], and have cfg["python"]'
            seen.word = word._replace(reason=f"the job could not start: {said or word.reason}; {remedy}")


def _is_live(words: Sequence[SchedulerState]) -> bool:
    return len(words) == 1 and words[0].state not in ENDED
