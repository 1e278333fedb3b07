"""The checks that a host must pass before replicas start on it. A check that gives no answer passes, with a note."""

from __future__ import annotations

import collections
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypedDict

from airflow_torchx.runtime import macros, processes, record, remote_ops
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.record import Failure, JobFolder, failure
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.text import Redactor, last_line, readable, storable, to_bytes

if TYPE_CHECKING:
    from airflow_torchx.runtime.allocation import Allocation
    from airflow_torchx.runtime.slots import Slot

#: Seconds for the user's lines and for nvidia-smi to answer, and for the scheduler to start a check on another host.
LINES_TIMEOUT, GPU_TIMEOUT, _START_SECONDS = 600, 30, 60
_USERS_CHECK, _GPU_CHECK = 'cfg["node_check"]', "the GPU check"
#: The exit codes with which a shell says that it could not run a command.
_CANNOT_RUN = (126, 127)
#: In a pipeline or a substitution, the exit code is another command's, and only Bash's message tells.
_MISSING_COMMAND = re.compile(r"^node_check: .*: command not found$", re.MULTILINE)
_KEPT_LINES, _MAX_LINE = 200, 64 * 1024
_MAX_MESSAGE, _MAX_OUTPUT = 500, 4000
_GPU_IS_GONE = re.compile(r".*(Unable to determine the device handle|GPU is lost|fallen off the bus).*")
#: nvidia-smi's exit codes for a loose power cable, a fault in a GPU's interrupts, and a GPU that fell off the bus.
_GPU_FAULTS = (8, 10, 15)
_NO_DRIVER = 9
#: Starts the line in which ``main`` prints its report.
_REPORT = "torchx node check: "


class Report(TypedDict):
    """The outcome of a check."""

    error: Failure | None
    #: Why the check gave no answer, for the task log.
    note: str | None


class _Finished(NamedTuple):
    exit_code: int
    output: str


class _NoAnswer(Exception):
    """The check says nothing about the host. The message says why."""


def orders(allocation: Allocation, slots: Sequence[Slot]) -> dict[int, dict[str, Any]]:
    """Return the order for each slot that is to run a check. Most jobs have none."""
    plan = allocation.plan
    if allocation.is_script():
        wanted = plan["node_check"] or (_visible_gpus() and _has_nvidia_smi(plan, slots[0].role))
        return {0: {"gpus": None, "elsewhere": allocation.node_check_commands()}} if wanted else {}
    if plan["node_check"]:
        chosen = list({slot.host: slot for slot in reversed(slots)}.values())
    else:  # A slot may see only its own GPUs, so one cannot speak for its host.
        chosen = [slot for slot in slots if slot.role["gpus"]]
    return {each.number: {"gpus": each.role["gpus"] * allocation.grants_gpus, "elsewhere": []} for each in chosen}


class Checks:
    """Carries out an order in threads, so that the supervisor still hears its leader."""

    def __init__(self, plan: Plan, role: RolePlan, host: str, order: dict[str, Any]) -> None:
        self._plan = plan
        self.reports: list[Report] = []
        threads = [threading.Thread(target=self._check_elsewhere, args=each) for each in order["elsewhere"]]
        here = threading.Thread(target=lambda: self.reports.append(check(plan, role, host, order["gpus"])))
        self._threads = threads or [here]
        for thread in self._threads:
            thread.daemon = True
            thread.start()

    @property
    def done(self) -> bool:
        return not any(thread.is_alive() for thread in self._threads)

    def _check_elsewhere(self, command: list[str], environment: remote_ops.Environment) -> None:
        timeout = LINES_TIMEOUT if self._plan["node_check"] else GPU_TIMEOUT
        done = remote_ops.run(command, "", timeout + _START_SECONDS, environment)
        self.reports += reports_in(done["stdout"])
        if done["code"] != 0:
            why = _message_in(_clean(self._plan, done["stderr"]))
            self.reports.append(Report(error=None, note=f"Some hosts pass unchecked, as {command[0]} failed: {why}"))


def check(plan: Plan, role: RolePlan, host: str, gpus: int | None) -> Report:
    """Run the user's lines if there are any. Otherwise see that so many GPUs are there, or all that were given."""
    lines = plan["node_check"]
    name = _USERS_CHECK if lines else _GPU_CHECK
    try:
        error = _run_lines(plan, role, lines) if lines else _check_gpus(plan, role, gpus)
    except (_NoAnswer, OSError) as why:
        return Report(error=None, note=f"{host} passes unchecked, as {name} could not run: {_clean(plan, str(why))}")
    if error:
        error["message"], error["host"] = f"{name} failed: {error['message'][:_MAX_MESSAGE]}", host
    return Report(error=error, note=None)


