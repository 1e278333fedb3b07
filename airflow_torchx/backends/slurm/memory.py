"""Raises the memory that is written in sbatch's own options, for a job whose predecessor ran out of it."""

import re
from collections.abc import Iterable

from airflow_torchx.models.job_spec import MoreMemory
from airflow_torchx.runtime.units import megabytes_in

_OPTION = re.compile(r"(--mem(?:-per-[cg]pu)?)=(0*[1-9]\d*)([KMGT]?)B?", re.IGNORECASE)


def raised(options: Iterable[str], more: MoreMemory) -> list[str]:
    def raise_one(option: str) -> str:
        given = _OPTION.fullmatch(option) if more.factor != 1 else None
        return f"{given[1]}={more.times(int(given[2]) * megabytes_in(given[3]))}M" if given else option

    return list(map(raise_one, options))


def names_an_amount(script: str) -> bool:
    """Return whether a batch script asks for an amount of memory. ``--mem=0`` asks for all that a host has."""
    return bool(_amounts(script))


def is_within_limit(script: str, cpus_per_host: int, partition: str) -> bool:
    """Return whether a script keeps to the ``MaxMemPerNode`` in the output of ``scontrol show partition``."""
    limit = re.search(r"\bMaxMemPerNode=([1-9]\d*)", partition)
    # Slurm does not hold --mem-per-gpu to this limit.
    parts = map(_amounts, script.split("#SBATCH hetjob\n"))
    per_host = max(part.get("--mem") or part.get("--mem-per-cpu", 0) * cpus_per_host for part in parts)
    return not limit or per_host <= int(limit[1])


def _amounts(script: str) -> dict[str, float]:
    """Return the megabytes of each memory option in a batch script."""
    options = map(_OPTION.fullmatch, re.findall(r"^#SBATCH (\S+)$", script, re.MULTILINE))
    return {each[1]: int(each[2]) * megabytes_in(each[3]) for each in options if each}


def as_option(details: str) -> str | None:
    """Return the option that asks for the memory that a job had, given the output of ``scontrol show job``."""
    had = re.search(r"\bMinMemory(CPU|Node)=(\d*\.?\d+)([KMGT])", details)
    if not had:
        return None
    return f"{'--mem-per-cpu' if had[1] == 'CPU' else '--mem'}={round(float(had[2]) * megabytes_in(had[3]))}M"
