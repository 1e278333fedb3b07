"""Builds the environment of a job's ``requirements`` on the login node, before the job is queued."""

import logging
import re
from functools import partial

from airflow_torchx.backends.outage_retry import retry_during_outage
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.exceptions import BuildInterrupted, DiskFull, InvalidJob, TorchXError
from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.venvs import host as on_host
from airflow_torchx.runtime.venvs import waiting

log = logging.getLogger(__name__)

_NO_ROOM = re.compile(r"No space left on device|Disk quota exceeded")
_NO_ANSWER = re.compile(r"error sending request|timed out|HTTP status server error|Too Many Requests|tcp connect error")


def build_and_stage(host: SubmitHost, folder: JobFolder, plan: Plan, role: RolePlan, files: dict[str, bytes]) -> None:
    """Write a job's files once a role's environment is ready. If it is ready already, that takes one round trip."""
    staged = False

    def start() -> waiting.Started:
        nonlocal staged
        build = host.call(on_host.stage, folder.path, plan, role, files)
        if isinstance(build, str):
            cause, _, output = build.partition("\n")
            remedy = f'if that fails only on {host.transport.location}, set cfg["build_in_job"]=True'
            raise waiting.BuildError(f"{cause}; {remedy}\n{output}")
        staged = build["ready"]
        return build

    def poll(path: str, offset: int) -> tuple[str, bytes]:
        ask = partial(host.call, waiting.progress, path, offset)
        return retry_during_outage(ask, host.cluster.options.outage_limit)

    try:
        waiting.wait(start, poll, partial(log.info, "%s"))
    except waiting.BuildError as error:
        raise _classified(error) from None
    if not staged:
        own = {path: data for path, data in files.items() if not path.startswith(f"{JobRoot.of(folder.path).store}/")}
        host.call(remote_ops.stage, folder.path, plan, own)


def _classified(error: waiting.BuildError) -> TorchXError:
    """Tell the failures that a retry may cure from those that it cannot."""
    cause = str(error).partition("\n")[0]
    if _NO_ROOM.search(str(error)):
        return DiskFull(f'{cause}; free some room with `airflow torchx gc`, or name another cfg["job_root"]')
    if isinstance(error, waiting.BuildKilled):
        return BuildInterrupted(f'{cause}; cfg["build_in_job"]=True builds them in the job')
    return (BuildInterrupted if _NO_ANSWER.search(cause) else InvalidJob)(str(error))
