"""Real disks with the faults of a site's: a client cache, and little room."""

import errno
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.labs import run, wait_until


@dataclass
class CachedDisk:
    #: The files as the server and the other hosts have them.
    server: Path
    #: The same files through a cache of 60 seconds, with locks of its own.
    client: Path


@pytest.fixture
def cached_disk(tmp_path):
    disk = CachedDisk(tmp_path / "server", tmp_path / "client")
    disk.server.mkdir()
    disk.client.mkdir()
    timeouts = "negative_timeout=60,entry_timeout=60,attr_timeout=60"
    with subprocess.Popen(["bindfs", "-f", "-o", timeouts, disk.server, disk.client]) as bindfs:
        try:
            wait_until(lambda: f" {disk.client} " in Path("/proc/self/mounts").read_text(), "the mount")
            yield disk
        finally:
            run("umount", "--lazy", disk.client, check=False)
            bindfs.terminate()


@dataclass
class SmallDisk:
    path: Path

    @contextmanager
    def full(self):
        filler = self.path / "filler"
        with pytest.raises(OSError, match=f"Errno {errno.ENOSPC}"), filler.open("wb", buffering=0) as file:  # noqa: PT012
            while True:
                file.write(bytes(4096))
        try:
            yield
        finally:
            with suppress(FileNotFoundError):
                filler.unlink()


@pytest.fixture
def small_disk(tmp_path):
    path = tmp_path / "small"
    path.mkdir()
    run("mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", path)
    yield SmallDisk(path)
    run("umount", "--lazy", path)
