"""Choosing, among the errors at the end of a stream, the one that ended the program."""

from __future__ import annotations

import re

from airflow_torchx.runtime.diagnosis import reports, tracebacks
from airflow_torchx.runtime.diagnosis.lines import Line
from airflow_torchx.runtime.diagnosis.reason import ABOUT_A_TRANSFER, Reason, Strength, with_effect

#: An error with more lines than this after it was logged and survived. Stacks, footers and warnings do not count.
LAST_LINES = 60
#: The same, for a line that only its wording marks as an error.
_LAST_LINES_OF_WORDING = 5
#: How the lines start in which torchrun lists the failed ranks, below its own traceback.
_SUMMARY_LINE = re.compile(r"  |\[|Failures:|Root Cause|\S+ FAILED$")
#: A heading, an indented line or a listed cause belongs to another line.
_DETAIL = re.compile(r"^\s|:$|^[Cc]aused by")
_DEATH = re.compile(r"Segmentation fault|Floating point exception|Illegal instruction|Killed|SIG(SEGV|FPE|ILL|KILL)")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|SignalException")


class OutputTail:
    """The end of one stream, and the errors in it."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self.tracebacks, taken = tracebacks.find(lines)
        summaries = [each for each in self.tracebacks if "ChildFailedError" in each.message]
        #: The numbers of the last lines that are neither noise nor part of a traceback.
        self._significant: list[int] = []
        for number in reversed(range(len(lines))):
            is_listing = summaries and number > summaries[0].end and _SUMMARY_LINE.match(lines[number].text)
            if not (number in taken or is_listing or lines[number].is_noise):
                self._significant.insert(0, number)
                if len(self._significant) > LAST_LINES:
                    break
        oldest = self._significant[0] if len(self._significant) > LAST_LINES else 0
        self._progress = [
            number for number in range(oldest, len(lines)) if number not in taken and lines[number].shows_progress
        ]
        recent = [each for each in self.tracebacks if each.end >= oldest]
        self.reasons = sorted([*recent, *reports.find(lines, self._significant)], key=lambda each: each.end)
        errors = {number for each in self.reasons for number in (each.start, each.end)}
        others = [number for number in self._significant if number not in errors]
        whole = [number for number in others if not _DETAIL.search(lines[number].text)]
        #: The numbers of the significant lines that are no error, and if possible no detail.
        self._plain = whole if whole or self.reasons else others

    def best(self) -> Reason | None:
        """Return the last error, or the earlier one that it follows from."""
        reasons = [each for each in self.reasons if not self._has_much_output_after(each)]
        if not reasons:
            return None
        chosen = reasons.pop()
        for earlier in reversed(reasons):
            # After an exception, the peers may work on for a moment, and the clean-up may complain.
            is_aftermath = not chosen.is_cause or (chosen.strength == Strength.WORDING and not earlier.signature)
            lingered = earlier.strength == Strength.TRACEBACK and is_aftermath and not earlier.is_survivable
            if self.went_on(earlier, until=chosen.start) and not lingered:
                break
            chosen = choose(earlier, chosen)
        plain_line = self.last_plain_line(before=chosen.start) if chosen.is_summary else None
        return with_effect(plain_line, chosen) if plain_line and not plain_line.line.shows_progress else chosen

    def went_on(self, reason: Reason, until: int | None = None) -> bool:
        """Return whether the process that printed an error went on working."""
        if reason.line.rank and reason.strength == Strength.TRACEBACK:
            return False
        later = (self.lines[number] for number in self._progress if reason.end < number <= (until or len(self.lines)))
        return any(line.source == reason.line.source for line in later)

    def last_plain_line(self, after: int = -1, before: int | None = None) -> Reason | None:
        """Return the last line between two others that is neither noise, nor a detail, nor an error."""
        numbers = [number for number in self._plain if after < number and (before is None or number < before)]
        if not numbers:
            return None
        line = self.lines[numbers[-1]]
        return Reason(line.text.strip(), Strength.WORDING, line, numbers[-1])

    def _has_much_output_after(self, reason: Reason) -> bool:
        if reason.traceback or (reason.strength > Strength.WORDING and not reason.is_survivable):
            return False
        others = sum(number > reason.end for number in self._plain)
        return others > (0 if reason.is_survivable else _LAST_LINES_OF_WORDING)


def _is_crash(reason: Reason) -> bool:
    """Return whether an error ended a program, and has nothing to do with the network or the file system."""
    is_fatal = (reason.is_cause and reason.strength == Strength.TRACEBACK) or _DEATH.search(reason.message)
    return bool(is_fatal and reason.kind == "application" and not ABOUT_A_TRANSFER.search(reason.evidence))


def _was_survived(earlier: Reason, later: Reason) -> bool:
    """Return whether a fault that programs often survive does not account for the effect that came after it."""
    if "NCCL WARN Call to ibv_open_device" in earlier.evidence:  # NCCL goes on without the card, or raises at once.
        return not (later.is_summary or "NCCL error" in later.evidence)
    if earlier.kind != "transient" or earlier.is_secondary or _LAUNCHERS_OWN.search(later.message):
        return False
    return bool(_DEATH.search(later.message) or (later.is_secondary and not earlier.traceback))


def choose(earlier: Reason, later: Reason) -> Reason:
    """Return the better cause of two errors between which the program did no work."""
    if later.is_cause:
        if later.kind == "transient" and _is_crash(earlier):
            return with_effect(earlier, later)  # The clean-up met the passing fault.
        if not earlier.is_cause:
            return later
        if reports.COMPILER_ERROR.match(earlier.message) and later.strength < Strength.TRACEBACK:
            return earlier
        # C++ aborts in the clean-up after an exception.
        is_cleanup = later.line.text.startswith("terminate called") and earlier.strength == Strength.TRACEBACK
        is_surer = earlier.strength > later.strength and not earlier.is_survivable
        return earlier if is_cleanup or is_surer else later
    if _was_survived(earlier, later):
        return later
    if later.is_summary:
        if _LAUNCHERS_OWN.search(later.message):
            return earlier
        if earlier.is_cause:
            return with_effect(earlier, later)  # It says which command failed.
        return later if earlier.is_summary and later.traceback else earlier
    if later.is_secondary:
        is_known = earlier.signature and (not earlier.is_secondary or earlier.kind == "transient" != later.kind)
        is_fuller = earlier.is_secondary and earlier.kind == later.kind and earlier.strength >= later.strength
        return earlier if is_known or is_fuller or (earlier.is_cause and earlier.traceback) else later
    if earlier.is_secondary or (earlier.is_cause and (earlier.signature or earlier.traceback or not later.traceback)):
        return with_effect(earlier, later)
    return earlier if earlier.strength > later.strength and not earlier.is_summary else later
