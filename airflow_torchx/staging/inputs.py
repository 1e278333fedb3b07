"""Listing an input, naming its version, and reading it."""

import json
import re
from collections.abc import Iterator, Mapping
from hashlib import sha256
from pathlib import PurePosixPath
from typing import Any
from uuid import uuid4

from airflow_torchx.exceptions import InvalidJob, TransferFailed
from airflow_torchx.models import limits
from airflow_torchx.models.staging import Input, Location
from airflow_torchx.staging.batches import Piece, batches, read_ahead
from airflow_torchx.staging.locations import DRAFT, SUCCESS, list_files, stays_inside, store_errors, within

_BATCH_BYTES = 8 * limits.MIB
#: What the listings of S3, Google Cloud Storage, Azure and disks say of a file's version.
_VERSION_FIELDS = ("ETag", "LastModified", "generation", "etag", "last_modified", "mtime", "created")
#: A file in the draft of a folder. The draft of a single file does no harm, as that appears all at once.
_FOLDER_DRAFT = re.compile(rf"(?P<draft>(?P<output>(?:.*/)?){DRAFT}[^/]*)/[^/]+/")


def list_input(name: str, location: Location) -> Input:
    """Return an input as it is now. Raise ``InvalidJob`` if it is missing."""
    field = f'inputs["{name}"]={location.address!r}'
    with store_errors(f"list {field}"):
        found = list_files(location, location.path)
    for draft in filter(None, map(_FOLDER_DRAFT.match, found)):
        if draft["output"] + SUCCESS not in found:
            remedy = f"let the task that writes it finish, or delete {draft['draft']}"
            raise TransferFailed(f"{field} holds an output that is only partly copied; {remedy}")
    files = {path: found[path] for path in sorted(found) if path != SUCCESS and DRAFT not in path}
    if not files:
        where = " on the worker" * location.is_local
        raise InvalidJob(
            f"{field} does not exist{where}, or holds no file; check the address and the task that writes it"
        )
    for path in filter(None, files):
        if not stays_inside(path):
            raise InvalidJob(f"{field} holds the object {path!r}, whose name no file can have; rename it")
    # Some tools mark a folder with an empty object of the same name.
    folders = {str(folder) for path in files for folder in PurePosixPath(path).parents}
    for path in folders & files.keys():
        if files.pop(path)["size"]:
            raise InvalidJob(f"{field} holds {path!r} both as a file and as a folder; rename one")
    versions = [(path, info["size"], _version(info)) for path, info in files.items()]
    digest = sha256(json.dumps([location.address.rstrip("/"), versions]).encode()).hexdigest()[:32]
    return Input(location, {path: info["size"] for path, info in files.items()}, digest)


def read_input(name: str, listed: Input, sizes: Mapping[str, int]) -> Iterator[list[tuple[Piece, bytes]]]:
    """Yield these files of an input in batches. The last is held back if the input has changed since it was listed."""
    location, left = listed.location, len(sizes)
    changed = TransferFailed(f"The input {name!r} changed while it was read from {location.address}; try again")

    def read(batch: list[Piece]) -> list[bytes]:
        pieces = [piece for piece in batch if piece.length]  # A store refuses an empty range.
        paths, starts = [within(location.path, piece.name) for piece in pieces], [piece.offset for piece in pieces]
        chunks = iter(location.fs.cat_ranges(paths, starts, [piece.offset + piece.length for piece in pieces]))
        return [next(chunks) if piece.length else b"" for piece in batch]

    for batch, future in read_ahead(read, batches(sizes, _BATCH_BYTES), threads=3 if location.fs.async_impl else 1):
        with store_errors(f"read the input {name!r} from {location.address}"):
            chunks = future.result()
            for piece, chunk in zip(batch, chunks, strict=True):
                if isinstance(chunk, Exception):
                    raise chunk
                if len(chunk) != piece.length:
                    raise changed
        left -= sum(piece.is_last for piece in batch)
        if not left and list_input(name, location).digest != listed.digest:
            raise changed
        yield list(zip(batch, chunks, strict=True))


#: The version of files whose store tells none. They count as new in each process.
_UNKNOWN_VERSION = uuid4().hex


def _version(info: Mapping[str, Any]) -> list[str]:
    return [str(info[field]) for field in _VERSION_FIELDS if info.get(field)] or [_UNKNOWN_VERSION]
