"""One try's dealings with the cluster. A crash between any two of its steps leaves a ledger that the next can trust."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from hashlib import sha256
from typing import Any, Protocol

from torchx.specs import AppState

from airflow_torchx.backends.client import TASK_LABEL, ClusterClient
from airflow_torchx.backends.outage import OUTAGES, retry_during_outage
from airflow_torchx.client.job import cancel
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import ClusterUnreachable, DiskFull, InvalidJob, TorchXError
from airflow_torchx.models.handle import Handle, new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.recovery import Recovery, budget, hosts_to_avoid
from airflow_torchx.models.status import JobStatus, exception_for, headline
from airflow_torchx.runtime.record import Failure
from airflow_torchx.task import decisions
from airflow_torchx.task.decisions import Step
from airflow_torchx.task.state import (
    SUBMITTER_LABEL,
    ClusterRef,
    SubmittedJob,
    Submitter,
    TaskState,
    TryInfo,
    decode,
    encode,
)

IF_IT_RUNS_ON = "If it runs on, the next try or `airflow torchx list --orphans` finds it"
#: Seconds beyond its grace period for which a task that is giving up waits to see its job end.
_LAST_WAIT = 30.0


class Task(Protocol):
    """What the life cycle needs of Airflow."""

    name: str
    #: Names the task instance on a cluster. It is the same in every try, and after a clear.
    identity: str
    turn: TryInfo

    def load(self) -> object: ...

    def save(self, ledger: dict[str, Any]) -> None: ...

    def say(self, line: str) -> None:
        """Write to the task log."""

    def announce(self, handle: str) -> None:
        """Publish the handle of the job now being watched."""

    def client(self, place: ClusterRef) -> ClusterClient: ...

    def will_retry(self, error: BaseException, turn: TryInfo | None = None) -> bool: ...


class TaskRunner:
    def __init__(self, task: Task, interval: float = 10) -> None:
        self._task, self._interval = task, interval
        self._begin(decode(task.load()))
        #: The last that was seen of the job.
        self.status: JobStatus | None = None
        self._watch: Watch | None = None
        #: The cursor after the last lines that reached the task log.
        self._shown: Mapping[str, Any] | None = None

    def _begin(self, stored: TaskState | None) -> None:
        self._stored = stored
        self.ledger = decisions.begin(stored, self._task.turn, time.time(), new_key(self._task.name))
        #: This try has been on a worker before, and has its own ledger.
        self.carries_on = bool(stored and decisions.is_same_try(stored.turn, self._task.turn))

    @property
    def is_blank(self) -> bool:
        """Whether Airflow has no ledger: no try has left one, or it was deleted."""
        return self._stored is None

    @property
    def job(self) -> SubmittedJob:
        if self.ledger.job is None:
            raise TorchXError("The task state no longer names this task's job; find it with `airflow torchx list`")
        return self.ledger.job

    @property
    def client(self) -> ClusterClient:
        """The job's backend. It raises if the job cannot be seen from here, where it would seem to be lost."""
        job = self.job
        client = self._task.client(job.place)
        if not job.handle or (job.ending and decisions.next_step(self.ledger, job.place) == Step.RETIRE):
            return client
        if job.host:
            client.check_host(self._app_id, job.host)
        moved = job.submitted and job.lineage == self.ledger.lineage and job.endpoint not in (None, _endpoint(client))
        if moved and not client.manifests([self._app_id]):
            raise ClusterUnreachable(
                f"The connection {job.place.conn_id!r} now names another host, which does not know {job.name}. "
                "Change the connection back, or make sure that the job has ended and clear the task"
            )
        return client

    @property
    def may_be_running(self) -> bool:
        return bool(self.ledger.job and not self.job.ending)

    def recover(self, place: ClusterRef, client: ClusterClient) -> None:
        """Make a lost ledger again from the task's latest job, if the cluster has one."""
        limit = client.cluster.options.outage_limit
        manifest = retry_during_outage(partial(client.latest_job, self._task.identity), limit, first_contact=True)
        if not manifest:
            return
        by = Submitter.model_validate_json(manifest["labels"][SUBMITTER_LABEL])
        if not decisions.is_same_task(by.turn, self._task.turn):
            return
        # A manifest is written before its job is queued, so the job does not count as submitted yet.
        handle = client.handle(manifest["app_id"])
        job = SubmittedJob(key=by.key, place=place, lineage=by.lineage, try_number=by.turn.try_number, handle=handle)
        self._task.say(f"The task's state is gone, but the cluster has {job.name} from try {job.try_number}")
        found = TaskState(turn=by.turn, started=by.started, lineage=by.lineage, job=job)
        self._task.save(encode(found))
        self._begin(found)

    def submit_or_adopt(self, place: ClusterRef, client: ClusterClient, build: Callable[[], JobSpec]) -> None:
        """Submit the job, or adopt an earlier try's. ``build`` is only called if one may have to be submitted."""
        if not self.is_blank:  # A ledger with no job would keep the next try from looking on the cluster.
            self._keep(self.ledger)
        while True:
            step = decisions.next_step(self.ledger, place)
            if step == Step.RETIRE:
                self._cancel_previous_job(place)
            elif step == Step.ADOPT:
                self._adopt()
                break
            elif self._submit(place, client, build()):
                break
        self._task.announce(self._handle)

    def inherit_timeout(self, limit: float, timeout: BaseException) -> None:
        """If the try before ran out of time, give up its job, and raise ``timeout`` if that was to leave no retry."""
        before = self._stored
        if not (before and decisions.overran(before, self.ledger, limit)):
            return
        job = self.job
        if job.final or not (
            job.condemned or (not job.ending and decisions.cancelled_at_deadline(before, self._status_past_doubt()))
        ):
            return
        if self._task.will_retry(timeout, before.turn):
            self.mark_for_cancel()
            return
        self._task.say(f"Submitting nothing: try {before.turn.try_number} ran out of time, which is not retried")
        self.ledger = self.ledger.updated(started=before.started)
        raise timeout

    def attach(self, place: ClusterRef, handle: str) -> None:
        """Watch a job that another task, or a person, submitted."""
        ledger = self.ledger
        if not (ledger.job and ledger.job.handle == handle and ledger.job.try_number == ledger.turn.try_number):
            job = SubmittedJob(key=None, handle=handle, submitted=True, **self._origin(place))
            self._keep(ledger.updated(job=job, attempts=(), inherited=0, cursor=None))
            self._task.say(f"Watching {handle}")
        self._task.announce(handle)

    def watch(self, timeout: float | None = None) -> JobStatus | None:
        """Log the job's news until it ends or the timeout passes. Return None if the cluster is not answering."""
        status = None
        for status, lines in follow(self.client, self._watching, timeout):
            self.status = status or self.status
            self._tell(lines)
        return status

    def poll_once(self) -> JobStatus:
        """Take the status of a job that the task does not wait for, if the cluster answers at once."""
        self.status = JobStatus(self._handle, AppState.SUBMITTED, scheduler_id=self.job.scheduler_id)
        with suppress(ClusterUnreachable):
            status = self.client.statuses([self._app_id])[self._app_id]
            self.status = replace(status, state=AppState.SUBMITTED) if status.state == AppState.UNKNOWN else status
        return self.status

    def pause(self, cancel_at: float | None = None) -> dict[str, Any]:
        """Note how far the log has been shown, as this try is about to give up its worker. Return that cursor."""
        cursor = self._watching.cursor
        self._keep(self.ledger.updated(cursor=cursor, cancel_at=cancel_at))
        return cursor

    def resume(self, cursor: Mapping[str, Any] | None) -> None:
        """Carry on from where a trigger got to."""
        if self.ledger.cancel_at is not None and time.time() < self.ledger.cancel_at:
            self._keep(self.ledger.updated(cancel_at=None))
        self._watch, self._shown = None, cursor

    def confirm(self, state: AppState, error: Failure | None) -> JobStatus:
        """Fetch the whole outcome and the last lines of a job that a trigger saw end."""
        self.status = status = decisions.with_verdict(self._fetch_status(), state, error)
        limit = self.client.cluster.options.outage_limit
        self._tell(retry_during_outage(partial(self._watching.catch_up, self.client, status), limit))
        return status

    def settle(self, status: JobStatus, recovery: Recovery | None = None) -> bool:
        """Note how the job ended, and tell whether another is to take its place in this try."""
        ledger = decisions.after_ending(self.ledger, status)
        again = bool(status.error) and decisions.wants_resubmit(ledger, recovery)
        if ledger.job and ledger.job.key and status.error and not again:
            # A job that we cancel is not watched any further, so this cancel is a person's.
            by_a_person = status.state == AppState.CANCELLED
            final = by_a_person or not self._task.will_retry(exception_for(status.error, *ledger.history))
            ledger = ledger.updated(job=ledger.job.updated(final=final))
            if decisions.may_turn_up(status):  # Nobody would be watching it.
                self._keep(self.ledger.updated(job=self.job.updated(final=final, condemned=True)))
                self._try_to_cancel(ended=True)
        self._keep(ledger)
        if again and status.error:
            kind = status.error["kind"]
            used = sum(attempt["kind"] == kind for attempt in ledger.attempts[ledger.inherited :])
            self._task.say(f"Resubmitting ({kind}, {used} of {budget(recovery, kind)}): {headline(status.error)}")
        return again

    def mark_for_cancel(self) -> None:
        """Bar later tries from adopting the job, in case this one dies before it has cancelled it."""
        self._keep(self.ledger.updated(job=self.job.updated(condemned=True)))

    def stop(self, why: str, timeout: float | None = None) -> None:
        """Cancel the job as this try gives up. If it is not seen to end, say so and leave it to the next try."""
        self._task.say(f"Cancelling {self.job.name}: {why}")
        status = self._try_to_cancel(timeout=timeout)
        if status:
            self.status = status
            self._task.say(f"Saw {self.job.name} end")
        self._watch = None  # A signal may have come between its reading lines and their being shown.
        self._show_rest(status)
        if status:
            self._keep(decisions.after_ending(self.ledger, status))

    def _submit(self, place: ClusterRef, client: ClusterClient, spec: JobSpec) -> bool:
        is_new = self.ledger.job is None
        if is_new:
            key = new_key(spec.app.name)
            app_id = client.app_id_for(key)
            where = {"host": app_id and client.pin(app_id), "endpoint": _endpoint(client), **self._origin(place)}
            job = SubmittedJob(key=key, handle=app_id and client.handle(app_id), **where)
            self._keep(self.ledger.updated(job=job, cursor=None))
        elif self.job.handle and self.job.host:
            client.check_host(self._app_id, self.job.host)
        ledger = self.ledger
        by = Submitter(key=str(self.job.key), turn=ledger.turn, started=ledger.started, lineage=ledger.lineage)
        labels = {**spec.labels, TASK_LABEL: self._task.identity, SUBMITTER_LABEL: by.model_dump_json()}
        avoid = hosts_to_avoid(spec.recovery, ledger.attempts)
        try:
            sent = client.start(replace(spec, lineage=ledger.lineage, avoid_hosts=avoid, labels=labels), by.key)
        except (InvalidJob, DiskFull):
            if is_new:  # Nothing was queued.
                self._keep(self.ledger.updated(job=None))
            raise
        if sent.scheduler_id is None and not is_new:  # An earlier try withdrew the key before it had a job.
            self.mark_for_cancel()
            return False
        job = self.job.updated(handle=client.handle(sent.app_id), scheduler_id=sent.scheduler_id, submitted=True)
        self._keep(
            self.ledger.updated(job=job if sent.adopted else job.updated(try_number=self.ledger.turn.try_number))
        )
        if sent.adopted and not is_new:
            self._adopt()
        else:
            self._task.say(f"Submitted {job.name} as {job.handle}")
        return True

    def _adopt(self) -> None:
        if self.job.try_number != self.ledger.turn.try_number:
            self._task.say(f"Adopted {self.job.name} from try {self.job.try_number}")

    def _cancel_previous_job(self, new_place: ClusterRef) -> None:
        job, ledger = self.job, self.ledger
        if job.ending:
            self._task.say(f"The {job.name} of try {job.try_number} ended as {job.ending}; a new one takes its place")
        else:
            why = "the task was cleared" if job.lineage != ledger.lineage else "a new one takes its place"
            self._task.say(f"Cancelling {job.name} from try {job.try_number}: {why}")
        if job.ending and job.place != new_place:  # A task must be able to leave a cluster that is gone for good.
            self._try_to_cancel(ended=True)
        elif job.handle and job.ending != AppState.SUCCEEDED.name:
            status = cancel(self.client, self._app_id, ended=bool(job.ending))
            self._show_rest(status)
            ledger = decisions.after_ending(ledger, status)
        if decisions.next_step(ledger, new_place) == Step.ADOPT:  # It succeeded before the cancel reached it.
            self._keep(ledger)
            return
        self._keep(ledger.updated(job=None, cursor=None))
        self.status = self._watch = self._shown = None

    def _show_rest(self, end: JobStatus | None) -> None:
        """Show the last lines of a job that was cancelled, as no watcher will come for them."""
        if self.job.handle and not self.job.ending and self.job.lineage == self.ledger.lineage:
            client, watch = self.client, self._watching
            with suppress(*OUTAGES):
                self._tell(watch.catch_up(client, end) if end else watch.break_off(client))

    def _fetch_status(self) -> JobStatus:
        limit = self.client.cluster.options.outage_limit
        return retry_during_outage(partial(self.client.statuses, [self._app_id]), limit)[self._app_id]

    def _status_past_doubt(self) -> JobStatus:
        updates = follow(self.client, Watch(self._app_id, logs=False, interval=self._interval))
        return next(status for status, _ in updates if status and status.state != AppState.UNKNOWN)

    def _try_to_cancel(self, *, ended: bool = False, timeout: float | None = None) -> JobStatus | None:
        try:
            if not self.job.handle:
                raise ClusterUnreachable("the scheduler has not told its id")
            options = self.client.cluster.options
            timeout = min(options.outage_limit, options.grace_period + _LAST_WAIT) if timeout is None else timeout
            return cancel(self.client, self._app_id, ended=ended, timeout=timeout)
        except Exception as problem:  # The caller has an outcome of its own to report, which this must not hide.
            self._task.say(f"Did not see {self.job.name} end: {problem}. {IF_IT_RUNS_ON}")
            return None

    @property
    def _handle(self) -> str:
        return str(self.job.handle)

    @property
    def _app_id(self) -> str:
        return Handle.parse(self._handle).app_id

    @property
    def _watching(self) -> Watch:
        self._watch = self._watch or Watch(self._app_id, self._shown or self.ledger.cursor, interval=self._interval)
        return self._watch

    def _origin(self, place: ClusterRef) -> dict[str, Any]:
        return {"place": place, "lineage": self.ledger.lineage, "try_number": self.ledger.turn.try_number}

    def _tell(self, lines: Iterable[str]) -> None:
        for line in lines:
            self._task.say(line)
        self._shown = self._watching.cursor

    def _keep(self, ledger: TaskState) -> None:
        self.ledger = ledger
        if ledger != self._stored:
            self._task.save(encode(ledger))
            self._stored = ledger


def _endpoint(client: ClusterClient) -> str:
    """Return a digest of the connection's host. The host itself may be an address with credentials in it."""
    return sha256((client.cluster.endpoint.place or "").encode()).hexdigest()[:12]
