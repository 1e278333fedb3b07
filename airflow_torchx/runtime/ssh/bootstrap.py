"""The first code that the login node's Python runs. It imports the runtime from memory, so nothing is left on disk.

Any Python 3 must be able to parse this file, if only to report that it is too old.
"""

import sys

_OLDEST = (3, 8)
if sys.version_info[:2] < _OLDEST:
    sys.exit(sys.executable + " is Python " + sys.version.split()[0])

import importlib  # noqa: E402
import io  # noqa: E402
import zipfile  # noqa: E402
import zlib  # noqa: E402
from importlib.machinery import ModuleSpec  # noqa: E402
from types import ModuleType  # noqa: E402


class Importer:
    def __init__(self, data: bytes) -> None:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            self._files = {name: archive.read(name) for name in archive.namelist()}

    def find_spec(self, name: str, path: object, target: object = None) -> "ModuleSpec | None":
        stem = name.replace(".", "/")
        for origin, is_package in ((stem + ".py", False), (stem + "/__init__.py", True)):
            if origin in self._files:
                spec = ModuleSpec(name, self, origin=origin, is_package=is_package)  # type: ignore[arg-type]
                spec.has_location = True  # pkgutil.get_data looks beside a package's __file__.
                return spec
        return None

    def get_data(self, path: str) -> bytes:
        return self._files[path]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        origin = str(module.__spec__ and module.__spec__.origin)
        exec(compile(self._files[origin], origin, "exec"), vars(module))


if __name__ == "__main__":
    size = int(sys.stdin.buffer.readline())
    sys.meta_path.insert(0, Importer(zlib.decompress(sys.stdin.buffer.read(size))))
    importlib.import_module("airflow_torchx.runtime.ssh.server").serve()
