"""A client for the REST API of Ray's dashboard."""

import logging
import ssl
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import httpx

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.ray.address import Address, address_of
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.runtime.text import Redactor, last_line

log = logging.getLogger(__name__)

T = TypeVar("T")

LARGEST_PACKAGE = 100 << 20


class Refused(ClusterUnreachable):
    """A fault that waiting does not mend, such as a wrong token. It fails a new job, but not a running one."""


class RayJob(NamedTuple):
    id: str
    status: str
    message: str
    exit_code: int | None
    #: The node on which the driver runs, once it does.
    node: str | None
    metadata: Mapping[str, str]
    #: In seconds since the epoch, by the head node's clock.
    ended_at: float | None
    submitted_at: float | None = None

    @property
    def ended(self) -> bool:
        return self.status in ("SUCCEEDED", "FAILED", "STOPPED")


class Dashboard:
    def __init__(self, cluster: Cluster, dashboard_address: str | None) -> None:
        self._cluster, self._dashboard_address = cluster, dashboard_address
        self._address = address = address_of(cluster.endpoint, dashboard_address)
        self._reload_lock = threading.Lock()
        self._where = f"Ray's dashboard at {address.url}"
        self._http = httpx.Client(base_url=address.url, verify=address.verify, timeout=httpx.Timeout(90, connect=15))
        weakref.finalize(self, self._http.close)

    def check_version(self) -> None:
        """Raise ``Refused`` if the cluster's Ray is too old to run our jobs."""
        response = self._call("GET", "api/version")
        with self._parsing():
            version = response.json()["ray_version"]
            if tuple(map(int, version.split(".")[:2])) < (2, 49):  # The first release with label selectors.
                raise Refused(f"{self._where} runs Ray {version}; upgrade the cluster to Ray 2.49 or later")

    def jobs(self, ids: Sequence[str] | None = None) -> dict[str, RayJob]:
        """Return the jobs with these ids that Ray knows, or all of its jobs, in one request."""
        if ids and len(ids) == 1 and ids[0].strip(".") and not poll_cache.is_on():
            response = self._call("GET", f"api/jobs/{quote(ids[0], safe='')}", unless="does not exist")
            with self._parsing():
                return {ids[0]: _job(response.json())} if response.is_success else {}
        jobs = self._shared("jobs", self._all_jobs, suits=lambda jobs: all(each in jobs for each in ids or ()))
        return {each: RayJob(*jobs[each]) for each in (jobs if ids is None else ids) if each in jobs}

    def submit(self, submission: Mapping[str, Any]) -> bool:
        """Submit a job. Return False if its id is taken."""
        return self._call("POST", "api/jobs/", json=submission, unless="already exists").is_success

    def stop(self, job_id: str) -> bool:
        """Ask Ray to stop a job. Return whether it found a running one."""
        response = self._call("POST", f"api/jobs/{quote(job_id, safe='')}/stop", unless="does not exist")
        with self._parsing():
            return response.is_success and bool(response.json()["stopped"])

    def delete(self, job_id: str) -> None:
        """Delete an ended job from Ray's list. It is no error if it is not there."""
        self._call("DELETE", f"api/jobs/{quote(job_id, safe='')}", unless="does not exist")

    def pin_package(self, package: str) -> bool:
        """Return whether Ray has the package. Ray deletes it ten minutes later, or once no job uses it."""
        return self._call("GET", _path_of(package), unless="does not exist").is_success

    def upload(self, package: str, data: bytes, what: str) -> None:
        remedy = "leave data out with a .torchxignore, and read it from storage"
        if len(data) > LARGEST_PACKAGE:
            raise InvalidJob(f"{what} packs to {len(data) / 2**20:.1f} MiB, and Ray takes 100 MiB; {remedy}")
        if self._call("PUT", _path_of(package), content=data, unless=413).is_error:
            raise InvalidJob(f"{what} packs to {len(data):,} bytes, too many for {self._where} or its proxy; {remedy}")

    def is_alive(self, node: str) -> bool:
        only = {"filter_keys": "node_id", "filter_predicates": "=", "filter_values": node}
        response = self._call("GET", "api/v0/nodes", params=only)
        with self._parsing():
            return any(each["state"] == "ALIVE" for each in response.json()["data"]["result"]["result"])

    def node_resources(self) -> dict[str, dict[str, float]]:
        """Return all the resources of each live node, by its id."""
        alive = {"filter_keys": "state", "filter_predicates": "=", "filter_values": "ALIVE", "limit": 10_000}
        response = self._call("GET", "api/v0/nodes", params=alive)
        with self._parsing():
            return {each["node_id"]: each["resources_total"] for each in response.json()["data"]["result"]["result"]}

    def names(self, node: str, pattern: str) -> list[str]:
        """List files in a node's log folder."""

        def fetch() -> list[str]:
            response = self._call("GET", "api/v0/logs", params={"node_id": node, "glob": pattern, "timeout": 10})
            with self._parsing():
                return [name for names in response.json()["data"]["result"].values() for name in names]

        return self._shared(f"{pattern} on {node}", fetch, suits=lambda _: True)

    def file(self, node: str, name: str, lines: int = -1) -> bytes | None:
        """Return a file in a node's log folder, or its last lines, or None if it is empty or not there."""
        wanted = {"node_id": node, "filename": name, "lines": lines}
        response = self._call("GET", "api/v0/logs/file", params=wanted, unless="file is not found")
        return response.content if response.is_success and response.content else None

    def _all_jobs(self) -> dict[str, RayJob]:
        response = self._call("GET", "api/jobs/")
        with self._parsing():
            return {job.id: job for job in map(_job, response.json()[:])}

    def _shared(self, question: str, fetch: Callable[[], T], suits: Callable[[T], bool]) -> T:
        return poll_cache.shared(self._cluster, f"{question} of {self._cluster.identity}", fetch, suits)

    def _call(self, method: str, path: str, *, unless: str | int = 0, **options: Any) -> httpx.Response:
        """Send a request. Raise if it fails, unless the response has the status or the text in ``unless``."""
        address = self._address
        response = self._send(method, path, options)
        if response.status_code in (401, 403) and self._reload_connection(address):
            response = self._send(method, path, options)
        code = response.status_code
        if response.is_success or code == unless or (isinstance(unless, str) and _is_ray_error(response, unless)):
            return response
        detail = self._redact(last_line(response.text))[:300]
        if code == 401 and "authorization" not in map(str.lower, self._address.headers):
            raise Refused(f"{self._where} needs a token (401); put it in the password of a connection to that host")
        if code in (401, 403):
            remedy = "put the cluster's token in the connection's password, or none if it has none"
            raise Refused(f"{self._where} refused the token ({code}); {remedy}")
        if code in (404, 405) or response.is_redirect:
            raise self._not_ray(f"HTTP {code} for {path}")
        if code == 400:
            raise Refused(f"{self._where} refused the request: {detail}")
        raise ClusterUnreachable(f"{self._where} answered {code}: {detail}")

    def _send(self, method: str, path: str, options: Mapping[str, Any]) -> httpx.Response:
        try:
            return self._http.request(method, path, headers=self._address.headers, **options)
        except httpx.HTTPError as error:
            raise self._unreachable(error) from None

    def _reload_connection(self, refused: Address) -> bool:
        """Read the connection again, as its token may have expired. Return whether there are other headers to try."""
        with self._reload_lock:
            if self._address is refused and self._cluster.reread:
                try:
                    address = address_of(self._cluster.reread(), self._dashboard_address)
                except Exception as error:  # A secrets backend may raise anything. The refusal stands for now.
                    log.warning("The connection could not be read again: %s", type(error).__name__)
                    return False
                if address.url == refused.url:  # A token is for its own host only.
                    self._address = address
            return self._address.headers != refused.headers

    def _redact(self, text: str) -> str:
        return Redactor([value.removeprefix("Bearer ") for value in self._address.headers.values() if value]).text(text)

    def _unreachable(self, error: BaseException) -> ClusterUnreachable:
        cause: BaseException | None = error
        while cause and not isinstance(cause, ssl.SSLError):
            cause = cause.__cause__ or cause.__context__
        if isinstance(cause, ssl.SSLCertVerificationError):
            remedy = 'name its authority in the connection\'s extra "ca_cert"'
            return Refused(f"the certificate of {self._where} is not trusted ({cause.verify_message}); {remedy}")
        if cause and getattr(cause, "reason", None) in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
            return Refused(f"{self._where} does not speak TLS; write http:// in place of https://")
        return ClusterUnreachable(f"{self._where} cannot be reached ({self._redact(str(error)) or 'timed out'})")

    def _not_ray(self, answer: str) -> Refused:
        return Refused(f"{self._where} does not answer as Ray does ({answer}); check the URL's port and path")

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._not_ray("it sent something else than Ray's JSON") from None


def package_uri(name: str) -> str:
    return f"gcs://_ray_pkg_torchx_{name}.zip"


def _path_of(package: str) -> str:
    return f"api/packages/{package.replace('://', '/')}"


def _is_ray_error(response: httpx.Response, text: str) -> bool:
    """Return whether Ray's own error message has this text. A proxy's error page is HTML, and never counts."""
    return text in response.text and response.headers.get("content-type", "").startswith("text/plain")


def _job(entry: Mapping[str, Any]) -> RayJob:
    return RayJob(
        id=entry["submission_id"] or entry["job_id"],
        status=entry["status"],
        message=entry.get("message") or "",
        exit_code=entry.get("driver_exit_code"),
        node=entry.get("driver_node_id"),
        metadata=entry.get("metadata") or {},
        ended_at=entry["end_time"] / 1000 if entry.get("end_time") else None,
        submitted_at=entry["start_time"] / 1000 if entry.get("start_time") else None,
    )
