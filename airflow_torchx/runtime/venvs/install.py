"""Filling a new virtual environment with uv. This runs in the Python that the environment is made from."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from importlib import metadata

from airflow_torchx.runtime import remote_ops
from airflow_torchx.runtime.plan import RequirementsPlan, WorkspacePlan
from airflow_torchx.runtime.replica.working_directory import unpack
from airflow_torchx.runtime.text import readable, to_bytes
from airflow_torchx.runtime.venvs import base_packages, indexes
from airflow_torchx.runtime.venvs.builds import Build

#: Variables that would have uv fill another environment, or use another Python.
_MISLEADING = ["UV_PYTHON", "UV_SYSTEM_PYTHON", "UV_MANAGED_PYTHON", "UV_PROJECT*", "UV_LOCKED", "UV_FROZEN"]
_LOCKED_ONLY = ["--frozen", "--no-dev", "--no-editable"]


class CommandFailed(Exception):
    """A command of the build failed. The log has its output."""


class Installer:
    def __init__(self, plan: RequirementsPlan, build: Build, log: Callable[[str], None]) -> None:
        self._plan, self._venv, self._scratch, self._log = plan, build.path, build.scratch, log
        self._source = f"{build.scratch}/source"
        self._cwd, self._name = os.path.split(f"{self._source}/{plan['file']}")
        self._env = remote_ops.variables({"drop": [*_MISLEADING, "VIRTUAL_ENV", "PYTHONPATH"]})

    def install(self, *, keep_base: bool) -> None:
        """With ``keep_base``, what this Python has already is not installed again, unless a lock names it."""
        self._write_source()
        pip, uv_toml = indexes.pip_settings(self._env), indexes.uv_settings(self._env)
        self._uv = self._find_uv()
        self._env = indexes.variables_for_uv(self._env, pip, uv_toml, "\n".join(self._plan["files"].values()))
        self._env.update(UV_PYTHON_DOWNLOADS="never", UV_NO_PROGRESS="1", NO_COLOR="1", UV_NO_WRAP="1")
        if "cache-dir" not in uv_toml:  # Beside the environments, they share its files, and a small home is spared.
            self._env.setdefault("UV_CACHE_DIR", self._plan["cache"])
        if "concurrent-" not in uv_toml:  # By default it takes every CPU, and login nodes limit a user's processes.
            self._env = {"UV_CONCURRENT_INSTALLS": "8", "UV_CONCURRENT_BUILDS": "2", **self._env}
        self._run(self._uv, "venv", "--quiet", "--no-project", "--python", sys.executable, self._venv)
        self._env.update(UV_PROJECT_ENVIRONMENT=self._venv, UV_PYTHON=f"{self._venv}/bin/python3")
        offline = ["--no-index"] if indexes.forbids_indexes(pip) else []
        if self._name == "uv.lock":
            self._install_lock(offline, from_site=bool(offline) or indexes.has_mirror(self._env, uv_toml))
        else:
            with base_packages.counted_as_installed(self._venv) if keep_base else contextlib.nullcontext():
                # A cached listing would lack the version that was published a minute ago.
                self._pip_install("--refresh", "--requirements", self._name, *offline, *self._same_ray())
        base_packages.add_to(self._venv)

    def _write_source(self) -> None:
        if archive := self._plan["workspace"]:
            unpack(WorkspacePlan(archive=archive, copy=self._source))
        for name, text in self._plan["files"].items():
            remote_ops.write({f"{self._source}/{name}": to_bytes(text)})

    def _find_uv(self) -> str:
        """Return the uv that was sent. If it is for another kind of machine, return the site's, or have pip get one."""
        with contextlib.suppress(OSError):
            # A copy, as a task that submits at the same time may replace the stored file with one that cannot be run.
            sent = shutil.copyfile(self._plan["uv"], f"{self._scratch}/uv")
            os.chmod(sent, 0o700)
            if subprocess.run([sent, "--version"], capture_output=True).returncode == 0:
                return sent
        if found := shutil.which("uv"):
            return found
        self._log("The worker's uv does not run on this host, so pip fetches one. A uv on PATH would do too")
        tools = f"{self._scratch}/tools"
        python = sys.executable
        if subprocess.run([python, "-c", "import pip"], capture_output=True).returncode:
            self._run(python, "-m", "venv", f"{self._scratch}/pip")
            python = f"{self._scratch}/pip/bin/python"
        self._run(python, "-m", "pip", "install", "--quiet", "--only-binary", ":all:", "--target", tools, "uv")
        return f"{tools}/bin/uv"

    def _install_lock(self, options: list[str], *, from_site: bool) -> None:
        """Install the locked versions. ``uv sync`` knows only the lock's own URLs, so the site's index comes first."""
        sync = [self._uv, "sync", *_LOCKED_ONLY, "--no-install-project", "--compile-bytecode"]
        if from_site:
            self._run(*sync, "--dry-run", "--quiet")  # Only this checks that the lock is for our Python and platform.
            self._run(self._uv, "export", *_LOCKED_ONLY, "--no-emit-project", "--quiet", "-o", "torchx-locked.txt")
            lock, project = (self._plan["files"][path] for path in self._project_files())
            named = {url for url in re.findall(r'registry = "(\w+://[^"]+)"', lock) if url.rstrip("/") in project}
            options += [f"--index={url}" for url in sorted(named)]
            # The lock's hashes are checked, so it is safe to look in every index.
            options += ["--no-deps", "--index-strategy=unsafe-best-match"]
            with contextlib.suppress(CommandFailed):
                return self._pip_install("--requirements", "torchx-locked.txt", *options)
            self._log("The site's index did not have all of uv.lock, so the lock's own addresses are tried")
        return self._run(*sync)

    def _project_files(self) -> list[str]:
        return [self._plan["file"], os.path.join(os.path.dirname(self._plan["file"]), "pyproject.toml")]

    def _pip_install(self, *arguments: str) -> None:
        # Without bytecode, all ranks would compile the same modules at once, onto a shared disk.
        self._run(self._uv, "pip", "install", "--compile-bytecode", "--no-editable", *arguments)

    def _same_ray(self) -> list[str]:
        """Return the options that keep Ray at the cluster's version, as no other can join it."""
        with contextlib.suppress(metadata.PackageNotFoundError):
            if self._plan["on_ray"]:
                remote_ops.write({f"{self._scratch}/ray.txt": f"ray=={metadata.version('ray')}".encode()})
                return ["--constraints", os.path.relpath(f"{self._scratch}/ray.txt", self._cwd)]
        return []

    def _run(self, *command: str) -> None:
        pipe, both = subprocess.PIPE, subprocess.STDOUT
        with subprocess.Popen(command, cwd=self._cwd, env=self._env, stdout=pipe, stderr=both) as process:
            for line in process.stdout or ():
                self._log(readable(line).rstrip())
        if process.returncode < 0:
            raise InterruptedError(f"{command[1]} was killed by signal {-process.returncode}")
        if process.returncode:
            raise CommandFailed
