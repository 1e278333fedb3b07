"""Finds a TorchX component, and calls it with a command line or with keywords."""

import contextlib
import inspect
import os
import re
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping
from importlib import import_module
from pathlib import Path

from torchx.specs import AppDef

from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import parsers
from airflow_torchx.models.paths import on_worker
from airflow_torchx.spec.component_args import bind

Component = Callable[..., object]

# A component's file is run with its folder on sys.path, which all threads share.
_loading = threading.RLock()


def call_component(name: str, arguments: object, defaults: Mapping[str, str], folder: Path | None) -> AppDef:
    """Return the app that the component makes. ``defaults`` are its section of ``.torchxconfig``."""
    try:
        with _loading, _importable(name, folder):
            function = _from_file(name, folder) if ":" in name else _registered(name)
            call = bind(function, arguments, defaults)
            app = function(*call.args, **call.kwargs)
    except InvalidJob:
        raise
    except (Exception, SystemExit) as error:
        frame = traceback.extract_tb(error.__traceback__)[-1]
        where = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise InvalidJob(
            f"component={name!r} raised {type(error).__name__}: {error}{where}; correct it or its component_args"
        ) from error
    if not isinstance(app, AppDef):
        raise InvalidJob(f"component={name!r} returned {parsers.kind_of(app)}; have it return an AppDef")
    return app


@contextlib.contextmanager
def _importable(name: str, folder: Path | None) -> Iterator[None]:
    """Let a component's file import its neighbours, and its repository's packages."""
    file = on_worker(name.rpartition(":")[0], folder)
    folders = dict.fromkeys((str(file.parent), str(folder or Path.cwd())) if ":" in name else ())
    added = [each for each in folders if each not in sys.path]
    sys.path += added
    try:
        yield
    finally:
        for entry in added:
            sys.path.remove(entry)


def _registered(name: str) -> Component:
    from torchx.specs import finder

    try:
        return finder.get_component(name).fn
    except finder.ComponentNotFoundException:
        remedy = f'name its function, as in "{name}:train"' if name.endswith(".py") else None
        raise InvalidJob(
            f"component={name!r} is not known; {remedy or parsers.suggestion(name, finder.get_components())}"
        ) from None


def _from_file(name: str, folder: Path | None) -> Component:
    """Load a component from a file or module. TorchX 0.7 would run all files in one namespace, and mix them up."""
    source, _, function = name.rpartition(":")
    path = on_worker(source, folder)
    if os.path.isfile(path):
        module = types.ModuleType(f"torchx_component_{path.stem}")
        module.__file__ = str(path)
        sys.modules[module.__name__] = module  # Dataclasses look for their module there.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    elif re.fullmatch(r"[\w.]+", source) and not source.endswith(".py"):
        module = import_module(source)
    else:
        raise InvalidJob(f"component={name!r} names {path}, which is not a file; start at the DAG file's folder")
    found = getattr(module, function, None)
    if inspect.isclass(found):  # Only later releases have components that are classes.
        return _registered(f"{module.__file__}:{function}")
    if not callable(found):
        functions = [key for key, each in vars(module).items() if inspect.isfunction(each)]
        remedy = parsers.suggestion(function, functions) if functions else "define it"
        raise InvalidJob(f"component={name!r} names a function that {source} does not have; {remedy}")
    return found  # type: ignore[no-any-return]
