"""Running a scheduler's own commands, with the variables that they and the job should have."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.submit_host import SubmitHost
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, QueueFull
from airflow_torchx.models.handle import app_ids_in
from airflow_torchx.runtime import remote_ops

#: What a job inherits from a worker: the user, the locale, the paths that select software, and shell functions.
INHERITED = (
    *("HOME", "USER", "LOGNAME", "SHELL", "KRB5CCNAME"),
    *("LANG", "LANGUAGE", "LC_*", "TZ"),
    *("PATH", "LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "CUDA_HOME"),
    *("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_EXE", "PYENV_*"),
    # Environment Modules' list of loaded modules is left out: it would skip one whose variables were left behind.
    *("BASH_FUNC_*", "BASH_ENV", "FPATH", "MODULEPATH*", "MODULESHOME", "MODULES_*", "MODULE_VERSION*", "MODULERCFILE"),
    *("LMOD_*", "__LMOD_REF_COUNT_*", "SPACK_ROOT"),
)
_TIMEOUT = 60.0


@dataclass(frozen=True)
class Commands:
    """Runs one scheduler's commands on the host that submits its jobs."""

    host: SubmitHost
    #: Patterns of the variables that the commands need in order to find their cluster.
    needs: Sequence[str] = ()
    #: Patterns of the variables that would change what the commands do or print.
    unsets: Sequence[str] = ()
    sets: Mapping[str, str] = field(default_factory=dict)
    #: What the command that queues a job says of a full queue. It may go on trying until its timeout.
    queue_full: re.Pattern[str] | None = None

    def run(self, *command: str, timeout: float = _TIMEOUT) -> remote_ops.Completed:
        """Run a command, whatever its exit code. A timeout is ``ClusterUnreachable``."""
        return self._run(command, "", timeout, ["*"])

    def listing(self, *command: str, names: Sequence[str], check: Callable[[remote_ops.Completed], str]) -> str:
        """List all our jobs, or take another task's recent listing if it has all ``names``.

        ``check`` returns the command's output, or raises ``ClusterUnreachable``.
        """
        return poll_cache.shared(
            self.host.cluster,
            " ".join(command),
            ask=lambda: check(self.run(*command)),
            suits=lambda text: app_ids_in(text).issuperset(names),
        )

    def submit(self, *command: str, script: str) -> remote_ops.Completed:
        """Run the command that queues a job, which passes its own variables on to that job."""
        if self.host.transport.remote:
            return self._run(command, script, _TIMEOUT, ["*"], self.queue_full)
        inherited = [*INHERITED, *_lmod_variables(), *self.needs, *self.host.cluster.options.inherit_env]
        return self._run(command, script, _TIMEOUT, inherited, self.queue_full)

    def _run(
        self, command: Sequence[str], stdin: str, timeout: float, keep: list[str], full: re.Pattern[str] | None = None
    ) -> remote_ops.Completed:
        environment = remote_ops.Environment(keep=keep, drop=list(self.unsets), set=dict(self.sets))
        done = self.host.call(remote_ops.run, list(command), stdin, timeout, environment)
        if full and done["code"] != 0 and full.search(output_of(done)):
            raise QueueFull(output_of(done))
        if done["code"] is None:
            raise ClusterUnreachable(done["stderr"])
        if done["code"] == 127:
            transport = self.host.transport
            remedy = (
                "put it on the login's PATH" if transport.remote else "give the connection a login node as its host"
            )
            raise CommandMissing(f"{command[0]} was not found on {transport.location}; {remedy}")
        return done


class CommandMissing(InvalidJob):
    """A scheduler's command is not on the PATH."""


def _lmod_variables() -> list[str]:
    """Return the names of Lmod's table of the worker's loaded modules, and of all variables that those modules set.

    ``module swap`` needs the table. But Lmod skips a dependency that the table lists, so its variables must come too.
    """
    if not (os.environ.get("LMOD_CMD") and os.environ.get("_ModuleTable_Sz_")):  # noqa: SIM112
        return []
    # It prints the shell code that would reload every module. That code is not run.
    done = remote_ops.run([os.environ["LMOD_CMD"], "bash", "update"], "", _TIMEOUT, {})
    return ["_ModuleTable*", *re.findall(r"^export (\w+);", done["stdout"], re.MULTILINE)] if done["code"] == 0 else []


def output_of(done: remote_ops.Completed) -> str:
    """Return a command's error output, or else its output, on one line."""
    return "; ".join(line.strip() for line in (done["stderr"] or done["stdout"]).splitlines() if line.strip())
