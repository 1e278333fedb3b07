"""The ``#SBATCH`` lines of an existing script."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence

from airflow_torchx.core.options import Options
from airflow_torchx.schedulers.directives import Header, assignments, pattern, refuse, words

log = logging.getLogger(__name__)

PREFIX = "#SBATCH"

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
# fmt: on
_REFUSED = {
    "array": "makes many jobs of one task; remove it, and map the task with .expand()",
    "clusters": "sends the job where it cannot be followed; remove it, and use that cluster's connection",
    "hetjob": "makes a heterogeneous job; give its parts as the roles of an app",
    "export-file": "cannot be honoured; pass the variables in env",
    **dict.fromkeys(("container", "container-image"), "would enclose the supervisor too; move it to the script's srun"),
    **dict.fromkeys(("uid", "gid"), "would hide the job from its task; use a connection that logs in as that user"),
    **dict.fromkeys(("wrap", "test-only", "help", "usage", "version"), "keeps the script from running; remove it"),
}
# They only concern whoever calls sbatch.
_MOOT = ("parsable", "quiet", "verbose", "wait")
_OURS = ("chdir", "error", "export", "input", "job-name", "open-mode", "output")
_ALIASES = {"workdir": "chdir", "cluster": "clusters", "packjob": "hetjob"}
# What the leader passes on to the script.
_RELAYED = {"HUP": "1", "INT": "2", "USR1": "10", "USR2": "12", "TERM": "15"}
_SYMBOLS = {
    **dict.fromkeys("AJj", "SLURM_JOB_ID"),
    "N": "SLURMD_NODENAME",
    "u": "SLURM_JOB_USER",
    "x": "SLURM_JOB_NAME",
}
_CONSTANT_SYMBOLS = {"%": "%", "a": "4294967294", "n": "0", "s": "batch", "t": "0"}


def parse(script: str, name: str, options: Options) -> Header:
    """Read a script that sbatch would call ``name``."""
    header = Header(submit_folder=("SLURM_SUBMIT_DIR",))
    ours: dict[str, str] = {}
    for option, value in _options(list(_words(script))):
        written = f"--{option}" if value is None else f"--{option}={value}"
        _check(option, value or "", written)
        if option in _OURS:
            ours[option] = value or refuse(written, "has no value; give it one")
        elif option not in _MOOT:
            header.options.append(_with_gpu_type(written, options.gpu_type))
    if options.exclusive:
        header.options.append("--exclusive")
    if getattr(options, "srun_args", None):
        log.warning('cfg["srun_args"] is skipped: the script calls srun itself')
    header.env = assignments(ours.get("export", "").split(","))
    header.scheduler_env = {"SLURM_JOB_NAME": ours.get("job-name", name)}
    header.chdir, header.stdin, header.stdout, header.stderr = (
        pattern(ours[option], r"%(\d*)(.)", _symbol) if option in ours else None
        for option in ("chdir", "input", "output", "error")
    )
    if ours.get("open-mode") != "append":
        header.truncate = {"stdout", "stderr"}
    return header


def warning_seconds(directives: Sequence[str]) -> int:
    """Return how long before the time limit a ``--signal`` may come. Slurm may be a minute early."""
    signals = [directive for directive in directives if directive.startswith("--signal=")]
    lead = signals[-1].partition("@")[2] if signals else ""
    return (int(lead) if lead.isdecimal() else 60) + 60 if signals else 0


def _words(script: str) -> Iterator[str]:
    in_header = True
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith(PREFIX) and in_header:
            yield from words(line.removeprefix(PREFIX))
        elif line.lstrip().startswith(PREFIX):
            log.warning("sbatch ignores line %d of the script, as it is indented or follows a command", number)
        elif line.strip() and not line.lstrip().startswith("#"):
            in_header = False


def _options(given: list[str]) -> Iterator[tuple[str, str | None]]:
    """Yield each option by its long name."""
    given.reverse()
    while given:
        word = given.pop()
        value: str | None
        if word.lower() in ("hetjob", "packjob"):
            name, value = "hetjob", None
        elif word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name, value = _spelled_out(name), value if equals else None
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


def _spelled_out(name: str) -> str:
    """sbatch takes any start of an option's name that fits only one."""
    known = {*_WITH_VALUE.values(), *_SWITCHES.values(), *_REFUSED, *_MOOT, *_OURS, "signal"}
    fitting = [option for option in known if option.startswith(name)]
    return _ALIASES.get(name) or (fitting[0] if len(fitting) == 1 and len(name) > 2 else name)


def _check(option: str, value: str, written: str) -> None:
    if option in _REFUSED:
        refuse("hetjob" if option == "hetjob" else written, _REFUSED[option])
    if option == "dependency" and "singleton" in value:
        refuse(written, "goes by the job's name, which is unique here; use max_active_tis_per_dag=1 or a pool")
    for_shell = re.match(r"R?BR?:(?:SIG)?(\w+)", value.upper()) if option == "signal" else None
    if for_shell and for_shell[1] not in (*_RELAYED, *_RELAYED.values()):
        refuse(written, f"names a signal that would not reach the script; use one of {', '.join(_RELAYED)}")


def _with_gpu_type(written: str, gpu_type: str | None) -> str:
    if not gpu_type:
        return written
    count = r"(^--gpus(?:-per-\w+)?=|(?:^--gres=|,)gpu:)(?:[^:,]+:)?(\d+)(?=,|$)"
    return re.sub(count, lambda match: f"{match[1]}{gpu_type}:{match[2]}", written)


def _symbol(match: re.Match[str]) -> str:
    width, letter = match.groups()
    if letter in _SYMBOLS:
        return f"{{{_SYMBOLS[letter]}:0>{width[:2] if width and letter in 'AJj' else 1}}}"
    return _CONSTANT_SYMBOLS.get(letter, match[0])
