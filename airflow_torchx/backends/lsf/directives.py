"""The ``#BSUB`` lines of an existing script."""

from __future__ import annotations

import re
from collections.abc import Iterator

from airflow_torchx.backends.directives import Header, assignments, pattern, refuse, words
from airflow_torchx.models.options import Options

PREFIX = "#BSUB"

_REFUSED = {
    r"-I\w*|-XF|-tty": "needs a terminal, and a task has none; remove it",
    r"-pack|-json|-yaml|-jsdl\w*": "takes the job from another file; put that job's options in the script",
    r"-is": "cannot be honoured; use -i with a file on the cluster",
    r"-h|-V": "keeps the script from running; remove it",
}
# They only concern whoever calls bsub.
_MOOT = ("-K", "-Zs")
_OURS = ("-J", "-cwd", "-env", "-i", "-o", "-oo", "-e", "-eo")
_SYMBOLS = {"%J": "{LSB_JOBID}", "%I": "0", "%U": "{USER}"}


def parse(script: str, name: str, options: Options) -> Header:
    """Read a script that bsub would call ``name``."""
    header = Header(submit_folder=("LS_SUBCWD",), scheduler_env={"LSB_JOBNAME": name})
    for flag, value in _options(script):
        written = " ".join(filter(None, (flag, value)))
        for flags, why in _REFUSED.items():
            if re.fullmatch(flags, flag):
                refuse(written, why)
        if flag in _OURS:
            _take(header, flag, value or refuse(written, "has no value; give it one"))
        elif flag == "-gpu" and value and options.gpu_type:
            kept = [part for part in value.split(":") if part != "-" and not part.startswith("gmodel=")]
            header.options += [flag, ":".join([*kept, f"gmodel={options.gpu_type}"])]
        elif flag not in _MOOT:
            header.options += filter(None, (flag, value))
    return header


def _take(header: Header, flag: str, value: str) -> None:
    path = pattern(value, "|".join(_SYMBOLS), lambda match: _SYMBOLS[match[0]])
    if flag == "-J":
        if "[" in value:
            refuse(f"-J {value}", "is an array, which makes many jobs of one task; map the task with .expand()")
        header.scheduler_env["LSB_JOBNAME"] = value
    elif flag == "-env":
        header.env = assignments(value.split(","))
    elif flag == "-cwd":
        header.chdir = path
    elif flag == "-i":
        header.stdin = path
    else:
        stream = "stdout" if flag.startswith("-o") else "stderr"
        setattr(header, stream, f"{path}{{LSB_JOBID}}.{stream[3:]}" if path.endswith("/") else path)
        header.truncate = header.truncate - {stream} | ({stream} if flag in ("-oo", "-eo") else set())


def _options(script: str) -> Iterator[tuple[str, str | None]]:
    for line in re.findall(rf"^{PREFIX}[ \t]+(.*)", script, re.MULTILINE):
        given = words(line)[::-1]
        while given:
            flag = given.pop()
            if attached := re.fullmatch(r"(-[nWM])(\d.*)", flag):
                yield attached[1], attached[2]
            elif not re.match(r"-[A-Za-z]", flag):
                refuse(flag, "is not an option of bsub; quote it if it is part of a value, or put # before a comment")
            else:
                yield flag, given.pop() if given and not re.match(r"-[A-Za-z]", given[-1]) else None
