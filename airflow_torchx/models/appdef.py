"""Checks and adjusts every job before a scheduler sees it, be it from a task or from a TorchX ``Runner``."""

import copy
import re
from collections import Counter
from collections.abc import Mapping

from torchx.specs import MISSING, AppDef, Role

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits, parsers
from airflow_torchx.models.job_spec import JobSpec, restart_policy, spares
from airflow_torchx.runtime.text import to_bytes

_ENV_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_.-]*")
_UNFIT_FOR_A_NAME = re.compile(r"[/\x00-\x1f\x7f\ud800-\udfff]|^\.\.?$")
# The rendezvous as `dist.ddp` and similar components write it for bash, with their default port.
_FIXED_PORT = re.compile(r"(?<=\$\$\{\$\{rank0_env\}:=localhost\}:)29500\b")
_RENDEZVOUS = re.compile(rf"{_FIXED_PORT.pattern}|--rdzv.endpoint localhost:0\b")


def check(spec: JobSpec) -> None:
    """Raise ``InvalidJob`` for a job that no scheduler could run, or that is past a limit."""
    roles = spec.app.roles
    if not roles:
        raise InvalidJob("app has no roles; give it at least one")
    name, uses = Counter(role.name for role in roles).most_common(1)[0]
    if uses > 1:
        raise InvalidJob(f"app has {uses} roles named {name!r}; give each a name of its own")
    secret_bytes = _env_bytes("secret_env", spec.secret_env)
    for role in roles:
        of_role = f" of role {role.name!r}" if len(roles) > 1 else ""
        if not role.name or _UNFIT_FOR_A_NAME.search(role.name) or len(role.name.encode()) > limits.ROLE_NAME_BYTES:
            raise InvalidJob(
                f"the role name {parsers.shown(role.name)} cannot name a log file; "
                f"write 1 to {limits.ROLE_NAME_BYTES} characters, with no slash or line break"
            )
        _check_counts(role, of_role)
        _check_command(role, of_role, secret_bytes)
    replicas = sum(role.num_replicas for role in roles)
    if replicas > limits.REPLICAS:
        raise InvalidJob(f"num_replicas={replicas} is over the limit of {limits.REPLICAS:,} a job; split the work")
    sparing = [role for role in roles if restart_policy(role) == "HOT_SPARE"]
    if sparing and not any(map(spares, sparing)):
        raise InvalidJob(
            "restart_policy='HOT_SPARE' has no spare; set min_replicas to how many run, and num_replicas higher"
        )


def check_exportable(spec: JobSpec) -> None:
    """Refuse the variables that bash, which runs ``cfg["setup"]`` and activates ``requirements``, cannot set."""
    for name in (*spec.secret_env, *(name for role in spec.app.roles for name in role.env)):
        if not is_shell_name(name):
            when = "for requirements" if spec.requirements else 'after cfg["setup"]'
            raise InvalidJob(f"env has the name {name!r}, which bash cannot set {when}; use underscores")


def is_shell_name(name: str) -> bool:
    """Return whether a shell can set a variable of this name."""
    return name.isascii() and name.isidentifier()


def with_free_port(app: AppDef) -> AppDef:
    """Move ``dist.ddp``'s rendezvous to the job's own port, so that two such jobs can share a host."""
    app = copy.copy(app)
    app.roles = [copy.copy(role) for role in app.roles]
    for role in app.roles:
        if any(isinstance(arg, str) and _RENDEZVOUS.search(arg) for arg in role.args):
            role.args = [_FIXED_PORT.sub("$${TORCHX_RANK0_PORT}", str(arg)) for arg in role.args]
            role.port_map = {name: port for name, port in role.port_map.items() if (name, port) != ("c10d", 29500)}
    return app


def _check_counts(role: Role, of_role: str) -> None:
    parsers.parse(f"num_replicas{of_role}", role.num_replicas, parsers.positive)
    parsers.parse(f"max_retries{of_role}", role.max_retries, parsers.count)
    if role.min_replicas is None:
        return
    if parsers.parse(f"min_replicas{of_role}", role.min_replicas, parsers.positive) > role.num_replicas:
        raise InvalidJob(
            f"min_replicas={role.min_replicas}{of_role} is above num_replicas={role.num_replicas}; "
            "lower it, or ask for more replicas"
        )


def _check_command(role: Role, of_role: str, secret_bytes: int) -> None:
    if role.entrypoint in ("", MISSING):
        raise InvalidJob(f"entrypoint{of_role} is empty; name the program to run")
    size = secret_bytes + _word_bytes(f"entrypoint{of_role}", role.entrypoint) + _env_bytes("env", role.env, of_role)
    for index, arg in enumerate(role.args):
        size += _word_bytes(f"args[{index}]{of_role}", arg)
        if size > limits.COMMAND_BYTES:
            break
    if size > limits.COMMAND_BYTES:
        raise InvalidJob(
            f"args and env{of_role} are over the limit of {limits.size_text(limits.COMMAND_BYTES)} together; "
            "put the data in a file, and pass its path"
        )


def _env_bytes(field: str, env: Mapping[str, str], of_role: str = "") -> int:
    for name in env:
        if not (isinstance(name, str) and _ENV_NAME.fullmatch(name)):
            # Whatever follows an equals sign was meant as the value.
            visible = re.sub(r"=.+", "=...", str(name), flags=re.DOTALL)
            raise InvalidJob(
                f"{field}{of_role} has the name {parsers.shown(visible)}; "
                "write letters, digits and underscores, and start with no digit"
            )
    return sum(_word_bytes(f'{field}["{name}"]{of_role}', value, len(name) + 1) for name, value in env.items())


def _word_bytes(field: str, word: object, prefix: int = 0) -> int:
    """Return what a word costs on a command line. It may be a secret, so no message shows it."""
    if not isinstance(word, str):
        raise InvalidJob(f"{field} is {parsers.kind_of(word)}; write a string")
    if "\0" in word:
        raise InvalidJob(f"{field} holds a NUL character, which no program can be given; encode it, in base64 say")
    try:
        size = prefix + len(to_bytes(word)) - word.count("$$")
    except UnicodeEncodeError as error:
        raise InvalidJob(f"{field} holds half of a Unicode character at position {error.start}; remove it") from None
    if size > limits.WORD_BYTES:
        raise InvalidJob(
            f"{field} has {size:,} bytes, and the limit is {limits.WORD_BYTES:,}; put it in a file, and pass its path"
        )
    return size + 9  # Its NUL and its pointer.
