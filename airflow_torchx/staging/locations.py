"""Opening an address, listing what is there, and reporting a store's errors."""

import os
import posixpath
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from airflow_torchx.exceptions import TorchXError, TransferFailed
from airflow_torchx.models.staging import Location, is_local
from airflow_torchx.runtime import transfer

OpenAddress = Callable[[str], Location]

#: The file that is written last into a copied folder. Hadoop and Spark use the same name.
SUCCESS = "_SUCCESS"
#: The start of the name under which an output grows.
DRAFT = "_temporary-torchx-"


def open_with_fsspec(address: str) -> Location:
    """Open an address that needs no Airflow connection."""
    import fsspec

    if is_local(address):  # Not as a URL, in which `::` would join several.
        return Location(address, fsspec.filesystem("file"), os.path.normpath(address.removeprefix("file://")))
    fs, path = fsspec.url_to_fs(address)
    return Location(address, fs, path.rstrip("/"))


def within(folder: str, name: str) -> str:
    """Return the path of a listed file. The name "" means that ``folder`` is the file."""
    return posixpath.join(folder, name) if name else folder


def stays_inside(name: str) -> bool:
    """Return whether a listed name has no empty part, ``.`` or ``..``, so that it names a file within its folder."""
    return {"", ".", ".."}.isdisjoint(name.split("/"))


def list_files(location: Location, path: str) -> dict[str, dict[str, Any]]:
    """Return fsspec's details of each file at a path, by its name there. It is empty if there is no such path."""
    fs = location.fs
    if location.is_local:  # fsspec would leave out the folders that are links.
        return {name: fs.info(file) for name, file in transfer.walk(os.path.realpath(path), "/")}
    fs.invalidate_cache()
    try:
        found = fs.find(path, detail=True)
    except FileNotFoundError:
        return {}
    # Consoles and Hadoop make an empty object for each folder.
    files = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
    inside = {name[len(path) + 1 :]: info for name, info in files.items() if name.startswith(f"{path}/")}
    return inside or ({"": files[path]} if path in files else {})


@contextmanager
def store_errors(action: str) -> Iterator[None]:
    """Raise any error of a store as ``TransferFailed``. Each store's library has its own classes."""
    try:
        yield
    except TorchXError:
        raise
    except Exception as error:
        raise TransferFailed(f"Could not {action}: {type(error).__name__}: {error}") from error
