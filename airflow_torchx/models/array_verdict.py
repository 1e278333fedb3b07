"""Decides an array's status. Each element is judged as a job of its own. These functions are pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torchx.specs import AppState

from airflow_torchx.models import usage
from airflow_torchx.models.array import array_id, indices_in
from airflow_torchx.models.status import JobStatus
from airflow_torchx.models.verdict import Observation, SchedulerState, Verdict, judge, with_usage
from airflow_torchx.runtime.each import report
from airflow_torchx.runtime.each.files import SHOWN_RESULT, Entry, as_json
from airflow_torchx.runtime.record import (
    ArrayManifest,
    Event,
    Failure,
    Progress,
    ReplicaRecord,
    UnfinishedItem,
    replica_name,
)

#: The role of a batch script. Each element is reported as the replica whose number is its index.
_ROLE = "worker"
#: An array is in the first of these states that any of its elements is in.
_LIVE = (AppState.RUNNING, AppState.PENDING, AppState.UNKNOWN)
_MAX_NOTES = 100


def add_rows(job: Observation, rows: Sequence[SchedulerState]) -> None:
    """Give the elements the scheduler's states for them, and the array a state that stands for them all."""
    assert job.elements is not None
    chosen = job.pick(rows)
    job.scheduler_id = array_id(chosen.scheduler_id) if chosen else job.scheduler_id
    own = [row for row in rows if array_id(row.scheduler_id) == job.scheduler_id]
    for row in own:
        for index in indices_in(row.scheduler_id):
            if (element := job.elements.get(index)) and not element.ran_in:
                element.scheduler_state = row
    job.scheduler_state = None
    if live := next((row for state in _LIVE for row in own if row.state == state), None):
        job.scheduler_state = live._replace(scheduler_id=job.scheduler_id or "")
    elif not any(element.needs_history for element in job.elements.values()):
        states = {each.scheduler_state.state for each in job.elements.values() if each.scheduler_state}
        state = AppState.FAILED if states - {AppState.SUCCEEDED} else AppState.SUCCEEDED
        job.scheduler_state = SchedulerState(job.scheduler_id or "", state)


def judge_array(handle: str, job: Observation, prices: Mapping[str, float]) -> Verdict:
    """Return the array's status, and how long it must hold before it is reported. It ends with its last element."""
    array, elements = job.manifest and job.manifest["array"], job.elements or {}
    assert array
    whole = judge(handle, job).status
    is_over = not job.fault and not job.is_live
    verdicts = {index: judge(handle, each) for index, each in elements.items() if is_over or _has_news(each)}
    statuses = {index: with_usage(verdict.status, elements[index], prices) for index, verdict in verdicts.items()}
    entries = [_entry(index, statuses.get(index), each, array) for index, each in elements.items()]
    ran = {index: status for index, status in statuses.items() if elements[index].record and not elements[index].ran_in}
    runs = sorted((run for status in ran.values() for run in status.runs), key=lambda run: run["until"])
    progress = _progress(entries)
    status = replace(
        with_usage(whole, job, prices),
        replicas=[_replica(index, each) for index, each in ran.items()],
        progress=progress,
        items=[],
        elements=entries,
        events=_milestones(job, progress),
        restarts=sum(each.restarts for each in ran.values()),
        runs=runs,
        made_progress=_made_progress(list(ran.values())),
        failed_hosts={host: why for each in ran.values() for host, why in each.host_failures.items()},
    )
    if runs:
        status = replace(status, usage=_usage(list(ran.values())))
    if not is_over:
        return Verdict(status)
    if unknown := next((each for each in statuses.values() if not each.ended), None):
        return Verdict(replace(status, state=AppState.UNKNOWN, reason=unknown.reason, error=None))
    error = _cause(statuses, array)
    state = AppState.SUCCEEDED if not error else AppState.CANCELLED if error["kind"] == "cancelled" else AppState.FAILED
    results = [statuses[each["index"]].result if each["state"] == "SUCCEEDED" else None for each in entries]
    status = replace(
        status,
        state=state,
        reason="",
        error=error,
        result=None if job.results_file else results,
        items=report.unfinished(_unfinished(each) for each in entries if each["state"] != "SUCCEEDED"),
        events=[*status.events, *_last_events(job, ran, progress)],
        ended_at=runs[-1]["until"] if runs else None,
    )
    return Verdict(status, max(verdict.confirm_for for verdict in verdicts.values()))


def _has_news(element: Observation) -> bool:
    row = element.scheduler_state
    return bool(element.record or (row and row.state != AppState.PENDING))


def _is_interruption(error: Failure, array: ArrayManifest) -> bool:
    """Return whether an element was cut off, and so has not failed and does not count for ``allow_failures``."""
    if error["kind"] == "time_limit":
        return array["resumes_at_time_limit"]
    return error["kind"] in ("cancelled", "preempted", "node_failure", "lost")


