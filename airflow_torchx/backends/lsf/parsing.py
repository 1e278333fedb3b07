"""Parses the output of LSF's commands. Their exit codes vary from site to site, so only the text is read."""

import json
import re
from collections.abc import Iterator, Mapping

from torchx.specs import AppState

from airflow_torchx.models.array import array_id
from airflow_torchx.models.verdict import SchedulerState

BJOBS_FIELDS = "jobid stat job_name"
#: What bsub says at MAX_PEND_JOBS or MAX_PEND_SLOTS, be it the user's, a group's or the cluster's.
QUEUE_FULL = re.compile(r"pending (job )?(job|slot)s? threshold reached", re.IGNORECASE)

#: Seconds for which EXIT may still turn into PEND: in general, and once someone has asked for a requeue.
_SETTLE, _REQUEUE = 5.0, 60.0
#: Seconds for a job that LSF killed without reaching its host to stop by itself, as it does once its key is withdrawn.
_ZOMBIE = 120.0

_STATES = {
    "PEND": SchedulerState("", AppState.PENDING),
    "WAIT": SchedulerState("", AppState.PENDING, "waiting for its turn in a chunk job"),
    "PROV": SchedulerState("", AppState.PENDING, "its host is waking up"),
    "PSUSP": SchedulerState("", AppState.PENDING, "held, and waiting for a person to run `bresume`"),
    "RUN": SchedulerState("", AppState.RUNNING),
    "SSUSP": SchedulerState("", AppState.RUNNING, "suspended by LSF"),
    "USUSP": SchedulerState("", AppState.RUNNING, "suspended, and waiting for a person to run `bresume`"),
    "UNKWN": SchedulerState("", AppState.UNKNOWN, "LSF has lost contact with the job's first host"),
    "ZOMBI": SchedulerState(
        "", AppState.FAILED, "its host is out of reach (LSF says ZOMBI)", "node_failure", settle=_ZOMBIE
    ),
    "DONE": SchedulerState("", AppState.SUCCEEDED, "LSF says DONE"),
    "PDONE": SchedulerState("", AppState.SUCCEEDED, "LSF says PDONE"),
    "EXIT": SchedulerState("", AppState.FAILED, "LSF says EXIT", settle=_SETTLE),
}
# Each takes the prefix TERM_. For the others, such as UNKNOWN and EXTERNAL_SIGNAL, the job's record knows more.
_KINDS = {
    "cancelled": "OWNER FORCE_OWNER ADMIN FORCE_ADMIN BUCKET_KILL",
    "time_limit": "RUNLIMIT CPULIMIT DEADLINE",
    "out_of_memory": "MEMLIMIT SWAP",
    "application": "THREADLIMIT PROCESSLIMIT CWD_NOTEXIST",
    "preempted": "PREEMPT WINDOW LOAD RC_RECLAIM MC_RECALL CHKPNT REQUEUE_OWNER REQUEUE_ADMIN",
    "node_failure": "ZOMBIE REMOVE_HUNG_JOB PRE_EXEC_FAIL CSM_ALLOC",
    "lost": "DATA",
}
_KIND_OF = {f"TERM_{reason}": kind for kind, reasons in _KINDS.items() for reason in reasons.split()}

_USABLE = ("ok", "closed_Full", "closed_Excl", "closed_Busy", "closed_Wind")
_NO_ANSWER = re.compile(
    r"LSF is down|Cannot connect to LSF|LSF is processing your request|not responding|Connection refused|LIM is down"
    r"|Failed in (an LSF library call|sending/receiving)|Timeout on connect|Communication time out|try later"
    r"|non-LSF host rejected|Pending job threshold reached|System call failed|External authentication failed"
)
_REFUSED = re.compile(r"not submitted|illegal option|invalid option|option requires|^Usage:", re.I | re.MULTILINE)
_NONE_FOUND = re.compile(r"No (unfinished |matching )?job found|is not found")
_INDEX = re.compile(r"(\[\d+\])(?:%\d+)?$")
_EVENT = re.compile(r"^\w{3} \w{3} +\d+ [\d:]{8}(?: \d{4})?: +(.*)", re.MULTILINE)


def job_id(text: str) -> str | None:
    """Find the id in bsub's output, where a site's own notices may come first."""
    match = re.search(r"Job <(\d+)> is submitted", text)
    return match[1] if match else None


def is_outage(message: str) -> bool:
    return _NO_ANSWER.search(message) is not None


def is_refusal(message: str) -> bool:
    """Return whether bsub refused the job. Sites reword and blank the messages of an outage, but not this one."""
    return _REFUSED.search(message) is not None and not is_outage(message)


def found_none(text: str) -> bool:
    return _NONE_FOUND.search(text) is not None and not is_outage(text)


def bjobs_answered(stdout: str, stderr: str) -> bool:
    """Return whether bjobs reached LSF. A daemon that is down gives an empty list too, but with another message."""
    records = _records(stdout)
    message = (stdout + stderr if records is None else stderr).strip()
    return bool(records) or not message or found_none(message)


def bjobs(text: str) -> list[tuple[str, SchedulerState]]:
    """Return each job's name and state, oldest first. An array's element has its index in its id, as in ``7[3]``."""
    jobs = sorted((job for job in _records(text) or () if "STAT" in job), key=lambda job: int(job["JOBID"]))
    names = (_INDEX.split(job.get("JOB_NAME", ""), maxsplit=1) for job in jobs)
    return [
        (name, _scheduler_state(job["JOBID"] + "".join(index[:1]), job["STAT"]))
        for job, (name, *index) in zip(jobs, names, strict=True)
    ]


