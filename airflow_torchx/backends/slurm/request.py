"""Writes the batch script and the srun options for a job."""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from torchx.specs import Role

from airflow_torchx.backends.batch import PlannedJob
from airflow_torchx.backends.directives import refuse_in_cfg
from airflow_torchx.backends.slurm import arguments
from airflow_torchx.backends.slurm.memory import raised
from airflow_torchx.backends.slurm.options import SlurmOptions
from airflow_torchx.backends.slurm.parsing import Placement
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.array import spell
from airflow_torchx.models.job_spec import spares
from airflow_torchx.runtime.record import JobFolder

_PASSED_ON = ("partition", "account", "qos", "constraint", "reservation", "comment", "mail_user", "mail_type")
_TRIAL_MB_PER_CPU = 100
#: The most characters that Slurm takes as the value of ``--array``.
_LONGEST_ARRAY = 4096


class Group(NamedTuple):
    """Neighbouring replicas of one size. Several groups make a heterogeneous job, which is slow to schedule."""

    tasks: int
    cpu: int
    gpu: int
    memory: int
    #: How many share a host, if that is fixed. Memory is then asked for by the host, and otherwise by the CPU or GPU.
    per_host: int | None = None
    memory_by_gpu: bool = False


class Request:
    """The options of sbatch and srun for one job. ``sbatch_args`` win over ours, and ours over a script's own."""

    def __init__(self, planned: PlannedJob, options: SlurmOptions, shebang: str) -> None:
        self._planned, self._options, self._shebang = planned, options, shebang
        spec, more = planned.job, planned.job.more_memory
        given = [*filter(None, [more.default]), *arguments.read_sbatch_args(options.sbatch_args)]
        if not spec.array and (indices := arguments.value_of("array", given)) is not None:
            refuse_in_cfg("sbatch_args", f"--array={indices}", "only a script can use; remove it, and use each")
        self._sbatch_args = raised(arguments.without("array", given), more)
        # Without --no-kill, Slurm ends the whole job with the first node that fails.
        self._no_kill = ["--no-kill"] if any(map(spares, spec.app.roles)) else []
        #: It is empty for a script, whose directives size the job.
        self.groups = self._groups(spec.app.roles) if spec.directives is None else []

    def for_leader(self) -> dict[str, Any]:
        """Return the ``scheduler`` part of the plan."""
        return {
            "steps": [self._step(group) for group in self.groups],
            "srun_args": [*self._no_kill, *self._options.srun_args],
            "warning": _warning_seconds([*(self._planned.job.directives or ()), *self._sbatch_args]),
        }

    def script(self, groups: Sequence[Group]) -> str:
        """Return the batch script that asks for these groups."""
        planned, folder = self._planned, self._planned.folder
        own = [f"--job-name={planned.app_id}", *self._no_kill]
        if planned.job.directives is None:
            sizes = [self._size(group) for group in groups]
        else:  # A user's script, which its own directives size.
            sizes = [raised(planned.job.directives, planned.job.more_memory)]
        parts = [[*arguments.overlay([*size, *self._settings()], self._sbatch_args), *own] for size in sizes]
        for part in parts:
            if planned.job.comment and arguments.value_of("comment", part) is None:
                part.append(f"--comment={planned.job.comment}")
        escaped = JobFolder(folder.path.replace("%", "%%"))
        output = escaped.element_log("%a") if planned.job.array else escaped.scheduler_log
        parts[0] += [f"--chdir={folder.path}", f"--output={output}", "--open-mode=append"]
        if array := planned.job.array:
            parts[0].append(f"--array={spell(planned.elements, _LONGEST_ARRAY - len(array.throttle))}{array.throttle}")
        directives = "\n#SBATCH hetjob\n".join(_directives(part) for part in parts)
        return f"{self._shebang}\n{directives}\nexec {shlex.join(planned.leader)}\n"

    def _groups(self, roles: Sequence[Role]) -> list[Group]:
        def size(role: Role) -> tuple[int, int, int]:
            return max(role.resource.cpu, 0), max(role.resource.gpu, 0), max(role.resource.memMB, 0)

        extra, groups = self._sbatch_args, []
        per_host = arguments.count_of("ntasks-per-node", extra) or (1 if self._options.exclusive else None)
        cpus_per_gpu = arguments.count_of("cpus-per-gpu", extra) or 0
        for (cpu, gpu, memory), alike in groupby(roles, key=size):
            tasks = sum(role.num_replicas for role in alike)
            cpus = arguments.count_of("cpus-per-task", extra) or gpu * cpus_per_gpu or cpu
            sharing = min(per_host, tasks) if per_host else None
            if tasks == 1:
                sharing = 1
            groups.append(Group(tasks, cpus, gpu, 0 if arguments.sets_memory(extra) else memory, sharing))
        return groups

    def _settings(self) -> list[str]:
        options = self._options
        settings = [f"--{key.replace('_', '-')}={getattr(options, key)}" for key in _PASSED_ON if getattr(options, key)]
        if options.time == parsers.UNLIMITED:
            settings.append("--time=UNLIMITED")
        elif options.time:
            settings.append(f"--time={math.ceil(options.time.total_seconds() / 60)}")
        return settings

    def _size(self, group: Group) -> list[str]:
        options = self._options
        size = [f"--ntasks={group.tasks}"]
        if group.cpu:
            size.append(f"--cpus-per-task={group.cpu}")
        if options.exclusive:
            size += [f"--nodes={group.tasks}", "--ntasks-per-node=1", "--exclusive"]
        elif group.per_host and group.tasks > 1:
            size.append(f"--ntasks-per-node={group.per_host}")
        elif self._no_kill:  # A spare is of most use on another host.
            size.append("--spread-job")
        if group.memory and group.per_host:
            size.append(f"--mem={group.memory * group.per_host}M")
        elif group.memory_by_gpu and not arguments.value_of("ntasks-per-gpu", self._sbatch_args):
            size.append(f"--mem-per-gpu={math.ceil(group.memory / group.gpu)}M")
        elif group.memory:
            size.append(f"--mem-per-cpu={math.ceil(group.memory / (group.cpu or 1))}M")
        if group.gpu:
            count = f"{options.gpu_type}:{group.gpu}" if options.gpu_type else group.gpu
            size.append(f"--gres=gpu:{count}" if options.exclusive or group.tasks == 1 else f"--gpus-per-task={count}")
        return size

    def _step(self, group: Group) -> dict[str, Any]:
        asked = arguments.overlay(self._size(group), self._sbatch_args)
        step = [f"--ntasks={group.tasks}"]
        # Since Slurm 22.05, srun does not inherit --cpus-per-task.
        if cpus := arguments.value_of("cpus-per-task", asked):
            step.append(f"--cpus-per-task={cpus}")
        # The step gets all of the job's memory. Past MaxMemPerCPU, much of that comes with CPUs that the site added.
        if not any(word.startswith("--mem-p") for word in self._options.srun_args):
            step.append("--mem=0")
        share_gpus = arguments.value_of("gpus-per-task", asked) is not None
        return {"tasks": group.tasks, "arguments": step, "share_gpus": share_gpus}


