"""A model-labelled corpus of what failed jobs print, with the right cause and kind for each.

In doubt the kind is ``application``, and so is a peer's timeout with no other cause. A host's memory counts as
``out_of_memory`` as a GPU's does, whether the kernel killed the program or an allocation was refused.
"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import NamedTuple

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FOLDER = Path(__file__).parent
HELD_OUT = FOLDER / "held_out.toml"


class Failure(NamedTuple):
    name: str
    #: The public report that suggested it.
    source: str
    #: Negative for a signal.
    exit_code: int
    gpus: int
    kind: str
    #: A fragment that the right cause contains, and that the footers do not.
    line: str
    stderr: str
    stdout: str


def load(path: Path) -> list[Failure]:
    return [Failure(**fields) for fields in tomllib.loads(path.read_text(encoding="utf-8"))["failure"]]


def development() -> list[Failure]:
    """Return the failures that the code was written against: all but the fifth that was kept aside."""
    return [failure for path in sorted(FOLDER.glob("*.toml")) if path != HELD_OUT for failure in load(path)]
