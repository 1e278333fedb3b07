"""Parses sbatch's options, from a script's ``#SBATCH`` lines or from ``cfg["sbatch_args"]``.

Once read, each option is one word with its full name, such as ``--nodes=2``.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

from airflow_torchx.backends.directives import Refuse, refuse_in_cfg

# fmt: off
_WITH_VALUE = {
    "A": "account", "a": "array", "B": "extra-node-info", "b": "begin", "C": "constraint", "c": "cpus-per-task",
    "D": "chdir", "d": "dependency", "e": "error", "F": "nodefile", "G": "gpus", "i": "input", "J": "job-name",
    "L": "licenses", "M": "clusters", "m": "distribution", "N": "nodes", "n": "ntasks", "o": "output",
    "p": "partition", "q": "qos", "S": "core-spec", "t": "time", "w": "nodelist", "x": "exclude",
}
_SWITCHES = {
    "H": "hold", "h": "help", "k": "no-kill", "O": "overcommit", "Q": "quiet", "s": "oversubscribe",
    "V": "version", "v": "verbose", "W": "wait",
}
# The other options that we look at, and those whose names begin as one of ours does.
_LONG_ONLY = (
    "cluster-constraint", "comment", "container-id", "contiguous", "cpu-freq", "cpus-per-gpu", "exclusive", "extra",
    "gpu-bind", "gpu-freq", "gpus-per-node", "gpus-per-socket", "gpus-per-task", "gres", "gres-flags", "mem",
    "mem-bind", "mem-per-cpu", "mem-per-gpu", "ntasks-per-core", "ntasks-per-gpu", "ntasks-per-node",
    "ntasks-per-socket", "signal", "thread-spec", "threads-per-core", "time-min", "tres-bind", "tres-per-task",
    "wait-all-nodes",
)
# fmt: on
_ALIASES = {"workdir": "chdir", "cluster": "clusters", "packjob": "hetjob", "tasks-per-node": "ntasks-per-node"}
_REFUSED = {
    "clusters": "sends the job where it cannot be followed; remove it, and use that cluster's connection",
    "hetjob": "makes a heterogeneous job; give its parts as the roles of an app",
    "export-file": "cannot be honoured; pass the variables in env",
    **dict.fromkeys(
        ("container", "container-image"),
        'would enclose the supervisor too; move it to a script\'s srun, or use image and cfg["container_runtime"]',
    ),
    **dict.fromkeys(("uid", "gid"), "would hide the job from its task; use a connection that logs in as that user"),
    **dict.fromkeys(("wrap", "test-only", "help", "usage", "version"), "keeps the job from running; remove it"),
}
#: They only concern whoever calls sbatch, and are dropped.
_CALLER_ONLY = ("parsable", "quiet", "verbose", "wait")
#: The provider sets them for its leader. A script's own are honoured for the script's process.
SET_BY_PROVIDER = ("chdir", "error", "export", "input", "job-name", "open-mode", "output")
_KNOWN = {*_WITH_VALUE.values(), *_SWITCHES.values(), *_LONG_ONLY, *_REFUSED, *_CALLER_ONLY, *SET_BY_PROVIDER}
# What the leader passes on to the script.
_RELAYED = {"HUP": "1", "INT": "2", "USR1": "10", "USR2": "12", "TERM": "15"}

_MEMORY = "mem=|mem-per-cpu=|mem-per-gpu="
_CPUS = "cpus-per-task=|cpus-per-gpu=|tres-per-task=(.*,)?cpu"
_GPUS_PER_TASK = "gpus-per-task=|tres-per-task=.*gres.gpu"
_GRES_GPUS = r"gres=(.*,)?gpu\b"
#: Pairs that sbatch refuses: an earlier option that matches the first pattern gives way to one of the second.
_CONFLICTS = (
    (_MEMORY, _MEMORY),
    (_CPUS, _CPUS),
    (_GPUS_PER_TASK, _GPUS_PER_TASK),
    (f"{_GPUS_PER_TASK}|ntasks-per-node=", "ntasks-per-gpu="),
    ("gres=gpu[^,]*$", f"{_GPUS_PER_TASK}|gpus=|gpus-per-node=|{_GRES_GPUS}"),
    ("exclusive|oversubscribe", "exclusive|oversubscribe"),
    ("core-spec=|thread-spec=", "core-spec=|thread-spec="),
)


def read(words: Iterable[str], refuse: Refuse) -> list[str]:
    """Return the options by their full names, and refuse those that cannot be honoured."""
    options = []
    for name, value in _pairs(list(words), refuse):
        option = f"--{name}" if value is None else f"--{name}={value}"
        if why := _why_refused(name, value or ""):
            refuse("hetjob" if name == "hetjob" else option, why)
        if name not in _CALLER_ONLY:
            options.append(option)
    return options


def read_sbatch_args(words: Iterable[str]) -> list[str]:
    """Return the options in ``cfg["sbatch_args"]``."""
    refuse = partial(refuse_in_cfg, "sbatch_args")
    options = read(words, refuse)
    for option in options:
        if name_of(option) in SET_BY_PROVIDER:
            refuse(option, "the provider must set itself; remove it")
    return options


def name_of(option: str) -> str:
    return option.removeprefix("--").partition("=")[0]


def value_of(name: str, options: Sequence[str]) -> str | None:
    """Return the value that sbatch would take for an option, which is its last."""
    return next((option.partition("=")[2] for option in reversed(options) if name_of(option) == name), None)


def without(name: str, options: Sequence[str]) -> list[str]:
    return [option for option in options if name_of(option) != name]


def count_of(name: str, options: Sequence[str]) -> int | None:
    value = value_of(name, options) or ""
    return int(value) if value.isdecimal() else None


def sets_memory(options: Sequence[str]) -> bool:
    return _any_matches(_MEMORY, options)


def overlay(earlier: Sequence[str], later: Sequence[str]) -> list[str]:
    """Join two lists of options so that the later ones win, also where sbatch would refuse the pair."""
    overruled = [loser for loser, winner in _CONFLICTS if _any_matches(winner, later)]
    kept = [option for option in earlier if not any(_any_matches(loser, [option]) for loser in overruled)]
    gpus = [item for item in (value_of("gres", kept) or "").split(",") if item.partition(":")[0] == "gpu"]
    others = value_of("gres", later)
    if gpus and others and others != "none" and not _any_matches(_GRES_GPUS, later):
        # sbatch takes only the last --gres, so one for a scratch disk would cost the job its GPUs.
        return [*kept, *later, f"--gres={','.join([*gpus, others])}"]
    return [*kept, *later]


def _any_matches(pattern: str, options: Sequence[str]) -> bool:
    return any(re.match(f"--({pattern})", option) for option in options)


def _pairs(given: list[str], refuse: Refuse) -> Iterator[tuple[str, str | None]]:
    """Yield each option's full name and its value."""
    given.reverse()
    while given:
        word = given.pop()
        value: str | None
        if word.lower() in ("hetjob", "packjob"):
            name, value = "hetjob", None
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name, value = _full_name(name), value if equals else None
        elif word[:1] == "-" and word[1:2] in _WITH_VALUE:
            name, value = _WITH_VALUE[word[1]], word[2:] or None
        elif word[:1] == "-" and word[1:2] in _SWITCHES:
            name, value = _SWITCHES[word[1]], None
            given += [f"-{word[2:]}"] if word[2:] else []
        else:
            refuse(word, "is not an option of sbatch; quote it if it is part of a value, or put # before a comment")
        if value is None and given and not given[-1].startswith("-") and given[-1] != "hetjob":
            value = given.pop()
        yield name, value


def _full_name(name: str) -> str:
    """Return an option's full name. sbatch takes any start of a name that fits only one."""
    fitting = [option for option in _KNOWN if option.startswith(name)]
    return _ALIASES.get(name) or (fitting[0] if len(fitting) == 1 else name)


def _why_refused(name: str, value: str) -> str | None:
    if name == "dependency" and "singleton" in value:
        return "goes by the job's name, which is unique here; use max_active_tis_per_dag=1 or a pool"
    for_shell = re.match(r"R?BR?:(?:SIG)?(\w+)", value.upper()) if name == "signal" else None
    if for_shell and for_shell[1] not in (*_RELAYED, *_RELAYED.values()):
        return f"names a signal that would not reach the script; use one of {', '.join(_RELAYED)}"
    return _REFUSED.get(name)
