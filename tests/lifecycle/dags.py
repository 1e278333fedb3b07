"""The DAGs of the life-cycle tests. A run's conf names its cluster, its job and the folder that steers the job."""

import os
import signal
import time
from datetime import timedelta
from functools import partial

from airflow.sdk import DAG, ExceptionRetryPolicy, RetryAction, RetryRule
from airflow.sdk.exceptions import AirflowTaskTimeout
from misbehaving import MuteTrigger, RestlessTrigger

from airflow_torchx import Recovery
from airflow_torchx.exceptions import ApplicationFailed
from airflow_torchx.operators import TorchXOperator, TorchXSensor
from airflow_torchx.task.runner import TaskRunner
from airflow_torchx.worker import airflow_task

WHERE = {"torchx_conn_id": "{{ dag_run.conf.conn }}", "cfg": {"outage_limit": "{{ dag_run.conf.outage_limit }}"}}
JOB = {**WHERE, "entrypoint": "{{ dag_run.conf.job }}", "name": "{{ dag_run.conf.name }}", "poll_interval": 2}
FOLDER = "{{ dag_run.conf.folder }}"
RETRY = {"retries": 1, "retry_delay": timedelta(0)}
TIMED = {"execution_timeout": timedelta(seconds=75)}
FINAL = RetryRule(exception=[ApplicationFailed, AirflowTaskTimeout], action=RetryAction.FAIL)
POLICY = {**RETRY, "retries": 2, "retry_policy": ExceptionRetryPolicy(rules=[FINAL])}


def alone(job, task, *, deferrable):
    TorchXOperator(task_id="job", deferrable=deferrable, **job, **task)


def mapped(job, task, *, deferrable):
    """The job is the second of two. The first succeeds at once, so a task that took the other's state would show."""
    own = {key: job[key] for key in ("name", "entrypoint", "args")}
    shared = {key: value for key, value in job.items() if key not in own}
    sibling = {"name": "sibling", "entrypoint": "true", "args": []}
    TorchXOperator.partial(task_id="job", deferrable=deferrable, **shared, **task).expand_kwargs([sibling, own])


def sensed(job, task, *, cancel_on_kill=True, **how):
    handle = TorchXOperator(task_id="submit", wait_for_completion=False, **job).output["handle"]
    TorchXSensor(task_id="job", handle=handle, cancel_on_kill=cancel_on_kill, **WHERE, **task, **how)


MODES = {
    "blocking": partial(alone, deferrable=False),
    "deferred": partial(alone, deferrable=True),
    "mapped_blocking": partial(mapped, deferrable=False),
    "mapped_deferred": partial(mapped, deferrable=True),
    "sensor_poke": partial(sensed, poke_interval=2),
    # On a busy machine, Airflow fails a task that is due again before its last worker has ended.
    "sensor_reschedule": partial(sensed, poke_interval=20, mode="reschedule"),
    "sensor_deferred": partial(sensed, poke_interval=2, deferrable=True),
}
ONE = {**JOB, "args": [FOLDER]}

for mode, define in MODES.items():
    for variant, task in {"plain": {}, "retrying": RETRY, "timed": TIMED}.items():
        with DAG(f"{variant}_{mode}"):
            define(ONE, task)

    with DAG(f"hurried_{mode}", dagrun_timeout=timedelta(hours=1)):
        define(ONE, {})

    with DAG(f"pair_{mode}"):
        define({**JOB, "args": [FOLDER + "/${replica_id}"], "num_replicas": 2}, {})

    if mode.startswith("sensor"):
        with DAG(f"watching_{mode}"):
            define(ONE, RETRY, cancel_on_kill=False)

for mode, deferrable in {"blocking": False, "deferred": True}.items():
    with DAG(f"persistent_{mode}"):
        alone(ONE, {**RETRY, "retries": 5}, deferrable=deferrable)

    with DAG(f"sweep_{mode}"):
        TorchXOperator.partial(task_id="job", deferrable=deferrable, **JOB, **RETRY).expand(
            args=[[f"{FOLDER}/0"], [f"{FOLDER}/1"]]
        )

with DAG("recovering_deferred"):
    alone(ONE, {"recovery": Recovery(lost=1, node_failure=0, preempted=0, stalled=0)}, deferrable=True)

with DAG("detached_blocking"):
    alone(ONE, {"wait_for_completion": False}, deferrable=False)

with DAG("timed_retrying_deferred"):
    alone(ONE, {**TIMED, **RETRY}, deferrable=True)

with DAG("secret_deferred"):
    alone(ONE, {"secret_env": {"TOKEN": "{{ conn.vault.password }}"}}, deferrable=True)


class Late(TorchXOperator):
    """A task whose API server is so busy that it is dead by the time it learns why it was killed."""

    def execute(self, context):
        ask = airflow_task.state_of
        airflow_task.state_of = lambda ti: (ask(ti), time.sleep(8))[0]
        return super().execute(context)


with DAG("late_blocking"):
    Late(task_id="job", **ONE, **RETRY)


class Unheard(TorchXOperator):
    """Its first try dies when it has seen its job end, and has yet to tell Airflow."""

    def execute(self, context):
        if context["ti"].try_number == 1:
            TaskRunner._report = lambda runner: os.kill(os.getpid(), signal.SIGKILL)
        return super().execute(context)


with DAG("unheard_blocking"):
    Unheard(task_id="job", **ONE, **POLICY)


class Restless(TorchXOperator):
    def defer(self, *, trigger, **kwargs):
        super().defer(trigger=RestlessTrigger(**trigger.serialize()[1]), **kwargs)


with DAG("restless_deferred"):
    Restless(task_id="job", deferrable=True, **ONE)


with DAG("overdue_deferred"):
    Restless(task_id="job", deferrable=True, **ONE, **TIMED)


class Mute(TorchXOperator):
    def defer(self, *, trigger, **kwargs):
        super().defer(trigger=MuteTrigger(**trigger.serialize()[1]), **kwargs)


with DAG("mute_deferred"):
    Mute(task_id="job", deferrable=True, **ONE, **TIMED, **POLICY)


class Newer(TorchXOperator):
    """Its trigger raises, as it does in a triggerer that has yet to be upgraded."""

    def defer(self, *, trigger, **kwargs):
        trigger.version += 1
        super().defer(trigger=trigger, **kwargs)


with DAG("newer_deferred"):
    Newer(task_id="job", deferrable=True, **ONE)
