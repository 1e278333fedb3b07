"""Inputs on Ray. Each travels as a package, which Ray unpacks on the nodes and deletes once no job uses it."""

import io
import posixpath
import zipfile
from collections.abc import Callable
from functools import partial

from airflow_torchx.backends.ray.dashboard import LARGEST_PACKAGE, package_uri
from airflow_torchx.exceptions import InvalidJob
from airflow_torchx.models import limits
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.staging import Input
from airflow_torchx.runtime.job_root import JobRoot
from airflow_torchx.staging.batches import Progress, count_and_size
from airflow_torchx.staging.inputs import read_input
from airflow_torchx.staging.locations import within

#: A zip's headers for one file, besides two copies of its name.
_BYTES_PER_FILE = 100


def input_packages(job: JobSpec) -> dict[str, Callable[[], bytes]]:
    """Return a function that builds each input's package, by URI. Refuse an input that is too large for one."""
    packages: dict[str, Callable[[], bytes]] = {}
    for name, listed in job.inputs.items():
        root = JobRoot("")
        path = posixpath.relpath(root.input(listed.digest).content(listed.basename), root.store)
        headers = sum(_BYTES_PER_FILE + 2 * len(f"{path}/{file}".encode()) for file in listed.files)
        if sum(listed.files.values()) + headers > LARGEST_PACKAGE:
            raise InvalidJob(
                f'inputs["{name}"] holds {count_and_size(listed.files)}, '
                f"and Ray takes {limits.size_text(LARGEST_PACKAGE)}; have the program read it from storage itself"
            )
        packages[package_uri(listed.digest)] = partial(_zipped, name, listed, path)
    return packages


def _zipped(name: str, listed: Input, path: str) -> bytes:
    buffer, content = io.BytesIO(), bytearray()
    with zipfile.ZipFile(buffer, "w") as archive:
        progress = Progress(f"Input {name!r}", listed.files)
        for batch in read_input(name, listed, listed.files):
            for piece, data in batch:
                content += data
                if piece.is_last:
                    archive.writestr(zipfile.ZipInfo(within(path, piece.name)), content)
                    content.clear()
            progress.add([piece for piece, _ in batch])
        progress.finish()
    return buffer.getvalue()
