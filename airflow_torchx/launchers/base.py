"""The base class of launchers, which wrap a role's command in another."""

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
from airflow_torchx.launchers.settings import Settings, templated
from airflow_torchx.models.cluster import Cluster
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.runtime.macros import FILES

if TYPE_CHECKING:
    from typing_extensions import Self


@dataclass
class Site:
    """Where a role is launched.

    :param scheduler: The scheduler's name.
    :param folder: The DAG file's folder.
    :param files: Text files by name, which each replica finds in ``runtime.macros.FILES``. A launcher adds its own.
    """

    scheduler: str
    folder: Path | None
    files: dict[str, str]

    def python(self, program: str, *companions: str) -> list[str]:
        """Send a program of ``runtime/launchers/`` with the job. Return the command that runs it."""
        self.files.update(node_files(program, "torchx_commands.py", *companions))
        return ["python3", f"{FILES}/{program}"]

    def shell(self, script: str, shell: str = "sh") -> list[str]:
        """Send a shell script of ``runtime/launchers/`` with the job. Return the command that runs it."""
        self.files.update(node_files(script))
        return [shell, f"{FILES}/{script}"]


@templated
@dataclass
class Launcher(Settings, ABC):
    """The base of all launchers.

    :param nsys: Profile each process that runs the command.
    """

    #: Whether it joins the replicas into one program.
    _spans_replicas: ClassVar[bool] = True

    nsys: Nsys | None = field(default=None, kw_only=True)

    def __new__(cls, *_: object, **options: object) -> Self:
        """Refuse NeMo-Run's ``nsys_*`` options, with an error that shows the equivalent."""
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
        """Return the job with its one role launched, and profiled if ``nsys`` is set."""
        (role,) = job.app.roles
        if job.each and self._spans_replicas and role.num_replicas > 1:
            raise InvalidJob(
                f"launcher={type(self).__name__} spans all {role.num_replicas} replicas, and each gives an item only "
                "one; set num_replicas=1, or make the launcher's own command the entrypoint"
            )
        site = Site(cluster.scheduler, folder, dict(job.files))
        if self.nsys is not None:
            if not isinstance(self.nsys, Nsys):
                raise InvalidJob(f"{type(self).__name__}.nsys={self.nsys!r} is not an Nsys; write nsys=Nsys()")
            role = wrap_command([*site.python("torchx_profile.py"), *self.nsys.arguments()], role)
        role = self.launch(role, site)
        return replace(job, app=replace(job.app, roles=[role]), files=site.files)


def node_files(*names: str) -> dict[str, str]:
    """Return files of ``runtime/launchers/``, as ``JobSpec.files`` takes them."""
    return {name: (resources.files("airflow_torchx.runtime") / "launchers" / name).read_text("utf-8") for name in names}


def wrap_command(wrapper: Sequence[str], role: Role) -> Role:
    """Return a role that runs ``wrapper``, with the original command after ``--``."""
    return replace(role, entrypoint=wrapper[0], args=[*wrapper[1:], "--", role.entrypoint, *role.args])
