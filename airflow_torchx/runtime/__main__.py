"""The entry point of the zip that travels with a job: ``python runtime.pyz MODULE ARGUMENT...``."""

import contextlib
import importlib
import marshal
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType
from zipimport import zipimporter


class _Importer(zipimporter):
    """Caches bytecode. The zip holds only source, as the nodes' Python is not known, and compiling is slow."""

    def get_filename(self, fullname: str) -> str:
        """Return the module's path. The base class would compile the module to find it."""
        path = os.path.join(self.archive, *fullname.split("."))
        return os.path.join(path, "__init__.py") if self.is_package(fullname) else f"{path}.py"

    def get_code(self, fullname: str) -> CodeType:
        """Keep bytecode beside the zip. It cannot go stale, since the zip is named by its content."""
        # This is ``JobRoot.bytecode``, which cannot be imported before the importer works.
        path = f"{self.archive}.cache/{fullname}.{sys.implementation.cache_tag}"
        with contextlib.suppress(OSError, EOFError, ValueError), open(path, "rb") as file:
            code = marshal.loads(file.read())
            if isinstance(code, CodeType):
                return code
        code = super().get_code(fullname)
        SourceFileLoader(fullname, path).set_data(path, marshal.dumps(code))  # It is atomic, and ignores errors.
        return code


if __name__ == "__main__":
    sys.path_hooks.insert(0, _Importer)
    sys.exit(importlib.import_module(sys.argv[1]).main(sys.argv[2:]))
