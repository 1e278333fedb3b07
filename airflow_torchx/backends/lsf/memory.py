"""Raises the memory that is written in bsub's own options, for a job whose predecessor ran out of it."""

import re
from collections.abc import Iterable

from airflow_torchx.backends.lsf.arguments import Option
from airflow_torchx.models.job_spec import MoreMemory
from airflow_torchx.runtime.units import megabytes_in

_LIMIT = re.compile(r"^()(\d*\.?\d+)([KMGT]?)B?", re.IGNORECASE)
_RESERVATION = re.compile(r"(rusage\s*\[[^\]]*?\bmem\s*=\s*)(\d*\.?\d+)([KMGT]?)B?", re.IGNORECASE)


def raised(options: Iterable[Option], more: MoreMemory) -> list[Option]:
    """Return the options with ``-M`` and ``rusage[mem=]`` raised. A bare number keeps the site's own unit."""

    def raise_one(amount: re.Match[str]) -> str:
        before, number, unit = amount.groups()
        if not unit:
            return f"{before}{more.times(float(number))}"
        return f"{before}{more.times(float(number) * megabytes_in(unit))}MB"

    patterns = {"-M": _LIMIT, "-R": _RESERVATION} if more.factor != 1 else {}
    return [
        (flag, patterns[flag].sub(raise_one, value) if value and flag in patterns else value) for flag, value in options
    ]


def reserved_mb(requirements: Iterable[str], site_unit: str) -> float:
    """Return the largest amount that these ``-R`` strings reserve."""
    amounts = (amount for text in requirements for amount in _RESERVATION.findall(text))
    return max((float(n) * megabytes_in(unit or site_unit) for _, n, unit in amounts), default=0)
