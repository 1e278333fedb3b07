"""The client of Slurm."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property, partial
from typing import cast

from torchx.specs import AppState

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.batch import BatchClient, Listing, PlannedJob, set_state, with_ended_elements
from airflow_torchx.backends.commands import CommandMissing, Commands, output_of
from airflow_torchx.backends.planning import show
from airflow_torchx.backends.slurm import limits, memory, parsing
from airflow_torchx.backends.slurm.options import SlurmOptions
from airflow_torchx.backends.slurm.request import Group, Request, excluding, fit_to_site
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob, QueueFull
from airflow_torchx.models.array import array_id
from airflow_torchx.models.handle import is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import Observation, SchedulerState
from airflow_torchx.runtime import bad_hosts, remote_ops
from airflow_torchx.runtime.slurm import leader

log = logging.getLogger(__name__)

_JOB_ID = re.compile(r"\d+(_\d+)?")
# SQUEUE_* hide jobs, SBATCH_* override the script, and a worker may itself run inside a Slurm job.
# The patterns spare SLURM_CONF, SLURM_CLUSTERS and SLURM_JWT, by which the commands reach the controller.
_UNSET = (
    "SQUEUE_*",
    "SACCT_*",
    "SINFO_*",
    "SCANCEL_*",
    "SBATCH_*",
    "SRUN_*",
    "SLURMD_*",
    "SLURM_[!CJ]*",
    "SLURM_JOB*",
    "SLURM_CPU*",
)
# With --all, --federation would show only the revoked copy of a job that runs on another cluster.
_SQUEUE = ("squeue", "--noheader", "--all", "--sibling", "--states=all", f"--Format={parsing.SQUEUE_FIELDS}")
_SACCT = ("sacct", "-nXP", "--federation", f"--format={parsing.SACCT_FORMAT}")
_NO_ACCOUNTING = "accounting storage is disabled"
#: Seconds for which tasks that meet a limit share what the controller says of its limits.
_LIMITS_MAX_AGE = 60.0


class SlurmClient(BatchClient):
    options_type = SlurmOptions
    leader_module = leader.__name__

    _has_accounting = True

    @cached_property
    def _commands(self) -> Commands:
        needs = ("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_CLUSTERS")
        return Commands(self.host, needs=needs, unsets=_UNSET, queue_full=limits.FULL_TABLE)

    @cached_property
    def _queries(self) -> Commands:
        # By default, a long list of an array's pending elements is cut short.
        return replace(self._commands, sets={"SLURM_TIME_FORMAT": "%s", "SLURM_BITSTR_LEN": "0"})

    def _request(self, planned: PlannedJob) -> Request:
        return Request(planned, cast(SlurmOptions, self.cluster.options), self.host.shebang)

    def _script(self, planned: PlannedJob) -> str:
        request = self._request(planned)
        planned.plan["scheduler"] = request.for_leader()
        return request.script(request.groups)

    def _send(self, planned: PlannedJob, script: str) -> str:
        # Of an array that can never fit, sbatch says only that the job table is full for now.
        if planned.job.array and (problem := limits.overfills_table(script, self._config())):
            raise InvalidJob(f"Slurm cannot take the array: {problem}")
        request = self._request(planned)
        groups = self._fitted(request)
        avoid = self._hosts_to_avoid(planned.job, request.script(groups))
        if groups != request.groups:
            log.info("This job's number of CPUs is up to the site, so its memory is not asked for by the CPU")
        while True:
            sent = excluding(request.script(groups), avoid)
            done = self._sbatch("--parsable", sent)
            if job_id := parsing.job_id(done["stdout"]):
                if sent != script:
                    self.store.rewrite_request(planned.folder, show(sent, planned.plan))
                if avoid:
                    log.info("Keeping the job off %s, which failed before", ", ".join(avoid))
                return job_id
            was_killed = (done["code"] or 0) < 0
            if done["code"] == 0 or was_killed or leader.is_outage(output_of(done)):
                raise ClusterUnreachable(f"sbatch gave no job id: {output_of(done)}")
            by_cpu = [group._replace(per_host=None, memory_by_gpu=False) for group in groups]
            if "--mem-per-cpu" in output_of(done) and groups != by_cpu:  # Some sites take no --mem, and say so.
                groups = by_cpu
            elif "Invalid job array specification" in output_of(done):
                remedy = "its indices must be below MaxArraySize in `scontrol show config`; lower them, or use each"
                raise InvalidJob(f"sbatch refused the array ({output_of(done)}): {remedy}")
            elif avoid:  # Slurm itself knows best whether the job fits without those hosts.
                log.info("The job may not fit without %s, so that host is allowed again", avoid.pop())
            else:
                raise InvalidJob(f"sbatch refused the job: {output_of(done)}")

    def _config(self) -> str:
        return self._ask_if_able("scontrol", "show", "config")

    def _fitted(self, request: Request) -> list[Group]:
        return [fit_to_site(group, partial(self._test_only, request)) for group in request.groups]

    def _hosts_to_avoid(self, job: JobSpec, script: str) -> list[str]:
        """Return the hosts to keep off. sbatch would also queue a job that has to wait until a dead node returns."""
        own = list(job.avoid_hosts)
        if not job.quarantined_hosts:
            return own
        named = re.findall(r"^#SBATCH --partition=(\S+)$", script, re.MULTILINE)[-1:]
        listing = self._ask_if_able("sinfo", "--noheader", "--all", "--Node", "--format=%N %P")
        hosts = parsing.partition_hosts(listing, *named) or job.quarantined_hosts[:1]
        avoid = bad_hosts.to_keep_off(own, job.quarantined_hosts, hosts)
        while len(avoid) > len(own) and not self._could_start(excluding(script, avoid)):
            kept = (len(own) + len(avoid)) // 2
            log.info("The job may not fit without %s, so the quarantine does not apply", ", ".join(avoid[kept:]))
            del avoid[kept:]
        return avoid

    def asks_for_memory(self, job: JobSpec) -> bool:
        return memory.names_an_amount(self._script(self._plan_without_submitting(job)))

    def default_memory(self, scheduler_id: str) -> str | None:
        return memory.as_option(self._ask_if_able("scontrol", "show", "job", scheduler_id))

    def has_memory_for(self, job: JobSpec) -> bool:
        request = self._request(self._plan_without_submitting(job))
        script = request.script(self._fitted(request))
        done = self._try_out(script)
        placement, chosen = parsing.placement(done["stderr"]), re.search(r"in partition (\S+)", done["stderr"])
        if done["code"] or not (placement and chosen):
            return not done["code"]
        # --test-only overlooks MaxMemPerNode, past which a job is queued and never starts.
        partition = self._ask_if_able("scontrol", "--all", "show", "partition", chosen[1])
        return memory.is_within_limit(script, math.ceil(placement.cpus / placement.hosts), partition)

    def _could_start(self, script: str) -> bool:
        return self._try_out(script)["code"] == 0

    def _test_only(self, request: Request, group: Group) -> parsing.Placement | None:
        """Return what Slurm would give one group of the job, or None if it would refuse it. Nothing is queued."""
        return parsing.placement(self._try_out(request.script([group]))["stderr"])

    def _try_out(self, script: str) -> remote_ops.Completed:
        done = self._sbatch("--test-only", script)
        if done["code"] and leader.is_outage(output_of(done)):
            raise ClusterUnreachable(f"sbatch: {output_of(done)}")
        return done

    def _sbatch(self, mode: str, script: str) -> remote_ops.Completed:
        """Run sbatch. At a limit on the number of jobs raise ``QueueFull``, or ``InvalidJob`` if no wait can help."""
        for _ in range(2):  # The count may have fallen to nothing between a refusal and our look at it.
            done = self._commands.submit("sbatch", mode, script=script)
            if not (reason := done["code"] and limits.named_in(done["stderr"])):
                return done
            if not (problem := self._never_fits(reason, script)):
                raise QueueFull(f"Slurm's limit on submitted jobs is reached ({reason})")
        raise InvalidJob(f"sbatch refused the job: {problem}")

    def _never_fits(self, reason: str, script: str) -> str | None:
        def ask() -> str:
            user = self._ask_if_able("id", "-un").strip()
            flags = f"flags={limits.records_for(reason)}"
            return user and self._ask_if_able("scontrol", "show", "assoc_mgr", flags, f"users={user}")

        problem = partial(limits.never_fits, reason, script)
        with poll_cache.answers_up_to(_LIMITS_MAX_AGE):
            return problem(poll_cache.shared(self.cluster, reason, ask, suits=lambda records: not problem(records)))

    def counted_jobs(self) -> dict[str, bool]:
        listing = self._queries.listing(*_SQUEUE, "--me", names=(), check=_listed)
        return {row.scheduler_id: row.state not in ENDED for _, row in parsing.squeue(listing)}

    def list_jobs(self, app_ids: Sequence[str]) -> Listing:
        ours, foreign = list(filter(is_ours, app_ids)), list(filter(_JOB_ID.fullmatch, app_ids))
        listing = self._queries.listing(*_SQUEUE, "--me", names=ours, check=_listed) if ours else ""
        states = _by_name(parsing.squeue(listing))
        if foreign:
            listing = _listed(self._queries.run(*_SQUEUE, f"--jobs={','.join(foreign)}"))
            states.update(_by_id(parsing.squeue(listing)))
        return states

    def add_states(self, observations: Mapping[str, Observation], listed: Listing) -> None:
        super().add_states(observations, listed)
        down = cache(self._down_nodes)
        for job in with_ended_elements(observations.values()):
            row, record = job.scheduler_state, job.record
            if row and record and row.kind == "node_failure":
                # The record cannot tell which host failed: a leader that is cut off takes its peers for dead.
                hosts = (record["host"], *(replica["host"] for replica in record["replicas"]))
                job.scheduler_state = row._replace(host=next((host for host in hosts if host in down()), None))
            elif row and record and row.is_plain_failure and not (record["ended"] or row.exit_code):
                # squeue does not say whether the leader exited or was killed.
                details = self._ask_if_able("scontrol", "show", "job", row.scheduler_id)
                if code := re.search(r"\bExitCode=(\d+):0", details):
                    job.scheduler_state = row._replace(exit_code=int(code[1]))

    def _down_nodes(self) -> set[str]:
        # A dead node can be listed as allocated and not responding, where other jobs were running on it.
        sinfo = ("sinfo", "--noheader", "--all", "--Node", "--states=down,no_respond", "--format=%N")
        return set(self._ask_if_able(*sinfo).split())

    def _ask_if_able(self, *command: str) -> str:
        """Return the output of a command that only adds detail to an outcome, or nothing if it cannot be run."""
        with suppress(CommandMissing, ClusterUnreachable):
            return self._commands.run(*command)["stdout"]
        return ""

    def _add_history(self, dropped: Mapping[str, Observation]) -> None:
        ids = [app_id if job.foreign else job.scheduler_id for app_id, job in dropped.items()]
        wanted = [job_id for job_id in ids if job_id and _JOB_ID.fullmatch(job_id)]
        if not wanted or not self._has_accounting:
            return
        try:
            done = self._queries.run(*_SACCT, f"--jobs={','.join(wanted)}")
        except CommandMissing:
            self._has_accounting = False
            return
        if done["code"]:
            self._has_accounting = _NO_ACCOUNTING not in output_of(done)
            for job in dropped.values():
                if self._has_accounting and not (job.record and job.record["ended"]):
                    job.fault = f"sacct: {output_of(done)}"
            return
        # Accounting lags, and keeps jobs as running that the controller has lost.
        rows = [(name, row) for name, row in parsing.sacct(done["stdout"]) if row.state in ENDED]
        history = {**_by_name(rows), **_by_id(rows)}
        for app_id, job in dropped.items():
            set_state(job, history.get(app_id, ()))

    def cancel(self, app_id: str) -> None:
        if not (is_ours(app_id) or _JOB_ID.fullmatch(app_id)):
            raise InvalidJob(f"{app_id!r} is not a Slurm job id")
        if not is_ours(app_id):
            self._scancel(app_id)
            return
        self._scancel("--me", f"--name={app_id}")
        listed = self.list_jobs([app_id]).get(app_id, ())
        row = self.store.look_up(app_id).pick(listed)
        if row and row.state not in ENDED:  # It may have been renamed.
            self._scancel(array_id(row.scheduler_id))

    def _scancel(self, *selection: str) -> None:
        done = self._commands.run("scancel", "--quiet", *selection)
        if leader.is_outage(done["stderr"]):
            raise ClusterUnreachable(output_of(done))


def _listed(done: remote_ops.Completed) -> str:
    # squeue fails on one id that it has purged, though not on several.
    if done["code"] and "Invalid job id" not in done["stderr"]:
        raise ClusterUnreachable(output_of(done))
    return done["stdout"]


def _by_name(rows: Iterable[tuple[str, SchedulerState]]) -> dict[str, list[SchedulerState]]:
    states = defaultdict(list)
    for name, row in rows:
        states[name].append(row)
    return states


def _by_id(rows: Iterable[tuple[str, SchedulerState]]) -> dict[str, list[SchedulerState]]:
    """Group by id. An array's tasks, such as 7_1, also count for the array, 7, and failed ones come last."""
    ordered = sorted((row for _, row in rows), key=lambda row: row.state != AppState.SUCCEEDED)
    return _by_name((name, row) for row in ordered for name in {row.scheduler_id, row.scheduler_id.partition("_")[0]})
