"""LSF's commands. Each takes the cluster and a call, and returns an exit code."""

import fnmatch
import getpass
import json
import re
import signal
import threading
import time

from . import request, res
from .cluster import DEFAULT_QUEUE, HOSTS, MEMORY_MB, QUEUES, SLOTS, explain, slots_by_host

FIELDS = {
    "jobid": lambda job, site: str(job.id),
    "stat": lambda job, site: job.shown_as or job.state,
    "user": lambda job, site: getpass.getuser(),
    "queue": lambda job, site: job.queue,
    "job_name": lambda job, site: job.name,
    "exec_host": lambda job, site: ":".join(f"{n}*{h}" if n > 1 else h for h, n in slots_by_host(job).items()),
    "exit_code": lambda job, site: str(job.exit_code or ""),
    "exit_reason": lambda job, site: (
        f"{job.reason}: {explain(job.reason)}" if job.finished and job.reason and site.termination_reasons else ""
    ),
    "pend_reason": lambda job, site: PENDING_REASON if job.state == "PEND" else "",
}
PENDING_REASON = "Not enough hosts to meet the job's spanning requirement;"


class Usage(Exception):
    """The command line is not one that LSF documents."""


def _options(call, switches, values):
    options, args = {}, list(call.args)
    while args and args[0].startswith("-"):
        flag = args.pop(0)
        if flag not in switches and not (flag in values and args):
            raise Usage(f"illegal option -- {flag[1:]}")
        options[flag] = flag in switches or args.pop(0)
    return options, args


def _parse(call, switches, values):
    options, args = _options(call, switches, values)
    if bad := [arg for arg in args if not re.fullmatch(r"[1-9]\d*(\[[1-9]\d*\])?", arg)]:
        raise Usage(f"{bad[0]}: Illegal job ID.")  # 0 is refused too: to LSF it means every job.
    return options, args


def _reach_daemon(cluster, call):
    """Retry while mbatchd is down: for ever, unless LSB_NTRIES says otherwise."""
    if cluster.site.down and cluster.site.down_message:
        call.err(cluster.site.down_message)
    if "LSB_NTRIES" not in call.env:
        cluster.changed.wait_for(lambda: not cluster.site.down)
    if cluster.site.down and cluster.site.down_message:
        call.err("Failed in an LSF library call: Connection refused by server")
    return not cluster.site.down


def bsub(cluster, call):
    try:
        options, command = request.parse_options(call.args)
        script = " ".join(command) if command else call.stdin()  # A shell gets the words, unquoted.
        options = options if command else request.directives(script) | options
        if not _reach_daemon(cluster, call):
            return 255
        terms = request.terms(options, cluster.site)
        _admit(cluster.site, call, options, terms, script)
        request.elements(options, cluster.site)
        if 0 < cluster.site.max_pending <= sum(job.state == "PEND" for job in cluster.jobs.values()):
            raise request.Refused("User <user>: Pending job threshold reached")
    except request.Refused as refusal:
        call.err(f"{refusal}. Job not submitted.")
        return 255
    fault = cluster.site.bsub
    cluster.changed.wait_for(lambda: cluster.site.bsub != "stalls")  # The job is queued even if bsub is killed here.
    for _ in range(2 if fault == "doubles" else 1):
        job = cluster.submit(options, terms, script, call.env, call.cwd)
    cluster.dispatch()
    if fault == "loses":
        call.err("Failed in an LSF library call: Failed in sending/receiving a message. Job not submitted.")
        return 255
    queue = f"queue <{options['-q']}>" if "-q" in options else f"default queue <{DEFAULT_QUEUE}>"
    call.out(f"Job <{job.id}> is submitted to {queue}.")
    return 0


def _admit(site, call, options, terms, script):
    if site.bsub == "rejects":
        raise request.Refused("Request from non-LSF host rejected")
    if site.required_project and options.get("-P") != site.required_project:
        call.err("You must name one of your projects with -P.")
        raise request.Refused("Request aborted by esub")
    if not script.strip():
        raise request.Refused("No command is specified")
    if options.get("-q", DEFAULT_QUEUE) not in QUEUES:
        raise request.Refused(f"{options['-q']}: No such queue")
    if sum(term.slots for term in terms) > SLOTS * len(HOSTS):
        raise request.Refused("Too many processors requested")
    if unknown := set(options.get("-m", "").split()) - set(HOSTS):
        raise request.Refused(f"{min(unknown)}: Bad host name, host group name or cluster name")


def _select(jobs, options, ids):
    jobs = [job for job in jobs if fnmatch.fnmatchcase(job.name.partition("[")[0], options.get("-J", "*"))]
    if ids:
        wanted = set(ids)
        return [job for job in jobs if wanted & {str(job.id), job.full_id}]
    return [job for job in jobs if "-a" in options or not job.finished]


