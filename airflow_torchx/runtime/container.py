"""A program in a container. The supervisor stays outside, and reaches the processes inside as it would any other.

They run as the job's own user, though often not below the supervisor, so they are known by a variable.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import signal
import subprocess

from airflow_torchx.runtime import container_host, inherited, processes, record, remote_ops
from airflow_torchx.runtime.container_command import ENGINES, command_line
from airflow_torchx.runtime.launch import Launch, exports, shipped
from airflow_torchx.runtime.processes import Process
from airflow_torchx.runtime.program import CannotStart, Program, ignored_signals
from airflow_torchx.runtime.record import Plan, RolePlan

_MARK = "TORCHX_CONTAINER"
#: Seconds for the runtime to clean up after its container, before it is killed too.
_CLEAN_UP = 10


class ContainerProgram(Program):
    def __init__(self, launch: Launch, plan: Plan, role: RolePlan, stdout: int, stderr: int) -> None:
        assert role["container"]
        container = container_host.on_this_host(role["container"], launch, plan)
        instance = container_host.new_instance(container, plan, role)
        self._runtime, self._name = container["runtime"], instance.name
        self._terminating = self._killed = False
        script, variables = f"{launch.folder}/container.sh", f"{launch.folder}/container-env.sh"
        self._hold = f"{launch.folder}/{self._name}.hold"
        env = {**container_host.inner_variables(container, instance, launch), **inherited.slurm_overrides(plan, role)}
        env.update({**launch.env, _MARK: self._name})
        record.write(script, shipped("container.sh"))
        # A runtime does not pass on which signals it was started to ignore.
        traps = b"".join(b"trap '' %d\n" % number for number in ignored_signals(plan))
        record.write(variables, traps + exports(env))
        arguments = [script, variables, self._hold, container["workdir"] or launch.cwd, *launch.command]
        command = command_line(container, instance, arguments)
        if not shutil.which(command[0]):
            remedy = 'put it on the PATH that the job inherits, or choose another cfg["container_runtime"]'
            raise CannotStart(f"{command[0]} was not found on this host; {remedy}", 127)
        outside = container_host.outer_variables(container, instance, role)
        self._spawn(command, outside, launch.folder, plan, (subprocess.PIPE, stdout, stderr))

    def reap(self) -> None:
        super().reap()
        if self.exit_code is None and (self._terminating or os.path.exists(self._hold)):
            inside = self._inside()
            if not inside:
                self._release()
            elif self._terminating and not self._told:  # The container was still starting.
                self._terminate(inside)

    def family(self) -> list[Process]:
        return self._inside() or ([] if self.exit_code is None else super().family())

    def terminate(self) -> None:
        family = self.family()
        if not family and not self._terminating:  # The image is on its way.
            super().forward(signal.SIGTERM)
        self._terminating = True
        self._terminate(family)

    def forward(self, number: int) -> None:
        processes.send(self._inside()[:1], number)

    def kill(self) -> None:
        if not self._killed:
            self._killed = True
            self._end_container()
        super().kill()

    def _terminate(self, family: list[Process]) -> None:
        if family:
            with contextlib.suppress(OSError):
                record.write(self._hold, b"")
            self._send_sigterm(family)

    def _release(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._hold)

    def _end_container(self) -> None:
        self._release()
        processes.send(self._inside(), signal.SIGKILL)
        if self._process.stdin:
            self._process.stdin.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_CLEAN_UP)
        if self._runtime in ENGINES and self.exit_code != 0:  # Its command may have died before it.
            remote_ops.run([self._runtime, "rm", "--force", self._name], "", 60, {})

    def _inside(self) -> list[Process]:
        """Return the program and all that it started, parents first. The runtime's own processes are not marked."""
        return processes.marked(_MARK, self._name)
