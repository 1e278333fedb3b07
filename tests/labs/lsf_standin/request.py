"""What ``bsub`` accepts: its options, ``#BSUB`` lines and resource requirement strings."""

import math
import re
import shlex
from dataclasses import dataclass, field

SWITCHES = {"-ar", "-B", "-H", "-N", "-Ne", "-r", "-rn", "-ul", "-x", "-Zs"}
SIZE = r"\d+(\.\d+)?([KMGT]B?)?"
MINUTES = r"(\d+:)?\d+"
GPU_PART = (
    r"(num=\d+(/task|/host)?|mode=(shared|exclusive_process)|(mps|j_exclusive|aff|block|gpack|glink)=(yes|no)"
    rf"|gvendor=(amd|nvidia)|gmodel=[\w.-]+|gmem={SIZE}|gtile=\d+)"
)
VALUES = {
    **dict.fromkeys(
        ("-a", "-app", "-b", "-cwd", "-E", "-e", "-eo", "-env", "-Ep", "-G", "-g", "-i", "-Jd", "-L", "-Lp", "-m"), ".+"
    ),
    **dict.fromkeys(("-o", "-oo", "-outdir", "-P", "-Q", "-q", "-R", "-sla", "-t", "-U", "-u", "-w", "-wa"), ".+"),
    **dict.fromkeys(("-C", "-D", "-F", "-M", "-S", "-v"), SIZE),
    **dict.fromkeys(("-c", "-W", "-We", "-wt"), MINUTES),
    **dict.fromkeys(("-p", "-sp", "-T"), r"\d+"),
    "-J": r"[^\[\]]{1,4094}|(?=.{1,255}$)[\w.-]+\[[\d:, -]+\](%\d+)?",
    "-n": r"[1-9]\d*(,\d+)?",
    "-gpu": rf"-|{GPU_PART}(:{GPU_PART})*",
}
MEGABYTES = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024**2}
BAD_REQUIREMENT = "Bad resource requirement syntax"


class Refused(Exception):
    """bsub says this, adds "Job not submitted." and exits 255."""


@dataclass
class Term:
    """A number of slots with the same needs. A simple requirement has one term, a compound one has several."""

    slots: int
    ptile: int = 0
    block: int = 1
    memory_mb: float = 0
    memory_per_slot: bool = False
    least_memory: float = 0  # In the site's unit. Only bhosts looks at it.
    gpus: int = 0
    gpus_per_slot: bool = False
    only: set = field(default_factory=set)
    without: set = field(default_factory=set)


def parse_options(args):
    """Split arguments into ``{option: value}`` and the command. ``-R`` may repeat, so its value is a list."""
    options, args = {}, list(args)
    while args and args[0].startswith("-"):
        flag = args.pop(0)
        if flag in SWITCHES:
            options[flag] = True
        elif flag not in VALUES:
            raise Refused(f"bsub: illegal option -- {flag[1:]}")
        elif not args:
            raise Refused(f"bsub: option requires an argument -- {flag[1:]}")
        elif not re.fullmatch(VALUES[flag], value := args.pop(0)):
            raise Refused(f"{value}: Bad argument for option {flag}")
        else:
            options[flag] = [*options.get(flag, []), value] if flag == "-R" else value
    return options, args


def directives(script):
    """The options in every ``#BSUB`` line, even one inside a here-document."""
    lines = re.findall(r"^#BSUB[ \t]+(.*)", script, re.MULTILINE)
    return parse_options([word for line in lines for word in shlex.split(line, comments=True)])[0]


def elements(options, site):
    """Each index of the array that ``-J`` asks for, with the end and the step of its range. A plain job has index 0."""
    if not (array := re.search(r"\[(.*)\]", options.get("-J", ""))):
        return {0: None}
    found = {}
    for text in array[1].split(","):
        span = re.fullmatch(r" *([1-9]\d*)(?:-([1-9]\d*)(?::([1-9]\d*))?)? *", text)
        if not span:
            raise Refused("Bad job name")
        end, step = int(span[2] or span[1]), int(span[3] or 1)
        if end > site.max_array_size:
            raise Refused("Job array index too large")
        found |= dict.fromkeys(range(int(span[1]), end + 1, step), (end, step))
    return found


