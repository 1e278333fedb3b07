"""The runtime: all code that runs on the cluster, as one zip that Python can run or import."""

import functools
import io
import zipfile
from hashlib import sha256
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_PACKAGE = Path(__file__).parent.parent
_RUNTIME = _PACKAGE / "runtime"


class Runtime(NamedTuple):
    digest: str
    data: bytes


@functools.cache
def runtime() -> Runtime:
    """Return ``runtime/`` as a zip. The launchers' programs are left out, as only the jobs that use them get them."""
    paths = [
        path for path in _RUNTIME.rglob("*.*") if path.suffix in (".py", ".sh") and path.parent.name != "launchers"
    ]
    files = {path.relative_to(_PACKAGE.parent).as_posix(): path.read_bytes() for path in paths}
    packages = {parent for name in files for parent in PurePosixPath(name).parents if parent.name}
    files.update({f"{package}/__init__.py": b"" for package in packages})
    files["__main__.py"] = files.pop(f"{_PACKAGE.name}/runtime/__main__.py")
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name in sorted(files):
            archive.writestr(zipfile.ZipInfo(name), files[name])  # With no date, the same code gives the same bytes.
    return Runtime(sha256(buffer.getvalue()).hexdigest()[:20], buffer.getvalue())
