"""The supervisor: it runs one replica at a time, on the leader's orders, and reports how each run ends."""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import threading
import time
from typing import TYPE_CHECKING, Any, cast

from airflow_torchx.runtime import processes, record, trainer_processes
from airflow_torchx.runtime.event_loop import ENDING_SIGNALS, USER_SIGNALS, Loop
from airflow_torchx.runtime.leader_socket import Link
from airflow_torchx.runtime.node_check import Checks
from airflow_torchx.runtime.plan import Plan, slot_roles
from airflow_torchx.runtime.record import JobFolder
from airflow_torchx.runtime.replica import launch
from airflow_torchx.runtime.replica.event_relay import EventRelay
from airflow_torchx.runtime.replica.output import LogFiles
from airflow_torchx.runtime.replica.program import CannotStart
from airflow_torchx.runtime.replica.run import Exit, Run
from airflow_torchx.runtime.text import Redactor, storable
from airflow_torchx.runtime.usage.sampler import Sampler, as_line

if TYPE_CHECKING:
    from airflow_torchx.runtime.each.item import ItemRunner

#: For how long a supervisor tries to reach the leader, and the words by which the leader learns that it could not.
CONNECT_SECONDS = 60
UNREACHABLE = "cannot reach the job's leader"
# A scheduler may suspend with SIGTSTP, which the kernel drops for a program in a session of its own.
_PAUSES: dict[int, int] = {signal.SIGTSTP: signal.SIGSTOP, signal.SIGCONT: signal.SIGCONT}
# Below the range from which the kernel draws ports for outgoing connections, which could take ours meanwhile.
_PORTS = range(20000, 32000)


