"""Parses a component's arguments: a command line as for ``torchx run``, or a dict of keywords."""

import argparse
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from inspect import Parameter
from types import NoneType, UnionType
from typing import Annotated, Any, NoReturn, Union, get_args, get_origin

from torchx.util.types import to_dict

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.options import plain_key
from airflow_torchx.models.validation import AnyDict, validate
from airflow_torchx.spec.roles import Arguments

log = logging.getLogger(__name__)


def bind(function: Callable[..., object], given: object, defaults: Mapping[str, str]) -> inspect.BoundArguments:
    """Return the arguments to call a component with. Text becomes the type that its parameter declares."""
    try:
        signature = inspect.signature(function, eval_str=True)
    except NameError:  # An annotation that only a type checker can see.
        signature = inspect.signature(function)
    parameters = {name: each for name, each in signature.parameters.items() if each.kind != Parameter.VAR_KEYWORD}
    if isinstance(given, Mapping) or (isinstance(given, str) and given.lstrip().startswith("{")):
        keywords = _keywords(given, parameters)
    else:
        keywords = _command_line(given, parameters)
    defaults = {_parameter_for(key, parameters): value for key, value in defaults.items()}
    for key in defaults.keys() - parameters.keys():
        log.warning("Skipping %r of .torchxconfig: the component %s has no such parameter", key, function.__name__)

    call = signature.bind_partial()
    for name, parameter in parameters.items():
        field, value = f'component_args["{name}"]', keywords.get(name)
        if value is None and defaults.get(name):
            field, value = f"{name} in .torchxconfig", defaults[name]
        if parameter.kind == Parameter.VAR_POSITIONAL:
            call.arguments[name] = parsers.parse(
                field, () if value is None else value, collection_parsers.words, secret=True
            )
        elif value is not None:
            parser = _parser(name, parameter.annotation)
            call.arguments[name] = parsers.parse(field, value, parser, secret=parser not in _NUMBERS)
        elif parameter.default is Parameter.empty:
            raise InvalidJob(f"component_args lacks {name!r}, which {function.__name__} requires; add it")
    call.apply_defaults()
    return call


def _keywords(given: object, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    keywords = {}
    for key, value in validate(AnyDict, given, "component_args").items():
        name = _parameter_for(key, parameters)
        if name not in parameters:
            raise InvalidJob(f'component_args["{key}"] is not a parameter; {_remedy(name, parameters)}')
        keywords[name] = value
    return keywords


def _parameter_for(key: str, parameters: Mapping[str, Parameter]) -> str:
    """Return the parameter that a key means, whatever its case and dashes."""
    return key if key in parameters else next((name for name in parameters if name.lower() == plain_key(key)), key)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InvalidJob(f"component_args: {message}; write them as for `torchx run`, or pass a dict")


def _command_line(given: object, parameters: Mapping[str, Parameter]) -> dict[str, Any]:
    """Parse a command line by the rules of TorchX's own parser, which would exit the process on an error."""
    if isinstance(given, str):
        given = parsers.parse("component_args", given, collection_parsers.words, secret=True)
    parser, rest = _Parser(add_help=False), None
    for name, parameter in parameters.items():
        if parameter.kind == Parameter.VAR_POSITIONAL:
            parser.add_argument(rest := name, nargs=argparse.REMAINDER)
            continue
        short = [each for each in getattr(parameter.annotation, "__metadata__", ()) if str(each).startswith("-")]
        flags = [f"--{name}", *(short or [f"-{name}"] * (len(name) == 1))]
        parser.add_argument(*flags, dest=name, action="append")
    namespace, unknown = parser.parse_known_args(validate(Arguments, given, "component_args"))
    if unknown:
        flag = unknown[0].partition("=")[0]
        hint = " (the program's own arguments go after a `--`)" if rest else ""
        raise InvalidJob(f"component_args holds {flag!r}, which is no parameter{hint}; {_remedy(flag, parameters)}")
    keywords = {}
    for name, values in vars(namespace).items():
        if name == rest:
            keywords[name] = values[1:] if values[:1] == ["--"] else values or None
        elif values and len(values) > 1:
            raise InvalidJob(f"component_args: --{name} is given twice; keep one")
        elif values:
            keywords[name] = values[0]
    return keywords


def _remedy(name: str, parameters: Mapping[str, Parameter]) -> str:
    return parsers.suggestion(name.lstrip("-"), parameters) if parameters else "the component takes none"


def _parser(name: str, kind: Any) -> Callable[[object], object]:
    origin, inner = get_origin(kind), [each for each in get_args(kind) if each is not NoneType]
    if origin is Annotated or (origin in (Union, UnionType) and len(inner) == 1):
        return _parser(name, inner[0])
    if dict in (origin, kind):
        key, item = (_parser("", each) for each in inner or (Any, Any))
        return lambda value: {key(k): item(v) for k, v in _dict(value).items()}
    if list in (origin, kind):
        item = _parser("", inner[0] if inner else Any)
        if name == "mounts":  # TorchX wants each option of a mount as an item of its own.
            return lambda value: [item(option) for mount in _list(value) for option in _list(mount)]
        return lambda value: [item(each) for each in _list(value)]
    return _memory if kind is int and name == "memMB" else _SCALARS.get(kind, lambda value: value)


def _dict(value: object) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, str) and not value.lstrip().startswith("{"):
        with suppress(ValueError):  # TorchX cannot read a value that holds an equals sign.
            return to_dict(value)
    return collection_parsers.mapping(value)


def _list(value: object) -> list[Any]:
    if (items := collection_parsers.sequence(value)) is not None:
        return items
    return [part.strip() for part in parsers.text(value).split(",")] if value != "" else []


def _integer(value: object) -> int:
    text = collection_parsers.argument(value).strip()
    try:
        return int(re.sub(r"\.0$", "", text))
    except ValueError:
        raise ValueError("is not a whole number; write one") from None


def _float(value: object) -> float:
    try:
        return float(collection_parsers.argument(value))
    except ValueError:
        raise ValueError("is not a number; write one, such as 0.5") from None


def _memory(value: object) -> int:
    return int(str(value)) if str(value) in ("0", "-1") else parsers.megabytes(value)


_NUMBERS = (_integer, _float, _memory, parsers.boolean)
_SCALARS: Mapping[object, Callable[[object], object]] = {
    str: collection_parsers.argument,
    bool: parsers.boolean,
    int: _integer,
    float: _float,
}