def gpu_problem(exit_code: int, output: str, wanted: int, visible: Sequence[str]) -> str | None:
    """Return what is wrong, given the answer of ``nvidia-smi -L`` and the entries of ``CUDA_VISIBLE_DEVICES``."""
    if gone := _GPU_IS_GONE.search(output):
        return gone[0].strip()
    # Slurm also names AMD's GPUs in that variable, and a site's image may have nvidia-smi on every host.
    if exit_code in _GPU_FAULTS or (exit_code == _NO_DRIVER and visible and not os.path.exists("/dev/kfd")):
        return _message_in(output) or f"nvidia-smi exited with code {exit_code}"
    listed = len(re.findall(r"^ *(?:GPU \d+:|MIG .*Device +\d+:)", output, re.MULTILINE))
    if not listed and "No devices were found" not in output:
        raise _NoAnswer(f"nvidia-smi said {_message_in(output) or 'nothing'}")
    if listed < wanted:
        return f"nvidia-smi lists {listed} of the {wanted} GPUs that were asked for"
    # Where cgroups hide the other jobs' GPUs, the numbers that nvidia-smi shows may not be the scheduler's.
    absent = [index for index in visible if index.isdecimal() and int(index) >= listed > len(visible)]
    return f"the job was given GPU {absent[0]}, and nvidia-smi lists only {listed}" if absent else None


def reports_in(output: str) -> list[Report]:
    """Return the reports that ``main`` printed on several hosts."""
    reports = []
    for line in output.splitlines():
        with contextlib.suppress(ValueError):
            reports.append(json.loads(line.partition(_REPORT)[2]))
    return reports


def _run_lines(plan: Plan, role: RolePlan, lines: str) -> Failure | None:
    # A file would hold any secret in the lines, and a command line would show it.
    read_and_run = 'lines=$(cat); bash -n <<<"$lines" || exit 127; set -e; eval "$lines" </dev/null'
    done = _run(plan, role, ["bash", "-c", read_and_run, "node_check"], lines, LINES_TIMEOUT)
    said = _message_in(done.output)
    if done.exit_code in _CANNOT_RUN or done.exit_code < 0:
        raise _NoAnswer(said or f"it ended with code {done.exit_code}")
    if not done.exit_code:
        return None
    if missing := _MISSING_COMMAND.search(done.output):
        raise _NoAnswer(missing[0])
    message = said or f"it exited with code {done.exit_code}"
    return failure("node_failure", message, exit_code=done.exit_code, traceback=done.output[-_MAX_OUTPUT:] or None)


def _check_gpus(plan: Plan, role: RolePlan, gpus: int | None) -> Failure | None:
    wanted = len(_visible_gpus()) if gpus is None else gpus
    if not _has_nvidia_smi(plan, role):  # The host may have another make of GPU.
        return None
    done = _run(plan, role, ["nvidia-smi", "-L"], "", GPU_TIMEOUT)
    if problem := gpu_problem(*done, wanted, _visible_gpus()):
        return failure("node_failure", problem, exit_code=done.exit_code or 1, traceback=done.output[-_MAX_OUTPUT:])
    return None


def _has_nvidia_smi(plan: Plan, role: RolePlan) -> bool:
    return shutil.which("nvidia-smi", path=_environment(plan, role).get("PATH")) is not None


def _visible_gpus() -> list[str]:
    entries = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    return [entry for entry in entries if re.match(r"\d|GPU-|MIG-", entry)]


def _environment(plan: Plan, role: RolePlan) -> dict[str, str]:
    # A container's variables, such as its PATH, are not meant for the host. No macro has its value yet.
    own = {} if role["container"] else role["env"]
    expanded = {name: macros.expand(value, collections.defaultdict(str)) for name, value in own.items()}
    return {**processes.inheritable(), **expanded, **plan["secret_env"]}


def _run(plan: Plan, role: RolePlan, command: list[str], stdin: str, timeout: float) -> _Finished:
    """Run a command, and keep the end of its output. It is never waited for once killed, as a driver may hold it."""
    process = subprocess.Popen(
        command,
        env={to_bytes(name): to_bytes(value) for name, value in _environment(plan, role).items()},
        cwd=starting_folder(plan)[0],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    lines: collections.deque[bytes] = collections.deque(maxlen=_KEPT_LINES)
    exchange = threading.Thread(target=_exchange, args=(process, to_bytes(stdin), lines), daemon=True)
    exchange.start()
    try:
        process.wait(timeout)
    except subprocess.TimeoutExpired:
        raise _NoAnswer(f"it gave no answer in {timeout:g} s") from None
    finally:
        with contextlib.suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)
    exchange.join(5)
    return _Finished(process.returncode, _clean(plan, readable(b"".join(lines.copy()))).strip())


def _exchange(process: subprocess.Popen[bytes], stdin: bytes, lines: collections.deque[bytes]) -> None:
    assert process.stdin
    assert process.stdout
    with contextlib.suppress(OSError), process.stdin:
        process.stdin.write(stdin)
    with process.stdout:
        while line := process.stdout.readline(_MAX_LINE):
            lines.append(line)


def _clean(plan: Plan, text: str) -> str:
    return storable(Redactor(plan["secrets"]).text(text))


def _message_in(output: str) -> str:
    return last_line(output).strip()[:_MAX_MESSAGE]


def main(arguments: list[str]) -> int:
    """Check one of a batch script's hosts, on which no supervisor runs. Arguments: FOLDER [HOST]."""
    plan = record.read_plan(JobFolder(arguments[0]))
    host = os.environ["TORCHX_HOST_NAME"] = arguments[1] if arguments[1:] else os.environ["SLURMD_NODENAME"]
    sys.stdout.write(f"{_REPORT}{json.dumps(check(plan, plan['roles'][0], host, None))}\n")
    return 0
