"""Makes a rank print its traceback in one write, with its rank on each line, so that several do not mix."""

from __future__ import annotations

import io
import os
import sys
from types import TracebackType


def prepare() -> None:
    if "LOCAL_RANK" in os.environ:
        sys.excepthook = _report


def _report(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
    import traceback

    lines = "".join(traceback.format_exception(kind, error, frames)).splitlines(keepends=True)
    # Once a process group exists, torch collects what this prints, and marks it in the same way.
    mark = "" if isinstance(sys.stderr, io.StringIO) else f"[rank{os.environ.get('RANK', 0)}]: "
    sys.stderr.write("".join(mark + line for line in lines))
