"""What the leader needs from a scheduler, inside the job. Each scheduler has a subclass."""

from __future__ import annotations

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from airflow_torchx.runtime import processes, remote_ops
from airflow_torchx.runtime.plan import Plan, slot_roles
from airflow_torchx.runtime.record import Failure, JobFolder
from airflow_torchx.runtime.text import readable
from airflow_torchx.runtime.usage.meter import Allocated

if TYPE_CHECKING:
    from airflow_torchx.runtime.replica_group import ReplicaGroup

LOOPBACK = "127.0.0.1"
#: Seconds of silence after which a host is dead, where the scheduler has no figure. It is Slurm's default.
NODE_TIMEOUT = 300.0

JobState = Literal["running", "ending", "cancelled", "unknown"]


class SentSignals(NamedTuple):
    """The outcome of sending the checkpoint signal."""

    sent: Sequence[str] = ()
    fault: str | None = None
    #: Signals other than those in ``sent`` may have arrived.
    uncertain: bool = False


class Allocation:
    """The hosts that a job was given. By default, every supervisor runs on the leader's own host."""

    #: Whether the scheduler keeps the time limit, and follows its SIGTERM with a SIGKILL. If not, the leader does.
    enforces_limits: ClassVar[bool] = True
    #: Whether a job gets the GPUs that it asks for, so that a host with fewer is at fault.
    grants_gpus: ClassVar[bool] = True
    #: The ``error.kind`` for each signal with which the scheduler ends a job. The job's final state overrules this.
    interruptions: ClassVar[Mapping[str, str]] = {"SIGTERM": "preempted", "SIGINT": "cancelled", "SIGHUP": "lost"}

    def __init__(self, folder: JobFolder, plan: Plan, scheduler_id: str) -> None:
        self.folder, self.plan, self.scheduler_id = folder, plan, scheduler_id
        #: The processes that started the supervisors, such as srun.
        self._launchers: list[subprocess.Popen[bytes]] = []
        self._log_start = 0

    def addresses(self) -> list[str]:
        """Return the names by which supervisors reach the leader. With loopback alone, it listens only there.

        A supervisor tries them in turn, and reads ``$NAME`` from its own environment.
        """
        return [LOOPBACK]

    def allocated(self) -> Allocated:
        """Return what the job was given and how long it waited, as it starts. By default it got what it asked for."""
        roles, queued = slot_roles(self.plan), None
        with contextlib.suppress(OSError):
            if not os.path.exists(self.folder.record):  # Nothing tells when a job was requeued.
                # One file server has dated both files, whatever the clocks of the submitter and of this host say.
                queued = round(max(os.path.getmtime(self.folder.claim) - os.path.getmtime(self.folder.manifest), 0), 2)
        return Allocated(
            cpus=sum(role["cpus"] or 1 for role in roles),
            gpus=sum(role["gpus"] for role in roles),
            memory_mb=max(role["memory_mb"] for role in roles) or None,
            queued_seconds=queued,
        )

    def node_timeout(self) -> float:
        """Return the seconds for which the scheduler lets a host be silent before it calls it dead."""
        return NODE_TIMEOUT

    def peer_address(self, host: str, address: str) -> str:
        """Return how other replicas reach a supervisor, given its host's name and the address that it called from."""
        # Debian resolves a host's own name to loopback, which would send the other hosts to themselves.
        return host if address.startswith(("127.", "::1")) and self.addresses() != [LOOPBACK] else address

    def start_supervisors(self, port: int) -> None:
        """Have a supervisor started for each slot. Do not wait for them."""
        for slot in range(len(slot_roles(self.plan))):
            self.spawn(self.supervisor_command(port, slot))

    def start_failure(self) -> str | None:
        """Return why the supervisors that have not joined yet never will."""
        ended = next((launcher for launcher in self._launchers if launcher.poll() is not None), None)
        return f"the command that starts them exited with code {ended.returncode}" if ended else None

    def is_script(self) -> bool:
        """Return whether the job is a batch script, which has one supervisor however many hosts it has."""
        return False

    def node_check_commands(self) -> list[tuple[list[str], remote_ops.Environment]]:
        """Return the commands that run the node check on all of a batch script's hosts, if it has several."""
        return []

    def update_group(self, group: ReplicaGroup) -> None:
        """Pass on to the group what only the scheduler knows, as notes or reasons to end. It runs twice a second."""

    def ask_to_save(self, name: str) -> SentSignals:
        """Send the checkpoint signal to the job's trainers that run below no supervisor."""
        return SentSignals()

    def watch_for_warning(self) -> None:
        """Watch for a warning signal that reaches no supervisor. It is called repeatedly while one can come."""

    def was_warned(self) -> bool:
        """Return whether ``watch_for_warning`` has seen the warning."""
        return False

    def state(self) -> JobState:
        """Ask the scheduler what is happening to the job."""
        return "unknown"

    def confirms_running(self) -> bool:
        """Return False if the scheduler does not answer, or has ended the job. Either may mean that we are cut off."""
        return True

    def is_being_preempted(self) -> bool:
        """Return whether the scheduler has begun to preempt the job, of which the leader may get no signal."""
        return False

    def may_requeue(self, error: Failure | None) -> bool:
        """Return whether the scheduler may run the job again after the leader exits with this outcome."""
        return error is not None

    def kill_programs(self) -> None:
        """Send SIGKILL to the supervisors and the programs on this host."""
        processes.kill_descendants()

    def is_batch_shell(self) -> bool:
        """Return whether the leader gets the signals that the scheduler means for the shell of the user's script."""
        return False

    def node_failure_cause(self, error: Failure) -> Failure:
        """Return the true cause of a ``node_failure``, once the supervisors have left."""
        return error

    def signals_programs(self) -> bool:
        """Return whether a signal that the scheduler sends to a supervisor reaches its program too."""
        return True

    def grace_after(self, name: str) -> float | None:
        """Return the seconds from this signal until we send SIGKILL, or None to leave that to the scheduler."""
        return None if self.enforces_limits else self.plan["grace"]

    def warning_seconds(self) -> float:
        """Return how long before the time limit the scheduler may send its first signal."""
        return 0.0

    def seconds_left(self) -> float | None:
        """Return the time until the job's limit, when it has just started."""
        return self.plan["time_limit"]

    def current_seconds_left(self, elapsed: float) -> float | None:
        """Ask the scheduler for the time until the limit, ``elapsed`` seconds into the job. Return None if unknown."""
        return None

    def read_log(self, *, consume: bool = False) -> str:
        """Return what the scheduler, the launchers and the supervisors have printed since the log was last consumed."""
        with contextlib.suppress(OSError):
            ((_, data, size),) = remote_ops.read([(self.folder.scheduler_log, self._log_start, 1 << 20, True)])
            if consume:
                self._log_start = size
            return readable(data)
        return ""

    def has_live_supervisors(self) -> bool:
        """Return whether any supervisor has yet to exit."""
        return any(launcher.poll() is None for launcher in self._launchers)

    def supervisor_command(self, port: int, slot: int, rank_variable: str | None = None) -> list[str]:
        """Return the command for one slot, or for a range of slots that ``rank_variable`` counts from it."""
        arguments = [self.folder.path, ",".join(self.addresses()), str(port), str(slot)]
        return module_command("airflow_torchx.runtime.supervisor", *arguments, *filter(None, [rank_variable]))

    def spawn(self, command: Sequence[str], env: Mapping[str, str] | None = None, keep: Sequence[int] = ()) -> None:
        """Run a command that lasts as long as the supervisors it starts. It inherits the descriptors in ``keep``."""
        self._launchers.append(subprocess.Popen(command, env=env, stdin=subprocess.DEVNULL, pass_fds=keep))


def module_command(module: str, *arguments: str) -> list[str]:
    """Return the command that runs a module's ``main``, with the leader's own Python and runtime."""
    return [sys.executable, "-IS", sys.argv[0], module, *arguments]


def own_names(scheduler_name: str | None = None) -> list[str]:
    """Return this host's names, for ``Allocation.addresses``."""
    return list(dict.fromkeys(filter(None, [scheduler_name, socket.gethostname()])))
