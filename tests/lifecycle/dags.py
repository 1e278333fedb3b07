"""The DAGs of the life-cycle tests. A run's conf names its cluster, its job and the folder that steers the job."""

import os
import signal
import time
from datetime import timedelta

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule
from restless import RestlessTrigger

from airflow_torchx import Recovery
from airflow_torchx.exceptions import ApplicationFailed
from airflow_torchx.operators import TorchXOperator, TorchXSensor
from airflow_torchx.tasks import ending

WHERE = {"torchx_conn_id": "{{ dag_run.conf.conn }}", "cfg": {"outage_limit": "{{ dag_run.conf.outage_limit }}"}}
JOB = {**WHERE, "entrypoint": "{{ dag_run.conf.job }}", "name": "{{ dag_run.conf.name }}", "poll_interval": 2}
FOLDER = "{{ dag_run.conf.folder }}"
RETRY = {"retries": 1, "retry_delay": timedelta(0)}
VARIANTS = {
    "plain": {},
    "retrying": RETRY,
    "timed": {"execution_timeout": timedelta(seconds=45)},
    "recovering": {"recovery": Recovery(lost=1, node_failure=0, preempted=0, stalled=0)},
    "secret": {"secret_env": {"TOKEN": "{{ conn.vault.password }}"}},
}
SENSORS = {
    "poke": {"poke_interval": 2},
    # On a busy machine, Airflow fails a task that is due again before its last worker has ended.
    "reschedule": {"poke_interval": 20, "mode": "reschedule"},
    "deferred": {"poke_interval": 2, "deferrable": True},
}

for mode, deferrable in {"blocking": False, "deferred": True}.items():
    for variant, more in VARIANTS.items():
        with DAG(f"{variant}_{mode}"):
            TorchXOperator(task_id="job", args=[FOLDER], deferrable=deferrable, **JOB, **more)

    with DAG(f"hurried_{mode}", dagrun_timeout=timedelta(hours=1)):
        TorchXOperator(task_id="job", args=[FOLDER], deferrable=deferrable, **JOB)

    with DAG(f"pair_{mode}"):
        TorchXOperator(task_id="job", args=[FOLDER + "/${replica_id}"], num_replicas=2, deferrable=deferrable, **JOB)

    with DAG(f"mapped_{mode}"):
        TorchXOperator.partial(task_id="job", deferrable=deferrable, **JOB, **RETRY).expand(
            args=[[f"{FOLDER}/0"], [f"{FOLDER}/1"]]
        )


class Late(TorchXOperator):
    """A task whose API server is so busy that it is dead by the time it learns why it was killed."""

    def execute(self, context):
        ask = ending.state_of
        ending.state_of = lambda ti: (ask(ti), time.sleep(8))[0]
        return super().execute(context)


with DAG("late_blocking"):
    Late(task_id="job", args=[FOLDER], **JOB, **RETRY)


class Unheard(TorchXOperator):
    """Its first try dies when it has seen its job end, and has yet to tell Airflow."""

    def _report(self, life):
        if life.ledger.turn.try_number == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        return super()._report(life)


with DAG("unheard_blocking"):
    policy = ExceptionRetryPolicy(rules=[RetryRule(exception=ApplicationFailed, action=RetryAction.FAIL)])
    Unheard(task_id="job", args=[FOLDER], retries=2, retry_delay=timedelta(0), retry_policy=policy, **JOB)


class Restless(TorchXOperator):
    def defer(self, *, trigger, **kwargs):
        super().defer(trigger=RestlessTrigger(**trigger.serialize()[1]), **kwargs)


with DAG("restless_deferred"):
    Restless(task_id="job", args=[FOLDER], deferrable=True, **JOB)


with DAG("overdue_deferred"):
    Restless(task_id="job", args=[FOLDER], deferrable=True, **JOB, **VARIANTS["timed"])


class Newer(TorchXOperator):
    """Its trigger raises, as it does in a triggerer that has yet to be upgraded."""

    def defer(self, *, trigger, **kwargs):
        trigger.version += 1
        super().defer(trigger=trigger, **kwargs)


with DAG("newer_deferred"):
    Newer(task_id="job", args=[FOLDER], deferrable=True, **JOB)

for mode, more in SENSORS.items():
    for variant, cancels in {"watching": False, "owning": True}.items():
        with DAG(f"{variant}_{mode}"):
            submit = TorchXOperator(task_id="submit", args=[FOLDER], wait_for_completion=False, **JOB)
            handle = submit.output["handle"]
            TorchXSensor(task_id="job", handle=handle, cancel_on_kill=cancels, **RETRY, **WHERE, **more)
