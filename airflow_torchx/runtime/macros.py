"""The macros in a role's args and env."""

from __future__ import annotations

import re
from collections.abc import Mapping

#: TorchX's four, and our two.
_PUBLIC = "app_id|replica_id|img_root|rank0_env|checkpoint_dir|result_file"
#: The folder of ``JobSpec.files``, which is for launchers alone.
FILES = "${torchx_files}"

_MACRO = re.compile(rf"\$\$|\$\{{({_PUBLIC}|torchx_files)\}}")
_PLAIN_DOLLAR = re.compile(rf"\$(?!\{{(?:{_PUBLIC})\}})")


def escape(text: str) -> str:
    """Turn a user's text into TorchX's notation, so that ``expand`` changes nothing in it but the macros."""
    return _PLAIN_DOLLAR.sub("$$", text)


def unescape(text: str) -> str:
    """Undo ``escape``, and leave the macros as they are."""
    return text.replace("$$", "$")


def expand(text: str, values: Mapping[str, str]) -> str:
    return _MACRO.sub(lambda match: values[match[1]] if match[1] else "$", text)
