"""A program in a container. The supervisor stays outside, and signals the processes inside directly.

They run as the job's user, but often do not descend from the supervisor, so it finds them by a variable.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess

from airflow_torchx.runtime import atomic_files, processes, remote_ops
from airflow_torchx.runtime.containers import host
from airflow_torchx.runtime.containers.command import ENGINES, command_line
from airflow_torchx.runtime.plan import Plan, RolePlan
from airflow_torchx.runtime.processes import Process
from airflow_torchx.runtime.replica.launch import Launch, exports, read_resource, slurm_overrides
from airflow_torchx.runtime.replica.program import CannotStart, Program, ignored_signals

_MARK = "TORCHX_CONTAINER"
#: Seconds for the runtime to clean up after its container, before it is killed too.
_CLEANUP_SECONDS = 10


class ContainerProgram(Program):
    """A container runtime's command, and the processes in its container."""

    def __init__(self, launch: Launch, plan: Plan, role: RolePlan, stdout: int, stderr: int) -> None:
        assert role["container"]
        container = host.localize(role["container"], launch, plan)
        instance = host.new_instance(container, plan, role)
        self._runtime, self._name = container["runtime"], instance.name
        self._terminating = self._killed = False
        script, variables = f"{launch.folder}/container.sh", f"{launch.folder}/container-env.sh"
        # While this file exists, init.sh keeps the container alive for the processes that are still saving.
        self._hold = f"{launch.folder}/{self._name}.hold"
        env = {**host.inner_variables(container, instance, launch), **slurm_overrides(plan, role)}
        env.update({**launch.env, _MARK: self._name})
        atomic_files.write(script, read_resource("containers/init.sh"))
        # A runtime does not pass on which signals it was started to ignore.
        traps = b"".join(b"trap '' %d\n" % number for number in ignored_signals(plan))
        atomic_files.write(variables, traps + exports(env))
        arguments = [script, variables, self._hold, container["workdir"] or launch.cwd, *launch.command]
        command = command_line(container, instance, arguments)
        if not shutil.which(command[0]):
            remedy = 'put it on the PATH that the job inherits, or choose another cfg["container_runtime"]'
            raise CannotStart(f"{command[0]} was not found on this host; {remedy}", 127)
        outside = host.outer_variables(container, instance, role)
        self._spawn(command, outside, launch.folder, plan, (subprocess.PIPE, stdout, stderr))

    def reap(self) -> None:
        super().reap()
        if self.exit_code is None and (self._terminating or os.path.exists(self._hold)):
            inside = self._container_processes()
            if not inside:
                self._release_hold()
            elif self._terminating and not self._signalled:  # The container was still starting.
                self._terminate(inside)

    def family(self) -> list[Process]:
        return self._container_processes() or ([] if self.exit_code is None else super().family())

    def terminate(self) -> None:
        family = self.family()
        if not family and not self._terminating:  # The image is still being pulled.
            super().forward(signal.SIGTERM)
        self._terminating = True
        self._terminate(family)

    def forward(self, number: int) -> None:
        processes.send(self._container_processes()[:1], number)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._end_container()
        super().kill()

    def _terminate(self, family: list[Process]) -> None:
        if family:
            with contextlib.suppress(OSError):
                atomic_files.write(self._hold, b"")
            self._send_sigterm(family)

    def _release_hold(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._hold)

    def _end_container(self) -> None:
        self._release_hold()
        processes.send(self._container_processes(), signal.SIGKILL)
        if self._process.stdin:
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLEANUP_SECONDS)
        if self._runtime in ENGINES and self.exit_code != 0:  # The container can outlive the engine's client.
            remote_ops.run([self._runtime, "rm", "--force", self._name], "", 60, {})

    def _container_processes(self) -> list[Process]:
        """Return the program and all that it started, parents first. The runtime's own processes are not marked."""
        return processes.with_variable(_MARK, self._name)
