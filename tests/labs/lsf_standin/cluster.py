"""The stand-in's state: its hosts, its jobs, and what happens to them. Callers hold ``Cluster.changed``."""

import itertools
import math
import os
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from . import res
from .request import Term, elements, run_limit_minutes

HOSTS = ("lsf1", "lsf2", "lsf3")
SLOTS, MEMORY_MB, GPUS = 64, 256_000, 8
QUEUES = {"normal": HOSTS, "short": HOSTS, "gpu": HOSTS[1:]}
DEFAULT_QUEUE = "normal"


@dataclass
class Site:
    """How the site is set up and what is wrong with it. Tests change these through ``LsfLab.site``."""

    memory_unit: str = "MB"  # LSF_UNIT_FOR_LIMITS
    reserve_per_task: bool = False  # RESOURCE_RESERVE_PER_TASK
    scoped_usage: bool = True  # False: before Fix Pack 9, rusage takes no /host, /task or /job.
    required_project: str = ""  # An esub refuses any other -P.
    terminate_interval: float = 10  # JOB_TERMINATE_INTERVAL, and the wait after a run limit's SIGUSR2.
    kill_parallel_jobs_at_once: bool = False  # Jobs of several slots get SIGKILL alone.
    termination_reasons: bool = True  # False: no TERM_ keyword anywhere, as on volclava.
    not_found_exit: int = 255  # LSB_BJOBS_CONSISTENT_EXIT_CODE makes it 0.
    condensed: tuple = ()  # Hosts in a group with CONDENSE=Y, for which bhosts prints one line.
    notice: str = ""  # Printed on stdout before every answer.
    dispatch: bool = True  # False: every job stays pending.
    max_pending: int = 0  # MAX_PEND_JOBS; 0 is no limit.
    max_array_size: int = 1000  # MAX_JOB_ARRAY_SIZE
    down: bool = False  # mbatchd refuses connections.
    down_message: str = "LSF is down. Please wait ..."  # Sites reword or blank it.
    history: bool = True  # False: bhist cannot read the event log.
    bsub: str = ""  # "rejects" the host; "stalls", then queues; "loses" the reply; "doubles" the job.


@dataclass
class Share:
    """What a job holds on one host."""

    host: str
    slots: int
    memory_mb: float
    gpus: list


@dataclass
class Job:
    id: int
    options: dict
    terms: list[Term]
    script: str
    env: dict
    cwd: str
    state: str = "PEND"
    shown_as: str = ""  # What bjobs says instead of the state; "MISSING" hides the job.
    exit_code: int | None = None
    reason: str = ""
    requeue: bool = False
    cleaned: bool = False  # Past CLEAN_PERIOD, and in an older event log.
    shares: list[Share] = field(default_factory=list)
    tasks: dict = field(default_factory=dict)  # Process to host; the first is the job's script.
    events: list = field(default_factory=list)
    index: int = 0  # In an array, whose elements share its id.

    @property
    def full_id(self):
        return f"{self.id}[{self.index}]" if self.index else str(self.id)

    @property
    def name(self):
        if self.index:
            return f"{self.options['-J'].partition('[')[0]}[{self.index}]"
        return self.options.get("-J", self.script.strip().replace("\n", ";"))

    @cached_property
    def throttle(self):
        """How many elements of its array may run at a time."""
        return float(self.options["-J"].partition("%")[2] or "inf") if self.index else math.inf

    @property
    def queue(self):
        return self.options.get("-q", DEFAULT_QUEUE)

    @property
    def parallel(self):
        return sum(share.slots for share in self.shares) > 1

    @property
    def finished(self):
        return self.state in ("DONE", "EXIT")

    def log(self, text):
        self.events.append((time.time(), text))

    def signal(self, number, host=None):
        """LSF signals every process of a job, not only the first."""
        for task, its_host in self.tasks.items():
            if task.returncode is None and host in (None, its_host):
                res.signal_below(task.pid, number)


