"""Finding why a replica failed, from its exit code and its last output, and which failure caused the others."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from airflow_torchx.runtime.diagnosis import hosts
from airflow_torchx.runtime.diagnosis.choice import LAST_LINES, OutputTail, choose
from airflow_torchx.runtime.diagnosis.lines import LAUNCHER_LOG, Line, shortened, split
from airflow_torchx.runtime.diagnosis.reason import MAX_MESSAGE, Reason, Strength, with_effect
from airflow_torchx.runtime.diagnosis.signatures import signature_of
from airflow_torchx.runtime.record import Failure, failure

# How torchrun and ft_launcher list the ranks that failed.
_RANK_EXIT = re.compile(
    r"(?:rank +: (\d+) \(local_rank: \d+\)\n.*exitcode +: |(\d+): ProcessFailure\(local_rank=\d+, pid=\d+, exitcode=)"
    r"(-?\d+)"
)
_FIRST_EXIT = re.compile(r"failed \(exitcode: (-?\d+)\) local_rank")
_FT_RESTART, _FT_END = "will restart worker group", "Agent's exit code"
_FT_HANG = re.compile(r"\[RankMonServer\d+@[^\]]*:(\d+)\] (Did not get .*)")
_INTERRUPTED = re.compile(r"SignalException|KeyboardInterrupt")
#: The signals that a program brings on itself. Any other comes from outside, whatever the program last printed.
_CRASHES = (signal.SIGABRT, signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP)
#: The exit codes of `timeout`, and of the signals that no passing fault brings about.
_UNRELATED_EXITS = (124, *(128 + each for each in (*_CRASHES, signal.SIGKILL) if each != signal.SIGABRT))


class _Culprit(NamedTuple):
    """The process whose end is to be explained: the replica's own, or a rank below its launcher."""

    exit_code: int
    tail: OutputTail
    rank: str | None = None
    #: The exception that it died of, if a launcher's marks show that.
    raised: Reason | None = None


def explain(
    exit_code: int,
    stderr: str,
    stdout: str = "",
    *,
    has_gpu: bool = True,
    is_script: bool = False,
    stderr_is_old: bool = False,
) -> Failure:
    """Describe an exit. A negative code is a signal.

    :param has_gpu: Whether the job was given a GPU.
    :param is_script: Whether it is a batch script, whose steps run on other hosts too.
    :param stderr_is_old: Whether the program went on for long after it last wrote to stderr.
    """
    stderr, stdout = (output.rpartition(_FT_RESTART)[2] for output in (stderr, stdout))
    errors, printed = OutputTail(split(stderr)), OutputTail(split(stdout))
    if printed.tracebacks and not (errors.tracebacks or _FT_END in stderr) and _has_launcher(stdout):
        stderr, errors, printed = stdout, printed, errors  # As after 2>&1.
    culprit = _find_culprit(exit_code, stderr, errors)
    if not culprit.raised and (hang := _FT_HANG.search(stderr)):
        return failure("stalled", f"rank {hang[1]} hung. {hang[2]}", exit_code=exit_code)
    reason, is_sure = (culprit.raised, True) if culprit.raised else _find_reason(culprit, printed, stderr_is_old)
    error = _describe(culprit, reason)
    known = reason.signature if reason and is_sure else None
    if known and (has_gpu or not known.needs_gpu):
        error["kind"], error["memory"], error["hint"] = known.kind, known.memory, known.hint
    if is_script:
        line = reason.line if reason else Line("")
        start = next((number for number, each in enumerate(errors.lines) if each is line), -LAST_LINES)
        error["host"] = hosts.failed_host(stderr, line.task, culprit.rank or line.rank, start)
    return error


def last_traceback(exit_code: int, stderr: str, *, has_gpu: bool = True) -> Failure | None:
    """Describe a replica that we stopped, if it had already raised: it may have been slow to exit."""
    error = explain(1, stderr, has_gpu=has_gpu)
    error["exit_code"] = shell_exit_code(exit_code)
    # A passing fault may well have been survived.
    return error if error["traceback"] and not is_secondary(error) and error["kind"] != "transient" else None


def shell_exit_code(exit_code: int) -> int:
    """Return an exit code as a shell reports it: 128 plus its number for a signal."""
    return exit_code if exit_code >= 0 else 128 - exit_code


def is_secondary(error: Failure) -> bool:
    """Return whether a failure may be only the effect of a peer's."""
    if error["kind"] not in ("application", "transient"):
        return False
    known = signature_of(error["message"])
    return known.is_secondary if known else _INTERRUPTED.search(error["message"]) is not None


def precedence(error: Failure) -> int:
    """Return a failure's place among those of one incident. Of secondary ones, a fault of the network says most."""
    return 0 if not is_secondary(error) else 1 if error["kind"] == "transient" else 2


def _has_launcher(output: str) -> bool:
    return _FT_END in output or "ChildFailedError" in output or "]: Traceback" in output


