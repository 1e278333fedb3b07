"""One task instance as Airflow treats it. Each try is a process that runs the real `TaskRunner`."""

import math
from functools import cache
from uuid import uuid4

from airflow_torchx import Recovery
from airflow_torchx.client.room import wait_for_turn
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import JobCancelled, TorchXError
from airflow_torchx.models.handle import Handle
from airflow_torchx.task.interface import Settings
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.sigterm import KillSwitch
from airflow_torchx.task.state import ClusterRef, Outcome, TryInfo
from tests.bare import role, spec
from tests.task.model.world import Crash

RECOVERY = Recovery(preempted=1, node_failure=1, lost=1)
JOB = spec(role("train"), recovery=RECOVERY)


class Deferred(BaseException):
    pass


class TimedOut(BaseException):
    pass


class Terminated(BaseException):
    pass


class TaskInstance:
    def __init__(self, world, connect, retries, deferrable, final_errors, queueing):
        self.world, self.connect, self.deferrable = world, connect, deferrable
        #: Its `queue_timeout` and `fallbacks`.
        self.queueing = queueing
        #: What its retry policy does not retry.
        self.final_errors = final_errors
        self.try_info = TryInfo(try_number=0, max_tries=retries, retries=retries)
        self.state = self.worker = self.stored = None
        self.log, self.tries, self.identity = [], [], f"train/{uuid4().hex}"
        #: The try whose calls Airflow still serves.
        self.served = None
        #: The handle of the job whose success the task reported.
        self.reported = None
        #: It ended in one of the ways in which Airflow runs none of its code.
        self.unattended = False

    @property
    def final(self):
        return self.state in ("success", "failed")

    @property
    def busy(self):
        return bool(self.worker and not self.worker.process.dead)

    def schedule(self):
        if self.state in (None, "up_for_retry") and not self.busy:
            self.try_info = self.try_info.updated(try_number=self.try_info.try_number + 1)
            self.state, self.unattended = "running", False
            self.worker = self.served = Try(self)
            self.tries.append(self.worker)

    def fail(self, *, for_good=False):
        self.state, self.served = "failed" if for_good or self.try_info.is_last else "up_for_retry", None

    def lose_worker(self, *, dead):
        """The worker gets SIGKILL, or only misses its heartbeats and carries on beside the next try."""
        worker, self.worker, self.unattended = self.worker, None, True
        if dead:
            worker.process.crash()
        if self.state == "running":
            self.fail()

    def reset(self, *, dead):
        """A scheduler that restarts starts another try, even after the last. A worker that lives is stopped later."""
        worker, self.worker, self.state = self.worker, None, "up_for_retry"
        self.schedule()
        worker.process.crash() if dead else worker.process.signal(worker.kill_switch.pull)

    def mark_failed(self):
        self.unattended = not (self.busy and self.worker.attending)
        self.state = "failed"
        self.terminate()

    def clear(self):
        try_info = self.try_info
        self.try_info = try_info.updated(max_tries=try_info.try_number + try_info.retries, clears=try_info.clears + 1)
        self.state = self.served = self.reported = None
        self.terminate()

    def terminate(self):
        if self.busy:
            self.worker.process.signal(self.worker.kill_switch.pull)


class Try:
    """The life cycle's `Task`, in place of `AirflowTask`."""

    name, owns_job = "train", True
    suspensions, timeout_error, killed_error = (Deferred,), TimedOut, Terminated

    def __init__(self, ti):
        self.ti, self.try_info, self.kill_switch = ti, ti.try_info, KillSwitch()
        self.settings = Settings(poll_interval=10, deferrable=ti.deferrable, log_lines=0, recovery=RECOVERY)
        self.settings = self.settings._replace(**ti.queueing)
        #: False once the try has its outcome, and is only finishing up.
        self.attending = True
        self.identity, self._connect = ti.identity, cache(ti.connect)
        self.process = ti.world.spawn(self._run)
        self.process.switch()

    def load_state(self):
        with self.kill_switch.held():
            self.ti.world.step()
            return self.ti.stored if self.ti.served is self else None

    def save_state(self, state):
        with self.kill_switch.held():
            self.ti.world.step()
            if self.ti.served is not self:
                raise TorchXError("Airflow does not know this try any more")
            self.ti.stored = state

    def airflow_state(self):
        return self.ti.state

    def get_variable(self, name):
        return None

    def set_variable(self, name, value, description):
        pass

    def log(self, line):
        self.ti.log.append(line)

    def count_ended_job(self, attempt, cluster):
        pass

    def count_resubmit(self, kind, cluster):
        pass

    def push_handle(self, handle):
        pass

    def push_last_job(self, attempt):
        pass

    def push_outputs(self, outputs, *, failed):
        pass

    def find_cluster(self, *, has_job, fallback):
        cluster = ClusterRef(conn_id=fallback.torchx_conn_id or "here", scheduler="slurm", cfg={})
        return cluster, self.client(cluster)

    def client(self, cluster):
        return self._connect(cluster.conn_id)

    def triggerer_can_follow(self, cluster):
        return True

    def defer(self, job, cursor, deadline, start_by):
        """Stand in for the trigger. A signal meanwhile is handled as on a worker."""
        client, patience = self.client(job.cluster), math.inf if start_by is None else start_by - self.ti.world.now
        if job.refused:
            wait_for_turn(client, self.settings.poll_interval, patience)
            raise Deferred(Outcome(why="room", cursor=cursor))
        *_, last = follow(client, Watch(Handle.parse(job.handle).app_id, cursor), patience)
        if not (last.status and last.status.ended):
            raise Deferred(Outcome(why="not_started", cursor=cursor))
        raise Deferred(Outcome(why="ended", cursor=cursor, state=last.status.state.name, error=last.status.error))

    def before_suspension(self):
        self._connect.cache_clear()  # A new worker takes over. It has the task state and the event, and no more.

    def take_cursor(self, *, read):
        return None

    def cancel_alarm(self):
        self.attending = False

    def to_airflow_error(self, error, *, has_job):
        if not isinstance(error, Crash):  # It may have been marked just as it leaves its job to a retry.
            self.ti.unattended |= self.ti.final and self.will_retry(error)
        return error

    def will_retry(self, error, try_info=None):
        return not ((try_info or self.try_info).is_last or isinstance(error, (JobCancelled, self.ti.final_errors)))

    def time_out(self):
        if self.attending:
            raise TimedOut

    def _run(self):
        ti, outputs, for_good = self.ti, None, False
        try:
            outputs = self._execute()
        except (TorchXError, TimedOut, Terminated) as error:
            for_good = not self.will_retry(error)
        self.attending = False
        ti.world.step()
        if ti.served is self and ti.state == "running":
            if outputs:
                ti.state, ti.reported = "success", outputs["handle"]
            else:
                ti.fail(for_good=for_good)

    def _execute(self):
        event = None
        while True:
            try:
                return TaskRunner(self, event).run(lambda cluster, fallback: JOB)
            except Deferred as deferred:
                event = deferred.args[0].model_dump(mode="json")
