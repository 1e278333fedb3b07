"""Writing an output so that a part is never taken for the whole: first as a draft, and then under its own name."""

import json
import os
import posixpath
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from hashlib import sha256
from typing import IO, Any

from airflow_torchx.models import limits
from airflow_torchx.models.staging import Location
from airflow_torchx.staging.batches import Piece
from airflow_torchx.staging.locations import DRAFT, SUCCESS, list_files, within

#: An upload to an object store goes in parts, each of which is held in memory. S3 takes 10,000 of them.
_SMALLEST_PART, _MOST_PARTS = 8 * limits.MIB, 9000
_REQUESTS_AT_ONCE = 16


class Destination:
    """One copy of a file or a folder to an address. A later copy of the same files continues its draft.

    :param sizes: The files, by their names within the folder. A single file has the name "".
    :param owner: Who writes. Only the drafts and the files of the same owner are ever deleted.
    :param version: It changes when the files do.
    """

    def __init__(self, location: Location, sizes: Mapping[str, int], owner: str, version: str) -> None:
        self._location, self._fs, self._path = location, location.fs, location.path
        self._sizes, self._version = sizes, version
        self._owner = sha256(f"{owner} {location.path}".encode()).hexdigest()[:16]
        self._is_folder = "" not in sizes
        #: Object stores have no folders and cannot rename. They take many requests at once.
        self._is_object_store: bool = self._fs.async_impl
        # Permissions are often for a prefix, so the draft lies inside it. A new folder on a disk appears all at once.
        inside = self._is_folder and (not location.is_local or os.path.isdir(self._path))
        self._drafts = posixpath.join(self._path if inside else posixpath.dirname(self._path), DRAFT + self._owner)
        self._draft = f"{self._drafts}/{version}"
        self._marker = f"{self._path}/{SUCCESS}"

    def check_writable(self) -> None:
        """Raise if nothing can be written here, and leave nothing behind."""
        if not self._location.is_local:
            self._put({self._draft: b""})
            self.remove_drafts()
            return
        folder = self._path if self._is_folder or os.path.isdir(self._path) else posixpath.dirname(self._path)
        while not os.path.lexists(folder):
            folder = posixpath.dirname(folder)
        if not (os.path.isdir(folder) and os.access(folder, os.W_OK | os.X_OK)):
            raise PermissionError(f"{folder} is not a folder that the worker may write")

    def is_complete(self) -> bool:
        """Return whether an earlier try has copied this very folder."""
        if self._read_marker(self._marker).get("version") != self._version:
            return False
        return not self._lacking(self._path)

    def missing(self) -> dict[str, int]:
        """Return the files that the draft lacks. Each is written from its start, so its size shows if it is whole."""
        return self._lacking(self._draft)

    def write(self, batches: Iterable[list[tuple[Piece, bytes]]]) -> None:
        """Add files to the draft."""
        file: IO[bytes]
        with ExitStack() as open_file:
            for batch in batches:
                self._put({within(self._draft, piece.name): data for piece, data in batch if piece.is_whole_file})
                for piece, data in (each for each in batch if not each[0].is_whole_file):
                    if not piece.offset:
                        file = open_file.enter_context(self._open(piece.name))
                    file.write(data)
                    if piece.is_last:
                        open_file.close()

    def publish(self, handle: str | None) -> None:
        """Give the draft its name. With the job's ``handle``, a folder gets the ``_SUCCESS`` file, last of all."""
        marker = {"handle": handle, "owner": self._owner, "version": self._version, "files": dict(self._sizes)}
        text = json.dumps(marker, indent=1).encode() if handle and self._is_folder else None
        if self._location.is_local and not os.path.isdir(self._path):
            self._put({f"{self._draft}/{SUCCESS}": text} if text else {})
            os.replace(self._draft, self._path)
        else:
            if text:
                self._remove_earlier_output()
            self._for_each(self._move, self._sizes)
            self._put({self._marker: text} if text else {})
        self.remove_drafts()

    def remove_drafts(self) -> None:
        if self._is_object_store:
            self._remove([within(self._drafts, name) for name in list_files(self._location, self._drafts)])
        elif self._fs.exists(self._drafts):
            self._fs.rm(self._drafts, recursive=True)

    def _remove_earlier_output(self) -> None:
        """Delete the ``_SUCCESS`` file, and then the owner's files that the new ones do not replace."""
        # The names are kept with the draft, as the try after a crash has no ``_SUCCESS`` file to tell them.
        record = f"{self._drafts}/replaced"
        earlier = {**self._read_marker(self._marker).get("files", {}), **self._read_marker(record).get("files", {})}
        self._put({record: json.dumps({"owner": self._owner, "files": {**earlier, **self._sizes}}).encode()})
        obsolete = earlier.keys() - self._sizes.keys()
        present = list_files(self._location, self._path) if obsolete else {}
        self._remove([self._marker])
        self._remove([f"{self._path}/{name}" for name in obsolete if name in present])

    def _lacking(self, path: str) -> dict[str, int]:
        found = {name: info["size"] for name, info in list_files(self._location, path).items()}
        return {name: size for name, size in self._sizes.items() if found.get(name) != size}

    def _read_marker(self, path: str) -> dict[str, Any]:
        """Return what a list of an output's files says, if this owner wrote it."""
        with suppress(FileNotFoundError, NotADirectoryError, ValueError):
            marker = json.loads(self._fs.cat_file(path))
            if isinstance(marker, dict) and marker.get("owner") == self._owner:
                return marker
        return {}

    def _open(self, name: str) -> Any:
        path = within(self._draft, name)
        self._make_parents([path])
        return self._fs.open(path, "wb", block_size=max(_SMALLEST_PART, self._sizes[name] // _MOST_PARTS))

    def _put(self, files: Mapping[str, bytes]) -> None:
        self._make_parents(files)
        self._for_each(lambda path: self._fs.pipe_file(path, files[path]), files)

    def _move(self, name: str) -> None:
        source, target = within(self._draft, name), within(self._path, name)
        if self._is_object_store:
            self._fs.cp_file(source, target)
            return
        self._make_parents([target])
        (os.replace if self._location.is_local else self._fs.mv)(source, target)

    def _make_parents(self, paths: Iterable[str]) -> None:
        if not self._is_object_store:  # There, it would create a bucket.
            for folder in set(map(posixpath.dirname, paths)):
                self._fs.makedirs(folder, exist_ok=True)

    def _remove(self, paths: Iterable[str]) -> None:
        def remove(path: str) -> None:
            with suppress(FileNotFoundError):
                self._fs.rm_file(path)  # `rm` would take a name with a `*` for a pattern.

        self._for_each(remove, paths)

    def _for_each(self, action: Callable[[str], object], items: Iterable[str]) -> None:
        if not self._is_object_store:
            for item in items:
                action(item)
            return
        pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE)
        try:
            list(pool.map(action, items))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
