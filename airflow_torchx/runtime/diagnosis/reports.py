"""The errors in a program's output that are not Python's tracebacks: those of other languages, tools and shells."""

from __future__ import annotations

import re
from collections.abc import Iterator

from airflow_torchx.runtime.diagnosis.lines import Line
from airflow_torchx.runtime.diagnosis.reason import Reason, Strength, chained
from airflow_torchx.runtime.diagnosis.signatures import signature_of

_MAX_STACK = 16_000
#: A compiler's later errors often follow from its first.
COMPILER_ERROR = re.compile(
    r"\S+(:\d+(:\d+)?|\(\d+\)): (fatal |catastrophic )?error\b|error\[E\d+\]|CMake Error|.*: undefined reference to "
)
# The first line of what a runtime prints as it ends the program. A stack may follow.
_CRASH = re.compile(
    r"Exception in thread \"|Unhandled exception\. "  # Java and .NET.
    r"|thread '.*' (\(\d+\) )?(panicked at|has overflowed)"  # Rust.
    r"|panic: |fatal error: "  # Go.
    r"|\s*what\(\): |terminate called after throwing"  # C++.
    r"|ERROR: (LoadError: |\w+(Error|Exception)\b)"  # Julia.
    r"| \*\*\* caught [\w ]+ \*\*\*|==\d+==ERROR: "  # R, and the sanitizers.
    r"|Fortran runtime error|forrtl: severe"
    r"|# +(SIG[A-Z]+ \(0x|Internal Error|There is insufficient memory)"  # The JVM itself.
)
_REPORT = re.compile(
    r"(?:.{0,120}?[\s\[:|])?((ERROR|FATAL|CRITICAL)\b|([Ff]atal )?[Ee]rror( in .*| at .*)? ?:|[Ff]atal:)"
    r"|[\w.$]+(Error|Exception)(: |$)|.*(Assertion .* failed|Check failed: )|F\d{4} |Error (in|locating) "
    r"|GPUassert: |(?i:cuda) (error|failure)"
    # A shell or a tool, with the text of an errno.
    r"|\S+: .*(command not found|No such file or directory|Permission denied|unbound variable|syntax error)"
    r"|double free|(free|malloc|realloc|munmap_chunk)\(\): |corrupted (size|double)|\*\*\* .* \*\*\*: term"  # glibc.
)
_WORDING = re.compile(
    r"(?i)\b(errors?|exception|fatal|fail(s|ed|ure)?|cannot|can't|could ?n[o']t|unable to|invalid|illegal|denied"
    r"|no such|not (found|exist|supported|in struct|set)|missing|undefined|unknown|unrecognized|unexpected|refused"
    r"|abort(ed|ing)?|killed|fault|corrupt\w*|timed out|exceed(s|ed)|out of (range|bounds|memory)|NaN)\b"
)
# A count or a measure, as in "0 errors" and "test error 0.12".
_FIGURE = re.compile(r"(?i)\b(0|no) (errors?|fail\w+)|\b(errors?|failed|failures)\W{1,3}(\d*\.\d+|0\b)|^\|")
_CAUSE = re.compile(r"(?:[Cc]aused by: | ---> |! )(.+)")
_FRAME = re.compile(r"\s+at \S")
# The kernel's kill is the cause, whatever the other processes make of it.
_OOM_KILL = re.compile(r"Detected \d+ oom[-_]kill event")


def find(lines: list[Line], numbers: list[int]) -> Iterator[Reason]:
    """Yield the errors that start at any of the lines with these numbers."""
    last: Reason | None = None
    for number in numbers:
        line = lines[number]
        is_its_cause = last and last.strength > Strength.WORDING and re.match(r"[Cc]aused by|! ", line.text)
        if is_its_cause or (last and number <= last.end and line.source == last.line.source):
            continue
        strength = _strength(line.text)
        if strength:
            last = _read(lines, number, strength)
            yield last


def _strength(text: str) -> Strength | None:
    if _OOM_KILL.search(text):
        return Strength.TRACEBACK
    known = signature_of(text)
    if _FIGURE.search(text) and not known:
        return None
    if _CRASH.match(text) or COMPILER_ERROR.match(text) or _REPORT.match(text):
        return Strength.REPORT
    return Strength.WORDING if known or (_WORDING.search(text) and not text[0].isspace()) else None


def _read(lines: list[Line], start: int, strength: Strength) -> Reason:
    first = lines[start]
    below = [(number, line.text) for number, line in enumerate(lines[start + 1 : start + 400], start + 1) if line.text]
    message, end = first.text.strip(), start
    if below and (message.endswith(":") or below[0][1].lstrip().startswith("what():")):
        end, text = below.pop(0)
        is_cpp = message.startswith("terminate called")
        message = text.strip().replace("what():", "", 1).strip() if is_cpp else f"{message} {text.strip()}"
    texts = [text for _, text in below]
    if "NCCL error" in message and "Last error:" in texts[:3] and texts[-1] != "Last error:":
        end, text = below[texts.index("Last error:") + 1]
        message = f"{message} {text}"
    root = _root_cause(texts) if strength > Strength.WORDING else None
    reason = Reason(chained(message, root) if root else message, strength, first, start, end)
    if _CRASH.match(first.text) or (texts and _FRAME.match(texts[0])):
        reason.traceback = "\n".join(line.text for line in lines[start : start + 400]).rstrip()[:_MAX_STACK]
    return reason


def _root_cause(below: list[str]) -> str | None:
    """Return the last cause that Java, Julia, R or Rust lists under an error."""
    root, is_listing = None, False
    for text in below:
        if cause := _CAUSE.match(text):
            root, is_listing = cause[1], False
        elif text.startswith("Caused by"):
            is_listing = True
        elif not text[0].isspace() and (text.startswith("Stack backtrace") or _strength(text) == Strength.REPORT):
            break
        elif is_listing:
            root = text.strip()
    return root
