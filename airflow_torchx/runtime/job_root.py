"""The layout of a job root. Jobs outlive upgrades, so these names must not change."""

from __future__ import annotations

import posixpath
import re
from typing import NamedTuple

_TASK = r".*/tasks/[^/]+-tx[0-9a-f]+"
_SHARED_KINDS = {
    "workspace": r".*/store/[0-9a-f]+\.tar\.gz",
    "runtime": r".*/store/[0-9a-f]+\.pyz",
    "input": r".*/store/[0-9a-f]+\.input",
    "bytecode": r".*/store/[0-9a-f]+\.pyz\.cache",
    "environment": r".*/store/[0-9a-f]+\.venv(\.deleted)?",
    "package cache": r".*/store/uv-cache(\.deleted)?",
    "uv": r".*/store/[0-9a-f]+\.uv",
    "working folder": rf"{_TASK}/(work|workspace-[0-9a-f]+(\.\w+)*)",
    "item journal": rf"{_TASK}/(items\.jsonl|elements)",
    "job index": rf"{_TASK}/latest-job",
    "outputs": rf"{_TASK}/outputs",
    "checkpoints": rf"{_TASK}/checkpoints",
}
#: The kinds that a job would take for whole while they are half deleted.
BUILT_KINDS = ("environment", "package cache")


class JobRoot(NamedTuple):
    """The folder that ``cfg["job_root"]`` names."""

    path: str

    @classmethod
    def of(cls, folder: str) -> JobRoot:
        """Return the root that holds a job's or a task's folder."""
        return cls(posixpath.dirname(posixpath.dirname(folder)))

    @property
    def jobs(self) -> str:
        return f"{self.path}/jobs"

    @property
    def tasks(self) -> str:
        return f"{self.path}/tasks"

    @property
    def store(self) -> str:
        """The folder of the files that are named by their content, and so shared by all jobs."""
        return f"{self.path}/store"

    def job(self, app_id: str) -> str:
        return f"{self.jobs}/{app_id}"

    def task(self, name: str) -> TaskFolder:
        """Return a task's folder, whose name has the form of an app id."""
        return TaskFolder(f"{self.tasks}/{name}")

    def workspace(self, digest: str) -> str:
        return f"{self.store}/{digest}.tar.gz"

    def input(self, digest: str) -> InputFolder:
        return InputFolder(f"{self.store}/{digest}.input")

    def runtime(self, digest: str) -> str:
        return f"{self.store}/{digest}.pyz"

    def environments(self, digest: str) -> str:
        """Return the folder that holds some requirements' environment for each platform and Python."""
        return f"{self.store}/{digest}.venv"

    def uv(self, digest: str) -> str:
        return f"{self.store}/{digest}.uv"

    @property
    def package_cache(self) -> str:
        return f"{self.store}/uv-cache"

    def bytecode(self, digest: str) -> str:
        """Return the folder in which a runtime's ``__main__`` keeps what it has compiled."""
        return f"{self.runtime(digest)}.cache"


class InputFolder(NamedTuple):
    """The folder that holds one version of an input."""

    path: str

    @property
    def lock(self) -> str:
        """The file that is locked while someone sends the input."""
        return f"{self.path}/lock"

    def content(self, name: str) -> str:
        """Return the path of the input itself, which keeps the name that it has at its source."""
        return f"{self.path}/files/{name}"


class TaskFolder(NamedTuple):
    """The folder that a task's jobs share."""

    path: str

    @property
    def work(self) -> str:
        """The working directory of a job that has neither a workspace nor a ``workdir``."""
        return f"{self.path}/work"

    @property
    def checkpoints(self) -> str:
        """The default ``checkpoint_dir``."""
        return f"{self.path}/checkpoints"

    @property
    def items(self) -> str:
        """The journal of how a sweep's items ended, in any of the task's jobs."""
        return f"{self.path}/items.jsonl"

    @property
    def elements(self) -> str:
        """The folder with the record of each element of an array that has succeeded, in any of the task's jobs."""
        return f"{self.path}/elements"

    @property
    def latest_job(self) -> str:
        """The file that holds the app id of the task's newest job."""
        return f"{self.path}/latest-job"

    def output(self, name: str, basename: str) -> str:
        """Return the path of ``${outputs.NAME}``. A job that resumes finds there what the one before it wrote."""
        return f"{self.path}/outputs/{name}/{basename}"

    def workspace(self, digest: str) -> str:
        """Return the folder into which a workspace is unpacked."""
        return f"{self.path}/workspace-{digest[:12]}"


def shared_kind(path: str) -> str | None:
    """Return what a path in the store or in a task's folder is, or None if somebody else put it there."""
    return next((kind for kind, pattern in _SHARED_KINDS.items() if re.fullmatch(pattern, path)), None)
