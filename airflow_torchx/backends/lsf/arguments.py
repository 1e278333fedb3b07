"""Parses bsub's options, from a script's ``#BSUB`` lines or from ``cfg["bsub_args"]``, and says which are refused."""

import re
from collections.abc import Iterable
from functools import partial

from airflow_torchx.backends.directives import Refuse, refuse_in_cfg
from airflow_torchx.exceptions import InvalidJob

#: An option and its value.
Option = tuple[str, str | None]

#: They only concern whoever calls bsub. A script's are dropped.
CALLER_ONLY = ("-K", "-Zs")
#: The provider sets them for its leader. A script's own are honoured for the script's process.
SET_BY_PROVIDER = ("-J", "-env", "-i", "-o", "-oo", "-e", "-eo")
_REFUSED = {
    r"-I\w*|-XF|-tty": "needs a terminal, and a task has none; remove it",
    r"-pack|-json|-yaml|-jsdl\w*": "takes the job from another file; put that job's options in the script",
    r"-is": "cannot be honoured; use a script whose -i names a file on the cluster",
    r"-h|-V": "keeps the job from running; remove it",
}
#: What sizes or limits a job that is no script, and what to use in its place.
_SIZING = {
    r"-n( |$)": "cpu and num_replicas",
    r"-nnodes( |$)": "num_replicas",
    r"-W( |$)": 'cfg["time"]',
    r"-R .*(span\s*\[|\{)|-gpu .*num=": 'cpu, gpu and cfg["replicas_per_host"]',
}
# A value may touch its option, as in -n4 and -R"select[mem>1000] rusage[mem=1000]", or follow it after a space.
_OPTION = re.compile(r"(-R|-[A-Za-z_]+(?= |$)|-[A-Za-z])(.*)", re.DOTALL)
_SWITCHES = ("-ar", "-B", "-H", "-N", "-Ne", "-r", "-rn", "-ul", "-x")


def pair_up(words: Iterable[str]) -> list[Option]:
    """Pair each option with its value."""
    options: list[Option] = []
    for word in words:
        if option := _OPTION.match(word):
            options.append((option[1], re.sub(r"""^(["'])(.*)\1$""", r"\2", option[2].strip()) or None))
        elif options and options[-1][1] is None and options[-1][0] not in _SWITCHES:
            options[-1] = (options[-1][0], word)
        else:  # bsub would run it in place of our script.
            raise InvalidJob(f"{word!r} among the bsub options is neither an option nor its value; quote or remove it")
    return options


def read(words: Iterable[str], refuse: Refuse) -> list[Option]:
    """Return the options, and refuse those that cannot be honoured."""
    options = pair_up(words)
    for option in options:
        for flags, why in _REFUSED.items():
            if re.fullmatch(flags, option[0]):
                refuse(_written(option), why)
    return options


def read_bsub_args(words: Iterable[str], *, is_script: bool) -> list[Option]:
    """Return the options in ``cfg["bsub_args"]``. Only a script's job may be sized there."""
    refuse = partial(refuse_in_cfg, "bsub_args")
    options = read(words, refuse)
    for option in options:
        if option[0] in (*SET_BY_PROVIDER, *CALLER_ONLY):
            refuse(_written(option), "the provider must set itself; remove it")
        for sizing, instead in _SIZING.items():
            if not is_script and re.match(sizing, _written(option), re.DOTALL):
                refuse(_written(option), f"the provider must set itself; use {instead}")
    return options


def _written(option: Option) -> str:
    return " ".join(filter(None, option))
