"""The leader, one per job: it claims the key, starts the supervisors, runs the replica group and writes the record."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import signal
import sys
import time
from typing import Any

from airflow_torchx.runtime import atomic_files, node_check, processes, record, secret_files
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.checkpoint_watch import CheckpointWatch
from airflow_torchx.runtime.event_loop import ENDING_SIGNALS, USER_SIGNALS, Loop
from airflow_torchx.runtime.fence import POLL_SECONDS, Fence
from airflow_torchx.runtime.record import Event, Failure, JobFolder, Record, failure
from airflow_torchx.runtime.record_writer import RecordWriter
from airflow_torchx.runtime.replica.output import LogFiles
from airflow_torchx.runtime.replica.working_directory import starting_folder
from airflow_torchx.runtime.replica_group import ReplicaGroup
from airflow_torchx.runtime.supervisor import CONNECT_SECONDS, UNREACHABLE, activity_interval, host_name
from airflow_torchx.runtime.supervisor_sockets import Connections
from airflow_torchx.runtime.time_limit import TimeLimit
from airflow_torchx.runtime.usage.tracker import UsageTracker

#: Seconds for all supervisors to join, for a stalled program to print its stacks, and for supervisors to exit.
_JOIN_SECONDS, _STACKS_SECONDS, _EXIT_SECONDS = 600, 2, 5
#: Seconds to wait for another job to give up a fixed port.
_PORT_WAIT = 100
_MAX_EVENTS = 1000
_CANCELLED = failure("cancelled", "the job was cancelled")


def claim(folder: JobFolder, scheduler_id: str) -> bool:
    """Return whether this job may run: no other has its key, and the key is not withdrawn."""
    atomic_files.write(folder.claim, scheduler_id.encode(), replace=False)
    holder = atomic_files.read(folder.claim)
    # Whoever withdraws a key writes first and looks for jobs second. We claim first and look second, so one sees it.
    if holder != scheduler_id or folder.is_withdrawn():
        print(f"Job {scheduler_id} runs nothing: its key is withdrawn or taken by {holder}", file=sys.stderr)
        return False
    return True


def lead(allocation: Allocation) -> int:
    """Run the job, unless another has its key or the key was withdrawn. Return the exit code for the scheduler."""
    folder = allocation.folder
    if not claim(folder, allocation.scheduler_id):
        return 1
    error = Leader(allocation).run()
    # The scheduler is asked only about a job that has secrets. The worker deletes any other plan soon enough.
    keep_plan = allocation.enforces_limits and (not allocation.plan["secrets"] or allocation.may_requeue(error))
    with contextlib.suppress(OSError):
        keep_plan = keep_plan and not folder.is_withdrawn()
    secret_files.remove_secrets(folder, keep_plan=keep_plan)
    return (error["exit_code"] or 1) if error else 0


class Leader:
    """Turns messages, signals and timers into events for the replica group, and sends the orders that follow."""

    def __init__(self, allocation: Allocation) -> None:
        self._allocation, self._folder, self._plan = allocation, allocation.folder, allocation.plan
        checks = functools.partial(node_check.orders, allocation)
        self._checkpoints = CheckpointWatch(self._plan["checkpoint_dir"])
        self._sweep: Sweep | None = None
        if self._plan["each"]:
            from airflow_torchx.runtime.each.sweep import Sweep

            self._sweep = Sweep(self._folder, self._plan, checks, self._checkpoints.note_progress)
        roles, grace = self._plan["roles"], self._plan["grace"]
        self._group = self._sweep.group if self._sweep else ReplicaGroup(roles, grace, checks)
        self._loop = Loop(ENDING_SIGNALS + USER_SIGNALS, lambda n: self._on_signal(signal.Signals(n).name))
        self._connections = Connections(self._loop, allocation, self._group, self._on_message)
        self._time_limit = TimeLimit(allocation, self._group)
        self._fence = Fence(allocation)
        self._usage = UsageTracker(allocation, self._group)
        self._writer = RecordWriter(self._folder)
        self._events: list[Event] = []
        #: Names a host that is cut off. It is saved at once, as the scheduler may kill us before the job has ended.
        self._host_failure: Failure | None = None
        self._reported_signals: set[str] = set()
        self._relayed_logs: dict[str, LogFiles] = {}
        self._stalled_at = math.inf
        self._next_save = self._next_tick = self._next_marker_check = self._next_link_check = 0.0

    def run(self) -> Failure | None:
        """Run the job to its end, and return why it failed, if it did."""
        group = self._group
        try:
            self._start()
        except OSError as error:
            group.halt(failure("application", f"the job could not start: {error}", host=host_name()))
        while not group.ended:
            self._save()
            self._loop.run_once(0.25)
            self._tick()
            if self._sweep:
                self._sweep.save()
            for order in group.orders:
                self._connections.send(order.slot, order.topic, **order.fields)
            group.orders.clear()
        if self._sweep:
            self._sweep.close()
        group.notes += filter(None, [logs.close() for logs in self._relayed_logs.values()])
        if group.result:
            group.notes += group.result["notices"]
        if group.error and group.error["kind"] == "node_failure":
            self._stop_supervisors()
            group.error = self._allocation.node_failure_cause(group.error)
        if not group.error and self._allocation.is_being_preempted():  # The script's steps saved and exited with 0.
            group.error = failure("preempted", "the job was preempted")
        self._checkpoints.finish()
        self._fence.check_markers()
        self._save(now=True)
        self._stop_supervisors()
        return group.error

    def _start(self) -> None:
        text = atomic_files.read(self._folder.record)
        earlier = record.decode(text) if text else None
        if earlier:
            self._events, self._usage.earlier = earlier["events"], earlier.get("usage", [])
            self._checkpoints.progressed_earlier = bool(earlier.get("made_progress"))
            self._group.notes.append("The scheduler requeued the job, and it runs again")
            self._fence.announce_requeue()
        self._allocation.read_log(consume=True)
        left, began = self._allocation.seconds_left(), time.monotonic()
        cwd, what = starting_folder(self._plan)
        self._group.notes.append(f"The job starts in {cwd} ({what})")
        self._node_timeout = self._allocation.node_timeout()
        if left:
            # Unpacking a workspace can take minutes, which the loop's clock would take for a suspension.
            self._time_limit.start(left, time.monotonic() - began)
        # An earlier run that left no outcome may be alive on a host that is cut off.
        port = self._listen(after=record.FENCE_SECONDS if earlier and not earlier["ended"] else 0)
        if self._sweep:
            self._sweep.open()
        if not port:
            return
        if self._allocation.enforces_limits:
            self._fence.start_watchdog(self._node_timeout)
        else:
            processes.adopt_orphans()
        self._allocation.start_supervisors(port)
        self._checkpoints.start()
        self._connections.raise_file_limit()  # Only now, so that the replicas keep the site's limit.

    def _listen(self, after: float) -> int | None:
        """Open the port ``after`` seconds, unless the job ends first. Jobs with one ``leader_port`` take turns."""
        while not self._group.ended:
            try:
                if self._loop.now >= after:
                    return self._connections.listen(self._node_timeout, self._fence.run)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or self._loop.now > _PORT_WAIT:
                    raise
            self._loop.run_once(0.5)
            self._halt_if_withdrawn()
        return None

    def _on_message(self, slot: int, message: dict[str, Any]) -> None:
        if message["topic"] == "exit":
            self._time_limit.before_exit()
            self._group.exited(slot, message["exit"], message["port"])
        elif message["topic"] == "checked":
            self._group.checked(slot, message["reports"])
        elif message["topic"] == "signalled":
            self._on_signal(message["signal"], slot)
        elif message["topic"] == "asked_to_save":
            self._time_limit.on_signals_sent(slot, message["signals"])
        elif message["topic"] == "output":
            self._write_relayed(message["replica"], message["stream"], message["data"])
        elif message["topic"] == "item_output" and self._sweep:
            self._sweep.write_relayed(message["index"], message["stream"], message["data"])
        elif message["topic"] == "usage":
            self._usage.add(slot, message["totals"], message["sample"])
            if message["data"]:
                self._write_relayed(message["replica"], "usage", message["data"])

    def _write_relayed(self, replica: str, stream: str, data: bytes) -> None:
        with contextlib.suppress(OSError):
            if replica not in self._relayed_logs:
                self._relayed_logs[replica] = LogFiles(self._folder, replica)
            self._relayed_logs[replica].write(stream, data)

    def _on_signal(self, name: str, slot: int | None = None) -> None:
        """Handle a signal that reached the leader itself, or the supervisor in ``slot``."""
        if name not in self._allocation.interruptions:
            self._time_limit.on_user_signal(name, self._loop.now)
            if slot is None:
                self._group.broadcast("forward", signal=name)
            elif not self._allocation.signals_programs():
                self._connections.send(slot, "forward", signal=name)
        elif slot is None:
            self._on_ending_signal(name, for_shell=self._allocation.is_batch_shell())
        elif name not in self._reported_signals:  # Every supervisor reports the same one.
            self._reported_signals.add(name)
            self._on_ending_signal(name, for_shell=False)

    def _on_ending_signal(self, name: str, *, for_shell: bool) -> None:
        if self._halt_if_withdrawn():
            return
        if host := self._connections.silent_host():  # The signal has reached this host, so the fault is at that one.
            self._blame(host)
        state = self._allocation.state()
        if state == "cancelled":
            # The marker says so even if the scheduler kills us before the replicas end, and then forgets the job.
            with contextlib.suppress(OSError):
                atomic_files.write(self._folder.withdrawn, record.CANCELLED.encode(), replace=False)
            self._group.halt(_CANCELLED)
            return
        kind = "time_limit" if self._time_limit.is_near(self._loop.now) else self._allocation.interruptions[name]
        error = failure(kind, f"the job was ended from outside, with {name}")
        if for_shell and state != "ending":
            self._group.interrupt(error, "forward", signal=name)
        else:
            self._group.interrupt(error, "stop", grace=self._allocation.grace_after(name))

    def _halt_if_withdrawn(self) -> bool:
        withdrawn = self._fence.check_markers()
        if withdrawn:
            self._group.halt(_CANCELLED)
        return withdrawn

    def _blame(self, host: str) -> Failure:
        self._host_failure = failure("node_failure", "the host was cut off from the network", host=host)
        self._save(now=True)
        return self._host_failure

    def _tick(self) -> None:
        group, now = self._group, self._loop.now
        if now < self._next_tick or group.ended:
            return
        self._next_tick = now + 0.5
        if now >= self._next_marker_check:
            # Where there is a scheduler, its signal comes sooner, and the shared disk is spared.
            self._next_marker_check = now + (POLL_SECONDS if self._allocation.enforces_limits else 0)
            self._halt_if_withdrawn()
        self._allocation.update_group(group)
        self._checkpoints.is_ending = group.winding_down
        if now >= self._next_link_check:
            self._next_link_check = now + 0.9
            self._check_links()
            self._usage.check_gpus()
            for logs in self._relayed_logs.values():
                logs.flush()
        self._time_limit.tick(now)
        if not group.started:
            self._check_joining()
        elif self._plan["stall_timeout"] and not group.checking:
            self._check_stall(self._plan["stall_timeout"])

    def _check_links(self) -> None:
        dead = self._connections.take_dead_slots()
        is_alone = dead and not self._group.interrupted and not self._connections.reaches_another_host()
        if is_alone and self._fence.kill_if_isolated():  # It is this host that is cut off, and not the others.
            self._group.halt(self._blame(host_name()))
        for slot in dead:
            self._group.slot_lost(slot, f"the host did not answer for {self._node_timeout:g} s")

    def _check_joining(self) -> None:
        # The srun or blaunch of a supervisor that cannot reach us may run on, with those that can.
        log = self._allocation.read_log() if self._loop.now > CONNECT_SECONDS / 2 else ""
        unreachable = next((line for line in log.splitlines() if UNREACHABLE in line), None)
        problem = unreachable or self._allocation.start_failure()
        is_late = self._loop.now > self._connections.last_message_at + _JOIN_SECONDS
        if problem or (is_late and self._allocation.enforces_limits):
            log = self._allocation.read_log()[-2000:].strip()
            first_line = log.partition("\n")[0]
            if problem:
                message = f"the replicas could not be started: {unreachable or first_line or problem}"
            else:
                message = f"some hosts did not start their replicas in {_JOIN_SECONDS} s"
            self._group.halt(failure("application" if problem else "node_failure", message, traceback=log or None))

    def _check_stall(self, timeout: float) -> None:
        # A metric or a checkpoint is only noticed at a supervisor's next check.
        deadline = self._connections.last_message_at + timeout + activity_interval(timeout) + 1
        if self._loop.now > deadline and not self._group.winding_down:
            self._stalled_at = self._loop.now
            message = f"no replica wrote output, a metric or a checkpoint for {timeout:g} s"
            self._group.notes.append(f"Stalled: {message}. Python stacks follow, where they can be had")
            self._group.interrupt(failure("stalled", message), "stacks")
        elif self._loop.now > self._stalled_at + _STACKS_SECONDS:
            self._stalled_at = math.inf
            self._group.broadcast("stop", grace=self._plan["grace"])

    def _save(self, *, now: bool = False) -> None:
        group = self._group
        if self._loop.now < self._next_save and not now:
            return
        self._next_save = self._loop.now + 0.2 + len(group.replicas) / 1000  # A larger record is made less often.
        self._events += [Event(time=time.time(), text=note) for note in group.notes][: _MAX_EVENTS - len(self._events)]
        group.notes.clear()
        result = group.result if group.ended else None
        current = Record(
            version=record.VERSION,
            scheduler_id=self._allocation.scheduler_id,
            host=host_name(),
            ended=group.ended,
            error=group.error if group.ended else self._host_failure,
            has_result=result is not None,
            result=result["value"] if result else None,
            replicas=[replica.record() for replica in group.replicas],
            restarts=group.restarts,
            events=self._events,
            usage=self._usage.runs(self._checkpoints.changed_at),
            made_progress=self._checkpoints.made_progress,
            failed_hosts=group.failed_hosts,
        )
        if self._sweep:
            self._sweep.add_to(current)
        self._writer.save(current)

    def _stop_supervisors(self) -> None:
        self._connections.close()
        deadline = self._loop.now + _EXIT_SECONDS
        while self._allocation.has_live_supervisors() and self._loop.now < deadline:
            self._loop.run_once(0.1)
        if not self._allocation.enforces_limits:  # A supervisor that was killed left its program to us.
            processes.kill_descendants()