class Supervisor:
    def __init__(self, folder: JobFolder, plan: Plan, slot: int) -> None:
        self._folder, self._plan, self._slot = folder, plan, slot
        self._role = slot_roles(plan)[slot]
        self._loop = Loop((*ENDING_SIGNALS, *USER_SIGNALS, *_PAUSES), self._on_signal)
        self._run: Run | None = None
        self._checks: Checks | None = None
        self._logs: LogFiles | None = None
        self._sampler = Sampler(plan, self._role)
        self._disconnected = False
        self._active = False
        self._next_flush = self._next_activity_check = self._next_marker_check = 0.0
        self._fingerprint: int | None = None
        self._metrics_sent = 0
        self._event_relay: EventRelay | None = None
        #: Whether the current run was sent a signal, by us or by the scheduler.
        self._signalled = False
        self._items: ItemRunner | None = None

    def serve(self, addresses: list[str], port: int) -> None:
        """Connect to the leader, and carry out its orders until it hangs up and the program has ended."""
        processes.adopt_orphans()
        self._link, welcome = _connect(addresses, port, self._plan["token"])
        self._link.expire_after(welcome["node_timeout"])
        if self._plan["each"]:
            from airflow_torchx.runtime.each.item import ItemRunner

            self._items = ItemRunner(self._folder, self._plan, self._role, self._link.send)
        if self._link.is_remote:
            threading.Thread(target=self._kill_when_cut_off, daemon=True).start()
        self._loop.watch(self._link.socket.fileno(), self._on_orders)
        here = self._link.socket.getsockname()[0]
        self._link.send("hello", slot=self._slot, host=host_name(), address=here, port=_free_port())
        while self._run or not self._disconnected:
            self._loop.run_once(0.1 if self._checks or (self._run and self._run.ending) else 0.5)
            if self._checks and self._checks.done:
                self._link.send("checked", reports=self._checks.reports)
                self._checks = None
            if self._run:
                self._stop_if_replaced(self._run, welcome["run"])
                self._poll(self._run)
            self._send_samples()
        self._sampler.close()
        if self._checks:
            processes.kill_descendants()

    def _stop_if_replaced(self, run: Run, job_run: int) -> None:
        """While the leader is silent, read the job's markers: the scheduler may give up this host before we do."""
        if self._link.is_silent() and self._loop.now >= self._next_marker_check:
            self._next_marker_check = self._loop.now + 1
            with contextlib.suppress(OSError):
                if self._folder.stop_reason(job_run) in record.REPLACED:
                    self._handle_order(run, {"topic": "stop", "grace": 0})

    def _kill_when_cut_off(self) -> None:
        """Kill the program once the leader is out of reach, since a spare or a new job is about to take its place.

        This has a thread of its own, as the same cut may leave the main one waiting for the shared disk.
        """
        while not self._link.is_lost():
            time.sleep(1)
            if self._disconnected:
                return
        while processes.kill_descendants():
            time.sleep(0.1)
        with contextlib.suppress(OSError):
            self._link.socket.shutdown(socket.SHUT_RDWR)

    def _on_orders(self) -> None:
        orders = self._link.receive()
        if orders is None:  # The job is over or the leader died. Either way, nothing may run on.
            self._loop.forget(self._link.socket.fileno())
            self._disconnected = True
            orders = [{"topic": "stop", "grace": 0 if self._link.is_lost() else self._plan["grace"]}]
        for order in orders:
            if order["topic"] == "start":
                self._start(cast(launch.Assignment, order))
            elif order["topic"] == "check":
                self._checks = Checks(self._plan, self._role, host_name(), order)
            elif order["topic"] == "save":
                family = self._run.program.family() if self._run else []
                sent = trainer_processes.ask_to_save(family, order["signal"])
                self._signalled = self._signalled or bool(sent)
                self._link.send("asked_to_save", signals=sent)
            elif self._run:
                self._handle_order(self._run, order)

    def _handle_order(self, run: Run, order: dict[str, Any]) -> None:
        self._signalled = True
        if order["topic"] == "stop":
            run.stop(order["grace"])
        elif order["topic"] == "forward":
            run.program.forward(signal.Signals[order["signal"]])
        elif order["topic"] == "stacks":
            from airflow_torchx.runtime import stall

            self._write("stderr", stall.show_stacks(run.program.family()))

    def _on_signal(self, number: int) -> None:
        if number in _PAUSES:
            processes.send(processes.descendants(), _PAUSES[number])
            return
        self._signalled = True
        self._link.send("signalled", signal=signal.Signals(number).name)
        if self._run and number in ENDING_SIGNALS:
            self._run.stop(None)
            self._next_flush = 0

    def _start(self, assignment: launch.Assignment) -> None:
        self._replica = record.replica_name(self._role["name"], assignment["replica"])
        if self._plan["relay"] and assignment["replica"] == 0 and not self._role["helper"]:
            self._event_relay = self._event_relay or EventRelay(self._folder, self._plan)
        self._signalled = False
        try:
            self._logs = None if self._plan["relay"] else LogFiles(self._folder, self._replica)
            if self._items:
                prepared, self._metrics_sent = self._items.prepare(assignment), 0
            else:
                prepared = launch.prepare(self._folder, self._plan, self._role, assignment)
            self._run = Run(self._loop, prepared, self._plan, self._role, self._write)
            self._sampler.follow(prepared.folder)
        except (CannotStart, OSError) as error:
            exit_code = error.exit_code if isinstance(error, CannotStart) else 1
            message = storable(Redactor(self._plan["secrets"]).text(str(error)))
            failed = record.failure("application", message, exit_code=exit_code)
            self._report(Exit(exit_code=exit_code, error=failed, result=None, notes=[]))

    def _poll(self, run: Run) -> None:
        ended = run.poll()
        if ended or self._loop.now >= self._next_flush:
            # A run that is ending may soon get the scheduler's SIGKILL, which takes any output that waits.
            self._next_flush = self._loop.now + (0.3 if run.ending else 1)
            run.flush()
            if self._items:
                self._items.flush()
            if self._logs:
                self._logs.flush()
            if self._plan["relay"]:
                self._relay_metrics(run.launch.metrics_file)
            for events in self._event_relay.new_events(last=bool(ended)) if self._event_relay else ():
                self._write("events", events)
            if self._plan["stall_timeout"]:
                self._report_activity(run, self._plan["stall_timeout"])
        if ended:
            self._run = None
            if self._items:
                self._wait_for_signal(self._items.signal_wait())
            self._loop.deliver_signals()  # The leader must learn of a SIGTERM before the exit that it caused.
            self._report(ended)

    def _wait_for_signal(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not self._signalled and (left := deadline - time.monotonic()) > 0:
            self._loop.run_once(left)

    def _report(self, ended: Exit) -> None:
        if self._items:
            for stream in self._items.open_lines:  # The next item's output follows.
                self._write_replica(stream, b"\n")
            ended = self._items.finish(ended, signalled=self._signalled)
        logs, self._logs = self._logs, None
        if logs and (lost_output := logs.close()):
            ended["notes"].insert(0, lost_output)
        self._link.send("usage", totals=self._sampler.totals(), sample=None)
        self._link.send("exit", exit=ended, port=_free_port())

    def _write(self, stream: str, data: bytes) -> None:
        self._active = True
        self._write_replica(stream, self._items.write(stream, data) if self._items else data)

    def _write_replica(self, stream: str, data: bytes) -> None:
        if data and self._plan["relay"]:
            self._link.send("output", data, replica=self._replica, stream=stream)
        elif data and self._logs:
            self._logs.write(stream, data)

    def _send_samples(self) -> None:
        while self._sampler.samples:
            sample = self._sampler.samples.popleft()
            if self._run:
                relayed = as_line(sample) if self._plan["relay"] else b""
                self._link.send("usage", relayed, replica=self._replica, totals=self._sampler.totals(), sample=sample)
                if self._logs:
                    self._logs.write("usage", as_line(sample))

    def _relay_metrics(self, path: str) -> None:
        with contextlib.suppress(OSError), open(path, "rb") as file:
            file.seek(self._metrics_sent)
            for data in iter(lambda: file.read(1 << 20), b""):
                self._metrics_sent += len(data)
                self._write("metrics", data)

    def _report_activity(self, run: Run, stall_timeout: float) -> None:
        if not self._active and self._loop.now >= self._next_activity_check:
            from airflow_torchx.runtime import stall

            self._next_activity_check = self._loop.now + activity_interval(stall_timeout)
            now = stall.fingerprint(run.launch.metrics_file, run.launch.checkpoint_dir)
            self._active, self._fingerprint = self._fingerprint not in (None, now), now
        if self._active:
            self._active = False
            self._link.send("alive")


def activity_interval(stall_timeout: float) -> float:
    """Return the seconds between two checks of a silent replica's metrics and checkpoints."""
    return min(stall_timeout / 8, 60)


def host_name() -> str:
    """Return this host's name as the scheduler knows it, so that a later job can be kept off it."""
    return os.environ.get("TORCHX_HOST_NAME") or os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def _connect(addresses: list[str], port: int, token: str) -> tuple[Link, dict[str, Any]]:
    """Send the token to each address in turn, until the leader answers. Return the link and that answer."""
    deadline = time.monotonic() + CONNECT_SECONDS
    errors: dict[str, OSError] = {}
    while True:
        for address in addresses:
            try:
                return _authenticate(Link(socket.create_connection((address, port), timeout=5)), token)
            except OSError as error:
                errors[address] = error
            if time.monotonic() > deadline and len(errors) == len(addresses):
                tried = ", ".join(f"{name} ({error.strerror or error})" for name, error in errors.items())
                remedy = 'if a firewall is in the way, name an open port in cfg["leader_port"]'
                raise SystemExit(f"{host_name()} {UNREACHABLE} on port {port} of {tried}; {remedy}")
        time.sleep(0.5)


def _authenticate(link: Link, token: str) -> tuple[Link, dict[str, Any]]:
    link.socket.sendall(token.encode())
    for messages in iter(link.receive, None):
        if messages:
            return link, messages[0]
    link.close()
    raise ConnectionError("it hung up")


def _free_port() -> int:
    while True:
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("", port))
            return port


def main(arguments: list[str]) -> int:
    """Run a supervisor. Arguments: FOLDER ADDRESSES PORT FIRST_SLOT [RANK_VARIABLE], whose value adds to the slot."""
    path, addresses, port, first_slot, *rank_variable = arguments
    slot = int(first_slot) + sum(int(os.environ[name]) for name in rank_variable)
    folder = JobFolder(path)
    known = [address for address in os.path.expandvars(addresses).split(",") if not address.startswith("$")]
    Supervisor(folder, record.read_plan(folder), slot).serve(list(dict.fromkeys(known)), int(port))
    return 0