def run_limit_minutes(options):
    hours, _, minutes = options.get("-W", "0").rpartition(":")
    return int(hours or 0) * 60 + int(minutes) or math.inf


def terms(options, site):
    """What the job needs, from ``-n``, ``-R``, ``-gpu`` and ``-m``."""
    slots = int(options.get("-n", "1").split(",")[0])
    strings = options.get("-R", [])
    if any("{" in string for string in strings):
        parts = [re.fullmatch(r"\s*(\d+)\*\{([^{}]*)\}\s*", part) for part in strings[0].split("+")]
        if len(strings) > 1 or not all(parts):
            raise Refused(BAD_REQUIREMENT)
        found = [_term(int(part[1]), part[2], site) for part in parts]
        if "-n" in options and slots != sum(term.slots for term in found):
            raise Refused("The number of slots in the compound resource requirement differs from -n")
    else:
        found = [_term(slots, " ".join(strings), site)]
    if "-gpu" in options and not any(term.gpus for term in found):
        number = re.search(r"num=(\d+)(/task|/host)?", options["-gpu"]) or [None, 1, None]
        found[0].gpus = int(number[1])
        found[0].gpus_per_slot = number[2] == "/task" or (not number[2] and site.reserve_per_task)
    for term in found:
        term.only |= set(options.get("-m", "").split())
    return found


def _term(slots, string, site):
    section = r"(select|order|rusage|span|same|cu|affinity)\[([^\[\]]+)\]"
    if not re.fullmatch(rf"\s*({section}(\s+|$))*", string):
        raise Refused(BAD_REQUIREMENT)
    sections = re.findall(section, string)
    if [name for name, _ in sections].count("span") > 1:
        raise Refused(BAD_REQUIREMENT)
    term = Term(slots)
    for name, body in sections:
        if name == "select":
            _select(term, body)
        elif name == "rusage":
            _rusage(term, body, site)
        elif name == "span":
            _span(term, body)
    return term


def _select(term, body):
    for condition in body.split("&&"):
        condition = condition.strip(" ()")
        # A name with anything but letters and digits in it must be quoted.
        if host := re.fullmatch(r"hname\s*([!=])=\s*(?:(\w+)|'([\w.-]+)')", condition):
            (term.without if host[1] == "!" else term.only).add(host[2] or host[3])
        elif memory := re.fullmatch(r"maxmem>=([\d.]+)", condition):
            term.least_memory = float(memory[1])
        elif not re.fullmatch(r"!?\w+(\s*([<>]=?|[!=]=)\s*[\w.]+)?", condition):
            raise Refused(BAD_REQUIREMENT)


def _rusage(term, body, site):
    for usage in re.split(r"\s*[:,]\s*", body):
        if term.gpus and re.fullmatch(r"gmodel=[\w.-]+", usage):
            continue
        match = re.fullmatch(r"(mem|swp|tmp|ngpus_physical)=(\d+(?:\.\d+)?)(?:([KMGT])B?)?(/task|/host|/job)?", usage)
        if not match or (match[4] and not site.scoped_usage):
            raise Refused(BAD_REQUIREMENT)
        name, number, unit, scope = match.groups()
        per_slot = scope == "/task" or (not scope and site.reserve_per_task)
        if name == "mem":
            term.memory_mb, term.memory_per_slot = float(number) * MEGABYTES[unit or site.memory_unit[0]], per_slot
        elif name == "ngpus_physical":
            term.gpus, term.gpus_per_slot = int(float(number)), per_slot


def _span(term, body):
    match = re.fullmatch(r"hosts=1|(ptile|block)=([1-9]\d*)", body)
    if not match:
        raise Refused(BAD_REQUIREMENT)
    setattr(term, match[1] or "ptile", int(match[2] or term.slots))