class Cluster:
    def __init__(self, spool: Path, uid: int):
        self.spool = spool
        self.uid = uid  # The one user who submits and runs jobs.
        self.site = Site()
        self.jobs: dict[str, Job] = {}  # By full id.
        self.dead_hosts = set()
        self.calls = []
        self.changed = threading.Condition()
        self._ids = itertools.count(101)

    def submit(self, options, terms, script, env, cwd):
        number = next(self._ids)
        for index, span in elements(options, self.site).items():
            own = dict(zip(("LSB_JOBINDEX_END", "LSB_JOBINDEX_STEP"), map(str, span), strict=True)) if span else {}
            job = Job(
                number, options, terms, script, env | own, cwd, "PSUSP" if "-H" in options else "PEND", index=index
            )
            job.log(f"Submitted from host <login>, to Queue <{job.queue}>, CWD <{cwd}>")
            self.jobs[job.full_id] = job
        return job

    def dispatch(self):
        if self.site.dispatch:
            running = Counter(job.id for job in self.jobs.values() if job.tasks)
            for job in self.jobs.values():
                if job.state == "PEND" and running[job.id] < job.throttle and (shares := self._place(job)):
                    running[job.id] += 1
                    self._start(job, shares)
        self.changed.notify_all()

    def _place(self, job):
        running = [other for other in self.jobs.values() if other.tasks]
        held = [share for other in running for share in other.shares]
        closed = {s.host for other in running if "-x" in other.options or "-x" in job.options for s in other.shares}
        shares = []
        for term in job.terms:
            left = term.slots
            hosts = sorted(set(QUEUES[job.queue]) & set(term.only or HOSTS) - closed - self.dead_hosts - term.without)
            for host in hosts:
                here = [share for share in held + shares if share.host == host]
                free = SLOTS - sum(share.slots for share in here)
                # Without a span, slots are scattered: nothing says that they will share a host.
                even = math.ceil(left / term.block / len(hosts[hosts.index(host) :])) * term.block
                slots = min(left, term.ptile or min(even, free - free % term.block))
                memory = term.memory_mb * (slots if term.memory_per_slot else 1)
                gpus = term.gpus * (slots if term.gpus_per_slot else 1)
                # From the top, so that a client which counts GPUs from 0 gets the wrong ones.
                idle = [gpu for gpu in reversed(range(GPUS)) if not any(gpu in share.gpus for share in here)]
                if 0 < slots <= free and gpus <= len(idle) and memory + sum(s.memory_mb for s in here) <= MEMORY_MB:
                    shares.append(Share(host, slots, memory, sorted(idle[:gpus])))
                    left -= slots
            if left:
                return None
        return shares

    def _start(self, job, shares):
        job.state, job.shares, job.exit_code, job.reason = "RUN", shares, None, ""
        slots = [share.host for share in shares for _ in range(share.slots)]
        job.log(f"Dispatched {len(slots)} Task(s) on Host(s) " + " ".join(f"<{s.slots}*{s.host}>" for s in shares))
        script, hostfile, output = (
            self.spool / f"{job.id}.{job.index}.{suffix}" for suffix in ("shell", "hostfile", "out")
        )
        script.write_text(job.script if job.script.startswith("#!") else f"#!/bin/sh\n{job.script}")
        script.chmod(0o700)
        os.chown(script, self.uid, -1)
        hostfile.write_text("".join(f"{host}\n" for host in slots))
        env = job.env | {
            "LSB_JOBID": str(job.id),
            "LSB_JOBINDEX": str(job.index),
            "LSB_JOBNAME": job.name,
            "LSB_QUEUE": job.queue,
            "LSB_HOSTS": " ".join(slots),
            "LSB_MCPU_HOSTS": "".join(f"{share.host} {share.slots} " for share in shares),
            "LSB_DJOB_HOSTFILE": str(hostfile),
            "LSB_DJOB_NUMPROC": str(len(slots)),
            "LSF_BINDIR": str(self.spool.parent / "bin"),
            "PATH": f"{self.spool.parent / 'bin'}:{job.env.get('PATH', os.defpath)}",
        }
        with output.open("wb") as sink:
            cwd = job.options.get("-cwd", job.cwd)
            task = self.launch(job, slots[0], [str(script)], env, cwd, (subprocess.DEVNULL, sink, sink))
        job.log(f"Starting (Pid {task.pid})")
        threading.Thread(target=self._await_end, args=(job, task, output), daemon=True).start()
        if (minutes := run_limit_minutes(job.options)) < 60:
            self.later(minutes * 60, lambda: task in job.tasks and self.terminate(job, "TERM_RUNLIMIT"))

    def launch(self, job, host, command, env, cwd, streams):
        """Start one task of a job on a host, with the GPUs that the job holds there."""
        env = {name: value for name, value in env.items() if name != "CUDA_VISIBLE_DEVICES"}
        if gpus := [gpu for share in job.shares if share.host == host for gpu in share.gpus]:
            env["CUDA_VISIBLE_DEVICES"] = ",".join(map(str, gpus))
        task = subprocess.Popen(
            [sys.executable, "-IS", res.__file__, host, str(self.uid), *command],
            env=env,
            cwd=cwd if os.path.isdir(cwd) else "/tmp",
            **dict(zip(("stdin", "stdout", "stderr"), streams, strict=True)),
        )
        job.tasks[task] = host
        return task

    def _await_end(self, job, task, output):
        code = task.wait()
        with self.changed:
            job.signal(signal.SIGKILL)
            self.changed.wait_for(lambda: job.shares[0].host not in self.dead_hosts or job.state == "ZOMBI")
            job.tasks = {}
            self._deliver(job, output)
            self.finish(job, code)

    def _deliver(self, job, output):
        """Output reaches ``-o`` only now, behind a report, and is lost if the path cannot be written."""
        if path := job.options.get("-oo") or job.options.get("-o"):
            report = f"Sender: LSF System\nSubject: Job {job.id}: <{job.name}>\n\nThe output (if any) follows:\n\n"
            try:
                with Path(job.cwd, path.replace("%J", str(job.id))).open(
                    "wb" if "-oo" in job.options else "ab"
                ) as file:
                    file.write(report.encode() + output.read_bytes())
            except OSError:
                pass

    def finish(self, job, code):
        job.state, job.exit_code = "DONE" if code == 0 and not job.reason else "EXIT", code
        if job.state == "DONE":
            job.log("Done successfully. The CPU time used is 0.1 seconds")
        else:
            job.log(f"Exited with exit code {code}. The CPU time used is 0.1 seconds" if code else "Exited")
            if job.reason and self.site.termination_reasons:
                job.log(f"Completed <exit>; {job.reason}: {explain(job.reason)}")
        if job.requeue:
            self.later(2, lambda: self._pend_again(job))  # Until then the job looks as if it had ended.
        self.dispatch()

    def _pend_again(self, job):
        if job.requeue:
            job.state, job.shares, job.requeue = "PEND", [], False
            job.log("Pending: Job has been requeued")
            self.dispatch()

    def terminate(self, job, reason):
        """End a job as LSF does: each signal in turn, until nothing is left of it."""
        job.reason, job.requeue = job.reason or reason, reason.startswith("TERM_REQUEUE")
        if job.requeue:
            job.log("Signal <REQUEUE_PEND> requested by user or administrator <user>")
        elif reason.endswith(("OWNER", "ADMIN")):
            job.log("Signal <KILL> requested by user or administrator <user>")
        if not job.tasks:
            return self.finish(job, None)
        if job.state == "UNKWN":
            job.state = "ZOMBI"
            return self.later(2, self.changed.notify_all)
        signals = [signal.SIGINT, signal.SIGTERM, signal.SIGKILL]
        if reason == "TERM_RUNLIMIT":
            signals = [signal.SIGUSR2, *signals]
        elif self.site.kill_parallel_jobs_at_once and job.parallel:
            signals = [signal.SIGKILL]
        job.signal(signal.SIGCONT)
        return self._escalate(job, next(iter(job.tasks)), signals)

    def _escalate(self, job, task, signals):
        if signals and task in job.tasks:
            job.signal(signals[0])
            self.later(self.site.terminate_interval, lambda: self._escalate(job, task, signals[1:]))

    def stop_host(self, host):
        """Cut a host's power. LSF loses sight of jobs that began there, and shuts down the others that use it."""
        self.dead_hosts.add(host)
        for job in self.jobs.values():
            if host not in job.tasks.values():
                continue
            job.signal(signal.SIGSTOP, host)  # So that no process there sees another die.
            job.signal(signal.SIGKILL, host)
            if job.shares[0].host == host:
                job.state, job.reason = "UNKWN", "TERM_ZOMBIE"
                job.log("Unknown; unable to reach the execution host")
            elif job.env.get("LSB_DJOB_COMMFAIL_ACTION") != "KILL_TASKS":
                job.signal(signal.SIGKILL)

    def later(self, seconds, action):
        def locked():
            with self.changed:
                action()

        timer = threading.Timer(seconds, locked)
        timer.daemon = True
        timer.start()


def explain(reason):
    return {
        "TERM_OWNER": "job killed by owner",
        "TERM_RUNLIMIT": "job killed after reaching LSF run time limit",
        "TERM_MEMLIMIT": "job killed after reaching LSF memory usage limit",
        "TERM_PREEMPT": "job killed after preemption",
    }.get(reason, "job killed by LSF")


def slots_by_host(job):
    return sum((Counter({share.host: share.slots}) for share in job.shares), Counter())
