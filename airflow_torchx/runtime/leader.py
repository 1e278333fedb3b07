"""The leader: one per job. It claims the record, gathers the supervisors, and keeps the record true."""

from __future__ import annotations

import contextlib
import errno
import functools
import math
import resource
import signal
import socket
import sys
import time
from typing import Any

from airflow_torchx.runtime import fence, processes, record, secret_files, uncached
from airflow_torchx.runtime.allocation import Allocation
from airflow_torchx.runtime.link import Link
from airflow_torchx.runtime.listener import Listener, open_port
from airflow_torchx.runtime.loop import ENDING_SIGNALS, USER_SIGNALS, Loop
from airflow_torchx.runtime.output import LogFiles
from airflow_torchx.runtime.record import Event, Record, failure
from airflow_torchx.runtime.record_writer import RecordWriter
from airflow_torchx.runtime.replica_group import ReplicaGroup
from airflow_torchx.runtime.supervisor import CONNECT_SECONDS, UNREACHABLE, host_name, look_interval
from airflow_torchx.runtime.time_limit import TimeLimit
from airflow_torchx.runtime.working_directory import starting_folder

#: Seconds for all supervisors to join, for a stalled program to print its stacks, and for supervisors to leave.
_JOIN, _STACKS, _LEAVE = 600, 2, 5
#: Seconds to wait for another job to give up a fixed port.
_PORT_WAIT = 100
#: Seconds from losing a link until the program at its other end is dead. Its supervisor loses the link within a
#: keep-alive of the leader, and then sends SIGKILL.
_FENCE = 15
#: Descriptors that the leader needs besides those for each seat's link and relayed output.
_OWN_FILES = 256
_MOST_EVENTS = 1000


def lead(allocation: Allocation) -> int:
    """Run the job, unless another has its key or the key was withdrawn. Return the exit code for the scheduler."""
    folder = allocation.folder
    record.write(folder.claim, allocation.scheduler_id.encode(), replace=False)
    holder = record.read(folder.claim)
    # Whoever withdraws a key writes first and looks for jobs second. We claim first and look second: none slips by.
    if holder != allocation.scheduler_id or folder.is_withdrawn():
        print(f"Job {allocation.scheduler_id} runs nothing: its key is withdrawn or taken by {holder}", file=sys.stderr)
        return 1
    error = Leader(allocation).run()
    secret_files.remove_secrets(folder, keep_plan=_may_be_requeued(allocation, error))
    return (error["exit_code"] or 1) if error else 0


def _may_be_requeued(allocation: Allocation, error: record.Failure | None) -> bool:
    if not allocation.enforces_limits or _is_withdrawn(allocation.folder):
        return False
    # The scheduler is asked only about a job that has secrets. The worker deletes any other plan soon enough.
    return not allocation.plan["secrets"] or allocation.may_requeue(error)


def _is_withdrawn(folder: record.JobFolder) -> bool:
    """Tell whether the key is known to be withdrawn. A job that runs outlasts a fault of the disk."""
    with contextlib.suppress(OSError):
        return folder.is_withdrawn()
    return False


