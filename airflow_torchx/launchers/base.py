"""A launcher turns one role into another."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from torchx.specs import Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.launchers.nsys import Nsys
from airflow_torchx.launchers.settings import Settings
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.runtime.macros import FILES

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass
class Site:
    """Where a role is launched."""

    scheduler: str
    #: The DAG file's folder.
    folder: Path | None
    #: Text files by name, which each replica finds in the folder ``node.macros.FILES``. A launcher adds its own.
    files: dict[str, str]

    def python(self, program: str, *companions: str) -> list[str]:
        """Send a program of ``shipped/`` with the job. Return the command that runs it."""
        self.files.update(shipped(program, "torchx_commands.py", *companions))
        return ["python3", f"{FILES}/{program}"]

    def shell(self, script: str, shell: str = "sh") -> list[str]:
        """Do the same for a shell script."""
        self.files.update(shipped(script))
        return [shell, f"{FILES}/{script}"]


@dataclass
class Launcher(Settings, ABC):
    """The base of all launchers.

    :param nsys: Profile each process that runs the command.
    """

    template_fields: ClassVar[Sequence[str]] = ("nsys",)

    nsys: Nsys | None = field(default=None, kw_only=True)

    def __new__(cls, *_: object, **options: object) -> Self:
        """Refuse NeMo-Run's ``nsys_*`` options, and say what to write in their place."""
        known = {each.name for each in fields(cls)}
        flat = {name: value for name, value in options.items() if name.startswith("nsys_") and name not in known}
        if flat:
            moved = [
                f"{name.removeprefix('nsys_')}={value!r}" for name, value in flat.items() if name != "nsys_profile"
            ]
            instead = f"Nsys({', '.join(moved)})" if flat.get("nsys_profile", True) else "None"
            raise InvalidJob(f"{cls.__name__} has no option {', '.join(flat)}; write nsys={instead}")
        return super().__new__(cls)

    @abstractmethod
    def launch(self, role: Role, site: Site) -> Role:
        """Return the role that starts ``role``'s command. In both, ``$$`` means ``$``."""

    def apply(self, job: JobSpec, cluster: Cluster, folder: Path | None) -> JobSpec:
        (role,) = job.app.roles
        site = Site(cluster.scheduler, folder, dict(job.files))
        if self.nsys is not None:
            if not isinstance(self.nsys, Nsys):
                raise InvalidJob(f"{type(self).__name__}.nsys={self.nsys!r} is not an Nsys; write nsys=Nsys()")
            role = run_by([*site.python("torchx_profile.py"), *self.nsys.arguments()], role)
        role = self.launch(role, site)
        return replace(job, app=replace(job.app, roles=[role]), files=site.files)


def shipped(*names: str) -> dict[str, str]:
    """Return files of ``shipped/``, as ``JobSpec.files`` takes them. They run on the node, and need only Python 3.8."""
    return {name: (resources.files("airflow_torchx.runtime") / "launchers" / name).read_text("utf-8") for name in names}


def run_by(starter: Sequence[str], role: Role) -> Role:
    """Hand the role's command to another program, after ``--``."""
    return replace(role, entrypoint=starter[0], args=[*starter[1:], "--", role.entrypoint, *role.args])
