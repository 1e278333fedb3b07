"""Python's tracebacks in a program's output: interleaved, chained, nested or drawn by rich."""

from __future__ import annotations

import re

from airflow_torchx.runtime.diagnosis.lines import HEADER, LAUNCHER_LOG, Line
from airflow_torchx.runtime.diagnosis.reason import ABOUT_A_TRANSFER, BUG_EXCEPTION, Reason, Strength, chained
from airflow_torchx.runtime.diagnosis.signatures import signature_of

_MAX_TRACEBACK = 16_000
#: Of a traceback's characters, those that may come after the exception's first line.
_MAX_REST = 4000

_GROUP_MEMBER = "    | "
_EXCEPTION = re.compile(r"[A-Za-z_][\w.<>]*(\(\w+\))?(:|$)")
_NAMED_ERROR = re.compile(r"[ |]*([\w.]*(Error|Exception)\b(: .*|\(.*)?)$")
# What torch's C++ and srun print below a traceback.
_OTHER_LOG = re.compile(r"\[[IWE]\d*[ \]]|srun: |terminate called ")
# The lines above a header that say what the traceback is.
_IGNORED = re.compile(r"Exception ignored |Error in atexit|--- Logging error|Error in sys\.excepthook")
_IN_THREAD = re.compile(r"Exception in thread ")
_CAUSED, _HANDLING = "The above exception was the direct cause", "During handling of the above exception"
# Their messages hold another process's exception.
_WRAPPER = re.compile(r"[\w.]*(RayTaskError|ActorDiedError|RayActorError)|Exception: Caught")


class _Traceback:
    def __init__(self, start: int, above: str, previous: _Traceback | None) -> None:
        self.start = self.end = start
        #: Up to the exception's first line, and what followed that. Nothing marks where a message ends.
        self.lines = [f"{HEADER}:"]
        self.rest: list[str] = []
        self.is_finished = self.is_closed = self.is_superseded = False
        self.handles = above.startswith(_HANDLING)
        self.cause = previous if self.handles or above.startswith(_CAUSED) else None
        if self.cause:
            self.cause.is_superseded = True
        self.root: _Traceback = self.cause.root if self.cause else self
        #: The line above its header.
        self.above = above

    def add(self, number: int, text: str) -> None:
        if not self.is_finished:
            if text:
                self.lines.append(text)
                self.is_finished, self.end = bool(_EXCEPTION.match(text)), number
        elif LAUNCHER_LOG.match(text) or _OTHER_LOG.match(text):
            self.is_closed = True
        elif not self.is_closed:
            self.rest.append(text)
            if text[:1].isspace() and self.end == number - 1:
                self.end = number

    @property
    def exception(self) -> str:
        """The exception's first line, with the line below that says more, if the first says too little."""
        first = self.lines[-1].strip()
        rest = [line.strip() for line in self.rest[:200] if line.strip()]
        if "ChildFailedError" in first or not rest:
            return first
        if _WRAPPER.match(first):
            inner = [match[1] for match in map(_NAMED_ERROR.match, rest) if match]
            return inner[-1] if inner else first
        if "Last error:" in rest[:-1]:  # NCCL's.
            return f"{first} {rest[rest.index('Last error:') + 1]}"
        if "NCCL error" in first:
            known = [line for line in rest[:3] if (row := signature_of(line)) and not row.is_secondary]
            return " ".join([first, *known[-1:]])
        if "Graph execution error" in first:  # TensorFlow's, in which the line above the node's name has the error.
            nodes = [number for number, line in enumerate(rest) if line.startswith("[[")]
            return f"{first} {rest[nodes[0] - 1]}" if nodes else first
        return f"{first} {rest[0]}" if first.endswith((":", "root error(s) found.")) else first

    def as_reason(self, line: Line) -> Reason:
        chain = [self]
        while chain[0].cause:
            chain.insert(0, chain[0].cause)
        *causes, outer = [each.exception for each in chain]
        known = signature_of(outer)
        if causes and known and known.is_secondary and not signature_of(causes[0]) and self.handles:
            outer, causes = causes[0], []  # The clean-up after an error found the peers gone.
        # Between the root and the end, only a known error is worth its room.
        message = chained(outer, *causes[:1], *[each for each in causes[1:] if signature_of(each)][:1])
        strength = Strength.REPORT if _IN_THREAD.match(self.root.above) else Strength.TRACEBACK
        reason = Reason(message, strength, line, self.root.start, self.end)
        if causes and _is_transient(outer) and _is_bug(causes[0]) and any(each.handles for each in chain):
            reason.evidence = causes[0]  # The clean-up after a bug met a passing fault.
        elif (known and not known.is_secondary) or (self.handles and _is_handlers_own(outer, message)):
            reason.evidence = outer
        texts = [text for each in chain for text in (*each.lines, "\n".join(each.rest)[:_MAX_REST])]
        reason.traceback = "\n".join(texts).rstrip()[-_MAX_TRACEBACK:]
        return reason


def _is_transient(exception: str) -> bool:
    known = signature_of(exception)
    return bool(known and known.kind == "transient")


def _is_handlers_own(exception: str, chain: str) -> bool:
    """Return whether an exception is a bug in a handler, for which the fault that it was handling is not to blame."""
    if BUG_EXCEPTION.match(exception) or exception.startswith("ValueError"):
        return True
    return _is_transient(chain) and not (signature_of(exception) or ABOUT_A_TRANSFER.search(exception))


def _is_bug(exception: str) -> bool:
    """Return whether an exception is no known error, and no usual reason to download something."""
    return not (signature_of(exception) or ABOUT_A_TRANSFER.search(exception) or "NotFoundError" in exception)


def find(lines: list[Line]) -> tuple[list[Reason], set[int]]:
    """Return the exceptions that Python did not ignore, and the numbers of the lines that all tracebacks take up."""
    found: list[_Traceback] = []
    taken = set()
    current: dict[str, _Traceback] = {}
    above: dict[str, str] = {}
    for number, (text, source, _, _) in enumerate(lines):
        previous = current.get(source)
        if text.rstrip(" ─╮:").endswith(HEADER) and not text.startswith(_GROUP_MEMBER):
            finished = previous if previous and previous.is_finished else None
            current[source] = _Traceback(number, above.get(source, ""), finished)
            found.append(current[source])
        elif previous:
            previous.add(number, text)
        is_heading = _IGNORED.match(text) or (_IN_THREAD.match(text) and text.endswith(":"))
        if is_heading or (source in current and current[source].end == number):
            taken.add(number)
        if text.strip(' "'):  # A pool puts the traceback of its worker between quotes.
            above[source] = text
    raised = [
        each for each in found if each.is_finished and not (each.is_superseded or _IGNORED.match(each.root.above))
    ]
    return [each.as_reason(lines[each.start]) for each in raised], taken
