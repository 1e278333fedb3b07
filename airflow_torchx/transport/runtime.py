"""The runtime: all code that runs on the cluster, as one zip that Python can run or import."""

from __future__ import annotations

import functools
import io
import zipfile
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
_SHIPPED = ("node/*.py", "node/*.sh", "*/on_node*.py", "*/*/on_node*.py")


class Runtime(NamedTuple):
    digest: str
    data: bytes


@functools.cache
def runtime() -> Runtime:
    """Pack ``node/`` and every ``on_node*.py`` under their own module names, in packages that are otherwise empty."""
    paths = {path for pattern in _SHIPPED for path in _PACKAGE.glob(pattern)}
    files = {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}
    packages = {parent for name in files for parent in PurePosixPath(name).parents if parent.name}
    files.update({f"{package}/__init__.py": b"" for package in packages})
    files["__main__.py"] = files.pop(f"{_PACKAGE.name}/node/__main__.py")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])  # With no date, the same code gives the same bytes.
    return Runtime(sha256(buffer.getvalue()).hexdigest()[:20], buffer.getvalue())
