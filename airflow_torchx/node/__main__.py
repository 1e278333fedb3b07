"""The entry point of the zip that travels with a job: ``python runtime.pyz MODULE ARGUMENT...``."""

import importlib
import os
import sys
from zipimport import zipimporter


class _Importer(zipimporter):
    def get_filename(self, fullname: str) -> str:
        """Python's own compiles the module to learn this, and again to run it: a fifth of a supervisor's imports."""
        path = os.path.join(self.archive, *fullname.split("."))
        return os.path.join(path, "__init__.py") if self.is_package(fullname) else f"{path}.py"


if __name__ == "__main__":
    sys.path_hooks.insert(0, _Importer)
    sys.exit(importlib.import_module(sys.argv[1]).main(sys.argv[2:]))
