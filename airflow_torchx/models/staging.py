"""A task's ``inputs`` and ``outputs``: their values, and how they are read from what the user typed."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import collection_parsers, parsers
from airflow_torchx.models.paths import on_worker
from airflow_torchx.models.validation import AnyDict, validate
from airflow_torchx.runtime import macros

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_NAME = re.compile(macros.DATA_NAME)
#: A macro of ours, or what was probably meant as one.
_DATA_MACRO = re.compile(r"\$\{\s*(?:in|out)puts?\.[^}]*\}")


class Location(NamedTuple):
    """An address, with the file system that opens it and its path there."""

    address: str
    fs: AbstractFileSystem
    path: str

    @property
    def is_local(self) -> bool:
        return is_local(self.address)


class Input(NamedTuple):
    """A file or a folder, as it was when it was listed."""

    location: Location
    #: Each file's size, by its path within the folder. A single file has the name "".
    files: dict[str, int]
    #: It changes with any file's name or version.
    digest: str

    @property
    def basename(self) -> str:
        return basename(self.location.address)


class Output(NamedTuple):
    address: str
    #: The path on the cluster, if the program chooses it.
    path: str | None = None


def is_local(address: str) -> bool:
    return address.startswith(("/", "file://"))


def basename(address: str) -> str:
    """Return the name that a file or a folder also has on the cluster, as programs go by its extension."""
    name = posixpath.basename(address.rstrip("/"))
    return "data" if name in ("", ".", "..") else name


def read_inputs(value: object, folder: Path | None) -> dict[str, str]:
    """Return each input's address. A relative path starts at ``folder``."""
    given = {} if value is None else validate(AnyDict, value, "inputs")
    _check_names("inputs", given)
    return {name: read_address(f'inputs["{name}"]', address, folder) for name, address in given.items()}


def read_outputs(value: object, folder: Path | None) -> dict[str, Output]:
    """Read ``{name: address}``, ``{name: {"path": path, "to": address}}`` and ``{path: address}``."""
    if value is None:
        return {}
    outputs = {}
    for name, given in validate(AnyDict, value, "outputs").items():
        field, path = f'outputs["{name}"]', name if "/" in name or name.startswith("${") else None
        if isinstance(given, dict):
            if given.keys() != {"path", "to"}:
                raise InvalidJob(f'{field} has the keys {list(given)}; write {{"path": ..., "to": ...}}, or an address')
            path, given = parsers.parse(f'{field}["path"]', given["path"], parsers.text), given["to"]
        if path is not None:
            split_job_path(path, field)
        outputs[name] = Output(read_address(field, given, folder), path)
    _check_names("outputs", [name for name, output in outputs.items() if output.path is None])
    for address, uses in Counter(output.address.rstrip("/") for output in outputs.values()).items():
        if uses > 1:
            raise InvalidJob(f"{uses} outputs go to {address}; give each an address of its own")
    return outputs


def read_address(field: str, value: object, folder: Path | None) -> str:
    """Return a URL, or an absolute path on the worker. A last slash is kept."""
    if hasattr(value, "protocol"):  # An ObjectStoragePath, whose text includes its connection.
        value = str(value)
    if not isinstance(value, str | os.PathLike) or parsers.is_blank(value):
        raise InvalidJob(f"{field}={parsers.shown(value)} is no address; write a path, or a URL such as s3://aws@b/key")
    text = collection_parsers.argument(value).lstrip("\ufeff").strip()
    if re.match(r"[\w+.-]+://[^/]*:[^/]*@", text):
        raise InvalidJob(f"{field} holds a password; put it in a connection, and write SCHEME://CONNECTION@BUCKET/KEY")
    if "\0" in text or "${" in text:
        raise InvalidJob(f"{field}={text!r} holds a macro or a NUL character; an address takes only Jinja templates")
    if re.match(r"file:///|(?!file:)[\w+.-]+://", text):
        return text
    return os.path.abspath(on_worker(text, folder)).rstrip("/") + "/" * text.endswith("/")


def split_job_path(path: str, field: str) -> tuple[str, str]:
    """Return the macro with which a path on the cluster starts, or "", and the rest of that path."""
    start = re.match(rf"\$\{{(checkpoint_dir|outputs\.{macros.DATA_NAME})\}}(?:/+|$)", path)
    macro, rest = (start[1], path[start.end() :]) if start else ("", path)
    if "${" in rest:
        remedy = "start it with ${checkpoint_dir} or ${outputs.NAME}, or with no macro"
        raise InvalidJob(f"{field}: the path {path!r} has a macro that is not known there; {remedy}")
    if not path or "\0" in rest or ".." in rest.split("/"):
        raise InvalidJob(f"{field}: the path {path!r} is empty or leads up with '..'; write the path itself")
    return macro, rest


def check_macros(texts: Iterable[str], inputs: Iterable[str], outputs: Mapping[str, Output]) -> None:
    """Refuse a macro that names no input or output. A job that has neither may use similar text for its own ends."""
    known = [f"${{inputs.{name}}}" for name in inputs]
    known += [f"${{outputs.{name}}}" for name, output in outputs.items() if not output.path]
    for macro in (found for text in texts for found in _DATA_MACRO.findall(text)):
        if macro not in known and (known or macros.escape(macro) == macro):
            remedy = parsers.suggestion(macro, known) if known else "add it to the task's inputs or outputs"
            raise InvalidJob(f"the macro {macro} names no input or output; {remedy}")


def _check_names(field: str, names: Iterable[str]) -> None:
    variables: dict[str, str] = {}
    for name in names:
        if not _NAME.fullmatch(name):
            remedy = "write up to 128 ASCII letters, digits, underscores and hyphens"
            raise InvalidJob(f"{field} has the name {parsers.shown(name)}; {remedy}")
        if (other := variables.setdefault(macros.variable_of(f"{field}.{name}"), name)) != name:
            raise InvalidJob(f"{field} has the names {other!r} and {name!r}, which give the same variable; rename one")
