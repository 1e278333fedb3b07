"""What a task is told about a job's items. These functions are pure."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping

from airflow_torchx.runtime.record import Failure, Progress, UnfinishedItem

#: The bytes of JSON that the list of unfinished items may take, and the characters of one item's message.
_UNFINISHED_BYTES, LONGEST_MESSAGE = 1 << 20, 300


def count(states: Mapping[str, int], seconds_left: float | None = None) -> Progress:
    """Return the progress, given how many items are in each state. One that was interrupted waits for its next run."""
    total = sum(states.values())
    done, running, failed = (states.get(state, 0) for state in ("SUCCEEDED", "RUNNING", "FAILED"))
    waiting = total - done - running - failed
    return Progress(total=total, done=done, running=running, failed=failed, waiting=waiting, seconds_left=seconds_left)


def describe(progress: Progress) -> str:
    """Return a line such as ``40 done, 4 running, 1 failed, 455 waiting; about 12 min left``."""
    text = "{done:,} done, {running:,} running, {failed:,} failed, {waiting:,} waiting".format_map(progress)
    left = progress["seconds_left"]
    return text if left is None else f"{text}; about {_duration(left)} left"


def unfinished(items: Iterable[UnfinishedItem]) -> list[UnfinishedItem]:
    """Return as many of the items as XCom has room for, in order. Those that failed are the first to be kept."""
    kept, size = [], 0
    for item in sorted(items, key=lambda item: (item["state"] != "FAILED", item["state"] == "PENDING", item["index"])):
        size += len(json.dumps(item)) + 2
        if size > _UNFINISHED_BYTES:
            break
        kept.append(item)
    return sorted(kept, key=lambda item: item["index"])


def blame(error: Failure, index: int) -> Failure:
    """Return an item's failure as the cause of the job's."""
    blamed = error.copy()
    blamed["message"] = f"item {index}: {error['message']}"
    return blamed


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(seconds, 1):.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
