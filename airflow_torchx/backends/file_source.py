"""How the files that a job wrote are listed and read, and the way to do that on a shared disk."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.runtime import transfer
from airflow_torchx.runtime.transfer import File, Listing
from airflow_torchx.staging.batches import Piece

#: Returns the bytes of each piece of a batch, or None where the file has changed. Threads may call it, and repeat it.
ReadBatch = Callable[[list[Piece]], Sequence[bytes | None]]


class FileSource(ABC):
    @abstractmethod
    def list_files(self, bases: list[str], path: str, *, is_private: bool) -> Listing:
        """See ``runtime.transfer.list_files``."""

    @abstractmethod
    def reading(self, files: Mapping[str, File], batches: list[list[Piece]]) -> AbstractContextManager[ReadBatch]:
        """Make these batches of listed files readable within the block."""


class DiskFileSource(FileSource):
    def __init__(self, host: SubmitHost) -> None:
        self._host = host

    def list_files(self, bases: list[str], path: str, *, is_private: bool) -> Listing:
        return self._host.call(transfer.list_files, bases, path, is_private)

    @contextmanager
    def reading(self, files: Mapping[str, File], batches: list[list[Piece]]) -> Iterator[ReadBatch]:
        def read(batch: list[Piece]) -> list[bytes | None]:
            return self._host.call(
                transfer.read_pieces, [(files[each.name], each.offset, each.length) for each in batch]
            )

        yield read
