"""The user's program and all that it starts."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess

from airflow_torchx.runtime import processes
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.processes import Process
from airflow_torchx.runtime.replica.launch import Launch, inherited_variables
from airflow_torchx.runtime.text import to_bytes

_GUARD_MARK = "TORCHX_GUARD"


class CannotStart(Exception):
    """The program cannot be started. The exit code is the one that a shell would give."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(message)
        self.exit_code = exit_code


class Guard:
    """A fork that kills the program if the supervisor is killed. No scheduler does so while the job goes on.

    It holds the link to the leader open, so no spare starts before it has finished.
    """

    def __init__(self) -> None:
        #: The variable that marks the program's processes, which may have left their parents and sessions.
        self.mark = {_GUARD_MARK: os.urandom(8).hex()}
        waiting, lifeline = os.pipe()
        self._lifeline = open(lifeline, "wb")  # noqa: SIM115 - it stays open until `dismiss`, or our death.
        # In the fork they stay blocked, or each would reach the supervisor's loop a second time.
        unblocked = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self.pid = os.fork()
            if not self.pid:
                self._kill_after_supervisor(waiting)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, unblocked)
            os.close(waiting)

    def dismiss(self) -> None:
        self._lifeline.close()

    def _kill_after_supervisor(self, waiting: int) -> None:
        try:
            self._lifeline.close()
            os.setsid()
            os.read(waiting, 1)
            processes.kill_marked(_GUARD_MARK, self.mark[_GUARD_MARK])
        finally:
            os._exit(0)


class Program:
    """A command, run with no shell. Every descendant of the supervisor, except the guard, counts as part of it."""

    _guard: Guard | None = None

    def __init__(self, launch: Launch, plan: Plan, role: RolePlan, stdout: int, stderr: int) -> None:
        if not os.path.isdir(launch.cwd):
            raise CannotStart(f"workdir={launch.cwd!r} is not a folder on this host; create it, or use workspace", 1)
        env = {**inherited_variables(plan, role, launch.folder), "PWD": launch.cwd, **launch.env}
        executable = _find_executable(launch.command[0], launch.cwd, env.get("PATH", os.defpath), plan["prepend_cwd"])
        if role["seats"] > role["quorum"]:
            self._guard = Guard()
            env.update(self._guard.mark)
        try:
            self._spawn([executable, *launch.command[1:]], env, launch.cwd, plan, (subprocess.DEVNULL, stdout, stderr))
        except OSError as error:
            self._dismiss_guard()
            remedy = "check its #! line, or make its interpreter the entrypoint"
            raise CannotStart(f"cannot run {launch.command[0]!r} ({error.strerror}); {remedy}", 126) from None

    @property
    def pid(self) -> int:
        """The first process's id, which is also its session's."""
        return self._process.pid

    @property
    def exit_code(self) -> int | None:
        """The first process's exit code, negative for a signal. Its descendants may outlive it."""
        return self._process.returncode

    def reap(self) -> None:
        code = processes.reap().get(self._process.pid)
        if code is not None:
            self._process.returncode = code

    def family(self) -> list[Process]:
        """Return the program's live processes, parents first."""
        return [each for each in processes.descendants() if not (self._guard and each.pid == self._guard.pid)]

    def terminate(self) -> None:
        """Send SIGTERM once to the topmost processes. A launcher passes it on, and a trainer may need its children."""
        self._send_sigterm(self.family())

    def forward(self, number: int) -> None:
        if self.exit_code is None:
            os.kill(self._process.pid, number)

    def kill(self) -> None:
        processes.kill_descendants()
        with contextlib.suppress(OSError):  # Where orphans cannot be adopted, they are still in the group.
            os.killpg(self._process.pid, signal.SIGKILL)
        self._dismiss_guard()

    def _dismiss_guard(self) -> None:
        if self._guard:
            self._guard.dismiss()

    def _spawn(self, command: list[str], env: dict[str, str], cwd: str, plan: Plan, streams: tuple[int, ...]) -> None:
        ignored = ignored_signals(plan)
        self._process = subprocess.Popen(
            [to_bytes(part) for part in command],
            env={to_bytes(name): to_bytes(value) for name, value in env.items()},
            cwd=cwd,
            stdin=streams[0],
            stdout=streams[1],
            stderr=streams[2],
            pass_fds=_mpi_descriptors(),
            start_new_session=True,
            preexec_fn=(lambda: [signal.signal(number, signal.SIG_IGN) for number in ignored]) if ignored else None,
        )
        self._signalled: set[int] = set()

    def _send_sigterm(self, family: list[Process]) -> None:
        # What a process starts after its SIGTERM, as a shell's trap does, is part of its cleaning up.
        spared = set(self._signalled)
        for each in family:
            if each.parent in spared:
                spared.add(each.pid)
        targets = processes.topmost_unwrapped([each for each in family if each.pid not in spared])
        self._signalled.update(each.pid for each in targets)
        processes.send(targets, signal.SIGTERM)


def start(launch: Launch, plan: Plan, role: RolePlan, stdout: int, stderr: int) -> Program:
    if not role["container"]:
        return Program(launch, plan, role, stdout, stderr)
    from airflow_torchx.runtime.containers.program import ContainerProgram

    return ContainerProgram(launch, plan, role, stdout, stderr)


def ignored_signals(plan: Plan) -> list[signal.Signals]:
    """Return the signals that the scheduler sends to every process, and that only the supervisor should act on."""
    return [signal.Signals[name] for name in plan["scheduler"].get("ignored_signals", ())]


def _find_executable(program: str, cwd: str, path: str, prefer_cwd: bool) -> str:
    folders = path.split(os.pathsep)
    folders = [""] if os.sep in program else ["", *folders] if prefer_cwd else [*folders, ""]
    files = [file for file in (os.path.join(cwd, folder, program) for folder in folders) if os.path.isfile(file)]
    for file in files:
        if os.access(file, os.X_OK):
            return file
    if files:
        raise CannotStart(f"{program!r} is not executable; chmod +x it, or make its interpreter the entrypoint", 126)
    raise CannotStart(f'{program!r} was not found on PATH or in {cwd}; install it, or load it in cfg["setup"]', 127)


def _mpi_descriptors() -> list[int]:
    """Return the socket on which an MPI library talks to ``srun --mpi=pmi2``, if there is one."""
    with contextlib.suppress(KeyError, ValueError, OSError):
        descriptor = int(os.environ["PMI_FD"])
        if os.get_inheritable(descriptor):  # Otherwise the variable is stale, and the descriptor is one of ours.
            return [descriptor]
    return []
