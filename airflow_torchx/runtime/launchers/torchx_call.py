"""Calls the function of a ``@task.torchx`` task, and writes what it returns as the job's result."""

from __future__ import annotations
import __future__

import ast
import base64
import json
import linecache
import os
import re
import sys
import traceback
from collections.abc import Callable
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from types import CoroutineType, FunctionType, ModuleType
from typing import Any
from uuid import UUID

_DATA_MACRO = re.compile(r"\$\{(input|output)s\.([\w-]+)\}")
_ITEM = re.compile(r"\$\{item(?:\.([^{}$]+))?\}")
_TYPES: dict[str, Callable[[Any], object]] = {
    "bytes": base64.b64decode,
    "date": date.fromisoformat,
    "datetime": datetime.fromisoformat,
    "decimal": Decimal,
    "dict": dict,
    "frozenset": frozenset,
    "item": lambda text: _fill_in_item(text),
    "path": Path,
    "set": set,
    "timedelta": lambda seconds: timedelta(seconds=float(seconds)),
    "tuple": tuple,
    "uuid": UUID,
}


def main() -> None:
    call = json.loads(Path(__file__).with_suffix(".json").read_bytes())
    sys.path[0] = os.getcwd()  # As for a script in the workspace.
    if sys.excepthook is sys.__excepthook__:  # Python's own looks for the lines on disk.
        sys.excepthook = lambda *error: traceback.print_exception(*error)
    try:
        function = _define(call["source"], _unpack_each(call["defaults"]))
        result = function(*_unpack(call["args"]), **_unpack_each(call["keywords"]))
        if isinstance(result, CoroutineType):
            import asyncio

            result = asyncio.run(result)
    except Exception as error:
        error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next  # From the user's line on.
        sys.excepthook(type(error), error, error.__traceback__)
        sys.exit(1)
    is_rank_zero = "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"
    if is_rank_zero and result is not None:
        _write(result, function.__name__)


def _define(source: dict[str, Any], defaults: dict[str, object]) -> FunctionType:
    """Compile the function at the line and column where it stood, without its annotations and default expressions."""
    filename, above = source["filename"], source["line"] - 1
    indented = source["text"][0].isspace()
    text = "if True:" * indented + "\n" * above + source["text"]
    linecache.cache[filename] = (len(text), None, [f"{line}\n" for line in text.split("\n")], filename)
    module = ast.parse(text, filename)
    definition = next(node for node in ast.walk(module) if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)))
    signature = definition.args
    definition.returns, signature.defaults, signature.kw_defaults = None, [], [None] * len(signature.kwonlyargs)
    for node in ast.walk(signature):
        if isinstance(node, ast.arg):
            node.annotation = None
    flags = __future__.annotations.compiler_flag if source["lazy_annotations"] else 0
    # Like those of a script, its functions are pickled by value, so that Ray's workers can run them.
    namespace = vars(ModuleType("__main__"))
    exec(compile(module, filename, "exec", flags, dont_inherit=True), namespace)
    function: FunctionType = namespace[definition.name]
    function.__kwdefaults__ = {
        each.arg: defaults.pop(each.arg) for each in signature.kwonlyargs if each.arg in defaults
    }
    function.__defaults__ = tuple(defaults.values())
    return function


def _unpack(value: Any) -> Any:
    if isinstance(value, dict):
        ((kind, content),) = value.items()
        return _TYPES[kind](_unpack(content))
    if isinstance(value, str):
        return _DATA_MACRO.sub(_path_of, value)
    return [_unpack(item) for item in value] if isinstance(value, list) else value


def _path_of(macro: re.Match[str]) -> str:
    return os.environ.get(f"TORCHX_{macro[1]}_{macro[2]}".upper().replace("-", "_"), macro[0])


def _fill_in_item(text: str) -> object:
    """Return the item or one of its values. Within other text, it stands as it does in a command."""

    def value(macro: re.Match[str]) -> object:
        item = json.loads(os.environ["TORCHX_ITEM_JSON"])
        return item[macro[1]] if macro[1] else item

    def as_text(macro: re.Match[str]) -> str:
        found = value(macro)
        return found if isinstance(found, str) else json.dumps(found, ensure_ascii=False)

    whole = _ITEM.fullmatch(text)
    return value(whole) if whole else _ITEM.sub(as_text, text)


def _unpack_each(values: dict[str, Any]) -> dict[str, Any]:
    return {name: _unpack(value) for name, value in values.items()}


def _write(result: object, name: str) -> None:
    try:
        text = json.dumps(result, default=_to_json)
    except (TypeError, ValueError) as error:
        sys.exit(f"what {name}() returned is not JSON ({error}); return plain data, or the path of a file")
    Path(os.environ.get("TORCHX_RESULT_FILE", os.devnull)).write_text(text)


def _to_json(value: object) -> object:
    if hasattr(value, "tolist"):  # NumPy's and torch's arrays and scalars.
        return value.tolist()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, (os.PathLike, UUID, Decimal)):
        return str(value)
    raise TypeError(f"it holds a {type(value).__name__}")


if __name__ == "__main__":
    main()
