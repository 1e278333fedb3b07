"""Finding why a replica failed, from its exit code and its last output, and which failure caused the others."""

from __future__ import annotations

import re
import signal
from collections.abc import Sequence

from airflow_torchx.runtime.diagnosis.signatures import signature_of
from airflow_torchx.runtime.record import Failure, failure

_MAX_MESSAGE = 2000
_MAX_TRACEBACK = 16_000
#: Of a traceback's characters, those that may come after the exception's first line.
_MAX_REST = 4000
#: A traceback with more lines than this after it was logged and survived.
_LAST_LINES = 60

_HEADER, _GROUP_MEMBER = "Traceback (most recent call last):", "    | "
# The labels of srun and of torchrun's --tee, and the mark on the traceback that a rank dies of.
_PREFIX = re.compile(r"(?: *\d+: (?=.))?(?:\[default\d+\]: ?)?(?:\[rank(\d+)\]: ?)*(?:  \| )?")
_LAUNCHER_SUMMARY = re.compile(r"[\w.]*(ChildFailedError|SignalException|CalledProcessError)\b")
# How torchrun and ft_launcher list the ranks that failed.
_RANK_EXIT = re.compile(
    r"(?:rank +: (\d+) \(local_rank: \d+\)\n.*exitcode +: |(\d+): ProcessFailure\(local_rank=\d+, pid=\d+, exitcode=)"
    r"(-?\d+)"
)
_FIRST_EXIT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank")
_LAUNCHER_LOG = re.compile(r"[IWE]\d{4} [\d:.]+ |\[[\d :,-]+\] \[[A-Z]+\] |\*{10}|Setting OMP_NUM_THREADS")
# What torch's C++ and srun print below a traceback.
_OTHER_LOG = re.compile(r"\[[IWE]\d*[ \]]|srun: ")
_FT_RESTART, _FT_END = "will restart worker group", "Agent's exit code"
_FT_HANG = re.compile(r"\[RankMonServer\d+@[^\]]*:(\d+)\] (Did not get .*)")
# Secondary errors, which a process raises because a peer has died.
_SECONDARY = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|DistStoreError|gloo/transport"
    r"|Rendezvous(Connection|Closed|GracefulExit)Error|remote process exit|ncclRemoteError"
    r"|NCCL communicator was aborted|Watchdog caught collective operation timeout|SignalException|KeyboardInterrupt"
)


class _Traceback:
    def __init__(self, lines: list[str], end: int, rank: str | None) -> None:
        #: Up to the exception's first line, and what followed that. Nothing marks where a message ends.
        self.lines = lines
        self.rest: list[str] = []
        #: The number of the last line in the output that is surely its own.
        self.end = end
        #: The rank that died of it, if its prefix names one.
        self.rank = rank

    @property
    def exception(self) -> str:
        """The exception's first line, and the next if the first ends in a colon."""
        first = self.lines[-1].strip()
        continues = first.endswith(":") and not self.is_summary
        following = next(filter(str.strip, self.rest), "") if continues else ""
        return f"{first} {following.strip()}".rstrip()

    @property
    def is_summary(self) -> bool:
        return _LAUNCHER_SUMMARY.match(self.lines[-1]) is not None

    @property
    def is_cause(self) -> bool:
        return not (self.is_summary or _SECONDARY.search(self.exception))

    def as_failure(self, exit_code: int) -> Failure:
        message = self.exception[:_MAX_MESSAGE]
        known = signature_of(message)
        text = "\n".join([*self.lines, "\n".join(self.rest)[:_MAX_REST]]).rstrip()
        kind, memory, hint = (known.kind, known.memory, known.hint) if known else ("application", None, None)
        return failure(kind, message, exit_code=exit_code, traceback=text[-_MAX_TRACEBACK:], memory=memory, hint=hint)


def explain(exit_code: int, stderr: str, stdout: str = "") -> Failure:
    """Describe an exit. A negative code is a signal."""
    if exit_code < 0:
        return _from_exit_code(exit_code)
    return (
        _from_output(exit_code, stderr)
        or _from_output(exit_code, stdout)
        or _from_exit_code(exit_code, stderr.splitlines())
    )


def last_traceback(exit_code: int, stderr: str) -> Failure | None:
    """Describe a replica that we stopped, if it had already raised: it may have been slow to exit."""
    error = explain(1, stderr)
    error["exit_code"] = shell_exit_code(exit_code)
    return error if error["traceback"] and not is_secondary(error) else None


def shell_exit_code(exit_code: int) -> int:
    """Return an exit code as a shell reports it: 128 plus its number for a signal."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def is_secondary(error: Failure) -> bool:
    """Return whether a failure is only the effect of a peer's."""
    return error["kind"] == "application" and _SECONDARY.search(error["message"]) is not None


