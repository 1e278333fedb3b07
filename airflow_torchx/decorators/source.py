"""Extracts a function's source, which any Python can run. Bytecode and pickles need the same one on both sides."""

from __future__ import annotations
import __future__

import ast
import builtins
import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import TypedDict

from airflow_torchx.exceptions import InvalidJob


class Source(TypedDict):
    filename: str
    #: The number of the ``def`` line, and the text from that line to the function's end.
    line: int
    text: str
    lazy_annotations: bool


def source_of(function: object) -> Source:
    """Return a function's source. Raise ``InvalidJob`` if it would not work without its module."""
    name = getattr(function, "__name__", repr(function))
    if hasattr(function, "__wrapped__"):
        raise InvalidJob(f"{name}() has a decorator below @task.torchx, which cannot be sent; apply it inside instead")
    if not isinstance(function, FunctionType) or name == "<lambda>":
        raise InvalidJob(f"{name} is not a plain function; write it with def")
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise InvalidJob(f"{name}() is a generator; have it return a list")
    code = function.__code__
    if outside := sorted(_outside_names(function)):
        raise InvalidJob(
            f"{name}() uses {', '.join(map(repr, outside))} from outside itself, and only its own lines are sent; "
            "import or define each inside the function, or pass it as an argument"
        )
    try:
        lines, _ = inspect.findsource(code)
        definition = next(_definitions(ast.parse("".join(lines)), code))
    except (OSError, SyntaxError, StopIteration):
        raise InvalidJob(f"the source of {name}() cannot be read; define it in a .py file") from None
    return Source(
        filename=code.co_filename,
        line=definition.lineno,
        text="".join(lines[definition.lineno - 1 : definition.end_lineno]),
        lazy_annotations=bool(code.co_flags & __future__.annotations.compiler_flag),
    )


def _definitions(module: ast.Module, code: CodeType) -> Iterator[ast.FunctionDef | ast.AsyncFunctionDef]:
    for node in ast.walk(module):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0] if node.decorator_list else node
            if first.lineno == code.co_firstlineno:
                yield node


def _outside_names(function: FunctionType) -> set[str]:
    """Return the globals and closure variables that the function reads and does not define."""
    read: set[str] = set()
    written = {function.__code__.co_name, "__name__", "__annotations__"}
    for code in _code_objects(function.__code__):
        uses: dict[str, set[str]] = {}
        for instruction in dis.get_instructions(code):
            uses.setdefault(instruction.opname, set()).add(str(instruction.argval))
        # The body of a class reads its own names and global ones in the same way.
        read |= uses.get("LOAD_GLOBAL", set()) | (uses.get("LOAD_NAME", set()) - uses.get("STORE_NAME", set()))
        written |= uses.get("STORE_GLOBAL", set()) - function.__globals__.keys()
    foreign = {name for name in read if name in function.__globals__ or not hasattr(builtins, name)}
    return (foreign | set(function.__code__.co_freevars)) - written


def _code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_objects(constant)
