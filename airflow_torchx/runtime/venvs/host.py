"""Runs the builder as a replica's program is run: in the job's folder, with its variables, after ``cfg["setup"]``."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from typing import Any, cast

from airflow_torchx.runtime import atomic_files, macros, remote_ops
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.runtime.plan import Plan, RequirementsPlan, RolePlan
from airflow_torchx.runtime.replica import launch
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.text import Redactor, last_line, readable, to_bytes
from airflow_torchx.runtime.venvs import builds, indexes, waiting
from airflow_torchx.runtime.venvs.waiting import BuildError, Started

_BUILDER = "airflow_torchx.runtime.venvs.builder"
#: Less than an SSH call may take by default.
_SETUP_SECONDS = 150
_ACTIVATE = r"""
__torchx_folders=$(__torchx_builder wait) || exit
__torchx_packages=${__torchx_folders##*$'\n'} __torchx_folders=${__torchx_folders%$'\n'*}
export VIRTUAL_ENV=${__torchx_folders##*$'\n'}
export PATH=$VIRTUAL_ENV/bin:$PATH
export PYTHON_EXEC=$VIRTUAL_ENV/bin/python3 # A torchrun of the base Python starts its ranks with this.
unset PYTHONHOME
"""
#: A module's packages are on PYTHONPATH, where they would hide ours.
_AHEAD_OF_MODULES = "[[ -z ${PYTHONPATH-} ]] || PYTHONPATH=$__torchx_packages:$PYTHONPATH\n"


def activation(plan: Plan, role: RolePlan) -> bytes:
    """Return the bash lines that wait for the environment, and put it first on PATH."""
    builder = _builder_function(plan, role, os.environ.get("PATH"))
    return to_bytes(builder + _ACTIVATE + ("" if "PYTHONPATH" in role["env"] else _AHEAD_OF_MODULES))


def start(plan: Plan, role: RolePlan) -> Started:
    """Find the environment or start its build on this host, or raise ``BuildError``."""
    with tempfile.TemporaryDirectory(prefix="torchx-") as scratch:
        inherited = launch.inherited_variables(plan, role, scratch)
        inherited["PATH"] = f"{inherited.get('PATH', os.defpath)}:{os.path.dirname(sys.executable)}"
        env = {**{name: macros.unescape(value) for name, value in role["env"].items()}, **plan["secret_env"]}
        answer = f"{scratch}/answer"
        lines = f"{_builder_function(plan, role, inherited['PATH'])}__torchx_builder start >{shlex.quote(answer)}\n"
        command = launch.wrap_in_setup(plan["setup"], ["true"], launch.exports(env) + to_bytes(f"{lines}exit"), scratch)
        cwd = starting_folder(plan)[0] if plan["setup"] else "/"
        # A workdir may be on the nodes' own disks.
        output = Redactor(plan["secrets"]).text(_run(command, inherited, cwd if os.path.isdir(cwd) else "/")).strip()
        with contextlib.suppress(ValueError):
            return cast(Started, json.loads(last_line(atomic_files.read(answer) or "")))
    cause = last_line(output) or 'cfg["setup"] did not return'
    raise BuildError(f"the requirements cannot be installed: {cause}\n{output}")


def build(plan: Plan, role: RolePlan) -> str:
    """Return the environment's folder once it is ready on this Ray node, or raise ``BuildError``."""
    try:
        return waiting.wait(lambda: start(plan, role), waiting.progress, lambda _: None)
    except BuildError as error:  # Ray reports an error by its last line.
        cause, _, output = str(error).partition("\n")
        raise BuildError(f"{output}\n{cause}") from None


def stage(path: str, plan: Plan, role: RolePlan, files: dict[str, bytes]) -> Started | str:
    """Do ``start``, and if the environment is ready also ``remote_ops.stage``. Return a ``BuildError`` as its text."""
    store = f"{JobRoot.of(path).store}/"
    remote_ops.write({name: data for name, data in files.items() if name.startswith(store)})
    try:
        started = start(plan, role)
    except BuildError as error:
        return str(error)
    if started["ready"]:
        remote_ops.stage(path, plan, {name: data for name, data in files.items() if not name.startswith(store)})
    return started


def enter(venv: str) -> None:
    """Put an environment of this Python first for the running process, and for those that it starts."""
    behind = sys.path[:]
    site.addsitedir(builds.site_packages(venv))
    sys.path[:] = [*(path for path in sys.path if path not in behind), *behind]
    os.environ.update(VIRTUAL_ENV=venv, PATH=f"{venv}/bin:{os.environ.get('PATH', os.defpath)}")


def paths_to_mount(plan: RequirementsPlan) -> list[str]:
    """Return what a build in a container needs of the host. A folder must exist before it is mounted."""
    for folder in (plan["folder"], plan["cache"]):
        os.makedirs(folder, exist_ok=True)
    return [plan["folder"], plan["cache"], plan["uv"], plan["runtime"], *filter(None, [plan["workspace"]])]


def _builder_function(plan: Plan, role: RolePlan, path: str | None) -> str:
    """Return a bash function that runs the builder. ``path`` is PATH before the job's own setup and variables."""
    requirements, container = cast(RequirementsPlan, plan["requirements"]), role["container"]
    request = {
        "requirements": requirements,
        "secrets": plan["secrets"],
        "image": container["image"] if container else None,
        "defaults": indexes.for_container(os.environ) if container else {},
    }
    python = shlex.quote(os.path.expanduser(requirements["python"] or "python3"))
    choice = f"local python={python}"
    if not (requirements["python"] or container):  # A python3 that the job has loaded comes before the leader's.
        before, default = shutil.which("python3", path=path) or "", os.path.expanduser(requirements["leader_python"])
        choice += f"; case $(type -P python3) in '' | {shlex.quote(before)}) python={shlex.quote(default)} ;; esac"
    # printf is built in, so the request's secrets are on no command line.
    runtime = shlex.quote(requirements["runtime"])
    run = f'printf %s {shlex.quote(json.dumps(request))} | "$python" -I {runtime} {_BUILDER}'
    return f'__torchx_builder() {{ {choice}; {run} "$1"; }}\n'


def _run(command: list[str], env: dict[str, str], cwd: str) -> str:
    """Return the end of a command's output. What a setup leaves running is killed; a build has its own session."""
    with tempfile.TemporaryFile() as output:
        streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        with subprocess.Popen(command, env=env, cwd=cwd, start_new_session=True, **streams) as process:
            try:
                process.wait(_SETUP_SECONDS)
            except subprocess.TimeoutExpired:
                return f'cfg["setup"] did not end in {_SETUP_SECONDS} s'
            finally:
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return "\n".join(readable(output.read()).splitlines()[-40:])
