"""Each scheduler raises its own client's errors. Any that is not a clear answer counts as an outage."""

from collections.abc import Sequence

from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, TorchXError
from airflow_torchx.runtime.text import Redactor

# What TorchX raises for a wrong request, and Docker for a workspace that does not build.
_REFUSALS = ("AssertionError", "BuildError", "FileNotFoundError", "KeyError", "TypeError", "ValueError")


def http_status(error: Exception) -> int | None:
    """Return the status as the clients of Kubernetes, Docker, Google and AWS keep it."""
    response = getattr(error, "response", None)
    aws = response.get("ResponseMetadata", {}).get("HTTPStatusCode") if isinstance(response, dict) else None
    statuses = (*(getattr(error, name, None) for name in ("status", "status_code", "code")), aws)
    return next((status for status in statuses if isinstance(status, int) and status >= 400), None)


def outage(scheduler: str, error: Exception, secrets: Sequence[str] = ()) -> ClusterUnreachable:
    return ClusterUnreachable(f"{scheduler}: {_message(error, secrets)}")


def of_submission(scheduler: str, error: Exception, secrets: Sequence[str]) -> TorchXError:
    """Return ``InvalidJob`` for a refusal, after which nothing is queued, and else ``ClusterUnreachable``."""
    if status := http_status(error):
        refused = status < 500 and status not in (408, 429)
    else:
        refused = any(kind.__name__ in _REFUSALS for kind in type(error).__mro__)
    if refused:
        return InvalidJob(f"{scheduler} refused the job: {_message(error, secrets)}")
    return outage(scheduler, error, secrets)


def _message(error: Exception, secrets: Sequence[str]) -> str:
    return Redactor(secrets).text(f"{type(error).__name__}: {error}")
