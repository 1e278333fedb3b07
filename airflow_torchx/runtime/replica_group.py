"""Decides when a job's replicas start, stop and restart. It does no I/O: events come in, and orders go out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from airflow_torchx.runtime.plan import RolePlan
from airflow_torchx.runtime.record import Failure, failure
from airflow_torchx.runtime.replica import cause
from airflow_torchx.runtime.role_hosts import host_variables
from airflow_torchx.runtime.slots import SUPERVISOR_GONE, Order, Replica, Slot

if TYPE_CHECKING:
    from airflow_torchx.runtime.node_check import Report
    from airflow_torchx.runtime.replica.result import Result
    from airflow_torchx.runtime.replica.run import Exit
    from airflow_torchx.runtime.slots import NodeChecks

#: Characters of a failed host's cause that the record keeps. A whole cluster may fail a check.
_MAX_CAUSE = 300


class ReplicaGroup:
    """The state of all replicas. Only the first event of a failure scans them all."""

    def __init__(self, roles: list[RolePlan], grace: float, checks: NodeChecks = lambda _: {}) -> None:
        self.slots: list[Slot] = []
        self.replicas: list[Replica] = []
        for role in roles:
            slots = [Slot(len(self.slots) + n, role) for n in range(role["seats"])]
            self.slots += slots
            self.replicas += [Replica(role, n, slots[n]) for n in range(role["replicas"])]
        #: What is to be sent to the supervisors, and shown to the user. The leader empties both.
        self.orders: list[Order] = []
        self.notes: list[str] = []
        self.started = self.ended = False
        self.error: Failure | None = None
        self.restarts = 0
        #: The cause for each host that was found at fault, or that the job went on without.
        self.failed_hosts: dict[str, str] = {}
        #: The slots whose node checks are still running.
        self.checking: set[int] = set()
        self._checks = checks
        self._failed_checks: dict[str | None, Failure] = {}
        self._grace = grace
        self._port = 0
        #: The variables that name each role's hosts. They are worked out anew only after a replica has moved.
        self._role_hosts: dict[str, str] | None = None
        self._restarts_used = {role["name"]: 0 for role in roles}
        self._joined = 0
        self._running: dict[Replica, None] = {}
        #: How many running replicas are not helpers.
        self._working = 0
        #: Whether the outcome is final, and only helpers are left to stop.
        self._settled = False
        #: By role, how many replicas run or have succeeded, and the idle slots, longest idle first.
        self._healthy: Counter[str] = Counter()
        self._spares: dict[str, dict[Slot, None]] = {role["name"]: {} for role in roles}
        for slot in self.slots:
            if not slot.replica:
                self._spares[slot.role["name"]][slot] = None
        # The current incident: its failures in order of arrival, the replicas that it stops, the roles that it
        # stops whole, and how many of those replicas still run.
        self._failures: list[tuple[Replica, Failure]] = []
        self._affected: set[Replica] = set()
        self._affected_roles: set[str] = set()
        self._stopping = 0
        self._halted: Failure | None = None
        self.interrupted: Failure | None = None

    @property
    def result(self) -> Result | None:
        replica = self._replica_with_result()
        return replica.result if replica else None

    def _replica_with_result(self) -> Replica | None:
        """Return the replica whose result is the job's: the first that has one and is not a helper."""
        return next((each for each in self.replicas if each.result and not each.role["helper"]), None)

    @property
    def winding_down(self) -> bool:
        return bool(self._halted or self.interrupted or self._failures or self._settled)

    def joined(self, number: int, host: str, address: str, port: int) -> None:
        slot = self.slots[number]
        slot.host, slot.address, slot.port = host, address, port
        self._joined += 1
        if self._joined == len(self.slots) and not self.ended:
            self.started = True
            checks = self._checks(self.slots)
            self.checking = set(checks)
            self.orders += [Order(each, "check", fields) for each, fields in checks.items()]
            if not checks:
                self._start(self.replicas)

    def checked(self, number: int, reports: Sequence[Report]) -> None:
        """Take a slot's reports. After the last, start the replicas on hosts that have passed, or end the job."""
        self.notes += [report["note"] for report in reports if report["note"]]
        for error in filter(None, (report["error"] for report in reports)):
            self._failed_checks.setdefault(error["host"], error)
        self.checking.discard(number)
        if self.checking or self.ended:
            return
        for host, error in self._failed_checks.items():
            self.notes.append(f"{host} cannot be used: {error['message']}")
            self._give_up_host(host, error)
        moves = self._find_slots(self.replicas, None)
        # A batch script has no slot on its other hosts, and so no spare for them.
        without_slots = self._failed_checks.keys() - {slot.host for slot in self.slots}
        if moves is None or without_slots:
            needed = without_slots | {replica.slot.host for replica in self.replicas}
            self.halt(next(error for host, error in self._failed_checks.items() if host in needed))
        else:
            self._move(moves)
            self._start(self.replicas)

    def exited(self, number: int, ended: Exit, port: int) -> None:
        slot = self.slots[number]
        slot.port, replica = port, slot.replica
        self.notes += ended.get("notes", [])
        if replica:
            replica.exit_code, replica.result = ended["exit_code"], ended["result"]
            was_stopped = replica.stopping and (self._settled or not ended["error"])
            self._set_state(replica, "CANCELLED" if was_stopped else "FAILED" if ended["exit_code"] else "SUCCEEDED")
            if replica.state == "FAILED":
                error = ended["error"] or failure("application", "was terminated", exit_code=ended["exit_code"])
                if error["kind"] == "node_failure":
                    slot.gone = True  # A script would use all its hosts again, whichever of them is at fault.
                    self._give_up_host(error["host"] or slot.host, error)
                    self._lose(replica, error)
                else:
                    self._failed(replica, error)
        self._advance()

    def slot_lost(self, number: int, why: str = SUPERVISOR_GONE) -> None:
        """Give up a slot, on which nothing can run any more."""
        slot = self.slots[number]
        slot.gone, replica = True, slot.replica
        self._spares[slot.role["name"]].pop(slot, None)
        error = failure("node_failure", why, host=slot.host)
        if not self.started or self.checking:
            self.halt(error)
        elif replica and replica.state == "RUNNING":
            self._set_state(replica, "FAILED")
            self._lose(replica, error)
        self._advance()

    def halt(self, error: Failure) -> None:
        """End the job now, for this reason, unless it is already failing for its own."""
        if not self._halted:
            self._halted = error
            self._stop(self.replicas)
        self._advance()

    def interrupt(self, error: Failure, topic: str | None = None, **fields: Any) -> None:
        """Note that the allocation is ending, and give any order. Replicas exit when they like, and never restart."""
        self.interrupted = self.interrupted or error
        if topic:
            self.broadcast(topic, **fields)
        self._advance()

    def broadcast(self, topic: str, *, helpers: bool = True, **fields: Any) -> None:
        """Give an order to each replica that runs. Without ``helpers``, those of helper roles are left out."""
        chosen = (replica for replica in self._running if helpers or not replica.role["helper"])
        self.orders += [Order(replica.slot.number, topic, fields) for replica in chosen]

    def _set_state(self, replica: Replica, state: str) -> None:
        healthy = ("RUNNING", "SUCCEEDED")
        self._healthy[replica.role["name"]] += (state in healthy) - (replica.state in healthy)
        if not replica.role["helper"]:
            self._working += (state == "RUNNING") - (replica.state == "RUNNING")
        replica.state = state
        if state == "RUNNING":
            self._running[replica] = None
        elif replica in self._running:
            del self._running[replica]
            self._stopping -= replica in self._affected

    def _give_up_host(self, host: str | None, error: Failure) -> None:
        """Start nothing more on a host that is at fault. What still runs there runs on."""
        self._note_failed_host(host, error)
        for slot in self.slots:
            if slot.host == host:
                slot.gone = True
                self._spares[slot.role["name"]].pop(slot, None)

    def _note_failed_host(self, host: str | None, error: Failure) -> None:
        if host and error["kind"] == "node_failure":
            self.failed_hosts.setdefault(host, error["message"][:_MAX_CAUSE])

    def _lose(self, replica: Replica, error: Failure) -> None:
        """Go on without a replica whose host has failed, if the others are a quorum."""
        host = replica.slot.host
        if self._healthy[replica.role["name"]] >= replica.role["quorum"]:
            self.notes.append(f"Lost {replica.name} with its host {host}; the others are a quorum, and go on")
            self._note_failed_host(host, error)
        else:
            self._failed(replica, error)

    def _failed(self, replica: Replica, error: Failure) -> None:
        if self._halted or self._settled or (self.interrupted and not self._failures):
            return
        self._failures.append((replica, replica.blamed_for(error)))
        self._affected.add(replica)
        policy = replica.role["policy"]
        # A secondary error, which a peer's failure caused, shows that the replicas depend on each other.
        if policy == "APPLICATION" or cause.is_secondary(error) or not self._has_budget(replica):
            self._affect(self._restarts_used)
        elif policy == "ROLE":
            self._affect([replica.role["name"]])

    def _affect(self, roles: Iterable[str]) -> None:
        """Add whole roles to the incident, and stop their replicas."""
        new = set(roles) - self._affected_roles
        if new:
            self._affected_roles |= new
            replicas = [replica for replica in self.replicas if replica.role["name"] in new]
            self._affected.update(replicas)
            self._stopping += sum(replica in self._running for replica in replicas)
            self._stop(replicas)

    def _advance(self) -> None:
        if self.ended:
            return
        if self._failures and not self._stopping and not self._restart():
            self._affect(self._restarts_used)
        if self._running and not (self._working or self._failures or self._halted or self._settled):
            self._settled, self.error = True, self._outcome()
            self.notes.append("Stopping the helper roles, as the others have ended")
            self._stop(self.replicas)
        if ((self.started and not self.checking) or self.winding_down) and not self._running:
            self.ended, self.error = True, self.error if self._settled else self._outcome()

    def _restart(self) -> bool:
        affected = sorted(self._affected, key=lambda replica: replica.position)
        replica, error = self._culprit()
        # A late secondary error, whose cause has had its restart, does not count against the budget.
        free = cause.is_secondary(error) and replica.generation < self.restarts
        if self._halted or self.interrupted or not (free or self._has_budget(replica)):
            return False
        moves = self._find_slots(affected, replica)
        if moves is None:
            return False
        self._restarts_used[replica.role["name"]] += not free
        self.restarts += 1
        what = replica.name if affected == [replica] else "all replicas" if affected == self.replicas else "its role"
        self.notes.append(f"Restarting {what}, as {replica.name} on {error['host']} failed: {error['message']}")
        self._note_failed_host(error["host"], error)
        self._move(moves)
        self._failures, self._affected, self._affected_roles = [], set(), set()
        self._start(affected)
        return True

    def _move(self, moves: dict[Replica, Slot]) -> None:
        for moved, slot in moves.items():
            self.notes.append(f"The spare on {slot.host} takes over {moved.name}")
            spares = self._spares[slot.role["name"]]
            del spares[slot]
            if not moved.slot.gone:
                spares[moved.slot] = None
            moved.slot.replica, moved.slot, slot.replica = None, slot, moved
            self._role_hosts = None

    def _culprit(self) -> tuple[Replica, Failure]:
        """Return the first failure that is not secondary. They are in order of arrival, as hosts' clocks may differ."""
        return min(self._failures, key=lambda pair: cause.precedence(pair[1]))

    def _find_slots(self, affected: list[Replica], culprit: Replica | None) -> dict[Replica, Slot] | None:
        """Give spares to replicas that lost their slots, then to the culprit. Return None if there are too few."""
        spares = {role: iter(slots) for role, slots in self._spares.items()}
        moves = {}
        for replica in sorted(affected, key=lambda replica: not replica.slot.gone):
            spare = next(spares[replica.role["name"]], None) if replica.slot.gone or replica is culprit else None
            if spare:
                moves[replica] = spare
            elif replica.slot.gone:
                return None
        return moves

    def _has_budget(self, replica: Replica) -> bool:
        return self._restarts_used[replica.role["name"]] < replica.role["max_restarts"]

    def _outcome(self) -> Failure | None:
        if self._failures:
            replica, error = self._culprit()
            # An interruption can cause a secondary error, and a failure with a restart left was not the job's end.
            is_secondary = cause.is_secondary(error) or (error["kind"] == "application" and self._has_budget(replica))
            if not (self.interrupted and is_secondary):
                return error
        # Trainers save, write their result and exit 0 when they are interrupted, just as when they have finished.
        if self.interrupted and not (self._halted and self._halted["kind"] == "cancelled"):
            return self.interrupted
        if self._halted:
            return self._halted
        first = self._replica_with_result()
        if first and first.result and (problem := first.result["problem"]):
            return first.blamed_for(failure("application", problem, exit_code=0))
        return None

    def _start(self, replicas: list[Replica]) -> None:
        rank0 = self.replicas[0].slot
        if replicas == self.replicas:  # Peers that run on keep the port that they know.
            self._port = rank0.port
        if self._role_hosts is None:
            self._role_hosts = host_variables((each.role["name"], each.slot.address) for each in self.replicas)
        assignment = {"rank0_host": rank0.address, "rank0_port": self._port, "restarts": self.restarts}
        for replica in replicas:
            self._set_state(replica, "RUNNING")
            replica.stopping, replica.generation = False, self.restarts
            replica.exit_code = replica.result = None
            fields = {"replica": replica.number, "role_hosts": self._role_hosts, **assignment}
            self.orders.append(Order(replica.slot.number, "start", fields))

    def _stop(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            if replica in self._running and not replica.stopping:
                replica.stopping = True
                self.orders.append(Order(replica.slot.number, "stop", {"grace": self._grace}))
