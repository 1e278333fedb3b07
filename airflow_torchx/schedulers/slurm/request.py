"""A job as a batch script."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from torchx.specs import Role

from airflow_torchx.core.job import spares
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.schedulers.batch import Staged
from airflow_torchx.schedulers.slurm.directives import warning_seconds
from airflow_torchx.schedulers.slurm.options import SlurmOptions

_PASSED_ON = ("partition", "account", "qos", "constraint", "reservation", "comment", "mail_user", "mail_type")
# They would break the link between a key and its one job.
_OURS = re.compile(r"(--(job-name|array|wrap|wait|output|error|chdir|export|clusters|test-only)(=|$)|-[JaWoeDM])")


class Group(NamedTuple):
    """Neighbouring replicas of one size. Several groups make a heterogeneous job, which is slow to schedule."""

    tasks: int
    cpu: int
    gpu: int
    memory: int


def groups_of(roles: Sequence[Role]) -> list[Group]:
    def size(role: Role) -> tuple[int, int, int]:
        return max(role.resource.cpu, 0), max(role.resource.gpu, 0), max(role.resource.memMB, 0)

    return [Group(sum(role.num_replicas for role in alike), *each) for each, alike in groupby(roles, key=size)]


def batch_script(staged: Staged, options: SlurmOptions, shebang: str) -> str:
    job, folder = staged.job, staged.folder
    for argument in options.sbatch_args:
        if _OURS.match(argument):
            raise InvalidJob(f'cfg["sbatch_args"] holds {argument!r}, which the provider must set itself; remove it')
    groups = groups_of(job.app.roles) if job.directives is None else []
    # Without --no-kill, Slurm ends the whole job with the first node that fails.
    survives = ["--no-kill"] if any(map(spares, job.app.roles)) else []
    sizes = [_size(group, options, spread=bool(survives)) for group in groups]
    staged.plan["scheduler"] = {
        "steps": [{"tasks": group.tasks, "arguments": _step(group)} for group in groups],
        "srun_args": [*survives, *options.srun_args],
        "warning": warning_seconds([*(job.directives or ()), *options.sbatch_args]),
    }
    settings = [f"--{key.replace('_', '-')}={getattr(options, key)}" for key in _PASSED_ON if getattr(options, key)]
    if options.time:
        settings.append(f"--time={math.ceil(options.time.total_seconds() / 60)}")
    own = [f"--job-name={staged.app_id}", *survives]
    files = [f"--chdir={folder.path}", f"--output={folder.scheduler_log.replace('%', '%%')}", "--open-mode=append"]

    # The last mention of an option wins: a script's own come first, then the task's.
    parts = [[*size, *settings, *options.sbatch_args, *own] for size in sizes or [list(job.directives or ())]]
    parts[0] += files
    directives = "\n#SBATCH hetjob\n".join(_directives(part) for part in parts)
    return f"{shebang}\n{directives}\nexec {shlex.join(staged.leader)}\n"


def excluding(script: str, hosts: Sequence[str]) -> str:
    """Keep every part of the job off these hosts, and off those that the script excludes already."""
    if not hosts:
        return script
    already = re.findall(r"^#SBATCH (?:--exclude[= ]|-x ?)(\S+)$", script, re.MULTILINE)[-1:]
    directive = _directives([f"--exclude={','.join([*already, *hosts])}"])
    return re.sub(r"^#SBATCH --job-name=.*$", lambda line: f"{line[0]}\n{directive}", script, flags=re.MULTILINE)


def _size(group: Group, options: SlurmOptions, *, spread: bool) -> list[str]:
    size = [f"--ntasks={group.tasks}"]
    if group.cpu:
        size.append(f"--cpus-per-task={group.cpu}")
    if options.exclusive:
        size += [f"--nodes={group.tasks}", "--ntasks-per-node=1", "--exclusive"]
    elif spread:  # A spare is of most use on another host.
        size.append("--spread-job")
    if group.memory:
        # --mem is per host, so it is only a replica's own where no host is shared.
        per_cpu = math.ceil(group.memory / (group.cpu or 1))
        size.append(f"--mem={group.memory}M" if options.exclusive else f"--mem-per-cpu={per_cpu}M")
    return size + _gpus(group, options)


def _step(group: Group) -> list[str]:
    # Since Slurm 22.05, srun does not inherit --cpus-per-task.
    return [f"--ntasks={group.tasks}", *([f"--cpus-per-task={group.cpu}"] if group.cpu else [])]


def _gpus(group: Group, options: SlurmOptions) -> list[str]:
    if not group.gpu:
        return []
    count = f"{options.gpu_type}:{group.gpu}" if options.gpu_type else group.gpu
    return [f"--gres=gpu:{count}" if options.exclusive or group.tasks == 1 else f"--gpus-per-task={count}"]


def _directives(arguments: Sequence[str]) -> str:
    """Write one option a line. A value that follows its option as a word of its own stays on that line."""
    lines: list[str] = []
    for argument in arguments:
        if re.search(r"[\0\r\n]", argument):
            raise InvalidJob(f"the sbatch option {argument!r} holds a line break; keep it on one line")
        # sbatch reads these lines itself, and expands nothing in them.
        escaped = re.sub(r'([\\"])', r"\\\1", argument)
        word = f'"{escaped}"' if re.search(r"""[\\"'#\s]""", argument) else argument
        if argument.startswith("-") or not lines:
            lines.append(f"#SBATCH {word}")
        else:
            lines[-1] += f" {word}"
    return "\n".join(lines)
