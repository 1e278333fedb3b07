"""Waiting for a cluster that does not answer: with back-off, and up to ``cfg["outage_limit"]``."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.transport.errors import LoginRefused

T = TypeVar("T")

log = logging.getLogger(__name__)

OUTAGES = (ClusterUnreachable, LoginRefused)
_LONGEST_PAUSE = 30.0


class Outage:
    """A wait for a cluster that began when this object was made, and may last for ``limit`` seconds."""

    def __init__(self, limit: float) -> None:
        self.limit = limit
        self._since = time.monotonic()

    @property
    def remaining(self) -> float:
        return self._since + self.limit - time.monotonic()

    def notice(self, problem: object) -> str:
        return f"No answer from the cluster: {problem}. Waiting for up to {self.limit:g} s"

    def pause(self, problem: object) -> float:
        """Return the seconds until the next try, or raise once the limit has passed."""
        lasted = time.monotonic() - self._since
        if lasted >= self.limit:
            raise outage_too_long(problem, lasted)
        return min(max(1.0, lasted / 2), _LONGEST_PAUSE, self.limit - lasted)


def outage_too_long(problem: object, seconds: float) -> ClusterUnreachable:
    return ClusterUnreachable(f'{problem} (for {seconds:.0f} s; the limit is cfg["outage_limit"])')


def retry_during_outage(action: Callable[[], T], limit: float, *, first_contact: bool = False) -> T:
    """Run an action that is safe to repeat, until the cluster answers.

    A refused login ends a ``first_contact``. Later it is an outage: the job exists, so the login has worked before.
    """
    outages = (ClusterUnreachable,) if first_contact else OUTAGES
    outage = None
    while True:
        try:
            return action()
        except outages as problem:
            if not outage:
                outage = Outage(limit)
                log.warning("%s", outage.notice(problem))
            time.sleep(outage.pause(problem))