def fit_to_site(group: Group, try_out: Callable[[Group], Placement | None]) -> Group:
    """Return the group, with a fixed number of replicas per host if it would get other CPUs than it asks for.

    Slurm has no option for memory per task. ``--mem-per-cpu`` leaves it free to place the replicas, but counts every
    CPU that the site adds, through ``DefCpuPerGPU``, whole nodes or both threads of a core. ``--mem`` gives exactly
    ``memMB``, but needs a fixed number of replicas on each host.

    :param try_out: Returns what Slurm would give a job of only that group, or None if it would refuse the job.
    """
    if not group.memory or group.per_host:
        return group
    cpus = group.cpu or 1
    # The real amount may not fit once the site has added CPUs. Some sites refuse a job that names none, or too little.
    placement = try_out(group._replace(memory=cpus * _TRIAL_MB_PER_CPU)) or try_out(group)
    if not placement:
        # --test-only fails while the nodes are down or drained, though the job is queued. DefCpuPerGPU may yet apply.
        return group._replace(memory_by_gpu=bool(group.gpu and not group.cpu))
    if placement.cpus == group.tasks * cpus:
        return group
    counts = {math.ceil(group.tasks / hosts) for hosts in range(placement.hosts, group.tasks + 1)}
    fullest_first = (group._replace(per_host=count) for count in sorted(counts, reverse=True))
    return next(filter(try_out, fullest_first), group)


def excluding(script: str, hosts: Sequence[str]) -> str:
    """Keep every part of the job off these hosts, and off those that the script excludes already."""
    if not hosts:
        return script
    already = re.findall(r"^#SBATCH --exclude=(\S+)$", script, re.MULTILINE)[-1:]
    directive = _directives([f"--exclude={','.join([*already, *hosts])}"])
    return re.sub(r"^#SBATCH --job-name=.*$", lambda line: f"{line[0]}\n{directive}", script, flags=re.MULTILINE)


def _warning_seconds(options: Sequence[str]) -> int:
    """Return how long before the time limit a ``--signal`` may come. Slurm may be a minute early."""
    signal = arguments.value_of("signal", options)
    if signal is None:
        return 0
    lead = signal.partition("@")[2]
    return (int(lead) if lead.isdecimal() else 60) + 60


def _directives(options: Sequence[str]) -> str:
    """Write one option a line."""
    lines = []
    for option in options:
        if re.search(r"[\0\r\n]", option):
            raise InvalidJob(f"the sbatch option {option!r} holds a line break; keep it on one line")
        # sbatch reads these lines itself, and expands nothing in them.
        escaped = re.sub(r'([\\"])', r"\\\1", option)
        lines.append(f'#SBATCH "{escaped}"' if re.search(r"""[\\"'#\s]""", option) else f"#SBATCH {option}")
    return "\n".join(lines)
