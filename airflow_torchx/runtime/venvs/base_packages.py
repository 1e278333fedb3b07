"""The packages of the Python that an environment is made from. They stay importable, behind the new ones."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import shutil
import site
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from airflow_torchx.runtime.text import to_bytes
from airflow_torchx.runtime.venvs.builds import site_packages

_STAND_IN = "torchx-base"
#: uv stops at a version that is not standard, as those of some of Debian's packages are.
_VERSION = re.compile(r"(\d+!)?\d+(\.\d+)*((a|b|rc)\d+)?(\.post\d+)?(\.dev\d+)?(\+[a-z0-9]+(\.[a-z0-9]+)*)?")
#: sh reads the second line as a command, and Python as a string. A #! line cannot hold a long path, or a space.
_COMMAND = """#!/bin/sh
'''exec' {python} "$0" "$@"
' '''
import sys
from importlib.metadata import EntryPoint
if __name__ == "__main__":
    sys.exit(EntryPoint({name!a}, {value!a}, "console_scripts").load()())
"""


def add_to(venv: str) -> None:
    """Put them on the environment's path. ``--system-site-packages`` would skip those of a venv."""
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in site.getsitepackages()]
    # Python reads these files in the order of their names.
    Path(site_packages(venv), "zz_torchx_base.pth").write_text("".join(lines))


@contextlib.contextmanager
def counted_as_installed(venv: str) -> Iterator[None]:
    """Have uv keep those that satisfy the requirements, as pip does.

    uv looks only in the environment's own folder, so a copy of each package's metadata lies there meanwhile.
    """
    stand_ins = {_stand_in(venv, name, each): each for name, each in _distributions().items()}
    yield
    for folder, distribution in stand_ins.items():
        if (folder / _STAND_IN).exists():
            shutil.rmtree(folder)
            _add_commands(venv, distribution)


def _distributions() -> dict[str, metadata.Distribution]:
    found: dict[str, metadata.Distribution] = {}
    for each in metadata.distributions():
        with contextlib.suppress(OSError, TypeError, KeyError, ValueError):  # Its metadata is missing or damaged.
            if _VERSION.fullmatch(each.version):
                found.setdefault(re.sub(r"[-_.]+", "_", each.metadata["Name"]).lower(), each)
    return found


def _stand_in(venv: str, name: str, distribution: metadata.Distribution) -> Path:
    folder = Path(site_packages(venv), f"{name}-{distribution.version}.dist-info")
    folder.mkdir()
    lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {distribution.version}"]
    lines += [f"Provides-Extra: {extra}" for extra in distribution.metadata.get_all("Provides-Extra") or ()]
    lines += [f"Requires-Dist: {requirement}" for requirement in distribution.requires or ()]
    (folder / "METADATA").write_bytes(to_bytes("\n".join(lines) + "\n"))
    (folder / _STAND_IN).touch()
    # If uv installs another version, it deletes these files, and none of the real package's.
    (folder / "RECORD").write_text("".join(f"{folder.name}/{file},,\n" for file in ("METADATA", _STAND_IN, "RECORD")))
    return folder


def _add_commands(venv: str, distribution: metadata.Distribution) -> None:
    """Write a package's commands anew, as its own would start a Python that lacks the requirements."""
    python = shlex.quote(f"{venv}/bin/python3")
    for entry in distribution.entry_points:
        path = Path(venv, "bin", entry.name)
        if entry.group == "console_scripts" and not os.path.lexists(path):
            path.write_bytes(to_bytes(_COMMAND.format(python=python, name=entry.name, value=entry.value)))
            path.chmod(0o755)
