"""Builds the request for one of TorchX's schedulers. There is no supervisor, so what needs one is refused."""

import copy
import io
import re
import tarfile
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from torchx import specs
from torchx.runner.api import Runner
from torchx.schedulers.api import Scheduler
from torchx.workspace.api import WorkspaceMixin

from airflow_torchx.backends import NATIVE_SCHEDULERS
from airflow_torchx.backends.torchx import errors
from airflow_torchx.backends.torchx.options import TorchXOptions
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.handle import SESSION
from airflow_torchx.models.job_spec import RESTART_POLICY, JobSpec, restart_policy
from airflow_torchx.runtime import macros
from airflow_torchx.runtime.text import MASK, Redactor

# Later releases parse their own source in each dry run, which Python 3.11 cannot do in two threads at once.
_one_at_a_time = threading.Lock()
_OUR_MACROS = re.compile(r"\$\{(?:checkpoint_dir|result_file)\}")


def preview(scheduler: Scheduler[Any], cluster: Cluster, job: JobSpec) -> str:
    """Return the request with every variable's value masked. No image is built for it."""
    _refuse_what_needs_a_supervisor(scheduler, cluster, job)
    app = _app(scheduler, job)
    for role in app.roles:
        role.env = dict.fromkeys(role.env, MASK)
    text = str(_dryrun(scheduler, cluster, job, app, None))
    if job.workspace:
        text += f"\n# At submission, the scheduler adds the workspace {job.workspace.folder} to the image\n"
    return Redactor(job.all_secrets).text(text)


@contextmanager
def prepared(scheduler: Scheduler[Any], cluster: Cluster, job: JobSpec) -> Iterator[specs.AppDryRunInfo[Any]]:
    """Yield the request to send, with the workspace built in as the scheduler does it."""
    with tempfile.TemporaryDirectory(prefix="torchx-workspace-") as folder:
        if job.workspace:
            with tarfile.open(fileobj=io.BytesIO(job.workspace.archive())) as archive:
                archive.extraction_filter = lambda member, _: member  # We packed it ourselves.
                archive.extractall(folder)
        yield _dryrun(scheduler, cluster, job, _app(scheduler, job), folder if job.workspace else None)


def _refuse_what_needs_a_supervisor(scheduler: Scheduler[Any], cluster: Cluster, job: JobSpec) -> None:
    roles, built_in = job.app.roles, type(scheduler).__module__.startswith("torchx.")
    texts = (text.replace("$$", "") for role in roles for text in (*role.args, *role.env.values()))
    macro = next(filter(None, map(_OUR_MACROS.search, texts)), None)
    asked = {
        "script": job.directives is not None,
        "a launcher or @task.torchx": job.files,
        "secret_env": job.secret_env,
        "requirements": job.requirements,
        "workdir": job.workdir,
        "checkpoint_dir": job.checkpoint_dir,
        "metrics_dir": job.metrics_dir,
        "helper_roles": job.helper_roles,
        "recovery": job.recovery,
        "failure_rules": job.failure_rules,
        "workspace": job.workspace and not isinstance(scheduler, WorkspaceMixin),
        f"the macro {macro and macro[0]}": macro,
        "a connection's host": cluster.endpoint.remote_host,
    }
    for role in roles:
        policy = restart_policy(role)
        if RESTART_POLICY in role.metadata or (built_in and policy == "HOT_SPARE"):
            asked[f"restart_policy={policy!r}"] = True
    if refused := [name for name, given in asked.items() if given]:
        raise InvalidJob(
            f"{', '.join(refused)} cannot be honoured on {cluster.scheduler}, which is TorchX's own scheduler; "
            f"leave {'it' if len(refused) == 1 else 'them'} out, or run on one of {', '.join(NATIVE_SCHEDULERS)}"
        )
    if built_in and not all(role.image for role in roles):
        raise InvalidJob(f"image is missing, and {cluster.scheduler} runs only containers; name one")


def _app(scheduler: Scheduler[Any], job: JobSpec) -> specs.AppDef:
    """Return a copy for TorchX, which changes what it is given."""
    app = replace(job.app, roles=[copy.copy(role) for role in job.app.roles])
    needs_a_size = type(scheduler)._validate is Scheduler._validate
    for role in app.roles:
        role.env = dict(role.env)
        role.entrypoint = macros.unescape(role.entrypoint)  # TorchX expands the args alone.
        if needs_a_size and role.resource == specs.NULL_RESOURCE:
            role.resource = specs.resource()
    return app


def _dryrun(
    scheduler: Scheduler[Any], cluster: Cluster, job: JobSpec, app: specs.AppDef, workspace: str | None
) -> specs.AppDryRunInfo[Any]:
    name, cfg = cluster.scheduler, cast(TorchXOptions, cluster.options).for_torchx()
    factories: dict[str, Any] = {name: lambda *_, **__: scheduler}
    try:
        with _one_at_a_time:
            return Runner(SESSION, factories).dryrun(app, name, cfg, workspace)
    except specs.InvalidRunConfigException as error:  # Its message holds all of cfg.
        problem = "has the wrong type; correct it" if error.cfg_key in cfg else f"is required by {name}; set it"
        raise InvalidJob(f'cfg["{error.cfg_key}"] {problem}') from None
    except ImportError as error:
        raise InvalidJob(f"scheduler={name!r} needs a package that is missing ({error}); install it") from None
    except Exception as error:  # It may have built an image, or asked its cluster to check the request.
        raise errors.of_submission(name, error, job.all_secrets) from None
