"""Why a replica failed, from its exit code and its last output; and which of several failures came first."""

from __future__ import annotations

import re
import signal
from collections.abc import Iterator, Sequence

from airflow_torchx.node.record import Failure, failure

_MAX_MESSAGE = 2000
_MAX_TRACEBACK = 16_000
#: A traceback with more lines than this after it was logged and survived.
_LAST_WORDS = 60

_RANK_PREFIX = re.compile(r"(?:\[(?:rank|default)\d+\]: ?)*")
_LAUNCHER_SUMMARY = re.compile(r"[\w.]*(ChildFailedError|SignalException|CalledProcessError)\b")
_OUT_OF_MEMORY = re.compile(r"[\w.]*MemoryError\b|.*(CUDA out of memory|DefaultCPUAllocator: can't allocate memory)")
# What a process says when its peer has died.
_ECHO = re.compile(
    r"Connection (closed|reset) by (remote )?peer|Broken pipe|DistNetworkError|DistStoreError|gloo/transport"
    r"|Rendezvous(Connection|Closed)Error|remote process exit|ncclRemoteError|NCCL communicator was aborted"
    r"|Watchdog caught collective operation timeout|SignalException|KeyboardInterrupt"
)


def explain(exit_code: int, stderr: str, stdout: str = "") -> Failure:
    """Describe an exit. A negative code is a signal, and is reported as shells do: 128 plus its number."""
    if exit_code < 0:
        return failure("application", f"killed by {_signal_name(-exit_code)}", exit_code=128 - exit_code)
    traceback = _fatal_traceback(stderr) or _fatal_traceback(stdout)
    if traceback:
        message = _exception_of(traceback)[:_MAX_MESSAGE]
        kind = "out_of_memory" if _OUT_OF_MEMORY.match(message) else "application"
        return failure(kind, message, exit_code=exit_code, traceback="\n".join(traceback)[-_MAX_TRACEBACK:])
    last_line = stderr.strip().rpartition("\n")[2].strip()[-_MAX_MESSAGE:]
    message = f"exited with code {exit_code}" + (f": {last_line}" if last_line else "")
    return failure("application", message, exit_code=exit_code)


def last_traceback(exit_code: int, stderr: str) -> Failure | None:
    """Describe a replica that we stopped, if it had already raised: it may have been slow to exit."""
    error = explain(1, stderr)
    error["exit_code"] = exit_code if exit_code >= 0 else 128 - exit_code
    return error if error["traceback"] and not is_echo(error) else None


def is_echo(error: Failure) -> bool:
    return error["kind"] == "application" and _ECHO.search(error["message"]) is not None


def culprit(failures: Sequence[Failure]) -> Failure:
    """Pick the cause among failures in the order that the leader heard of them. No host's clock is involved."""
    return next((error for error in failures if not is_echo(error)), failures[0])


def _fatal_traceback(output: str) -> list[str] | None:
    lines = output.splitlines()
    found = list(_tracebacks(lines))
    if not found:
        return None
    *earlier, last = (block for _, block in found)
    if not _LAUNCHER_SUMMARY.match(_exception_of(last)):
        return last if len(lines) - found[-1][0] <= _LAST_WORDS else None
    # A launcher only says that a rank failed. The ranks spoke before it, and all but one may be echoes.
    ranks = [block for block in earlier if not _LAUNCHER_SUMMARY.match(_exception_of(block))]
    causes = [block for block in ranks if not _ECHO.search(_exception_of(block))]
    return (causes or ranks or [last])[-1]


def _tracebacks(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each traceback with the number of its last line. Ranks that print at once are told apart by prefix."""
    unfinished: dict[str, list[str]] = {}
    for number, raw in enumerate(lines):
        line = _RANK_PREFIX.sub("", raw, count=1)
        rank = raw[: len(raw) - len(line)].strip()
        if line.endswith("Traceback (most recent call last):"):
            unfinished[rank] = ["Traceback (most recent call last):"]
        elif rank in unfinished and line:
            unfinished[rank].append(line)
            if re.match(r"[A-Za-z_][\w.<>]*(:|$)", line):
                yield number, unfinished.pop(rank)


def _exception_of(traceback: list[str]) -> str:
    return traceback[-1].strip()


def _signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"
