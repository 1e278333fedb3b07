"""The client of LSF."""

import logging
import math
import re
import shlex
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import cast

from torchx.specs import AppState

from airflow_torchx.backends import poll_cache
from airflow_torchx.backends.batch import BatchClient, Listing, PlannedJob, set_state, with_ended_elements
from airflow_torchx.backends.commands import CommandMissing, Commands, output_of
from airflow_torchx.backends.lsf import parsing
from airflow_torchx.backends.lsf.options import LsfOptions
from airflow_torchx.backends.lsf.request import Part, Request, fits, sizes_of
from airflow_torchx.exceptions import ClusterUnreachable, InvalidJob
from airflow_torchx.models.array import array_id
from airflow_torchx.models.handle import is_ours
from airflow_torchx.models.job_spec import JobSpec
from airflow_torchx.models.status import ENDED
from airflow_torchx.models.verdict import Observation, SchedulerState
from airflow_torchx.runtime import bad_hosts, remote_ops
from airflow_torchx.runtime.units import megabytes_in

log = logging.getLogger(__name__)

_JOB_ID = re.compile(r"[1-9]\d{0,17}")  # To bkill, 0 means every job.
_BJOBS = ("bjobs", "-o", parsing.BJOBS_FIELDS, "-json")
_HOST = re.compile(r"[\w.-]+")
# LSB_BSUB_ERR_RETRY can submit twice, and a worker may itself run inside an LSF job.
_UNSET = ("LSB_BSUB_ERR_RETRY", "LSB_BJOBS_*", "LSB_JOBID", "LSB_JOBINDEX", "LSB_*HOSTS", "LSB_DJOB_*")
# By default LSF ends the whole job with one remote task or host. The leader decides that, and names the culprit.
_OUTLIVE_TASKS = {"LSB_DJOB_COMMFAIL_ACTION": "KILL_TASKS", "LSB_DJOB_RTASK_GONE_ACTION": "IGNORE_TASKCRASH"}
#: Asking why jobs wait is costly, so it is done for only so many, every so many seconds.
_REASONS_AT_ONCE, _REASONS_EVERY = 100, 10.0


