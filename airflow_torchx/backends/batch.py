"""The base of the schedulers that start a job from a script, on nodes that share a disk: Slurm, LSF and local."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import ClassVar, NamedTuple

from airflow_torchx.backends.base import SchedulerClient
from airflow_torchx.backends.containers import plan_container, warn_of_unused
from airflow_torchx.backends.disk_store import DiskJobStore
from airflow_torchx.backends.planning import make_plan, show
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.models import array_verdict
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import app_id_of, handle_of, new_key
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import Observation, SchedulerState
from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.text import last_line, readable
from airflow_torchx.transport.runtime_zip import runtime

#: The jobs that a scheduler lists under each name. A submission that timed out can leave more than one.
Listing = Mapping[str, Sequence[SchedulerState]]


class PlannedJob(NamedTuple):
    """A job with its plan and its folder on the cluster."""

    job: JobSpec
    plan: Plan
    folder: JobFolder
    #: The command that the scheduler is to run, once, on the allocation's first host.
    leader: list[str]
    #: The indices to submit, if the job is an array.
    elements: Sequence[int] = ()

    @property
    def app_id(self) -> str:
        return self.plan["app_id"]


class BatchClient(SchedulerClient[Sequence[SchedulerState]]):
    #: The module whose ``main`` leads the job.
    leader_module: ClassVar[str]
    store: DiskJobStore

    def __init__(self, cluster: Cluster) -> None:
        super().__init__(cluster)
        self.host = SubmitHost(cluster)
        self.store = DiskJobStore(self.host)

    @abstractmethod
    def _script(self, planned: PlannedJob) -> str:
        """Return what the scheduler is sent, or refuse the job. This may fill in the plan's ``scheduler`` part."""

    @abstractmethod
    def _send(self, planned: PlannedJob, script: str) -> str:
        """Queue the job, and return the scheduler's id. This raises as ``submit`` does."""

    def _add_history(self, dropped: Mapping[str, Observation]) -> None:
        """Set the states, from accounting, of jobs that the scheduler no longer lists and that left no outcome."""

    def preview(self, job: JobSpec, key: str) -> str:
        warn_of_unused(job.app.roles, self.cluster.options)
        planned = self._plan(job, key, JobFolder(self.store.root.job(app_id_of(key))))
        return show(self._script(planned), planned.plan)

    def submit(self, job: JobSpec, key: str) -> str:
        planned = self._plan(job, key, self.store.open_folder(app_id_of(key)))
        if job.array:
            # An array cannot be empty. An element that has succeeded before exits at once.
            left = self.store.elements_to_run(planned.folder, planned.plan, job.array.indices)
            planned = planned._replace(elements=left or job.array.indices[:1])
        script = self._script(planned)
        with self.store.staged(job, planned.plan, planned.folder, show(script, planned.plan)):
            scheduler_id = self._send(planned, script)
        self.store.write_receipt(planned.folder, scheduler_id)
        return scheduler_id

    def add_states(self, observations: Mapping[str, Observation], listed: Listing) -> None:
        for app_id, job in observations.items():
            set_state(job, listed.get(app_id, ()))
        self._add_history({app_id: job for app_id, job in observations.items() if job.needs_history})
        self._explain_failed_starts(observations.values())

    def killed(self, jobs: Mapping[str, Observation]) -> set[str]:
        """Return those jobs that are known to have ended, although their folders hold no outcome."""
        return {app_id for app_id, job in jobs.items() if job.scheduler_state and job.scheduler_state.state in ENDED}

    @cached_property
    def _python(self) -> str:
        python = self.cluster.options.python or self._default_python()
        return self.host.expand(python) if python.startswith("~") else python

    def _default_python(self) -> str:
        return "python3"

    def _plan_without_submitting(self, job: JobSpec) -> PlannedJob:
        key = new_key(job.app.name)
        return self._plan(job, key, JobFolder(self.store.root.job(app_id_of(key))))

    def _plan(self, job: JobSpec, key: str, folder: JobFolder) -> PlannedJob:
        root, scheduler, options = JobRoot.of(folder.path), self.cluster.scheduler, self.cluster.options
        plan = make_plan(job, key, handle_of(scheduler, app_id_of(key)), root, options)
        for role, role_plan in zip(job.app.roles, plan["roles"], strict=True):
            role_plan["container"] = plan_container(role, job, scheduler, options)
        leader = [self._python, "-IS", root.runtime(runtime().digest), self.leader_module, folder.path]
        if job.array:
            return PlannedJob(job, plan, folder, [*leader, "array"], job.array.indices)
        return PlannedJob(job, plan, folder, leader)

    def _explain_failed_starts(self, jobs: Iterable[Observation]) -> None:
        """Quote the scheduler's log for jobs that failed before their leader could write a record."""
        failed = [
            (job, state, log)
            for whole in jobs
            for job, log in _with_scheduler_logs(whole)
            if (state := job.scheduler_state) and state.is_plain_failure and not job.record
        ]
        logs = self.host.call(remote_ops.read, [(path, 0, 2000, True) for _, _, path in failed]) if failed else []
        for (job, state, _), (_, data, _) in zip(failed, logs, strict=True):
            cause = last_line(readable(data)) or state.reason
            remedy = 'check that its nodes share cfg["job_root"], and have cfg["python"]'
            job.scheduler_state = state._replace(reason=f"the job could not start: {cause}; {remedy}")


def set_state(job: Observation, rows: Sequence[SchedulerState]) -> None:
    """Take a job's state from the rows that the scheduler, or its history, has under the job's name."""
    if job.elements:
        array_verdict.add_rows(job, rows)
    else:
        job.scheduler_state = job.pick(rows)


def with_ended_elements(jobs: Iterable[Observation]) -> list[Observation]:
    """Return the jobs, and the elements of those arrays that are over."""
    return [
        each for job in jobs for each in (job, *(job.elements.values() if job.elements and not job.is_live else ()))
    ]


def _with_scheduler_logs(job: Observation) -> list[tuple[Observation, str]]:
    if not job.job_dir or job.is_live:
        return []
    folder = JobFolder(job.job_dir)
    if job.elements:
        return [(element, folder.element_log(str(index))) for index, element in job.elements.items()]
    return [(job, folder.scheduler_log)]
