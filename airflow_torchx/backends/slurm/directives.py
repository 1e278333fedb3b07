"""Parses the ``#SBATCH`` lines of an existing script."""

import logging
import re
from collections.abc import Iterator, Mapping
from functools import partial

from airflow_torchx.backends.directives import Header, assignments, pattern, read_array, refuse, refuse_in_cfg, words
from airflow_torchx.backends.slurm import arguments
from airflow_torchx.models.options import Options

log = logging.getLogger(__name__)

PREFIX = "#SBATCH"

_SYMBOLS = {
    **dict.fromkeys("AJj", "SLURM_JOB_ID"),
    "N": "SLURMD_NODENAME",
    "u": "SLURM_JOB_USER",
    "x": "SLURM_JOB_NAME",
}
_ARRAY_SYMBOLS = {**_SYMBOLS, "A": "SLURM_ARRAY_JOB_ID", "a": "SLURM_ARRAY_TASK_ID"}
_CONSTANT_SYMBOLS = {"%": "%", "a": "4294967294", "n": "0", "s": "batch", "t": "0"}


def parse(script: str, name: str, options: Options) -> Header:
    """Read a script that sbatch would call ``name``."""
    header = Header(submit_folder=("SLURM_SUBMIT_DIR",))
    for_process: dict[str, str] = {}
    for option in arguments.read(_words(script), refuse):
        if (key := arguments.name_of(option)) in arguments.SET_BY_PROVIDER:
            for_process[key] = option.partition("=")[2] or refuse(option, "has no value; give it one")
        else:
            header.options.append(_with_gpu_type(option, options.gpu_type))
    if options.exclusive:
        header.options = arguments.overlay(header.options, ["--exclusive"])
    if getattr(options, "srun_args", None):
        log.warning('cfg["srun_args"] is skipped: the script calls srun itself')
    header.env = assignments(for_process.get("export", "").split(","))
    header.scheduler_env = {"SLURM_JOB_NAME": for_process.get("job-name", name)}
    _take_array(header, options)
    symbol = partial(_symbol, _ARRAY_SYMBOLS if header.array else _SYMBOLS)
    header.chdir, header.stdin, header.stdout, header.stderr = (
        pattern(for_process[option], r"%(\d*)(.)", symbol) if option in for_process else None
        for option in ("chdir", "input", "output", "error")
    )
    if for_process.get("open-mode") != "append":
        header.truncate = {"stdout", "stderr"}
    return header


def _take_array(header: Header, options: Options) -> None:
    """Move ``--array`` out of the options. As on sbatch's command line, one in ``sbatch_args`` wins."""
    given = arguments.value_of("array", arguments.read_sbatch_args(getattr(options, "sbatch_args", ())))
    text = arguments.value_of("array", header.options) if given is None else given
    if text is None:
        return
    header.options = arguments.without("array", header.options)
    header.array = array = read_array(
        text, f"--array={text}", partial(refuse_in_cfg, "sbatch_args") if given else refuse
    )
    # A retry submits fewer elements, and a script that divides its work by these must still see the whole array.
    sizes = {"COUNT": len(array.indices), "MIN": array.indices[0], "MAX": array.indices[-1], "STEP": array.step}
    header.scheduler_env |= {f"SLURM_ARRAY_TASK_{name}": str(value) for name, value in sizes.items()}


def _words(script: str) -> Iterator[str]:
    in_header = True
    for number, line in enumerate(script.split("\n"), 1):
        if line.startswith(PREFIX) and in_header:
            yield from words(line.removeprefix(PREFIX))
        elif line.lstrip().startswith(PREFIX):
            log.warning("sbatch ignores line %d of the script, as it is indented or follows a command", number)
        elif line.strip() and not line.lstrip().startswith("#"):
            in_header = False


def _with_gpu_type(written: str, gpu_type: str | None) -> str:
    if not gpu_type:
        return written
    count = r"(^--gpus(?:-per-\w+)?=|(?:^--gres=|,)gpu:)(?:[^:,]+:)?(\d+)(?=,|$)"
    return re.sub(count, lambda match: f"{match[1]}{gpu_type}:{match[2]}", written)


def _symbol(symbols: Mapping[str, str], match: re.Match[str]) -> str:
    width, letter = match.groups()
    if letter in symbols:
        return f"{{{symbols[letter]}:0>{width[:2] if width and letter in 'AaJj' else 1}}}"
    return _CONSTANT_SYMBOLS.get(letter, match[0])
