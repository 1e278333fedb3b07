"""``Job``, the public object for one submitted job."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from os import PathLike

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.client.cancel import cancel
from airflow_torchx.client.download import Download
from airflow_torchx.client.items import Item, ItemTable
from airflow_torchx.client.logs import tails
from airflow_torchx.client.watcher import Watch, follow
from airflow_torchx.exceptions import InvalidJob, OutputMissing
from airflow_torchx.models.handle import Handle
from airflow_torchx.models.staging import read_address
from airflow_torchx.models.status import JobStatus
from airflow_torchx.runtime.record import LOGS, replica_name
from airflow_torchx.staging.locations import OpenAddress, open_with_fsspec


class Job:
    """A job on a cluster. Get one from ``TorchXHook.submit`` or ``TorchXHook.job``.

    :param client: The client of the job's cluster.
    :param handle: The job's handle, as in ``slurm://airflow/APP_ID``. It finds the job again from any process.
    :param open_address: Opens the address that ``download`` copies to.
    """

    def __init__(self, client: ClusterClient, handle: str, open_address: OpenAddress = open_with_fsspec) -> None:
        self.handle = handle
        self._client, self._open_address = client, open_address
        self._app_id = Handle.parse(handle).app_id

    def __repr__(self) -> str:
        return f"Job({self.handle!r})"

    def status(self) -> JobStatus:
        """Return the job's current status. Raises ``ClusterUnreachable`` if the cluster does not answer."""
        return statuses(self._client, [self.handle])[self.handle]

    def wait(self, timeout: float | None = None) -> JobStatus:
        """Wait until the job has ended, and return its last status, also if it failed.

        :param timeout: Seconds after which this raises ``TimeoutError``. The job is not cancelled.
        """
        for update in follow(self._client, Watch(self._app_id, logs=False, interval=5), timeout):
            if update.status and update.status.ended:
                return with_logs(self._client, self.handle, update.status)
        raise TimeoutError(f"{self.handle} has not ended after {timeout:g} s")

    def cancel(self) -> None:
        """Cancel the job, and return once it is seen to have ended. A job that has ended keeps its outcome."""
        cancel(self._client, self._app_id)

    def download(self, path: str | PathLike[str], to: object) -> str:
        """Copy a file or a folder from the cluster, and return the copy's address.

        :param path: It may start with ``${checkpoint_dir}`` or ``${outputs.NAME}``. A relative one starts where the
            job did.
        :param to: A path on this host, a URL or an ``ObjectStoragePath``. A file goes into one that is a folder.
        """
        location = self._open_address(read_address("to", to, None))
        download = Download(self._client, self._app_id, str(path), repr(str(path)))
        if not download.exists:
            raise OutputMissing(f"{self.handle} has no file at {download.path}")
        return download.copy_to(location)

    def items(self) -> list[Item]:
        """Return each item's value, state and result so far. A job without ``each`` has none."""
        return ItemTable(self._client, self._app_id).read(self.status())

    def logs(
        self,
        role: str | None = None,
        replica: int = 0,
        *,
        item: int | None = None,
        stream: str = "combined",
        regex: str | None = None,
        follow: bool = False,
    ) -> Iterator[str]:
        """Yield the lines of a replica's log, without their line ends.

        :param role: The replica's role. The default is the job's first role.
        :param replica: The replica's number within its role.
        :param item: The index of an item, whose own log is read instead.
        :param stream: ``combined``, ``stdout`` or ``stderr``.
        :param regex: Yield only the lines in which this pattern is found.
        :param follow: Go on yielding new lines until the job ends.
        """
        if stream not in LOGS:
            raise InvalidJob(f"stream={stream!r} is not one of {', '.join(LOGS)}")
        if item is None:
            source = self._app_id, self._replica_name(role, replica), stream
        else:
            log = self._item(item, stream).log_range(0, 0)
            source = log.app_id, log.replica, log.stream
        lines = self._client.lines(*source, regex=regex, follow=follow)
        return (line.removesuffix("\n").removesuffix("\r") for line in lines)

    def _replica_name(self, role: str | None, replica: int) -> str:
        names = [replica_name(each["role"], each["replica"]) for each in self.status().replicas]
        name = replica_name(role or (names[0].rpartition("/")[0] if names else "worker"), replica)
        if names and name not in names:
            raise InvalidJob(f"{self.handle} has no replica {name}; its replicas go from {names[0]} to {names[-1]}")
        return name

    def _item(self, index: int, stream: str) -> Item:
        if stream != "combined":
            raise InvalidJob(f"An item has one log, with its {stream} in it; leave stream out")
        items = {each.index: each for each in self.items()}
        if index not in items:
            known = f"its items go from {min(items)} to {max(items)}" if items else "leave item out"
            raise InvalidJob(f"{self.handle} has no item {index}; {known}")
        return items[index]


def statuses(client: ClusterClient, handles: Sequence[str]) -> dict[str, JobStatus]:
    app_ids = {handle: Handle.parse(handle).app_id for handle in handles}
    found = client.statuses(list(dict.fromkeys(app_ids.values())))
    return {handle: with_logs(client, handle, found[app_id]) for handle, app_id in app_ids.items()}


def with_logs(client: ClusterClient, handle: str, status: JobStatus) -> JobStatus:
    """Return the status under the handle as its user spelled it, with a ``to_dict`` that fetches the logs."""
    return replace(status, handle=handle, _tails=partial(tails, client))
