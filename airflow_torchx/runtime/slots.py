"""What a replica group is made of: its slots, the replicas in them, and the orders for their supervisors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from airflow_torchx.runtime.plan import RolePlan
from airflow_torchx.runtime.record import Failure, ReplicaRecord, replica_name

if TYPE_CHECKING:
    from airflow_torchx.runtime.replica.result import Result

    #: Returns the node checks to order, by slot, once all slots have their hosts.
    NodeChecks = Callable[[Sequence["Slot"]], dict[int, dict[str, Any]]]

#: Why a slot was lost, if nothing more is known.
SUPERVISOR_GONE = "the host went down, or its supervisor was killed"


class Order(NamedTuple):
    slot: int
    topic: str
    fields: dict[str, Any]


class Slot:
    """One replica's share of the allocation. It has a host once its supervisor has joined."""

    def __init__(self, number: int, role: RolePlan) -> None:
        self.number, self.role = number, role
        self.host: str | None = None
        self.address, self.port = "", 0
        #: Nothing may start here any more, as the slot was lost or its host is at fault.
        self.gone = False
        self.replica: Replica | None = None


class Replica:
    def __init__(self, role: RolePlan, number: int, slot: Slot) -> None:
        self.role, self.number, self.slot = role, number, slot
        #: Sorts the job's replicas, whichever slots they move to.
        self.position = slot.number
        self.name = replica_name(role["name"], number)
        self.state = "PENDING"
        self.exit_code: int | None = None
        self.result: Result | None = None
        self.stopping = False
        #: How many restarts the job had had when this replica started.
        self.generation = 0
        slot.replica = self

    def record(self) -> ReplicaRecord:
        return ReplicaRecord(
            role=self.role["name"], replica=self.number, host=self.slot.host, state=self.state, exit_code=self.exit_code
        )

    def blamed_for(self, error: Failure) -> Failure:
        blamed = error.copy()
        blamed["role"], blamed["replica"] = self.role["name"], self.number
        blamed["host"] = error["host"] or self.slot.host  # A script's step may have failed on another host.
        return blamed
