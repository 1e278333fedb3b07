"""Decides which files a workspace leaves out, by its ``.torchxignore`` and ``.gitignore`` files."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from airflow_torchx.models.paths import read_text

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

# They change while the code does not, which would defeat storing by content.
_ALWAYS = frozenset({".git", "__pycache__"})


class _Rules(NamedTuple):
    """One ignore file."""

    spec: GitIgnoreSpec
    #: The way from the workspace down to the file's folder, or from the file's folder down to the workspace.
    below: str
    above: str

    def ignores(self, name: str) -> bool | None:
        """Return whether this file ignores a path, or None if no pattern matches it."""
        return self.spec.check_file(self.above + name.removeprefix(self.below)).include


@dataclass(frozen=True)
class Ignored:
    """The ignore files that apply to a folder, the nearest first. A ``.torchxignore`` overrules any ``.gitignore``."""

    torchx: tuple[_Rules, ...] = ()
    git: tuple[_Rules, ...] = ()

    @classmethod
    def above(cls, workspace: Path) -> Ignored:
        """Return what the enclosing repository ignores, unless that is the workspace itself."""
        rules: list[_Rules] = []
        for folder in (workspace, *workspace.parents):
            if folder != workspace:
                rules += _rules(_lines(folder / ".gitignore"), above=f"{workspace.relative_to(folder).as_posix()}/")
            if (folder / ".git").exists():
                return cls() if any(each.ignores("") for each in rules) else cls(git=tuple(rules))
        return cls()

    def entering(self, folder: Path, prefix: str) -> Ignored:
        """Add a folder's own ignore files. ``prefix`` is its path in the workspace."""
        git = _rules(_lines(folder / ".gitignore"), below=prefix)
        torchx = _rules([_from_torchx(line) for line in _lines(folder / ".torchxignore")], below=prefix)
        return Ignored(torchx + self.torchx, git + self.git)

    def __call__(self, name: str, *, is_folder: bool) -> bool:
        answers = (rules.ignores(f"{name}/" if is_folder else name) for rules in (*self.torchx, *self.git))
        return next((answer for answer in answers if answer is not None), name.rpartition("/")[2] in _ALWAYS)


def _lines(path: Path) -> list[str]:
    try:
        return read_text(path).split("\n")
    except (FileNotFoundError, IsADirectoryError):
        return []


def _from_torchx(line: str) -> str:
    """Return a line in Git's notation. To TorchX, a plain ``data`` is the one beside the file, and not ``src/data``."""
    pattern = line.partition("#")[0].strip()
    negation, pattern = ("!", pattern[1:]) if pattern.startswith("!") else ("", pattern)
    if pattern.startswith("./") or re.fullmatch(r"[^*?\[/]+", pattern):
        pattern = f"/{pattern.removeprefix('./')}"
    return negation + pattern


def _rules(lines: list[str], below: str = "", above: str = "") -> tuple[_Rules, ...]:
    from pathspec import GitIgnoreSpec

    valid = []
    for line in lines:
        with suppress(ValueError, re.error):  # Git, too, passes over a malformed pattern.
            GitIgnoreSpec.from_lines([line])
            valid.append(line)
    return (_Rules(GitIgnoreSpec.from_lines(valid), below, above),) if valid else ()
