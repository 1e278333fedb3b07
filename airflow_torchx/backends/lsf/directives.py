"""Parses the ``#BSUB`` lines of an existing script."""

import re

from airflow_torchx.backends.directives import Header, assignments, pattern, read_array, refuse, words
from airflow_torchx.backends.lsf import arguments
from airflow_torchx.models.options import Options

PREFIX = "#BSUB"

_SYMBOLS = {"%J": "{LSB_JOBID}", "%I": "{LSB_JOBINDEX}", "%U": "{USER}"}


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


def _set_name(header: Header, value: str) -> None:
    """Note the job's name, and the array that ``name[1-100]%5`` asks for."""
    name, bracket, rest = value.partition("[")
    header.scheduler_env, header.array = {"LSB_JOBNAME": name if name else header.scheduler_env["LSB_JOBNAME"]}, None
    if not bracket:
        return
    indices, closing, throttle = rest.partition("]")
    if not closing or throttle[:1] not in ("", "%"):
        refuse(f"-J {value}", "is not an array; write it as in name[1-100] or name[1-100]%5")
    header.array = array = read_array(indices + throttle, f"-J {value}", refuse)
    if not array.indices[0]:
        refuse(f"-J {value}", "has the index 0, which LSF does not allow; start at 1")
    # A retry submits fewer elements, and a script that divides its work by these must still see the whole array.
    header.scheduler_env |= {"LSB_JOBINDEX_END": str(array.indices[-1]), "LSB_JOBINDEX_STEP": str(array.step)}


def _set_for_process(header: Header, flag: str, value: str) -> None:
    """Note an option that concerns the script's process."""
    path = pattern(value, "|".join(_SYMBOLS), lambda match: _SYMBOLS[match[0]])
    if flag == "-J":
        _set_name(header, value)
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
