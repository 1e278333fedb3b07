"""A task without Airflow: its jobs are local, and its store is in memory."""

from dataclasses import replace

from torchx.specs import AppDef, Role

from airflow_torchx.backends import client_for
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.spec import resolve_cluster
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.state import ClusterRef, TryInfo

PLACE = ClusterRef(conn_id=None, scheduler="local", cfg={})


class Crash(BaseException):
    pass


class MemoryTask:
    name, identity, final_errors = "train", "train/1", ()

    def __init__(self, folder):
        self.marks = folder / "marks"
        self.cluster = client_for(replace(resolve_cluster(None, scheduler="local"), index_root=str(folder)))
        self.turn = TryInfo(try_number=0, max_tries=5, retries=5, trace="first")
        self.stored, self.lines, self.saves_left = None, [], -1

    def next_try(self, command="true", recovery=None):
        self.turn = self.turn.updated(try_number=self.turn.try_number + 1)
        role = Role("worker", "", entrypoint="sh", args=["-c", f"echo run >>{self.marks}; {command}"])
        runner = TaskRunner(self, interval=0.3)
        if runner.is_blank and self.turn.try_number > 1:
            runner.recover(PLACE, self.cluster)
        runner.submit_or_adopt(PLACE, self.cluster, lambda: JobSpec(AppDef("train", [role]), recovery=recovery))
        return runner

    def clear(self):
        """As for a task whose worker was dead, `max_tries` stays."""
        self.turn = self.turn.updated(clears=self.turn.clears + 1, trace=f"{self.turn.trace}, and another")

    def load(self):
        return self.stored

    def save(self, ledger):
        self.saves_left -= 1
        if self.saves_left == -1:
            raise Crash
        self.stored = ledger

    def say(self, line):
        self.lines.append(line)

    def announce(self, handle):
        self.handle = handle

    def client(self, place):
        return self.cluster

    def will_retry(self, error, turn=None):
        return not isinstance(error, self.final_errors)


def finish(runner):
    status = runner.watch()
    runner.settle(status)
    return status
