"""Reads TorchX's ``.torchxconfig`` files."""

from __future__ import annotations

import configparser
import os
import re
from dataclasses import dataclass
from pathlib import Path

from airflow_torchx.backends import canonical_name
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits, parsers
from airflow_torchx.models.paths import read_text

_NAME = ".torchxconfig"
# A hash that stands alone, so that `run #5` is a value. `torchx configure` marks what is left to fill in with #FIXME.
_COMMENT = re.compile(r"(?:(?:^|(?<=[ \t]))#(?:[ \t].*)?|^#FIXME.*)$", re.MULTILINE)
_QUOTED = re.compile(r"\"[^\"]*\"|'[^']*'")

Section = dict[str, str]


@dataclass(frozen=True)
class TorchXConfig:
    #: Each file's sections. A later file overrules an earlier one, key by key.
    files: dict[Path, dict[str, Section]]

    @classmethod
    def find(cls, folder: Path | None) -> TorchXConfig:
        """Read ``$TORCHXCONFIG``, or else the files at home and in the DAG file's folder."""
        named = os.environ.get("TORCHXCONFIG")
        if named and not os.path.isfile(os.path.expanduser(named)):
            raise InvalidJob(f"TORCHXCONFIG={named!r} is not a file; correct the worker's variable, or unset it")
        names = [Path(each, _NAME) for each in ("~", folder) if each] if named is None else [Path(named)]
        paths = map(os.path.expanduser, names)
        return cls({Path(path): _read(Path(path)) for path in paths if os.path.isfile(path)})

    def run_default(self, key: str) -> str | None:
        """Return ``[cli:run]``'s scheduler, component or workspace."""
        value = {name.lower(): each for name, each in self._merged("cli:run").items()}.get(key)
        return None if parsers.is_blank(value) else value

    def component_defaults(self, component: str) -> Section:
        return {key: value for key, value in self._merged(f"component:{component}").items() if value != "None"}

    def tracker_env(self) -> dict[str, str]:
        """Return the variables through which ``torchx run`` tells a job of its trackers."""
        trackers = self._merged("torchx:tracker")
        configs = {
            f"TORCHX_TRACKER_{name.upper()}_CONFIG": self._merged(f"tracker:{name}").get("config") for name in trackers
        }
        return {name: value for name, value in {"TORCHX_TRACKERS": ",".join(trackers), **configs}.items() if value}

    def _merged(self, section: str) -> Section:
        return {key: value for file in self.files.values() for key, value in file.get(section, {}).items()}


def _read(path: Path) -> dict[str, Section]:
    parser = configparser.ConfigParser()
    parser.optionxform = str  # type: ignore[assignment,method-assign]  # A component's memMB has capitals.
    try:
        if path.stat().st_size > limits.SETTINGS_BYTES:
            raise InvalidJob(f"{path} is over the limit of {limits.size_text(limits.SETTINGS_BYTES)}; shorten it")
        parser.read_string(read_text(path))
    except OSError as error:
        raise InvalidJob(f"{path} cannot be read ({error.strerror}); let the worker's user read it") from None
    except configparser.Error as error:
        raise InvalidJob(f"{path}, {_describe(error)}") from None
    sections: dict[str, Section] = {}
    for header in parser.sections():
        values = {key: _value(parser, header, key) for key in parser[header]}
        sections.setdefault(_section_name(header), {}).update(values)
    return sections


def _section_name(header: str) -> str:
    prefix, colon, name = (part.strip() for part in header.partition(":"))
    if not colon:
        return canonical_name(prefix)
    return f"{prefix.lower()}:{name.lower() if prefix.lower() == 'cli' else name}"


def _value(parser: configparser.ConfigParser, header: str, key: str) -> str:
    try:
        value = parser.get(header, key)
    except configparser.InterpolationError:  # A lone percent sign, as in `--output=%j.log`, means itself.
        value = parser.get(header, key, raw=True)
    if key == "setup":
        return value.strip()
    value = _COMMENT.sub("", value).strip()
    # In a list of arguments the quotes stay, as they hold words together.
    return value[1:-1] if _QUOTED.fullmatch(value) and not key.endswith("args") else value


def _describe(error: configparser.Error) -> str:
    """Describe the error without quoting the line, which may hold a secret."""
    if isinstance(error, configparser.DuplicateOptionError):
        return f"line {error.lineno}: {error.option!r} is set twice in [{error.section}]; keep one"
    if isinstance(error, configparser.DuplicateSectionError):
        return f"line {error.lineno}: [{error.section}] appears twice; join the two"
    if isinstance(error, configparser.MissingSectionHeaderError):
        return f"line {error.lineno}: text comes before any section; put a header such as [slurm] above it, or a #"
    line = error.errors[0][0] if isinstance(error, configparser.ParsingError) else "?"
    return f"line {line}: this is neither a [section] nor a key = value; correct it, or start it with a #"
