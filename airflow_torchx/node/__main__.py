"""The entry point of the zip that travels with a job: ``python runtime.pyz MODULE ARGUMENT...``."""

import importlib
import sys

if __name__ == "__main__":
    sys.exit(importlib.import_module(sys.argv[1]).main(sys.argv[2:]))