class Leader:
    def __init__(self, allocation: Allocation) -> None:
        self._allocation, self._folder, self._plan = allocation, allocation.folder, allocation.plan
        self._group = ReplicaGroup(self._plan["roles"], self._plan["grace"])
        self._loop = Loop(ENDING_SIGNALS + USER_SIGNALS, lambda n: self._on_signal(signal.Signals(n).name))
        self._links: dict[int, Link] = {}
        self._seats: dict[Link, int] = {}
        self._listener: Listener | None = None
        self._time_limit = TimeLimit(allocation, self._group)
        #: When each seat whose link was lost can be given up.
        self._cut_off: dict[int, float] = {}
        self._signals_heard: set[str] = set()
        #: How many times the scheduler has requeued the job.
        self._run = 0
        self._watchdog = fence.IsolationWatchdog(allocation)
        #: The host that is cut off. It goes on record at once, as the scheduler may kill us before the job has ended.
        self._failed_host: record.Failure | None = None
        self._events: list[Event] = []
        self._writer = RecordWriter(self._folder)
        #: By replica, where the supervisors relay their output.
        self._logs: dict[str, LogFiles] = {}
        self._next_save = 0.0
        self._alive_at = 0.0
        self._stalled_at = math.inf
        self._next_chores = self._next_look = self._next_second = 0.0

    def run(self) -> record.Failure | None:
        group = self._group
        try:
            self._begin()
        except OSError as error:
            group.halt(failure("application", f"the job could not start: {error}", host=host_name()))
        while not group.ended:
            self._save()
            self._loop.turn(0.25)
            self._keep_time()
            for order in group.orders:
                if order.seat in self._links:
                    self._links[order.seat].send(order.topic, **order.fields)
            group.orders.clear()
        group.notes += filter(None, [logs.close() for logs in self._logs.values()])
        if group.result:
            group.notes += group.result["notices"]
        if group.error and group.error["kind"] == "node_failure":
            self._dismiss()
            group.error = self._allocation.explain(group.error)
        self._halt_if_withdrawn()
        self._save()
        self._dismiss()
        return group.error

    def _begin(self) -> None:
        text = record.read(self._folder.record)
        earlier = record.decode(text) if text else None
        if earlier:
            self._events = earlier["events"]
            self._group.notes.append("The scheduler requeued the job, and it runs again")
            self._announce_requeue()
        self._allocation.read_log(consume=True)
        left, began = self._allocation.seconds_left(), time.monotonic()
        cwd, what = starting_folder(self._plan)
        self._group.notes.append(f"The job starts in {cwd} ({what})")
        self._node_timeout = self._allocation.node_timeout()
        if left:
            # Unpacking a workspace can take minutes, which the loop's clock would take for a suspension.
            self._time_limit.begin(left, time.monotonic() - began)
        while earlier and not earlier["ended"] and self._loop.now < record.FENCE_SECONDS and not self._group.ended:
            self._loop.turn(0.5)  # The earlier run may be alive on a host that is cut off.
        self._listener = self._listen()
        if not self._listener:
            return
        if self._allocation.enforces_limits:
            self._watchdog.start(self._node_timeout)
        else:
            processes.adopt_orphans()
        self._allocation.start_supervisors(self._listener.port)
        # Only now, so that the replicas keep the site's limit.
        _allow_open_files(self._allocation.seats * (1 + len(record.STREAMS) * self._plan["relay"]) + _OWN_FILES)

    def _announce_requeue(self) -> None:
        self._run = 1
        while uncached.exists(self._folder.requeue_marker(self._run)):
            self._run += 1
        with contextlib.suppress(OSError):  # A job can start on a full disk.
            record.write(self._folder.requeue_marker(self._run), b"")

    def _listen(self) -> Listener | None:
        """Open the port, unless the job ends first. Jobs with one ``leader_port`` take turns on a host."""
        while not self._group.ended:
            try:
                server = open_port(self._allocation.addresses(), self._plan["leader_port"])
                return Listener(self._loop, server, self._plan["token"], self._welcome)
            except OSError as error:
                if error.errno != errno.EADDRINUSE or self._loop.now > _PORT_WAIT:
                    raise
            self._loop.turn(0.5)
            self._halt_if_withdrawn()
        return None

    def _welcome(self, connection: socket.socket) -> None:
        link = Link(connection)
        link.expire_after(self._node_timeout)
        link.send("welcome", node_timeout=self._node_timeout, run=self._run)
        self._loop.watch(connection.fileno(), functools.partial(self._listen_to, link))

    def _listen_to(self, link: Link) -> None:
        messages = link.receive()
        for message in messages or ():
            if link in self._seats:
                self._on_message(self._seats[link], message)
            elif not self._admit(link, message):
                messages = None
                break
        if messages is None:
            self._hang_up(link)
            if link in self._seats:
                self._group.vanished(self._seats[link])

    def _admit(self, link: Link, hello: dict[str, Any]) -> bool:
        seat, host = hello["seat"], hello["host"]
        if self._group.seats[seat].host or self._group.ended:
            return False
        self._links[seat], self._seats[link] = link, seat
        self._alive_at = self._loop.now
        self._group.joined(seat, host, self._allocation.peer_address(host, hello["address"]), hello["port"])
        if self._group.started and self._listener:
            self._listener.close()
        return True

    def _hang_up(self, link: Link) -> None:
        self._loop.forget(link.socket.fileno())
        link.close()
        self._links.pop(self._seats.get(link, -1), None)

    def _on_message(self, seat: int, message: dict[str, Any]) -> None:
        self._alive_at = self._loop.now
        if message["topic"] == "exit":
            self._time_limit.before_exit()
            self._group.exited(seat, message["exit"], message["port"])
        elif message["topic"] == "signalled":
            self._on_signal(message["signal"], seat)
        elif message["topic"] == "asked_to_save":
            self._time_limit.on_answer(seat, message["signals"])
        elif message["topic"] == "output":
            with contextlib.suppress(OSError):
                if message["replica"] not in self._logs:
                    self._logs[message["replica"]] = LogFiles(self._folder, message["replica"])
                self._logs[message["replica"]].write(message["stream"], message["data"])
        elif message["topic"] == "note":
            self._group.notes.append(message["text"])

    def _on_signal(self, name: str, seat: int | None = None) -> None:
        """Take a signal that reached the leader itself, or the supervisor on ``seat``."""
        if name not in self._allocation.interruptions:
            self._time_limit.on_user_signal(name, self._loop.now)
            if seat is None:
                self._group.tell("forward", signal=name)
            elif not self._allocation.signals_programs():
                self._links[seat].send("forward", signal=name)
        elif seat is None or name not in self._signals_heard:  # Every supervisor reports the same one.
            if seat is not None:
                self._signals_heard.add(name)
            self._on_ending_signal(name, for_shell=seat is None and self._allocation.is_batch_shell())

    def _on_ending_signal(self, name: str, *, for_shell: bool) -> None:
        if self._halt_if_withdrawn():
            return
        silent = [*self._cut_off, *(seat for seat, link in self._links.items() if link.is_silent())]
        if silent:  # The scheduler's signal has reached this host, so the fault is at the other end.
            self._blame(self._group.seats[silent[0]].host)
        state = self._allocation.state()
        if state == "cancelled":
            # The marker says so even if the scheduler kills us before the replicas end, and then forgets the job.
            with contextlib.suppress(OSError):
                record.write(self._folder.withdrawn, record.CANCELLED.encode(), replace=False)
            self._halt_as_cancelled()
            return
        kind = "time_limit" if self._time_limit.is_near(self._loop.now) else self._allocation.interruptions[name]
        error = failure(kind, f"the job was ended from outside, with {name}")
        if for_shell and state != "ending":
            self._group.interrupt(error, "forward", signal=name)
        else:
            self._group.interrupt(error, "stop", grace=self._allocation.grace_after(name))

    def _halt_if_withdrawn(self) -> bool:
        try:
            reason = self._folder.stop_reason(self._run)
        except OSError:  # A job that runs outlasts a fault of the disk.
            return False
        self._watchdog.reset()
        if reason in (record.REQUEUED, record.REVOKED) and self._allocation.enforces_limits:
            self._allocation.kill_programs()
            # The record and the folder are no longer this run's to change.
            raise SystemExit(f"Job {self._allocation.scheduler_id} was {reason}, so its run on {host_name()} is killed")
        if reason:
            self._halt_as_cancelled()
        return bool(reason)

    def _blame(self, host: str | None) -> record.Failure:
        self._failed_host = failure("node_failure", "the host was cut off from the network", host=host)
        self._next_save = 0.0
        self._save()
        return self._failed_host

    def _halt_as_cancelled(self) -> None:
        self._group.halt(failure("cancelled", "the job was cancelled"))

    def _keep_time(self) -> None:
        group, now = self._group, self._loop.now
        if now < self._next_chores or group.ended:
            return
        self._next_chores = now + 0.5
        if now >= self._next_look:
            # Where there is a scheduler, its signal tells sooner, and the shared disk is spared.
            self._next_look = now + (fence.POLL_SECONDS if self._allocation.enforces_limits else 0)
            self._halt_if_withdrawn()
        self._allocation.brief(group)
        if now >= self._next_second:
            self._next_second = now + 0.9
            self._check_links()
            for logs in self._logs.values():
                logs.flush()
        self._time_limit.tick(now)
        if not group.started:
            self._check_joining()
        elif self._plan["stall_timeout"]:
            self._check_stall(self._plan["stall_timeout"])

    def _check_links(self) -> None:
        """Give up the hosts that were silent for longer than the scheduler allows, once their programs are dead."""
        now = self._loop.now
        for seat, link in list(self._links.items()):
            if link.is_lost():
                self._hang_up(link)
                self._cut_off[seat] = now + _FENCE
        dead = [seat for seat, dead_at in self._cut_off.items() if now >= dead_at]
        alone = dead and not any(link.is_remote for link in self._links.values())
        if alone and not self._failed_host and not fence.is_confirmed(self._allocation):
            self._allocation.kill_programs()  # It is this host that is cut off.
            self._group.halt(self._blame(host_name()))
        for seat in dead:
            del self._cut_off[seat]
            self._group.vanished(seat, f"the host did not answer for {self._node_timeout:g} s")

    def _check_joining(self) -> None:
        # The starter of a supervisor that cannot reach us may run on, with those that can.
        said = self._allocation.read_log() if self._loop.now > CONNECT_SECONDS / 2 else ""
        unreachable = next((line for line in said.splitlines() if UNREACHABLE in line), None)
        trouble = unreachable or self._allocation.trouble()
        if trouble:
            said = self._scheduler_said()
            first_line = said.partition("\n")[0]
            message = f"the replicas could not be started: {unreachable or first_line or trouble}"
            self._group.halt(failure("application", message, traceback=said or None))
        elif self._allocation.enforces_limits and self._loop.now > self._alive_at + _JOIN:
            message = f"some hosts did not start their replicas in {_JOIN} s"
            self._group.halt(failure("node_failure", message, traceback=self._scheduler_said() or None))

    def _scheduler_said(self) -> str:
        """Return the end of the log in which the starters, and supervisors that could not join, say why."""
        return self._allocation.read_log()[-2000:].strip()

    def _check_stall(self, timeout: float) -> None:
        # A metric or a checkpoint is only noticed at a supervisor's next look.
        if self._loop.now > self._alive_at + timeout + look_interval(timeout) + 1 and not self._group.winding_down:
            self._stalled_at = self._loop.now
            message = f"no replica wrote output, a metric or a checkpoint for {timeout:g} s"
            self._group.notes.append(f"Stalled: {message}. Python stacks follow, where they can be had")
            self._group.interrupt(failure("stalled", message), "stacks")
        elif self._loop.now > self._stalled_at + _STACKS:
            self._stalled_at = math.inf
            self._group.tell("stop", grace=self._plan["grace"])

    def _save(self) -> None:
        group, now = self._group, self._loop.now
        if now < self._next_save and not group.ended:
            return
        self._next_save = now + 0.2 + len(group.replicas) / 1000  # A larger record is made less often.
        self._events += [Event(time=time.time(), text=note) for note in group.notes][: _MOST_EVENTS - len(self._events)]
        group.notes.clear()
        result = group.result if group.ended else None
        current = Record(
            version=record.VERSION,
            scheduler_id=self._allocation.scheduler_id,
            host=host_name(),
            ended=group.ended,
            error=group.error if group.ended else self._failed_host,
            has_result=result is not None,
            result=result["value"] if result else None,
            replicas=[replica.record() for replica in group.replicas],
            restarts=group.restarts,
            events=self._events,
        )
        self._writer.save(current)

    def _dismiss(self) -> None:
        for link in list(self._links.values()):
            self._hang_up(link)
        deadline = self._loop.now + _LEAVE
        while self._allocation.busy() and self._loop.now < deadline:
            self._loop.turn(0.1)
        if not self._allocation.enforces_limits:  # A supervisor that was killed left its program to us.
            processes.kill_descendants()


def _allow_open_files(needed: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < needed:  # No limit is -1.
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(needed, hard) if hard >= 0 else needed, hard))
