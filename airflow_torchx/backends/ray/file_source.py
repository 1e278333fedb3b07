"""Fetching a job's files from Ray, whose API serves only its log folders. A short job copies them there first."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any
from uuid import uuid4

from airflow_torchx.backends.file_source import FileSource, ReadBatch
from airflow_torchx.backends.ray.node_calls import NodeCalls
from airflow_torchx.exceptions import ClusterUnreachable
from airflow_torchx.runtime.ray import downloads
from airflow_torchx.runtime.ray.job_files import job_file
from airflow_torchx.runtime.transfer import File, Listing
from airflow_torchx.staging.batches import Piece


class RayFileSource(FileSource):
    """The files on a job's hosts, taken together as if those shared a disk: of two with one name, the newer counts."""

    def __init__(self, calls: NodeCalls, app_id: str, find_hosts: Callable[[], set[str]]) -> None:
        self._calls, self._app_id, self._find_hosts = calls, app_id, find_hosts
        self._node_of: dict[str, str] = {}

    def list_files(self, bases: list[str], path: str, *, is_private: bool) -> Listing:
        hosts = self._find_hosts()
        answers = self._calls.run(downloads.list_on_hosts, {"*": [sorted(hosts), bases, path, is_private]})
        found: dict[str, tuple[str, Listing]] = {node: answer for node, answer in answers.items() if answer}
        problems = [f"on {host}, {listing['problem']}" for host, listing in found.values() if listing["problem"]]
        gone = hosts - {host for host, _ in found.values()}
        if gone and not (is_private and _share_a_disk(found.values())):
            problems.append(f"{', '.join(sorted(gone))} left the Ray cluster, perhaps with some of the files")
        files: dict[str, File] = {}
        for node, (_, listing) in sorted(found.items()):
            for name, file in listing["files"].items():
                if name not in files or file["modified"] > files[name]["modified"]:
                    files[name], self._node_of[name] = file, node
        where = next((listing["path"] for _, listing in found.values()), path)
        return Listing(path=where, files=files, problem=next(iter(problems), None))

    @contextmanager
    def reading(self, files: Mapping[str, File], batches: list[list[Piece]]) -> Iterator[ReadBatch]:
        folder = job_file(self._app_id, f"download-{uuid4().hex}")  # If it is left behind, gc takes it with the job.
        names = {batch[0]: f"{folder}/{number}" for number, batch in enumerate(batches)}
        wanted: dict[str, dict[str, list[Any]]] = defaultdict(lambda: defaultdict(list))
        for batch in batches:
            for each in batch:
                wanted[self._node_of[each.name]][names[batch[0]]].append((files[each.name], each.offset, each.length))

        def read(batch: list[Piece]) -> list[bytes | None]:
            chunks: dict[Piece, bytes] = {}
            for node in {self._node_of[piece.name] for piece in batch}:
                data, start = self._calls.dashboard.file(node, names[batch[0]]) or b"", 0
                for piece in (each for each in batch if self._node_of[each.name] == node):
                    chunks[piece], start = data[start : start + piece.length], start + piece.length
            return [chunks[piece] for piece in batch]

        try:
            self._calls.run(downloads.copy_to_logs, {node: [here] for node, here in wanted.items()})
            yield read
        finally:
            with suppress(ClusterUnreachable):
                self._calls.start(downloads.remove_from_logs, {node: [folder] for node in wanted})
                self._calls.forget_old()


def _share_a_disk(found: Iterable[tuple[str, Listing]]) -> bool:
    """Return whether there are several hosts, and all list the same files with the same sizes and times."""
    first, *others = [listing["files"] for listing in dict(found).values()] or [{}]
    return bool(first and others) and all(files == first for files in others)
