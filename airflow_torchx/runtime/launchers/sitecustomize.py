"""Runs the ``torchx_in_*.py`` beside it at the start of each Python process, and then the site's own module."""

import contextlib
import os
import sys

if __name__ == "sitecustomize":
    here = os.path.dirname(__file__)
    for name in os.listdir(here):
        if name.startswith("torchx_in_") and name.endswith(".py"):
            __import__(name[:-3]).prepare()
    sys.path[:] = [folder for folder in sys.path if folder != here]
    ours = sys.modules.pop(__name__)
    with contextlib.suppress(ImportError):  # The site may have one of its own.
        __import__(__name__)
    sys.modules.setdefault(__name__, ours)