def pending_reasons(text: str) -> dict[str, str]:
    """Read ``bjobs -UF``: why each job waits."""
    blocks = ((number, re.search(r"PENDING REASONS:\s*\n((?:.+\n?)+)", block)) for number, block in _blocks(text))
    return {array_id(number): " ".join(reasons[1].split()).rstrip(";") for number, reasons in blocks if reasons}


def bhist(text: str, names: Mapping[str, str] | None = None) -> dict[str, SchedulerState]:
    """Read ``bhist -l``: how each job's last run ended. One that has not ended is UNKNOWN.

    LSF uses an id again after a million jobs or so. An id that is in ``names`` counts only under that name.
    """
    states: dict[str, SchedulerState] = {}
    for job_id, block in _blocks(text):
        number = array_id(job_id)
        if (
            names
            and number in names
            and not re.search(rf"JobName<{re.escape(names[number])}[>\[]", "".join(block.split()))
        ):
            continue
        if job_id != number and names and number in names:
            states[job_id] = _ending(job_id, _EVENT.findall(block))
        # An array has a block for each element, and is done only if all are.
        elif number not in states or states[number].state == AppState.SUCCEEDED:
            states[number] = _ending(number, _EVENT.findall(block))
    return states


def queue_hosts(text: str) -> list[str]:
    """Read ``bqueues -l``: the hosts and groups of the one queue shown, else of the default one. Empty means all."""
    queues = re.split(r"^QUEUE:", text, flags=re.MULTILINE)[1:]
    queue = next((queue for queue in queues if len(queues) == 1 or "default queue" in queue), "")
    line = re.search(r"^HOSTS:(.*)", queue, re.MULTILINE)
    names = [re.split(r"[/+]", name)[0] for name in line[1].split() if name[0] != "~"] if line else []
    return [] if {"all", "others"} & set(names) else names


def bhosts(text: str) -> dict[str, float]:
    """Read ``bhosts -w``: each host's slots. One that is down or closed has none; one that is only full has them."""
    rows = re.findall(r"^(\S+) +(ok|un[a-z]+|closed\w*) +\S+ +(\d+|-) ", text, re.MULTILINE)
    return {host: float(slots.replace("-", "inf")) if status in _USABLE else 0 for host, status, slots in rows}


def _records(text: str) -> list[dict[str, str]] | None:
    start = re.search(r'\{\s*"COMMAND"', text)
    try:
        # A job's name may hold control characters that are not escaped.
        return json.JSONDecoder(strict=False).raw_decode(text, start.start())[0].get("RECORDS", []) if start else None
    except ValueError:
        return None


def _scheduler_state(number: str, state: str) -> SchedulerState:
    return _STATES.get(state, SchedulerState("", AppState.UNKNOWN, f"LSF says {state}"))._replace(scheduler_id=number)


def _blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield each job's id and text from long output, which wraps in mid-word."""
    parts = re.split(r"^Job <(\d+(?:\[\d+\])?)>,", text.replace("\n" + " " * 21, ""), flags=re.MULTILINE)
    return zip(parts[1::2], parts[2::2], strict=True)


def _ending(number: str, events: list[str]) -> SchedulerState:
    # Only the last run counts. The submission is left out too, as it quotes the user's own text.
    start = max((n for n, event in enumerate(events) if re.match("Submitted|Dispatched|Pending", event)), default=-1)
    last_run = "\n".join(events[start + 1 :])
    if re.search(r"^(Done successfully|Completed <done>)", last_run, re.MULTILINE):
        return _scheduler_state(number, "DONE")
    if not re.search(r"^(Exited|Completed <exit>)", last_run, re.MULTILINE):
        return SchedulerState(
            number, AppState.UNKNOWN, f"bjobs does not list job {number}, and bhist shows no end to it"
        )
    code = re.search(r"^Exited (?:with exit code (\d+)|by signal (\d+))", last_run, re.MULTILINE)
    exit_code = int(code[1] or 128 + int(code[2])) if code else None
    kind, why = _cause(last_run)
    reason = why or "LSF says EXIT" + (f" with exit code {exit_code}" if exit_code else "")
    requeued = kind == "preempted" and "requeue" in last_run.lower()
    settle = _REQUEUE if requeued else _SETTLE if kind in ("preempted", "node_failure") else 0.0
    state = AppState.CANCELLED if kind == "cancelled" else AppState.FAILED
    return SchedulerState(number, state, reason, kind, exit_code, settle=settle)


def _cause(last_run: str) -> tuple[str | None, str]:
    """Return the kind of ending and LSF's reason for it. Some of LSF's forks give no TERM_ keyword."""
    reasons = re.findall(r"\b(TERM_[A-Z_]+)(?:: ([^;.\n]+))?", last_run)
    if reasons:
        keyword, text = reasons[-1]
        return _KIND_OF.get(keyword), f"{text or 'the job was ended'} (LSF says {keyword})"
    if "Signal <KILL> requested" in last_run:
        return "cancelled", "the job was cancelled with bkill"
    if "requeue" in last_run.lower():
        return "preempted", "the job was ended in order to be requeued"
    if re.search(r"^Unknown; unable to reach.*\nExited", last_run, re.MULTILINE):
        return "node_failure", "LSF lost the job with its host"
    return None, ""
