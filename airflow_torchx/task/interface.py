"""What the life cycle needs from Airflow. ``worker.airflow_task`` implements it on a worker."""

from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn, Protocol

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.recovery import Recovery
from airflow_torchx.models.staging import Location, Output
from airflow_torchx.models.status import Attempt
from airflow_torchx.spec.fallbacks import Fallback
from airflow_torchx.task.sigterm import KillSwitch
from airflow_torchx.task.state import ClusterRef, SubmittedJob, TryInfo


class Timeout(NamedTuple):
    """How long a try may take, deferrals included, and what it raises after that."""

    seconds: float
    error: BaseException


class Settings(NamedTuple):
    """The task's arguments that steer its life cycle, parsed."""

    poll_interval: float
    deferrable: bool
    log_lines: int
    timeout: Timeout | None = None
    dryrun: bool = False
    wait_for_completion: bool = True
    recovery: Recovery | None = None
    queue_timeout: float | None = None
    fallbacks: tuple[Fallback, ...] = ()
    outputs: Mapping[str, Output] = {}


class Task(Protocol):
    """One try of a task instance, on one worker."""

    name: str
    try_info: TryInfo
    #: Whether the job is cancelled when the task ends first.
    owns_job: bool
    kill_switch: KillSwitch
    #: The exceptions with which a task gives up its worker and goes on later.
    suspensions: tuple[type[BaseException], ...]
    #: The exceptions of a task that ran past its ``execution_timeout``, and of one that a person stopped.
    timeout_error: type[BaseException]
    killed_error: type[BaseException]

    @property
    def identity(self) -> str:
        """Names the task instance on a cluster. It is the same in every try, and after a clear."""

    @property
    def settings(self) -> Settings:
        """The parsed arguments. A bad one raises ``InvalidJob``."""

    def load_state(self) -> object: ...

    def save_state(self, state: dict[str, Any]) -> None: ...

    def get_variable(self, name: str) -> str | None: ...

    def set_variable(self, name: str, value: str, description: str) -> None: ...

    def airflow_state(self) -> str | None:
        """Ask Airflow for the task instance's state now, such as ``running``."""

    def log(self, line: str) -> None: ...

    def push_handle(self, handle: str) -> None: ...

    def push_outputs(self, outputs: dict[str, Any], *, failed: bool) -> None: ...

    def push_last_job(self, attempt: Attempt) -> None:
        """Tell the report what a job has used so far, in case no worker sees it end."""

    def count_ended_job(self, attempt: Attempt, cluster: ClusterRef) -> None:
        """Send the job's figures to Airflow's metrics."""

    def count_resubmit(self, kind: str, cluster: ClusterRef) -> None: ...

    def find_cluster(self, *, has_job: bool, fallback: Fallback) -> tuple[ClusterRef, ClusterClient]:
        """Return the cluster that the task's arguments name now, with a fallback's laid over them."""

    def client(self, cluster: ClusterRef) -> ClusterClient:
        """Return the client of the cluster that a job went to."""

    def open_address(self, address: str) -> Location:
        """Open an output's address, with the connection that it names."""

    def triggerer_can_follow(self, cluster: Cluster) -> bool: ...

    def defer(
        self, job: SubmittedJob, cursor: dict[str, Any], deadline: float | None, start_by: float | None
    ) -> NoReturn:
        """Hand the job to a trigger, and raise one of ``suspensions``. One that was refused waits for room there."""

    def before_suspension(self) -> None: ...

    def take_cursor(self, *, read: bool) -> dict[str, Any] | None:
        """Delete the log cursor that the trigger stored. With ``read``, return it."""

    def shorten_alarm(self, seconds: float) -> None: ...

    def cancel_alarm(self) -> None: ...

    def to_airflow_error(self, error: BaseException, *, has_job: bool) -> BaseException:
        """Return the exception with which the task fails, which tells Airflow whether to retry it."""

    def will_retry(self, error: BaseException, try_info: TryInfo | None = None) -> bool:
        """Predict whether Airflow retries the task after this error, in this try or in the one given."""
