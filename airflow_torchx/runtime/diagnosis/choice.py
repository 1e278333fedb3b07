"""Choosing, among the errors at the end of a stream, the one that ended the program."""

from __future__ import annotations

import re

from airflow_torchx.runtime.diagnosis import reports, tracebacks
from airflow_torchx.runtime.diagnosis.lines import Line
from airflow_torchx.runtime.diagnosis.reason import Reason, Strength

#: An error with more lines than this after it was logged and survived. Stacks, footers and warnings do not count.
LAST_LINES = 60
#: The same, for a line that only its wording marks as an error.
_LAST_LINES_OF_WORDING = 5
#: How the lines start in which torchrun lists the failed ranks, below its own traceback.
_SUMMARY_LINES = ("  ", "[", "Failures:", "Root Cause")
_LAUNCHERS_OWN = re.compile(r"ChildFailedError|SignalException")


class Ending:
    """The end of one stream, and the errors in it."""

    def __init__(self, lines: list[Line]) -> None:
        self.lines = lines
        self.tracebacks, taken = tracebacks.find(lines)
        summaries = [each for each in self.tracebacks if "ChildFailedError" in each.message]
        self._told: list[int] = []
        for number in reversed(range(len(lines))):
            is_listing = summaries and number > summaries[0].end and lines[number].text.startswith(_SUMMARY_LINES)
            if not (number in taken or is_listing or lines[number].is_noise):
                self._told.insert(0, number)
                if len(self._told) > LAST_LINES:
                    break
        oldest = self._told[0] if len(self._told) > LAST_LINES else 0
        self._progress = [
            number for number in range(oldest, len(lines)) if number not in taken and lines[number].shows_progress
        ]
        recent = [each for each in self.tracebacks if each.end >= oldest]
        self.reasons = sorted([*recent, *reports.find(lines, self._told)], key=lambda each: each.end)

    def best(self) -> Reason | None:
        """Return the last error, or the earlier one that it follows from."""
        reasons = [each for each in self.reasons if not self._is_buried(each)]
        if not reasons:
            return None
        chosen = reasons.pop()
        for earlier in reversed(reasons):
            # The peers of a process that has raised may work on for a moment.
            lingered = earlier.strength == Strength.TRACEBACK and not (chosen.is_cause or earlier.is_survivable)
            if self.went_on(earlier, until=chosen.start) and not lingered:
                break
            chosen = choose(earlier, chosen)
        return chosen

    def went_on(self, reason: Reason, until: int | None = None) -> bool:
        """Return whether the process that printed an error went on working."""
        if reason.line.rank and reason.strength == Strength.TRACEBACK:
            return False
        later = (self.lines[number] for number in self._progress if reason.end < number <= (until or len(self.lines)))
        return any(line.source == reason.line.source for line in later)

    @property
    def last_line(self) -> Reason | None:
        """The last line that is not noise, whatever it says."""
        if not self._told:
            return None
        line = self.lines[self._told[-1]]
        return Reason(line.text.strip(), Strength.WORDING, line, self._told[-1])

    def _is_buried(self, reason: Reason) -> bool:
        if reason.traceback or (reason.strength > Strength.WORDING and not reason.is_survivable):
            return False
        ends = {each.end for each in self.reasons} | {each.start for each in self.reasons}
        after = (self.lines[number].text for number in self._told if number > reason.end and number not in ends)
        others = sum(not (text[0].isspace() or text.endswith(":")) for text in after)
        return others > (0 if reason.is_survivable else _LAST_LINES_OF_WORDING)


def choose(earlier: Reason, later: Reason) -> Reason:
    """Return the better cause of two errors between which the program did no work."""
    if later.is_cause:
        if not earlier.is_cause:
            return later
        if reports.COMPILER_ERROR.match(earlier.message) and later.strength < Strength.TRACEBACK:
            return earlier
        # C++ aborts in the clean-up after an exception.
        is_cleanup = later.line.text.startswith("terminate called") and earlier.strength == Strength.TRACEBACK
        is_surer = earlier.strength > later.strength and not earlier.is_survivable
        return earlier if is_cleanup or is_surer else later
    if later.is_summary:
        # An exception that the program raised is worth showing, and one of its launcher is not.
        is_own = later.traceback and earlier.is_cause and not _LAUNCHERS_OWN.search(later.message)
        return _with_effect(earlier, later) if is_own else earlier
    if later.is_echo:
        is_known = earlier.signature and (not earlier.is_echo or earlier.kind == "transient" != later.kind)
        is_fuller = earlier.is_echo and earlier.kind == later.kind and earlier.strength >= later.strength
        return earlier if is_known or is_fuller or (earlier.is_cause and earlier.traceback) else later
    if earlier.is_echo or (earlier.is_cause and (earlier.signature or earlier.traceback or not later.traceback)):
        return _with_effect(earlier, later)
    return earlier if earlier.strength > later.strength and not earlier.is_summary else later


def _with_effect(cause: Reason, effect: Reason) -> Reason:
    both = Reason(f"{cause.message} (then {effect.message})", cause.strength, cause.line, cause.start, effect.end)
    both.evidence, both.traceback = cause.evidence, cause.traceback or effect.traceback
    return both