def _from_output(exit_code: int, output: str) -> Failure | None:
    output = output.rpartition(_FT_RESTART)[2]
    lines = output.splitlines()
    found = _tracebacks(lines)
    if any(_FT_END in line for line in lines[-_LAST_LINES:]):
        # ft_launcher logs tracebacks that it survives.
        return _from_ranks(exit_code, lines, [each for each in found if each.rank])
    if not found:
        return None
    last = found[-1]
    # A launcher's summary goes on below its traceback, for some lines a rank.
    if not last.is_summary and len(lines) - last.end > _LAST_LINES:
        return None
    if last.is_cause and not last.rank:
        return last.as_failure(exit_code)
    return _from_ranks(exit_code, lines, found) or last.as_failure(exit_code)


def _from_ranks(exit_code: int, lines: list[str], found: list[_Traceback]) -> Failure | None:
    """Describe the rank that failed first. The launcher only lists the failed ranks, and most may be secondary."""
    raised = {each.rank: each for each in found if each.rank and each.is_cause}
    if raised:
        return next(iter(raised.values())).as_failure(exit_code)
    text = "\n".join(lines)
    if hang := _FT_HANG.search(text):
        return failure("stalled", f"rank {hang[1]} hung. {hang[2]}", exit_code=exit_code)

    noticed = next((number for number, line in enumerate(lines) if _FIRST_EXIT.search(line)), len(lines))
    unmarked = [each for each in found if each.is_cause and each.end >= noticed - _LAST_LINES]
    secondary = [each for each in found if not (each.is_cause or each.is_summary)]
    exits = {match[1] or match[2]: int(match[3]) for match in _RANK_EXIT.finditer(text)}
    secondary_ranks = {each.rank for each in secondary}
    silent = [rank for rank, code in exits.items() if code != -signal.SIGTERM and rank not in secondary_ranks]
    # The launcher kills the ranks that outlast its SIGTERM.
    rank = min(silent, key=lambda rank: (str(exits[rank]) not in _FIRST_EXIT.findall(text), int(rank)), default=None)
    if rank and (exits[rank] != 1 or not (unmarked or None in secondary_ranks)):
        own = [
            line for line in lines[:noticed] if not _LAUNCHER_LOG.match(line) and _split_prefix(line)[0] in (None, rank)
        ]
        error = _from_exit_code(exits[rank], own)
        error["message"] = f"rank {rank} {'was ' * (exits[rank] < 0)}{error['message']}"
        return error
    candidates = unmarked or secondary
    return candidates[-1].as_failure(exit_code) if candidates else None


def _from_exit_code(exit_code: int, lines: Sequence[str] = ()) -> Failure:
    texts = [_split_prefix(line)[1].strip() for line in lines[-_LAST_LINES:] if line.strip()]
    if exit_code < 0:
        # NCCL aborts a rank whose peer is gone.
        texts = [line for line in texts if exit_code == -signal.SIGABRT and _SECONDARY.search(line)]
        what, exit_code = f"killed by {_signal_name(-exit_code)}", shell_exit_code(exit_code)
    else:
        what = f"exited with code {exit_code}"
    return failure("application", f"{what}: {texts[-1][-_MAX_MESSAGE:]}" if texts else what, exit_code=exit_code)


def _tracebacks(lines: list[str]) -> list[_Traceback]:
    """Return the tracebacks in the output. Interleaved ones are separated by their lines' prefixes."""
    found = []
    unfinished: dict[str, list[str]] = {}
    continuing: dict[str, _Traceback] = {}
    for number, raw in enumerate(lines):
        rank, line = _split_prefix(raw)
        source = raw[: len(raw) - len(line)].strip(" |")
        if line.endswith(_HEADER) and not line.startswith(_GROUP_MEMBER):
            unfinished[source] = [_HEADER]
            continuing.pop(source, None)
        elif source in unfinished and line:
            unfinished[source].append(line)
            if re.match(r"[A-Za-z_][\w.<>]*(:|$)", line):
                continuing[source] = _Traceback(unfinished.pop(source), number, rank)
                found.append(continuing[source])
        elif _LAUNCHER_LOG.match(line) or _OTHER_LOG.match(line):
            continuing.pop(source, None)
        elif source in continuing:
            above = continuing[source]
            above.rest.append(line)
            if line[:1].isspace() and above.end == number - 1:
                above.end = number
    return found


def _split_prefix(line: str) -> tuple[str | None, str]:
    """Return the rank that a line is marked with, and the line without its prefix."""
    prefix = _PREFIX.match(line)
    return (prefix[1], line[prefix.end() :]) if prefix else (None, line)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
