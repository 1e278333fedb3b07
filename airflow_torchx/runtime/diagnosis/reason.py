"""An error that a program printed, which may be why it ended."""

from __future__ import annotations

import enum
import functools
import re

from airflow_torchx.runtime.diagnosis.lines import Line, shortened
from airflow_torchx.runtime.diagnosis.signatures import Signature, signature_of

MAX_MESSAGE = 2000

# A launcher or a script says that something else has failed.
_SUMMARY = re.compile(
    r"ChildFailedError|SignalException|CalledProcessError|Process(Exited|Raised)Exception"
    r"|Error (building|compiling) \w+|Caught \w+ in (DataLoader|replica|pin memory)"
    r"|(?i:(exit(ed)?|return(ed)?|terminated|crashed|failed) (with )?(a )?(non-?zero |error )?(exit|status|code|return)"
    r"|non-zero exit|\b(job|training|run|step|task|command|script|build|execution|process|stage)( \S+)? (has )?failed"
    r"( \(.*\)| on \S+| at .*)?\W*$|\b(see|look|check) .{0,20}(above|the logs?|previous)|giving up|aborting( now)?\W*$"
    r"|^\W*(error\W+)?(aborting|exiting)\b)|Error in rule \w+:|subprocess-exited-with-error|Err` value: Any \{"
    r'|^(cfg\["\w+"\]|SlurmRay\.\w+) failed: '
)
# It says how the program ended, or which call noticed a fault, and leaves the fault itself to an earlier line.
_SYMPTOM = re.compile(
    r"(^|\d |: )(Segmentation fault|Aborted|Killed|Bus error|Illegal instruction|Floating point exception)\b"
    r"|received signal SIG|Caught signal \d|KeyboardInterrupt|BrokenProcessPool|exited unexpectedly|killed by signal"
    r"|NCCL (error|failure)|Call to ibv_get_async_event|Got completion "
    r"|CUDA (unknown error|error: unknown error|driver initialization failed)|No CUDA GPUs are available"
    r"|CU(BLAS|DNN)_STATUS_(NOT_INITIALIZED|EXECUTION_FAILED|INTERNAL_ERROR)|Graph execution error"
    r"|[Ee]ngine core initialization failed"
)
#: These exceptions are a bug, whatever text they quote.
BUG_EXCEPTION = re.compile(
    r"\b(Name|UnboundLocal|Attribute|Type|Key|Index|ModuleNotFound|Assertion|Syntax|ZeroDivision)Error\b"
    r"|ImportError: cannot import name"
)
# What follows one of these is data, source code or a command, or is denied, or is a logger's own trouble.
_QUOTING = re.compile(
    rf"{BUG_EXCEPTION.pattern}|invalid literal|could not convert|NumberFormatException|\bCommand '|^FAILED \S+::"
    r"|error: (identifier|use of undeclared|.\w+. (undeclared|was not declared))"
    r"|\b[Nn]o (uncorrectable|GPU has)|^wandb: "
)
#: The words of an error that is, or that restates, a fault of the network or the file system.
ABOUT_A_TRANSFER = re.compile(
    r"(?i)connect|download|reach|fetch|request|retr(y|ies)|attempts|time(d )?out|http|url|socket|unavailable"
    r"|\b(OS|IO)Error|inline_container|with base 16"  # The last two are torch.save's and http.client's.
)


class Strength(enum.IntEnum):
    """How surely the form of an error shows that the program died of it."""

    #: A line with a word such as "failed".
    WORDING = 1
    #: The form in which a language or a tool reports an error.
    REPORT = 2
    TRACEBACK = 3


class Reason:
    def __init__(self, message: str, strength: Strength, line: Line, start: int, end: int | None = None) -> None:
        self.message, self.strength, self.line = shortened(message, MAX_MESSAGE), strength, line
        #: The numbers of its first line, and of the last that is surely its own.
        self.start, self.end = start, start if end is None else end
        #: The whole report, if it has a stack.
        self.traceback: str | None = None
        #: The part of the message that decides the kind.
        self.evidence = self.message

    @functools.cached_property
    def signature(self) -> Signature | None:
        known = signature_of(self.evidence)
        quoting = _QUOTING.search(self.evidence)
        if known and known.kind != "application" and quoting:
            return signature_of(self.evidence[: quoting.start()])
        return known

    @property
    def kind(self) -> str:
        return self.signature.kind if self.signature else "application"

    @property
    def is_secondary(self) -> bool:
        return bool(self.signature and self.signature.is_secondary)

    @property
    def is_summary(self) -> bool:
        return not self.signature and _SUMMARY.search(self.evidence) is not None

    @property
    def is_cause(self) -> bool:
        """Whether it names a fault, and not just the effect of one."""
        if self.signature:
            return not self.signature.is_secondary
        return not (self.is_summary or _SYMPTOM.search(self.evidence))

    @property
    def is_survivable(self) -> bool:
        """Whether programs often print it and go on."""
        return self.kind == "transient" or "NCCL WARN" in self.evidence or "Warning: " in self.evidence


def with_effect(cause: Reason, effect: Reason) -> Reason:
    """Return an error together with a later one that says what came of it."""
    both = Reason(f"{cause.message}; then {effect.message}", cause.strength, cause.line, cause.start, effect.end)
    both.evidence, both.traceback = cause.evidence, cause.traceback or effect.traceback
    return both


def chained(outer: str, *causes: str) -> str:
    """Return the message of an error that others led to. ``causes`` start with the root."""
    distinct = [cause for cause in dict.fromkeys(causes) if (cause.partition(": ")[2] or cause) not in outer]
    shown = [outer, *reversed(distinct)]
    parts = [shortened(part, MAX_MESSAGE // len(shown) - 20) for part in shown]
    return f"{parts[0]} (caused by {', caused by '.join(parts[1:])})" if distinct else outer
