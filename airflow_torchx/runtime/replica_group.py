"""What becomes of a job's replicas as they start, fail and lose their hosts. Pure: events in, orders out."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_torchx.runtime import cause
from airflow_torchx.runtime.record import Failure, ReplicaRecord, RolePlan, failure, replica_name

if TYPE_CHECKING:
    from airflow_torchx.runtime.replica_run import Exit
    from airflow_torchx.runtime.result import Result


class Order(NamedTuple):
    seat: int
    topic: str
    fields: dict[str, Any]


class Slot:
    """A place in the allocation, with a supervisor on it once it has joined."""

    def __init__(self, number: int, role: RolePlan) -> None:
        self.number, self.role = number, role
        self.host: str | None = None
        self.address, self.port = "", 0
        self.gone = False
        self.replica: Replica | None = None


class Replica:
    def __init__(self, role: RolePlan, number: int, seat: Slot) -> None:
        self.role, self.number, self.seat = role, number, seat
        #: Sorts the job's replicas, whichever seats they move to.
        self.position = seat.number
        self.name = replica_name(role["name"], number)
        self.state = "PENDING"
        self.exit_code: int | None = None
        self.result: Result | None = None
        self.stopping = False
        #: How many restarts the job had had when this replica started.
        self.generation = 0
        seat.replica = self

    def record(self) -> ReplicaRecord:
        return ReplicaRecord(
            role=self.role["name"], replica=self.number, host=self.seat.host, state=self.state, exit_code=self.exit_code
        )

    def blamed_for(self, error: Failure) -> Failure:
        blamed = error.copy()
        blamed["role"], blamed["replica"], blamed["host"] = self.role["name"], self.number, self.seat.host
        return blamed


class ReplicaGroup:
    """No event but the first of an incident costs more than the replicas that it starts or stops."""

    def __init__(self, roles: list[RolePlan], grace: float) -> None:
        self.seats: list[Slot] = []
        self.replicas: list[Replica] = []
        for role in roles:
            seats = [Slot(len(self.seats) + n, role) for n in range(role["seats"])]
            self.seats += seats
            self.replicas += [Replica(role, n, seats[n]) for n in range(role["replicas"])]
        #: What is to be sent to the supervisors, and told to the user. The leader empties both.
        self.orders: list[Order] = []
        self.notes: list[str] = []
        self.started = self.ended = False
        self.error: Failure | None = None
        self.restarts = 0
        self._grace = grace
        self._port = 0
        self._spent = {role["name"]: 0 for role in roles}
        self._joined = 0
        self._running: dict[Replica, None] = {}
        #: By role, how many replicas run or have succeeded, and the idle seats, longest idle first.
        self._healthy: Counter[str] = Counter()
        self._spares: dict[str, dict[Slot, None]] = {role["name"]: {} for role in roles}
        for seat in self.seats:
            if not seat.replica:
                self._spares[seat.role["name"]][seat] = None
        # The incident in hand: its failures as they were heard of, the replicas that it stops, the roles that it
        # stops whole, and how many of those replicas still run.
        self._failures: list[tuple[Replica, Failure]] = []
        self._affected: set[Replica] = set()
        self._affected_roles: set[str] = set()
        self._stopping = 0
        self._halted: Failure | None = None
        self._interrupted: Failure | None = None

    @property
    def result(self) -> Result | None:
        return next((replica.result for replica in self.replicas if replica.result), None)

    @property
    def interrupted(self) -> bool:
        return self._interrupted is not None

    @property
    def winding_down(self) -> bool:
        return bool(self._halted or self._interrupted or self._failures)

    def joined(self, number: int, host: str, address: str, port: int) -> None:
        seat = self.seats[number]
        seat.host, seat.address, seat.port = host, address, port
        self._joined += 1
        if self._joined == len(self.seats) and not self.ended:
            self.started = True
            self._start(self.replicas)

    def exited(self, number: int, ended: Exit, port: int) -> None:
        seat = self.seats[number]
        seat.port, replica = port, seat.replica
        self.notes += ended.get("notes", [])
        if replica:
            replica.exit_code, replica.result = ended["exit_code"], ended["result"]
            obeyed = replica.stopping and not ended["error"]
            self._set_state(replica, "CANCELLED" if obeyed else "FAILED" if ended["exit_code"] else "SUCCEEDED")
            if replica.state == "FAILED":
                error = ended["error"] or failure("application", "was terminated", exit_code=ended["exit_code"])
                self._failed(replica, error)
        self._advance()

    def vanished(self, number: int, why: str = "the host went down, or its supervisor was killed") -> None:
        """Give up a seat, on which nothing can run any more."""
        seat = self.seats[number]
        seat.gone, replica = True, seat.replica
        self._spares[seat.role["name"]].pop(seat, None)
        error = failure("node_failure", why, host=seat.host)
        if not self.started:
            self.halt(error)
        elif replica and replica.state == "RUNNING":
            self._set_state(replica, "FAILED")
            if self._healthy[replica.role["name"]] >= replica.role["quorum"]:
                self.notes.append(f"Lost {replica.name} with its host {seat.host}; the others are a quorum, and go on")
            else:
                self._failed(replica, error)
        self._advance()

    def halt(self, error: Failure) -> None:
        """End the job now, for this reason, unless it is already failing for its own."""
        if not self._halted:
            self._halted = error
            self._stop(self.replicas)
        self._advance()

    def interrupt(self, error: Failure, topic: str | None = None, **fields: Any) -> None:
        """Note that the allocation is ending, and give any order. Replicas exit when they like, and never restart."""
        self._interrupted = self._interrupted or error
        if topic:
            self.tell(topic, **fields)
        self._advance()

    def tell(self, topic: str, **fields: Any) -> None:
        """Give an order to each replica that runs."""
        self.orders += [Order(replica.seat.number, topic, fields) for replica in self._running]

    def _set_state(self, replica: Replica, state: str) -> None:
        healthy = ("RUNNING", "SUCCEEDED")
        self._healthy[replica.role["name"]] += (state in healthy) - (replica.state in healthy)
        replica.state = state
        if state == "RUNNING":
            self._running[replica] = None
        elif replica in self._running:
            del self._running[replica]
            self._stopping -= replica in self._affected

    def _failed(self, replica: Replica, error: Failure) -> None:
        if self._halted or (self._interrupted and not self._failures):
            return
        self._failures.append((replica, replica.blamed_for(error)))
        self._affected.add(replica)
        policy = replica.role["policy"]
        # An echo shows that the replicas depend on each other, whatever the policy says.
        if policy == "APPLICATION" or cause.is_echo(error) or not self._has_budget(replica):
            self._affect(self._spent)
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
            self._affect(self._spent)
        if (self.started or self.winding_down) and not self._running:
            self.ended, self.error = True, self._outcome()

    def _restart(self) -> bool:
        affected = sorted(self._affected, key=lambda replica: replica.position)
        replica, error = self._culprit()
        # A late echo of a failure that was already paid for is free.
        free = cause.is_echo(error) and replica.generation < self.restarts
        if self._halted or self._interrupted or not (free or self._has_budget(replica)):
            return False
        moves = self._find_seats(affected, replica)
        if moves is None:
            return False
        self._spent[replica.role["name"]] += not free
        self.restarts += 1
        what = replica.name if affected == [replica] else "all replicas" if affected == self.replicas else "its role"
        self.notes.append(f"Restarting {what}, as {replica.name} on {error['host']} failed: {error['message']}")
        for moved, seat in moves.items():
            self.notes.append(f"The spare on {seat.host} takes over {moved.name}")
            spares = self._spares[seat.role["name"]]
            del spares[seat]
            if not moved.seat.gone:
                spares[moved.seat] = None
            moved.seat.replica, moved.seat, seat.replica = None, seat, moved
        self._failures, self._affected, self._affected_roles = [], set(), set()
        self._start(affected)
        return True

    def _culprit(self) -> tuple[Replica, Failure]:
        error = cause.culprit([error for _, error in self._failures])
        return next(pair for pair in self._failures if pair[1] is error)

    def _find_seats(self, affected: list[Replica], culprit: Replica) -> dict[Replica, Slot] | None:
        """Give spares to those who lost their seats, then to the culprit. Return None if there are too few."""
        spares = {role: iter(seats) for role, seats in self._spares.items()}
        moves = {}
        for replica in sorted(affected, key=lambda replica: not replica.seat.gone):
            spare = next(spares[replica.role["name"]], None) if replica.seat.gone or replica is culprit else None
            if spare:
                moves[replica] = spare
            elif replica.seat.gone:
                return None
        return moves

    def _has_budget(self, replica: Replica) -> bool:
        return self._spent[replica.role["name"]] < replica.role["max_restarts"]

    def _outcome(self) -> Failure | None:
        if self._failures:
            replica, error = self._culprit()
            # An echo may be the interruption's own, and a failure with a restart left was not the job's end.
            passing = error["kind"] == "application" and (cause.is_echo(error) or self._has_budget(replica))
            if not (self._interrupted and passing):
                return error
        # Trainers save, write their result and exit 0 when they are interrupted, just as when they have finished.
        if self._interrupted and not (self._halted and self._halted["kind"] == "cancelled"):
            return self._interrupted
        if self._halted:
            return self._halted
        for replica in self.replicas:
            if replica.result:  # Only the first result counts.
                problem = replica.result["problem"]
                return replica.blamed_for(failure("application", problem, exit_code=0)) if problem else None
        return None

    def _start(self, replicas: list[Replica]) -> None:
        rank0 = self.replicas[0].seat
        if replicas == self.replicas:  # Peers that run on keep the port that they know.
            self._port = rank0.port
        for replica in replicas:
            self._set_state(replica, "RUNNING")
            replica.stopping, replica.generation = False, self.restarts
            replica.exit_code = replica.result = None
            assignment = {"rank0_host": rank0.address, "rank0_port": self._port, "restarts": self.restarts}
            self.orders.append(Order(replica.seat.number, "start", {"replica": replica.number, **assignment}))

    def _stop(self, replicas: list[Replica]) -> None:
        for replica in replicas:
            if replica in self._running and not replica.stopping:
                replica.stopping = True
                self.orders.append(Order(replica.seat.number, "stop", {"grace": self._grace}))
