"""The macros in a role's args and env."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping

#: The name of an input or an output.
DATA_NAME = r"[A-Za-z0-9_-]{1,128}"
#: TorchX's four, and ours.
_PUBLIC = rf"app_id|replica_id|img_root|rank0_env|checkpoint_dir|result_file|(?:in|out)puts\.{DATA_NAME}"
#: The folder of ``JobSpec.files``, which is for launchers alone.
FILES = "${torchx_files}"

_MACRO = re.compile(rf"\$\$|\$\{{({_PUBLIC}|torchx_files)\}}")
_PLAIN_DOLLAR = re.compile(rf"\$(?!\{{(?:{_PUBLIC})\}})")
_ITEM = r"\{item(?:\.([^{}$]+))?\}"
#: ``${item}`` or ``${item.KEY}`` in a user's text. They are macros only in a sweep, so ``escape`` treats them as text.
ITEM = re.compile(rf"\${_ITEM}")
_ESCAPED_ITEM = re.compile(rf"\$\$({_ITEM})?")


def escape(text: str) -> str:
    """Turn a user's text into TorchX's notation, so that ``expand`` changes nothing in it but the macros."""
    return _PLAIN_DOLLAR.sub("$$", text)


def unescape(text: str) -> str:
    """Undo ``escape``, and leave the macros as they are."""
    return text.replace("$$", "$")


def fill_in_item(text: str, value_of: Callable[[str | None], str]) -> str:
    """Put an item, or its value for a key, into escaped text. ``expand`` leaves what was put in as it is."""
    return _ESCAPED_ITEM.sub(lambda match: value_of(match[2]).replace("$", "$$") if match[1] else "$$", text)


def expand(text: str, values: Mapping[str, str]) -> str:
    return _MACRO.sub(lambda match: values.get(match[1], match[0]) if match[1] else "$", text)


def variable_of(macro: str) -> str:
    """Return the variable with the value of an input's or an output's macro: ``TORCHX_INPUT_DATA``."""
    kind, _, name = macro.partition(".")
    return f"TORCHX_{kind[:-1]}_{name}".upper().replace("-", "_")
