"""Inside a Slurm job: the batch step leads, and one srun for each size of replica starts the supervisors."""

from __future__ import annotations

import collections
import functools
import math
import os
import re
import subprocess
import time

from airflow_torchx.runtime import processes, record, remote_ops
from airflow_torchx.runtime.allocation import NODE_TIMEOUT, Allocation, JobState, SentSignals, module_command, own_names
from airflow_torchx.runtime.plan import Plan
from airflow_torchx.runtime.record import Failure, JobFolder
from airflow_torchx.runtime.slurm.allocated import ask_slurm, seconds_in
from airflow_torchx.runtime.slurm.query import query, squeue
from airflow_torchx.runtime.usage.meter import Allocated

# The leader decides what a replica's exit means for the others, whatever the site's defaults for srun are.
_SRUN = ["srun", "--kill-on-bad-exit=0", "--wait=0", "--export=ALL"]
# A step of ours beside a script's own, which may hold all that the job has.
_OVERLAP = ["--overlap", "--mem=0", "--gres=none"]
#: Seconds for such a step to start and end.
_STEP_TIMEOUT = 30
# squeue shows COMPLETING whatever ends a job. Only slurmstepd's line tells a scancel from the other reasons.
_END_NOTICE = re.compile(r"\*\*\* JOB \S+ ON \S+ CANCELLED AT (.*)\*\*\*")
_OTHER_REASON = re.compile(r"DUE TO (?!SIGNAL)", re.IGNORECASE)
_OUT_OF_MEMORY = re.compile(r"Detected \d+ oom[-_]kill event|: Out Of Memory")

_NO_ANSWER = re.compile(
    r"Unable to contact slurm controller|Socket timed out|Zero Bytes were|Connection (refused|reset|timed out)"
    r"|temporarily (unavailable|unable)|standby mode|Communication (connection|shutdown) failure|Transport endpoint"
    r"|[Mm]unge|Protocol authentication error|Unexpected (message received|missing socket)|[Rr]ate limit"
    r"|Message (receive|send) failure|Could not establish a configuration source|Required partition not available"
    r"|System submissions disabled"
)


def is_outage(output: str) -> bool:
    """Return whether a Slurm command failed because the controller did not answer, and not for a refusal."""
    return _NO_ANSWER.search(output) is not None


