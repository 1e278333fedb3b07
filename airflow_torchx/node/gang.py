"""What becomes of a job's replicas as they start, fail and lose their hosts. Pure: events in, orders out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_torchx.node import cause
from airflow_torchx.node.record import Failure, ReplicaRecord, RolePlan, failure, replica_name

if TYPE_CHECKING:
    from airflow_torchx.node.result import Result
    from airflow_torchx.node.run import Exit


class Order(NamedTuple):
    seat: int
    topic: str
    fields: dict[str, Any]


class Seat:
    """A place in the allocation, with a supervisor on it once it has joined."""

    def __init__(self, number: int, role: RolePlan) -> None:
        self.number, self.role = number, role
        self.host: str | None = None
        self.address, self.port = "", 0
        self.gone = False
        self.failures = 0
        self.replica: Replica | None = None


class Replica:
    def __init__(self, role: RolePlan, number: int, seat: Seat) -> None:
        self.role, self.number, self.seat = role, number, seat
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


class Gang:
    def __init__(self, roles: list[RolePlan], grace: float) -> None:
        self.seats: list[Seat] = []
        self.replicas: list[Replica] = []
        for role in roles:
            seats = [Seat(len(self.seats) + n, role) for n in range(role["seats"])]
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
        # The incident in hand: its failures as they were heard of, and the replicas that it stops.
        self._failures: list[tuple[Replica, Failure]] = []
        self._affected: set[Replica] = set()
        self._halted: Failure | None = None
        self._interrupted: Failure | None = None

    @property
    def result(self) -> Result | None:
        return next((replica.result for replica in self.replicas if replica.result), None)

    @property
    def winding_down(self) -> bool:
        return bool(self._halted or self._interrupted or self._failures)

    def joined(self, number: int, host: str, address: str, port: int) -> None:
        seat = self.seats[number]
        seat.host, seat.address, seat.port = host, address, port
        if all(seat.host for seat in self.seats) and not self.ended:
            self.started = True
            self._start(self.replicas)

    def exited(self, number: int, ended: Exit, port: int) -> None:
        seat = self.seats[number]
        seat.port, replica = port, seat.replica
        if replica:
            replica.exit_code, replica.result = ended["exit_code"], ended["result"]
            obeyed = replica.stopping and not ended["error"]
            replica.state = "CANCELLED" if obeyed else "FAILED" if ended["exit_code"] else "SUCCEEDED"
            if replica.state == "FAILED":
                error = ended["error"] or failure("application", "was terminated", exit_code=ended["exit_code"])
                self._failed(replica, error)
        self._advance()

    def vanished(self, number: int) -> None:
        seat = self.seats[number]
        seat.gone, replica = True, seat.replica
        error = failure("node_failure", "the host went down, or its supervisor was killed", host=seat.host)
        if not self.started:
            self.halt(error)
        elif replica and replica.state == "RUNNING":
            replica.state = "FAILED"
            if self._can_do_without(replica):
                self.notes.append(f"Lost {replica.name} with its host {seat.host}; the others are a quorum, and go on")
            else:
                self._failed(replica, error)
        self._advance()

    def halt(self, error: Failure) -> None:
        """End the job now, for this reason, unless it is already failing for its own."""
        self._halted = self._halted or error
        self._stop(self.replicas)
        self._advance()

    def interrupt(self, error: Failure, topic: str, **fields: Any) -> None:
        """Note that the allocation is ending, and tell the replicas. They exit in their own time, and never restart."""
        self._interrupted = self._interrupted or error
        self.tell(topic, **fields)
        self._advance()

    def tell(self, topic: str, **fields: Any) -> None:
        self.orders += [Order(replica.seat.number, topic, fields) for replica in self._running(self.replicas)]

    def _failed(self, replica: Replica, error: Failure) -> None:
        replica.seat.failures += not cause.is_echo(error)
        if self._halted or (self._interrupted and not self._failures):
            return
        self._failures.append((replica, replica.blamed_for(error)))
        policy = replica.role["policy"]
        # An echo shows that the replicas depend on each other, whatever the policy says.
        if policy == "APPLICATION" or cause.is_echo(error) or not self._has_budget(replica):
            self._affected.update(self.replicas)
        elif policy == "ROLE":
            self._affected.update(other for other in self.replicas if other.role is replica.role)
        self._affected.add(replica)
        self._stop([other for other in self.replicas if other in self._affected])

    def _advance(self) -> None:
        if self.ended:
            return
        affected = [replica for replica in self.replicas if replica in self._affected]
        if self._failures and not self._running(affected) and not self._restart(affected):
            self._affected.update(self.replicas)
            self._stop(self.replicas)
        if (self.started or self.winding_down) and not self._running(self.replicas):
            self.ended, self.error = True, self._outcome()

    def _restart(self, affected: list[Replica]) -> bool:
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
            moved.seat.replica, moved.seat, seat.replica = None, seat, moved
        self._failures, self._affected = [], set()
        self._start(affected)
        return True

    def _culprit(self) -> tuple[Replica, Failure]:
        error = cause.culprit([error for _, error in self._failures])
        return next(pair for pair in self._failures if pair[1] is error)

    def _find_seats(self, affected: list[Replica], culprit: Replica) -> dict[Replica, Seat] | None:
        """Give spares to those who lost their seats, then to the culprit. Return None if there are too few."""
        spares = sorted((s for s in self.seats if not s.replica and not s.gone), key=lambda seat: seat.failures)
        moves = {}
        for replica in sorted(affected, key=lambda replica: not replica.seat.gone):
            spare = next((seat for seat in spares if seat.role is replica.role), None)
            if spare and (replica.seat.gone or replica is culprit):
                spares.remove(spare)
                moves[replica] = spare
            elif replica.seat.gone:
                return None
        return moves

    def _has_budget(self, replica: Replica) -> bool:
        return self._spent[replica.role["name"]] < replica.role["max_restarts"]

    def _can_do_without(self, replica: Replica) -> bool:
        peers = [other for other in self.replicas if other.role is replica.role]
        return sum(other.state in ("RUNNING", "SUCCEEDED") for other in peers) >= replica.role["quorum"]

    def _outcome(self) -> Failure | None:
        if self._failures:
            replica, error = self._culprit()
            # An echo may be the interruption's own, and a failure with a restart left was not the job's end.
            passing = error["kind"] == "application" and (cause.is_echo(error) or self._has_budget(replica))
            if not (self._interrupted and passing):
                return error
        finished = self.result and all(replica.exit_code == 0 for replica in self.replicas)
        if self._interrupted and not finished and not (self._halted and self._halted["kind"] == "cancelled"):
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
            replica.state, replica.stopping, replica.generation = "RUNNING", False, self.restarts
            replica.exit_code = replica.result = None
            assignment = {"rank0_host": rank0.address, "rank0_port": self._port, "restarts": self.restarts}
            self.orders.append(Order(replica.seat.number, "start", {"replica": replica.number, **assignment}))

    def _stop(self, replicas: list[Replica]) -> None:
        for replica in self._running(replicas):
            if not replica.stopping:
                replica.stopping = True
                self.orders.append(Order(replica.seat.number, "stop", {"grace": self._grace}))

    @staticmethod
    def _running(replicas: list[Replica]) -> list[Replica]:
        return [replica for replica in replicas if replica.state == "RUNNING"]
