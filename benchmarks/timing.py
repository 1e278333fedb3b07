"""Timing that lets rivals share the machine's moods."""

from __future__ import annotations

import time
import tracemalloc
from collections.abc import Callable, Mapping
from statistics import median


def seconds(action: Callable[[], object]) -> float:
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


def medians(actions: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """Run the actions in turn, so many times, and return each one's median seconds."""
    samples = [{name: seconds(action) for name, action in actions.items()} for _ in range(rounds)]
    return {name: median(sample[name] for sample in samples) for name in actions}


def peak_bytes(action: Callable[[], object]) -> int:
    """Return the most memory that Python allocated for the action at any time."""
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
