"""The interface of the transports, and the one for a worker that is on the cluster itself."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Transport(ABC):
    #: Whether calls run in a separate login, and not in the worker's process with the worker's variables.
    remote: bool
    #: Where calls run, for use in messages.
    location: str

    @abstractmethod
    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        """Run a function of the runtime (see ``runtime_zip.py``) on the cluster, in one round trip. Thread-safe.

        Arguments and results are JSON's values and bytes, and a tuple may arrive as a list. An ``OSError`` is raised
        here as it was there. ``ClusterUnreachable`` means that the call may or may not have run; it is not repeated.
        """


class LocalTransport(Transport):
    remote = False
    location = "the Airflow worker"

    def call(self, function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
        return function(*args, **kwargs)