def bjobs(cluster, call):
    options, ids = _parse(call, {"-a", "-json", "-noheader", "-w", "-UF", "-l"}, {"-o", "-J", "-u"})
    if "-json" in options and ("-o" not in options or "-noheader" in options):
        raise Usage("-json needs -o, and conflicts with -noheader")
    layout = options.get("-o") or call.env.get("LSB_BJOBS_FORMAT", "jobid user stat queue exec_host job_name:10")
    columns = [column.lower().partition(":")[::2] for column in layout.split()]
    if bad := [name for name, _ in columns if name not in FIELDS]:
        raise Usage(f"<{bad[0]}> in the format string is not a valid field name.")
    up = _reach_daemon(cluster, call)
    known = [job for job in cluster.jobs.values() if up and not job.cleaned and job.shown_as != "MISSING"]
    jobs = _select(known, options, ids)
    missing = sorted(set(ids) - {name for job in jobs for name in (str(job.id), job.full_id)}) if up else []
    rows = [{name.upper(): _cell(name, width, job, cluster.site) for name, width in columns} for job in jobs]
    if "-json" in options:
        rows += [{"JOBID": str(number), "ERROR": f"Job <{number}> is not found"} for number in missing]
        call.out(json.dumps({"COMMAND": "bjobs", "JOBS": len(rows), "RECORDS": rows}, indent=2))
    else:
        if "-UF" in options or "-l" in options:
            call.out(_long(jobs, wrap="-l" in options, status=True))
        elif rows:
            table = [*([] if "-noheader" in options else [list(rows[0])]), *(row.values() for row in rows)]
            call.out("\n".join(" ".join(cell or "-" for cell in row) for row in table))
        for name in missing or ([options["-J"]] if up and not jobs and "-J" in options else []):
            call.err(f"Job <{name}> is not found")
        if up and not (jobs or ids or "-J" in options):
            call.err("No job found" if "-a" in options else "No unfinished job found")
    return 255 if not up else cluster.site.not_found_exit if missing or not jobs else 0


def _cell(name, width, job, site):
    value = FIELDS[name](job, site)
    if not width or len(value) <= int(width):
        return value
    return "*" + value[1 - int(width) :] if name == "job_name" else value[: int(width)]


def bhist(cluster, call):
    options, ids = _parse(call, {"-a", "-l", "-w"}, {"-J", "-n", "-u"})
    if not cluster.site.history:
        call.err("bhist: Cannot open the event log file: Permission denied")
        return 255
    logged = [job for job in cluster.jobs.values() if options.get("-n") == "0" or not job.cleaned]
    if not (jobs := _select(logged, options, ids)):
        call.out("No matching job found")
        return 255
    if "-l" in options:
        call.out(_long(jobs, wrap=True, status=False))
    else:
        call.out("Summary of time in seconds spent in various states:")
        call.out("JOBID   USER    JOB_NAME  PEND    PSUSP   RUN     USUSP   SSUSP   UNKWN   TOTAL")
        for job in jobs:
            name = _cell("job_name", "" if "-w" in options else "9", job, cluster.site)
            call.out(f"{job.id:<7} {getpass.getuser():<7} {name:<9} " + "0       " * 7)
    return 0


def _long(jobs, wrap, status):
    def block(job):
        command = job.script.strip().replace("\n", ";")
        state = f"Status <{job.shown_as or job.state}>, " if status else ""
        lines = [f"Job <{job.full_id}>, Job Name <{job.name}>, User <{getpass.getuser()}>, {state}Command <{command}>"]
        lines += [f"{time.ctime(when)[:19]}: {text};" for when, text in job.events]
        if "-W" in job.options:
            lines += ["", " RUNLIMIT                ", f" {request.run_limit_minutes(job.options):.1f} min"]
        if status and job.state == "PEND":
            lines += [" PENDING REASONS:", f" {PENDING_REASON}"]
        return "\n".join(map(_wrapped, lines) if wrap else lines)

    return f"\n{'-' * 78}\n".join(f"\n{block(job)}\n" for job in jobs)


def _wrapped(line):
    """Long output breaks at column 79, in mid-word."""
    return "\n".join([line[:79], *(" " * 21 + line[at : at + 58] for at in range(79, len(line), 58))])