def _cause(statuses: Mapping[int, JobStatus], array: ArrayManifest) -> Failure | None:
    """Return why the array did not succeed. A cancel comes first, so that nothing submits the array again."""
    errors = [(index, status.error) for index, status in statuses.items() if status.error]
    cancelled = [(index, error) for index, error in errors if error["kind"] == "cancelled"]
    interrupted = [(index, error) for index, error in errors if _is_interruption(error, array)]
    failed = [(index, error) for index, error in errors if not _is_interruption(error, array)]
    causes = cancelled or (failed if len(failed) > array["allow_failures"] else interrupted)
    if not causes:
        return None
    index, error = causes[0]
    blamed = report.blame(error, index)
    if blamed["role"]:
        blamed["replica"] = index
    return blamed


def _entry(index: int, status: JobStatus | None, element: Observation, array: ArrayManifest) -> Entry:
    entry = Entry(index=index, state="PENDING", replica=replica_name(_ROLE, index))
    if not status:
        return entry
    entry["state"] = status.state.name if status.state != AppState.UNKNOWN else "RUNNING"
    if element.ran_in:
        entry["app_id"] = element.ran_in
    if element.record:
        entry["host"] = element.record["host"]
    if status.runs:
        last = status.runs[-1]
        entry["started"] = last["until"] - last["seconds"]
        if status.ended:
            entry["seconds"] = last["seconds"]
    if error := status.error:
        if _is_interruption(error, array):
            entry["state"] = "CANCELLED" if element.record else "PENDING"
        entry["message"] = error["message"].partition("\n")[0][: report.LONGEST_MESSAGE]
        if error["exit_code"] is not None:
            entry["exit_code"] = error["exit_code"]
    elif status.ended:
        omitted = element.result_omitted or len(as_json(status.result)) > SHOWN_RESULT
        entry["exit_code"], entry["result"], entry["result_omitted"] = 0, None if omitted else status.result, omitted
    return entry


def _unfinished(entry: Entry) -> UnfinishedItem:
    index, state = entry["index"], entry["state"]
    return UnfinishedItem(index=index, state=state, exit_code=entry.get("exit_code"), message=entry.get("message"))


def _replica(index: int, status: JobStatus) -> ReplicaRecord:
    own = status.replicas[0]
    return ReplicaRecord(
        role=_ROLE, replica=index, host=own["host"], state=status.state.name, exit_code=own["exit_code"]
    )


def _progress(entries: Sequence[Entry]) -> Progress:
    """Count the elements. The time left assumes that as many go on running at a time as do now."""
    progress = report.count(Counter(entry["state"] for entry in entries))
    seconds = [entry["seconds"] for entry in entries if "seconds" in entry]
    if seconds and (running := progress["running"]):
        progress["seconds_left"] = sum(seconds) / len(seconds) * (progress["waiting"] / running + 0.5)
    return progress


def _usage(ran: Sequence[JobStatus]) -> usage.Usage:
    """Add up the elements. They wait side by side, so the array has waited until the first one started."""
    total = usage.total(status.usage for status in ran)
    waits = [wait for status in ran if (wait := status.usage["queued_seconds"]) is not None]
    total["queued_seconds"] = min(waits, default=None)
    return total


def _made_progress(ran: Sequence[JobStatus]) -> bool | None:
    if any(status.state == AppState.SUCCEEDED or status.made_progress for status in ran):
        return True
    return False if ran and all(status.made_progress is False for status in ran) else None


def _milestones(job: Observation, progress: Progress) -> list[Event]:
    """Return the events of an array that may still run. A log shows them by their place, so the list only grows."""
    assert job.manifest
    total, earlier = progress["total"], sum(bool(each.ran_in) for each in (job.elements or {}).values())
    texts = [f"Items: {earlier:,} of {total:,} succeeded in earlier jobs, and do not run again"] if earlier else []
    tenths = range(10 * earlier // total + 1, min(10 * (progress["done"] + progress["failed"]) // total, 9) + 1)
    texts += [f"Items: {10 * tenth}% of {total:,} have ended" for tenth in tenths if total >= 10]
    return [Event(time=job.manifest["created"], text=text) for text in texts]


def _last_events(job: Observation, ran: Mapping[int, JobStatus], progress: Progress) -> list[Event]:
    assert job.manifest
    events = [
        Event(time=event["time"], text=f"Item {index}: {event['text']}")
        for index, status in ran.items()
        for event in status.events[1:]  # The first names the starting folder, which is the same for all.
    ][:_MAX_NOTES]
    texts = [f"Items: {report.describe(progress)}"]
    if job.results_file:
        texts.append(f"The results are over XCom's limit of 1 MiB, so result is None. They are in {job.results_file}")
    end = max((status.ended_at or 0 for status in ran.values()), default=0) or job.manifest["created"]
    return [*events, *(Event(time=end, text=text) for text in texts)]
