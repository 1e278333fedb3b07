"""What Slurm and LSF share in reading a script's directives, and in refusing an option."""

import logging
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NoReturn

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models.array import Array

log = logging.getLogger(__name__)

#: Raises ``InvalidJob``, given an option and what is wrong with it.
Refuse = Callable[[str, str], NoReturn]

_PIECE = re.compile(r"""\\(.)|"((?:[^"\\]|\\.)*)"|'([^']*)'|(\s+|#.*|$)|(["'])|([^\\"'\s#]+|\\)""")


@dataclass
class Header:
    """The parsed directives of a script.

    The scheduler starts our leader, not the script, so the runtime applies those that concern the script's process.
    Paths are ``str.format`` patterns over the job's environment, such as ``out-{SLURM_JOB_ID}``.
    """

    #: The variables that name the folder from which the job was submitted.
    submit_folder: tuple[str, ...]
    #: The options that are passed on to the scheduler, as ``JobSpec.directives``.
    options: list[str] = field(default_factory=list)
    array: Array | None = None
    #: Variables that the directives set, and those that the scheduler would have set otherwise than it now does.
    env: dict[str, str] = field(default_factory=dict)
    scheduler_env: dict[str, str] = field(default_factory=dict)
    chdir: str | None = None
    stdin: str | None = None
    stdout: str | None = None
    stderr: str | None = None
    #: Which of ``stdout`` and ``stderr`` are emptied first.
    truncate: set[str] = field(default_factory=set)


def words(line: str) -> list[str]:
    """Split a directive. Quotes and backslashes group, ``#`` starts a comment, and nothing is expanded."""
    found: list[str] = []
    pieces: list[str] = []
    for match in _PIECE.finditer(line):
        escaped, double, single, gap, unmatched, plain = match.groups()
        if unmatched:
            refuse(line.strip(), "has a quote that is never closed; close it")
        if gap is None:
            pieces.append(re.sub(r"\\(.)", r"\1", double) if double else escaped or single or plain or "")
        elif pieces:
            found.append("".join(pieces))
            pieces = []
    return found


def read_array(text: str, option: str, refuse: Refuse) -> Array:
    """Return the array that an option asks for with these indices."""
    try:
        return Array.parse(text)
    except ValueError as problem:
        refuse(option[:100], str(problem))


def assignments(items: Iterable[str]) -> dict[str, str]:
    """Return the ``NAME=value`` items of a list of variables to export. Only the task decides what is inherited."""
    pairs = [item.strip().partition("=") for item in items]
    for name, equals, _ in pairs:
        if not equals and name.upper() not in ("", "ALL", "NONE", "NIL"):
            log.warning(
                'The script exports %s. For the worker\'s value to reach it, name it in cfg["inherit_env"]', name
            )
    return {name: value for name, equals, value in pairs if equals and name}


def pattern(path: str, symbol: str, meaning: Callable[[re.Match[str]], str]) -> str:
    """Turn a path with the scheduler's symbols into one of ``Header``'s patterns."""
    return re.sub(symbol, meaning, path.replace("{", "{{").replace("}", "}}"))


def refuse(directive: str, why: str) -> NoReturn:
    raise InvalidJob(f"the script's {directive!r} {why}")


def refuse_in_cfg(key: str, option: str, why: str) -> NoReturn:
    raise InvalidJob(f'cfg["{key}"] holds {option!r}, which {why}')