def bkill(cluster, call):
    options, ids = _parse(call, {"-r"}, {"-s"})
    if not ids:
        raise Usage("Job ID or one of '-J', '-m', '-q', '-u' must be specified.")
    if not _reach_daemon(cluster, call):
        return 255
    code = 0
    # An array's id stands for its unfinished elements. Those that wait go first, or they would take the others' place.
    elements = [job for job in _select(cluster.jobs.values(), {}, ids) if job.index and not job.finished]
    arrays = {name for job in elements for name in (str(job.id), job.full_id)}
    elements.sort(key=lambda job: bool(job.tasks))
    for number in [*(job.full_id for job in elements), *(number for number in ids if number not in arrays)]:
        job, problem = cluster.jobs.get(number), ""
        if job is None or job.cleaned:
            problem = "No matching job found"
        elif job.finished:
            problem = "Job has already finished"
        elif "-s" in options:
            name = options["-s"].removeprefix("SIG")
            job.signal(int(name) if name.isdigit() else signal.Signals[f"SIG{name}"])
        else:
            problem = "Operation is in progress" if job.state in ("UNKWN", "ZOMBI") else ""
            cluster.terminate(job, "TERM_OWNER")
        if problem:
            call.err(f"Job <{number}>: {problem}")
            code = 255
        else:
            call.out(f"Job <{number}> is being {'signaled' if '-s' in options else 'terminated'}")
    return code


def bhosts(cluster, call):
    options, names = _options(call, {"-w", "-X"}, {"-R"})
    try:
        (term,) = request.terms({"-R": [options.get("-R", "")]}, cluster.site)
    except request.Refused as refusal:
        raise Usage(str(refusal)) from None
    if not _reach_daemon(cluster, call):
        return 255
    call.out("HOST_NAME          STATUS          JL/U    MAX  NJOBS    RUN  SSUSP  USUSP    RSV ")
    if term.least_memory * request.MEGABYTES[cluster.site.memory_unit[0]] > MEMORY_MB:
        return 0
    condensed = set() if "-X" in options else set(cluster.site.condensed)
    if condensed:
        call.out(f"{'rack':<18} {f'ok({len(condensed)}/0/0/0)':<15} -    {SLOTS * len(condensed):>6}" + "      0" * 5)
    for host in sorted(set(names or HOSTS) & set(term.only or HOSTS) - term.without - condensed):
        call.out(f"{host:<18} {'unavail' if host in cluster.dead_hosts else 'ok':<15} -    {SLOTS:>6}" + "      0" * 5)
    return 0


def bqueues(cluster, call):
    options, names = _options(call, {"-l"}, set())
    if not _reach_daemon(cluster, call):
        return 255
    for name in names or QUEUES:
        if name not in QUEUES:
            call.err(f"{name}: No such queue")
            return 255
        note = "  This is the default queue." if name == DEFAULT_QUEUE else ""
        hosts = "all" if QUEUES[name] == HOSTS else " ".join(QUEUES[name])
        call.out(f"\nQUEUE: {name}\n  -- For tests.{note}\n\nUSERS: all\nHOSTS:  {hosts} " if options else name)
    return 0


def blaunch(cluster, call):
    number, index = call.env.get("LSB_JOBID"), call.env.get("LSB_JOBINDEX")
    job = cluster.jobs.get(number) or cluster.jobs.get(f"{number}[{index}]")
    if job is None or not job.tasks:
        raise Usage("blaunch can be used only inside an LSF job.")
    hosts, command = _blaunch_arguments(job, list(call.args))
    if outside := (set(hosts) - set(slots_by_host(job))) | (set(hosts) & cluster.dead_hosts):
        call.err(f"blaunch: Failed to start a task on host <{min(outside)}>")
        return 255
    tasks = [cluster.launch(job, host, command, call.env, call.cwd, call.streams) for host in hosts]

    def end_with_the_client():
        call.wait_for_hangup()
        for task in tasks:
            if task.returncode is None:
                res.signal_below(task.pid, signal.SIGKILL)

    threading.Thread(target=end_with_the_client, daemon=True).start()
    cluster.changed.release()
    try:
        crashed = [task for task in tasks if task.wait() > 128 and job.tasks.get(task) not in cluster.dead_hosts]
    finally:
        cluster.changed.acquire()
    tolerant = "IGNORE_TASKCRASH" in job.env.get("LSB_DJOB_RTASK_GONE_ACTION", "")
    if crashed and crashed[0] in job.tasks and not job.reason and not tolerant:
        job.signal(signal.SIGKILL)
    return 0  # LSF does not promise a task's exit code.


def _blaunch_arguments(job, args):
    slots = list(slots_by_host(job).elements())
    hosts, shell = None, True
    while args and (args[0].startswith("-") or (hosts is None and args[0] in HOSTS)):
        flag = args.pop(0)
        if flag in HOSTS:
            hosts = [flag]
        elif flag == "-z" and args:
            hosts = args.pop(0).split()
        elif flag == "-u" and args:
            with open(args.pop(0)) as file:
                hosts = file.read().split()
        elif flag == "-no-shell":
            shell = False
        elif flag not in ("-n", "-use-login-shell"):
            raise Usage(f"illegal option -- {flag[1:]}")
    if not args:
        raise Usage("no command")
    return hosts or slots, ["/bin/sh", "-c", " ".join(args)] if shell else args


COMMANDS = {command.__name__: command for command in (bsub, bjobs, bhist, bkill, blaunch, bhosts, bqueues)}
