"""A scheduler like Slurm. The job folders are real files, and each job starts with the real `lead`."""

import json
from dataclasses import dataclass
from typing import Any

from torchx.specs import AppState

from airflow_torchx.backends.batch import BatchClient
from airflow_torchx.exceptions import ClusterUnreachable, QueueFull
from airflow_torchx.models.verdict import SchedulerState
from airflow_torchx.runtime import atomic_files, leader, record, remote_ops
from airflow_torchx.runtime.record import JobFolder, Record, failure
from airflow_torchx.transport.base import LocalTransport

GRACE, LOOK_FOR_WITHDRAWAL = 20, 5
#: Each has a scheduler and a disk of its own.
SITES = ("here", "there")


@dataclass
class Job:
    """It is also the leader's allocation."""

    cluster: Any
    site: str
    name: str
    folder: JobFolder
    scheduler_id: str
    #: Its submission timed out, and was still on its way then.
    late: bool
    #: None until the submission lands.
    scheduler_state: SchedulerState | None = None
    process: Any = None
    forgotten: bool = False
    #: Why the scheduler is ending it.
    signalled: str | None = None
    exit_code: int | None = None
    ran: bool = False
    running: bool = False
    succeeded: bool = False
    #: By its program's own fault.
    failed: bool = False

    enforces_limits = True
    plan = {"secrets": ()}  # noqa: RUF012

    @property
    def state(self):
        return self.scheduler_state and self.scheduler_state.state

    def become(self, state, kind=None):
        self.scheduler_state = SchedulerState(self.scheduler_id, state, kind=kind)

    def start(self):
        self.become(AppState.RUNNING)
        self.process = self.cluster.world.spawn(self._lead)

    def signal(self, kind):
        if self.state == AppState.RUNNING:
            self.signalled = self.signalled or kind
        elif self.state == AppState.PENDING:
            self._ended_by(kind)

    def lose_node(self, *, requeue):
        self.process.crash()
        self.running = False
        if requeue and not (self.signalled or self.forgotten):
            self.become(AppState.PENDING)
        else:
            self._ended_by(self.signalled or "node_failure")

    def _lead(self):
        code = leader.lead(self)
        self.cluster.world.step()
        if self.signalled:
            self._ended_by(self.signalled)
        else:
            self.become(AppState.FAILED if code else AppState.SUCCEEDED)

    def _ended_by(self, kind):
        self.become(AppState.CANCELLED if kind == "cancelled" else AppState.FAILED, kind)


class Program:
    """Stands in for `Leader`: it runs until it is told its exit code, or is stopped."""

    def __init__(self, job):
        self._job, self._world = job, job.cluster.world

    def run(self):
        job, error = self._job, None
        job.ran = job.running = True
        job.succeeded = job.failed = False
        self._record(ended=False)
        while job.exit_code is None and not job.signalled and not atomic_files.read(job.folder.withdrawn):
            self._world.sleep(LOOK_FOR_WITHDRAWAL)
        if job.exit_code is None:
            self._world.sleep(GRACE)
            error = failure("cancelled" if atomic_files.read(job.folder.withdrawn) else "preempted", "stopped")
        elif job.exit_code:
            error = {**failure("application", "it failed", exit_code=job.exit_code), "role": "worker", "replica": 0}
        job.running = False
        self._world.step()
        self._record(ended=True, error=error)
        job.succeeded, job.failed = not error, bool(error and error["role"])
        return error

    def _record(self, ended, error=None):
        outcome = {"ended": ended, "error": error, "has_result": False, "result": None}
        replica = {"role": "worker", "replica": 0, "host": "n1", "state": "RUNNING", "exit_code": None}
        rest = {"host": "n1", "replicas": [replica], "restarts": 0, "events": []}
        status = Record(version=record.VERSION, scheduler_id=self._job.scheduler_id, **outcome, **rest)
        atomic_files.write(self._job.folder.record, json.dumps(status).encode())


class ModelCluster:
    def __init__(self, world):
        self.world, self.jobs = world, []
        #: "scheduler" or "disk", if one does not answer.
        self.down = None
        #: How the next submissions time out: they have "landed", are "late", or are "lost".
        self.timeouts = []
        self.failed_to_answer = False
        #: The sites that an outage strikes, and those that are at a limit on queued jobs.
        self.struck, self.full = set(SITES), set()

    def reach(self, site, part):
        self.world.step()
        if self.down == part and site in self.struck:
            self.failed_to_answer = True
            raise ClusterUnreachable(f"the {part} is down")

    def listed(self, site, name):
        named = [job for job in self.jobs if (job.site, job.name) == (site, name)]
        return [job for job in named if job.scheduler_state and not job.forgotten]

    def submit(self, site, name, folder):
        if site in self.full:
            raise QueueFull("too many jobs")
        timeout = self.timeouts.pop(0) if self.timeouts else None
        job = Job(self, site, name, folder, str(len(self.jobs) + 1), late=timeout == "late")
        if timeout != "lost":
            self.jobs.append(job)
        if not job.late:
            job.become(AppState.PENDING)
        if timeout:
            raise ClusterUnreachable("the submission timed out")
        return job.scheduler_id


class Disk(LocalTransport):
    def __init__(self, model, site):
        self._model, self._site = model, site

    def call(self, function, *args, **kwargs):
        if function is not remote_ops.unlock:  # A lock ends with its process, too.
            self._model.reach(self._site, "disk")
        return function(*args, **kwargs)


class ModelScheduler(BatchClient):
    leader_module = __name__

    def __init__(self, cluster, model, site):
        super().__init__(cluster)
        self._model, self._site, self.host.transport = model, site, Disk(model, site)

    def _script(self, planned):
        return ""

    def _send(self, planned, script):
        self._model.reach(self._site, "scheduler")
        return self._model.submit(self._site, planned.app_id, planned.folder)

    def list_jobs(self, app_ids):
        self._model.reach(self._site, "scheduler")
        return {app_id: [job.scheduler_state for job in self._model.listed(self._site, app_id)] for app_id in app_ids}

    def cancel(self, app_id):
        self._model.reach(self._site, "scheduler")
        for job in self._model.listed(self._site, app_id):
            job.signal("cancelled")