class SlurmAllocation(Allocation):
    def __init__(self, folder: JobFolder, plan: Plan, scheduler_id: str) -> None:
        super().__init__(folder, plan, scheduler_id)
        self._steps = plan["scheduler"]["steps"]
        self._port = 0
        self._warning_step: subprocess.Popen[bytes] | None = None
        #: Whether the script had a step of its own, at each of the last checks before the warning came.
        self._had_step: collections.deque[bool] = collections.deque(maxlen=6)

    def addresses(self) -> list[str]:
        """Start with the address by which srun's tasks reach srun, which works where no name resolves."""
        return ["$SLURM_LAUNCH_NODE_IPADDR"] * bool(self._steps) + own_names(os.environ.get("SLURMD_NODENAME"))[::-1]

    def allocated(self) -> Allocated:
        return ask_slurm(self.scheduler_id, super().allocated(), is_script=self.is_script())

    def node_timeout(self) -> float:
        setting = re.search(r"^SlurmdTimeout *= *([1-9]\d*)", self._config, re.MULTILINE)
        return float(setting[1]) if setting else NODE_TIMEOUT

    def start_supervisors(self, port: int) -> None:
        self._port = port
        if not self._steps:  # A batch script, which runs here and calls srun itself.
            super().start_supervisors(port)
        for number in range(len(self._steps)):
            self._start_step(number)

    def _start_step(self, number: int) -> None:
        step = self._steps[number]
        part = [f"--het-group={number}"] if len(self._steps) > 1 else []
        # Under cgroups, --gpus-per-task hides the peers' GPUs, which breaks NCCL.
        sharing = ["--gres-flags=allow-task-sharing"] if step.get("share_gpus") and _version() >= (23, 11) else []
        options = ["--input=none", *part, *step["arguments"], *sharing, *self.plan["scheduler"]["srun_args"]]
        slot = sum(earlier["tasks"] for earlier in self._steps[:number])
        env = dict(os.environ)
        # Slurm 26.05 would ask a later part for the CPUs of the first, and srun refuses this beside --ntasks-per-gpu.
        if number or "SLURM_NTASKS_PER_GPU" in env:
            env.pop("SLURM_TRES_PER_TASK", None)
        if "SLURM_OOM_KILL_STEP" in env:  # The supervisor must outlive a program that runs out of memory.
            env["SLURM_OOM_KILL_STEP"] = "0"
        self.spawn([*_SRUN, *options, *self.supervisor_command(self._port, slot, "SLURM_PROCID")], env)

    def start_failure(self) -> str | None:
        """Run an srun again if it found the controller down, for as long as the leader waits."""
        start_failure = super().start_failure()
        if not (start_failure and self._steps and is_outage(self.read_log()[-500:])):
            return start_failure
        for number, launcher in enumerate(list(self._launchers)):
            if launcher.poll() is not None:
                self._start_step(number)
                self._launchers[number] = self._launchers.pop()
        return None

    def is_script(self) -> bool:
        return not self._steps

    def node_check_commands(self) -> list[tuple[list[str], remote_ops.Environment]]:
        if os.environ["SLURM_JOB_NUM_NODES"] == "1":
            return []
        step = ["--job-name=torchx-check", "--overlap", "--mem=0", *_on_every_host()]
        check = module_command("airflow_torchx.runtime.node_check", self.folder.path)
        return [([*_SRUN, *step, *check], _env_without_resources())]

    def ask_to_save(self, name: str) -> SentSignals:
        if self._steps:
            return SentSignals()
        everywhere = ["--job-name=torchx-save", *_on_every_host()]
        command = [*_SRUN, *_OVERLAP, *everywhere, *module_command(f"{__package__}.checkpoint_signal", name)]
        done = remote_ops.run(command, "", _STEP_TIMEOUT, _env_without_resources())
        fault = None if done["code"] == 0 else done["stderr"].strip()[:500] or f"srun exited with code {done['code']}"
        return SentSignals(re.findall(r"sent (SIG\w+)", done["stdout"]), fault, uncertain=done["code"] is None)

    def watch_for_warning(self) -> None:
        """Start an idle step whose death shows the signal. Without ``B:``, Slurm signals only a script's steps."""
        if self._steps:
            return
        if not self._warning_step:
            # With no variables, it is not taken for a trainer.
            step = ["--job-name=torchx-signal", "--nodes=1", "--ntasks=1", "env", "-i", "cat"]
            self._warning_step = subprocess.Popen(
                [*_SRUN, *_OVERLAP, *step],
                env=remote_ops.variables(_env_without_resources()),
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        if self._warning_step.poll() is None:
            self._had_step.append(any(each.name == "srun" for each in processes.descendants(self._launchers[0].pid)))

    def was_warned(self) -> bool:
        step, self._warning_step = self._warning_step, None
        if not step:
            return False
        try:
            step.communicate(timeout=_STEP_TIMEOUT)
        except subprocess.TimeoutExpired:
            step.kill()
        return step.wait() > 128 and any(self._had_step)  # A script with no step has had no signal.

    def state(self) -> JobState:
        listed = self._listed("--format=%T")
        if listed == "RUNNING":
            self.read_log(consume=True)  # A mere signal gets the same notice as a scancel.
            return "running"
        if listed != "COMPLETING":
            return "cancelled" if listed == "CANCELLED" else "unknown"
        for _ in range(10):  # Another host may have had its signal before this one.
            if notice := _END_NOTICE.search(self.read_log()):
                return "ending" if _OTHER_REASON.search(notice[1]) else "cancelled"
            time.sleep(0.1)
        return "ending"

    def confirms_running(self) -> bool:
        return self._listed("--format=%T") == "RUNNING"

    def is_being_preempted(self) -> bool:
        """Ask Slurm. During ``GraceTime`` the job is still RUNNING, and only a script's steps have had SIGTERM."""
        if not self.is_script():
            return False
        times = re.match(r"(\d+) +(\d+)", self._listed("--Format=StartTime,PreemptTime"))
        if not times or int(times[2]) < int(times[1]):
            return False
        # Slurm also notes that time where it only suspends the job, which later goes on unharmed.
        resumed = re.search(r"\bSuspendTime=(\d+)", query("scontrol", "show", "job", self.scheduler_id))
        return not resumed or int(resumed[1]) < int(times[2])

    def may_requeue(self, error: Failure | None) -> bool:
        """Allow for interruptions, for a site that requeues on exit codes, and for a job that requeued itself."""
        if error and error["kind"] in ("node_failure", "preempted", "time_limit"):
            return True
        never_for_exit_code = len(re.findall(r"^RequeueExit(?:Hold)? *= *\(null\)", self._config, re.MULTILINE)) == 2
        return bool(error and not never_for_exit_code) or not self.confirms_running()

    def kill_programs(self) -> None:
        """Kill the tasks of the steps too, which run below slurmstepd and not below the leader."""
        processes.kill_marked("SLURM_JOB_ID", os.environ["SLURM_JOB_ID"])

    def is_batch_shell(self) -> bool:
        return self.is_script()

    def node_failure_cause(self, error: Failure) -> Failure:
        """Read srun's output, which alone shows that a supervisor was killed for its program's use of memory."""
        if _OUT_OF_MEMORY.search(self.read_log()):
            error = error.copy()
            error["kind"], error["message"] = "out_of_memory", "Slurm killed the replica for using too much memory"
            error["memory"] = "host"
        return error

    def signals_programs(self) -> bool:
        """Read the site's settings. With cgroups, Slurm signals only its tasks, which are the supervisors."""
        return re.search(r"proctrack/linuxproc|SignalChildrenProcesses *= *yes", self._config) is not None

    def warning_seconds(self) -> float:
        return float(self.plan["scheduler"]["warning"])

    def seconds_left(self) -> float | None:
        """Prefer Slurm's figure, since it rounds the limit up to minutes, and the site may set its own."""
        if os.environ.get("SLURM_JOB_END_TIME", "").isdecimal():
            return int(os.environ["SLURM_JOB_END_TIME"]) - time.time()
        if not (self.plan["checkpoint_signal"] or self.warning_seconds()):
            return None
        return self.current_seconds_left(0) or super().seconds_left()

    def current_seconds_left(self, elapsed: float) -> float | None:
        listed = self._listed("--format=%L")
        return math.inf if listed == "UNLIMITED" else seconds_in(listed)

    @functools.cached_property
    def _config(self) -> str:
        return query("scontrol", "show", "config")

    def _listed(self, fields: str) -> str:
        """Return these fields of this job, or nothing if the controller does not answer."""
        return squeue(fields, f"--jobs={self.scheduler_id}").partition("\n")[0].strip()


def _version() -> tuple[int, ...]:
    """Return Slurm's release, such as ``(24, 11)``."""
    output = remote_ops.run(["srun", "--version"], "", 30, {})["stdout"]
    return tuple(map(int, re.findall(r"\d+", output)[:2]))


def _on_every_host() -> list[str]:
    hosts = os.environ["SLURM_JOB_NUM_NODES"]
    return [f"--nodes={hosts}", f"--ntasks={hosts}", "--ntasks-per-node=1"]


def _env_without_resources() -> remote_ops.Environment:
    """Return the variables for a step that must not inherit the job's tasks, CPUs and GPUs, which srun would refuse."""
    needed = ("SLURM_JOB_ID", "SLURM_CONF", "SLURM_CONF_SERVER")
    return {"drop": ["SLURM_*", "SRUN_*"], "set": {name: os.environ[name] for name in needed if name in os.environ}}


def main(arguments: list[str]) -> int:
    from airflow_torchx.runtime.leader import lead  # The worker imports this module too, and needs no leader.

    folder = JobFolder(arguments[0])
    if "array" in arguments[1:]:
        from airflow_torchx.runtime.array.element import lead_element

        # One element has the array's own number as its SLURM_JOB_ID, and to squeue that means all of them.
        array, index = os.environ["SLURM_ARRAY_JOB_ID"], os.environ["SLURM_ARRAY_TASK_ID"]
        return lead_element(SlurmAllocation, folder, array, int(index), f"{array}_{index}")
    return lead(SlurmAllocation(folder, record.read_plan(folder), os.environ["SLURM_JOB_ID"]))