def _find_culprit(exit_code: int, output: str, tail: OutputTail) -> _Culprit:
    """Find the rank that failed first. A launcher only lists the failed ranks, and most may be secondary."""
    whole = _Culprit(exit_code, tail)
    found = [each for each in tail.tracebacks if each in tail.reasons or each.line.rank]
    is_ft = any(_FT_END in line.text for line in tail.lines[-LAST_LINES:])
    if not is_ft and not (found and found[-1] in tail.reasons and (found[-1].line.rank or not found[-1].is_cause)):
        return whole
    # A launcher may have restarted the ranks after a passing fault.
    causes = (each for each in found if each.line.rank and each.is_cause)
    raised = min(causes, key=lambda each: each.kind == "transient", default=None)
    if raised:
        return whole._replace(raised=raised)

    exits = {match[1] or match[2]: int(match[3]) for match in _RANK_EXIT.finditer(output)}
    secondary = {each.line.rank for each in found if not (each.is_cause or each.is_summary)}
    silent = [rank for rank, code in exits.items() if code != -signal.SIGTERM and rank not in secondary]
    # The launcher kills the ranks that outlast its SIGTERM.
    first_codes = _FIRST_EXIT.findall(output)
    rank = min(silent, key=lambda rank: (str(exits[rank]) not in first_codes, int(rank)), default=None)
    # The traceback that a rank dies of has its mark, if any has. ft_launcher logs tracebacks that it survives.
    has_marks = is_ft or any(each.line.rank for each in found)
    unmarked = [each for each in tail.tracebacks if not each.line.rank]
    if not rank or (exits[rank] == 1 and not is_ft and any(each in found and not each.is_summary for each in unmarked)):
        return whole
    lines = tail.lines
    noticed = next((number for number, line in enumerate(lines) if _FIRST_EXIT.search(line.text)), len(lines))
    survived = {number for each in unmarked if has_marks for number in range(each.start, each.end + 1)}
    own = [
        line
        for number, line in enumerate(lines[:noticed])
        if line.rank == rank or not (line.rank or number in survived or LAUNCHER_LOG.match(line.text))
    ]
    return _Culprit(exits[rank], OutputTail(own), rank)


def _find_reason(culprit: _Culprit, printed: OutputTail, stderr_is_old: bool) -> tuple[Reason | None, bool]:
    """Return the best error in stderr and stdout, and whether the program surely died of it."""
    errors, exit_code = culprit.tail, culprit.exit_code
    reason, other = errors.best(), printed.best()
    went_on = bool(reason and (stderr_is_old or errors.went_on(reason)))
    if reason and went_on and (exit_code < 0 or not reason.traceback):
        reason, went_on = None, False
    plain_line = errors.last_plain_line(after=reason.end if reason else -1)
    if other and not printed.went_on(other) and not (reason and other.is_summary):
        if not reason or (went_on and other.is_cause):
            reason, went_on = other, False
        else:
            reason = choose(other, reason)
    if exit_code < 0 and -exit_code not in _CRASHES:
        is_last_output = reason and reason.strength > Strength.WORDING and not (reason.is_secondary or plain_line)
        return (reason, reason.kind == "out_of_memory") if reason and is_last_output else (None, False)
    if not reason:
        is_abort = exit_code == -signal.SIGABRT and plain_line and not (stderr_is_old or plain_line.line.shows_progress)
        return plain_line if exit_code >= 0 or is_abort else None, False
    # A script may show the state of the host, with dmesg or nvidia-smi, whatever becomes of its program.
    is_shown = reason.kind == "node_failure" and reason.strength == Strength.WORDING and reason.start == reason.end
    if is_shown and reason is other:
        plain_line = plain_line or printed.last_plain_line(after=reason.end)
    # The program may have survived the fault, and ended for the reason that it gave afterwards.
    may_survive = reason.is_survivable and not (reason.is_secondary or (reason.line.rank and reason.traceback))
    if plain_line and (is_shown or may_survive):
        return with_effect(reason, plain_line), False
    # In a Python thread, it ends only that thread.
    is_in_thread = (
        reason.strength == Strength.REPORT and _has_python_traceback(reason) and reason.evidence == reason.message
    )
    died_otherwise = went_on or is_in_thread or shell_exit_code(exit_code) in _UNRELATED_EXITS
    return reason, not (died_otherwise and reason.is_survivable)


def _has_python_traceback(reason: Reason) -> bool:
    return bool(reason.traceback and reason.traceback.startswith("Traceback"))


def _describe(culprit: _Culprit, reason: Reason | None) -> Failure:
    code = culprit.exit_code
    message = f"killed by {_signal_name(-code)}" if code < 0 else f"exited with code {code}"
    if culprit.rank:
        message = f"rank {culprit.rank} {'was ' * (code < 0)}{message}"
    if reason:
        # An exception is the usual way for a program to end, and its exit code adds nothing.
        message = reason.message if code >= 0 and _has_python_traceback(reason) else f"{message}: {reason.message}"
    message, traceback = shortened(message, MAX_MESSAGE), reason.traceback if reason else None
    return failure("application", message, exit_code=shell_exit_code(code), traceback=traceback)


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
