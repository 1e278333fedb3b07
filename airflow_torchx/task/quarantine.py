"""How a task shares what it knows of bad hosts with the other tasks of its connection. This never stops a job."""

import logging
import time

from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.models import quarantine
from airflow_torchx.models.recovery import Recovery
from airflow_torchx.models.status import JobStatus
from airflow_torchx.task.interface import Task
from airflow_torchx.task.state import ClusterRef

log = logging.getLogger(__name__)

#: The schedulers on which a job can be kept off a host.
_SCHEDULERS = set(NATIVE_SCHEDULERS) - {"local"}


class Quarantine:
    """One cluster's list of bad hosts. A task without ``avoid_failed_nodes`` neither reads nor writes it."""

    def __init__(self, task: Task, cluster: ClusterRef, recovery: Recovery | None) -> None:
        self._task, self._name = task, quarantine.variable_name(cluster.conn_id, cluster.scheduler)
        takes_part = recovery and recovery.avoid_failed_nodes and cluster.scheduler in _SCHEDULERS
        self._seconds = task.client(cluster).cluster.options.quarantine if takes_part else 0

    def hosts(self) -> tuple[str, ...]:
        """Return the hosts to keep off, the most suspect first."""
        if not self._seconds:
            return ()
        try:
            return tuple(quarantine.in_quarantine(self._read(), time.time(), self._seconds))
        except Exception as problem:
            log.warning("The list of bad hosts in the Variable %s is not used: %s", self._name, problem)
            return ()

    def add(self, ended: JobStatus) -> None:
        """Put the hosts that failed under a job in quarantine."""
        causes = ended.host_failures
        if not (self._seconds and causes):
            return
        try:
            hosts = quarantine.with_failures(self._read(), causes, ended.handle, time.time(), self._seconds)
            self._task.set_variable(self._name, quarantine.encode(hosts), quarantine.DESCRIPTION)
        except Exception as problem:
            log.warning("The list of bad hosts in the Variable %s was not updated: %s", self._name, problem)
        else:
            self._task.log(f"Put {', '.join(causes)} in quarantine; `airflow torchx nodes` lists such hosts")

    def _read(self) -> quarantine.BadHosts:
        text = self._task.get_variable(self._name)
        try:
            return quarantine.decode(text)
        except ValueError:
            log.warning("The list of bad hosts in the Variable %s is damaged, and counts as empty", self._name)
            return {}
