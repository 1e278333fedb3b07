"""A job array's indices, as Slurm and LSF write them."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

MAX_ELEMENTS = 10_000

_SPAN = re.compile(r"\s*(\d{1,10})(?:-(\d{1,10})(?::(\d{1,10}))?)?\s*", re.ASCII)


@dataclass(frozen=True)
class Array:
    """The elements for which the scheduler runs a batch script."""

    #: In rising order.
    indices: tuple[int, ...] = field(repr=False)
    #: The first step that was written, which the scheduler tells the script.
    step: int = 1
    #: How many elements may run at a time, as in ``%10``, or nothing.
    throttle: str = ""
    allow_failures: int = 0

    @classmethod
    def parse(cls, text: str) -> "Array":
        """Read ``1,5-20:5%2``, or raise ``ValueError`` with the end of a sentence about it."""
        listed, percent, limit = text.partition("%")
        spans = [_SPAN.fullmatch(span) for span in listed.strip().removeprefix("[").removesuffix("]").split(",")]
        ranges = [_range(span) for span in spans if span]
        if len(ranges) < len(spans) or not all(ranges) or (percent and not re.fullmatch("[0-9]{1,10}", limit)):
            raise ValueError("is not a list of indices; write them as in 1-100, 1,3,7 or 1-99:2, and a limit as in %10")
        if sum(map(len, ranges)) > MAX_ELEMENTS:
            raise ValueError(
                f"is over the limit of {MAX_ELEMENTS:,} elements; use each, or split it over several tasks"
            )
        step = next((int(span[3]) for span in spans if span and span[3]), 1)
        return cls(tuple(sorted(set().union(*ranges))), step, percent + limit)


def spell(indices: Sequence[int], longest: int | None = None) -> str:
    """Write rising indices as ``1-9:2,12``. To stay within ``longest`` characters, fill the smallest gaps."""
    spans: list[list[int]] = []
    for index in indices:
        last = spans[-1] if spans else []
        if len(last) == 1 or (last and index - last[-1] == last[1] - last[0]):
            last.append(index)
        else:
            spans.append([index])
    text = ",".join(map(_span_text, spans))
    if longest is None or len(text) <= longest:
        return text
    most_spans = longest // (2 * len(str(indices[-1])) + 2)
    gaps = sorted(sorted(pairwise(indices), key=lambda gap: gap[0] - gap[1])[: most_spans - 1])
    ends = [indices[0], *(end for gap in gaps for end in gap), indices[-1]]
    return ",".join(f"{first}-{last}" for first, last in zip(ends[::2], ends[1::2], strict=True))


def array_id(scheduler_id: str) -> str:
    """Return the array's id, given an element's: Slurm's ``7_3`` or ``7_[4-9%2]``, or LSF's ``7[3]``."""
    return scheduler_id.partition("_")[0].partition("[")[0]


def indices_in(scheduler_id: str) -> list[int]:
    """Return the indices of the elements that such an id stands for."""
    listed = scheduler_id.removeprefix(array_id(scheduler_id)).partition("%")[0].strip("_[]")
    return [index for text in listed.split(",") if (span := _SPAN.fullmatch(text)) for index in _range(span)]


def _range(span: re.Match[str]) -> range:
    first, last, step = int(span[1]), int(span[2] or span[1]), int(span[3] or 1)
    return range(first, last + 1, step) if step else range(0)


def _span_text(span: list[int]) -> str:
    if len(span) < 3:
        return ",".join(map(str, span))
    step = span[1] - span[0]
    return f"{span[0]}-{span[-1]}" + (f":{step}" if step > 1 else "")
