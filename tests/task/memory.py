"""A task without Airflow: its jobs are local, and its store is in memory."""

from dataclasses import replace

from torchx.specs import AppDef, Role

from airflow_torchx.client.factory import client_for
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.spec import resolve_cluster
from airflow_torchx.task.interface import Settings
from airflow_torchx.task.job_manager import JobManager
from airflow_torchx.task.state import ClusterRef, TryInfo
from airflow_torchx.task.submitting import JobSubmitter

CLUSTER = ClusterRef(conn_id=None, scheduler="local", cfg={})


class Crash(BaseException):
    pass


class MemoryTask:
    name, identity, final_errors = "train", "train/1", ()
    settings = Settings(poll_interval=0.3, deferrable=False, log_lines=0)

    def __init__(self, folder):
        self.marks = folder / "marks"
        self.cluster = client_for(replace(resolve_cluster(None, scheduler="local"), index_root=str(folder)))
        self.try_info = TryInfo(try_number=0, max_tries=5, retries=5, trace="first")
        self.counted, self.variables = [], {}
        self.stored, self.lines, self.saves_left = None, [], -1

    def spec(self, command, recovery=None):
        role = Role("worker", "", entrypoint="sh", args=["-c", f"echo run >>{self.marks}; {command}"])
        return JobSpec(AppDef("train", [role]), recovery=recovery)

    def next_try(self, command="true", recovery=None):
        self.try_info = self.try_info.updated(try_number=self.try_info.try_number + 1)
        manager = JobManager(self, interval=0.3)
        submitter = JobSubmitter(self, manager)
        if not manager.has_saved_state and self.try_info.try_number > 1:
            submitter.recover([(CLUSTER, self.cluster)])
        submitter.submit_or_adopt(CLUSTER, self.cluster, lambda: self.spec(command, recovery))
        return manager

    def clear(self):
        """As for a task whose worker was dead, `max_tries` stays."""
        self.try_info = self.try_info.updated(
            clears=self.try_info.clears + 1, trace=f"{self.try_info.trace}, and another"
        )

    def load_state(self):
        return self.stored

    def save_state(self, state):
        self.saves_left -= 1
        if self.saves_left == -1:
            raise Crash
        self.stored = state

    def get_variable(self, name):
        return self.variables.get(name)

    def set_variable(self, name, value, description):
        self.variables[name] = value

    def log(self, line):
        self.lines.append(line)

    def count_ended_job(self, attempt, cluster):
        self.counted.append(attempt)

    def count_resubmit(self, kind, cluster):
        pass

    def push_handle(self, handle):
        self.handle = handle

    def client(self, cluster):
        return self.cluster

    def will_retry(self, error, try_info=None):
        return not isinstance(error, self.final_errors)


def finish(manager):
    status = manager.watch()
    manager.record_end(status)
    return status