class LsfClient(BatchClient):
    options_type = LsfOptions
    leader_module = "airflow_torchx.runtime.lsf.leader"

    _reasons: Mapping[str, str] = {}
    _reasons_due = 0.0

    @cached_property
    def _commands(self) -> Commands:
        # Without LSB_NTRIES, a command waits for ever on a daemon that is down.
        needs, sets = ("LSF_*", "LSB_*", "EGO_*"), {"LSB_NTRIES": "1"}
        return Commands(self.host, needs=needs, unsets=_UNSET, sets=sets, queue_full=parsing.QUEUE_FULL)

    def _request(self, planned: PlannedJob) -> Request:
        return Request(planned, cast(LsfOptions, self.cluster.options), self.host.shebang)

    def _script(self, planned: PlannedJob) -> str:
        request, job = self._request(planned), planned.job
        slots = [size.slots for size in sizes_of(job.app.roles)] if job.directives is None else []
        # LSF sends these to every process, ahead of the SIGTERM that a trainer expects. A script has its own traps.
        ignored = ["SIGINT", "SIGUSR2"] if slots else []
        planned.plan["scheduler"] = {"slots": slots, "minutes": request.minutes, "ignored_signals": ignored}
        return f"{shlex.join(request.command(request.parts()))} <<'SCRIPT'\n{request.script}SCRIPT\n"

    def _send(self, planned: PlannedJob, script: str) -> str:
        request, commands = self._request(planned), self._commands
        if planned.job.directives is None:
            commands = replace(commands, sets={**commands.sets, **_OUTLIVE_TASKS})
        placement = self._layout(request, planned)
        command = request.command(*placement)
        done = commands.submit(*command, script=request.script)
        if parsing.is_refusal(done["stderr"] + done["stdout"]):
            # LSF before Fix Pack 9 does not know mem=N/host, nor may a site's esub.
            options = cast(LsfOptions, self.cluster.options)
            unscoped = options.model_copy(update={"memory_scope": options.memory_scope or "host"})
            if (plain := Request(planned, unscoped, self.host.shebang).command(*placement)) != command:
                log.info("bsub refused the job (%s). Trying again without /host after its memory", output_of(done))
                done = commands.submit(*plain, script=request.script)
        if job_id := parsing.job_id(done["stdout"]):
            return job_id
        if parsing.is_refusal(done["stderr"] + done["stdout"]):
            raise InvalidJob(f"bsub refused the job: {output_of(done)}")
        raise ClusterUnreachable(f"bsub gave no job id: {output_of(done)}")

    def _layout(self, request: Request, planned: PlannedJob) -> tuple[list[Part], list[str]]:
        """Return the layout, and the hosts to keep off. LSF would queue a job that can never fit, and say nothing."""
        parts, own, quarantined = request.parts(), planned.job.avoid_hosts, planned.job.quarantined_hosts
        avoids = request.is_plain and (own or quarantined)
        hosts = self._hosts(request) if avoids or not fits(parts, [math.inf]) else {}
        avoid = list(filter(_HOST.fullmatch, bad_hosts.to_keep_off(own, quarantined, hosts))) if avoids else []
        while avoid:
            others = [slots for host, slots in hosts.items() if host not in avoid]
            # Sharing hosts is no way around a bad one: their memory and GPUs may not suffice.
            if fits(request.parts(len(hosts)), others):
                log.info("Keeping the job off %s, which failed before", ", ".join(avoid))
                break
            log.info("The job may not fit without %s, so that host is allowed again", avoid.pop())
        if request.parts(len(hosts)) != parts:
            log.info("Replicas share hosts, as the queue has only %d", len(hosts))
        return request.parts(len(hosts)), avoid

    def asks_for_memory(self, job: JobSpec) -> bool:
        request = self._request(self._plan_without_submitting(job))
        return bool(request.memory_per_host(request.parts()) or request.flags.get("-M"))

    def has_memory_for(self, job: JobSpec) -> bool:
        request = self._request(self._plan_without_submitting(job))
        parts = request.parts(len(self._hosts(request)))
        needed = request.memory_per_host(parts) / megabytes_in(cast(LsfOptions, self.cluster.options).memory_unit)
        return fits(parts, self._hosts(request, f"maxmem>={needed:.3f}").values())

    def _hosts(self, request: Request, condition: str = "") -> dict[str, float]:
        """Return the slots of each host that the job may use, even if it is down, or nothing if LSF does not say."""
        with suppress(CommandMissing):
            queue = (request.flags.get("-q") or "").split()[:1]
            names = re.findall(r"(?<!\S)[\w.-]+", request.flags.get("-m") or "")
            names = names or parsing.queue_hosts(self._ask("bqueues", "-l", *queue))
            conditions = " && ".join(filter(None, [request.selection, condition]))
            selection = ["-R", f"select[{conditions}]"] if conditions else []
            # Without -X, a condensed group hides its hosts. LSF's relatives have neither.
            listing = self._ask("bhosts", "-w", "-X", *selection, *names)
            return parsing.bhosts(listing) or parsing.bhosts(self._ask("bhosts", "-w", *selection, *names))
        return {}

    def list_jobs(self, app_ids: Sequence[str]) -> Listing:
        # This takes two commands at most: one for our jobs, and one for others' jobs or else for why ours wait.
        jobs = self._jobs(app_ids)
        if all(map(is_ours, app_ids)):
            # One element tells why its array waits.
            waiting = {array_id(row.scheduler_id): row.scheduler_id for _, row in jobs if row.state == AppState.PENDING}
            self._refresh_pending_reasons(list(waiting.values()))
        rows = defaultdict(list)
        for name, row in jobs:
            waits = row.state == AppState.PENDING and not row.reason
            rows[name].append(row._replace(reason=self._reasons.get(array_id(row.scheduler_id), "")) if waits else row)
        return rows

    def counted_jobs(self) -> dict[str, bool]:
        rows = [row for _, row in parsing.bjobs(self._commands.listing(*_BJOBS, "-a", names=(), check=_listed))]
        pending = {row.scheduler_id for row in rows if row.state == AppState.PENDING}
        return {row.scheduler_id: row.scheduler_id in pending for row in rows}

    def _jobs(self, app_ids: Sequence[str]) -> list[tuple[str, SchedulerState]]:
        """Return the app id and the state of each job that bjobs lists. There may be more than were asked for."""
        ours, foreign = list(filter(is_ours, app_ids)), list(filter(_JOB_ID.fullmatch, app_ids))
        jobs = []
        if ours:
            named = ["-J", *ours] if len(ours) == 1 and not poll_cache.is_on() else []
            listing = self._commands.listing(*_BJOBS, "-a", *named, names=ours, check=_listed)
            jobs += [(name, row) for name, row in parsing.bjobs(listing) if is_ours(name)]
        if foreign:
            found = parsing.bjobs(_listed(self._commands.run(*_BJOBS, *foreign)))
            rows = [row._replace(scheduler_id=array_id(row.scheduler_id)) for _, row in found]
            # An array's elements share its id, and failed ones come last.
            rows.sort(key=lambda row: row.state != AppState.SUCCEEDED)
            jobs += [(row.scheduler_id, row) for row in rows]
        return jobs

    def _refresh_pending_reasons(self, waiting: Sequence[str]) -> None:
        def ask() -> dict[str, str]:
            return parsing.pending_reasons(self._commands.run("bjobs", "-UF", *waiting[:_REASONS_AT_ONCE])["stdout"])

        if waiting and time.monotonic() >= self._reasons_due:
            self._reasons_due = time.monotonic() + _REASONS_EVERY
            with suppress(ClusterUnreachable):
                self._reasons = poll_cache.shared(self.cluster, "why jobs wait", ask, suits=lambda _: True)

    def add_states(self, observations: Mapping[str, Observation], listed: Listing) -> None:
        super().add_states(observations, listed)
        unexplained, names = [], {}
        for app_id, job in observations.items():
            row = job.scheduler_state
            job_id = row.scheduler_id if row else app_id if job.foreign else job.scheduler_id
            if (job.needs_history or (row and row.is_plain_failure)) and job_id and _JOB_ID.fullmatch(job_id):
                unexplained.append((job_id, job))
                if not job.foreign:
                    names[job_id] = app_id
        if unexplained:
            self._explain_endings(unexplained, names)
        for job in with_ended_elements(observations.values()):
            row, record = job.scheduler_state, job.record
            if row and row.kind == "node_failure" and record and not record["error"]:
                # A job outlives the loss of any host but its first, which is the leader's.
                job.scheduler_state = row._replace(host=record["host"])

    def _explain_endings(self, unexplained: Sequence[tuple[str, Observation]], names: Mapping[str, str]) -> None:
        """Ask bhist about jobs that exited, as bjobs does not say why, and about those that bjobs has dropped."""
        # A large site has a great many old event logs, so they are searched only for a dropped job.
        logs = [] if all(job.scheduler_state for _, job in unexplained) else ["-n", "0"]
        history, fault = {}, None
        try:
            done = self._commands.run("bhist", *logs, "-l", *dict(unexplained))
            history = parsing.bhist(done["stdout"], names)
            if done["code"] and not history and not parsing.found_none(done["stdout"] + done["stderr"]):
                fault = f"bhist: {output_of(done)}"
        except ClusterUnreachable as error:
            fault = str(error)
        except CommandMissing:
            pass
        for job_id, job in unexplained:
            row = history.get(job_id)
            if job.elements and (rows := [each for name, each in history.items() if array_id(name) == job_id]):
                # An element that bjobs still lists as ended may have no end in the history yet.
                set_state(job, [each for each in rows if each.state in ENDED or not job.scheduler_state])
            elif row and (row.state in ENDED or not job.scheduler_state):
                # A dropped job is never requeued.
                job.scheduler_state = row if job.scheduler_state else row._replace(settle=0.0)
            elif fault and not (job.scheduler_state or job.certain or (job.record and job.record["ended"])):
                job.fault = fault

    def cancel(self, app_id: str) -> None:
        if not (is_ours(app_id) or _JOB_ID.fullmatch(app_id)):
            raise InvalidJob(f"{app_id!r} is not an LSF job id")
        rows = [row for name, row in self._jobs([app_id]) if name == app_id and row.state not in ENDED]
        job_ids = {array_id(row.scheduler_id) for row in rows}
        if job_ids:
            self._ask("bkill", *sorted(job_ids))

    def _ask(self, *command: str) -> str:
        """Run a command whose only failure that matters is an outage."""
        done = self._commands.run(*command)
        if done["code"] and parsing.is_outage(done["stderr"]):
            raise ClusterUnreachable(f"{command[0]}: {output_of(done)}")
        return done["stdout"]


def _listed(done: remote_ops.Completed) -> str:
    if not parsing.bjobs_answered(done["stdout"], done["stderr"]):
        raise ClusterUnreachable(f"bjobs: {output_of(done)}")
    return done["stdout"]
