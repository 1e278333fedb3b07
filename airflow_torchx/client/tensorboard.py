"""Reads the scalars in a job's TensorBoard event files."""

import base64
import json
import math
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from airflow_torchx.backends.cluster_client import ClusterClient
from airflow_torchx.runtime.event_files import Positions

_SEARCH_INTERVAL = 15
#: TensorFlow's ``DT_FLOAT`` and ``DT_DOUBLE``, as ``struct`` names them.
_FORMATS = {1: "<f", 2: "<d"}


class Scalars(NamedTuple):
    #: The new steps and values of each curve.
    columns: dict[str, tuple[list[float], list[float]]]
    #: Whether more is waiting.
    behind: bool


class ScalarReader:
    """Reads one job's scalars incrementally, so that each event is fetched once."""

    def __init__(self, client: ClusterClient, app_id: str) -> None:
        self._client, self._app_id = client, app_id
        self._positions: Positions = {}
        self._next_search = 0.0
        self._searched_after_end = False
        self._first_runs: dict[str, str] = {}

    def read(self, ended: bool) -> Scalars:
        """Return what is new since the last call, in one round trip."""
        search = not self._searched_after_end if ended else time.monotonic() >= self._next_search
        columns: dict[str, tuple[list[float], list[float]]] = {}
        if not (search or self._positions):
            return Scalars(columns, behind=False)
        events = self._client.read_events(self._app_id, self._positions, search=search, ended=ended)
        self._positions = events["positions"]
        if search:
            self._searched_after_end = ended
            self._next_search = time.monotonic() + (_SEARCH_INTERVAL if self._positions else _SEARCH_INTERVAL / 3)
        for run, tag, step, value in _scalars(events["data"]):
            steps, values = columns.setdefault(self._name(run, tag), ([], []))
            steps.append(step)
            values.append(value)
        return Scalars(columns, events["behind"])

    def _name(self, run: str, tag: str) -> str:
        """Add the run to a tag that another run has too, or that may be another job's."""
        is_plain = not run.startswith("/") and self._first_runs.setdefault(tag, run) == run
        return tag if is_plain else f"{tag} ({run})"


def _scalars(data: bytes) -> Iterator[tuple[str, str, int, float]]:
    if not data:
        return
    # These import NumPy, which only jobs with event files should cost.
    from google.protobuf.message import DecodeError
    from tensorboardX.proto.event_pb2 import Event

    for line in data.splitlines():
        with suppress(DecodeError, ValueError, struct.error):  # A program that was killed leaves a damaged record.
            run, encoded = json.loads(line)
            event = Event.FromString(base64.b64decode(encoded))
            yield from ((run, each.tag, event.step, n) for each in event.summary.value for n in _numbers(each))


def _numbers(value: Any) -> list[float]:
    """Return a summary's number, if it is a scalar. PyTorch writes a plain value, and TensorFlow 2 a tensor."""
    if value.HasField("simple_value"):
        numbers = [value.simple_value]
    elif value.metadata.plugin_data.plugin_name == "scalars" and value.tensor.dtype in _FORMATS:
        tensor, layout = value.tensor, _FORMATS[value.tensor.dtype]
        numbers = [*tensor.float_val, *tensor.double_val] or [*struct.unpack(layout, tensor.tensor_content)]
    else:
        numbers = []
    # They were stored in single precision, whose 0.1 would show as 0.10000000149.
    return [float(f"{number:.7g}") if math.isfinite(number) else number for number in numbers[:1]]
