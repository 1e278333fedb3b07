"""One task instance as Airflow treats it. Each try is a process that runs the real `TaskRunner` and `Ending`."""

from uuid import uuid4

from airflow.sdk.exceptions import AirflowTaskTimeout
from torchx.specs import AppState

from airflow_torchx import Recovery
from airflow_torchx.exceptions import JobCancelled, TorchXError
from airflow_torchx.models.status import exception_for
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.task.state import ClusterRef, TryInfo
from airflow_torchx.worker.ending import Ending
from airflow_torchx.worker.sigterm import Killed, KillSwitch
from tests.bare import role, spec

PLACE = ClusterRef(conn_id=None, scheduler="slurm", cfg={})
RECOVERY = Recovery(preempted=1, node_failure=1, lost=1)
JOB = spec(role("train"), recovery=RECOVERY)


class TaskInstance:
    def __init__(self, world, connect, retries, deferrable, final_errors):
        self.world, self.connect, self.deferrable = world, connect, deferrable
        #: What its retry policy does not retry.
        self.final_errors = final_errors
        self.turn = TryInfo(try_number=0, max_tries=retries, retries=retries)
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
            self.turn = self.turn.updated(try_number=self.turn.try_number + 1)
            self.state, self.unattended = "running", False
            self.worker = self.served = Try(self)
            self.tries.append(self.worker)

    def fail(self, *, for_good=False):
        self.state, self.served = "failed" if for_good or self.turn.is_last else "up_for_retry", None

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
        worker.process.crash() if dead else worker.process.signal(worker.switch.pull)

    def mark_failed(self):
        self.unattended = not (self.busy and self.worker.attending)
        self.state = "failed"
        self.terminate()

    def clear(self):
        turn = self.turn
        self.turn = turn.updated(max_tries=turn.try_number + turn.retries, clears=turn.clears + 1)
        self.state = self.served = self.reported = None
        self.terminate()

    def terminate(self):
        if self.busy:
            self.worker.process.signal(self.worker.switch.pull)


class Try:
    """What `Instance` is on a real worker."""

    name = "train"

    def __init__(self, ti):
        self.ti, self.turn, self.switch = ti, ti.turn, KillSwitch()
        self.attending, self.identity = True, ti.identity
        self._client = ti.connect()
        self.process = ti.world.spawn(self._run)
        self.process.switch()

    def load(self):
        with self.switch.armed(False):
            self.ti.world.step()
            return self.ti.stored if self.ti.served is self else None

    def save(self, ledger):
        with self.switch.armed(False):
            self.ti.world.step()
            if self.ti.served is not self:
                raise TorchXError("Airflow does not know this try any more")
            self.ti.stored = ledger

    def say(self, line):
        self.ti.log.append(line)

    def announce(self, handle):
        self._handle = handle

    def client(self, place):
        return self._client

    def will_retry(self, error):
        return not (self.turn.is_last or isinstance(error, (JobCancelled, self.ti.final_errors)))

    def time_out(self):
        if self.attending:
            raise AirflowTaskTimeout

    def _run(self):
        ti, self._runner, succeeded, for_good = self.ti, None, False, False
        try:
            try:
                self._runner = TaskRunner(self)
                with self.switch.armed():
                    self._execute()
                succeeded = True
            finally:
                self.attending = False
        except Killed:
            self._ending().after_kill()
        except (TorchXError, AirflowTaskTimeout) as error:
            ti.unattended |= ti.final and self.will_retry(error)  # It was marked just as it left its job to a retry.
            for_good = not self.will_retry(error)
            self._ending().after_failure(error)
        ti.world.step()
        if ti.served is self and ti.state == "running":
            if succeeded:
                ti.state, ti.reported = "success", self._handle
            else:
                ti.fail(for_good=for_good)

    def _execute(self):
        if self._runner.is_blank and self.turn.try_number > 1:
            self._runner.recover(PLACE, self._client)
        while True:
            self._runner.submit_or_adopt(PLACE, self._client, lambda: JOB)
            status = self._watch()
            if not self._runner.settle(status, RECOVERY):
                break
        if status.error:
            raise exception_for(status.error)

    def _watch(self):
        if not self.ti.deferrable:
            return self._runner.watch()
        cursor = self._runner.pause()
        seen = self._runner.watch()
        # A new worker takes over. It has the ledger and the trigger's word, and nothing else.
        self._client = self.ti.connect()
        with self.switch.armed(False):
            self._runner = TaskRunner(self)
        self._runner.resume(cursor)
        status = self._runner.confirm(seen.state, seen.error)
        while status and status.state == AppState.UNKNOWN:
            status = self._runner.watch(10)
        return status if status and status.ended else self._watch()

    def _ending(self):
        return Ending(self, self._runner, owns_job=True, report=lambda: None)
