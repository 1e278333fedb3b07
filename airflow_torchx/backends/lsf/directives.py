"""Parses the ``#BSUB`` lines of an existing script."""

import re

from airflow_torchx.backends.directives import Header, assignments, pattern, refuse, words
from airflow_torchx.backends.lsf import arguments
from airflow_torchx.models.options import Options

PREFIX = "#BSUB"

_SYMBOLS = {"%J": "{LSB_JOBID}", "%I": "0", "%U": "{USER}"}


def parse(script: str, name: str, options: Options) -> Header:
    """Read a script that bsub would call ``name``."""
    header = Header(submit_folder=("LS_SUBCWD",), scheduler_env={"LSB_JOBNAME": name})
    lines = re.findall(rf"^{PREFIX}[ \t]+(.*)", script, re.MULTILINE)
    for flag, value in (option for line in lines for option in arguments.read(words(line), refuse)):
        if flag in (*arguments.SET_BY_PROVIDER, "-cwd"):
            _set_for_process(header, flag, value or refuse(flag, "has no value; give it one"))
        elif flag == "-gpu" and value and options.gpu_type:
            kept = [part for part in value.split(":") if part != "-" and not part.startswith("gmodel=")]
            header.options += [flag, ":".join([*kept, f"gmodel={options.gpu_type}"])]
        elif flag not in arguments.CALLER_ONLY:
            header.options += filter(None, (flag, value))
    return header


def _set_for_process(header: Header, flag: str, value: str) -> None:
    """Note an option that concerns the script's process."""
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
