"""Writes the ``bsub`` command for a job. Options go on the command line, where no quoting can go wrong."""

import math
import re
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from itertools import groupby
from typing import NamedTuple

from torchx.specs import Role

from airflow_torchx.backends.batch import PlannedJob
from airflow_torchx.backends.lsf.arguments import pair_up, read_bsub_args
from airflow_torchx.backends.lsf.memory import raised, reserved_mb
from airflow_torchx.backends.lsf.options import LsfOptions
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.array import spell
from airflow_torchx.models.job_spec import spares
from airflow_torchx.runtime.units import megabytes_in

_SECTION = re.compile(r"(select|order|rusage|span|same|cu|affinity)\s*\[((?:[^\[\]]|\[[^\]]*\])*)\]")
#: The most characters that an array's name and indices may have.
_LONGEST_ARRAY = 255
_JOINERS = {"select": " && ", "rusage": ":"}


class Size(NamedTuple):
    slots: int
    gpus: int = 0
    memory: int = 0


class Part(NamedTuple):
    """Slots whose hosts are all asked for the same. LSF counts cores in slots, and memory and GPUs by the host."""

    slots: int
    per_host: Size
    #: LSF may put these slots wherever it likes.
    loose: bool = False


class Request:
    """The options of bsub for one job. ``bsub_args`` win over ours, and ours over a script's own."""

    def __init__(self, planned: PlannedJob, options: LsfOptions, shebang: str) -> None:
        self._planned, self._options, self._shebang = planned, options, shebang
        self._is_script = planned.job.directives is not None
        extra = read_bsub_args(options.bsub_args, is_script=self._is_script)
        if options.exclusive and (options.replicas_per_host or 1) > 1:
            raise InvalidJob('cfg["exclusive"] gives each replica a host, so it rules out cfg["replicas_per_host"]')
        if not re.fullmatch(r"[\w.-]*", options.gpu_type or ""):
            raise InvalidJob(f'cfg["gpu_type"]={options.gpu_type!r} is not a model; see `lshosts -gpu` for them')
        settings = {"-q": options.lsf_queue, "-P": options.project, "-W": self.minutes and str(self.minutes)}
        given = [*pair_up(planned.job.directives or ()), *((k, v) for k, v in settings.items() if v), *extra]
        given = raised(given, planned.job.more_memory)
        self.flags = {flag: value for flag, value in given if flag != "-R"}
        self._requirements = [value for flag, value in given if flag == "-R" and value]

    @property
    def minutes(self) -> int | None:
        limit = self._options.time
        return math.ceil(limit.total_seconds() / 60) if limit and limit != parsers.UNLIMITED else None

    @property
    def script(self) -> str:
        """The script for bsub. It redirects the leader's output, as LSF writes ``-o`` only once the job has ended."""
        folder = self._planned.folder
        log = shlex.quote(folder.scheduler_log)
        if self._planned.job.array:
            log = '"$LSB_JOBINDEX"'.join(map(shlex.quote, folder.element_log("\0").split("\0")))
        start = f"exec {shlex.join(self._planned.leader)} >>{log} 2>&1"
        if "\n" in start:  # bsub would take a #BSUB after it for an option.
            raise InvalidJob('cfg["job_root"] or cfg["python"] holds a line break; keep it on one line')
        return f"{self._shebang}\nunset LSB_NTRIES\n{start}\n"

    @property
    def is_plain(self) -> bool:
        """Whether the user's ``-R`` strings can be joined with ours. Compound and alternative ones cannot."""
        return not any("{" in text or re.search(r"\]\s*\|\|", text) for text in self._requirements)

    @property
    def selection(self) -> str:
        """The user's conditions on a host, and having GPUs if every host needs some."""
        gpus = min(part.per_host.gpus for part in self.parts())
        return " && ".join([*self._sections()["select"], *([f"ngpus>={gpus}"] if gpus else [])])

    def memory_per_host(self, parts: Sequence[Part]) -> float:
        """Return the megabytes that the job reserves on its largest host, at the least."""
        ours = max(part.per_host.memory for part in parts)
        return max(ours, reserved_mb(self._requirements, self._options.memory_unit))

    def parts(self, hosts: int | None = None) -> list[Part]:
        if not self._is_script:
            return lay_out(self._planned.job.app.roles, self._options, hosts)
        slots = _number(r"^(\d+)", self.flags.get("-n")) or 1
        span = " ".join(self._sections()["span"])
        tile = slots if "hosts=1" in span else _number(r"ptile=(\d+)", span)
        return [Part(slots, Size(tile or 1, _number(r"num=(\d+)", self.flags.get("-gpu")) or 0), loose=not tile)]

    def command(self, parts: Sequence[Part], avoid: Sequence[str] = ()) -> list[str]:
        flags = {**self.flags, "-J": self._planned.app_id, "-o": f"{self._planned.folder.path}/lsf-report.log"}
        if array := self._planned.job.array:
            room = _LONGEST_ARRAY - len(f"{self._planned.app_id}[]{array.throttle}")
            flags["-J"] = f"{self._planned.app_id}[{spell(self._planned.elements, room)}]{array.throttle}"
        if comment := self._planned.job.comment:
            flags.setdefault("-Jd", comment)
        if self._options.exclusive:
            flags["-x"] = None
        if self._is_script:
            requirements = [self._requirement({}, avoid)] if self.is_plain else self._requirements
        else:
            flags["-n"] = str(sum(part.slots for part in parts))
            strings = [self._requirement(self._needs(part, compound=len(parts) > 1), avoid) for part in parts]
            terms = (f"{part.slots}*{{{text}}}" for part, text in zip(parts, strings, strict=True))
            requirements = strings if len(parts) == 1 else [" + ".join(terms)]
            if any(part.per_host.gpus for part in parts):
                flags["-gpu"] = self._gpus(parts)
        pairs = [*flags.items(), *(("-R", text) for text in requirements if text)]
        return ["bsub", *(word for pair in pairs for word in pair if word is not None)]

    def _needs(self, part: Part, *, compound: bool) -> dict[str, list[str]]:
        host, options = part.per_host, self._options
        usage = []
        if host.memory:
            shares = host.slots if options.memory_scope == "task" else 1
            amount = host.memory / megabytes_in(options.memory_unit) / shares
            # Rounded up, to a whole number in a small unit. A whole GB for each slot could be far too much.
            digits = {"GB": 3, "TB": 6}.get(options.memory_unit, 0)
            number = f"{math.ceil(amount * 10**digits) / 10**digits:f}".rstrip("0").rstrip(".")
            usage.append(f"mem={number}" if options.memory_scope else f"mem={number}/host")
        if host.gpus and compound:
            usage.append(f"ngpus_physical={host.gpus}/host")
            usage += [f"gmodel={options.gpu_type}"] if options.gpu_type else []
        span = "hosts=1" if host.slots == part.slots else f"ptile={host.slots}"
        return {"rusage": usage, "span": [] if part.loose else [span]}

    def _gpus(self, parts: Sequence[Part]) -> str:
        """Return the value of ``-gpu``. Each of several parts has its number and model in its own ``rusage``."""
        ours = {"j_exclusive": "yes"}
        if len(parts) == 1:
            model = {"gmodel": self._options.gpu_type} if self._options.gpu_type else {}
            ours = {"num": f"{parts[0].per_host.gpus}/host", **ours, **model}
        theirs = dict(item.split("=", 1) for item in (self.flags.get("-gpu") or "").split(":") if "=" in item)
        return ":".join(f"{key}={value}" for key, value in {**ours, **theirs}.items())

    def _requirement(self, needs: dict[str, list[str]], avoid: Sequence[str]) -> str:
        """Join the user's requirements and ours into one string, since not every LSF takes a second ``-R``."""
        sections = self._sections()
        sections["select"] += [f"hname!='{host}'" for host in avoid]
        for name, bodies in needs.items():
            sections[name] += bodies
        return " ".join(
            f"{name}[{_JOINERS.get(name, ':').join(bodies)}]" for name, bodies in sections.items() if bodies
        )

    def _sections(self) -> dict[str, list[str]]:
        sections: dict[str, list[str]] = defaultdict(list, select=[])
        for text in self._requirements:
            # Text outside any section is a selection.
            for name, body in [("select", _SECTION.sub("", text).strip()), *_SECTION.findall(text)]:
                if body:
                    sections[name].append(f"({body})" if name == "select" and "||" in body else body)
        return sections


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


def _number(pattern: str, text: str | None) -> int | None:
    match = re.search(pattern, text or "")
    return int(match[1]) if match else None
