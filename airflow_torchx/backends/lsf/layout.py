"""Spreads a job's replicas over hosts. LSF counts cores in slots, and reserves memory and GPUs by the host."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from torchx.specs import Role

from airflow_torchx.backends.lsf.options import LsfOptions
from airflow_torchx.models.job_spec import spares


class Size(NamedTuple):
    slots: int
    gpus: int = 0
    memory: int = 0


class Part(NamedTuple):
    """Slots whose hosts are all asked for the same."""

    slots: int
    per_host: Size
    #: LSF may put these slots wherever it likes.
    loose: bool = False


def sizes_of(roles: Sequence[Role]) -> list[Size]:
    """Return what each replica needs, spares included."""
    return [
        Size(max(role.resource.cpu, 1), max(role.resource.gpu, 0), max(role.resource.memMB, 0))
        for role in roles
        for _ in range(role.num_replicas)
    ]


def lay_out(roles: Sequence[Role], options: LsfOptions, hosts: int | None = None) -> list[Part]:
    """Give each replica a host, unless the user says otherwise or the queue has only so many ``hosts``."""
    sizes = sizes_of(roles)
    sharing = 1 if options.exclusive else options.replicas_per_host or math.ceil(len(sizes) / (hosts or len(sizes)))
    if sharing >= len(sizes):
        whole = _total(sizes)
        return [Part(whole.slots, whole)]
    # A spare is of most use on another host.
    has_spares = any(map(spares, roles))
    anywhere = len(set(sizes)) == 1 and not (options.exclusive or options.replicas_per_host or has_spares)
    parts = []
    for size, alike in groupby(sizes):
        count = len(list(alike))
        loose = anywhere and size[:2] == (1, 0) and (not size.memory or options.memory_scope == "task")
        parts.append(Part(count * size.slots, _total([size] * (1 if loose else min(sharing, count))), loose))
    return parts


def fits(parts: Sequence[Part], host_slots: Collection[float]) -> bool:
    """Return whether hosts with so many slots each could hold the job, were they idle."""
    needs = [part.per_host.slots for part in parts if not part.loose for _ in range(0, part.slots, part.per_host.slots)]
    pairs = zip(sorted(needs, reverse=True), sorted(host_slots, reverse=True), strict=False)
    enough = len(needs) <= len(host_slots) and sum(part.slots for part in parts) <= sum(host_slots)
    return enough and all(need <= has for need, has in pairs)


def _total(sizes: Iterable[Size]) -> Size:
    return Size(*map(sum, zip(*sizes, strict=True)))
